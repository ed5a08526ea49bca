# A linear warm-up to optimizer.learning_rate, then a cosine. Both scale with the run.
defaults:
  - /types/Cosine@_here_
  - _self_
