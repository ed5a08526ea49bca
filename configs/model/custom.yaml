# Your own function or class: model._target_=my_module.build. Further keys are its arguments.
defaults:
  - /types/Model@_here_
  - _self_
