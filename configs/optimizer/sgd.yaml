# Add any other argument of SGD with +optimizer.NAME=VALUE.
defaults:
  - /types/Sgd@_here_
  - _self_

_target_: keras.optimizers.SGD
learning_rate: 0.01
