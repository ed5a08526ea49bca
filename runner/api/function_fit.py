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
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

import cloudpickle

from macml.runner import launch, machine
from macml.runner.api.notifying import Notifier
from macml.runner.api.runs import Overrides, override_list, require_finished, run_and_notify
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import code_job, new_folder
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.run_folder import holds_a_run, story_of
from macml.runner.summary import Summary

if TYPE_CHECKING:
    import keras


class CompiledModel(Protocol):
    """What tells a Keras model from a function that builds one, since both can be called."""

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        """Configure the model for training, as `keras.Model.compile` does."""


class Fitted(NamedTuple):
    """What `fit` returns for a function: the trained model, and Keras's record of its epochs."""

    model: keras.Model
    history: keras.callbacks.History

    @property
    def folder(self) -> str:
        """The run folder."""
        return self.history.folder

    @property
    def verified(self) -> bool:
        """Whether every step behind the model ran on the CPU or was followed by a passed check."""
        return self.history.verified


@overload
def fit(
    build_model: CompiledModel,
    x: Any,
    y: Any = None,
    *,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    **fit_options: Any,
) -> keras.callbacks.History: ...
@overload
def fit(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    **fit_options: Any,
) -> Fitted: ...
def fit(
    build_model: CompiledModel | Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    **fit_options: Any,
) -> keras.callbacks.History | Fitted:
    """Run `model.fit(x, y, **fit_options)` in a supervised worker, which is restarted if the GPU fails.

    A compiled model is trained in place, its optimizer included. After an interrupt it is left at its last
    verified step. Callbacks run in the worker, so the caller's own copies of them do not change.

    Args:
        build_model: A compiled model, or a function that takes no argument and returns one.
        x: The inputs: arrays, or a function that returns a `tf.data.Dataset` or a generator.
        y: The targets, unless `x` yields them.
        overrides: Settings, such as `["device=cpu", "seed=1"]`, or a dict of them.
        out: The run folder. The same call with the same folder continues an interrupted run.
        **fit_options: The other arguments of `model.fit`. `validation_data` may be a function, as `x` may.

    Returns:
        For a model, Keras's `History`. For a function, the pair `(model, history)`, where the model has been
        built again on the CPU and holds the trained weights. Either has the run's `folder` and whether it is
        `verified`, and the `History` has its whole `summary`.

    Raises:
        BadInput: If a setting is wrong, an argument cannot be sent to a worker, or `out` holds another run.
        RunFailed: If the model's own code failed, or no remedy was left.
        KeyboardInterrupt: After an interrupt, once the checkpoint is saved.

    Example:

    ```python
    import keras
    import numpy as np

    import macml.runner

    x = np.random.default_rng(0).normal(size=(256, 4))
    y = x.sum(axis=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    history = macml.runner.fit(model, x, y, epochs=3, overrides=["mlflow.enabled=false"])
    assert history.history["loss"][-1] < history.history["loss"][0]
    ```
    """
    options = {"x": x, "y": y, "verbose": 0, **fit_options}
    settings = override_list(overrides)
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
    code = _pickled(build_model)
    call = _pickled((build_model, options))
    summary = require_finished(_run_function_job(name, code, call, settings, folder))
    result = _take_result(folder)
    last = summary.attempts[-1]
    if "tensorflow" not in sys.modules and (last["device"] == "cpu" or last["engine"] == "mlx"):
        from macml.runner.worker.remedies.plugin_block import block_plugins

        block_plugins()
    if "keras" not in sys.modules and last["device"] == "cpu" and _uses_torch():
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
    # Imported only now, since it loads TensorFlow, which the supervisor itself never does.
    from macml.runner.worker.entries import function

    model, history = function.rebuild(build_model, result, folder)
    return Fitted(model, _with_its_run(history, summary))


