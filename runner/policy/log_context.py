"""What the rest of a pasted log says about one of its messages.

The same words have different causes while TensorFlow is imported and after hours of training, and a cause that
needs one release cannot be at work under another. `signatures.py` asks these questions before it trusts a message.
What a log does not state rules nothing out.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

Release = tuple[int, int]

_STEP = re.compile(
    r"\b\d+/\d+ +(?:\[[=>.]*\]|━|- \d+s\b)|\d ?[mu]?s/(?:step|epoch)\b|loss['\"]? ?[:=] ?(?:-?\d|nan)"
    r"|\b(?:epoch|step|iter|iteration|batch)[ :=#\[]+(?:[2-9]|[1-9][\d,]*\d)\b(?![.:]\d)"
    r"|\| *[1-9]\d*/\d+ \[\d\d:\d\d",
    re.IGNORECASE,
)
_COMMAND = re.compile(r"^(?:.{0,120}[$%] +)(?:\S*python[\d.]*|macml-\w+|uv run) ", re.MULTILINE)
_IMPORT_AT_THE_END = re.compile(r"\b(?:import|from) (?:tensorflow|keras|mlx)\b.*\s*\Z")
_PLUGIN_AT_WORK = re.compile(
    r"Metal device set to|name: METAL|Plugin optimizer for device_type GPU is enabled"
)
_OTHER_SYSTEM = re.compile(r"\bNVIDIA\b|libcud(?:art|nn)|x86_64-linux|\b[A-Z]:\\Users\\|/dist-packages/")
_SPELLINGS = {
    "tensorflow": r"tensorflow(?:[-_](?:macos|cpu))?|tf",
    "tensorflow-metal": r"tensorflow[-_]metal",
    "keras": r"keras",
    "jax": r"jax",
    "macos": r"macos|mac os(?: x)?",
}
_BEFORE_VERSION = r"(?:\.?_*version_*| version(?: is)?)?(?:[ \t]*(?:==|[:=])[ \t]*|[ \t]+|-)['\"]?v?"


@dataclass(frozen=True)
class Context:
    """A log, and the place in it where a message starts."""

    log: str
    place: int = 0

    @property
    def _earlier_output(self) -> str:
        """Return what the message's own command had printed before it."""
        return _COMMAND.split(self.log[: self.place])[-1]

    @property
    def had_trained(self) -> bool:
        """Return whether the program had made training steps before the message."""
        return _STEP.search(self._earlier_output) is not None

    @property
    def trained_on(self) -> bool:
        """Return whether training steps follow the message, which so did not end the program."""
        return _STEP.search(self.log[self.place :].partition("\n")[2]) is not None

    @property
    def was_importing(self) -> bool:
        """Return whether the line above the message's is a typed import of TensorFlow, Keras or MLX."""
        above = self.log[: self.place].rpartition("\n")[0][-400:]
        return _IMPORT_AT_THE_END.search(above) is not None and not self.had_trained

    @property
    def plugin_had_loaded(self) -> bool:
        """Return whether tensorflow-metal had started before the message."""
        return _PLUGIN_AT_WORK.search(self._earlier_output) is not None

    @property
    def is_from_another_system(self) -> bool:
        """Return whether the log plainly comes from Linux or Windows."""
        return _OTHER_SYSTEM.search(self.log) is not None and not _PLUGIN_AT_WORK.search(self.log)

    def releases(self, package: str) -> set[Release]:
        """Return the major and minor numbers of each version of a package that the log states."""
        minor = r"(?:\.(\d+))?" if package == "macos" else r"\.(\d+)"
        pattern = rf"(?<![\w/-])(?:{_SPELLINGS[package]}){_BEFORE_VERSION}(\d+){minor}"
        found = re.findall(pattern, self.log, re.IGNORECASE)
        return {(int(major), int(minor or 0)) for major, minor in found}

    def may_have(self, package: str, *, since: Release = (0, 0), before: Release = (9999, 0)) -> bool:
        """Return whether the package may be a release in this range: the log states such a one, or none."""
        stated = self.releases(package)
        return not stated or any(since <= release < before for release in stated)


def may_be_the_protobuf_clash(context: Context) -> bool:
    """Return whether this may be the import of TensorFlow 2.20 or later, into which tensorflow-metal cannot load."""
    has_started = context.had_trained or context.plugin_had_loaded
    return not has_started and context.may_have("tensorflow", since=(2, 20))


def is_before_training(context: Context) -> bool:
    """Return whether the log shows no training step before the message."""
    return not context.had_trained


def may_be_keras_2(context: Context) -> bool:
    """Return whether the program may have used Keras 2, which TensorFlow 2.16 and later have only as tf_keras."""
    if re.search(r"tf[-_]keras", context.log):
        return True
    return context.may_have("keras", before=(3, 0)) and context.may_have("tensorflow", before=(2, 16))


def may_be_out_of_step(context: Context) -> bool:
    """Return whether Keras may not fit TensorFlow: the log leaves a version open, or states two that do not fit."""
    pairs = [(ours, keras) for ours in context.releases("tensorflow") for keras in context.releases("keras")]
    return not pairs or any(keras < (3, 0) if ours >= (2, 16) else keras != ours for ours, keras in pairs)
