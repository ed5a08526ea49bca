"""`legacy_optimizer`: update through the fused ops that `optimizers.legacy` uses and Metal has kernels for.

Only the update is replaced. The optimizer itself stays, and with it the schedule, clipping, EMA and the
moments, so checkpoints load with and without this remedy.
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
import tensorflow as tf

from macml.callbacks.keras_compat import (
    KERAS_3,
    is_legacy,
    moment,
    optimizer_updates,
    tf_variable,
)
from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.remedies.against_stock import agrees, example

SCRATCH = "macml_scratch"
_scratch: weakref.WeakKeyDictionary[Any, dict[Any, tf.Variable]] = weakref.WeakKeyDictionary()
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_this_step: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("this_step")


def _once(key: Any, compute: Callable[[], Any]) -> Any:
    """What all the weights of one update share. TensorFlow cannot merge two reads of a variable by itself."""
    shared, key = _this_step.get({}), (key, tf.compat.v1.get_default_graph())
    if key not in shared:
        shared[key] = compute()
    return shared[key]


def _sharing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _this_step.set({})
    try:
        return stock(*args, **kwargs)
    finally:
        _this_step.reset(token)


class _Update:
    """One weight's update, with every number cast to the weight's type."""

    def __init__(self, optimizer: Any, gradient: Any, variable: Any, rate: Any = None) -> None:
        self.optimizer, self.variable = optimizer, tf_variable(variable)
        self.sparse = gradient if isinstance(gradient, tf.IndexedSlices) else None
        # An Embedding's gradient is sparse, and Metal has no sparse update.
        rate = self.once("rate", lambda: self.cast(optimizer.learning_rate if rate is None else rate))
        self.operands = {"var": self.variable.handle, "grad": self.cast(gradient), "lr": rate}

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        return _once((name, id(self.optimizer), self.variable.dtype), compute)

    def cast(self, value: Any) -> tf.Tensor:
        dtype = self.variable.dtype.base_dtype
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

    def moment(self, name: str) -> tf.Variable:
        return moment(self.optimizer, name, self.variable)

    def squares(self, name: str, decay: float | None = None) -> tf.Tensor:
        """The handle of a sum of squared gradients, or of their running mean if it has a `decay`.

        Where a row is looked up twice, Keras adds the squares of its two gradients, and the fused op would
        square their sum. The difference is paid in beforehand.
        """
        squares = self.moment(name)
        if (sparse := self.sparse) is not None:
            keras_adds = self.cast(tf.IndexedSlices(sparse.values**2, sparse.indices, sparse.dense_shape))
            weight = 1.0 if decay is None else (1 - decay) / decay
            squares.assign(squares + weight * (keras_adds - self.operands["grad"] ** 2))
        return squares.handle

    def settings(self, **attributes: str) -> dict[str, tf.Tensor]:
        return {operand: self.cast(getattr(self.optimizer, name)) for operand, name in attributes.items()}


def _adam(u: _Update) -> None:
    betas = u.settings(beta1="beta_1", beta2="beta_2")

    def powers() -> dict[str, tf.Tensor]:
        step = u.cast(u.optimizer.iterations) + 1
        return {f"{name}_power": beta**step for name, beta in betas.items()}

    operands = {
        **u.operands,
        **betas,
        **u.once("powers", powers),
        **u.settings(epsilon="epsilon"),
        "m": u.moment("_momentums").handle,
        "v": u.squares("_velocities", u.optimizer.beta_2),
    }
    if u.optimizer.amsgrad:
        tf.raw_ops.ResourceApplyAdamWithAmsgrad(vhat=u.moment("_velocity_hats").handle, **operands)
    else:
        tf.raw_ops.ResourceApplyAdam(**operands)


def _sgd(u: _Update) -> None:
    if u.optimizer.momentum:
        tf.raw_ops.ResourceApplyKerasMomentum(
            accum=u.moment("momentums").handle,
            use_nesterov=u.optimizer.nesterov,
            **u.settings(momentum="momentum"),
            **u.operands,
        )
    else:
        var, grad, lr = u.operands.values()
        tf.raw_ops.ResourceApplyGradientDescent(var=var, alpha=lr, delta=grad)


def _rmsprop(u: _Update) -> None:
    operands = {
        **u.operands,
        **u.settings(rho="rho", momentum="momentum", epsilon="epsilon"),
        "ms": u.squares("_velocities", u.optimizer.rho),
        "mom": (u.moment("_momentums") if u.optimizer.momentum > 0 else _scratch_for(u)).handle,
    }
    if u.optimizer.centered:
        tf.raw_ops.ResourceApplyCenteredRMSProp(mg=u.moment("_average_gradients").handle, **operands)
    else:
        tf.raw_ops.ResourceApplyRMSProp(**operands)


def _scratch_for(u: _Update) -> tf.Variable:
    """The op wants a momentum buffer even at momentum 0, where nothing in it outlives the step."""
    buffers = _scratch.setdefault(u.optimizer, {})
    if u.variable.ref() not in buffers:
        with tf.init_scope(), tf.device(u.variable.device):
            buffers[u.variable.ref()] = tf.Variable(
                tf.zeros(u.variable.shape, u.variable.dtype), trainable=False, name=SCRATCH
            )
    return buffers[u.variable.ref()]


def _adagrad(u: _Update) -> None:
    # Keras adds epsilon under the root, and neither version of the op does.
    accumulator, epsilon = u.moment("_accumulators"), u.cast(u.optimizer.epsilon)
    accumulator.assign(accumulator + epsilon)
    tf.raw_ops.ResourceApplyAdagrad(accum=u.squares("_accumulators"), **u.operands)
    accumulator.assign(accumulator - epsilon)


def _adadelta(u: _Update) -> None:
    tf.raw_ops.ResourceApplyAdadelta(
        accum=u.moment("_accumulated_grads").handle,
        accum_update=u.moment("_accumulated_delta_vars").handle,
        **u.settings(rho="rho", epsilon="epsilon"),
        **u.operands,
    )


def _decay_weights(stock: Callable[..., Any], optimizer: Any, variables: Any) -> None:
    """Decoupled weight decay is a step of plain gradient descent on the weight itself."""
    if not _fuses(optimizer):
        stock(optimizer, variables)
    elif optimizer.weight_decay is not None:
        rate = optimizer.learning_rate
        for variable in filter(optimizer._use_weight_decay, map(tf_variable, variables)):
            u = _Update(optimizer, variable, variable, rate)
            var, weight, lr = u.operands.values()
            share = u.once("decay", lambda u=u, lr=lr: lr * u.cast(optimizer.weight_decay))  # type: ignore[misc]
            tf.raw_ops.ResourceApplyGradientDescent(var=var, alpha=share, delta=weight)


_UPDATES: dict[type, Callable[[_Update], None]] = {
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.SGD: _sgd,
    keras.optimizers.RMSprop: _rmsprop,
    keras.optimizers.Adagrad: _adagrad,
    keras.optimizers.Adadelta: _adadelta,
}


def _beside_its_weight(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A fused op needs both on one device. Inside a `tf.function`, Keras puts a moment on the default one."""
    weight = args[0] if args else kwargs.get("reference_variable", kwargs.get("model_variable"))
    with tf.device(tf_variable(weight).device if hasattr(weight, "assign") else None):
        return stock(optimizer, *args, **kwargs)


