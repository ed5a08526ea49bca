"""What each remedy does to TensorFlow, before any of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from macml.callbacks.patching import shadow
from macml.runner.policy.plan import Plan


def _passes_off(*names: str) -> None:
    """TensorFlow ignores a misspelt name in silence."""
    tf.config.optimizer.set_experimental_options(dict.fromkeys(names, False))


def _disarm_xla() -> None:
    """Override `jit_compile=True` in every tf.function, also in those that were made at import."""
    tf.config.optimizer.set_jit(False)
    function_class = type(tf.function(lambda: None))
    shadow(function_class, _jit_compile=property(lambda self: None, lambda self, value: None))


_ON_TENSORFLOW: dict[str, Callable[[], None]] = {
    "xla_off": _disarm_xla,
    "fusion_off": lambda: _passes_off("use_plugin_optimizers", "remapping", "layout_optimizer"),
    "arithmetic_off": lambda: _passes_off("arithmetic_optimization"),
    "folding_off": lambda: _passes_off("constant_folding"),
}


def on_tensorflow(plan: Plan) -> None:
    for name in filter(plan.has, _ON_TENSORFLOW):
        _ON_TENSORFLOW[name]()


def on_keras(plan: Plan, by_kind: bool = False) -> None:
    """micro_batch needs the model, so `Guard.adopt` applies it."""
    # Only now, since a script chooses its Keras after it has imported TensorFlow.
    from macml.runner.worker.remedies import fused_updates, pinning
    from macml.runner.worker.remedies.tuning import fewer_crossings, fused_batch_norm

    def tune() -> None:
        fused_updates.install()
        fused_batch_norm.install()
        fewer_crossings.install()

    effects: dict[str, Callable[[], None]] = {
        "cudnn_off": pinning.without_cudnn,
        "legacy_optimizer": fused_updates.install,
        "gpu_tuning": tune,
        "pin_to_cpu": lambda: pinning.pin(plan.pinned_layers, by_kind),
    }
    for name in filter(plan.has, effects):
        effects[name]()


def apply(plan: Plan) -> None:
    on_tensorflow(plan)
    on_keras(plan)
