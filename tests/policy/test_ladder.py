from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy.advice import remedies_for
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.history import Attempt, Rules
from macml.runner.policy.ladder import Continue, GiveUp, Tolerate, next_plan
from macml.runner.policy.plan import Plan
from macml.runner.policy.remedies import REMEDIES

GPU, DEFAULTS = Plan(), Rules()
PAID = {"steps_kept": 1000, "seconds_per_step": 1.0, "seconds": 1010.0}


def climb(faults, plan=GPU, rules=DEFAULTS, **facts):
    """The decisions on a series of faults, up to the first that does not continue."""
    history, decisions, remedy = (), [], None
    for fault in faults:
        history += (Attempt(plan, fault, remedy, **{"batch_size": 32, **facts}),)
        decisions.append(decision := next_plan(history, rules))
        if not isinstance(decision, Continue):
            break
        plan, remedy = decision.plan, decision.remedy
    return decisions


def remedies(decisions):
    return [decision.remedy for decision in decisions if isinstance(decision, Continue)]


def until_cpu(fault, **facts):
    chosen = remedies(climb([fault] * 30, **facts))
    return chosen[: chosen.index("cpu") + 1]


def test_every_kind_has_a_row():
    assert set(FAULTS) == set(Kind)


@pytest.mark.parametrize("rules", [Rules(), Rules(allow_cpu=False), Rules(enabled=False)])
@pytest.mark.parametrize("kind", Kind)
def test_a_fault_that_never_heals_ends_in_giving_up(kind, rules):
    decisions = climb([Fault(kind, layers=("dense",))] * 50, rules=rules)
    assert isinstance(decisions[-1], GiveUp)
    assert rules.allow_cpu or "cpu" not in remedies(decisions)


@given(
    st.lists(
        st.builds(Fault, st.sampled_from(Kind), layers=st.tuples(st.text("abcdefgh", min_size=1))), min_size=1
    )
)
def test_any_cycle_of_faults_without_progress_ends(faults):
    assert isinstance(climb((faults * 100)[:100])[-1], GiveUp)


@pytest.mark.parametrize(
    ("fault", "facts", "expected"),
    [
        (Fault(Kind.XLA_UNSUPPORTED), {}, ["xla_off"]),
        (Fault(Kind.OPTIMIZER), {}, ["legacy_optimizer"]),
        (Fault(Kind.OPTIMIZER), {"unfit_remedies": {"legacy_optimizer": "Lion"}}, []),
        (Fault(Kind.MISSING_KERNEL, made_by_arithmetic_pass=True), {}, ["arithmetic_off"]),
        (Fault(Kind.MISSING_KERNEL, recurrent=True, layers=("lstm",)), {}, ["cudnn_off", "pin_to_cpu:lstm"]),
        (Fault(Kind.MISSING_KERNEL, op="BroadcastTo", layers=("a",)), {}, ["folding_off", "pin_to_cpu:a"]),
        (Fault(Kind.WRONG_RESULT, recurrent=True), {}, ["fusion_off", "cudnn_off"]),
        (Fault(Kind.COLOCATION, layers=("a", "b")), {}, ["pin_to_cpu:a/b"]),
        (Fault(Kind.SPURIOUS_SHAPE, layers=("a",), in_update=True), {}, ["legacy_optimizer"]),
        (Fault(Kind.NATIVE_CRASH), {}, ["retry"]),
        (Fault(Kind.NATIVE_CRASH, in_update=True), {}, ["retry", "legacy_optimizer"]),
        (Fault(Kind.COMMAND_BUFFER), {}, ["retry", "micro_batch:2"]),
        (
            Fault(Kind.COMMAND_BUFFER, "Impacting Interactivity"),
            {},
            ["relax_gpu_timeout", "retry", "micro_batch:2"],
        ),
        (Fault(Kind.HANG), {"random_layers": ("flip",)}, ["pin_to_cpu:flip", "retry"]),
        (Fault(Kind.OUT_OF_MEMORY), {"batch_size": 4}, ["micro_batch:2", "micro_batch:4"]),
        (Fault(Kind.WRONG_RESULT, layers=("a",)), {}, ["fusion_off", "pin_to_cpu:a"]),
        (
            Fault(Kind.WRONG_RESULT, layers=("a",), wrong_ops=("Relu", "Tanh")),
            {},
            ["fusion_off", "pin_to_cpu:Relu/Tanh", "pin_to_cpu:a"],
        ),
        (Fault(Kind.WRONG_RESULT, diverged=True), {}, []),
        (Fault(Kind.SLOW, in_update=True), {}, ["legacy_optimizer"]),
        (Fault(Kind.PLUGIN_LOAD), {}, []),
        (Fault(Kind.INTERNAL), {}, []),
        (Fault(Kind.INTERNAL, patch="tuning.bursts"), {}, ["tuning_off"]),
    ],
)
def test_the_rungs_come_in_order_and_end_on_the_cpu(fault, facts, expected):
    assert until_cpu(fault, **facts) == [*expected, "cpu"]


def test_a_remedy_that_did_not_help_is_taken_back_and_one_that_did_is_kept():
    wrong = Fault(Kind.WRONG_RESULT, layers=("dense",))
    last = climb([Fault(Kind.XLA_UNSUPPORTED), wrong, wrong])[-1]
    assert (last.plan.remedies, last.taken_back) == (("xla_off", "pin_to_cpu:dense"), ("fusion_off",))


