"""A VAE, a GAN, a diffusion step and a tape loop. Their draws are made on the CPU, so every device gets the same."""

import sys

import keras
import numpy as np
import tensorflow as tf

X = np.random.default_rng(0).uniform(size=(128, 8)).astype("float32")


def net(inputs, outputs):
    model = keras.Sequential(
        [keras.Input((inputs,)), keras.layers.Dense(24, "relu"), keras.layers.Dense(outputs)]
    )
    model.set_weights([np.random.normal(size=weight.shape) * 0.3 for weight in model.get_weights()])
    return model


def draw(function, rows, width):
    with tf.device("/CPU:0"):
        return function((rows, width))


def descend(optimizer, tape, loss, weights):
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = net(8, 4), net(2, 8)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, spread = tf.split(self.encoder(x), 2, 1)
            code = mean + tf.exp(spread / 2) * draw(tf.random.normal, tf.shape(x)[0], 2)
            loss = tf.reduce_mean((self.decoder(code) - x) ** 2) + 0.1 * tf.reduce_mean(
                mean**2 + tf.exp(spread) - spread
            )
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"error": loss}


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = net(4, 8), net(8, 1)
        # Betas that float32 holds exactly. The fused update rounds others, and a GAN magnifies that.
        self.for_maker = keras.optimizers.Adam(0.005, beta_1=1 - 2**-3, beta_2=1 - 2**-10)
        self.for_judge = keras.optimizers.SGD(0.05)

    @tf.function
    def train_step(self, real):
        noise = draw(tf.random.normal, tf.shape(real)[0], 4)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.softplus(self.judge(self.maker(noise))) + tf.nn.softplus(-self.judge(real))
            )
        descend(self.for_judge, tape, loss, self.judge.trainable_weights)
        with tf.GradientTape() as tape:
            fooling = tf.reduce_mean(tf.nn.softplus(-self.judge(self.maker(noise))))
        descend(self.for_maker, tape, fooling, self.maker.trainable_weights)
        return {"error": loss}


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        self.denoiser, self.average = net(9, 8), net(9, 8)

    def train_step(self, x):
        rows = tf.shape(x)[0]
        noise, level = draw(tf.random.normal, rows, 8), draw(tf.random.uniform, rows, 1)
        with tf.GradientTape() as tape:
            guess = self.denoiser(tf.concat([tf.sqrt(1 - level) * x + tf.sqrt(level) * noise, level], 1))
            loss = tf.reduce_mean((guess - noise) ** 2)
        descend(self.optimizer, tape, loss, self.denoiser.trainable_weights)
        for average, weight in zip(self.average.weights, self.denoiser.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return {"error": loss}


class TapeLoop:
    def __init__(self):
        self.model, self.optimizer = net(8, 1), keras.optimizers.SGD(0.05)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.model(x) - x[:, :1] * x[:, 1:2]) ** 2)
        descend(self.optimizer, tape, loss, self.model.trainable_weights)
        return {"error": loss}


MODELS = {"vae": Vae, "gan": Gan, "diffusion": Diffusion, "tape_loop": TapeLoop}


def built(name, seed=0):
    keras.utils.set_random_seed(seed)
    model = MODELS[name]()
    if isinstance(model, keras.Model):
        model.compile(keras.optimizers.SGD(0.05, 0.5) if name == "vae" else "adam", jit_compile=False)
    return model


def last_error(name):
    model = built(name)
    if isinstance(model, keras.Model):
        return model.fit(X, epochs=8, shuffle=False, verbose=0).history["error"][-1]
    step = tf.function(model.train_step)
    return [float(step(X)["error"]) for _ in range(32)][-1]


if __name__ == "__main__":
    print(*map(last_error, sys.argv[1:]))
