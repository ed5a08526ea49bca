"""The CPU's way to compute the ops that only MPS has a kernel for. Their arguments are named as in PyTorch's schemas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class NotComparable(Exception):
    """Raised for a call whose result is drawn at random, and so is another on each device."""


def _linear_backward(
    self: torch.Tensor, grad_output: torch.Tensor, weight: torch.Tensor, output_mask: list[bool]
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of a linear layer for its input, its weight and its bias, where they are asked for."""
    rows = grad_output.reshape(-1, weight.shape[0] if weight.dim() == 2 else 1)
    of_input = (rows @ weight.reshape(rows.shape[1], -1)).reshape(self.shape)
    of_weight = (rows.T @ self.reshape(len(rows), -1)).reshape(weight.shape)
    gradients = of_input, of_weight, rows.sum(0)
    return tuple(one if is_wanted else None for one, is_wanted in zip(gradients, output_mask, strict=True))


def _max_pool2d_backward(grad_output: torch.Tensor, self: torch.Tensor, **window: Any) -> torch.Tensor:
    """Return the gradient of max pooling for its input, by way of the op that keeps the places of the maxima."""
    window = {"stride": [], "padding": 0, "dilation": 1, "ceil_mode": False, **window}
    _, indices = torch.ops.aten.max_pool2d_with_indices(self, **window)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad_output, self, indices=indices, **window)


def _attention(attn_mask: torch.Tensor | None = None, **arguments: Any) -> tuple[torch.Tensor, None]:
    """Return the output of scaled dot-product attention, without the weights, which MPS need not fill in."""
    if arguments.get("dropout_p"):
        raise NotComparable
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(arguments["query"].dtype)
    return torch.ops.aten._scaled_dot_product_attention_math(attn_mask=attn_mask, **arguments)[0], None


REFERENCES: dict[str, Callable[..., Any]] = {
    "aten.linear_backward.default": _linear_backward,
    "aten.max_pool2d_backward.default": _max_pool2d_backward,
    "aten._scaled_dot_product_attention_math_for_mps.default": _attention,
}
