"""Which versions work together on a Mac. From the wheels' symbols and metadata: none of it was run on one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from macml.runner.policy.signatures import KERAS_HUB_FIX

Release = tuple[int, ...]

TENSORFLOWS = ("tensorflow", "tensorflow-macos", "tensorflow-cpu")
# From each tensorflow-metal on: the last TensorFlow that it links against.
_LINKS_UP_TO = (((1, 2), (2, 19)), ((1, 1), (2, 17)), ((0, 0), (2, 13)))
_CURRENT = 'pip install "tensorflow==2.18.1" "tensorflow-metal==1.2.0"'
_LEGACY = 'pip install "tensorflow-macos==2.15.0" "tensorflow-metal==1.2.0" "keras==2.15.0"'
_NEW_PYTHON = f"uv venv --python 3.12 --seed env && env/bin/{_CURRENT}"
HOW_TO_GET_TENSORFLOW = (
    "It needs Python 3.10 to 3.12: install macml-train under one of those, or run `make run` in its folder, which "
    "fetches one. Without it, scripts and macml.runner.fit still work with KERAS_BACKEND=torch."
)


@dataclass(frozen=True)
class Problem:
    """Something wrong with the installed versions, and the command that fixes it."""

    about: str
    text: str
    fix: str


ROSETTA = Problem(
    "rosetta",
    "This is an Intel Python under Rosetta. It cannot use the GPU, and TensorFlow may die of an illegal instruction.",
    _NEW_PYTHON.replace("3.12", "cpython-3.12-macos-aarch64"),
)


def links(tensorflow: str, metal: str) -> bool:
    """Return whether this version of tensorflow-metal can load into this version of TensorFlow."""
    last = next(last for first, last in _LINKS_UP_TO if _release(metal) >= first)
    return _release(tensorflow) <= last


def problems(facts: Mapping[str, str]) -> list[Problem]:
    """Return what is wrong with the installed versions, each with its fix.

    `facts` has `os`, `chip`, `python`, `rosetta` if translated, and the version of each installed package.
    """
    if facts.get("rosetta"):
        return [ROSETTA]
    if "torch" in facts and not any(name in facts for name in TENSORFLOWS):
        return []  # An environment for PyTorch alone.
    if _release(facts["python"]) >= (3, 13):
        return [Problem("python", "tensorflow-metal has no wheel for Python 3.13 or later.", _NEW_PYTHON)]
    version = next((facts[name] for name in TENSORFLOWS if name in facts), None)
    apple = facts["chip"].startswith("Apple") or (
        facts["os"].startswith("macOS") and facts["chip"] == "arm64"
    )
    if version is None or (facts.get("tensorflow-macos") == "2.15.1" and "tensorflow" not in facts):
        if version:
            return [Problem("tensorflow", "tensorflow-macos 2.15.1 is an empty wheel.", _LEGACY)]
        fix = _CURRENT if apple else 'pip install "tensorflow==2.18.1"'
        return [Problem("tensorflow", "TensorFlow is not installed.", fix)]
    found = list(_on_apple_silicon(facts, version)) if apple or "tensorflow-metal" in facts else []
    # The fix for those brings another TensorFlow, with other needs.
    return found or list(_around_tensorflow(facts, _release(version)))


def _on_apple_silicon(facts: Mapping[str, str], version: str) -> Iterator[Problem]:
    """Yield the mismatches between macOS, SciPy, TensorFlow and tensorflow-metal."""
    metal = facts.get("tensorflow-metal")
    for_macos = facts.get("tensorflow-macos")
    macos = _release(facts["os"].split()[-1]) if facts["os"].startswith("macOS") else None
    if macos and macos < (12,):
        yield Problem("os", "tensorflow-metal needs macOS 12 or later.", "softwareupdate --list")
    if macos and macos >= (27,) and _release(facts.get("scipy", "0")) == (1, 15):
        yield Problem("scipy", "macOS 27 refuses to load SciPy 1.15.", 'pip install "scipy!=1.15.*"')
    if for_macos and _release(for_macos) != _release(version):
        text = f"tensorflow-macos {for_macos} and tensorflow {version} overwrite each other's files."
        yield Problem("tensorflow-macos", text, f"pip uninstall -y tensorflow tensorflow-macos && {_CURRENT}")
    elif _release(version) < (2, 15):
        fix = _LEGACY if _release(facts["python"]) <= (3, 11) else _CURRENT
        fix = f"pip uninstall -y tensorflow tensorflow-macos && {fix}"
        yield Problem("tensorflow", f"macml-train needs TensorFlow 2.15 or later, not {version}.", fix)
    elif metal is None or not links(version, metal):
        text = f"tensorflow-metal {metal} cannot load into TensorFlow {version}."
        fix = 'pip install "tensorflow-metal==1.2.0"' if links(version, "1.2.0") else _CURRENT
        yield Problem("tensorflow-metal", text if metal else "Without tensorflow-metal there is no GPU.", fix)


def _around_tensorflow(facts: Mapping[str, str], tensorflow: Release) -> Iterator[Problem]:
    """Yield the problems of Keras, keras-hub, NumPy and pyarrow versions that do not fit this TensorFlow."""
    keras, numpy, pyarrow = (_release(facts.get(name, "0")) for name in ("keras", "numpy", "pyarrow"))
    name = "TensorFlow {}.{}".format(*tensorflow, 0)
    if tensorflow == (2, 15) and keras != (2, 15):
        yield Problem("keras", f"{name} needs Keras 2.15.", 'pip install "keras==2.15.0"')
    elif tensorflow > (2, 15) and keras < (3,):
        yield Problem("keras", f"{name} needs Keras 3.", 'pip install "keras>=3.5"')
    if tensorflow < (2, 20) and _release(facts.get("keras-hub", "0")) >= (0, 32):
        yield Problem("keras-hub", f"keras-hub {facts['keras-hub']} needs TensorFlow 2.20.", KERAS_HUB_FIX)
    if tensorflow <= (2, 17) and numpy >= (2,):
        yield Problem("numpy", f"{name} was built against NumPy 1.", 'pip install "numpy<2" "pyarrow<26"')
    elif numpy < (2,) and pyarrow >= (26,):
        yield Problem("pyarrow", "pyarrow 26 needs NumPy 2 without saying so.", 'pip install "pyarrow<26"')


def _release(version: str) -> Release:
    """Return a version's major and minor numbers, or (0, 0) if it cannot be parsed."""
    try:
        return (*Version(version).release, 0)[:2]
    except InvalidVersion:
        return (0, 0)
