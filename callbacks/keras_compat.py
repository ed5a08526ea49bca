"""Every difference between Keras 3 and Keras 2.15, and between their variables under TensorFlow and PyTorch."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import keras
import numpy as np

from macml.callbacks.patching import patched

KERAS_3 = int(keras.__version__.split(".")[0]) >= 3
ON_TORCH = KERAS_3 and keras.backend.backend() == "torch"

# Under PyTorch, TensorFlow need not be installed. Only the functions that say so work there.
if ON_TORCH:
    import torch
else:
    import tensorflow as tf

nest: Any = keras.tree if ON_TORCH else tf.nest
"""The module whose `flatten` and `map_structure` walk dicts, lists and tuples, under either library."""


def tf_variable(variable: Any) -> tf.Variable:
    """Return the TensorFlow variable behind a Keras one."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def storage_of(variable: Any) -> Any:
    """Return the object in which TensorFlow or PyTorch keeps a variable's numbers."""
    return getattr(variable, "value", variable) if ON_TORCH else plain_variable(tf_variable(variable))


def unobserved() -> AbstractContextManager[Any]:
    """Return a context whose ops are hidden from whoever watches PyTorch's. Under TensorFlow it does nothing."""
    return torch._C._DisableTorchDispatch() if ON_TORCH else nullcontext()


def to_numpy(value: Any) -> np.ndarray:
    """Return a variable or a tensor of either library, or anything else that NumPy can read, as an array."""
    with unobserved():
        if not (ON_TORCH and isinstance(value, torch.Tensor)):
            return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        # Keras's way is slower. But it copies a tensor that is on the CPU already, and knows the types that NumPy lacks.
        if value.is_cpu or value.dtype is torch.bfloat16:
            return keras.ops.convert_to_numpy(value)
        return value.numpy(force=True)


def list_tensors(structure: Any) -> list[Any]:
    """Return the dense tensors and other leaves of nested dicts, lists and tuples, under either library."""
    # Under PyTorch, Keras's `flatten` is slow enough to show in a step's time, so the usual batch does without it.
    if ON_TORCH and isinstance(structure, torch.Tensor):
        return [structure]
    if ON_TORCH and type(structure) in (list, tuple):
        return [leaf for part in structure for leaf in list_tensors(part)]
    leaves = nest.flatten(structure) if ON_TORCH else nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if leaf is not None]


def read_learning_rate(optimizer: Any) -> float:
    """Return an optimizer's current learning rate, computed eagerly under either library."""
    with unobserved() if ON_TORCH else tf.device("/CPU:0"):
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return float(to_numpy(inner.learning_rate) if ON_TORCH else learning_rate(optimizer))


def gpu_memory_in_use() -> int | None:
    """Return the bytes that either library holds on the GPU, or None if there is no GPU that keeps count."""
    if ON_TORCH:
        is_in_use = keras.src.backend.torch.random.get_device() == "mps"
        return torch.mps.driver_allocated_memory() if is_in_use else None
    try:
        return tf.config.experimental.get_memory_info("GPU:0")["current"]
    except (ValueError, tf.errors.OpError):
        return None


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return a model's layers at every depth, in the order that they were made, without the model or its metrics."""
    layers = model._flatten_layers(include_self=False, recursive=True)
    return [layer for layer in layers if not isinstance(layer, keras.metrics.Metric)]


def model_state(model: keras.Model) -> list[Any]:
    """Return the variables of a model's weights and of its random layers, without the metrics' counters."""
    counters = {id(variable) for variable in metric_state(model)}
    # Keras 2 lists a lookup layer's vocabulary too, which no step changes.
    variables = [one for one in model.variables if id(one) not in counters and hasattr(one, "assign")]
    if not KERAS_3:
        generators = (getattr(layer, "_random_generator", None) for layer in all_layers(model))
        inner = (getattr(generator, "_generator", None) for generator in generators)
        variables += [generator.state for generator in inner if generator is not None]
    return list({id(variable): variable for variable in variables}.values())


def metric_state(model: keras.Model) -> list[Any]:
    """Return the variables of all of a model's metrics."""
    return [variable for metric in model.metrics for variable in metric.variables]


def optimizer_state(optimizer: Any) -> list[Any]:
    """Return an optimizer's variables: the moments, the step count, the learning rate and the loss scale."""
    if KERAS_3:
        return list(optimizer.variables)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    rate = rate_variable(inner)
    scale = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {})
    return [*inner.variables(), *([rate] if isinstance(rate, tf.Variable) else []), *scale.values()]


