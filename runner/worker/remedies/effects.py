"""What each remedy does to TensorFlow, before any of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_def_library, op_def_registry

from macml.callbacks.comparing.step_graph import CPU
from macml.callbacks.patching import shadow, wrap
from macml.runner.policy.plan import Plan


def _disable_grappler_passes(*names: str) -> None:
    """Turn off the named passes of TensorFlow's graph optimizer. It ignores a misspelt name in silence."""
    tf.config.optimizer.set_experimental_options(dict.fromkeys(names, False))


def _disarm_xla() -> None:
    """Override `jit_compile=True` in every tf.function, also in those that were made at import."""
    tf.config.optimizer.set_jit(False)
    function_class = type(tf.function(lambda: None))
    shadow(function_class, _jit_compile=property(lambda self: None, lambda self, value: None))


_ON_TENSORFLOW: dict[str, Callable[[], None]] = {
    "xla_off": _disarm_xla,
    "fusion_off": lambda: _disable_grappler_passes("use_plugin_optimizers", "remapping", "layout_optimizer"),
    "arithmetic_off": lambda: _disable_grappler_passes("arithmetic_optimization"),
    "folding_off": lambda: _disable_grappler_passes("constant_folding"),
}


def apply_to_tensorflow(plan: Plan) -> None:
    """Apply the plan's remedies that change TensorFlow itself: XLA or optimizer passes off, and ops pinned to the CPU."""
    for name in filter(plan.has, _ON_TENSORFLOW):
        _ON_TENSORFLOW[name]()
    _pin_ops(plan.pinned_layers)


def _pin_ops(names: frozenset[str]) -> None:
    """Make those of the names that are TensorFlow ops run on the CPU, eagerly and in graphs."""
    if not (ops := {name for name in names if op_def_registry.get(name) is not None}):
        return

    def pinning_wrapper(place: int) -> Callable[..., Any]:
        """Return a wrapper for a TensorFlow function that takes an op's name as its argument number `place`."""

        def around(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Call the wrapped function, under the CPU's device scope if the op is a pinned one."""
            if tf.compat.as_text(args[place]) not in ops:
                return stock(*args, **kwargs)
            with tf.device(CPU):
                return stock(*args, **kwargs)

        return around

    def execute_on_slow_path(stock: Callable[..., Any], handle: Any, device: str, op: Any, *args: Any) -> Any:
        """Run an eager op on TensorFlow's slow path, with the CPU as its device if it is pinned."""
        return stock(handle, CPU if tf.compat.as_text(op) in ops else device, op, *args)

    wrap(pywrap_tfe, "TFE_Py_FastPathExecute", pinning_wrapper(1))
    wrap(pywrap_tfe, "TFE_Py_Execute", execute_on_slow_path)
    wrap(op_def_library, "_apply_op_helper", pinning_wrapper(0))


def uses_rewrites(plan: Plan) -> bool:
    """Return whether the plan has a remedy that rewrites Keras's ops, and so needs `rewrites.install`."""
    return any(map(plan.has, ("pack_masks", "legacy_optimizer", "gpu_tuning")))


def apply_to_keras(plan: Plan, by_kind: bool = False) -> None:
    """Apply the plan's remedies that patch Keras. `micro_batch` needs the model, and is applied when that is known."""
    # Only now, since a script chooses its Keras after it has imported TensorFlow.
    from macml.runner.worker.remedies import fused_updates, packed_masks, pinning
    from macml.runner.worker.remedies.tuning import fewer_crossings, fused_batch_norm

    if plan.has("cudnn_off"):
        pinning.without_cudnn()
    if plan.has("pack_masks"):
        packed_masks.install()
    if plan.has("legacy_optimizer") or plan.has("gpu_tuning"):
        fused_updates.install()
    if plan.has("gpu_tuning"):
        fused_batch_norm.install(one_epsilon=True)
        fewer_crossings.install()
    if plan.has("pin_to_cpu"):
        pinning.pin(plan.pinned_layers, by_kind)


def apply(plan: Plan) -> None:
    """Apply all of a plan's remedies, in a process that has no guard."""
    from macml.callbacks.comparing import gradient_marks
    from macml.runner.worker.remedies import rewrites

    apply_to_tensorflow(plan)
    apply_to_keras(plan)
    if uses_rewrites(plan):
        gradient_marks.install()
        rewrites.install()
