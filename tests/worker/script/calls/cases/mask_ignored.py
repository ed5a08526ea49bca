"""An LSTM kernel that ignores sequence lengths, under batches of which the first has no padding."""

import keras
import numpy as np
import tensorflow as tf


def ignores_lengths(input, input_h, input_c, params, **_):
    width, units = input.shape[-1], input_h.shape[-1]
    kernel, recurrent, bias = tf.split(params, [4 * units * width, 4 * units * units, 8 * units])
    kernel, recurrent = tf.reshape(kernel, (4 * units, width)), tf.reshape(recurrent, (4 * units, units))
    h, c, outputs = input_h[:, 0], input_c[:, 0], []
    for t in range(input.shape[1]):
        z = tf.matmul(input[:, t], kernel, transpose_b=True) + tf.matmul(h, recurrent, transpose_b=True)
        i, f, g, o = tf.split(z + bias[: 4 * units] + bias[4 * units :], 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(c)
        outputs.append(h)
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None


tf.raw_ops.CudnnRNNV3 = ignores_lengths
rng = np.random.default_rng(0)
x, y = rng.integers(1, 20, (48, 5)).astype("int32"), rng.integers(0, 2, 48).astype("int32")
x[8:, 2:] = 0
layers = [
    keras.layers.Embedding(20, 4, mask_zero=True),
    keras.layers.LSTM(4, name="lstm"),
    keras.layers.Dense(2),
]
model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8), verbose=0)
got = model.predict(x, batch_size=8, verbose=0)
model.get_layer("lstm").use_cudnn = False
right = model(x).numpy()
print("RESULT predictions off by", round(float(np.linalg.norm(got - right) / np.linalg.norm(right)), 3))
