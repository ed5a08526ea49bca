"""`legacy_optimizer`: updates weights through the fused ops that `optimizers.legacy` uses and Metal has kernels for.

Only the update of a weight with a dense gradient is replaced. The optimizer itself stays, and with it the schedule,
clipping, EMA and the moments, so checkpoints load with and without this remedy. A sparse gradient, such as an
Embedding's, gets Keras's own update: Keras squares each lookup of a row, and a fused op could only square their sum.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from macml.callbacks.keras_compat import KERAS_3, is_legacy, moment, optimizer_updates, tf_variable
from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.remedies import rewrites
from macml.runner.worker.threads import is_main_thread

SCRATCH = "macml_scratch"
_scratch: weakref.WeakKeyDictionary[Any, dict[Any, tf.Variable]] = weakref.WeakKeyDictionary()
_eager_verdicts: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()
_fuses_eagerly: contextvars.ContextVar[bool | None] = contextvars.ContextVar("fuses_eagerly", default=None)
_shared_values: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("shared_values")


class _Update:
    """The operands of one weight's update, with every number cast to the weight's type."""

    def __init__(self, optimizer: Any, gradient: Any, variable: Any, rate: Any = None) -> None:
        self.optimizer = optimizer
        self.variable = tf_variable(variable)
        self.gradient = self.cast(gradient)
        self.rate = self.compute_once(
            "rate", lambda: self.cast(optimizer.learning_rate if rate is None else rate)
        )
        self.operands = {"var": self.variable.handle, "grad": self.gradient, "lr": self.rate}

    def compute_once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return a value that all weights of this update share. TensorFlow cannot merge two reads of a variable."""
        shared = _shared_values.get({})
        key = name, id(self.optimizer), self.variable.dtype, tf.compat.v1.get_default_graph()
        if key not in shared:
            shared[key] = compute()
        return shared[key]

    def cast(self, value: Any) -> tf.Tensor:
        """Return the value as a tensor of the weight's type."""
        dtype = self.variable.dtype.base_dtype
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

    def moment(self, name: str) -> tf.Variable:
        """Return this weight's variable in the optimizer's list of that name."""
        return moment(self.optimizer, name, self.variable)

    def settings(self, **attributes: str) -> dict[str, tf.Tensor]:
        """Return attributes of the optimizer as tensors, each under the name of the operand that takes it."""
        return {operand: self.cast(getattr(self.optimizer, name)) for operand, name in attributes.items()}

    def descend(self, direction: tf.Tensor, rate: tf.Tensor) -> None:
        """Subtract `rate * direction` from the weight, in one op."""
        tf.raw_ops.ResourceApplyGradientDescent(var=self.variable.handle, alpha=rate, delta=direction)


def _apply_adam(update: _Update) -> None:
    """Update one weight as Keras's Adam and AdamW do."""
    betas = update.settings(beta1="beta_1", beta2="beta_2")

    def compute_step_operands() -> dict[str, tf.Tensor]:
        """Return the rate and the powers of the betas that the coming step needs."""
        step = update.cast(update.optimizer.iterations) + 1
        powers = {f"{name}_power": beta**step for name, beta in betas.items()}
        return {**powers, "lr": _correct_adams_rate(update, step, powers["beta2_power"])}

    operands = {
        **update.operands,
        **betas,
        **update.compute_once("step operands", compute_step_operands),
        **update.settings(epsilon="epsilon"),
        "m": update.moment("_momentums").handle,
        "v": update.moment("_velocities").handle,
    }
    if update.optimizer.amsgrad:
        tf.raw_ops.ResourceApplyAdamWithAmsgrad(vhat=update.moment("_velocity_hats").handle, **operands)
    else:
        tf.raw_ops.ResourceApplyAdam(**operands)


def _correct_adams_rate(update: _Update, step: tf.Tensor, beta_2_power: tf.Tensor) -> tf.Tensor:
    """Return the rate at which the fused op takes a step of the same length as Keras's Adam.

    Keras rounds `1 - beta_2` to float32, and the op subtracts the rounded `beta_2` from 1. For 0.999 these differ by
    1.3e-5, so each early step would be too long by half of that. That is a bias, not noise: it moved the last loss of
    a small model by 0.5%. It fades as the second moment fills, which the factor below follows to first order.
    """
    beta_2 = update.optimizer.beta_2
    if not isinstance(beta_2, float) or update.variable.dtype != tf.float32:
        return update.rate
    difference = (1 - float(np.float32(beta_2))) - float(np.float32(1 - beta_2))
    if not difference:
        return update.rate
    fading = step * beta_2_power / (1 - beta_2_power)
    return update.rate * (1 + difference / 2 * fading)


