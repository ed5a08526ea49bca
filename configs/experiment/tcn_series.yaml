# @package _global_
# A temporal convolutional network on your series: data.path=FILE data.target=COLUMN.
defaults:
  - override /data: series
  - override /model: tcn

train:
  batch_size: 64
  keep: best
