"""`macml.runner.fit`: a model from a function, such as one in a notebook's cell, fitted by a worker."""

from __future__ import annotations

import importlib
import inspect
import io
import os
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from macml.runner import launch
from macml.runner.api.runs import Overrides, as_list, finished
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import code_job, new_folder
from macml.runner.records import file_names
from macml.runner.records.run_folder import holds_a_run


class Fitted(NamedTuple):
    model: Any
    history: Any


def fit(
    build_model: Callable[[], Any],
    x: Any,
    y: Any = None,
    *,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    **fit_options: Any,
) -> Fitted:
    """`build_model().fit(x, y, **fit_options)` under the supervisor. Returns the model and Keras's History.

    Args:
        build_model: Takes no argument and returns a compiled model. It is called in each worker, and once here.
        x: Arrays, or a function that returns a `tf.data.Dataset` or a generator. So is `validation_data`.
        overrides: Such as `["device=cpu", "seed=1"]`.
        out: The run folder. The same call with the same folder continues an interrupted run.

    It raises as `train` does.
    """
    if not callable(build_model) or (hasattr(build_model, "fit") and not isinstance(build_model, type)):
        raise BadInput("fit needs the function that builds and compiles the model, not the model itself.")
    try:
        inspect.signature(build_model).bind()
    except TypeError as error:
        raise BadInput(f"fit calls build_model with no argument, but it is {error}.") from None
    call = _pickled((build_model, {"x": x, "y": y, "verbose": 0, **fit_options}))
    name = getattr(build_model, "__name__", "a function")
    arguments = {"path": [entry or str(Path.cwd()) for entry in sys.path]}
    job = code_job("function", arguments, name, _pickled(build_model), as_list(overrides))
    folder = new_folder() if out is None else Path(out).expanduser().absolute()
    resume = holds_a_run(folder) and (folder / file_names.CALL).exists()
    if resume:
        job.arguments["seed"] = launch.stored_job(folder).arguments["seed"]
    elif holds_a_run(folder):
        raise BadInput(f"{folder} holds another run. Choose a new folder.")
    summary = finished(launch.run(job, folder, resume=resume, files={file_names.CALL: call}))
    result = pickle.loads((folder / file_names.RESULT).read_bytes())
    for scratch in (file_names.CALL, file_names.RESULT):
        (folder / scratch).unlink()
    # By name, since these load TensorFlow, which the supervisor itself never does.
    last = summary.attempts[-1]
    if "tensorflow" not in sys.modules and (last["device"] == "cpu" or last["engine"] == "mlx"):
        importlib.import_module("macml.runner.worker.remedies.plugin_block").block_plugins()
    return Fitted(
        *importlib.import_module("macml.runner.worker.entries.function").rebuild(build_model, result)
    )


class _Pickler(cloudpickle.Pickler):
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


def _pickled(thing: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except Exception as error:  # Each library refuses in its own way.
        raise BadInput(
            f"The arguments cannot be sent to a worker ({str(error).strip()[:200]}). Pass a function that makes a "
            "dataset or generator, and create Keras objects inside build_model."
        ) from None
    return file.getvalue()
