# Any schedule: schedule._target_=keras.optimizers.schedules.PolynomialDecay, and its arguments.
defaults:
  - /types/Schedule@_here_
  - _self_

_target_: ???
