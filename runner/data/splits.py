"""Which examples train, which validate and which test. Every source asks here."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from macml.configs.data_types import Source
from macml.runner.errors import BadInput

DEFAULT_VALIDATION = 0.2


@dataclass(frozen=True)
class Population:
    """What scikit-learn's splitters take. Times beat groups, and groups beat labels."""

    count: int
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None


@dataclass(frozen=True)
class Split:
    """Row numbers, in ascending order."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(population: Population, config: Source, given: Collection[str] = ()) -> Split:
    """Cut off the test part and then the validation part, unless the source has `given` its own."""
    for name in ("validation", "test"):
        if name in given and getattr(config, name):
            raise BadInput(f"This data has its own {name} part, so leave data.{name} unset.")
    fraction = DEFAULT_VALIDATION if config.validation is None else config.validation
    rest, test = hold_out(population, np.arange(population.count), config.test, config.split_seed)
    share = 0.0 if "validation" in given else fraction / (1 - config.test)
    train, validation = hold_out(population, rest, share, config.split_seed)
    if config.limit is not None:
        train = np.sort(np.random.default_rng(config.split_seed).permutation(train)[: config.limit])
    return Split(train, validation, test)


def hold_out(
    population: Population, rows: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay, and about `fraction` of them that do not."""
    from sklearn.model_selection import GroupShuffleSplit, train_test_split

    if fraction == 0:
        return rows, rows[:0]
    size = max(1, round(len(rows) * fraction))
    if size >= len(rows):
        raise BadInput(
            f"{len(rows)} examples are too few to split. Add more, or lower data.validation and data.test."
        )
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
        kept, held = next(
            GroupShuffleSplit(1, test_size=held_groups, random_state=seed).split(rows, groups=groups)
        )
        return rows[kept], rows[held]

    alone, strata = rows[:0], None
    if population.labels is not None:
        # A class with one example cannot be on both sides, so it trains.
        _, classes, counts = np.unique(population.labels[rows], return_inverse=True, return_counts=True)
        shared = counts[classes] > 1
        if 0 < (counts > 1).sum() <= min(size, shared.sum() - size):
            alone, rows, strata = rows[~shared], rows[shared], classes[shared]
    kept, held = train_test_split(rows, test_size=size, random_state=seed, stratify=strata)
    kept = np.concatenate([kept, alone])
    if population.labels is not None:
        unseen = ~np.isin(population.labels[held], population.labels[kept])
        if not unseen.all():  # Rounding can hold out the whole of a rare class.
            kept, held = np.concatenate([kept, held[unseen]]), held[~unseen]
    return np.sort(kept), np.sort(held)
