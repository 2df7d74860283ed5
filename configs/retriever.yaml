# Two towers with in-batch negatives over two replicas, on MovieLens 100K:
#   torchest run configs/retriever.yaml estimator.params.data_dir=FOLDER
version: 1

estimator:
  model_fn: torchest.examples.retriever:model_fn
  model: torchest.examples.retriever:TwoTowers
  optimizer: {call: "torch.optim:Adagrad", lr: 0.1, initial_accumulator_value: 1.0e-6}
  params:
    data_dir: null  # the folder with u.data
    evaluate_on: test  # or validation
    history_length: 30
    embedding_dim: 32
    batch_size: 256

run:
  model_dir: runs/retriever
  random_seed: 0
  max_restarts_without_progress: 10

strategy:
  type: mirrored
  num_replicas: 2

train:
  input_fn: torchest.examples.retriever:input_fn
  epochs: 3

eval:
  input_fn: torchest.examples.retriever:input_fn
