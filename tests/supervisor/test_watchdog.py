import pytest

from macml.callbacks.events import Notice
from macml.runner.records.protocol import Activity, Beat
from macml.runner.supervisor.watchdog import Expectations, Watchdog

HEADING = "Thread 0x01 (most recent call first):\n"
ON_DEVICE = HEADING + '  File "/lib/tensorflow/python/eager/execute.py", line 53 in quick_execute\n'
IN_USER_CODE = HEADING + '  File "/home/me/callbacks.py", line 3 in on_epoch_end\n'
IN_GENERATOR = HEADING + '  File "/lib/from_generator_op.py", line 198 in generator_py_func\n\n' + ON_DEVICE
QUICK = Expectations(seconds_per_step=0.01)


def first_finding(
    activity, tracebacks=ON_DEVICE, expected=QUICK, *, limit=None, tick=1, busy=False, stopped=False
):
    """The second at which an unbroken silence is first remarked on, and the remark."""
    watchdog = Watchdog(limit)
    for now in range(0, 20_000, tick):
        watchdog.register_pulse(Beat(1, activity, 40), now, cpu_seconds=now * busy, stopped=stopped)
        if watchdog.is_overdue(expected) and (finding := watchdog.judge(tracebacks, expected)):
            return now, "notice" if isinstance(finding, Notice) else finding.kind
    return None


@pytest.mark.parametrize(
    ("activity", "expected", "after"),
    [
        (Activity.STEP, QUICK, 31),
        (Activity.STEP, Expectations(seconds_per_step=2.0), 601),
        (Activity.STEP, Expectations(0.01, varying_shapes=True), 601),
        (Activity.FIRST_STEP, QUICK, 601),
        (Activity.CHECKING, QUICK, 601),
        (Activity.CHECKING_AGAIN, QUICK, 31),
        (Activity.CHECKING_AGAIN, Expectations(0.01, varying_shapes=True), 31),
        (Activity.IMPORTING, QUICK, 601),
        (Activity.USER_CODE, QUICK, 601),
    ],
)
def test_silence_in_native_code_is_a_hang_in_any_phase(activity, expected, after):
    assert first_finding(activity, expected=expected) == (after, "hang")


def test_a_check_that_was_slow_before_is_given_time_to_be_slow_again():
    watchdog = Watchdog(hang_seconds=2)
    overdue = []
    for now in range(102):
        watchdog.register_pulse(Beat(1, Activity.CHECKING_AGAIN, 40, usual_seconds=20.0), now)
        overdue += [now] * watchdog.is_overdue(QUICK)
    assert overdue == [101]


def test_an_explicit_limit_beats_the_rule():
    assert first_finding(Activity.STEP, expected=Expectations(2.0, varying_shapes=True), limit=5) == (
        6,
        "hang",
    )
    assert first_finding(Activity.USER_CODE, IN_USER_CODE, limit=5) == (61, "hang")


def test_the_users_own_slowness_is_only_mentioned():
    assert first_finding(Activity.STEP, IN_GENERATOR) == (31, "notice")
    assert first_finding(Activity.USER_CODE, IN_USER_CODE) == (601, "notice")
    assert first_finding(Activity.USER_CODE, ON_DEVICE, busy=True) == (601, "notice")


def test_stopped_or_sleeping_time_does_not_count():
    assert first_finding(Activity.STEP, stopped=True) is None
    assert first_finding(Activity.STEP, tick=3600) is None


def test_a_beat_ends_the_silence():
    watchdog = Watchdog()
    for now in range(1000):
        watchdog.register_pulse(Beat(now // 29, Activity.STEP, 0), now)
        assert not watchdog.is_overdue(QUICK)


def test_a_gpu_step_that_would_take_minutes_is_cut_short():
    racing = Expectations(racing_against=0.1, warm_up_seconds=2.0)
    assert first_finding(Activity.CHECKING, expected=racing) == (30, "slow")
    assert first_finding(Activity.FIRST_STEP, IN_USER_CODE, racing)[1] == "hang"


def test_a_script_that_waits_at_a_figure_has_not_hung():
    watchdog, waiting = Watchdog(hang_seconds=1), Beat(1, Activity.USER_CODE, 0)
    for second in range(100):
        watchdog.register_pulse(waiting, float(second))
    frames = '(most recent call first):\n  File "/env/matplotlib/pyplot.py", line 614 in show\n'
    assert "a figure's window" in watchdog.judge(frames, Expectations()).text
    assert watchdog.judge(frames.replace("show", "plot"), Expectations()).kind == "hang"
