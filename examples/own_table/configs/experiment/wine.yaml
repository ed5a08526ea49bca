# @package _global_
defaults:
  - override /data: table
  - override /model: custom
  - override /callbacks: early_stopping

data:
  path: wine.csv
  target: cultivar
  test: 0.15
model:
  _target_: wine_model.build
  width: 16
optimizer:
  learning_rate: 0.01
train:
  epochs: 15
  keep: best
