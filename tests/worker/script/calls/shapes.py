"""Shapes of script, each a function that trains something and returns all that a user could see of it.

`python shapes.py NAME ...` prints one line for each. `CRASH=NAME:N,...` kills the process, once, at the Nth turn
of that shape: a turn is any call of `turn()`, which the shapes make from a callback or from their own loop.
"""

import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import callbacks, layers

import macml.runner

KERAS_3 = keras.__version__ >= "3"
X = np.random.default_rng(0).normal(size=(100, 6)).astype("float32")
Y = np.abs(X).sum(axis=1, keepdims=True)
CRASHES = dict(item.split(":") for item in os.environ.get("CRASH", "").split(",") if item)
SHAPES, now = {}, {"shape": None, "turns": 0}


def turn(*_, **__):
    now["turns"] += 1
    marker = Path(os.environ["MACML_HOME"], f"crashed-{now['shape']}")  # A restart leaves caches alone.
    if CRASHES.get(now["shape"]) == str(now["turns"]) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def shape(function):
    SHAPES[function.__name__] = function
    return function


def net(*middle, optimizer="adam", loss="mse", kind=keras.Sequential, **options):
    model = kind([keras.Input((6,)), layers.Dense(8, "tanh"), *middle, layers.Dense(1)])
    model.compile(optimizer, loss, jit_compile=False, **options)
    return model


def digest(*models):
    return hashlib.sha256(b"".join(w.tobytes() for model in models for w in model.get_weights())).hexdigest()[
        :12
    ]


def fit(model, *data, heard=(), **options):
    """Every shape makes 12 turns or more."""
    losses = []
    listener = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: (losses.append(logs), turn()))
    history = model.fit(
        *(data or (X, Y)), **{"epochs": 4, "verbose": 0, **options}, callbacks=[*heard, listener]
    )
    return [digest(model), history.history, history.epoch, losses]


def batches(size=25):
    return [(X[at : at + size], Y[at : at + size]) for at in range(0, 100, size)]


# Every kind of input.


@shape
def arrays():
    return fit(net(layers.Dropout(0.3), layers.BatchNormalization(), metrics=["mae"]), validation_split=0.2)


@shape
def frames():
    labels = pd.Series((X[:, 0] > 0).astype(int))
    return fit(
        net(),
        pd.DataFrame(X),
        labels,
        class_weight={0: 1.0, 1: 2.0},
        validation_data=(X, Y),
        validation_freq=2,
    )


@shape
def tensors_with_weights():
    return fit(net(), tf.constant(X), tf.constant(Y), sample_weight=np.linspace(0, 1, 100), initial_epoch=1)


@shape
def dicts():
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([a, b]))
    model = keras.Model(
        {"a": a, "b": b}, {"p": layers.Dense(1, name="p")(hidden), "q": layers.Dense(1, name="q")(hidden)}
    )
    model.compile("rmsprop", {"p": "mse", "q": "mae"}, jit_compile=False)
    return fit(model, {"a": X, "b": X[::-1]}, {"p": Y, "q": -Y})


@shape
def dataset():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50).batch(16)
    return fit(net(), data, validation_data=data.take(2))


@shape
def endless_dataset():
    return fit(
        net(), tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(50).batch(16).repeat(), steps_per_epoch=5
    )


@shape
def dataset_of_unknown_length():
    spec = tuple(tf.TensorSpec((None, width)) for width in (6, 1))
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    return fit(net(), data, validation_data=data)


@shape
def generator():
    return fit(
        net(), (batch for _ in range(9) for batch in batches()), steps_per_epoch=3, epochs=6, initial_epoch=1
    )


@shape
def generator_that_runs_out():
    return fit(net(), (batch for _ in range(4) for batch in batches()), steps_per_epoch=5)


class Rows(keras.utils.Sequence):
    reading, most = set(), 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        Rows.reading.add(threading.get_ident())
        Rows.most = max(Rows.most, len(Rows.reading))
        time.sleep(0.02 * (getattr(self, "workers", 1) > 1))
        Rows.reading.discard(threading.get_ident())
        return batches()[index]


@shape
def py_dataset():
    return fit(net(), Rows(), shuffle=False)


@shape
def py_dataset_with_workers():
    return (
        [fit(net(), Rows(workers=4), shuffle=False), Rows.most > 1]
        if KERAS_3
        else fit(net(), Rows(), shuffle=False)
    )


@shape
def part_of_the_rows_each_epoch():
    return fit(net(), batch_size=4, steps_per_epoch=5, shuffle=False)


