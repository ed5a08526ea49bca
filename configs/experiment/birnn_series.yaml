# @package _global_
# A bidirectional SimpleRNN on your series: data.path=FILE data.target=COLUMN.
defaults:
  - override /data: series
  - override /model: simple_rnn

model:
  bidirectional: true
train:
  batch_size: 64
  keep: best
