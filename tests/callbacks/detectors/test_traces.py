"""Healthy runs, recorded by benchmarks/false_alarms.py, raise no alarm. With a fault laid over them, they do."""

import json
from pathlib import Path

import pytest

from macml.callbacks.detectors.memory import MemoryDetector
from macml.callbacks.detectors.step_time import Slowdown, StepTimeDetector, judge_slowdown
from macml.callbacks.events import FaultKind, FaultSeen

TRACES = sorted((Path(__file__).parent / "traces").glob("*.json"))


def faults(path, slowed=1, leak_mb=0):
    """The traces last seconds and hold little memory, so the patience and the limit are cut to match."""
    trace = json.loads(path.read_text())
    count, per_epoch = len(trace["microseconds"]), trace["steps_per_epoch"]
    times, memory = StepTimeDetector(lasting_seconds=0.5), MemoryDetector(1.2 * max(trace["megabytes"]))
    findings = []
    rows = zip(trace["microseconds"], trace["megabytes"], trace["others_percent"], strict=True)
    for step, (microseconds, megabytes, others) in enumerate(rows, start=1):
        seconds = microseconds / 1e6 * (slowed if step > count / 2 else 1)
        if isinstance(verdict := times.add_step_time(seconds, step / per_epoch, others / 100), Slowdown):
            findings.append(judge_slowdown(verdict, input_share=None))
        findings.append(memory.add_sample(step, megabytes + leak_mb * step, count - step))
    return {finding.fault.kind for finding in findings if isinstance(finding, FaultSeen)}


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_a_healthy_run_raises_no_alarm(path):
    assert faults(path) == set()


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.stem)
def test_the_same_run_with_faults_does(path):
    assert faults(path, slowed=100, leak_mb=5) == {FaultKind.SLOW, FaultKind.LEAK}
