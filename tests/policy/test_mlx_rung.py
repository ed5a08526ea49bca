import math

import pytest
from policy.test_ladder import climb, remedies

from macml.callbacks.events import Fault, FaultSeen
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import race
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.ladder import Continue, GiveUp, next_plan
from macml.runner.policy.plan import Plan, first_plan
from macml.runner.policy.proven import proven_remedies

WITH_MLX = Rules(has_mlx=True)
GPU, MLX, CPU = Plan(), Plan("gpu", ("mlx",)), Plan("cpu", ("cpu",))
ENDING_ON_THE_CPU = [
    kind for kind, row in FAULTS.items() if row.ladder and kind not in (Kind.UNPORTABLE, Kind.UNCHECKED)
]


@pytest.mark.parametrize("kind", ENDING_ON_THE_CPU)
def test_mlx_comes_before_the_cpu_and_takes_no_remedy_of_tensorflows(kind):
    faults = [Fault(kind, layers=("dense",))] * 50
    before, decisions = remedies(climb(faults)), climb(faults, rules=WITH_MLX)
    chosen = remedies(decisions)
    assert chosen[: chosen.index("mlx")] == before[: before.index("cpu")]
    assert set(chosen[chosen.index("mlx") + 1 : chosen.index("cpu")]) <= {"retry", "recycle"}
    assert isinstance(decisions[-1], GiveUp)


def test_device_gpu_allows_it():
    rules = Rules(allow_cpu=False, has_mlx=True)
    assert remedies(climb([Fault(Kind.PLUGIN_LOAD), Fault(Kind.UNPORTABLE)], rules=rules)) == ["mlx"]


def test_the_cpu_has_the_last_word_in_start_with():
    assert first_plan("auto", ["mlx", "cpu"]) == CPU


@pytest.mark.parametrize(
    ("mlx", "cpu", "expected"),
    [(0.1, 0.2, "mlx"), (0.3, 0.2, "cpu"), (math.inf, 0.2, "cpu"), (0.5, 2, "mlx")],
)
def test_the_races_winner_gets_the_run(mlx, cpu, expected):
    verdict = race.judge(1.0, cpu, False, mlx)
    assert isinstance(verdict, FaultSeen)
    assert verdict.fault.evidence.startswith("MLX" if expected == "mlx" else "the CPU")
    facts = {"alive": True, "cpu_seconds_per_step": cpu, "mlx_seconds_per_step": mlx}
    assert remedies(climb([verdict.fault], rules=WITH_MLX, **facts)) == [expected]


@pytest.mark.parametrize(("cpu", "plan"), [(3.0, GPU), (0.5, CPU)])
def test_a_move_to_mlx_that_is_slower_gives_way_to_the_fastest(cpu, plan):
    def slow(plan, seconds, remedy=None):
        return Attempt(
            plan, Fault(Kind.SLOW, seconds_per_step=seconds), remedy, True, cpu_seconds_per_step=cpu
        )

    decision = next_plan((slow(GPU, 1.0), slow(MLX, 2.0, "mlx")), WITH_MLX)
    assert isinstance(decision, Continue) and decision.plan == plan


def test_timings_are_taken_in_turn_and_a_clear_loser_drops_out():
    heats, order = race.Heats(["gpu", "cpu", "mlx"], 3), []
    while names := heats.next:
        for name in names:
            order.append(name)
            heats.add(name, {"gpu": 1.0, "cpu": 9.0, "mlx": 4.0 if len(order) == 3 else 0.8}[name])
    assert order == ["gpu", "cpu", "mlx", "gpu", "mlx", "gpu", "mlx"]
    assert heats.results == {"gpu": 1.0, "cpu": 9.0, "mlx": 0.8}


LOST = Attempt(GPU, Fault(Kind.SLOW))
CANNOT_MOVE = Attempt(MLX, Fault(Kind.UNPORTABLE), "mlx")


@pytest.mark.parametrize(
    ("history", "final", "expected"),
    [
        ((LOST,), MLX, ["mlx"]),
        ((LOST, CANNOT_MOVE), CPU, ["cpu"]),
        ((CANNOT_MOVE,), CPU, []),  # The user began with MLX, so TensorFlow's GPU may be sound.
        ((Attempt(GPU, Fault(Kind.NATIVE_CRASH)), CANNOT_MOVE), CPU, []),
        ((LOST, Attempt(MLX, Fault(Kind.NATIVE_CRASH), "mlx")), CPU, []),
    ],
)
def test_a_move_is_remembered_only_if_all_before_it_will_fail_again(history, final, expected):
    assert [proof.remedy for proof in proven_remedies(history, final.remedies[-1], final)] == expected
