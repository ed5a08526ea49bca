"""`micro_batch`: each batch goes through the model in parts, one after another, for one optimizer update."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import all_layers, has_own
from macml.callbacks.patching import patched, shadow

Step = Callable[[Any], Any]


def why_inexact(model: keras.Model) -> str | None:
    """Return the message that says why splitting this model's batches would change its maths, or None if it would not."""
    layers = all_layers(model)
    if any(isinstance(layer, keras.layers.BatchNormalization) and layer.trainable for layer in layers):
        cause = "BatchNormalization would see smaller batches"
    elif has_own(model, "train_step") or has_own(model, "compute_loss"):
        cause = "the model's own train_step or compute_loss would see smaller batches"
    elif any(getattr(loss, "reduction", "").endswith(("sum", "none")) for loss in _losses(model)):
        cause = "the loss is not a mean over the batch"
    elif any(getattr(layer, "stateful", False) for layer in layers):
        cause = "a stateful layer needs whole batches"
    else:
        return None
    return f"Splitting batches would change the maths: {cause}. fallback.allow_inexact_micro_batch=true allows it."


def _losses(model: keras.Model) -> list[Any]:
    """Return the model's loss objects that have a `reduction`."""
    return [loss for loss in tf.nest.flatten(model.loss) if isinstance(getattr(loss, "reduction", None), str)]


def install(model: keras.Model, parts: int, name: str = "train") -> None:
    """Make the model's "train" or "test" step go through each batch in `parts` parts.

    Splitting the second never changes the maths.
    """
    if f"{name}_step" in vars(model):
        return
    step = getattr(model, f"{name}_step")
    if name == "train":
        shadow(model, train_step=lambda data: _train(model, step, data, parts))
    else:
        shadow(
            model, test_step=lambda data: _over_parts(lambda part, share: ([], step(part)), data, parts)[1]
        )


def _train(model: keras.Model, train_step: Step, data: Any, parts: int) -> Any:
    """Run the model's own step on each part of a batch, and apply the weighted sum of their gradients in one update."""
    variables: list[Any] = []

    def on_part(part: Any, share: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """Run the training step on one part without updating, and return its gradients times `share`, and its logs."""
        held: list[tuple[Any, Any]] = []

        def hold(pairs: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any) -> None:
            """Keep the gradients that the optimizer would have applied."""
            held.extend((gradient, variable) for gradient, variable in pairs if gradient is not None)

        with patched(model.optimizer, apply_gradients=hold):
            logs = train_step(part)
        variables[:] = [variable for _, variable in held]
        return [tf.convert_to_tensor(g) * tf.cast(share, g.dtype) for g, _ in held], logs

    gradients, logs = _over_parts(on_part, data, parts)
    if gradients:
        model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return logs


def _over_parts(
    on_part: Callable[[Any, tf.Tensor], tuple[list[tf.Tensor], Any]], data: Any, parts: int
) -> tuple[list[tf.Tensor], Any]:
    """Call `on_part` on each part of a batch in turn, and return the sums of their tensors and the last logs,
    which hold the running metrics.
    """
    rows = tf.shape(next(tensor for tensor in tf.nest.flatten(data) if tensor is not None))[0]
    size = (rows + parts - 1) // parts

    def run(start: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        """Call `on_part` on the rows from `start` on, with their share of the batch."""
        end = tf.minimum(start + size, rows)
        part = tf.nest.map_structure(lambda tensor: None if tensor is None else tensor[start:end], data)
        return on_part(part, (end - start) / rows)

    def add_next(
        start: tf.Tensor, sums: list[tf.Tensor], logs: Any
    ) -> tuple[tf.Tensor, list[tf.Tensor], Any]:
        """Run the next part, and add its tensors to the sums."""
        tensors, logs = run(start)
        return start + size, [a + b for a, b in zip(sums, tensors, strict=True)], logs

    # The first part stands outside the loop, where Keras may still create variables.
    sums, logs = run(tf.constant(0))
    with tf.control_dependencies(sums):
        second = tf.identity(size)
    _, sums, logs = tf.while_loop(
        lambda start, *_: start < rows, add_next, (second, sums, logs), parallel_iterations=1
    )
    return sums, logs