@shape
def several_steps_in_a_call():
    return fit(net(steps_per_execution=3), batch_size=10, validation_split=0.2)


# Every built-in callback.


@shape
def early_stopping():
    stop = callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True)
    return [fit(net(), epochs=9, validation_data=(X, Y), heard=[stop]), stop.stopped_epoch]


@shape
def checkpoints_in_a_new_folder():
    folder, model = Path(tempfile.mkdtemp(dir=".")), net()
    each = callbacks.ModelCheckpoint(str(folder / "{epoch}.weights.h5"), save_weights_only=True)
    midway = callbacks.ModelCheckpoint(
        str(folder / "b{epoch}-{batch}.weights.h5"), save_weights_only=True, save_freq=3
    )
    seen = fit(model, heard=[each, midway, callbacks.CSVLogger(folder / "log.csv")])
    saved = {path.name: (model.load_weights(path), digest(model))[1] for path in sorted(folder.glob("*.h5"))}
    return [seen, saved, (folder / "log.csv").read_text()]


@shape
def csv_log_that_appends():
    return [
        fit(net(), heard=[callbacks.CSVLogger("appended.csv", append=True)]),
        Path("appended.csv").read_text(),
    ]


@shape
def rates():
    plateau = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
    return fit(net(), heard=[plateau, callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)])


@shape
def quiet_callbacks():
    board = callbacks.TensorBoard(tempfile.mkdtemp(dir="."), histogram_freq=1)
    remote = callbacks.RemoteMonitor("not a url", send_as_json=True)
    return fit(net(), heard=[board, callbacks.TerminateOnNaN(), callbacks.History(), *[remote] * KERAS_3])


@shape
def backup_and_restore():
    return fit(net(), heard=[callbacks.BackupAndRestore("backup")])


@shape
def backup_from_an_earlier_call():
    def power_cut(epoch, logs):
        if epoch == 2:
            raise RuntimeError

    def train(*more):
        return fit(net(), epochs=6, shuffle=False, heard=[callbacks.BackupAndRestore("earlier"), *more])

    try:
        train(callbacks.LambdaCallback(on_epoch_begin=power_cut))
    except RuntimeError:
        return train()


@shape
def averaged_weights():
    swap = [callbacks.SwapEMAWeights(swap_on_epoch=True)] if KERAS_3 else []
    return fit(net(optimizer=keras.optimizers.Adam(0.01, use_ema=True)), validation_data=(X, Y), heard=swap)


# Callbacks and models of the script's own.


@shape
def annealed_weight():
    beta = tf.Variable(0.0, trainable=False)
    model = net(loss=lambda y, p: (y - p) ** 2 + beta * p**2)
    return [
        fit(model, heard=[callbacks.LambdaCallback(on_epoch_end=lambda *_: beta.assign_add(0.1))]),
        float(beta),
    ]


@shape
def callback_that_reads_after_each_batch():
    model, sums = net(), []
    reader = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: sums.append(float(model.get_weights()[0].sum()))
    )
    return [fit(model, heard=[reader]), sums]


@shape
def callback_that_predicts():
    model, seen = net(), []

    def look(epoch, logs):
        seen.append([model.predict(X[:2], verbose=0).tolist(), model.evaluate(X, Y, verbose=0)])

    return [fit(model, heard=[callbacks.LambdaCallback(on_epoch_end=look)]), seen]


@shape
def callback_that_stops_midway():
    model = net()
    stopper = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", now["turns"] > 12)
    )
    return fit(model, epochs=9, validation_data=(X, Y), heard=[stopper])


@shape
def overridden_evaluate():
    class Scored(keras.Sequential):
        def evaluate(self, *args, **options):
            return {**super().evaluate(*args, **options), "score": 0.5}

    return fit(net(kind=Scored), validation_data=(X, Y))


class Gan(keras.Model):
    """Two optimizers, noise from TensorFlow's own state, no targets and no `call`."""

    def __init__(self, draws):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(6)])
        self.judge = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(1)])
        self.for_maker, self.for_judge, self.draws = keras.optimizers.Adam(), keras.optimizers.SGD(), draws

    def train_step(self, real):
        noise, logs = tf.random.normal((tf.shape(real)[0], 2)) if self.draws else real[:, :2], {}
        for part, optimizer, sign in ((self.judge, self.for_judge, 1), (self.maker, self.for_maker, -1)):
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(tf.nn.softplus(self.judge(self.maker(noise)) - self.judge(real)))
            weights = part.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            logs[f"loss_{sign}"] = loss
        return logs


def gan(draws):
    model = Gan(draws)
    model.compile(jit_compile=False)
    return fit(model, X)


