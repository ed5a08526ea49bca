# @package _global_
# A GRU on your series: data.path=FILE data.target=COLUMN.
defaults:
  - override /data: series
  - override /model: gru

train:
  batch_size: 64
  keep: best
