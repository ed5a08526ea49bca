"""A short, healthy script: a small convolutional network with BatchNorm is trained, evaluated and asked to predict."""

import sys

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(2000, 16, 16, 3)).astype("float32")
y = x[:, 0, 0].argmax(axis=1)
blocks = [[layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU()] for width in (16, 32)]
head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((16, 16, 3)), *blocks[0], *blocks[1], *head])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, epochs=int(sys.argv[1]), validation_split=0.2, verbose=2)
print(model.evaluate(x, y, verbose=0), model.predict(x[:500], verbose=0).sum())
