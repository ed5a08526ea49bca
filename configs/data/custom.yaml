# @package _global_
# Your own function: data._target_=my_module.load. Further keys are its arguments.
defaults:
  - _self_
  - override /model: auto

data:
  _target_: ???
  validation: null
  test: 0.0
  limit: null
  split_seed: 0
  folds: null
  fold: null
  splitter: auto
  task: auto
  classes: null
  steps: null
  validation_steps: null
