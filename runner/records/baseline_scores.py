"""How a run compares with its baselines, as `summary.json` stores it and as people are told."""

from __future__ import annotations

from typing import Any

from macml.callbacks.events import BaselinesScored
from macml.runner.records.metric_names import lower_is_better


def winners(scored: BaselinesScored) -> list[str]:
    """The baselines that did better than the model, by more than rounding."""
    sign, margin = 1 if lower_is_better(scored.metric) else -1, 1e-5 * abs(scored.own)
    return [kind for kind, each in scored.baselines.items() if sign * (scored.own - each["score"]) > margin]


def record(scored: BaselinesScored) -> dict[str, Any]:
    return {"metric": scored.metric, "model": scored.own, **scored.baselines, "lost_to": winners(scored)}


def scores_line(scored: BaselinesScored) -> str:
    others = ", ".join(f"{each['name']} {each['score']:.4g}" for each in scored.baselines.values())
    return f"{scored.metric}: this model {scored.own:.4g}, {others}"


def loss_sentence(scored: BaselinesScored) -> str:
    """Empty unless the model lost."""
    names = " and ".join(scored.baselines[kind]["name"] for kind in winners(scored))
    return names and f"The model lost to {names} on {scored.metric}."


def sentences(scored: BaselinesScored | None) -> list[str]:
    return [] if scored is None else [*filter(None, [f"{scores_line(scored)}.", loss_sentence(scored)])]
