"""The simple answers that a network must beat on a table or a series: a trivial one and a linear one.

A score alone does not say whether a network has learnt anything. So the commonest class, the mean or the last
value, and a ridge or logistic regression, are scored on the network's own held-out rows. The linear model and
its penalty are fitted on training rows alone, and on a bounded number of them.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from macml.runner.codec import features
from macml.runner.codec.description import FeatureStep
from macml.runner.data.sampling import evenly_spaced
from macml.runner.data.splits import Split
from macml.runner.data.tasks import Target

_MOST_ROWS = 30_000
_MOST_CELLS = 30_000_000
_BLOCK_CELLS = 1 << 20
_RIDGE_PENALTIES = (1e9, 1e5, 1e4, 1e3, 100.0, 30.0, 10.0, 1.0, 0.1)
_LOGISTIC_PENALTIES = (1000.0, 100.0, 10.0, 1.0)
_UNSEEN_LOGIT = -10.0

_Coefficients = tuple[np.ndarray, np.ndarray]
"""Slopes and offsets."""


def score(truth: np.ndarray, answers: np.ndarray) -> float:
    """Return the accuracy of class numbers, or the mean absolute error of values."""
    return float((truth == answers).mean() if truth.ndim == 1 else np.abs(truth - answers).mean())


@dataclass(frozen=True)
class Past:
    """What the windows of a series know of their target."""

    recipe: features.Recipe
    targets: list[str]
    last: np.ndarray | None
    """The target's last value in each window, unless the forecast may not see it."""
    groups: np.ndarray
    times: np.ndarray
    """The time of each window's answer, or else its place in its series."""
    are_dates: bool


@dataclass(frozen=True)
class Linear:
    """A linear model from an example's flattened inputs to logits, or to values in the target's units."""

    kernel: np.ndarray
    bias: np.ndarray
    error: np.ndarray
    """The spread of what it leaves unexplained, for each value."""


