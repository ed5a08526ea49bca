import math
import os
import random
import re
import subprocess
import sys

import pytest

from macml.callbacks.detectors.memory import MemoryDetector
from macml.callbacks.events import FaultKind, FaultSeen, Notice
from macml.callbacks.measuring.footprint import default_limit_mb, footprint_mb

LIMIT = 2000


def findings(size_at, steps, known_end=True, enforced=True):
    """What is found, each with the memory in use at the time."""
    detector, jitter, found = MemoryDetector(LIMIT, enforced), random.Random(0), []
    for step in range(1, steps + 1):
        size = size_at(step) + jitter.uniform(0, 4)
        if finding := detector.add_sample(step, size, steps - step if known_end else None, step):
            found.append((finding, size))
    return found


@pytest.mark.parametrize(
    "size_at",
    [
        pytest.param(lambda step: 600 + 75 * step, id="75 MB a call"),
        pytest.param(lambda step: 600 + 250 * step, id="250 MB a call"),
        pytest.param(lambda step: 600 + 0.2 * step, id="slow"),
        pytest.param(lambda step: 600 + 60 * (step // 300), id="at each validation"),
        pytest.param(lambda step: 600 + 75 * max(0, step - 5000), id="late"),
    ],
)
def test_a_leak_is_a_fault_once_and_just_short_of_the_limit(size_at):
    ((seen, size),) = [pair for pair in findings(size_at, 10_000) if isinstance(pair[0], FaultSeen)]
    assert seen.fault.kind is FaultKind.LEAK
    assert 0.6 * LIMIT < size < LIMIT


def test_the_forecast_names_the_step():
    notice, _ = findings(lambda step: 600 + step, 5000)[0]
    assert isinstance(notice, Notice)
    assert int(re.search(r"near step ([\d,]+)", notice.text)[1].replace(",", "")) == pytest.approx(
        1400, abs=30
    )


@pytest.mark.parametrize(
    "size_at",
    [
        pytest.param(lambda step: 600 + min(step, 350), id="a cache that fills"),
        pytest.param(lambda step: 1700 - 1000 * math.exp(-step / 10), id="a cache that levels off late"),
        pytest.param(lambda step: 1200 + 30 * (step % 3), id="a sawtooth"),
        pytest.param(lambda step: 1100 + 700 * (step > 2000), id="one jump"),
    ],
)
def test_memory_that_levels_off_is_no_leak(size_at):
    assert not any(isinstance(finding, FaultSeen) for finding, _ in findings(size_at, 5000, known_end=False))


def test_a_leak_that_the_run_will_outlast_is_left_alone():
    assert findings(lambda step: 600 + step, 1350) == []


def test_only_a_limit_that_the_user_set_is_a_fault_without_a_trend():
    ((seen, _),) = findings(lambda step: 2100, 100)
    assert seen.fault.kind is FaultKind.OUT_OF_MEMORY
    assert findings(lambda step: 2100, 100, enforced=False) == []


def test_the_footprint_follows_what_a_process_holds():
    before = footprint_mb(os.getpid())
    held = b"x" * (100 << 20)
    assert footprint_mb(os.getpid()) - before == pytest.approx(len(held) >> 20, abs=20)
    assert before < default_limit_mb()


def test_a_process_that_is_gone_has_no_footprint():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        process.wait()
    assert footprint_mb(process.pid) is None
