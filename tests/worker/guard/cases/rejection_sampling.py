import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
m = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
opt = keras.optimizers.SGD(0.01)


@tf.function
def step(positive):
    negative = tf.random.uniform([256], 0, 8, tf.int32)
    while tf.reduce_any(negative == positive):  # draw again where the negative sample is the positive item
        negative = tf.where(negative == positive, tf.random.uniform([256], 0, 8, tf.int32), negative)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.softplus(m(tf.one_hot(negative, 8)) - m(tf.one_hot(positive, 8))))
    opt.apply_gradients(zip(tape.gradient(loss, m.trainable_weights), m.trainable_weights))
    return loss


for _ in range(5):
    loss = step(tf.zeros([256], tf.int32))
print("done", float(loss))
