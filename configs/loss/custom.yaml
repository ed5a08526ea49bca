# Any loss class or function: loss._target_=keras.losses.LogCosh. Further keys are its arguments.
_target_: ???
