# @package _global_
# Units x dropout x layers under GroupKFold, on your series: data.path=FILE data.target=COLUMN data.group=COLUMN.
defaults:
  - override /data: series
  - override /model: lstm

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.units: 32,64
      model.dropout: 0.0,0.2
      model.layers: 1,2
data:
  split_by: group
  splitter: group
  folds: 3
train:
  batch_size: 64
  keep: best
