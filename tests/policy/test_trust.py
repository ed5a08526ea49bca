import functools

import pytest

from macml.callbacks import events as e
from macml.runner.policy.trust import NEVER_COMPARED, Trust, after

GPU, CPU = e.AttemptStarted(1, "gpu", ()), e.AttemptStarted(2, "cpu", ())
STEPS = e.WorkBegan("train"), e.StepsEnded(0, 10, 1.0, {}, watched=True)
PASSED = e.ParityChecked(0, 0.0, covers=("train",), compared=("loss",))
RAISED = e.ParityChecked(0, 0.0, "OOM")
NO_GRAPH = e.LeftUnchecked("no graph")
CAUGHT = e.FaultSeen(e.Fault(e.FaultKind.WRONG_RESULT, "wrong"))


def saved(step, trusted=True):
    return e.CheckpointSaved(step, 0.0, trusted)


def trust_after(*events):
    flat = [one for event in events for one in (event if isinstance(event, tuple) else [event])]
    return functools.reduce(after, flat, Trust())


@pytest.mark.parametrize(
    ("events", "start", "verified"),
    [
        ([CPU, STEPS, saved(10)], 10, True),
        ([GPU, STEPS, PASSED, saved(10), STEPS, saved(20, False)], 10, False),
        ([GPU, STEPS, saved(10, False), PASSED], 10, True),
        ([GPU, STEPS, saved(10, False), GPU, PASSED], 0, True),
        ([GPU, STEPS, e.ParityChecked(0, 0.0, covers=("train",))], 0, False),
        ([GPU, STEPS, e.WorkBegan("eager ops"), saved(10, False), PASSED], 0, False),
        ([GPU, STEPS, e.StepsEnded(10, 1, 1.0, {}), PASSED], 0, False),
        ([GPU, STEPS, PASSED, saved(10), e.WorkBegan("predict")], 10, False),
        ([GPU, STEPS, RAISED, saved(10, False)], 10, False),
        ([GPU, STEPS, RAISED, STEPS, PASSED, saved(20)], 20, True),
        ([GPU, NO_GRAPH, STEPS, PASSED, saved(10), CPU, STEPS, saved(20)], 20, False),
        ([GPU, STEPS, PASSED, saved(10), NO_GRAPH, STEPS, saved(20), CAUGHT, CPU], 10, True),
        ([GPU, e.LeftUnchecked("off", by_choice=True), STEPS, saved(10), CAUGHT, CPU], 10, False),
    ],
)
def test_where_a_run_goes_on_from_and_whether_its_state_is_verified(events, start, verified):
    trust = trust_after(*events)
    assert (trust.start[1], trust.verified) == (start, verified)


def test_what_format_1_took_over_from_an_unchecked_checkpoint_stays_in_doubt():
    trust = trust_after(
        GPU, STEPS, saved(10, False), CPU, e.FitStarted(0, 10, 20, 1, 20, 1), STEPS, saved(20)
    )
    assert (trust.start, trust.doubts) == ((0, 20), (NEVER_COMPARED,))


def test_the_longest_stretch_is_between_two_checks_of_one_process():
    first = [GPU, STEPS, STEPS, PASSED, saved(20), STEPS, STEPS, STEPS]
    assert trust_after(*first, GPU, STEPS, PASSED).longest_stretch == 20


def test_work_that_was_thrown_away_is_no_part_of_the_result():
    checked = [GPU, STEPS, PASSED, saved(10), CAUGHT, CPU]
    kept = trust_after(*checked, e.FitStarted(0, 10, 20, 1, 20, 8))
    redone = trust_after(*checked, e.FitStarted(0, 0, 20, 1, 20, 8))
    assert (kept.work.engines, kept.longest_stretch) == ({"gpu"}, 10)
    assert (redone.work.engines, redone.longest_stretch) == (set(), 0)
