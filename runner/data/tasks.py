"""Whether targets are classes, labels or values, and their encoding for the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macml.runner.codec.description import Head
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class Target:
    """Targets as the loss takes them, with the number of outputs that they need and what they mean."""

    values: np.ndarray
    """Class numbers as int32, or values as float32 with at least two axes."""
    size: int
    description: Head

    @property
    def labels(self) -> np.ndarray | None:
        """Return the class numbers that a split can be stratified by, or None if examples do not have one class each."""
        return self.values if "classes" in self.description and self.values.ndim == 1 else None

    @property
    def is_multilabel(self) -> bool:
        """Return whether the targets are several labels, each of which an example may or may not have."""
        return self.description["task"] == "multilabel"


def encode_several_targets(y: np.ndarray, task: str, names: Sequence[str]) -> Target:
    """Encode several target columns: as labels that an example may or may not have if all hold 0 and 1, or
    else as a regression.
    """
    if task != "regression" and np.isin(y, (0, 1)).all():
        if task == "auto":
            tell(
                f"Treating {', '.join(names)} as labels, each with a probability. "
                "Set data.task=regression if that is wrong."
            )
        return Target(y.astype(np.float32), len(names), {"task": "multilabel", "targets": list(names)})
    if task == "classification":
        raise BadInput(
            "Several columns in data.target must hold only 0 and 1, or make a regression. For classes, name one."
        )
    return encode_target(y, "regression", names)


def is_one_hot(y: np.ndarray) -> bool:
    """Return whether `y` has several columns of 0 and 1, with exactly one 1 in each row."""
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def encode_target(
    y: np.ndarray, task: str, names: Sequence[str] = ("y",), classes: list[str] | None = None
) -> Target:
    """Encode `y` as class numbers or as float values, deciding which if `task` is "auto".

    `classes` names the class numbers 0, 1, 2 and so on.
    """
    name = ", ".join(names)
    textual = y.dtype.kind in "OUS"
    if not textual and not (finite := np.isfinite(y).reshape(len(y), -1).all(axis=1)).all():
        raise BadInput(
            f"{name} is NaN or infinite at index {finite.argmin()}. Correct or remove that example."
        )
    if task != "regression" and not textual and is_one_hot(y):
        classes = classes or [str(number) for number in range(y.shape[1])]
        y = y.argmax(axis=1)
    if task == "auto":
        task = "classification" if textual or classes or _look_like_classes(y) else "regression"
        if not textual and not classes:
            other = "regression" if task == "classification" else "classification"
            noun = "classes" if task == "classification" else "values"
            hint = f" Set data.task={other} if that is wrong." if (y % 1 == 0).all() else ""
            tell(f"Treating {name} as {noun}: a {task}.{hint}")
    if task == "regression":
        if textual:
            raise BadInput(
                f"{name} holds text, which a regression cannot predict. Set data.task=classification."
            )
        values = (y[:, None] if y.ndim == 1 else y).astype(np.float32)
        return Target(
            values, values.shape[-1], {"task": task, "targets": value_names(names, values.shape[1:])}
        )

    y = y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y
    distinct, codes = np.unique(y.astype(str) if textual else y, return_inverse=True)
    found = [str(int(value)) if not textual and value % 1 == 0 else str(value) for value in distinct]
    if classes:
        known = classes if textual else [str(number) for number in range(len(classes))]
        if unknown := [label for label in found if label not in known]:
            raise BadInput(
                f"{name} has the class {unknown[0]}, which is not among the {len(classes)} of data.classes."
            )
        codes = np.array([known.index(label) for label in found])[codes]
        found = classes
    if len(found) < 2:
        raise BadInput(f"{name} is {found[0]} throughout, so there is nothing to learn.")
    if len(y) > 20 and len(found) > 0.9 * y.size and not classes:
        raise BadInput(f"{name} differs in nearly every row, so it does not hold classes. Check data.target.")
    spellings: dict[str, str] = {}
    for label in found:
        if (first := spellings.setdefault(label.casefold(), label)) != label and len(label) > 1:
            tell(f"{name} has both {first} and {label}. They count as different classes.")
    return Target(codes.reshape(y.shape).astype(np.int32), len(found), {"task": task, "classes": found})


def value_names(names: Sequence[str], shape: Sequence[int | None]) -> list[str] | None:
    """Return a name for each predicted value, or None unless an example has a flat row of them."""
    if len(shape) != 1 or shape[0] is None:
        return None
    return list(names) if len(names) == shape[0] else [f"{names[0]}_{index}" for index in range(shape[0])]


def _look_like_classes(y: np.ndarray) -> bool:
    """Return whether numeric targets look like classes: whole numbers that repeat, and are few or count from 0."""
    if y.dtype.kind == "f" and ((y.ndim > 1 and y.shape[1:] != (1,)) or (y % 1 != 0).any()):
        return False
    distinct = np.unique(y)
    numbered = y.dtype.kind != "f" and distinct[0] == 0 and distinct[-1] == len(distinct) - 1
    return len(distinct) <= y.size / 2 and bool(len(distinct) <= MOST_NUMBERED_CLASSES or numbered)
