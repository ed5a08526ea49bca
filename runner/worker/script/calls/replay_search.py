"""Decides, at a fit call's first step, whether a stored recording is replayed.

`Recordings.find` has already shown that the same code and inputs led up to it. The tests here are a second line of
defence, against what no log can see: the first batch must be the same, and steps computed again must give what they gave.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.worker.backends.step_function import StepFunction
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script.calls.identity import Identity, batch_digest
from macml.runner.worker.script.calls.proof import Proof
from macml.runner.worker.script.calls.provenance import CallStart
from macml.runner.worker.script.calls.recording import Recording, from_json
from macml.runner.worker.script.calls.recordings import FoundCheckpoint, Recordings
from macml.runner.worker.script.calls.replay import Replay, ReplayTerms
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.checkpoint import Checkpoint


@dataclass(frozen=True)
class FirstStep:
    """The first training step of a fit call, which is traced and has not run."""

    step: StepFunction
    batches: list[Any]
    source: Any
    is_exact: bool
    """Its variables are all of its state."""
    is_stream: bool


def find_replay(
    guard: Guard,
    recordings: Recordings,
    state: StepState,
    call: Identity,
    start: CallStart | None,
    proof: Proof,
    first: FirstStep,
) -> Replay:
    """Return the replay of the call's recording, or an empty one if the call trains from the start."""
    found = recordings.find(call, start)
    if (stored := found.checkpoint) is not None:
        recorded = Identity(**stored.record["identity"])
        recording = Recording(recordings.storage, found.fit, replace(recorded, call=call.call))
        terms = ReplayTerms(stored.record["seconds"], found.allows_other_batches, first.is_stream)
        replay = Replay(guard, recordings, state, recording, terms)
        if _load_if_usable(guard, recordings, recording, stored, first.is_exact):
            cause = _find_difference(replay, found, proof, first, recorded.weights == call.weights)
            if cause is None:
                proof.goes_on_from(stored.record)
                return replay
            if replay.computed_functions:  # That step may have left more behind than its variables.
                replay.train_again(cause)
            recordings.give_up(found.fit, cause)
        recordings.discard_from(found.fit)
    return Replay(guard, recordings, state, Recording(recordings.storage, found.fit, call), ReplayTerms())


def _load_if_usable(
    guard: Guard, recordings: Recordings, recording: Recording, stored: Checkpoint, is_exact: bool
) -> bool:
    """Read the recording that a checkpoint refers to, or say why the call trains from the start and return False."""
    number = recording.fit + 1
    is_exact = is_exact and stored.record.get("is_exact", True)
    makes_no_more_steps = stored.record["whole"] and not guard.assignment.script.adds_epochs
    if not (is_exact or makes_no_more_steps):
        cause = f"Fit call {number} has steps that depend on more than its variables, such as on tf.random or on Python"
        if stored.record["seconds"] < LONG_RUN_SECONDS:
            guard.say_once(f"{cause}. So that it ends as an unbroken run would, it trains from the start.")
            return False
        recordings.stop_if_adding_epochs("its steps depend on more than its variables, such as on tf.random")
        guard.say_once(
            f"{cause}. It continues from its checkpoint, but may draw different random numbers "
            "than an uninterrupted run would."
        )
    if not recording.load(stored):
        recordings.stop_if_adding_epochs("the record of its steps is damaged")
        guard.say_once(
            f"The record of the steps of fit call {number} is damaged, so it trains from the start."
        )
        return False
    return True


def _find_difference(
    replay: Replay, found: FoundCheckpoint, proof: Proof, first: FirstStep, has_same_weights: bool
) -> str | None:
    """Say how the call differs from its recording, or return None if the replay may go ahead."""
    assert found.checkpoint is not None
    entry = replay.recording.to_replay[0]
    if found.is_forced:
        return None
    if not replay.accepts_batches(entry, first.batches):
        return "it is given other batches"
    if entry.batch not in (None, batch_digest(first.batches)):  # No step could give the same numbers.
        return None
    compute = functools.partial(replay.compute_step, first.step, first.batches, first.source)
    verdict = proof.verdict(found.checkpoint, has_same_weights, compute, from_json(entry.logs))
    if verdict is not None:
        return None if verdict else "its steps give other numbers"
    if replay.terms.seconds < LONG_RUN_SECONDS:
        return "its record cannot be proved"
    replay.go_on_unproved("could not be computed again, since its steps draw random numbers")
    return None
