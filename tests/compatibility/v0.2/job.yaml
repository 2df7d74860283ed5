# What torchest 0.2 stores. Never regenerate this folder: add one for each new format version.
version: 1

estimator:
  model_fn: tests.compatibility.model:model_fn
  model: tests.compatibility.model:Model
  optimizer: {call: "torch.optim:Adagrad", lr: 0.1}
  lr_scheduler: {call: "torch.optim.lr_scheduler:MultiStepLR", milestones: [2, 6], gamma: 0.5}
  params: {batch_size: 3}

run:
  model_dir: ${MODEL_DIR}
  random_seed: 7
  save_checkpoints_steps: 3
  keep_checkpoint_max: 1
  save_summary_steps: 0
  log_step_count_steps: null

strategy: {type: parameter_server, num_workers: 1, num_ps: 2}

train:
  input_fn: tests.compatibility.model:input_fn
  max_steps: 3
  epochs: null
  resume_input: true

eval:
  input_fn: tests.compatibility.model:input_fn
  best_metric: loss
  exporters:
    - type: BestExporter
      name: best
      serving_input_receiver_fn: tests.compatibility.model:receiver
