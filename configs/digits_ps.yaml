# Handwritten digits on three asynchronous workers and two parameter servers:
#   torchest run configs/digits_ps.yaml
version: 1

estimator:
  model_fn: torchest.examples.digits:model_fn
  model: torchest.examples.digits:model
  optimizer: torchest.examples.digits:optimizer
  params:
    hidden: 128
    lr: 1e-3
    batch_size: 64

run:
  model_dir: runs/digits_ps
  random_seed: 0
  max_restarts_without_progress: 10
  save_checkpoints_steps: 300
  save_summary_steps: 20

strategy:
  type: parameter_server
  num_workers: 3
  num_ps: 2

train:
  input_fn: torchest.examples.digits:input_fn
  max_steps: 1200

eval:
  input_fn: torchest.examples.digits:input_fn
