import json
import os
import subprocess
import textwrap

import pytest

from harness import command
from macml.runner import BadInput
from macml.runner.cli import doctor

LOG = """\
2025-01-02 10:00:01.1: I registry.cc:114] Plugin optimizer for device_type GPU is enabled.
Traceback (most recent call last):
  File "fit.py", line 31, in <module>
NotFoundError: Graph execution error: the node failed since it could not find registered platform with id: 0x12
"""
PASTES = {
    "plain": LOG,
    "CRLF": LOG.replace("\n", "\r\n"),
    "colours": LOG.replace("registered", "\x1b[0;31mregistered\x1b[0m"),
    "colours without their escape": LOG.replace("registered", "[0;31mregistered[0m"),
    "quoted and wrapped": "\n".join(
        f"> {part}" for line in LOG.splitlines() for part in textwrap.wrap(line, 76)
    ),
    "cut mid-word": "\n".join(
        line[at : at + 40] for line in LOG.splitlines() for at in range(0, len(line), 40)
    ),
    "notebook": json.dumps(
        {"cells": [{"outputs": [{"traceback": LOG.replace("find", "\x1b[1mfind").splitlines()}]}]}
    ),
    "buried": "step 1 done\n" * 200_000 + LOG + "step 2 done\n" * 200_000,
}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(text, encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        assert doctor.run(["--explain", str(tmp_path / "log"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_reads_the_same_however_it_was_pasted(explain, paste, encoding):
    answer = explain(PASTES[paste], encoding)
    assert list(answer) == ["kind", "evidence", "remedies", "advice"]
    assert (answer["kind"], answer["remedies"]) == ("xla_unsupported", ["xla_off", "cpu"])
    assert "could not find registered platform" in answer["evidence"]


@pytest.mark.parametrize("text", ["", "Epoch 3/9\nloss: 0.31", "\x00\xff" * 100])
def test_it_says_when_it_does_not_know(explain, text):
    assert (explain(text)["kind"], explain(text)["remedies"]) == ("unknown", [])


def test_a_missing_log_is_named():
    with pytest.raises(BadInput, match="nowhere cannot be read"):
        doctor.run(["--explain", "nowhere"])


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    line = [command("macml-doctor"), "--explain", "-"]
    done = subprocess.run(line, input=b"Segmentation fault", stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""
