import pytest

from macml.runner.policy.stacks import problems

CURRENT = {"os": "macOS 15.1", "chip": "Apple M2", "python": "3.11.9", "tensorflow": "2.18.1"}
CURRENT |= {"tensorflow-metal": "1.2.0", "keras": "3.8.0", "numpy": "2.0.2", "pyarrow": "26.0.0"}
LEGACY = {
    "tensorflow": "2.15.0",
    "tensorflow-macos": "2.15.0",
    "tensorflow-metal": "1.1.0",
    "keras": "2.15.0",
}
LEGACY |= {"numpy": "1.26.4", "pyarrow": "21.0.0"}


def found(changes):
    return problems({name: value for name, value in (CURRENT | changes).items() if value})


@pytest.mark.parametrize(
    "changes", [{}, LEGACY, {"os": "Linux 6.1", "chip": "x86_64", "tensorflow-metal": None}]
)
def test_a_supported_stack_has_no_problem(changes):
    assert found(changes) == []


@pytest.mark.parametrize(
    ("changes", "about", "fix"),
    [
        ({"tensorflow": "2.20.0"}, "tensorflow-metal", '"tensorflow==2.18.1" "tensorflow-metal==1.2.0"'),
        ({"tensorflow-metal": "1.1.0"}, "tensorflow-metal", 'pip install "tensorflow-metal==1.2.0"'),
        ({"tensorflow-metal": None}, "tensorflow-metal", 'pip install "tensorflow-metal==1.2.0"'),
        ({"tensorflow": None}, "tensorflow", "tensorflow==2.18.1"),
        ({"tensorflow": None, "tensorflow-macos": "2.15.1"}, "tensorflow", "tensorflow-macos==2.15.0"),
        ({"tensorflow-macos": "2.15.0"}, "tensorflow-macos", "pip uninstall"),
        ({"rosetta": "yes"}, "rosetta", "aarch64"),
        ({"python": "3.13.1"}, "python", "--python 3.12"),
        ({"os": "macOS 11.6"}, "os", "softwareupdate"),
        ({"os": "macOS 27.0", "scipy": "1.15.3"}, "scipy", "scipy!=1.15.*"),
        (LEGACY | {"numpy": "2.1.0"}, "numpy", '"numpy<2"'),
        (LEGACY | {"pyarrow": "26.0.0"}, "pyarrow", '"pyarrow<26"'),
        (LEGACY | {"keras": "3.1.0"}, "keras", "keras==2.15.0"),
    ],
)
def test_a_mismatch_gets_the_command_that_fixes_it(changes, about, fix):
    (problem,) = found(changes)
    assert (problem.about, fix in problem.fix) == (about, True)
