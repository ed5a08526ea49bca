"""The schedule of checks and samples. Time is an argument, so nothing here waits."""

import pytest

from macml.runner.worker.guard.schedule import CheckSchedule, TimeBudget


@pytest.mark.parametrize(("total", "gap"), [(100, 5), (1_000_000, 200), (None, 1)])
def test_samples_lie_a_twentieth_of_a_run_apart_and_at_most_200_steps(total, gap):
    schedule = CheckSchedule()
    schedule.count_steps(1, total)
    schedule.note_sample_begun()
    assert schedule.steps_to_next_sample == gap


def test_a_sample_that_never_ended_does_not_shorten_the_stretch():
    schedule = CheckSchedule()
    for agrees in (True, False, False, True):
        schedule.count_steps(10, 200)
        schedule.note_sample_begun()
        if agrees:
            schedule.note_compared(schedule.steps)
    assert schedule.take_longest_stretch() == 30
    assert schedule.take_longest_stretch() == 0


def test_checks_take_under_a_hundredth_of_the_time_and_come_sooner_after_a_fault():
    healthy, after_a_crash = CheckSchedule(), CheckSchedule(seconds_to_last_fault=20.0)
    for schedule in (healthy, after_a_crash):
        schedule.rest_after_check(now=10.0, cost=1.0)
    assert [healthy.is_check_due(now) for now in (110.0, 200.0)] == [False, True]
    assert [after_a_crash.is_check_due(now) for now in (11.0, 30.0)] == [False, True]


def test_a_loss_that_runs_away_calls_for_a_check_at_once():
    schedule = CheckSchedule()
    schedule.rest_after_check(now=0.0, cost=1.0)
    assert [schedule.is_check_due(1.0, loss) for loss in (1.0, 0.9, 50.0)] == [False, False, True]


def test_a_budget_grows_with_the_run():
    budget = TimeBudget(fixed_seconds=3.0, share=0.02, spent=4.0)
    assert [budget.has_room(now) for now in (10.0, 100.0)] == [False, True]
