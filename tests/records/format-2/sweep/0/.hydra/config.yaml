data:
  _target_: macml.runner.data.bundled.load
  validation: null
  test: 0.0
  limit: null
  split_seed: 0
  folds: null
  fold: null
  splitter: auto
  name: digits
model:
  _target_: macml.runner.models.mlp.build
  units: 8
  layers: 2
  activation: relu
  dropout: 0.0
optimizer:
  _target_: keras.optimizers.Adam
  learning_rate: 0.0001
  weight_decay: null
  clipnorm: null
  global_clipnorm: null
  clipvalue: null
  beta_1: 0.9
  beta_2: 0.999
  epsilon: 1.0e-07
  amsgrad: false
schedule:
  _target_: null
loss:
  _target_: null
  label_smoothing: 0.0
callbacks: {}
train:
  epochs: 3
  batch_size: 32
  keep: last
  monitor: null
  direction: auto
  metrics: null
  class_weight: null
  precision: float32
  scale_target: true
  linear_start: false
  score_test: true
  jit_compile: null
  steps_per_execution: null
seed: 0
device: auto
debug: false
fallback:
  enabled: true
  start_with: null
  race: true
  remember: true
  parity: true
  strict: false
  max_slowdown: null
  max_restarts: null
  allow_inexact_micro_batch: false
monitor:
  hang_seconds: null
  memory_limit_mb: null
checkpoint:
  every_seconds: null
  allow_changed_model: false
mlflow:
  enabled: false
  tracking_uri: null
  experiment: macml
  run_name: null
sweep:
  objective: null
  direction: auto
  repeats: 1
  refit: false
  rerun_failed: false
  prune: true
  max_hours: null
