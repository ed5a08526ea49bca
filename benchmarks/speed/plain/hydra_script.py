"""The default job as a Hydra, Keras and MLflow script that logs the config, the curves and the model."""

import json
import os
import time

import hydra
import keras
import mlflow
from mlflow.entities import Metric
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Curves(keras.callbacks.Callback):
    """Every tenth step and every epoch, sent in batches."""

    def __init__(self, config):
        super().__init__()
        self.config, self.step, self.points = config, 0, []

    def on_train_batch_end(self, batch, logs):
        if self.config.until_first_step:
            print(json.dumps({"first_step": time.time()}), flush=True)
            os._exit(0)
        self.step += 1
        if self.step % 10 == 0:
            self.note(logs)

    def on_epoch_end(self, epoch, logs):
        self.note(logs)
        if len(self.points) > 500:
            self.on_train_end()

    def on_train_end(self, logs=None):
        mlflow.MlflowClient().log_batch(mlflow.active_run().info.run_id, self.points)
        self.points = []

    def note(self, logs):
        self.points += [
            Metric(name, value, int(time.time() * 1000), self.step) for name, value in logs.items()
        ]


@hydra.main(".", "config", "1.3")
def main(config):
    keras.backend.clear_session()
    keras.utils.set_random_seed(config.seed)
    x, y = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split(x.astype("float32") / 16, y, test_size=0.2, stratify=y)
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(config.learning_rate), loss, metrics=["accuracy"])
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        options = {"validation_data": (held_x, held_y), "callbacks": [Curves(config)], "verbose": 2}
        history = model.fit(x, y, config.batch_size, config.epochs, **options).history
        # Left to find the requirements itself, MLflow would take 8 s more.
        mlflow.keras.log_model(model, name="model", pip_requirements=["tensorflow", "keras"])
    print(json.dumps({"val_accuracy": history["val_accuracy"][-1]}))


mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"))
main()
