# Any optimizer: optimizer._target_=keras.optimizers.Adafactor. Further keys are its arguments.
_target_: ???
learning_rate: 0.001
