# Fine-tuning DistilBERT on synthetic reviews:  torchest run configs/sentiment.yaml
# It needs the extra `huggingface`. The model is downloaded once, unless `pretrained` is a folder.
version: 1

estimator:
  model_fn: torchest.examples.sentiment:model_fn
  model: torchest.examples.sentiment:model
  optimizer: {call: "torch.optim:AdamW", lr: 5e-5}
  lr_scheduler: torchest.examples.sentiment:warm_up_and_decay
  params:
    pretrained: distilbert/distilbert-base-uncased
    batch_size: 16

run:
  model_dir: runs/sentiment
  random_seed: 0
  max_restarts_without_progress: 10
  clip_grad_norm: 1
  keep_checkpoint_max: 1

train:
  input_fn: torchest.examples.sentiment:input_fn
  epochs:  # as many as it takes
  max_steps: 30

eval:
  input_fn: torchest.examples.sentiment:input_fn
