"""Cuts a table into sliding windows, each of which is one example.

The rows are sorted by group and time, and each window predicts the target some rows after its end. No window
spans two groups. Under a split by time, no held-out forecast is made before the last training answer was
known, and the encoding is fitted only on rows that training windows hold.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from macml.configs.data_types import Series
from macml.runner.codec import features, sequence
from macml.runner.codec.sequence import Windows
from macml.runner.data.baselines import Baselines, Past
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.data.splits import Population, Split, split
from macml.runner.data.tabular import labelled_table, recipes
from macml.runner.data.tabular.labelled_table import LabelledTable
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

_SEVERAL = "If the file holds several series, name the column that tells them apart with data.group."


def load(config: Series, request: Request) -> Data:
    """Read a table as a time series, cut it into windows, and split those into batches by time or by group."""
    if config.split_by == "group" and not config.group:
        raise BadInput("data.split_by=group needs data.group=COLUMN.")
    as_read = labelled_table.read(config, keep_unanswered=True, trained=request.encoding)
    table, order_by = _sorted_by_time(as_read, config)
    assert table.groups is not None
    count = len(table.frame)
    groups = table.groups
    y = table.target.values
    position, sizes = sequence.positions(groups)
    # With no times, the same share is held out at the end of each group.
    times = position / sizes if table.times is None else table.times

    span = config.window + config.horizon
    starts = np.flatnonzero((position + span <= sizes) & (position % config.stride == 0))
    if not len(starts):
        raise BadInput(
            f"data.window and data.horizon need {span} rows, but the longest series has {sizes.max()}."
        )
    if short := int(((sizes < span) & (position == 0)).sum()):
        tell(f"Leaving out the groups with fewer than the {span} rows that a window needs: {short:,}.")
    if not (answered := table.answered[starts + span - 1]).all():
        tell(f"Leaving out the windows whose target is missing: {(~answered).sum():,}.")
        starts = starts[answered]
    ends = starts + config.window - 1
    answers = starts + span - 1
    if config.split_by == "group":
        parts = split(Population(len(starts), groups=groups[starts]), config)
    else:
        by_time = split(Population(len(starts), times=times[answers]), config)
        parts = _without_overlap(by_time, times[ends], times[answers])

    # The rows that lie in some training window: those at which more windows have opened than closed.
    opened = np.bincount(starts[parts.train], minlength=count + 1)
    closed = np.bincount(ends[parts.train] + 1, minlength=count + 1)
    seen = np.flatnonzero(np.cumsum(opened - closed)[:count])
    # A forecast may see the target's past. With no horizon, that would be the answer itself.
    if not config.horizon and set(table.listed["features"]) & set(table.target_names):
        raise BadInput(
            "With data.horizon=0 the target cannot be in data.features: the window would contain the value to predict."
        )
    reserved = [name for name in table.reserved if not (config.horizon and name in table.target_names)]
    recipe = recipes.choose(table, config, seen, reserved, request.encoding)
    values = features.encode(table.frame, recipe, groups if config.format > 1 else None)
    windows = Windows(values, starts, config.window)

    latest = np.maximum.accumulate(np.where(table.answered, np.arange(count), -1))[ends]
    is_known = latest >= ends - position[ends]
    last = np.where(is_known.reshape(-1, *[1] * (y.ndim - 1)), y[latest], y[answers[parts.train[0]]])
    moments = table.frame[order_by].sum(axis=1).to_numpy() if order_by else table.times
    are_dates = bool(order_by) or (
        moments is not None and table.reading.columns[table.roles["time"] or ""].kind == "date"
    )
    shown = (position if moments is None else moments)[answers]
    past = Past(
        recipe, table.target_names, last if config.horizon else None, groups[answers], shown, are_dates
    )
    return Data(
        Path(config.path).name,
        *batches_of_parts((windows, y[answers]), parts, request),
        fingerprint=fingerprint(
            *([values[:]] if config.format == 1 else values.fingerprint_arrays()), starts, y
        ),
        description=table.description(
            "series", features=recipe, window=config.window, horizon=config.horizon, order_by=order_by
        ),
        num_outputs=table.target.size,
        train_targets=y[answers][parts.train],
        baselines=Baselines(
            windows, dataclasses.replace(table.target, values=y[answers]), parts, times[answers], past
        ),
        ids=table.ids[answers],
        lines=None if table.lines is None else table.lines[answers],
    )


def _sorted_by_time(table: LabelledTable, config: Series) -> tuple[LabelledTable, list[str]]:
    """Return the table sorted by group and time, and the columns that told the time where `data.time` names none."""
    groups = np.zeros(len(table.frame), np.int64) if table.groups is None else table.groups
    order_by = [] if config.time or config.format == 1 else _guess_time_columns(table)
    times = table.frame[order_by].sum(axis=1, skipna=False).to_numpy() if order_by else table.times
    order = sequence.in_order(groups, times)
    name = " and ".join(order_by)
    if order_by and times is not None:
        if len(sequence.repeats(groups[order], times[order])):
            steps = np.diff(times[np.sort(order)])[np.diff(groups[np.sort(order)]) == 0]
            if (steps < 0).any() and (steps > 0).any():  # Sorting would shuffle several series together.
                tell(
                    f"Taking the rows in the file's order, since {name} repeats and is not sorted. {_SEVERAL}"
                )
                order_by = []
                times = None
                order = sequence.in_order(groups, None)
        if undated := len(groups) - len(order):
            tell(f"Leaving out the rows that have no {name}: {undated:,}.")
        if (np.diff(order)[np.diff(groups[order]) == 0] < 0).any():
            tell(f"Sorting the rows by {name}, oldest first. data.time names another column to sort by.")
    groups = groups[order]
    if times is not None:
        times = times[order]
        if config.time:
            sequence.refuse_repeats(
                groups, times, table.frame.index[order], config.path, config.time, _SEVERAL
            )
        steps = np.diff(times)[(np.diff(groups) == 0) & (np.diff(times) > 0)]
        if len(steps) and (jumps := int((steps > 1.5 * np.median(steps)).sum())):
            tell(
                f"{name or config.time} skips ahead at some rows: {jumps:,}. A window counts rows, and not time."
            )
    ordered = dataclasses.replace(
        table,
        frame=table.frame.iloc[order],
        target=dataclasses.replace(table.target, values=table.target.values[order]),
        answered=table.answered[order],
        ids=table.ids[order],
        lines=None if table.lines is None else table.lines[order],
        groups=groups,
        times=times if config.time else None,
    )
    return ordered, order_by


def _guess_time_columns(table: LabelledTable) -> list[str]:
    """Return the column of dates that varies most and has few gaps, and also a time of day if a date has several rows."""

    def of_kind(kind: str) -> list[str]:
        """Return the names of the columns of this kind that have few gaps."""
        names = [name for name in table.frame.columns if table.reading.columns[name].kind == kind]
        return [name for name in names if table.frame[name].isna().mean() < 0.05]

    if not (dates := of_kind("date")):
        return []
    date = max(dates, key=lambda name: table.frame[name].nunique())
    return [date] if table.frame[date].dropna().is_unique else [date, *of_kind("clock")[:1]]


def _without_overlap(parts: Split, made: np.ndarray, answered: np.ndarray) -> Split:
    """Return the split without the held-out forecasts that would be made before the last answer of an earlier
    part was known.
    """
    known = answered[parts.train].max()
    kept = []
    for rows in (parts.validation, parts.test):
        kept.append(rows[made[rows] >= known])
        if len(rows) and not len(kept[-1]):
            raise BadInput(
                "A held-out part is shorter than data.horizon. Raise data.validation or data.test."
            )
        known = answered[rows].max(initial=known)
    return Split(parts.train, *kept)
