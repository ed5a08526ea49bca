"""Chooses the weights that a script's run exports, and finds the scores that belong to them.

A script seldom ends on the weights of its last epoch: it restores the best, loads a file, or averages. So each epoch's
logs are noted under a checksum of its weights, and the exported weights get the logs that bear their checksum. Weights
that no epoch ended on are evaluated afresh, after the script has ended. They never get another epoch's scores.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks.events import ModelScored, Notice, Report
from macml.runner.codec.keras_file import list_arrays
from macml.runner.records.job import Job
from macml.runner.records.metric_names import without_split
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.state import training_state
from macml.runner.worker.state.export import TrainingData, export
from macml.runner.worker.state.metric_directions import find_directions
from macml.runner.worker.state.training_state import Arrays
from macml.runner.worker.users_modules import ModuleConstants

_NOT_SCORES = ("lr", "learning_rate")
_EVALUATE_ARGUMENTS = ("x", "y", "sample_weight", "batch_size", "steps")


@dataclass(frozen=True)
class KeepRule:
    """Which epoch's weights a script's run exports."""

    keep: str | None = None
    """"best" or "last" for `train.keep`, "script" for the weights that the script saves or restores as its best, and
    None for the weights that the model ends with."""
    objective: str | None = None
    """The metric by which "best" is judged, if the fit call logs it."""
    direction: str = "auto"

    @classmethod
    def of_job(cls, job: Job) -> KeepRule:
        """Return the rule that `train.keep` sets. Without it, a sweep's trial follows the script's own choice."""
        arguments = job.arguments
        keep = arguments.get("keep", "script" if "swept" in arguments else None)
        return cls(keep, arguments.get("objective"), arguments.get("direction", "auto"))


@dataclass(frozen=True)
class _Epoch:
    number: int
    checksum: int
    scores: dict[str, float]


class KeptWeights:
    """Follows the fit calls of one model, from the first until the script ends or trains another model."""

    def __init__(self, model: keras.Model, rule: KeepRule) -> None:
        self.model = model
        self.keeps_best = False
        """Whether the best epoch of the latest fit call counts, rather than its last."""
        self.constants: ModuleConstants | None = None
        """The script's constants as they were when the latest fit call ended, which the model's code may read."""
        self._sizes: dict[str, int] = {}
        self._rule = rule
        self._epochs: list[_Epoch] = []
        self._best_saver: Any = None
        self._best_value: Any = None
        self._chosen: Arrays | None = None
        """The weights that the rule has picked so far."""
        self._checksum_after_fit: int | None = None
        self._data_to_score: dict[str, dict[str, Any]] = {}
        """The arguments of `evaluate`, by the prefix that its results get."""
        self._fit = 0
        self._step = 0

    def begin_fit(self, arguments: Mapping[str, Any], callbacks: Sequence[Any]) -> None:
        """Start to follow a fit call that has these arguments and callbacks."""
        training_data = {name: arguments.get(name) for name in _EVALUATE_ARGUMENTS}
        self._data_to_score = {"": training_data | {"steps": arguments.get("steps_per_epoch")}}
        self._sizes = _count_examples("", arguments.get("x"))
        saver = next((one for one in callbacks if getattr(one, "save_best_only", False)), None)
        # A ModelCheckpoint that serves a second fit call remembers the best epoch of the first.
        if self._rule.keep != "script" or saver is not self._best_saver:
            self._chosen = None
        self._best_saver = saver
        self._best_value = getattr(saver, "best", None) if self._rule.keep == "script" else None
        restores_best = any(getattr(one, "restore_best_weights", False) for one in callbacks)
        script_keeps_best = saver is not None or restores_best
        self.keeps_best = self._rule.keep == "best" or (self._rule.keep == "script" and script_keeps_best)

    def note_validation(self, arguments: Mapping[str, Any]) -> None:
        """Remember the data that Keras validates on, in case other weights must be scored on it."""
        self._sizes |= _count_examples("val_", arguments.get("x"))
        self._data_to_score = {"val_": {name: arguments.get(name) for name in _EVALUATE_ARGUMENTS}}

    def note_epoch(self, epoch: int, logs: Mapping[str, float], state: Arrays) -> bool:
        """Record an epoch's logs beside its weights. Return whether a replay must have those weights again."""
        scores = {name: value for name, value in logs.items() if name not in _NOT_SCORES}
        weights = {name: array for name, array in state.items() if name.startswith("model/")}
        self._epochs.append(_Epoch(epoch, _checksum(weights), scores))
        if self._rule.keep == "last":
            self._chosen = weights
            return False
        if not self._is_new_best(scores):
            return False
        self._chosen = weights
        return True

    def end_fit(self, fit: int, step: int) -> dict[str, float]:
        """Return the scores of the weights that the fit call has left, or none if no epoch ended on those."""
        self._fit = fit
        self._step = step
        self.constants = ModuleConstants()
        self._checksum_after_fit = _checksum(self._read_weights())
        epoch = self._find_epoch(self._checksum_after_fit)
        if epoch is None:
            return {}
        # The script may free its training data, and ours must not be the reference that keeps it.
        self._data_to_score.pop("", None)
        return epoch.scores

    def score_and_export(self, folder: Path, report: Report, first_batch: Any) -> None:
        """Put the kept weights into the model, report their scores and export it. The script must have ended."""
        data = TrainingData(
            lambda: first_batch[0] if isinstance(first_batch, tuple) else first_batch,
            list(self._sizes.values()),
        )
        with self.constants.restored() if self.constants else contextlib.nullcontext():
            self._restore_and_score(report)
            export(folder, report, self.model, data)

    def _restore_and_score(self, report: Report) -> None:
        """Put the weights to be exported into the model, and report their scores."""
        if not self._epochs:
            return
        checksum = _checksum(self._read_weights())
        if self._chosen is not None and not self._script_has_chosen(checksum):
            variables = training_state.variables_of(self.model)
            training_state.write({name: variables[name] for name in self._chosen}, self._chosen)
            checksum = _checksum(self._read_weights())
        epoch = self._find_epoch(checksum)
        if epoch is not None:
            report(ModelScored(self._step, epoch.scores, self._fit, epoch.number))
        else:
            report(ModelScored(self._step, self._evaluate(report), self._fit))

    def _is_new_best(self, scores: Mapping[str, float]) -> bool:
        """Return whether the epoch that has just ended is the best so far, by the rule in force."""
        before = self._best_value
        if self._rule.keep == "script":
            self._best_value = getattr(self._best_saver, "best", None)
            return self._best_value is not None and self._best_value != before
        names = [name for name in (self._rule.objective, "val_loss", "loss") if name and name in scores]
        if self._rule.keep != "best" or not names:
            return False
        direction = self._rule.direction
        if direction == "auto" or names[0] != self._rule.objective:
            direction = find_directions(self.model, names[:1]).get(without_split(names[0]), "max")
        value = scores[names[0]] if direction == "min" else -scores[names[0]]
        if not value < (math.inf if before is None else before):
            return False
        self._best_value = value
        return True

    def _script_has_chosen(self, checksum: int) -> bool:
        """Return whether the script has restored or loaded weights itself, and no `train.keep` overrides that."""
        is_an_earlier_epoch = self._find_epoch(checksum) not in (None, self._epochs[-1])
        return self._rule.keep == "script" and (is_an_earlier_epoch or checksum != self._checksum_after_fit)

    def _find_epoch(self, checksum: int) -> _Epoch | None:
        """Return the latest recorded epoch whose weights had this checksum, or None."""
        return next((epoch for epoch in reversed(self._epochs) if epoch.checksum == checksum), None)

    def _read_weights(self) -> Arrays:
        """Return the current values of the model's own variables by name, without the optimizer's."""
        variables = training_state.variables_of(self.model)
        return training_state.read(
            {name: one for name, one in variables.items() if name.startswith("model/")}
        )

    def _evaluate(self, report: Report) -> dict[str, float]:
        """Score the model as it is now on the fit call's data, or say why it has no scores."""
        reason = "the fit call had no validation data"
        for prefix, arguments in self._data_to_score.items():
            try:
                results = self.model.evaluate(**arguments, verbose=0, return_dict=True)
                return {prefix + name: value for name, value in scalars(results).items()}
            except Exception as error:  # The script has finished, and may have closed its data.
                reason = f"evaluating them failed with {type(error).__name__}"
        report(Notice(f"The exported weights have no scores: no epoch ended on them, and {reason}."))
        return {}


def _count_examples(prefix: str, inputs: Any) -> dict[str, int]:
    """Return the number of examples under the prefix if the inputs are arrays, and otherwise nothing."""
    shape = getattr(next(iter(list_arrays(inputs)), None), "shape", None)
    return {prefix: shape[0]} if shape is not None and len(shape) else {}


def _checksum(weights: Arrays) -> int:
    """Return a checksum of the floating-point weights. The others are the state of random layers."""
    checksum = 0
    for name in sorted(weights):
        if weights[name].dtype.kind in "fV":  # NumPy knows bfloat16 as "V".
            checksum = zlib.crc32(np.ascontiguousarray(weights[name]).view(np.uint8).data, checksum)
    return checksum
