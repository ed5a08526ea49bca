# @package _global_
# scikit-learn's 442 diabetes patients: a regression on 10 measurements.
defaults:
  - /types/Bundled@data
  - _self_
  - override /model: mlp

data:
  name: diabetes
