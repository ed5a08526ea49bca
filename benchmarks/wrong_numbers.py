"""On a GPU that is wrong in silence, plain Keras exits 0 with wrong weights. macml-train must end like the CPU."""

import subprocess
import sys

import numpy as np
from workbench import harness, in_parallel, scratch, verdict

FAULTS = {
    "healthy CPU": None,
    "Relu lets negatives through": {"wrong_relu": True},
    "a fusion drops its activation": {"bad_fusion": True},
    "a gradient is 5% off": {"wrong_gradient": True},
    "Relu turns wrong after step 300": {"wrong_relu": {"step": 300}},
}
JOB = [
    "optimizer=sgd",
    "train.epochs=10",
    "train.jit_compile=false",
    "mlflow.enabled=false",
    "fallback.remember=false",
]
PLAIN_KERAS = """
import keras, numpy as np
from sklearn.datasets import load_digits
x, y = load_digits(return_X_y=True)
keras.utils.set_random_seed(0)
dense = keras.layers.Dense
model = keras.Sequential([keras.Input((64,)), dense(128, "relu"), dense(128, "relu"), dense(10, "softmax")])
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy", jit_compile=False)
model.fit(x / 16, y, epochs=8, shuffle=False, verbose=0)
np.save("weights.npy", np.concatenate([weight.ravel() for weight in model.get_weights()]))
"""


def both_ways(cwd, faults):
    cwd.mkdir()
    env = harness.environment(cwd, faults)
    plain = subprocess.run([sys.executable, "-c", PLAIN_KERAS], cwd=cwd, env=env, capture_output=True)
    return plain.returncode, np.load(cwd / "weights.npy"), harness.train(cwd, *JOB, faults=faults)


def main():
    with scratch() as folder:
        cases = list(enumerate(FAULTS.values()))
        (_, right, healthy), *results = in_parallel(
            lambda case: both_ways(folder / str(case[0]), case[1]), cases
        )
        met = True
        for name, (status, weights, run) in zip(list(FAULTS)[1:], results, strict=True):
            off = np.linalg.norm(weights - right) / np.linalg.norm(right)
            gap = abs(run.summary["metrics"]["loss"] / healthy.summary["metrics"]["loss"] - 1)
            print(f"{name}\n  plain Keras: exit status {status}, weights {off:.1%} off the CPU's")
            print(f"  macml-train: {run.attempts[0]['fault']['evidence']}")
            print(f"               ends on {run.final_plan}, loss {gap:.3%} off the CPU's")
            met &= status == 0 and not off < 1e-3 and gap < 0.01 and bool(run.attempts[0]["fault"]["layers"])
    verdict(met)


if __name__ == "__main__":
    main()