def is_legacy(optimizer: Any) -> bool:
    """Return whether an optimizer is one of Keras 2's `optimizers.legacy`, which update through fused ops already."""
    return not KERAS_3 and isinstance(optimizer, keras.optimizers.legacy.Optimizer)


def learning_rate(optimizer: Any) -> tf.Tensor:
    """Return an optimizer's current learning rate as a tensor, with any schedule applied."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return inner._decayed_lr(tf.float32) if is_legacy(inner) else tf.convert_to_tensor(inner.learning_rate)


def rate_variable(optimizer: Any) -> Any:
    """Return what holds an optimizer's learning rate, which is a variable or a schedule."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return inner._get_hyper("learning_rate") if is_legacy(inner) else getattr(inner, "_learning_rate", None)


def has_schedule(optimizer: Any) -> bool:
    """Return whether an optimizer's rate may change from step to step by itself. For a legacy optimizer, assume so."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return not hasattr(getattr(inner, "_learning_rate", None), "assign")


def moment(optimizer: Any, name: str, variable: Any) -> tf.Variable:
    """Return the optimizer's variable for one weight, from the list of moments that it calls `name`."""
    index = (
        optimizer._get_variable_index(variable)
        if KERAS_3
        else optimizer._index_dict[optimizer._var_key(variable)]
    )
    return tf_variable(getattr(optimizer, name)[index])


def settle_direction(callback: keras.callbacks.Callback) -> None:
    """Make a callback decide now whether its metric should go down.

    Keras 3 otherwise decides at the first epoch's end, and then flips the sign of `min_delta`.
    """
    if KERAS_3 and getattr(callback, "monitor_op", ...) is None and hasattr(callback, "_set_monitor_op"):
        with suppress(ValueError):  # Keras raises it again when it needs the answer.
            callback._set_monitor_op()


def finalize_weights(model: keras.Model) -> None:
    """Do what `fit` does last: let an optimizer with `use_ema` put its averages in place of the weights."""
    finalize = getattr(model.optimizer, "finalize_variable_values", None)
    if finalize is not None and (KERAS_3 or getattr(model.optimizer, "use_ema", False)):
        finalize(model.trainable_weights)


def steps_per_execution(model: keras.Model) -> int:
    """Return the model's `steps_per_execution` as it is now. Keras 2 lowers it for the last steps of an epoch."""
    return int(model.steps_per_execution or 1)


def avoid_cudnn(layer: keras.layers.Layer) -> None:
    """Make a recurrent layer use its plain loop. Neither attribute is part of the layer's saved config."""
    name = "use_cudnn" if KERAS_3 else "_could_use_gpu_kernel"
    if hasattr(layer, name):
        setattr(layer, name, False)


def uncompiled(model: keras.Model) -> AbstractContextManager[None]:
    """Return a context in which the model's optimizer, loss and metrics are hidden, so that saving stores
    none of them.
    """
    hidden: dict[str, Any] = {"optimizer": None}
    if KERAS_3:
        hidden |= {"compiled": False, "_compile_metrics": None, "_compile_loss": None, "_loss_tracker": None}
    else:
        hidden |= {"_is_compiled": False, "compiled_metrics": None, "compiled_loss": None}
    return patched(model, **{name: value for name, value in hidden.items() if name in vars(model)})


def variables_to_train(model: keras.Model) -> list[Any]:
    """Return the variables that `fit` would train. Keras 2 goes by what was trainable when the model was compiled."""
    if KERAS_3:
        return model.trainable_variables
    with keras.src.engine.training_utils.RespectCompiledTrainableState(model):
        return model.trainable_variables


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Create an optimizer's moments for these variables, which Keras otherwise leaves to the first step."""
    if KERAS_3:
        if not optimizer.built:
            optimizer.build(variables)
    elif is_legacy(optimizer):
        optimizer._create_all_weights(variables)
    else:
        getattr(optimizer, "inner_optimizer", optimizer).build(variables)


def has_own(model: keras.Model, method: str) -> bool:
    """Return whether the model's class overrides a method of `keras.Model`, such as `train_step`."""
    return getattr(type(model), method) is not getattr(keras.Model, method)


def plain_variable(variable: tf.Variable) -> tf.Variable:
    """Return a variable without the wrapper that casts a Keras 2 weight under mixed precision."""
    return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable


def wrapped_like(wrapper: tf.Variable, plain: tf.Variable) -> tf.Variable:
    """Wrap a plain variable in the same kind of casting wrapper as `wrapper` is."""
    return type(wrapper)(plain)


