# Any optimizer: optimizer._target_=keras.optimizers.Adafactor. Further keys are its arguments.
defaults:
  - /types/Optimizer@_here_
  - _self_
