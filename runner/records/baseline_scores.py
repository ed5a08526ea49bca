"""How a run compares with its baselines, as `summary.json` stores it and as people are told."""

from __future__ import annotations

from typing import cast

from macml.callbacks.events import BaselinesScored
from macml.runner.number_text import format_number
from macml.runner.records.metric_names import lower_is_better
from macml.runner.summary import BaselinesRecord


def winners(scored: BaselinesScored) -> list[str]:
    """Return the kinds of baseline that did better than the model, by more than rounding."""
    sign = 1 if lower_is_better(scored.metric) else -1
    margin = 1e-5 * abs(scored.own)
    return [kind for kind, each in scored.baselines.items() if sign * (scored.own - each["score"]) > margin]


def record(scored: BaselinesScored) -> BaselinesRecord:
    """Return the model's and the baselines' scores as `summary.json` stores them."""
    stored = {"metric": scored.metric, "model": scored.own, **scored.baselines, "lost_to": winners(scored)}
    return cast(BaselinesRecord, stored)


def scores_line(scored: BaselinesScored) -> str:
    """Return one line that gives the model's score and then each baseline's."""
    others = ", ".join(f"{each['name']} {format_number(each['score'])}" for each in scored.baselines.values())
    return f"{scored.metric}: this model {format_number(scored.own)}, {others}"


def loss_sentence(scored: BaselinesScored) -> str:
    """Return a sentence that names the baselines that beat the model, or "" if none did."""
    names = " and ".join(scored.baselines[kind]["name"] for kind in winners(scored))
    return names and f"The model lost to {names} on {scored.metric}."


def sentences(scored: BaselinesScored | None) -> list[str]:
    """Return the line of scores and, if the model lost to a baseline, the sentence that says so."""
    return [] if scored is None else [*filter(None, [f"{scores_line(scored)}.", loss_sentence(scored)])]
