"""`model.predict` on one small batch after another. Prints the seconds a call."""

import json
import sys
import time

import keras
import numpy as np

model, x = keras.models.load_model(sys.argv[1]), np.zeros((8, 8, 8, 1), "float32")
model.predict(x, verbose=0)
began = time.monotonic()
for _ in range(30):
    model.predict(x, verbose=0)
print(json.dumps({"seconds": (time.monotonic() - began) / 30}))