def _apply_sgd(update: _Update) -> None:
    """Update one weight as Keras's SGD does, with or without momentum."""
    if KERAS_3 and not update.optimizer.momentum:  # Keras 2 fills its buffers even at a momentum of 0.
        update.descend(update.gradient, update.rate)
        return
    tf.raw_ops.ResourceApplyKerasMomentum(
        accum=update.moment("momentums").handle,
        use_nesterov=update.optimizer.nesterov,
        **update.settings(momentum="momentum"),
        **update.operands,
    )


def _apply_rmsprop(update: _Update) -> None:
    """Update one weight as Keras's RMSprop does."""
    momentum = update.moment("_momentums") if update.optimizer.momentum > 0 else _scratch_momentum(update)
    operands = {
        **update.operands,
        **update.settings(rho="rho", momentum="momentum", epsilon="epsilon"),
        "ms": update.moment("_velocities").handle,
        "mom": momentum.handle,
    }
    if update.optimizer.centered:
        tf.raw_ops.ResourceApplyCenteredRMSProp(mg=update.moment("_average_gradients").handle, **operands)
    else:
        tf.raw_ops.ResourceApplyRMSProp(**operands)


def _scratch_momentum(update: _Update) -> tf.Variable:
    """Return the buffer that the RMSprop op wants even at momentum 0, where nothing in it outlives the step."""
    buffers = _scratch.setdefault(update.optimizer, {})
    weight = update.variable
    if weight.ref() not in buffers:
        with tf.init_scope(), tf.device(weight.device):
            # Not `tf.Variable`, which a function may call only in its first trace.
            zeros = tf.zeros(weight.shape, weight.dtype)
            buffers[weight.ref()] = ResourceVariable(zeros, trainable=False, name=SCRATCH)
    return buffers[weight.ref()]


def _apply_adagrad(update: _Update) -> None:
    """Update one weight as Keras's Adagrad does. That adds epsilon under the root, which no Adagrad op can."""
    accumulator = update.moment("_accumulators")
    squares = accumulator + tf.square(update.gradient)
    accumulator.assign(squares)
    update.descend(update.gradient / tf.sqrt(squares + update.cast(update.optimizer.epsilon)), update.rate)


def _apply_adadelta(update: _Update) -> None:
    """Update one weight as Keras's Adadelta does."""
    tf.raw_ops.ResourceApplyAdadelta(
        accum=update.moment("_accumulated_grads").handle,
        accum_update=update.moment("_accumulated_delta_vars").handle,
        **update.settings(rho="rho", epsilon="epsilon"),
        **update.operands,
    )


_UPDATES: dict[type, Callable[[_Update], None]] = {
    keras.optimizers.Adam: _apply_adam,
    keras.optimizers.AdamW: _apply_adam,
    keras.optimizers.SGD: _apply_sgd,
    keras.optimizers.RMSprop: _apply_rmsprop,
    keras.optimizers.Adagrad: _apply_adagrad,
    keras.optimizers.Adadelta: _apply_adadelta,
}


def install() -> None:
    """Offer the fused update in place of the own one of each optimizer that has one."""
    wrap(keras.optimizers.Optimizer, "add_variable_from_reference", _create_beside_its_weight)
    for cls, apply_fused in _UPDATES.items():
        wrap(cls, "_apply_weight_decay", _decay_weights)
        if "update_step" in vars(cls):
            wrap(cls, "update_step", functools.partial(_update_weight, apply_fused))
        if not KERAS_3:
            shadow(cls, _update_step_xla=_update_without_xla)
    for cls, name in optimizer_updates():
        wrap(cls, name, _apply_gradients)


def why_unfit(optimizer: Any) -> str | None:
    """Return why this optimizer cannot get a fused update, or None if it can."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    name = type(optimizer).__name__
    if is_legacy(optimizer):
        return f"{name} is a legacy optimizer already."
    return None if _is_stock(optimizer) else f"TensorFlow has no fused update for {name}."


def _is_stock(optimizer: Any) -> bool:
    """Return whether an optimizer is one of `_UPDATES` with no method of the user's.

    A subclass may give each weight its own rate or settings, and a fused update reads those once for all.
    """
    classes = type(optimizer).__mro__
    stock = next(cls for cls in classes if cls.__module__.startswith(("keras.", "tf_keras.")))
    own = {name for cls in classes[: classes.index(stock)] for name in vars(cls) if not name.startswith("__")}
    own |= {name for name, value in vars(optimizer).items() if isinstance(value, types.MethodType)}
    return stock in _UPDATES and own <= {"get_config", "from_config"}


def _may_fuse(optimizer: Any, variable: Any) -> bool:
    """Return whether this weight's update is to be fused here and now."""
    # In half precision, the op would round settings such as beta_2 to other values.
    if tf_variable(variable).dtype not in (tf.float32, tf.float64):
        return False
    if not _shared_values.get({}).get(id(optimizer)):
        return False
    return (
        bool(_fuses_eagerly.get()) if tf.executing_eagerly() else rewrites.may_rewrite(rewrites.FUSED_UPDATE)
    )


