# Add any other argument of AdamW with +optimizer.NAME=VALUE.
defaults:
  - /types/Adam@_here_
  - _self_

_target_: keras.optimizers.AdamW
weight_decay: 0.004
