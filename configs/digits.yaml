# Handwritten digits on two synchronous replicas:  torchest run configs/digits.yaml
version: 1

estimator:
  model_fn: torchest.examples.digits:model_fn
  model: torchest.examples.digits:model
  optimizer: torchest.examples.digits:optimizer
  params:
    hidden: 128
    lr: 3e-3
    batch_size: 64

run:
  model_dir: runs/digits
  random_seed: 0
  max_restarts_without_progress: 10
  save_checkpoints_steps: 150
  save_summary_steps: 20

strategy:
  type: mirrored
  num_replicas: 2

train:
  input_fn: torchest.examples.digits:input_fn
  max_steps: 600

eval:
  input_fn: torchest.examples.digits:input_fn
