data:
  _target_: macml.runner.data.series.load
  validation: null
  test: 0.0
  limit: null
  split_seed: 0
  folds: null
  fold: null
  splitter: auto
  path: levels.csv
  target: level
  task: auto
  id: null
  group: null
  time: null
  delimiter: null
  decimal: null
  encoding: null
  header_row: null
  date_format: null
  drop_unlabelled: false
  features: null
  drop: []
  categorical: []
  max_categories: 100
  window: 6
  horizon: 1
  stride: 1
  split_by: time
model:
  _target_: macml.runner.models.recurrent.build
  cell: lstm
  units: 4
  layers: 1
  dropout: 0.0
  bidirectional: false
optimizer:
  _target_: keras.optimizers.Adam
  learning_rate: 0.001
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
  epochs: 2
  batch_size: 32
  keep: last
  monitor: null
  metrics: null
  class_weight: null
  precision: float32
  scale_target: true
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
  max_slowdown: null
  max_restarts: null
  allow_inexact_micro_batch: false
monitor:
  hang_seconds: null
  memory_limit_mb: null
checkpoint:
  every_seconds: null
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