@dataclass(frozen=True)
class Baselines:
    """Fits and scores the trivial and the linear baseline on the same split that the network gets."""

    x: Any
    target: Target
    parts: Split
    times: np.ndarray | None = None
    past: Past | None = None
    linear: Linear | None = None
    """The linear model, once it has been fitted."""

    @property
    def _classifies(self) -> bool:
        """Return whether each example has exactly one class."""
        return self.target.labels is not None

    @property
    def _is_logistic(self) -> bool:
        """Return whether the linear model predicts logits: for classes, or for several labels."""
        return self._classifies or self.target.is_multilabel

    @property
    def metric(self) -> str:
        """Return the name of the metric that baselines are scored by: "accuracy" or "mae"."""
        return "accuracy" if self._is_logistic else "mae"

    def score(self, truth: np.ndarray, answers: np.ndarray) -> float:
        """Score probabilities or values against the truth, by `metric`.

        With several labels, each of an example's counts once.
        """
        if self.target.is_multilabel:
            return float((truth == (answers > 0.5)).mean())
        return score(truth, answers.argmax(axis=1) if self._classifies else answers)

    def scores(
        self, split: str, linear: Linear | None, score_by: Callable[[np.ndarray], float] | None = None
    ) -> dict[str, dict[str, Any]]:
        """Return the name and the score of the trivial and the linear baseline, on `validation` or `test`.

        `score_by` scores a row of probabilities or values for each example. By default, the score is `metric`.
        """
        rows = getattr(self.parts, split)
        score_by = score_by or functools.partial(self.score, self.target.values[rows])
        name, answers = self._answer_trivially(rows)
        found = {"trivial": {"name": name, "score": score_by(answers)}}
        if linear is not None:
            found["linear"] = {
                "name": "logistic regression" if self._is_logistic else "ridge regression",
                "score": score_by(self._answer_linearly(rows, linear)),
            }
        return found

    def _answer_trivially(self, rows: np.ndarray) -> tuple[str, np.ndarray]:
        """Return the trivial baseline's name, and its probabilities or values for these rows."""
        trained_on = self.target.values[self.parts.train]
        if self.past and self.past.last is not None:
            last = self.past.last[rows]
            return "the last value", last[:, None] == np.arange(
                self.target.size
            ) if self._classifies else last
        if self._classifies:
            name = "the commonest class"
            answer = np.bincount(trained_on, minlength=self.target.size) / len(trained_on)
        else:
            name = "the commoner answer for each label" if self.target.is_multilabel else "the mean"
            answer = trained_on.mean(axis=0, dtype=np.float64)
        return name, np.broadcast_to(answer, (len(rows), len(answer)))

    def _answer_linearly(self, rows: np.ndarray, linear: Linear) -> np.ndarray:
        """Return the linear baseline's probabilities or values for these rows."""
        from scipy.special import expit, softmax

        outputs = np.concatenate([block @ linear.kernel + linear.bias for block in self._flat_blocks(rows)])
        if self._classifies:
            return softmax(outputs, axis=1)
        return expit(outputs) if self.target.is_multilabel else outputs

    def _flat_blocks(self, rows: np.ndarray) -> Any:
        """Yield the flattened inputs of these rows, in blocks of about a million numbers."""
        size = max(1, _BLOCK_CELLS // int(np.prod(self.x.shape[1:])))
        for first in range(0, len(rows), size):
            block = self.x[rows[first : first + size]]
            yield block.reshape(len(block), -1)

    def fit_linear(self, class_weights: np.ndarray | None = None) -> Linear:
        """Fit a ridge or logistic regression on the training rows alone, which also choose its penalty."""
        from scipy import sparse

        train = self.parts.train
        width = int(np.prod(self.x.shape[1:]))
        if self.times is None:
            train = np.random.default_rng(0).permutation(train)
        else:
            train = train[np.argsort(self.times[train], kind="stable")]
        filled = np.count_nonzero(next(self._flat_blocks(train[:64])), axis=1).mean() + self.target.size
        rows = train[evenly_spaced(len(train), min(_MOST_ROWS, max(100, int(_MOST_CELLS / 3 / filled))))]
        x = sparse.vstack([sparse.csr_matrix(block) for block in self._flat_blocks(rows)]).astype(np.float64)
        y = self.target.values[rows]

        basis = self._window_basis(x) if self.past else sparse.identity(width, format="csr")
        kernel, bias = self._last_value_weights(width)
        design = x @ basis
        design = design.toarray() if design.nnz > 0.1 * np.prod(design.shape) or width <= 200 else design
        if not self._is_logistic:
            y = y - x @ kernel - bias
        weights = np.ones(len(y)) if class_weights is None else class_weights[y]
        [(slopes, offsets)] = self._fit_each_penalty(
            design, y, weights, [self._choose_penalty(design, y, weights)]
        )
        error = np.ones(1) if self._is_logistic else (y - design @ slopes - offsets).std(axis=0)
        return Linear(kernel + basis @ slopes, bias + offsets, error)

    def _number_columns(self) -> dict[str, tuple[int, FeatureStep]]:
        """Return, for each numeric column of a series, its position in a window's row and its step of the recipe."""
        assert self.past is not None
        firsts = np.cumsum([0, *map(features.width, self.past.recipe)]).tolist()
        steps = zip(firsts, self.past.recipe, strict=False)
        return {
            step["name"]: (first, step) for first, step in steps if step["kind"] == "number" and step["scale"]
        }

    def _window_basis(self, x: Any) -> Any:
        """Return the matrix that turns a flat window into its last row and each earlier number's distance
        from that row.

        The distances are scaled to unit spread.
        """
        from scipy import sparse

        length, size = self.x.shape[1:]
        last = (length - 1) * size
        identity = sparse.identity(length * size, format="csc")
        places = np.array([first for first, _ in self._number_columns().values()], int)
        earlier = (np.arange(length - 1)[:, None] * size + places).ravel()
        distances = identity[:, earlier] - identity[:, last + earlier % size]
        spreads = (x[evenly_spaced(x.shape[0], 2000)] @ distances).toarray().std(axis=0)
        scales = np.where(spreads > 1e-4, 1 / np.maximum(spreads, 1e-4), 0)
        return sparse.hstack([identity[:, last:], distances.multiply(scales)], format="csr")

    def _last_value_weights(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and bias that repeat a window's last value, or zeros for other data.

        The fit then only has the change to explain.
        """
        kernel = np.zeros((width, self.target.size))
        bias = np.zeros(self.target.size)
        if self.past and not self._is_logistic:
            places = self._number_columns()
            for output, name in enumerate(self.past.targets):
                if name in places:
                    place, step = places[name]
                    kernel[width - self.x.shape[2] + place, output] = step["scale"]
                    bias[output] = step["mean"]
        return kernel, bias

    def _choose_penalty(self, x: Any, y: np.ndarray, weights: np.ndarray) -> float:
        """Return the regularisation penalty with the least cross-validated error."""
        from scipy.special import log_softmax
        from sklearn.model_selection import KFold, TimeSeriesSplit

        if len(y) < 12:
            return 1.0
        folds = list((KFold(4) if self.times is None else TimeSeriesSplit(3)).split(y))
        folds = folds[-1:] if len(y) > 4000 else folds
        penalties = _LOGISTIC_PENALTIES if self._is_logistic else _RIDGE_PENALTIES
        errors = np.zeros(len(penalties))
        for kept, held in folds:
            unseen = x[held]
            for index, (slopes, offsets) in enumerate(
                self._fit_each_penalty(x[kept], y[kept], weights[kept], penalties)
            ):
                outputs = unseen @ slopes + offsets
                if self._classifies:
                    errors[index] -= log_softmax(outputs, 1)[np.arange(len(held)), y[held]] @ weights[held]
                elif self.target.is_multilabel:
                    errors[index] += (np.logaddexp(0, outputs) - y[held] * outputs).sum()
                else:
                    errors[index] += np.abs(outputs - y[held]).sum()
        return penalties[errors.argmin()]

    def _fit_each_penalty(
        self, x: Any, y: np.ndarray, weights: np.ndarray, penalties: Sequence[float]
    ) -> list[_Coefficients]:
        """Fit a linear model for each penalty, and return the slopes and offsets of each."""
        from sklearn.linear_model import Ridge

        size = self.target.size
        count = len(penalties)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a fit has not quite converged.
            if self._classifies:
                return [self._fit_logistic(x, y, weights, penalty, size) for penalty in penalties]
            if self.target.is_multilabel:
                return [self._fit_logistic_for_each_label(x, y, weights, penalty) for penalty in penalties]
            # As the targets of one fit, all penalties share the product that takes most of its time.
            ridge = Ridge(np.repeat(penalties, size)).fit(x, np.tile(y, count))
        slopes = ridge.coef_.reshape(count, size, -1)
        offsets = np.reshape(ridge.intercept_, (count, size))
        return [(one.T, offset) for one, offset in zip(slopes, offsets, strict=True)]

    def _fit_logistic_for_each_label(
        self, x: Any, y: np.ndarray, weights: np.ndarray, penalty: float
    ) -> _Coefficients:
        """Fit one binary logistic regression for each label, and return the slopes and offsets of their logits."""
        fits = [self._fit_logistic(x, label.astype(int), weights, penalty, 2) for label in y.T]
        slopes, offsets = (np.stack(part, axis=-1) for part in zip(*fits, strict=True))
        return slopes[:, 1] - slopes[:, 0], offsets[1] - offsets[0]

    def _fit_logistic(
        self, x: Any, y: np.ndarray, weights: np.ndarray, penalty: float, size: int
    ) -> _Coefficients:
        """Fit a logistic regression over `size` classes and return its slopes and offsets.

        A class with no example gets a low logit.
        """
        from sklearn.linear_model import LogisticRegression

        slopes = np.zeros((x.shape[1], size))
        offsets = np.full(size, _UNSEEN_LOGIT)
        seen = np.unique(y)
        offsets[seen] = 0
        if len(seen) > 1:
            fitted = LogisticRegression(C=1 / penalty).fit(x, y, weights)
            # One logit speaks for the second of two classes.
            spoken = seen[1:] if len(seen) == 2 else seen
            slopes[:, spoken] = fitted.coef_.T
            offsets[spoken] = fitted.intercept_
        return slopes, offsets
