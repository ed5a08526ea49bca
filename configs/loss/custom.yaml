# Any loss class or function: loss._target_=keras.losses.LogCosh. Further keys are its arguments.
defaults:
  - /types/Loss@_here_
  - _self_

_target_: ???