@shape
def own_step():
    return gan(draws=False)


@shape
def own_step_that_draws():
    return gan(draws=True)


@shape
def unbuilt_model():
    model = keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1)])
    model.compile(
        keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 20), 0.9), "mse", jit_compile=False
    )
    return fit(model)


@shape
def eager():
    return fit(net(run_eagerly=True))


@shape
def fine_tuning():
    model = net()
    first = fit(model, epochs=2)
    model.layers[0].trainable = False
    model.compile("sgd", "mse", jit_compile=False)
    return [first, fit(model, epochs=2), model.evaluate(X, Y, verbose=0)]


@shape
def seeds_that_are_skipped_when_done():
    for seed in range(3):
        if not Path(f"seed{seed}.json").exists():
            keras.utils.set_random_seed(seed)
            Path(f"seed{seed}.json").write_text(json.dumps(fit(net(), epochs=1)[:2], default=float))
    return [Path(f"seed{seed}.json").read_text() for seed in range(3)]


@shape
def rates_that_are_skipped_when_done():
    for decay in (0.1, 0.5):
        if not Path(f"decay{decay}.json").exists():
            keras.utils.set_random_seed(0)
            slower = callbacks.LearningRateScheduler(lambda epoch, rate, decay=decay: 0.01 * decay**epoch)
            Path(f"decay{decay}.json").write_text(fit(net(), epochs=2, heard=[slower])[0])
    return [path.read_text() for path in sorted(Path().glob("decay*.json"))]


@shape
def predictions_of_a_generator():
    model, rows = net(), (X[at : at + 10] for at in range(0, 100, 10))
    data = tf.data.Dataset.from_generator(lambda: rows, output_signature=tf.TensorSpec((None, 6)))
    return [fit(model), model.predict(data, verbose=0).tolist()]


# Hand-written loops.


def tape_loop(enumerated, graph=True):
    model, optimizer, mean = (
        net(layers.BatchNormalization()),
        keras.optimizers.Adam(0.01),
        keras.metrics.Mean(),
    )

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        mean.update_state(loss)
        return loss

    step, seen = tf.function(step) if graph else step, []
    for _ in range(3):
        for index, (x, y) in enumerated(batches(20), model, optimizer, mean):  # noqa: B007
            loss = step(x + np.random.normal(size=x.shape).astype("float32"), y)
            turn()
        seen.append([index, float(loss), float(mean.result()), digest(model)])
    return seen


@shape
def own_loop():
    return tape_loop(lambda data, *state: enumerate(data))


@shape
def own_loop_with_checkpoints():
    return tape_loop(macml.runner.steps)


@shape
def own_eager_loop_with_checkpoints():
    return tape_loop(macml.runner.steps, graph=False)


@shape
def batch_by_batch():
    model = net()
    return [
        [(float(model.train_on_batch(*batch)), turn()) for _ in range(3) for batch in batches()],
        digest(model),
    ]


# Other libraries.


@shape
def tuner():
    import keras_tuner

    def build(options):
        keras.utils.set_random_seed(0)
        return net(optimizer=keras.optimizers.Adam(options.Choice("rate", [3e-2, 1e-4])))

    search = keras_tuner.GridSearch(build, objective="val_loss", overwrite=True, directory="trials")
    listener = callbacks.LambdaCallback(on_train_batch_end=turn)
    search.search(X, Y, validation_data=(X, Y), epochs=2, verbose=0, callbacks=[listener])
    return [search.get_best_hyperparameters()[0].values, digest(search.get_best_models()[0])]


@shape
def scikeras():
    from scikeras.wrappers import KerasRegressor
    from sklearn.model_selection import GridSearchCV

    listener = callbacks.LambdaCallback(on_train_batch_end=turn)
    model = KerasRegressor(
        lambda rate: net(optimizer=keras.optimizers.SGD(rate)), rate=0.1, epochs=2, verbose=0
    )
    model.set_params(random_state=0, callbacks=[listener])
    search = GridSearchCV(
        model,
        {"rate": [0.1, 0.01]},
        cv=2,
        refit=False,
        error_score="raise",
    )
    return search.fit(X, Y).cv_results_["mean_test_score"].tolist()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        now.update(shape=name, turns=0)
        keras.utils.set_random_seed(1)
        seen = [SHAPES[name](), random.random(), np.random.random()]
        Path(f"{name}.seen").write_text(json.dumps(seen, default=float))
        print(name, hashlib.sha256(Path(f"{name}.seen").read_bytes()).hexdigest())
