"""Does rounding noise fool the parity check? Short seeded runs of many models on a noisy, Metal-shaped device.

    .venv/bin/python benchmarks/parity_noise.py [--runs 50] [--only resnet-20]

Each model is traced once. Every run gives it fresh weights and trains it on scikit-learn's digits, with
checks at the start, in the middle and at the end. After its last run, ReluGrad is made 5% too large, to
show that the same tolerances still catch a real fault; a model with no ReLU shows a dash.

`gap / tolerance` is the worst of all checks. A value just under 1 is no near miss: above the least
tolerance, the check measures the model's own rounding in three runs before it judges.
"""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import device

BATCH_SIZE, STEPS = 32, 20
# name: the module in runner/models, its arguments, the shape that a digit is given, and the precision.
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, ...], str]] = {
    "mlp": ("mlp", {"dropout": 0.1}, (64,), "float32"),
    "cnn": ("cnn", {}, (16, 16, 1), "float32"),
    "lstm": ("recurrent", {"dropout": 0.1}, (8, 8), "float32"),
    "tcn": ("tcn", {}, (8, 8), "float32"),
    "transformer": ("transformer", {"vocabulary_size": 18}, (64,), "float32"),
    "resnet-20": ("resnet", {}, (16, 16, 1), "float32"),
    "mlp, mixed": ("mlp", {}, (64,), "mixed_float16"),
    "cnn, mixed": ("cnn", {}, (8, 8, 1), "mixed_float16"),
}
GENERATIVE = ("vae", "gan", "diffusion", "tape_loop")


def digits(shape: tuple[int, ...]) -> tuple[Any, Any]:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = data.images.astype("float32") / 16
    if shape[0] == 16:
        images = images.repeat(2, axis=1).repeat(2, axis=2)
    return images.reshape(-1, *shape), data.target


