import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.randn(256, 8).astype("f")
names = ["cat", "dog", "bird"]
net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(3)])
index = keras.ops.argmax(net.outputs[0], -1)
m = keras.Model(
    net.inputs[0], keras.layers.StringLookup(vocabulary=names, invert=True, num_oov_indices=0)(index)
)
got = m.predict(x, verbose=0).astype(str)
w1, b1, w2, b2 = net.get_weights()
right = np.array(names)[(np.maximum(x @ w1 + b1, 0) @ w2 + b2).argmax(1)]
print("wrong labels:", (got != right).sum(), "of", len(x))
