# Add any other argument of Lion with +optimizer.NAME=VALUE.
defaults:
  - /types/Optimizer@_here_
  - _self_

_target_: keras.optimizers.Lion
learning_rate: 0.0001
