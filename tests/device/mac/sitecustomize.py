"""Tells Keras and macml that this is an ARM Mac. Other libraries hear the truth, since they load code by it."""

import platform
import sys

_DECEIVED = ("keras", "tf_keras", "macml")
_ANSWERS = {
    "system": "Darwin",
    "processor": "arm",
    "machine": "arm64",
    "mac_ver": ("15.1", ("", "", ""), "arm64"),
}


def _answering(answer, truth):
    def ask(*arguments):
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return answer if package in _DECEIVED else truth(*arguments)

    return ask


for _name, _answer in _ANSWERS.items():
    setattr(platform, _name, _answering(_answer, getattr(platform, _name)))
