# Wide & deep on the UCI census files:  torchest run configs/census.yaml
# They are downloaded once, unless estimator.params.data_dir names a folder that holds them.
version: 1

estimator:
  type: DNNLinearCombinedClassifier
  loss_reduction: sum
  params:
    data_dir:
    batch_size: 40

  linear_optimizer: {type: Ftrl, lr: 0.005}
  linear_feature_columns:
    - &education
      type: categorical_column_with_vocabulary_list
      key: education
      vocabulary_list: [Preschool, 1st-4th, 5th-6th, 7th-8th, 9th, 10th, 11th, 12th, HS-grad,
                        Some-college, Assoc-voc, Assoc-acdm, Bachelors, Masters, Prof-school,
                        Doctorate]
    - &marital_status
      type: categorical_column_with_vocabulary_list
      key: marital_status
      vocabulary_list: [Divorced, Married-AF-spouse, Married-civ-spouse, Married-spouse-absent,
                        Never-married, Separated, Widowed]
    - &relationship
      type: categorical_column_with_vocabulary_list
      key: relationship
      vocabulary_list: [Husband, Not-in-family, Other-relative, Own-child, Unmarried, Wife]
    - &workclass
      type: categorical_column_with_vocabulary_list
      key: workclass
      vocabulary_list: [Federal-gov, Local-gov, Never-worked, Private, Self-emp-inc,
                        Self-emp-not-inc, State-gov, Without-pay, "?"]
    - &occupation
      type: categorical_column_with_hash_bucket
      key: occupation
      hash_bucket_size: 1000
    - &age_buckets
      type: bucketized_column
      source_column: {type: numeric_column, key: age}
      boundaries: [18, 25, 30, 35, 40, 45, 50, 55, 60, 65]
    - {type: crossed_column, keys: [education, occupation], hash_bucket_size: 1000}
    - {type: crossed_column, keys: [*age_buckets, education, occupation], hash_bucket_size: 1000}

  dnn_optimizer: {type: Adagrad, lr: 0.001}
  dnn_hidden_units: [100, 75, 50, 25]
  dnn_feature_columns:
    # The means and deviations are those of adult.data.
    - type: numeric_column
      key: age
      normalizer_fn: {type: Standardize, mean: 38.58, stddev: 13.64}
    - type: numeric_column
      key: education_num
      normalizer_fn: {type: Standardize, mean: 10.08, stddev: 2.573}
    - type: numeric_column
      key: capital_gain
      normalizer_fn: {type: Standardize, mean: 1078, stddev: 7385}
    - type: numeric_column
      key: capital_loss
      normalizer_fn: {type: Standardize, mean: 87.3, stddev: 403}
    - type: numeric_column
      key: hours_per_week
      normalizer_fn: {type: Standardize, mean: 40.44, stddev: 12.35}
    - {type: indicator_column, categorical_column: *education}
    - {type: indicator_column, categorical_column: *marital_status}
    - {type: indicator_column, categorical_column: *relationship}
    - {type: indicator_column, categorical_column: *workclass}
    - {type: embedding_column, categorical_column: *occupation, dimension: 8}

run:
  model_dir: runs/census
  random_seed: 0
  max_restarts_without_progress: 10

train:
  input_fn: torchest.examples.census:input_fn
  epochs: 5

eval:
  input_fn: torchest.examples.census:input_fn
  exporters:  # serve it with:  torchest serve runs/census/export/best --name census
    - {type: BestExporter, name: best, metric: auc, mode: max}
