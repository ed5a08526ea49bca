"""Successive halving, played on made-up curves."""

import math
import random
from dataclasses import replace

import pytest

from macml.runner.policy.pruning import Curve, TrialWork, next_round, seconds_for, work_from


def play(truth, keeps_best=False, stop_after=None):
    """`truth` has each candidate's whole curves. `stop_after(until)` cuts a trial's round short, as a kill does."""
    whole = {f"{row}/{fold}": curve for row, folds in enumerate(truth) for fold, curve in enumerate(folds)}
    state = {name: Curve(name, len(curve), keeps_best=keeps_best) for name, curve in whole.items()}
    while True:
        turn = next_round(
            [[state[f"{row}/{n}"] for n in range(len(folds))] for row, folds in enumerate(truth)]
        )
        if not turn.trials:
            return state, turn.pruned
        for name in turn.trials:
            until = min(turn.until or math.inf, len(whole[name]))
            if stop_after:
                until = max(len(state[name].scores), stop_after(until))
            state[name] = replace(state[name], scores=whole[name][:until], finished=until == len(whole[name]))


def survivors(state):
    return sorted(name for name, curve in state.items() if curve.finished)


def falling(level, epochs=27):
    return [level + 1 / epoch for epoch in range(1, epochs + 1)]


def test_of_27_candidates_nine_go_on_after_a_ninth_and_three_after_a_third():
    state, pruned = play([[falling(level)] for level in range(27)])
    assert [len(curve.scores) for curve in state.values()] == [27] * 3 + [9] * 6 + [3] * 18
    assert list(pruned.values()) == [3] * 18 + [9] * 6
    foreseen = work_from(0, candidates=27, trials_each=1, epochs=27)
    assert (foreseen.starts, foreseen.runs) == (27 + 9 + 3, pytest.approx((81 + 54 + 54) / 27))


@pytest.mark.parametrize(("candidates", "epochs"), [(1, 30), (5, 1)])
def test_with_nothing_to_compare_all_run_to_the_end(candidates, epochs):
    assert play([[falling(level, epochs)] for level in range(candidates)])[1] == {}


def test_folds_are_judged_by_their_mean_and_leave_together():
    lucky_once, steady, poor = [falling(0), falling(9)], [falling(2), falling(2)], [falling(5), falling(5)]
    state, pruned = play([lucky_once, steady, poor])
    assert (survivors(state), sorted(pruned)) == (["1/0", "1/1"], ["0/0", "0/1", "2/0", "2/1"])


@pytest.mark.parametrize(("keeps_best", "survivor"), [(True, "0/0"), (False, "1/0")])
def test_a_trial_is_judged_by_the_weights_that_it_would_keep(keeps_best, survivor):
    overfits = [0.1] + [5.0] * 8
    assert survivors(play([[overfits], [[1.0] * 9]], keeps_best)[0]) == [survivor]


def test_a_score_that_is_no_number_loses():
    assert survivors(play([[[math.nan] * 9], [[1e9] * 9], [[-math.inf] * 9]])[0]) == ["1/0"]


def test_a_survivor_that_fails_leaves_its_place_to_the_next():
    best, second, third = (Curve(str(level), 9, falling(level, 3)) for level in range(3))
    turn = next_round([[replace(best, failed=True)], [second], [third]])
    assert (turn.trials, turn.until, "2" in turn.pruned) == (["1"], None, True)


@pytest.mark.parametrize("seed", range(30))
def test_stops_change_no_decision_and_some_candidate_always_finishes(seed):
    draw = random.Random(seed)
    folds, lengths = draw.randint(1, 3), draw.choice([[12], [40], [2, 9, 30]])
    epochs = [draw.choice(lengths) for _ in range(draw.randint(1, 30))]
    truth = [[[draw.random() for _ in range(count)] for _ in range(folds)] for count in epochs]
    unbroken = play(truth)
    assert play(truth, stop_after=lambda until: draw.randint(0, until)) == unbroken
    assert survivors(unbroken[0])


def test_the_forecast_counts_starts_and_steps_apart():
    # A start takes 5 s and a whole run's steps 90 s. One trial has made a ninth of them.
    left = seconds_for(TrialWork(starts=4, runs=2), TrialWork(1, 1 / 9), seconds=15, in_steps=10 / 15)
    assert left == pytest.approx(4 * 5 + 2 * 90)
