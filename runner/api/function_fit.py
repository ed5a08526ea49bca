"""`macml.runner.fit`: a model, or the function that builds one, fitted by a worker."""

from __future__ import annotations

import importlib
import inspect
import io
import os
import pickle
import random
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from macml.runner import launch
from macml.runner.api.runs import Overrides, as_list, finished
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import code_job, new_folder
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.run_folder import holds_a_run, story_of
from macml.runner.records.story import Summary


class Fitted(NamedTuple):
    model: Any
    history: Any


def fit(
    build_model: Any,
    x: Any,
    y: Any = None,
    *,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    **fit_options: Any,
) -> Any:
    """`model.fit(x, y, **fit_options)` under the supervisor.

    A compiled model is trained in place, and Keras's History is returned. After an interrupt it is left at its last
    verified step. Given a function, this returns the model and the History.

    Args:
        build_model: A compiled model, or a function that takes no argument and returns one.
        x: Arrays, or a function that returns a `tf.data.Dataset` or a generator. So is `validation_data`.
        overrides: Such as `["device=cpu", "seed=1"]`.
        out: The run folder. The same call with the same folder continues an interrupted run.

    It raises as `train` does.
    """
    options, settings = {"x": x, "y": y, "verbose": 0, **fit_options}, as_list(overrides)
    folder = new_folder() if out is None else Path(out).expanduser().absolute()
    if hasattr(build_model, "compile") and not isinstance(build_model, type):
        return _fit_in_place(build_model, options, settings, folder)
    if not callable(build_model):
        raise BadInput(
            f"fit needs a Keras model or a function that builds one, not a {type(build_model).__name__}."
        )
    try:
        inspect.signature(build_model).bind()
    except TypeError as error:
        raise BadInput(f"fit calls build_model with no argument, but it is {error}.") from None
    name = getattr(build_model, "__name__", "a function")
    summary = finished(_run(name, _pickled(build_model), _pickled((build_model, options)), settings, folder))
    result = _take_result(folder)
    # By name, since these load TensorFlow, which the supervisor itself never does.
    last = summary.attempts[-1]
    if "tensorflow" not in sys.modules and (last["device"] == "cpu" or last["engine"] == "mlx"):
        importlib.import_module("macml.runner.worker.remedies.plugin_block").block_plugins()
    return Fitted(
        *importlib.import_module("macml.runner.worker.entries.function").rebuild(build_model, result, folder)
    )


def _fit_in_place(model: Any, options: dict[str, Any], settings: list[str], folder: Path) -> Any:
    # The caller has a model, and so has loaded TensorFlow already.
    live = importlib.import_module("macml.runner.worker.script.live_model")
    draws_on = not any(item.startswith("seed=") for item in settings)
    packed = live.pack(model, options["x"], _pickled, with_random_state=draws_on)
    shape = repr(
        [type(model.optimizer).__name__, *(type(one).__name__ for one in model.layers), model.count_params()]
    )
    call = _pickled((packed, _pickled(options, model)))
    summary = _run(model.name, shape.encode(), call, settings, folder)
    if summary.status == "interrupted":
        path = checkpoint_files.on_disk(folder).get(story_of(folder).resume_point)
        if path is not None:
            live.restore_checkpoint(model, path)
    finished(summary)
    entry = importlib.import_module("macml.runner.worker.entries.function")
    return entry.update(model, _take_result(folder), with_random_state=draws_on)


def _run(name: str, code: bytes, call: bytes, settings: list[str], folder: Path) -> Summary:
    arguments = {"path": [entry or str(Path.cwd()) for entry in sys.path]}
    job = code_job("function", arguments, name, code, settings)
    resume = holds_a_run(folder) and (folder / file_names.CALL).exists()
    if resume:
        job.arguments["seed"] = launch.stored_job(folder).arguments["seed"]
    elif holds_a_run(folder):
        raise BadInput(f"{folder} holds another run. Choose a new folder.")
    drawn = random.getstate()
    try:
        return launch.run(job, folder, resume=resume, files={file_names.CALL: call})
    finally:
        random.setstate(drawn)  # The libraries that we import may draw.


def _take_result(folder: Path) -> dict[str, Any]:
    result = pickle.loads((folder / file_names.RESULT).read_bytes())
    for scratch in (file_names.CALL, file_names.RESULT):
        (folder / scratch).unlink()
    return result


class _Pickler(cloudpickle.Pickler):
    model: Any = None

    def persistent_id(self, thing: Any) -> str | None:
        return "the model" if thing is self.model and thing is not None else None

    def reducer_override(self, thing: Any) -> Any:
        # `tf.keras` is a stand-in that loads lazily, and pickle knows only true modules.
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:
            is_keras = type(thing).__name__ == "KerasLazyLoader"
            return (
                (getattr, (sys.modules["tensorflow"], "keras"))
                if is_keras
                else (importlib.import_module, (thing.__name__,))
            )
        return super().reducer_override(thing)


def _pickled(thing: Any, model: Any = None) -> bytes:
    """Where `thing` holds `model`, the worker puts its own."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.model = model
    try:
        pickler.dump(thing)
    except Exception as error:  # Each library refuses in its own way.
        raise BadInput(
            f"The arguments cannot be sent to a worker ({str(error).strip()[:200]}). Pass a function that makes a "
            "dataset or generator, and let no function or callback refer to a Keras object outside the model."
        ) from None
    return file.getvalue()
