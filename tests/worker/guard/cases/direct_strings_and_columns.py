import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x = np.random.randn(256, 8).astype("f")
net = lambda: keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu")])
right = lambda m: np.maximum(x @ m.get_weights()[0] + m.get_weights()[1], 0)
a = net()
features = a(x).numpy()
print(f"a) direct call: {np.linalg.norm(features - right(a)) / np.linalg.norm(right(a)):.1%} off")
names = np.array(["cat", "dog"])
b = net()
got = (
    tf.function(lambda t: tf.gather(tf.constant(names), tf.cast(tf.reduce_sum(b(t), 1) > 5, tf.int32)))(x)
    .numpy()
    .astype(str)
)
print(
    "b) tf.function that returns strings:",
    (got != names[(right(b).sum(1) > 5) * 1]).sum(),
    "of 256 labels wrong",
)
c = net()
score = keras.ops.sigmoid(keras.ops.sum(c.outputs[0], 1, keepdims=True) - 5)
price = keras.layers.Rescaling(1e4, 3e5)(c.inputs[0][:, :1])
got = keras.Model(c.inputs[0], keras.ops.concatenate([price, score], 1)).predict(x, verbose=0)[:, 1]
print(
    "c) predict of [price, probability]:",
    ((got > 0.5) != (right(c).sum(1) > 5)).sum(),
    "of 256 decisions wrong",
)
head = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
head.compile("sgd", "mse")
head.fit(features, x[:, 0], verbose=0)  # a head with no ReLU, trained on the wrong features
