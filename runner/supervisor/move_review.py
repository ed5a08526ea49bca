"""After a move to the CPU: state the new ETA, and object if the move was a mistake or costs too much."""

from __future__ import annotations

from macml.callbacks.events import Fault, FaultKind, Notice, Report
from macml.runner.policy.history import History
from macml.runner.policy.ladder import GiveUp
from macml.runner.policy.pace import LONG_RUN_SECONDS, NOISE, duration
from macml.runner.records.story import AttemptStory

_MEASURE_SECONDS = 2.0


class MoveReview:
    def __init__(
        self, history: History, remedy: str | None, max_slowdown: float | None, report: Report
    ) -> None:
        self._history, self._max_slowdown, self._report = history, max_slowdown, report
        self._pending = remedy == "cpu"
        self.verdict: GiveUp | None = None
        """Set where the user's own limit, and not the ladder, answers the fault."""

    def look_at(self, attempt: AttemptStory) -> Fault | None:
        pace = attempt.pace.seconds_per_step
        if not self._pending or pace is None or not attempt.pace.is_settled(_MEASURE_SECONDS):
            return None
        self._pending = False
        left = None if attempt.steps_left is None else attempt.steps_left * pace
        gpu = min((past.seconds_per_step for past in self._history if past.seconds_per_step), default=None)
        sentence = f"a step takes {duration(pace)} on the CPU"
        if gpu is not None:
            sentence += f", against {duration(gpu)} on the GPU"
        cause = self._history[-1].fault
        fled = cause.seconds_per_step if cause.kind is FaultKind.SLOW else None
        if fled is not None and pace > NOISE * fled and (left is None or left > LONG_RUN_SECONDS):
            return Fault(FaultKind.SLOW, sentence, seconds_per_step=pace)
        if gpu is not None and self._max_slowdown is not None and pace > self._max_slowdown * gpu:
            self.verdict = GiveUp(
                f"That is {pace / gpu:.1f}x slower, past fallback.max_slowdown={self._max_slowdown:g}. "
                "A checkpoint is saved: resume to go on all the same."
            )
            return Fault(FaultKind.SLOW, sentence, seconds_per_step=pace)
        eta = "" if left is None else f" About {duration(max(1.0, left))} to go."
        self._report(Notice(f"{sentence[0].upper()}{sentence[1:]}.{eta}"))
        return None
