import random

import pytest

from macml.callbacks.detectors.step_time import Slowdown, Spike, StepTimeDetector, judge_input, judge_slowdown
from macml.callbacks.events import FaultKind, Notice

STEPS = 500


def epochs(*milliseconds):
    jitter = random.Random(0)
    return [ms / 1000 * jitter.uniform(0.8, 1.3) for ms in milliseconds for _ in range(STEPS)]


def verdicts(times, kind=Slowdown, others=0.0, **settings):
    detector = StepTimeDetector(**settings)
    found = (
        detector.add_step_time(seconds, step / STEPS, others) for step, seconds in enumerate(times, start=1)
    )
    return [verdict for verdict in found if isinstance(verdict, kind)]


def test_the_reported_slowdown_is_the_devices_fault():
    slowdown = verdicts(epochs(34, 222, 315, 2000, 972, 383))[0]
    fault = judge_slowdown(slowdown, input_share=0.01).fault
    assert (fault.kind, fault.began_fast) == (FaultKind.SLOW, True)
    assert 0.2 < fault.seconds_per_step < 0.4


def test_a_slow_drift_is_called_one():
    slowdown = verdicts(epochs(*(30 * 1.1**epoch for epoch in range(20))))[0]
    assert "drifted" in judge_slowdown(slowdown, None).fault.evidence


@pytest.mark.parametrize(
    "times",
    [
        pytest.param(epochs(34, 34, 340, 34, 6800, 34), id="single slow epochs"),
        pytest.param([40.0, 12.0, *epochs(34, 34, 34)], id="tracing"),
        pytest.param([*epochs(34), 8 * 3600.0, *epochs(34, 34)], id="a closed lid"),
        pytest.param(
            [0.001 if i % STEPS == 0 else s for i, s in enumerate(epochs(90, 90, 90))], id="short batches"
        ),
        pytest.param(epochs(34, 60, 60, 60, 60), id="a warm laptop"),
    ],
)
def test_what_passes_is_no_slowdown(times):
    assert verdicts(times) == []


def test_sequences_of_varying_length_are_neither_spikes_nor_a_slowdown():
    lengths = random.Random(0)
    times = [0.05 * lengths.lognormvariate(0, 1.2) for _ in range(10 * STEPS)]
    assert verdicts(times, (Slowdown, Spike), varying_shapes=True) == []


def test_spikes_are_mentioned_ever_more_rarely():
    times = [5.0 if step % 100 == 99 else seconds for step, seconds in enumerate(epochs(*[50] * 20))]
    assert [spike.seconds for spike in verdicts(times, Spike)] == [5.0] * 3


def test_a_slow_pipeline_is_not_blamed_on_the_device():
    finding = judge_slowdown(verdicts(epochs(34, 340, 340))[0], input_share=0.9)
    assert isinstance(finding, Notice) and "input pipeline" in finding.text
    assert "90%" in judge_input(0.9).text and judge_input(0.1) is None


def test_a_busy_machine_explains_only_so_much():
    busy = judge_slowdown(verdicts(epochs(34, 170, 170), others=0.6)[0], None)
    assert isinstance(busy, Notice) and "Other programs" in busy.text
    assert judge_slowdown(verdicts(epochs(34, 3400, 3400), others=0.6)[0], None).fault.kind is FaultKind.SLOW


def test_steps_made_in_one_call_count_for_their_whole_time():
    detector = StepTimeDetector()
    found = [detector.add_step_time(seconds, steps=50) for seconds in [0.002] * 50 + [0.02] * 50]
    assert sum(isinstance(verdict, Slowdown) for verdict in found) == 1
