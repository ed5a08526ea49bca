"""Imports TensorFlow and Keras without the work that no training needs. Every attempt pays for this import."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

# Keras imports these, if it can, for two corners of its API.
_OPTIONAL = {"matplotlib": "visualization", "sklearn": "wrappers"}
# And these to read audio files, which takes a fifth of the whole import.
_FOR_AUDIO = {"scipy.signal": "signal", "scipy.io.wavfile": "wavfile"}
_KERAS_ROOTS = ("keras", "keras.src", "keras._tf_keras.keras")
_AHEAD = (
    "macml.runner.worker.backends.tensorflow.backend",
    "macml.runner.worker.entries.train",
    "scipy.stats",  # Most of scikit-learn's import, which folds and the baselines need.
    "sklearn.model_selection",
    "sklearn.linear_model",
)


def import_keras() -> None:
    """Import TensorFlow and Keras, and put off the optional libraries that Keras would import until they are used."""
    hidden = [name for name in _OPTIONAL | _FOR_AUDIO if not {name, "keras"} & sys.modules.keys()]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        _import_for_good("tensorflow")
        _import_for_good("keras")
    finally:
        for name in hidden:
            del sys.modules[name]
    for root in filter(sys.modules.__contains__, _KERAS_ROOTS):
        _import_again_on_use(sys.modules[root], [_OPTIONAL[name] for name in hidden if name in _OPTIONAL])
    audio = sys.modules.get("keras.src.utils.audio_dataset_utils")
    for name, alias in _FOR_AUDIO.items():
        if getattr(audio, alias, ...) is None:
            setattr(audio, alias, _ImportedOnUse(name))


def import_ahead(until: Callable[[], bool]) -> None:
    """Import modules that a job may need, until `until` says to stop.

    A standby has time to spare, and a restart or the next trial has none.
    """
    for name in _AHEAD:
        if not until():
            with contextlib.suppress(Exception):  # A job that needs it will raise the same.
                _import_for_good(name)


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Run a block with garbage collection off, and then exempt all that exists from later collections.

    Nothing that an import makes is garbage, yet each collection would walk all of it, up to those at the exit.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collects:
            gc.enable()


def _import_for_good(name: str) -> None:
    """Import a module that stays until the process ends."""
    with lasting_objects():
        importlib.import_module(name)


class _ImportedOnUse:
    """Stands in for a module, and imports it when it is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        """Import the module, and return its attribute."""
        return getattr(importlib.import_module(self._name), attribute)


def _import_again_on_use(package: ModuleType, corners: list[str]) -> None:
    """Unload these submodules of a package, and make the package import each again when it is first used."""
    corners = [corner for corner in corners if corner in vars(package)]
    for corner in corners:
        delattr(package, corner)
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{package.__name__}.{corner}.")]:
            del sys.modules[name]

    def look_up(name: str) -> ModuleType:
        """Import and return one of the unloaded submodules, or raise AttributeError."""
        if name not in corners:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{package.__name__}.{name}")

    if corners:
        vars(package)["__getattr__"] = look_up
