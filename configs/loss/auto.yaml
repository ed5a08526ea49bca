# Cross-entropy for classes, and mean squared error for values.
defaults:
  - /types/AutoLoss@_here_
  - _self_