def _update_weight(
    apply_fused: Callable[[_Update], None],
    stock: Callable[..., Any],
    optimizer: Any,
    *given: Any,
    **named: Any,
) -> Any:
    """Stand in for an optimizer's `update_step`, whose arguments are a gradient, its weight and perhaps a rate."""
    if named or isinstance(given[0], tf.IndexedSlices) or not _may_fuse(optimizer, given[1]):
        return stock(optimizer, *given, **named)
    return apply_fused(_Update(optimizer, *given))


def _update_without_xla(optimizer: Any, gradient: Any, variable: Any, key: Any) -> Any:
    """Make the update that Keras 2 would have compiled with XLA, which Metal lacks."""
    return optimizer._update_step(gradient, variable)


def _decay_weights(stock: Callable[..., Any], optimizer: Any, variables: Any) -> None:
    """Apply decoupled weight decay, which is a step of plain gradient descent on the weight itself."""
    if optimizer.weight_decay is None or not all(_may_fuse(optimizer, one) for one in variables):
        stock(optimizer, variables)
        return
    rate = optimizer.learning_rate
    for variable in filter(optimizer._use_weight_decay, map(tf_variable, variables)):
        update = _Update(optimizer, variable, variable, rate)
        share = update.compute_once("decay", functools.partial(_decay_share, update))
        update.descend(update.gradient, share)


def _decay_share(update: _Update) -> tf.Tensor:
    """Return the share of each weight that decay takes away in this step."""
    return update.rate * update.cast(update.optimizer.weight_decay)


def _create_beside_its_weight(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Create a moment on its weight's device, as a fused op needs. In a `tf.function`, Keras takes the default one."""
    weight = args[0] if args else kwargs.get("reference_variable", kwargs.get("model_variable"))
    with tf.device(tf_variable(weight).device if hasattr(weight, "assign") else None):
        return stock(optimizer, *args, **kwargs)


def _apply_gradients(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Make one update of all weights. An eager one is fused only if these gradients have shown that to be right."""
    with contextlib.ExitStack() as held:
        if tf.executing_eagerly() and _fuses_eagerly.get() is None and args and is_main_thread():
            args = (list(args[0]), *args[1:])
            verdict = _agrees_eagerly(optimizer, _pair_with_weights(optimizer, args, kwargs))
            held.callback(_fuses_eagerly.reset, _fuses_eagerly.set(verdict))
        held.callback(_shared_values.reset, _shared_values.set({id(optimizer): _is_stock(optimizer)}))
        return stock(optimizer, *args, **kwargs)


def _pair_with_weights(optimizer: Any, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """Return each gradient with its weight, from the arguments of Keras 3's `apply` or Keras 2's `apply_gradients`."""
    if not KERAS_3:
        return args[0]
    weights = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
    weights = getattr(optimizer, "_trainable_variables", ()) if weights is None else weights
    return list(zip(args[0], weights, strict=False)) if isinstance(weights, list | tuple) else []


def _agrees_eagerly(optimizer: Any, pairs: list[tuple[Any, Any]]) -> bool:
    """Return whether the fused update moves these weights as Keras's does. The first gradients given decide."""
    verdicts = _eager_verdicts.setdefault(optimizer, {})
    key = tuple(id(weight) for gradient, weight in pairs if gradient is not None)
    if key not in verdicts:
        verdicts[key] = False
        weights = [weight for _, weight in pairs]

        def update(gradients: list[Any]) -> None:
            """Apply these gradients to the weights with the optimizer."""
            optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

        if pairs and why_unfit(optimizer) is None:
            with contextlib.suppress(
                Exception
            ):  # A schedule may need eager mode. Keras's own update then runs.
                gradients = [
                    one if tf.is_tensor(one) or one is None else tf.constant(one) for one, _ in pairs
                ]
                stock = tf.function(update, autograph=False).get_concrete_function(gradients)
                tensors = [
                    one for one in tf.nest.flatten(gradients, expand_composites=True) if one is not None
                ]
                verdicts[key] = rewrites.choose_graph(stock, tensors) is not stock
    return verdicts[key]
