"""No Keras, no tape and no trainable variable: a `tf.function`, and then eager turns of `steps`."""

import numpy as np
import tensorflow as tf

import macml.runner

x = np.random.default_rng(0).normal(size=(6, 8, 4)).astype("float32")
print(float(tf.function(lambda batch: tf.reduce_sum(tf.nn.relu(batch)))(x)))
total = tf.Variable(0.0, trainable=False)
for _, batch in macml.runner.steps(list(x), total):
    total.assign_add(tf.reduce_sum(tf.nn.relu(batch)))
print(float(total))
