import keras
import network
import numpy as np

RATE = 0.001
keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
with open("notes.txt", "a") as notes:
    print("started", file=notes)
history = network.build(RATE).fit(x, np.sin(x).sum(axis=1), epochs=100, shuffle=False, verbose=0)
print(len(history.epoch), history.history["loss"][-1])
