"""Trains one of five small models with Keras on PyTorch, and prints its losses as JSON on the last line.

python script.py MODEL [FAULT=WHEN@EPOCH]. The second argument turns a fault of the test device on in mid-run.
"""

import json
import os
import sys

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import torch
from keras import layers

KIND = sys.argv[1]
EPOCHS = int(os.environ.get("EPOCHS", 4))
ROWS = 72  # So that each epoch ends on a short batch.


def turn_fault_on(epoch):
    for argument in sys.argv[2:]:
        setting, _, at = argument.partition("@")
        name, _, when = setting.partition("=")
        if epoch == int(at):
            os.environ.update({"TEST_MPS_FAULTS": "1", f"TEST_MPS_{name.upper()}": when})


def mlp(x):
    # Joining two branches gives each of them a gradient that is not dense.
    branches = [layers.Dense(16, "relu")(layers.Flatten()(x)) for _ in range(2)]
    return layers.Dropout(0.3)(layers.Concatenate()(branches))


def cnn(x):
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(layers.Reshape((4, 4, 2))(x)))
    x = layers.DepthwiseConv2D(3, padding="same", activation="relu")(layers.ReLU()(x))
    return layers.Flatten()(layers.MaxPooling2D()(x))


def lstm(x):
    return layers.Dense(8, "relu")(layers.LSTM(8)(x))


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    return layers.GlobalAveragePooling1D()(layers.Dense(8, "relu")(x))


def train_by_hand(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    data = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    losses = []
    for epoch in range(EPOCHS):
        turn_fault_on(epoch)
        for inputs, labels in torch.utils.data.DataLoader(data, 16, shuffle=True):
            logits = model(inputs, training=True)
            loss = torch.nn.functional.cross_entropy(logits, labels.to(logits.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return losses


def train_with_fit(model, x, y):
    model.compile(
        keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"]
    )
    switch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: turn_fault_on(epoch))
    options = {"validation_data": (x[:20], y[:20]), "callbacks": [switch], "verbose": 0}
    history = model.fit(x, y, batch_size=16, epochs=EPOCHS, **options).history
    return [*history["loss"], *history["val_loss"], model.evaluate(x, y, verbose=0)[0]]


keras.utils.set_random_seed(int(os.environ.get("SEED", 0)))
x = np.random.normal(size=(ROWS, 4, 8)).astype("float32")
y = x[:, 0, :3].argmax(axis=1)
inputs = keras.Input((4, 8))
body = {"mlp": mlp, "cnn": cnn, "lstm": lstm, "attention": attention, "loop": mlp}[KIND]
model = keras.Model(inputs, layers.Dense(3)(body(inputs)))
losses = (train_by_hand if KIND == "loop" else train_with_fit)(model, x, y)
print(json.dumps([*losses, float(np.abs(model.predict(x[:5], verbose=0)).mean())]))
