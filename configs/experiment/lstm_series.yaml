# @package _global_
# An LSTM on your series: data.path=FILE data.target=COLUMN.
defaults:
  - override /data: series
  - override /model: lstm

train:
  batch_size: 64
  keep: best