def measure(name: str, seeds: range) -> int:
    """Prints one row, and returns the number of false alarms."""
    import keras
    import numpy as np
    import tensorflow as tf

    from macml.callbacks import ParityCheck
    from macml.callbacks.events import FaultSeen
    from macml.callbacks.keras_compat import KERAS_3

    module, arguments, shape, policy = MODELS[name]
    keras.mixed_precision.set_global_policy(policy)
    tf.config.optimizer.set_experimental_options({"constant_folding": "vocabulary_size" not in arguments})
    build = importlib.import_module(f"macml.runner.models.{module}").build
    x, y = digits(shape)
    tokens = "vocabulary_size" in arguments
    if tokens:
        x = (16 * x + 1).astype("int32")
    model = build(shape, 10, **arguments)
    optimizer = keras.optimizers.Adam(3e-3, **{} if KERAS_3 else {"jit_compile": False})
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    check = ParityCheck((x, y), report=lambda event: None)
    check.set_model(model)

    results = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        model.set_weights(build(shape, 10, **arguments).get_weights())
        for step in range(STEPS + 1):
            if step % (STEPS // 2) == 0:
                results.append(check.check(step))
            rows = np.random.randint(len(x), size=BATCH_SIZE)
            model.train_on_batch(x[rows], y[rows])

    alarms = [result.fault.evidence for result in results if isinstance(result, FaultSeen)]
    passed = [result for result in results if not isinstance(result, FaultSeen)]
    unchecked = [result.not_checked for result in passed if result.not_checked]
    closest = check.closest
    with device.switched(wrong_gradient=True):
        faulty = check.check(STEPS)
    caught = (faulty.fault.layers or ("caught",))[0] if isinstance(faulty, FaultSeen) else "-"
    first, later = passed[0].seconds, float(np.median([result.seconds for result in passed[1:]]))
    print(
        f"| {name} | {len(seeds)} | {len(results)} | {len(alarms)} | {len(unchecked)} | {closest:.3f} "
        f"| {first:.1f} s | {1000 * later:.0f} ms | {caught} |",
        flush=True,
    )
    for line in dict.fromkeys(alarms + unchecked):
        print(f"  {line}")
    return len(alarms)


def measure_generative(name: str, seeds: range) -> int:
    """The same for a step that is no stock one, through the comparison that a run uses."""
    import keras
    import tensorflow as tf
    from worker.script.calls import generative

    from macml.callbacks.comparing import gradient_marks
    from macml.callbacks.comparing.checker import Checker
    from macml.callbacks.comparing.graph_engine import engine_of

    keras.mixed_precision.set_global_policy("float32")
    faults, closest = [], 0.0
    for seed in seeds:
        model, batches = generative.built(name, seed), tf.split(generative.X, 4)
        with gradient_marks.install():
            function = tf.function(model.train_step).get_concrete_function(batches[0])
        comparison = Checker()
        for step in range(STEPS + 1):
            inputs = [batches[step % 4], *function.captured_inputs]
            if step % (STEPS // 2) == 0:
                faults.append(comparison.find_fault(engine_of(function), inputs))
            function(inputs[0])
        closest = max(closest, comparison.closest)
    with device.switched(wrong_gradient=True):
        faulty = comparison.find_fault(engine_of(function), inputs)
    alarms, caught = (
        [fault.evidence for fault in faults if fault],
        (faulty.layers or ("caught",))[0] if faulty else "-",
    )
    print(
        f"| {name} | {len(seeds)} | {len(faults)} | {len(alarms)} | 0 | {closest:.3f} | | | {caught} |",
        flush=True,
    )
    for line in dict.fromkeys(alarms):
        print(f"  {line}")
    return len(alarms)


def measure_whole_runs() -> int:
    """Eager loops, bursts and predictions are checked by a run's own guard, so these are real runs."""
    import numpy as np

    import harness

    noisy, quiet, runs = {"metal": True, "noise": True}, ["mlflow.enabled=false", "fallback.race=false"], {}
    with tempfile.TemporaryDirectory() as scratch:
        cwd = Path(scratch)
        os.environ["MACML_HOME"] = scratch
        loop = Path(__file__).parent / "speed" / "plain" / "tape_loop.py"
        runs["1,500 steps of an eager loop"] = harness.macml_run(
            cwd / "loop", loop, settings=quiet, faults=noisy
        )[0]
        np.save(cwd / "x.npy", np.random.default_rng(0).random((8000, 8, 8, 1), "float32"))
        for model in ("mlp", "resnet"):
            run = runs[f"{model}, in bursts"] = harness.train(
                cwd / model, f"model={model}", "train.epochs=2", *quiet, faults=noisy
            )
            line = (
                f"run={run.folder}",
                f"input={cwd / 'x.npy'}",
                "output=y.npy",
                "batch_size=8",
                "hydra.run.dir=by",
                quiet[1],
            )
            process = harness.start(run.cwd, *line, faults=noisy, program="macml-predict")
            runs[f"{model}, 1,000 batches predicted"] = harness.finish(process, run.cwd, "by")
        for name, run in runs.items():
            counts = len(run.events("ParityChecked")), len(run.faults), len(run.summary["not_checked"])
            print(f"| {name} | 1 | {' | '.join(map(str, counts))} | | | | |")
        return sum(len(run.faults) for run in runs.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--only", choices=[*MODELS, *GENERATIVE], action="append")
    arguments = parser.parse_args()
    if "TEST_DEVICE_STATE" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | device.environment(Path(folder), metal=True, noise=True)
            status = subprocess.run([sys.executable, *sys.argv], env=environment, check=False).returncode
        return int(status + (0 if arguments.only else measure_whole_runs()) > 0)

    started, names = time.monotonic(), arguments.only or [*MODELS, *GENERATIVE]
    print(
        "| model | runs | checks | alarms | not checked | gap / tolerance | first check | later | 5% fault |"
    )
    print("|---" * 9 + "|")
    alarms = sum(
        (measure if name in MODELS else measure_generative)(name, range(index, arguments.runs, len(names)))
        for index, name in enumerate(names[: arguments.runs])
    )
    print(f"\n{alarms} false alarms in {arguments.runs} runs, {time.monotonic() - started:.0f} s.")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
