# Dense layers over the flattened input.
defaults:
  - /types/Mlp@_here_
  - _self_
