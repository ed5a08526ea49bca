# Squared error up to delta, and absolute error beyond it.
defaults:
  - /types/Huber@_here_
  - _self_
