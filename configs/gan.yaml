# A GAN that learns synthetic points around a circle:  torchest run configs/gan.yaml
version: 1

estimator:
  model_fn: torchest.examples.gan:model_fn
  model: torchest.examples.gan:model
  optimizer: torchest.examples.gan:optimizers
  lr_scheduler: {call: "torch.optim.lr_scheduler:CosineAnnealingLR", T_max: 1000}  # per optimizer
  params:
    hidden: 64
    lr: {generator: 1e-3, discriminator: 4e-3}
    batch_size: 256

run:
  model_dir: runs/gan
  random_seed: 0
  max_restarts_without_progress: 10

train:
  input_fn: torchest.examples.gan:input_fn
  max_steps: 2000

eval:
  input_fn: torchest.examples.gan:input_fn
