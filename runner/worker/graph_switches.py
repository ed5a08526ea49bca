"""The remedies that change how TensorFlow compiles a graph."""

from __future__ import annotations

import tensorflow as tf

from macml.runner.policy.plan import Plan

# TensorFlow ignores a misspelt key in silence.
_OPTIONS = {
    "fusion_off": {"use_plugin_optimizers": False, "remapping": False, "layout_optimizer": False},
    "arithmetic_off": {"arithmetic_optimization": False},
}


def apply(plan: Plan) -> None:
    for remedy, options in _OPTIONS.items():
        if plan.has(remedy):
            tf.config.optimizer.set_experimental_options(options)
    if plan.has("xla_off"):
        _disarm_xla()


def _disarm_xla() -> None:
    """Override `jit_compile=True` in every tf.function, also in those that were made at import."""
    tf.config.optimizer.set_jit(False)
    function_class = type(tf.function(lambda: None))
    function_class._jit_compile = property(lambda self: None, lambda self, value: None)
