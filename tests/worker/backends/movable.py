"""Tiny models for the digits, since MLX on Linux compiles each fused kernel with g++."""

import keras
from keras import layers


def _stack(input_shape, num_outputs, *middle):
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(num_outputs)])


def mlp(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), layers.Dense(16, activation="relu"))


def cnn(input_shape, num_outputs):
    middle = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return _stack(input_shape, num_outputs, layers.Reshape((8, 8, 1)), *middle, layers.Flatten())


def lstm(input_shape, num_outputs):
    middle = [layers.Reshape((4, 16)), layers.LSTM(8), layers.Dense(8, activation="relu")]
    return _stack(input_shape, num_outputs, *middle)


def random_embedding(input_shape, num_outputs):
    tokens = layers.Lambda(lambda x: keras.ops.cast(x * 4, "int32"))
    middle = [layers.Flatten(), tokens, layers.Embedding(5, 2), layers.Flatten()]
    return _stack(input_shape, num_outputs, *middle, layers.GaussianNoise(0.1), layers.Dropout(0.3))


def tensorflow_relu(input_shape, num_outputs):
    import tensorflow as tf

    return _stack(input_shape, num_outputs, layers.Flatten(), layers.Dense(16, activation=tf.nn.relu))
