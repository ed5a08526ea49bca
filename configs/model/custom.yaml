# Your own function or class: model._target_=my_module.build. Further keys are its arguments.
_target_: ???
