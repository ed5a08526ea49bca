"""Scripts as Metal's users write them, on the digits: `python workloads.py NAME`. It knows nothing of macml."""

import sys

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import GroupKFold
from tensorflow import keras

layers = keras.layers
keras.utils.set_random_seed(1)
digits = load_digits()
order = np.random.permutation(len(digits.target))
images, labels = (digits.images[order] / 16).astype("float32"), digits.target[order]
x, y, x_test, y_test = images[:1440], labels[:1440], images[1440:], labels[1440:]


def compiled(*middle, optimizer="adam", shape=(8, 8), xla=False):
    model = keras.Sequential([keras.Input(shape), *middle, layers.Dense(10, activation="softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=xla)
    return model


def dense():
    return [layers.Flatten(), layers.Dense(64, activation="relu")]


def convolutions():
    return [
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(16, 3),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
    ]


def fitted(model, epochs=6):
    model.fit(x, y, epochs=epochs, validation_split=0.1, verbose=2)
    return model.evaluate(x_test, y_test, verbose=0)[1]


def check_script():
    return fitted(compiled(*convolutions(), layers.Flatten(), xla=True))


def adamw():
    return fitted(compiled(*dense(), optimizer=keras.optimizers.AdamW(3e-3)))


def cnn():
    return fitted(compiled(*convolutions(), layers.MaxPooling2D(), *dense()))


def relu():
    return fitted(compiled(*dense(), *dense()))


def fine_tuning():
    from device.models import IntegerSum

    return fitted(compiled(*dense(), IntegerSum()))


def embedding():
    model = compiled(layers.Rescaling(3.9), layers.Flatten(), layers.Embedding(4, 4), *dense())
    return fitted(model)


def augmented():
    model = compiled(layers.Reshape((8, 8, 1)), layers.RandomContrast(0.1), *dense())
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(32)
    model.fit(data, epochs=6, verbose=2)
    return model.evaluate(x_test, y_test, verbose=0)[1]


def predict_loop():
    model = compiled(*dense())
    fitted(model)
    guesses = [model.predict(batch, verbose=0).argmax(1) for batch in np.array_split(x_test, 60)]
    return np.mean(np.concatenate(guesses) == y_test)


def generator():
    def batches():
        while True:
            rows, padding = np.random.randint(len(x), size=32), np.random.randint(3)
            yield np.pad(x[rows], ((0, 0), (0, padding), (0, 0))), y[rows]

    middle = [layers.Conv1D(64, 5, activation="relu", padding="same"), layers.GlobalMaxPooling1D()]
    model = compiled(*middle, shape=(None, 8), optimizer=keras.optimizers.Adam(1e-2))
    model.fit(batches(), steps_per_epoch=45, epochs=6, verbose=2)
    return model.evaluate(x_test, y_test, verbose=0)[1]


def bidirectional_rnn():
    return fitted(compiled(layers.Bidirectional(layers.SimpleRNN(32)), *dense()))


def lstm_grid():
    scores = []
    for kept, held in GroupKFold(2).split(x, groups=np.arange(len(x)) % 6):
        keras.backend.clear_session()
        model = compiled(layers.LSTM(32), optimizer=keras.optimizers.Adam(2e-2))
        model.fit(x[kept], y[kept], epochs=6, verbose=0)
        scores.append(model.evaluate(x[held], y[held], verbose=0)[1])
    return np.mean(scores)


if __name__ == "__main__":
    print(f"accuracy: {globals()[sys.argv[1]]():.4f}")
