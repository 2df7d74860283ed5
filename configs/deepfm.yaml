# DeepFM on synthetic clicks. Two parameter servers share a table of two million rows:
#   torchest run configs/deepfm.yaml
version: 1

estimator:
  model_fn: torchest.examples.deepfm:model_fn
  model: torchest.examples.deepfm:DeepFM
  optimizer: {call: "torch.optim:Adagrad", lr: 0.05}
  params:
    ids_per_field: 500_000
    embedding_dim: 8
    batch_size: 1024

run:
  model_dir: runs/deepfm
  random_seed: 0
  max_restarts_without_progress: 10
  keep_checkpoint_max: 2

strategy:
  type: parameter_server
  num_workers: 2
  num_ps: 2

train:
  input_fn: torchest.examples.deepfm:input_fn
  max_steps: 350

eval:
  input_fn: torchest.examples.deepfm:input_fn
