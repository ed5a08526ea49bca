"""Judges whether the GPU's result of one op is the CPU's, up to rounding.

Errors do not compound within one op, so most results pass a plain bound on their relative error. That bound is unfair
where large terms cancel, as in the gradient of a bias before a BatchNorm. So a result that fails it is tried a second
time, against how far the CPU's own result moves when its inputs are changed by a little.
"""

from __future__ import annotations

from typing import Any

import torch

from macml.runner.worker.backends.torch.copied_call import CopiedCall, Outcome, copy_to

_CPU = torch.device("cpu")
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-3
_JITTERED_RUNS = 3
_JITTER_MARGIN = 16
_SAMPLED_ELEMENTS = 4096
_PICKS_ALONG_AN_AXIS = (
    "argmax",
    "argmin",
    "max",
    "min",
    "sort",
    "topk",
    "median",
    "kthvalue",
    "cummax",
    "cummin",
)


def find_difference(call: CopiedCall, on_gpu: Outcome, on_cpu: Outcome) -> str | None:
    """Say how the GPU's results of a call differ from the CPU's, or return None if rounding explains it all."""
    jittered: list[list[Any]] = []
    for index, (found, right) in enumerate(zip(on_gpu.results, on_cpu.results, strict=True)):
        if not (torch.is_tensor(found) and torch.is_tensor(right)):
            if isinstance(right, bool | int) and found != right:
                return f"it gives {found} where the CPU gives {right}"
            continue
        found = copy_to(_CPU, found)
        if found.shape != right.shape:
            return f"its result has the shape {tuple(found.shape)}, and the CPU's has {tuple(right.shape)}"
        if not (right.is_floating_point() or right.is_complex()):
            if not (torch.equal(found, right) or _pick_equal_values(call, found, right)):
                return (
                    f"{int((found != right).sum()):,} of its {right.numel():,} values differ from the CPU's"
                )
            continue
        if torch.equal(found, right) or not _find_outliers(found, right).any():
            continue
        jittered = jittered or _run_jittered(call)
        spreads = [(_widen(results[index]) - _widen(right)).abs() for results in jittered]
        spread = torch.stack(spreads).nan_to_num(0, 0, 0).amax(0) if spreads else torch.zeros(())
        outliers = _find_outliers(found, right, _JITTER_MARGIN * spread)
        if outliers.any():
            return _describe_outliers(_widen(found)[outliers], _widen(right)[outliers], right.numel())
    return None


def _find_outliers(
    found: torch.Tensor, right: torch.Tensor, more: torch.Tensor | float = 0.0
) -> torch.Tensor:
    """Return a mask of the elements that are further from the right ones than rounding, and `more`, allow."""
    limits = torch.finfo(right.dtype)
    tolerance = _TOLERANCES.get(right.dtype, _TOLERANCE)
    found = _widen(found)
    right = _widen(right)
    sizes = right.abs()
    # The median, since a mask may add huge numbers, beside which any error in the others would vanish.
    sample = sizes.flatten()[:: 1 + sizes.numel() // _SAMPLED_ELEMENTS]
    sample = sample[(sample > 0) & sample.isfinite()]
    typical = sample.median() if sample.numel() else 0.0
    # A GPU may take numbers below `tiny` for zero.
    is_close = (found - right).abs() <= tolerance * (sizes.nan_to_num(0, 0, 0) + typical) + limits.tiny + more
    both_overflow = (sizes > limits.max / 2) & (found.abs() > limits.max / 2) & (found.sgn() == right.sgn())
    # Kernels differ in what they make of a NaN, so where the CPU has one there is nothing to compare.
    return ~(is_close | both_overflow | right.isnan())


def _run_jittered(call: CopiedCall) -> list[list[Any]]:
    """Return the CPU's results of a few runs whose inputs are each changed at random by a little."""
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of a tensor in which each float is changed by a small share of itself."""
        if not tensor.is_floating_point():
            return tensor.clone()
        tolerance = _TOLERANCES.get(tensor.dtype, _TOLERANCE)
        share = max(tolerance / _JITTER_MARGIN, 2 * torch.finfo(tensor.dtype).eps)
        noise = torch.rand(tensor.shape, generator=generator, device=_CPU) * 2 - 1
        return (tensor * (1 + share * noise)).to(tensor.dtype)

    try:
        return [call.run_on_cpu(jitter).results for _ in range(_JITTERED_RUNS)]
    except RuntimeError:  # The op refuses such inputs, as one that needs a symmetric matrix may.
        return []


def _pick_equal_values(call: CopiedCall, found: torch.Tensor, right: torch.Tensor) -> bool:
    """Return whether two results are places in the op's input that hold the same values. A tie may go either way."""
    family = call.facts.name.split(".")[1]
    axis: int | None
    values: Any = call.arguments.get("self")
    if not torch.is_tensor(values) or right.dtype is not torch.int64:
        return False
    if "max_pool" in family:
        axis = -3 if "3d" in family else -2
        values, found, right = (one.flatten(axis) for one in (values, found, right))
        axis = -1
    elif family in _PICKS_ALONG_AN_AXIS:
        axis = call.arguments.get("dim", None if family.startswith("arg") else -1)
        if axis is None:
            values, found, right = (one.flatten() for one in (values, found, right))
            axis = 0
        elif right.dim() < values.dim():
            found = found.unsqueeze(axis)
            right = right.unsqueeze(axis)
    else:
        return False
    try:
        picked = values.gather(axis, found), values.gather(axis, right)
    except (RuntimeError, IndexError):  # A place lies outside the input.
        return False
    return bool(((picked[0] == picked[1]) | picked[1].isnan()).all())


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor with at least 32 bits for each number."""
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return tensor.float() if tensor.element_size() < 4 else tensor


def _describe_outliers(found: torch.Tensor, right: torch.Tensor, count: int) -> str:
    """Return a clause that says how many values are wrong, and gives the worst."""
    worst = (found - right).abs().nan_to_num(torch.inf).argmax()
    example = f"{found[worst].item():.6g} where the CPU gives {right[worst].item():.6g}"
    return f"{len(found):,} of its {count:,} values are off, such as {example}"
