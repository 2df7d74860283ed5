version: 1
estimator:
  type: DNNLinearCombinedClassifier
  label_vocabulary:
  - low
  - high
  linear_feature_columns:
  - type: categorical_column_with_vocabulary_list
    key: job
    vocabulary_list:
    - nurse
    - cook
  - type: crossed_column
    keys:
    - type: categorical_column_with_vocabulary_list
      key: job
      vocabulary_list:
      - nurse
      - cook
    - city
    hash_bucket_size: 7
  - type: bucketized_column
    source_column:
      type: numeric_column
      key: age
      normalizer_fn:
        type: Standardize
        mean: 39
        stddev: 14
    boundaries:
    - -0.5
    - 0.5
  dnn_feature_columns:
  - type: numeric_column
    key: age
    normalizer_fn:
      type: Standardize
      mean: 39
      stddev: 14
  - type: indicator_column
    categorical_column:
      type: categorical_column_with_vocabulary_list
      key: job
      vocabulary_list:
      - nurse
      - cook
  - type: embedding_column
    dimension: 2
    categorical_column:
      type: categorical_column_with_hash_bucket
      key: city
      hash_bucket_size: 5
  dnn_hidden_units:
  - 3
run:
  model_dir: run
  random_seed: 7
  keep_checkpoint_max: 1
  save_summary_steps: 0
strategy:
  type: mirrored
  num_gpus: 0
train:
  input_fn: tests.compatibility.scenarios:people
  epochs: 2
eval:
  input_fn: tests.compatibility.scenarios:people
  exporters:
  - type: BestExporter
    name: best
    metric: loss
    mode: max
