# @package _global_
# Sliding windows over the rows of a table: data.path=FILE data.target=COLUMN.
defaults:
  - /types/Series@data
  - _self_
  - override /model: lstm

train:
  batch_size: 64
  keep: best
  linear_start: true