def test_crashes_far_apart_never_exile_a_run():
    assert set(remedies(climb([Fault(Kind.NATIVE_CRASH)] * 20, **PAID))) == {"retry"}


def test_on_the_cpu_a_crash_is_retried_for_as_long_as_checkpoints_advance():
    crashes = [Fault(Kind.NATIVE_CRASH)] * 20
    assert remedies(climb(crashes, plan=Plan("cpu"), steps_kept=1)) == ["retry"] * 20


@pytest.mark.parametrize("kind", [Kind.SLOW, Kind.LEAK, Kind.HANG])
def test_on_the_last_rung_a_guess_only_warns(kind):
    assert climb([Fault(kind)], plan=Plan("cpu"), alive=True, **PAID) == [Tolerate()]
    assert climb([Fault(kind)] * 9, rules=Rules(allow_cpu=False), alive=True)[-1] == Tolerate()


def test_a_limit_that_the_user_set_holds_on_the_cpu_too():
    decisions = climb([Fault(Kind.LEAK)], Plan("cpu"), Rules(memory_limit_set=True), alive=True, **PAID)
    assert remedies(decisions) == ["recycle"]


@pytest.mark.parametrize(("cpu_pace", "second"), [(0.5, "cpu"), (0.9, "recycle"), (None, "recycle")])
def test_recycling_goes_on_while_it_beats_the_cpu(cpu_pace, second):
    decisions = climb(
        [Fault(Kind.LEAK)] * 2, alive=True, cpu_seconds_per_step=cpu_pace, steps_left=9999, **PAID
    )
    assert remedies(decisions) == ["recycle", second]


def test_a_move_that_made_things_slower_is_undone_and_not_made_again():
    moved, undone, after = climb([Fault(Kind.SLOW, seconds_per_step=1.0)] * 3, alive=True)
    assert (moved.plan.device, undone.plan, undone.taken_back, after) == ("cpu", GPU, ("cpu",), Tolerate())


def test_a_slow_run_stays_if_it_is_nearly_done_or_the_cpu_is_slower_still():
    slow = Fault(Kind.SLOW, seconds_per_step=1.0)
    assert climb([slow], alive=True, steps_left=3) == [Tolerate()]
    assert climb([slow], alive=True, cpu_seconds_per_step=2.0) == [Tolerate()]
    assert remedies(climb([replace(slow, began_fast=True)], alive=True, **PAID)) == ["recycle"]


def test_giving_up_says_what_would_have_helped():
    decision = climb(
        [Fault(Kind.OUT_OF_MEMORY)], rules=Rules(allow_cpu=False), unfit_remedies={"micro_batch": "BN."}
    )
    assert "BN." in decision[0].reason
    assert "device=auto" in decision[0].reason


def test_every_rung_offers_a_remedy_of_the_table_and_every_remedy_has_a_rung():
    facts = {"layers": ("a",), "recurrent": True, "made_by_arithmetic_pass": True, "patch": "tuning.bursts"}
    faults = [
        Fault(kind, "Impacting Interactivity", op=op, **facts)
        for kind in Kind
        for op in (None, "BroadcastTo")
    ]
    offered = {remedy for fault in faults for remedy in remedies_for(fault)}
    # MLX is for those who have it, and the tuning and the packed masks are a first plan's.
    assert offered | {"mlx", "gpu_tuning", "gpu_tuning_off", "pack_masks"} == set(REMEDIES)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault(Kind.OPTIMIZER, in_update=True), ["gpu_tuning_off", "legacy_optimizer"]),
        (Fault(Kind.NATIVE_CRASH), ["retry", "gpu_tuning_off"]),
        (
            Fault(Kind.MISSING_KERNEL, op="FusedBatchNormV3", layers=("a",)),
            ["gpu_tuning_off", "pin_to_cpu:a"],
        ),
        (Fault(Kind.MISSING_KERNEL, op="Cos", layers=("a",)), ["pin_to_cpu:a", "gpu_tuning_off"]),
        (Fault(Kind.WRONG_RESULT, layers=("a",), in_batch_norm=True), ["gpu_tuning_off", "pin_to_cpu:a"]),
        (Fault(Kind.HANG), ["retry", "gpu_tuning_off"]),
    ],
)
def test_our_tuning_is_taken_back_before_the_gpu_is_given_up(fault, expected):
    tuned = Plan("gpu", ("fusion_off", "gpu_tuning"))
    assert until_cpu(fault, plan=tuned) == [*expected, "cpu"]
    assert climb([fault] * (len(expected) + 1), plan=tuned)[-1].plan == Plan("cpu", ("cpu",))


def test_a_remedy_whose_own_code_fails_is_taken_back_and_not_offered_again():
    ours, theirs = Fault(Kind.INTERNAL, patch="remedies.fused_updates"), Fault(Kind.OPTIMIZER)
    plans = [decision.plan for decision in climb([theirs, ours, theirs])]
    assert plans == [Plan("gpu", ("legacy_optimizer",)), GPU, Plan("cpu", ("cpu",))]
