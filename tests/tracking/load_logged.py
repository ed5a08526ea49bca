"""Loads a logged model where macml cannot be imported, and pickles its answers to the inputs in a pickle."""

import os
import pickle
import sys
from pathlib import Path


class NoMacml:
    def find_spec(self, name, path=None, target=None):
        if name.startswith("macml"):
            raise ModuleNotFoundError(name)


def settings():
    return tf.config.get_visible_devices(), tf.config.optimizer.get_experimental_options(), dict(os.environ)


def answer(raw):
    try:
        return model.predict(raw)
    except mlflow.MlflowException as error:
        return error.message


sys.meta_path.insert(0, NoMacml())

import mlflow.pyfunc  # noqa: E402
import tensorflow as tf  # noqa: E402

mlflow.set_tracking_uri(sys.argv[1])
mlflow.artifacts.download_artifacts(sys.argv[2], dst_path="downloaded")
import keras  # noqa: E402, F401

before = settings()
model = mlflow.pyfunc.load_model(str(next(Path("downloaded").rglob("MLmodel")).parent))
answers = [answer(raw) for raw in (*pickle.loads(Path("inputs.pickle").read_bytes()), model.input_example)]
assert settings() == before
Path("answers.pickle").write_bytes(pickle.dumps(answers))