def _fit_in_place(model: Any, options: dict[str, Any], settings: list[str], folder: Path) -> Any:
    """Train a copy of the caller's model in a worker, copy its final state back, and return the History."""
    # The caller has a model, and so has loaded TensorFlow already.
    from macml.runner.worker.entries import function
    from macml.runner.worker.script import live_model

    shares_random_state = not any(item.startswith("seed=") for item in settings)
    packed = live_model.pack(model, options["x"], _pickled, with_random_state=shares_random_state)
    shape = repr(
        [type(model.optimizer).__name__, *(type(one).__name__ for one in model.layers), model.count_params()]
    )
    call = _pickled((packed, _pickled(options, model)))
    summary = _run_function_job(model.name, shape.encode(), call, settings, folder)
    if summary.status == "interrupted":
        path = checkpoint_files.on_disk(folder).get(story_of(folder).resume_point)
        if path is not None:
            live_model.restore_checkpoint(model, path)
    require_finished(summary)
    return _with_its_run(
        function.update(model, _take_result(folder), with_random_state=shares_random_state), summary
    )


def _with_its_run(history: Any, summary: Summary) -> Any:
    """Return Keras's History with the run's `summary`, its `folder` and whether it is `verified` as attributes."""
    history.summary = summary
    history.folder = summary.folder
    history.verified = summary.verified
    return history


def _run_function_job(name: str, code: bytes, call: bytes, settings: list[str], folder: Path) -> Summary:
    """Run the pickled fit `call` under the supervisor, resuming it if `folder` holds the same call unfinished.

    `code` identifies the model, so that remedies are remembered for it.
    """
    arguments = {"path": [entry or str(Path.cwd()) for entry in sys.path]}
    notifier, settings = Notifier.take_from(settings)
    job = code_job("torch_function" if _uses_torch() else "function", arguments, name, code, settings)
    resume = holds_a_run(folder) and (folder / file_names.CALL).exists()
    if resume:
        job.arguments["seed"] = launch.stored_job(folder).arguments["seed"]
    elif holds_a_run(folder):
        raise BadInput(f"{folder} holds another run. Choose a new folder.")
    drawn = random.getstate()
    try:
        return run_and_notify(job, folder, notifier, resume=resume, files={file_names.CALL: call})
    finally:
        random.setstate(drawn)  # The libraries that we import may draw.


def _uses_torch() -> bool:
    """Return whether the caller's Keras computes with PyTorch, or will once it is imported."""
    keras = sys.modules.get("keras")
    return (keras.backend.backend() if keras else machine.chosen_backend()[0]) == "torch"


def _take_result(folder: Path) -> dict[str, Any]:
    """Read the result that the worker left in the run folder, and delete it and the pickled call."""
    result = pickle.loads((folder / file_names.RESULT).read_bytes())
    for scratch in (file_names.CALL, file_names.RESULT):
        (folder / scratch).unlink()
    return result


class _Pickler(cloudpickle.Pickler):
    """A pickler that refers to the caller's model by name, and copes with lazily loaded modules."""

    model: Any = None

    def persistent_id(self, thing: Any) -> str | None:
        """Return a placeholder if `thing` is the caller's model, or None to pickle it as usual."""
        return "the model" if thing is self.model and thing is not None else None

    def reducer_override(self, thing: Any) -> Any:
        """Pickle a lazily loaded module as the call that imports it, and anything else as cloudpickle does."""
        # `tf.keras` is a stand-in that loads lazily, and pickle knows only true modules.
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:
            if type(thing).__name__ == "KerasLazyLoader":
                return getattr, (sys.modules["tensorflow"], "keras")
            return importlib.import_module, (thing.__name__,)
        return super().reducer_override(thing)


def _pickled(thing: Any, model: Any = None) -> bytes:
    """Pickle `thing` for the worker, or raise BadInput. Where it holds `model`, the worker puts its own copy."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.model = model
    try:
        pickler.dump(thing)
    except Exception as error:  # Each library refuses in its own way.
        raise BadInput(
            f"The arguments cannot be sent to a worker ({str(error).strip()[:200]}). Pass a function that makes a "
            "dataset or generator, and let no function or callback refer to a Keras object outside the model."
        ) from None
    return file.getvalue()
