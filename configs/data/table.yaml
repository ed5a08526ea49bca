# @package _global_
# A table in CSV, .xlsx, JSON Lines or Parquet: data.path=FILE data.target=COLUMN.
defaults:
  - /types/Table@data
  - _self_
  - override /model: mlp

train:
  keep: best
  linear_start: true
