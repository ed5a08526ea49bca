# Add any other argument of RMSprop with +optimizer.NAME=VALUE.
defaults:
  - /types/Rmsprop@_here_
  - _self_

_target_: keras.optimizers.RMSprop
