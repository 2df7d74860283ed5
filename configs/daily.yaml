# A click model that is trained on each day's files, and goes on from the day before:
#   DAY=2030-01-31 CLICKS=/data/clicks torchest run configs/daily.yaml
# The files have the columns clicked, user, item and hour. See docs/daily.md.
version: 1

estimator:
  type: DNNLinearCombinedClassifier
  linear_feature_columns:
    - &user
      type: categorical_column_with_dynamic_ids
      key: user
      min_count: 2
      steps_to_live: 1_000_000
    - &item
      type: categorical_column_with_dynamic_ids
      key: item
      dtype: int64
      max_rows: 5_000_000
  dnn_feature_columns:
    - {type: embedding_column, categorical_column: *user, dimension: 16}
    - {type: embedding_column, categorical_column: *item, dimension: 16}
    - type: indicator_column
      categorical_column: {type: categorical_column_with_identity, key: hour, num_buckets: 24}
  dnn_hidden_units: [64, 32]
  loss_reduction: sum
  linear_optimizer: {type: Ftrl, lr: 0.1}
  dnn_optimizer: {type: Adagrad, lr: 0.005}

run:
  model_dir: runs/daily
  random_seed: 0
  max_restarts_without_progress: 10

train:
  span: "${DAY}"
  input:
    files: ${CLICKS}/${DAY}/train-*.csv
    label: clicked
    shuffle_buffer: 100_000
    batch_size: 512

eval:
  input:
    files: ${CLICKS}/${DAY}/eval-*.csv
    label: clicked
    batch_size: 4096
  exporters:
    - {type: FinalExporter, name: daily}
