# Mean squared error, in the target's own units.
defaults:
  - /types/Loss@_here_
  - _self_

_target_: keras.losses.MeanSquaredError
