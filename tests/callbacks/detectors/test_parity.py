import math

import numpy as np

from macml.callbacks.detectors.parity import RestSchedule, excesses, gaps, least_change

VALUES = np.random.default_rng(0).normal(size=4000).astype("float32")
KERNEL, BIAS, OUTPUT = ("gradient", "kernel"), ("gradient", "bias"), ("output", "logits")


def wrong(gpu_batches, cpu, noise=()):
    seen = [gaps(gpu, cpu) for gpu in gpu_batches]
    return [excess.key for excess in excesses(seen, [gaps(n, cpu) for n in noise]) if excess.ratio > 1]


def test_a_scaled_gradient_is_told_from_a_flipped_relu_of_the_same_size():
    flipped = VALUES + 0.05 * VALUES[::-1]
    assert wrong([{KERNEL: flipped}], {KERNEL: VALUES}) == []
    assert wrong([{KERNEL: 1.05 * VALUES}], {KERNEL: VALUES}) == [KERNEL]


def test_one_odd_batch_in_three_is_no_mismatch():
    cpu = {OUTPUT: VALUES}
    assert wrong([{OUTPUT: 2 * VALUES}, cpu, cpu], cpu) == []


def test_the_tolerance_grows_with_what_rounding_does_on_the_cpu():
    cpu, gpu = {OUTPUT: VALUES}, {OUTPUT: 1.01 * VALUES}
    assert wrong([gpu], cpu) == [OUTPUT]
    assert wrong([gpu], cpu, noise=[{OUTPUT: 0.995 * VALUES}]) == []


def test_a_gradient_that_is_truly_zero_is_not_judged():
    assert wrong([{KERNEL: VALUES, BIAS: -1e-7 * VALUES}], {KERNEL: VALUES, BIAS: 1e-7 * VALUES}) == []


def test_nan_is_a_mismatch_only_where_the_cpu_has_a_number():
    assert wrong([{KERNEL: VALUES * np.nan}], {KERNEL: VALUES}) == [KERNEL]
    assert wrong([{KERNEL: VALUES}], {KERNEL: VALUES * np.nan}) == []


def test_an_update_is_judged_by_the_change_unless_rounding_swallows_it():
    key = ("update", "w")

    def ratio(gpu, cpu):
        least = {key: least_change("update", VALUES)}
        return excesses([gaps({key: gpu - VALUES}, {key: cpu - VALUES}, least)])[0].ratio

    assert ratio(VALUES + 1.1e-3, VALUES + 1e-3) > 1
    assert ratio(np.nextafter(VALUES, np.float32(9)), VALUES) < 1


def test_after_a_crash_checks_come_closer_together_and_then_part_again():
    def rest(since_a_crash, before_it=0):
        schedule = RestSchedule()
        schedule.checked(0.0, 0.5, since_a_crash, before_it)
        return next(second for second in range(999) if schedule.due(second, None))

    assert rest(1) < rest(120) < rest(None) == rest(36_000)
    assert rest(1, before_it=120) == rest(1) < rest(20) < rest(20, before_it=120) == rest(120)


def test_checks_take_under_one_percent_of_the_time():
    schedule, now, checking = RestSchedule(), 0.0, 0.0
    while now < 3600:
        now += 0.1
        if schedule.due(now, loss=1.0):
            now, checking = now + 0.5, checking + 0.5
            schedule.checked(now, 0.5)
    assert 0.005 < checking / now < 0.01


def test_a_loss_that_runs_away_asks_for_one_check_and_nan_for_one_more():
    schedule = RestSchedule()
    schedule.checked(0.0, 100.0)
    losses = [2.0, 0.5, 1.5, 40.0, 900.0, None, math.nan, math.inf]
    assert [str(loss) for loss in losses if schedule.due(1.0, loss)] == ["40.0", "nan"]


def test_a_large_column_does_not_hide_a_small_one():
    cpu = np.stack([3e5 + VALUES, np.full_like(VALUES, 0.5)], 1)
    assert wrong([{OUTPUT: cpu * [1, 1.2]}], {OUTPUT: cpu}) == [OUTPUT]
    assert wrong([{OUTPUT: cpu * (1 + 1e-5)}], {OUTPUT: cpu}) == []


def test_labels_are_compared_and_a_near_tie_in_one_run_is_no_fault():
    for right, other in ([1, 2], [1, 3]), ([True, False], [True, True]), ([b"cat", b"dog"], [b"cat", b"cat"]):
        cpu, gpu = {OUTPUT: np.array(right)}, {OUTPUT: np.array(other)}
        assert (wrong([gpu, gpu, gpu], cpu), wrong([gpu, cpu, cpu], cpu)) == ([OUTPUT], [])
