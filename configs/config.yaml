# The keys and their defaults are the dataclasses beside this file: `macml-train --cfg job` prints them.
defaults:
  - types/Config@_here_
  - model: mlp # before data, whose options name the model that suits them
  - data: digits
  - optimizer: adam
  - schedule: constant
  - loss: auto
  - callbacks: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: macml-train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  help:
    template: |
      macml-train trains a Keras model, and keeps going when the GPU fails.

        macml-train                                   a small job that needs no network
        macml-train +experiment=resnet_cifar train.epochs=2
        macml-train data=table data.path=FILE data.target=COLUMN
        macml-train model=custom model._target_=my_module.build
        macml-train -m optimizer.learning_rate=1e-3,1e-2
        macml-train resume=RUN_DIR [train.epochs=N]
        macml-train like=RUN_DIR [KEY=VALUE ...]
        macml-train log=RUN_DIR [mlflow.tracking_uri=URI]
        macml-train --config-dir my_configs +experiment=mine

      Groups (group=option, and +experiment=option)

      $APP_CONFIG_GROUPS
      Settings (key=value)

      $CONFIG
      --cfg job prints the settings alone, and --hydra-help lists Hydra's flags.
