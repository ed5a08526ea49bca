# optimizer.learning_rate throughout.
defaults:
  - /types/Schedule@_here_
  - _self_
