"""The test device's ReLU is wrong only during the last validation, or only in short batches."""

import contextlib
import os

import keras
import numpy as np

WHEN = os.environ.get("WRONG_ONLY_IN")


class Switch(keras.callbacks.Callback):
    epoch, held = 0, contextlib.ExitStack()

    def break_relu_if(self, condition):
        if condition:
            import device

            self.held.enter_context(device.switched(wrong_relu=True))

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_test_begin(self, logs=None):
        self.break_relu_if(WHEN == "last_validation" and self.epoch == 11)

    def on_train_batch_begin(self, batch, logs=None):
        self.break_relu_if(WHEN == "short_batches" and batch == 9 and self.epoch > 0)

    def mend(self, *args, **kwargs):
        self.held.close()

    on_test_end = on_train_batch_end = mend


keras.utils.set_random_seed(0)
x = np.random.normal(size=(310, 8)).astype("float32")
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
y = np.abs(x).sum(1)
history = model.fit(
    x, y, epochs=12, validation_data=(x[:64], y[:64]), callbacks=[Switch()], verbose=0, shuffle=False
)
print(history.history["loss"][-1], history.history["val_loss"][-1])
