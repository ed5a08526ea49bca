"""The one way in which a model is sent to another process: from `fit`'s caller to a worker, or on to MLX.

Keras can serialise a model, but names the user's classes and functions without carrying them, and leaves out
some settings that bear on the maths. `pack` lets Keras serialise the model while it collects both, and
`PackedModel.unpack` puts them back around Keras's loading. The sender chooses which of Keras's formats to
use: a `.keras` file holds vocabularies too, while another back end needs a config, so that it runs the
layers' constructors itself.

A packed model must be pickled with cloudpickle, since the user's objects may have no module to be found in.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import keras
from keras.src.saving import object_registration

from macml.callbacks.patching import patched, wrap
from macml.runner.codec.keras_file import lambda_codec

Saved = TypeVar("Saved")

ANOTHER_MODEL = "built again from its config, it has other layers or variables"
# Not from `keras_compat`, which would make MLX's process import TensorFlow.
_KERAS_3 = not keras.__version__.startswith("2.")
_BACKEND_SETTINGS = ("floatx", "epsilon", "image_data_format")


@dataclass
class PackedModel(Generic[Saved]):
    """A model as Keras serialised it, with all that Keras left out."""

    saved: Saved
    own_objects: dict[str, Any]
    """The user's classes and functions, by the keys under which `saved` names them."""
    backend_settings: dict[str, Any]
    dtype_policy: str
    layers_train: list[bool]
    layers_fit_trains: list[bool]
    """The same, but under Keras 2 as they were when the model was compiled, since its `fit` goes by those."""
    weights_train: list[bool]
    weights_decay: list[bool]
    """For each trainable weight, whether the optimizer's weight decay applies to it."""

    def unpack(self, load: Callable[[Saved], keras.Model]) -> keras.Model:
        """Build the model again with `load`, which gets `saved` and must create all the layers and weights.

        Keras's global settings in this process become those of the sender.
        """

        def find_function(code: Any, *_: Any, **__: Any) -> Any:
            """Return the user's function whose key Keras has stored in place of its code."""
            return self.own_objects[code if isinstance(code, str) else code[0]]

        def compile_from_config(stock: Callable[..., Any], model: keras.Model, config: Any) -> Any:
            """Freeze the layers before Keras compiles the model, and builds its optimizer for the others."""
            if len(_layers_of(model)) == len(self.layers_fit_trains):  # Not a compiled model inside it.
                _set_trainable(_layers_of(model), self.layers_fit_trains)
            return stock(model, config)

        for name, value in self.backend_settings.items():
            getattr(keras.backend, f"set_{name}")(value)
        keras.mixed_precision.set_global_policy(self.dtype_policy)
        with (
            keras.saving.custom_object_scope(self.own_objects),
            patched(lambda_codec(keras), func_load=find_function),
            contextlib.ExitStack() as wrappers,
        ):
            wrappers.callback(wrap(keras.Model, "compile_from_config", compile_from_config))
            model = load(self.saved)
        _set_trainable(_layers_of(model), self.layers_train)
        _set_trainable(_freezable_weights(model), self.weights_train)
        self._exclude_from_weight_decay(model)
        return model

    def _exclude_from_weight_decay(self, model: keras.Model) -> None:
        """Tell the model's optimizer, if it has one, which weights the sender's spared from weight decay."""
        optimizer = _inner_optimizer(model)
        if optimizer is None or all(self.weights_decay):
            return
        pairs = zip(model.trainable_weights, self.weights_decay, strict=True)
        spared = [weight for weight, decays in pairs if not decays]
        with patched(optimizer, built=False, _built=False):  # Keras refuses once loading has built it.
            optimizer.exclude_from_weight_decay(spared)
        # The latest releases of Keras 3 read the exclusions only as they build the optimizer, into this table.
        table = getattr(optimizer, "_weight_decay_by_var_key", None)
        if table:
            table.update({optimizer._var_key(weight): False for weight in spared})


def pack(model: keras.Model, save: Callable[[], Saved]) -> PackedModel[Saved]:
    """Call `save`, which has Keras serialise the model, and return its result with all that Keras left out."""
    own_objects: dict[str, Any] = {}
    name_in_keras = object_registration.get_registered_name

    def keep(thing: Any) -> str:
        """Keep one of the user's classes or functions, and return the key that stands for it."""
        key = f"{thing.__name__}_{id(thing)}"  # Two closures may share a name.
        own_objects[key] = thing
        return key

    def name_of(thing: Any) -> str:
        """Return the name under which Keras is to store a class or a function."""
        is_of_keras = (getattr(thing, "__module__", None) or "").startswith("keras.")
        return name_in_keras(thing) if is_of_keras else keep(thing)

    with contextlib.ExitStack() as patches:
        patches.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # Keras would store a lambda's code, and lose the globals that it reads.
        serialiser = lambda_codec(keras)
        patches.enter_context(patched(serialiser, func_dump=lambda function: (keep(function), None, None)))
        patches.enter_context(patched(object_registration, get_registered_name=name_of))
        saved = save()

    return PackedModel(
        saved,
        own_objects,
        backend_settings={name: getattr(keras.backend, name)() for name in _BACKEND_SETTINGS},
        dtype_policy=keras.mixed_precision.global_policy().name,
        layers_train=[layer.trainable for layer in _layers_of(model)],
        layers_fit_trains=_which_layers_fit_trains(model),
        weights_train=[weight.trainable for weight in _freezable_weights(model)],
        weights_decay=_which_weights_decay(model),
    )


def _layers_of(model: keras.Model) -> list[keras.layers.Layer]:
    """Return the model and its layers at every depth, without the metrics, which Keras 2 counts as layers."""
    return [layer for layer in model._flatten_layers() if not isinstance(layer, keras.metrics.Metric)]


def _which_layers_fit_trains(model: keras.Model) -> list[bool]:
    """Return whether `fit` takes each layer as trainable."""
    when_compiled = {} if _KERAS_3 else getattr(model, "_compiled_trainable_state", {})
    return [when_compiled.get(layer, layer.trainable) for layer in _layers_of(model)]


def _freezable_weights(model: keras.Model) -> list[Any]:
    """Return the weights that can each be frozen apart from their layer, which in Keras 2 is none."""
    return model.weights if _KERAS_3 else []


def _which_weights_decay(model: keras.Model) -> list[bool]:
    """Return whether weight decay applies to each trainable weight, or [] if the optimizer cannot tell."""
    optimizer = _inner_optimizer(model)
    # Where the first exists, the second works only once the optimizer is built.
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return [not optimizer._is_excluded_from_weight_decay(weight) for weight in model.trainable_weights]
    if hasattr(optimizer, "_use_weight_decay"):
        return [optimizer._use_weight_decay(weight) for weight in model.trainable_weights]
    return []


def _inner_optimizer(model: keras.Model) -> Any:
    """Return the optimizer that updates the weights, from inside any that scales the loss, or None."""
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def _set_trainable(things: Sequence[Any], flags: Sequence[bool]) -> None:
    """Set each layer's or weight's `trainable` to its flag, or raise ValueError if their numbers differ."""
    if len(things) != len(flags):
        raise ValueError(ANOTHER_MODEL)
    for thing, flag in zip(things, flags, strict=True):
        if thing.trainable != flag:  # A layer passes its flag on to those inside it.
            thing.trainable = flag
