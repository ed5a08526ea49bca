reduce_lr:
  _target_: keras.callbacks.ReduceLROnPlateau
  monitor: val_loss
  factor: 0.5
  patience: 3
