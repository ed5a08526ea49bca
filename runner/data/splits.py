"""Decides which examples train, which validate and which test. Every source asks here.

Rows that belong together must not lie on both sides, so a split goes by time, or else by group, or else by
class. It depends on `data.split_seed` and never on `seed`, so runs that differ in their seed, and a run after
its restart, are judged on the same examples.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from macml.configs.data_types import Source
from macml.runner.errors import BadInput

DEFAULT_VALIDATION = 0.2


@dataclass(frozen=True)
class Population:
    """The examples to split, as scikit-learn's splitters take them. Times beat groups, and groups beat labels."""

    count: int
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None


@dataclass(frozen=True)
class Split:
    """The row numbers of each part, in ascending order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(population: Population, config: Source, given: Collection[str] = ()) -> Split:
    """Choose the test rows and then the validation rows, unless the source has `given` its own, and train on the rest."""
    for name in ("validation", "test"):
        if name in given and getattr(config, name):
            raise BadInput(f"This data has its own {name} part, so leave data.{name} unset.")
    fraction = DEFAULT_VALIDATION if config.validation is None else config.validation
    rest, test = hold_out(population, np.arange(population.count), config.test, config.split_seed)
    if config.folds:
        train, validation = one_fold(population, rest, config)
    else:
        share = 0.0 if "validation" in given else fraction / (1 - config.test)
        train, validation = hold_out(population, rest, share, config.split_seed)
    if config.limit is not None:
        train = np.sort(np.random.default_rng(config.split_seed).permutation(train)[: config.limit])
    return Split(train, validation, test)


def one_fold(population: Population, rows: np.ndarray, config: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that train and those that validate in `data.fold`.

    They depend on `data.split_seed`, and not on `seed`.
    """
    from sklearn import model_selection

    if config.fold is None:
        raise BadInput(
            "data.folds makes a sweep, which the macml-train command runs. Or choose one data.fold."
        )
    facts = {"time": population.times, "group": population.groups, "stratified": population.labels}
    kind = config.splitter
    if kind == "auto":
        kind = next((name for name, values in facts.items() if values is not None), "kfold")
    elif kind in ("group", "stratified") and facts[kind] is None:
        needed = "data.group (and data.split_by=group for a series)" if kind == "group" else "classes"
        raise BadInput(f"data.splitter={kind} needs {needed}. Or choose data.splitter=auto.")
    values = rows if facts.get(kind) is None else np.asarray(facts[kind])[rows]
    # Rows of one moment stay together, so it is the moments that are cut.
    units = np.unique(values) if kind == "time" else rows
    shuffled = {"shuffle": True, "random_state": config.split_seed}
    splitter = {
        "kfold": lambda: model_selection.KFold(config.folds, **shuffled).split(units),
        "stratified": lambda: model_selection.StratifiedKFold(config.folds, **shuffled).split(units, values),
        "group": lambda: model_selection.GroupKFold(config.folds).split(units, groups=values),
        "time": lambda: model_selection.TimeSeriesSplit(config.folds).split(units),
    }[kind]
    try:
        kept, held = list(splitter())[config.fold]
    except ValueError as error:
        raise BadInput(
            f"The data cannot be cut into {config.folds} folds. Lower data.folds. {error}"
        ) from None
    if kind == "time":
        return rows[np.isin(values, units[kept])], rows[np.isin(values, units[held])]
    return rows[kept], rows[held]


def hold_out(
    population: Population, rows: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Divide `rows` into those that stay and about `fraction` that are held out: by time, by group, by class
    or at random.

    It uses NumPy alone, since importing scikit-learn would add two seconds to every attempt.
    """
    if fraction == 0:
        return rows, rows[:0]
    size = max(1, round(len(rows) * fraction))
    if size >= len(rows):
        raise BadInput(
            f"{len(rows)} examples are too few to split. Add more, or lower data.validation and data.test."
        )
    chance = np.random.default_rng(seed)
    if population.times is not None:
        # Rows of one moment stay together.
        times = population.times[rows]
        later = times >= np.partition(times, -size)[-size]
        if later.all():
            raise BadInput("Too many rows share the earliest time for a split by time. Check data.time.")
        return rows[~later], rows[later]
    if population.groups is not None:
        groups = population.groups[rows]
        count = len(np.unique(groups))
        if count < 2:
            raise BadInput(
                "There are too few groups to hold one out. Add groups, or lower data.validation and data.test."
            )
        held_groups = min(count - 1, max(1, round(count * fraction)))
        held = np.isin(groups, chance.permutation(np.unique(groups))[:held_groups])
        return rows[~held], rows[held]

    shuffled = chance.permutation(rows)
    if population.labels is None:
        return np.sort(shuffled[size:]), np.sort(shuffled[:size])
    # Evenly spaced picks from the rows in order of class give each class its share, to within one.
    by_class = shuffled[np.argsort(population.labels[shuffled], kind="stable")]
    held = np.zeros(len(rows), bool)
    held[((np.arange(size) + 0.5) * len(rows) / size).astype(int)] = True
    labels = population.labels[by_class]
    unseen = held & ~np.isin(labels, labels[~held])
    if unseen.sum() < size:  # A class with one example cannot be on both sides, so it trains.
        held &= ~unseen
    return np.sort(by_class[~held]), np.sort(by_class[held])
