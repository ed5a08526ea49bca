import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.randn(256, 8).astype("f")
net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(3)])
got = keras.Model(net.inputs[0], keras.ops.argmax(net.outputs[0], -1)).predict(x, verbose=0)
w1, b1, w2, b2 = net.get_weights()
print("wrong classes:", (got != (np.maximum(x @ w1 + b1, 0) @ w2 + b2).argmax(1)).sum(), "of 256")
