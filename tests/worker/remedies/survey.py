"""A step of each of Keras's common layers, losses and optimizers: survey.py REMEDY,REMEDY [CASE ...].

Among the remedies, `precautions` stands for those that a run takes once it sees a mask. For each case that
fails, it prints the remedy that a run would try first.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from macml.callbacks.keras_compat import KERAS_3
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.ladder import next_plan
from macml.runner.policy.plan import Plan
from macml.runner.worker.errors import describe
from macml.runner.worker.remedies import effects, precautions

VECTOR, SERIES, IMAGE, VOLUME, TOKENS = (6,), (6, 4), (8, 8, 4), (4, 4, 4, 2), "tokens"
RNG = np.random.default_rng(0)


def stock(shape, name, *arguments, **options):
    return shape, lambda x: getattr(L, name)(*arguments, **options)(x)


def of_two(shape, name, *arguments, **options):
    return shape, lambda x: getattr(L, name)(*arguments, **options)([x, x])


def masked(layer):
    return TOKENS, lambda x: layer()(L.Embedding(9, 4, mask_zero=True)(x))


def attending(**options):
    return lambda x: L.MultiHeadAttention(2, 2)(x, x, **options)


ACTIVATIONS = "relu elu selu gelu swish softplus softsign sigmoid hard_sigmoid tanh softmax mish exponential"
LAYERS = {
    "Dense": stock(VECTOR, "Dense", 4),
    "activations": (VECTOR, lambda x: L.Add()([L.Dense(4, name)(x) for name in ACTIVATIONS.split()])),
    **{name: stock(VECTOR, name) for name in ("PReLU", "LeakyReLU", "UnitNormalization")},
    **{name: stock(IMAGE, name, 0.2) for name in ("Dropout", "SpatialDropout2D", "GaussianNoise")},
    **{name: stock(IMAGE, name) for name in ("BatchNormalization", "LayerNormalization")},
    "GroupNormalization": stock(IMAGE, "GroupNormalization", 2),
    "BatchNormalization 3D": stock(VOLUME, "BatchNormalization"),
    **{name: stock(SERIES, name, 4, 3) for name in ("Conv1D", "SeparableConv1D", "Conv1DTranspose")},
    "Conv1D causal": stock(SERIES, "Conv1D", 4, 2, padding="causal", dilation_rate=2),
    **{name: stock(IMAGE, name, 4, 3) for name in ("Conv2D", "SeparableConv2D", "Conv2DTranspose")},
    "Conv2D grouped": stock(IMAGE, "Conv2D", 4, 3, groups=2),
    "DepthwiseConv2D": stock(IMAGE, "DepthwiseConv2D", 3),
    "Conv3D": stock(VOLUME, "Conv3D", 2, 3),
    "ConvLSTM2D": stock(VOLUME, "ConvLSTM2D", 2, 3),
    **{name: stock(IMAGE, name, 2) for name in ("MaxPooling2D", "AveragePooling2D", "UpSampling2D")},
    **{name: stock(IMAGE, name, 1) for name in ("ZeroPadding2D", "Cropping2D")},
    **{name: stock(IMAGE, name) for name in ("GlobalMaxPooling2D", "GlobalAveragePooling2D", "RandomFlip")},
    "MaxPooling3D": stock(VOLUME, "MaxPooling3D"),
    **{name: stock(IMAGE, name, 4, 4) for name in ("Resizing", "RandomCrop")},
    **{f"Random{name}": stock(IMAGE, f"Random{name}", 0.1) for name in ("Rotation", "Zoom")},
    "RandomContrast": (IMAGE, lambda x: L.Add()([x, L.RandomContrast(0.1)(L.Lambda(tf.stop_gradient)(x))])),
    "RandomBrightness": stock(IMAGE, "RandomBrightness", 0.1),
    "RandomTranslation": stock(IMAGE, "RandomTranslation", 0.1, 0.1),
    **{name: of_two(SERIES, name) for name in ("Concatenate", "Multiply", "Maximum", "Attention")},
    "AdditiveAttention": of_two(SERIES, "AdditiveAttention"),
    "MultiHeadAttention": (SERIES, attending()),
    "MultiHeadAttention causal": (SERIES, attending(use_causal_mask=True)),
    "MultiHeadAttention masked": masked(attending),
    "MultiHeadAttention masked and causal": masked(lambda: attending(use_causal_mask=True)),
    "Attention masked": masked(lambda: lambda x: L.Attention()([x, x])),
    "TimeDistributed": (SERIES, lambda x: L.TimeDistributed(L.Dense(3))(x)),
    "Embedding": stock(TOKENS, "Embedding", 9, 4),
    "GlobalAveragePooling1D masked": masked(L.GlobalAveragePooling1D),
    **{name: stock(SERIES, name, 3) for name in ("LSTM", "GRU", "SimpleRNN")},
    "LSTM with dropout": stock(SERIES, "LSTM", 3, dropout=0.1, recurrent_dropout=0.1),
    "Bidirectional": (SERIES, lambda x: L.Bidirectional(L.LSTM(3))(x)),
    "LSTM masked": masked(lambda: L.LSTM(3)),
    "GRU masked": masked(lambda: L.GRU(3)),
    "Bidirectional masked": masked(lambda: L.Bidirectional(L.GRU(3))),
    "LSTM after Masking": (SERIES, lambda x: L.LSTM(3)(L.Masking()(x))),
}
LOSSES = (
    "MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredLogarithmicError Huber LogCosh CosineSimilarity "
    "BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalFocalCrossentropy "
    "SparseCategoricalCrossentropy KLDivergence Poisson Hinge CategoricalHinge"
)
OPTIMIZERS = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax Nadam Adafactor Lion Ftrl"


def build(shape, middle, loss="MeanSquaredError", optimizer=keras.optimizers.SGD):
    if shape == TOKENS:
        x = np.array([[1, 2, 3, 4], [5, 6, 0, 0]], "int32")
        hidden = inputs = keras.Input((4,), dtype="int32")
    else:
        x, inputs = RNG.normal(size=(2, *shape)).astype("float32"), keras.Input(shape)
        hidden = L.Dense(shape[-1])(inputs)  # So that a gradient passes through the layer.
    model = keras.Model(inputs, L.Dense(3, "softmax")(L.Flatten()(middle(hidden))))
    model.compile(optimizer(), getattr(keras.losses, loss)())
    return model, x, np.arange(2) if loss.startswith("Sparse") else np.eye(2, 3, dtype="float32")


def cases():
    yield from LAYERS.items()
    yield from ((loss, (*LAYERS["Dense"], loss)) for loss in LOSSES.split())
    # An Embedding's gradient is sparse, so these meet both kinds of update.
    for family in [keras.optimizers] + ([] if KERAS_3 else [keras.optimizers.legacy]):
        for name in filter(vars(family).__contains__, OPTIMIZERS.split()):
            title = name if family is keras.optimizers else f"legacy {name}"
            yield title, (*LAYERS["Embedding"], "MeanSquaredError", getattr(family, name))


def main(remedies, *only):
    plan = Plan("gpu", tuple(remedies.split(",")))
    effects.apply(plan)
    if plan.has("precautions"):
        precautions.install(lambda *_: None)
    next_remedies = {}
    for name, arguments in cases():
        if only and name not in only:
            continue
        keras.backend.clear_session()  # So that layers have the same names in every process.
        model, x, y = build(*arguments)
        try:
            assert np.isfinite(model.train_on_batch(x, y)), name
        except tf.errors.OpError as error:
            fault = diagnose(Evidence(device="gpu", error=describe(error, importing=False, model=model)))
            next_remedies[name] = next_plan((Attempt(Plan(), fault),), Rules()).remedy
    print(json.dumps(next_remedies))


if __name__ == "__main__":
    main(*sys.argv[1:])
