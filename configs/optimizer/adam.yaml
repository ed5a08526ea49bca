# Add any other argument of Adam with +optimizer.NAME=VALUE.
defaults:
  - /types/Adam@_here_
  - _self_

_target_: keras.optimizers.Adam
