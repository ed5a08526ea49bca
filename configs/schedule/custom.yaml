# Any schedule: schedule._target_=keras.optimizers.schedules.PolynomialDecay, and its arguments.
_target_: ???
