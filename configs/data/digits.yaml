# @package _global_
# scikit-learn's 1,797 handwritten digits: 8x8, scaled to 0..1.
defaults:
  - /types/Bundled@data
  - _self_
  - override /model: mlp

data:
  name: digits
