# @package _global_
# Your own function: data._target_=my_module.load. Further keys are its arguments.
defaults:
  - /types/CustomData@data
  - _self_
  - override /model: auto
