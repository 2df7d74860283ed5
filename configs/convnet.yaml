# Handwritten digits with BatchNorm over both replicas, and averaged weights:
#   torchest run configs/convnet.yaml
version: 1

estimator:
  model_fn: torchest.examples.digits:model_fn
  model: torchest.examples.convnet:model
  optimizer: {call: "torch.optim:SGD", lr: 0.05, momentum: 0.9}
  params:
    channels: 16
    batch_size: 32

run:
  model_dir: runs/convnet
  random_seed: 0
  max_restarts_without_progress: 10
  sync_batch_norm: true
  ema_decay: 0.95

strategy:
  type: mirrored
  num_replicas: 2

train:
  input_fn: torchest.examples.digits:input_fn
  max_steps: 300

eval:
  input_fn: torchest.examples.digits:input_fn
