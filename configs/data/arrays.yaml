# @package _global_
# An .npz file, or .npy or IDX files: data.path=FILE [data.labels=FILE].
defaults:
  - /types/Arrays@data
  - _self_
  - override /model: auto
