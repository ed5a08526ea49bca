hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: /nonexistent/project/script-sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: "macml-train trains a Keras model, and keeps going when the GPU fails.\n\
      \n  macml-train                                   a small job that needs no\
      \ network\n  macml-train +experiment=resnet_cifar train.epochs=2\n  macml-train\
      \ data=table data.path=FILE data.target=COLUMN\n  macml-train model=custom model._target_=my_module.build\n\
      \  macml-train -m optimizer.learning_rate=1e-3,1e-2\n  macml-train resume=RUN_DIR\
      \ [train.epochs=N]\n  macml-train log=RUN_DIR [mlflow.tracking_uri=URI]\n  macml-train\
      \ --config-dir my_configs +experiment=mine\n\nGroups (group=option, and +experiment=option)\n\
      \n$APP_CONFIG_GROUPS\nSettings (key=value)\n\n$CONFIG\n--cfg job prints the\
      \ settings alone, and --hydra-help lists Hydra's flags.\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: null
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.sweep.dir='/nonexistent/project/script-sweep'
    task:
    - mlflow.enabled=false
  job:
    name: macml-train
    chdir: false
    override_dirname: mlflow.enabled=false
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /nonexistent/project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: macml.configs
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      callbacks: null
      loss: auto
      schedule: constant
      optimizer: adam
      data: digits
      model: mlp
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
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
  units: 128
  layers: 2
  activation: relu
  dropout: 0.0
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
  epochs: 20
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
  strict: true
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
  prune: false
  max_hours: null
