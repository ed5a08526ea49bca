# Squared error up to delta, and absolute error beyond it.
defaults:
  - /types/Loss@_here_
  - _self_

_target_: keras.losses.Huber
delta: 1.0
