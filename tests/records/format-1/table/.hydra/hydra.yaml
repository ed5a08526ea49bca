hydra:
  run:
    dir: /nonexistent/project/table
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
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
  mode: RUN
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.run.dir=table
    task:
    - data=table
    - data.path=houses.csv
    - train.epochs=2
    - mlflow.enabled=false
    - data.target=price
    - model.units=8
  job:
    name: macml-train
    chdir: false
    override_dirname: data.path=houses.csv,data.target=price,data=table,mlflow.enabled=false,model.units=8,train.epochs=2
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
    output_dir: /nonexistent/project/table
    choices:
      callbacks: null
      loss: auto
      schedule: constant
      optimizer: adam
      data: table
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
