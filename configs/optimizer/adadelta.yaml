# Add any other argument of Adadelta with +optimizer.NAME=VALUE.
defaults:
  - /types/Optimizer@_here_
  - _self_

_target_: keras.optimizers.Adadelta
