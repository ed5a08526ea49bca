"""Writes `model.keras`, with no optimizer and no trace of a remedy, and the user's definitions that it needs."""

from __future__ import annotations

import contextlib
import importlib
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks.events import ModelExported, Notice, Report
from macml.callbacks.keras_compat import uncompiled
from macml.callbacks.patching import wrap
from macml.runner.codec import keras_file
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.run_folder import our_file, stored_job
from macml.runner.records.secrets import Secrets
from macml.runner.worker.loaded_secrets import list_secrets
from macml.runner.worker.state.definitions import pickle_definitions

_FEWEST_EXAMPLES = 8


@dataclass(frozen=True)
class TrainingData:
    """What is needed to try an exported model, and to know the training data among the user's variables."""

    read_inputs: Callable[[], Any]
    """Returns the model's inputs for one real batch."""
    sizes: Sequence[int] = ()
    """The numbers of training and validation examples, where they are known."""


def export(folder: Path, report: Report, model: keras.Model, data: TrainingData) -> None:
    """Save the model as `model.keras` and report it or, if Keras cannot, save its weights alone and say so."""
    try:
        with (
            replacing(our_file(folder, file_names.MODEL)) as scratch,
            uncompiled(model),
            warnings.catch_warnings(),
            _noting_foreign_objects() as foreign,
        ):
            warnings.simplefilter("ignore")
            model.save(scratch)
    except (NotImplementedError, TypeError, ValueError) as error:
        # The night's training is worth more than the file format.
        with replacing(our_file(folder, file_names.WEIGHTS)) as scratch:
            np.savez(scratch, *model.get_weights())
        report(
            Notice(
                f"Keras cannot save this model ({_gist(error)}). Its get_weights() list is in weights.npz."
            )
        )
        return
    details: dict[str, Any] = {"inputs": _specs(model, "inputs"), "outputs": _specs(model, "outputs")}
    details["definitions"] = {"names": sorted({thing.__name__ for thing in foreign})}
    if foreign:
        try:
            details["definitions"] |= _store_definitions(folder, model, foreign, data)
        except (
            Exception
        ) as error:  # The user's code may hold anything, and the model's file stands without it.
            details["definitions"]["problem"] = f"its code cannot be carried ({_gist(error)})"
    report(ModelExported(details))


@contextlib.contextmanager
def _noting_foreign_objects() -> Iterator[list[Any]]:
    """Gather the classes and functions that Keras names or dumps inside the block, and that are not its own."""
    found: list[Any] = []

    def note(stock: Callable[[Any], Any], thing: Any) -> Any:
        """Add `thing` to the found objects unless it is Keras's, TensorFlow's or built in, then call the
        wrapped function.
        """
        package = (getattr(thing, "__module__", None) or "").partition(".")[0]
        if package not in ("keras", "tf_keras", "tensorflow", "torch", "builtins") and thing not in found:
            found.append(thing)
        return stock(thing)

    registration = importlib.import_module(f"{keras.__name__}.src.saving.object_registration")
    with contextlib.ExitStack() as held:
        held.callback(wrap(registration, "get_registered_name", note))
        held.callback(wrap(keras_file.lambda_codec(keras), "func_dump", note))
        yield found


def _store_definitions(
    folder: Path, model: keras.Model, foreign: list[Any], data: TrainingData
) -> dict[str, Any]:
    """Write the definitions, and the trained model's answers to one batch. Returns what the supervisor needs to know."""
    with zipfile.ZipFile(our_file(folder, file_names.MODEL)) as archive:
        config = archive.read("config.json").decode()
    secrets = Secrets.of_job(stored_job(folder))
    secrets.learn(list_secrets())
    inputs = keras_file.map_arrays(keras_file.as_array, data.read_inputs())

    def is_private(value: Any) -> bool:
        """Return whether a value holds a secret or the training data, and so must not be stored with the definitions."""
        if isinstance(value, str):
            return secrets.hide(value) != value
        return _is_training_data(value, data.sizes, keras_file.list_arrays(inputs))

    names = set(re.findall(r'"([^"\\]+)"', config))
    pickled = pickle_definitions(keras_file.describe_definitions(keras, foreign), names, is_private)
    carried_text = [json.dumps(config), pickled.content.decode(errors="replace")]
    if any(map(is_private, carried_text)) or any(map(secrets.are_in_code, pickled.sources)):
        return {
            "problem": "the code or the arguments of its layers hold a secret. Move that to the environment"
        }
    with replacing(our_file(folder, file_names.DEFINITIONS)) as scratch:
        scratch.write_bytes(pickled.content)
    try:
        answers = keras_file.answer_with_fixed_draws(keras, model, inputs)
    except Exception:  # A model with its own `train_step` need not be one that can be called.
        answers = None
    with replacing(our_file(folder, file_names.TRIED_BATCH), private=True) as scratch:
        scratch.write_bytes(pickle.dumps((inputs, answers)))
    return {"libraries": sorted(pickled.libraries), "has_blanks": pickled.has_blanks}


def _is_training_data(value: Any, sizes: Sequence[int], batch: list[np.ndarray]) -> bool:
    """Return whether an array, a table or a list has an entry for each example, or holds a row of the batch."""
    shape = tuple(getattr(value, "shape", None) or ()) if hasattr(value, "shape") else (len(value),)
    if not shape or shape[0] is None or shape[0] < _FEWEST_EXAMPLES or hasattr(value, "assign"):
        return False
    is_a_whole_table = hasattr(value, "iloc") and bool(sizes) and shape[0] >= max(sizes)
    if shape[0] in (*sizes, sum(sizes)) or is_a_whole_table:
        return True
    for part in batch:
        if len(shape) > 1 and part.shape[1:] == shape[1:] and part.dtype.kind in "fiu" and part[0].any():
            with contextlib.suppress(TypeError, ValueError):
                rows = np.asarray(value).astype(part.dtype, copy=False).reshape(shape[0], -1)
                if (rows == part[0].ravel()).all(axis=1).any():
                    return True
    return False


def _specs(model: keras.Model, side: str) -> list[dict[str, Any]]:
    """Return the name, shape and dtype of each of the model's "inputs" or "outputs"."""
    tensors = getattr(model, side, None) or []
    return [
        {
            "name": tensor.name,
            "shape": list(tensor.shape),
            "dtype": getattr(tensor.dtype, "name", tensor.dtype),
        }
        for tensor in tensors
    ]


def _gist(error: Exception) -> str:
    """Return the first sentence of an error's message."""
    return " ".join(str(error).split()).partition(". ")[0][:300]
