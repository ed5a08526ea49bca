"""What each remedy does to TensorFlow, before any of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from macml.runner.policy.plan import Plan
from macml.runner.worker.remedies import fused_updates, pinning


def _passes_off(*names: str) -> None:
    """TensorFlow ignores a misspelt name in silence."""
    tf.config.optimizer.set_experimental_options(dict.fromkeys(names, False))


def _disarm_xla() -> None:
    """Override `jit_compile=True` in every tf.function, also in those that were made at import."""
    tf.config.optimizer.set_jit(False)
    function_class = type(tf.function(lambda: None))
    function_class._jit_compile = property(lambda self: None, lambda self, value: None)


# micro_batch needs the model, so `Guard.adopt` applies it.
_EFFECTS: dict[str, Callable[[Plan], None]] = {
    "xla_off": lambda plan: _disarm_xla(),
    "fusion_off": lambda plan: _passes_off("use_plugin_optimizers", "remapping", "layout_optimizer"),
    "arithmetic_off": lambda plan: _passes_off("arithmetic_optimization"),
    "folding_off": lambda plan: _passes_off("constant_folding"),
    "cudnn_off": lambda plan: pinning.without_cudnn(),
    "legacy_optimizer": lambda plan: fused_updates.install(),
    "pin_to_cpu": lambda plan: pinning.pin(plan.pinned_layers),
}


def apply(plan: Plan) -> None:
    for name, effect in _EFFECTS.items():
        if plan.has(name):
            effect(plan)
