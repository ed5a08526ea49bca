import pytest

from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan, first_plan
from macml.runner.policy.remedies import announce, parse_remedies


def test_a_plan_reads_its_arguments():
    plan = first_plan("auto", parse_remedies(["pin_to_cpu:a/b", "pin_to_cpu:c", "micro_batch", "retry"]))
    assert (plan.device, plan.pinned_layers, plan.micro_batches) == ("gpu", {"a", "b", "c"}, 2)


def test_the_cpu_keeps_only_what_it_needs():
    assert Plan("gpu", ("xla_off", "micro_batch:4")).adding("cpu") == Plan("cpu", ("micro_batch:4", "cpu"))


def test_an_explicit_device_beats_a_remedy():
    assert first_plan("gpu", ["cpu"]) == Plan("gpu")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("xla_of", "xla_off"),
        ("pin_to_cpu", "layer names"),
        ("micro_batch:1", "2 or more"),
        ("cpu:2", "no argument"),
    ],
)
def test_a_bad_remedy_gets_its_fix(text, hint):
    with pytest.raises(BadInput, match=hint):
        parse_remedies([text])


def test_layers_are_announced_as_a_person_would_list_them():
    assert announce("pin_to_cpu:a/b/c") == "Moving a, b and c to the CPU"
    assert announce("pin_to_cpu:a/b/c/d/e/f/g") == "Moving a, b, c and 4 more layers to the CPU"