def _is_stock(optimizer: Any) -> bool:
    """A subclass may give each weight its own rate or settings, and a fused update reads those once for all."""
    stock = next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith(("keras.", "tf_keras.")))
    subclasses = type(optimizer).__mro__[: type(optimizer).__mro__.index(stock)]
    own = {name for cls in subclasses for name in vars(cls) if not name.startswith("__")}
    own |= {name for name, value in vars(optimizer).items() if isinstance(value, types.MethodType)}
    return stock in _UPDATES and own <= {"get_config", "from_config"}


def _fuses(optimizer: Any) -> bool:
    if optimizer not in _verdicts:
        _verdicts[optimizer] = False
        with contextlib.suppress(Exception):  # Keras's own update can do without a config.
            plain = {
                "learning_rate": 0.1,
                "name": "example",
                "gradient_accumulation_steps": None,
                "jit_compile": False,
            }
            kind: Any = next(cls for cls in type(optimizer).__mro__ if cls in _UPDATES)
            with tf.init_scope():  # This reads the learning rate.
                config = {name: plain.get(name, value) for name, value in kind.get_config(optimizer).items()}
            results = functools.partial(_three_steps, kind, config)
            _verdicts[optimizer] = _is_stock(optimizer) and agrees(
                f"{kind.__name__} update", repr(config), results
            )
    return _verdicts[optimizer]


def _three_steps(kind: Any, config: dict[str, Any], fused: bool) -> list[Any]:
    """How far they move a weight with a dense gradient, and one of which a row is looked up twice."""
    optimizer, first = kind.from_config(config), example(4, 3)
    _verdicts[optimizer] = fused
    weights = [
        keras.Variable(first, name=name) if KERAS_3 else tf.Variable(first, name=name) for name in "ab"
    ]
    for step in range(3):
        rows = tf.IndexedSlices(example(3, 3) - step, tf.constant([0, 2, 0]), tf.constant([4, 3]))
        optimizer.apply_gradients(zip([first - step, rows], weights, strict=True))
    return [weight.numpy() - first for weight in weights]


def _update(
    fused: Callable[[_Update], None], stock: Callable[..., Any], optimizer: Any, *given: Any, **named: Any
) -> Any:
    if named or not _fuses(optimizer) or (fused is _adadelta and isinstance(given[0], tf.IndexedSlices)):
        # Keras's Adadelta works out a step for each lookup of a row, which no sum of their gradients can give.
        return stock(optimizer, *given, **named)
    return fused(_Update(optimizer, *given))


def install() -> None:
    wrap(keras.optimizers.Optimizer, "add_variable_from_reference", _beside_its_weight)
    for cls, update in _UPDATES.items():
        wrap(cls, "_apply_weight_decay", _decay_weights)
        if "update_step" in vars(cls):
            wrap(cls, "update_step", functools.partial(_update, update))
        if not KERAS_3:  # It would compile the update with XLA.
            shadow(
                cls, _update_step_xla=lambda self, gradient, weight, key: self._update_step(gradient, weight)
            )
    for cls, name in optimizer_updates():
        wrap(cls, name, _sharing)


def why_unfit(optimizer: Any) -> str | None:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    name = type(optimizer).__name__
    if is_legacy(optimizer):
        return f"{name} is a legacy optimizer already."
    return None if _is_stock(optimizer) else f"TensorFlow has no fused update for {name}."
