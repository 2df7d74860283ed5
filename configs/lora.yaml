# Fine-tuning distilgpt2 with LoRA:  torchest run configs/lora.yaml
# It needs the extra `huggingface`. The model is downloaded once, unless `pretrained` is a folder.
# Add strategy.type=mirrored or strategy.type=fully_sharded, and strategy.num_replicas=2.
version: 1

estimator:
  model_fn: torchest.examples.lora:model_fn
  model: torchest.examples.lora:model
  optimizer: {call: "torch.optim:AdamW", lr: 1e-3}
  params:
    pretrained: distilbert/distilgpt2
    rank: 8
    batch_size: 5
    max_tokens: 64

run:
  model_dir: runs/lora
  random_seed: 0
  max_restarts_without_progress: 10
  clip_grad_norm: 1
  save_checkpoints_steps: 5

train:
  input_fn: torchest.examples.lora:input_fn
  epochs:  # as many as it takes
  max_steps: 20

eval:
  input_fn: torchest.examples.lora:input_fn
