"""The job behind a `Predictor`: answer one batch after another until the caller closes."""

from __future__ import annotations

import os
import pickle
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.events import FaultKind
from macml.runner.codec.description import Description
from macml.runner.codec.inputs import encode
from macml.runner.codec.outputs import as_array
from macml.runner.errors import BadInput
from macml.runner.policy import signatures
from macml.runner.records.protocol import Activity
from macml.runner.records.trained_run import description_for_predicting
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.training.assembly.trained_model import load_trained
from macml.runner.worker.training.loop.predict import GuardedPredict

_REJECTIONS = (tf.errors.InvalidArgumentError, ValueError, TypeError)


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Load the trained model, connect to the `Predictor`, and answer its batches until it hangs up."""
    trained = Path(arguments["run"])
    description = description_for_predicting(trained)
    # An answer that the caller holds cannot be lost, so there is nothing to write.
    model = load_trained(trained, arguments["config"])
    predict = GuardedPredict(guard, model, capture=lambda: Checkpoint({}, {}))
    with Client(arguments["socket"], "AF_UNIX") as caller:
        while True:
            guard.link.pulse.beat(Activity.USER_CODE)
            if guard.link.told_to_stop:
                predict.steps.stop()
            if not caller.poll(0.25):
                continue
            try:
                message = caller.recv_bytes()
                try:
                    outputs = _outputs(predict, model, _inputs(message, description))
                    predict.confirm()
                    caller.send(as_array(outputs, description))
                except BadInput as error:
                    caller.send(error)
            except (EOFError, ConnectionError):
                return
            predict.steps.maybe_check_and_save()


def _inputs(message: bytes, description: Description) -> Any:
    """Unpickle a caller's message and encode it as model inputs, or raise BadInput."""
    try:
        callers_folder, x = pickle.loads(message)
        os.chdir(callers_folder)  # A relative path is the caller's.
        return encode(x, description)
    except BadInput:
        raise
    except Exception as error:  # No device has seen it yet, so whatever fails is about this input.
        raise BadInput(f"The input cannot be read as a batch of examples: {error}") from None


def _outputs(predict: GuardedPredict, model: keras.Model, x: Any) -> Any:
    """Predict a batch.

    One that the model rejects on the CPU too raises BadInput, since it is at fault itself and calls for no
    remedy.
    """
    try:
        return predict(x)
    except _REJECTIONS as error:
        if _blames_the_device(error) or (cause := _rejection_on_the_cpu(model, x)) is None:
            raise
        raise BadInput(f"The model cannot take this input: {cause}") from None


def _blames_the_device(error: Exception) -> bool:
    """Return whether an error's message is a known one that is not the user's fault."""
    known = signatures.find(str(error))
    return known is not None and known.kind is not FaultKind.USER_ERROR


def _rejection_on_the_cpu(model: keras.Model, x: Any) -> str | None:
    """Call the model on the CPU, and return the message with which it rejects the batch, or None if it does not."""
    try:
        with tf.device("/CPU:0"):
            model(tf.nest.map_structure(tf.convert_to_tensor, x), training=False)
    except _REJECTIONS as error:
        return None if _blames_the_device(error) else " ".join(str(error).split())[:500]
    return None
