"""A script with all that `gpu_tuning` rewrites. Prints its history, and what it then computes by hand."""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
x, y = np.random.rand(40, 6, 4, 1).astype("float32"), np.arange(40) % 3
inputs = keras.Input((6, 4, 1))
h = layers.BatchNormalization(momentum=0.5)(
    layers.Conv2D(2, 1, use_bias=False, kernel_regularizer="l2")(inputs)
)
h = layers.Conv1D(5, 3, dilation_rate=2, padding="causal", activation="tanh")(layers.Reshape((6, 8))(h))
h = layers.MultiHeadAttention(2, 3, use_bias=False, dropout=0.1)(h, h[:, :4])
model = keras.Model(inputs, layers.Dense(3)(layers.Dropout(0.2)(layers.Flatten()(h))))
model.set_weights([np.random.uniform(0.1, 0.5, weight.shape) for weight in model.get_weights()])
optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.02, 12), weight_decay=0.3)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
seen = model.fit(x, y, 16, 3, 0, validation_data=(x, y), shuffle=False).history

# These update inside a branch, which reads the counter that is kept on the host.
for name, other in {
    "accumulating": keras.optimizers.Adam(0.05, gradient_accumulation_steps=2, use_ema=True, clipnorm=1.0),
    "scaling": keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(0.01)),
}.items():
    linear = keras.Sequential(
        [keras.Input((6, 4, 1)), layers.Flatten(), layers.Dense(1, kernel_initializer="ones")]
    )
    linear.compile(other, "mse")
    seen[name] = linear.fit(x, y, 8, 2, 0, shuffle=False).history["loss"]

small = keras.Sequential([keras.Input((2, 2, 1)), layers.BatchNormalization()])
with tf.GradientTape() as tape:
    tape.watch(given := tf.constant(x[:2, :2, :2]))
    outputs = small(given, training=True)
seen["jacobian"] = tape.jacobian(outputs, given).numpy().ravel().tolist()
print(json.dumps(seen))
