# For a model that computes its own loss, in train_step, compute_loss or add_loss.
defaults:
  - /types/Loss@_here_
  - _self_
