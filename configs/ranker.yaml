# A ranker with attention over each user's history, on MovieLens 100K and dynamic tables:
#   torchest run configs/ranker.yaml estimator.params.data_dir=FOLDER
version: 1

estimator:
  model_fn: torchest.examples.ranker:model_fn
  model: torchest.examples.ranker:Ranker
  optimizer: {call: "torch.optim:Adagrad", lr: 0.05, initial_accumulator_value: 1.0e-6}
  params:
    data_dir: null  # the folder with u.data
    evaluate_on: test  # or validation
    history_length: 30
    embedding_dim: 16
    batch_size: 256
    user_buckets: null  # a number hashes the ids into that many rows
    film_buckets: null

run:
  model_dir: runs/ranker
  random_seed: 0
  max_restarts_without_progress: 10

train:
  input_fn: torchest.examples.ranker:input_fn
  epochs: 2

eval:
  input_fn: torchest.examples.ranker:input_fn