def retrack(copied: Any) -> None:
    """Update a copied Keras 3 tracker's ids. It remembers what a layer holds by id, and a copy holds other objects."""
    if KERAS_3 and type(copied).__name__ == "Tracker":
        copied.stored_ids = {name: set(map(id, store)) for name, (_, store) in copied.config.items()}


def uses_xla(model: keras.Model) -> bool:
    """Return whether the model was compiled with XLA on."""
    # Not the property: on Keras 3, reading it decides the matter for an uncompiled model.
    return bool(getattr(model, "_jit_compile", False))


def weight_name(weight: Any) -> str:
    """Return a weight's full name, such as `dense/kernel`."""
    return getattr(weight, "path", None) or weight.name.partition(":")[0]


def optimizer_updates() -> list[tuple[type, str]]:
    """Return the class and the name of each method through which an optimizer takes its gradients."""
    if KERAS_3:
        classes = {*keras.optimizers.Optimizer.__mro__, keras.optimizers.LossScaleOptimizer}
        return [(cls, "apply") for cls in classes if "apply" in vars(cls)]
    scaling = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    classes = {keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, *scaling}
    return [(cls, "apply_gradients") for cls in classes if "apply_gradients" in vars(cls)]


@contextmanager
def seeds_kept(model: keras.Model) -> Iterator[None]:
    """Put the seeds of the model's random layers back after the block.

    On Keras 2, each trace of such a layer moves on the seed that its next trace gets.
    """
    generators = [
        layer._random_generator for layer in all_layers(model) if hasattr(layer, "_random_generator")
    ]
    before = [dict(vars(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, attributes in zip(generators, before, strict=True):
            if "_seed" in vars(generator) and "_seed" in attributes:
                generator._seed = attributes["_seed"]


END_OF_PASS = "_get_metrics_result_or_logs" if KERAS_3 else "_validate_and_get_metrics_result"
"""The method that `fit` and `evaluate` call after the last step of a pass, with its logs, for the pass's own."""


def has_strategy(model: keras.Model) -> bool:
    """Return whether the model was built under a `tf.distribute` strategy."""
    return getattr(model, "_distribute_strategy" if KERAS_3 else "_distribution_strategy", None) is not None


def takes_batches(model: keras.Model) -> bool:
    """Return whether the model's `train_function` takes a plain iterator of batches, and so has a graph that
    holds no iterator.
    """
    return KERAS_3 and hasattr(model, "_make_function")


def step_counter(model: keras.Model, name: str) -> tf.Variable | None:
    """Return the variable in which Keras 2 counts a model's "train" or "test" steps for TensorBoard, or None."""
    return getattr(model, f"_{name}_counter", None)


def traced_graphs(step_function: Any) -> list[tf.Graph]:
    """Return the graphs that a model's `train_function` or its like has traced so far."""
    found = []
    pending = [step_function]
    seen = set()
    # Keras 3 keeps the `tf.function` inside plain Python closures.
    while pending:
        function = pending.pop()
        if id(function) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, tf.types.experimental.GenericFunction):
            found += [concrete.graph for concrete in function._function_cache.values()]
        elif isinstance(function, types.FunctionType):
            pending += inspect.getclosurevars(function).nonlocals.values()
    return found


def start_afresh(seed: int) -> None:
    """Restart the numbering of layers, and seed Python, NumPy, TensorFlow and Keras."""
    if KERAS_3:
        keras.backend.clear_session(free_memory=False)
    else:
        keras.backend.clear_session()
        # Otherwise dropout's state lives inside an op, where no checkpoint can reach it.
        keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(seed)


def global_random_state(create: bool) -> Any:
    """Return the variable that `keras.random` draws from when given no seed, or None if there is none yet and
    not `create`.

    Creating it draws from Python's generator. Keras 2 has none.
    """
    if not KERAS_3:
        return None
    from keras.src.backend.common.global_state import get_global_attribute
    from keras.src.random.seed_generator import global_seed_generator

    exists = get_global_attribute("global_seed_generator") is not None
    return global_seed_generator().state if exists or create else None


def is_graph(model: keras.Model) -> bool:
    """Return whether the model is a built Functional or Sequential one, whose outputs are known without a call."""
    return bool(getattr(model, "outputs", None))


def producer(tensor: Any) -> Any:
    """Return the layer or operation that made a symbolic tensor."""
    return tensor._keras_history[0]


def operations() -> Any:
    """Return the module whose functions of symbolic tensors, such as `not_equal`, a saved model can load
    again: `keras.ops` or `tf`.
    """
    return keras.ops if KERAS_3 else tf
