"""Three trainings after Keras's own examples: a GradientTape loop, a WGAN-GP and a VAE. Prints their last losses.

Each argument is one round. In a round other than 0, one weight of each model is first changed in its last bit.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits

DIGITS, LABELS = load_digits(return_X_y=True)
DIGITS = (DIGITS / 16).astype("float32")


def change_one_bit(model, number):
    if number:
        kernel = model.trainable_weights[0]
        values = kernel.numpy()
        place = np.random.default_rng(number).integers(values.size)
        values.flat[place] = np.nextafter(values.flat[place], np.float32(np.inf))
        kernel.assign(values)


def dense(inputs, *sizes, last=None):
    hidden = [layers.Dense(size, "relu") for size in sizes[:-1]]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(sizes[-1], last)])


def tape_loop(number):
    model, optimizer = dense(64, 64, 64, 10), keras.optimizers.Adam(1e-3)
    change_one_bit(model, number)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
        return loss

    for _ in range(20):
        for first in range(0, 1792, 32):
            loss = step(DIGITS[first : first + 32], LABELS[first : first + 32])
    return float(loss)


class Wgan(keras.Model):
    def __init__(self):
        super().__init__()
        self.critic, self.generator = dense(64, 64, 32, 1), dense(8, 64, 64, last="sigmoid")
        self.of_critic = keras.optimizers.Adam(2e-4, beta_1=0.5, beta_2=0.9)
        self.of_generator = keras.optimizers.Adam(2e-4, beta_1=0.5, beta_2=0.9)
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean("d_loss")
        self.built = True

    def train_step(self, real):
        for _ in range(3):
            with tf.GradientTape() as tape:
                fake = self.generator(keras.random.normal((32, 8), seed=self.seeds))
                between = real + keras.random.uniform((32, 1), seed=self.seeds) * (fake - real)
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    scores = self.critic(between)
                penalty = ops.mean((tf.norm(inner.gradient(scores, between), axis=1) - 1) ** 2)
                loss = ops.mean(self.critic(fake)) - ops.mean(self.critic(real)) + 10 * penalty
            self.of_critic.apply(tape.gradient(loss, self.critic.weights), self.critic.weights)
        with tf.GradientTape() as tape:
            score = -ops.mean(self.critic(self.generator(keras.random.normal((32, 8), seed=self.seeds))))
        self.of_generator.apply(tape.gradient(score, self.generator.weights), self.generator.weights)
        self.tracker.update_state(loss)
        return {"d_loss": self.tracker.result()}


def wgan_gp(number):
    model = Wgan()
    change_one_bit(model.critic, number)
    model.compile(jit_compile=False)
    return model.fit(DIGITS[:1792], epochs=10, shuffle=False, verbose=0).history["d_loss"][-1]


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = dense(64, 64, 16, 4), dense(2, 64, 64, last="sigmoid")
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean("kl_loss")
        self.built = True

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            z = mean + ops.exp(log_variance / 2) * keras.random.normal((32, 2), seed=self.seeds)
            kl = ops.mean(ops.sum(-0.5 * (1 + log_variance - mean**2 - ops.exp(log_variance)), axis=1))
            loss = 64 * ops.mean(keras.losses.binary_crossentropy(x, self.decoder(z))) + kl
        weights = [*self.encoder.weights, *self.decoder.weights]
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.tracker.update_state(kl)
        return {"kl_loss": self.tracker.result()}


def vae(number):
    model = Vae()
    change_one_bit(model.encoder, number)
    model.compile(keras.optimizers.Adam(), jit_compile=False)
    return model.fit(DIGITS[:1792], epochs=20, shuffle=False, verbose=0).history["kl_loss"][-1]


losses = {}
for train in (tape_loop, wgan_gp, vae):
    for number in map(int, sys.argv[1:]):
        keras.utils.set_random_seed(0)
        losses.setdefault(train.__name__, []).append(train(number))
print(json.dumps(losses))
