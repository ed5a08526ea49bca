"""`macml-doctor`: is this stack sound, what does its GPU do wrong, and what does this log mean?"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from macml.runner import machine
from macml.runner.cli.exits import exit_with
from macml.runner.errors import BadInput
from macml.runner.policy import stacks
from macml.runner.policy.advice import explain
from macml.runner.records import remembered
from macml.runner.records.decoding import decode

_LARGEST_LOG = 200 << 20


def main() -> None:
    exit_with(run)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "macml-doctor",
        description="Check the installed versions, and probe the GPU against the CPU. Exits 1 if anything is wrong.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--explain", metavar="LOG", help="diagnose a log instead; - reads stdin")
    only.add_argument("--no-probe", action="store_true", help="check the versions, and leave the GPU alone")
    only.add_argument("--remembered", action="store_true", help="only list the remembered remedies")
    only.add_argument("--forget", action="store_true", help="clear the remembered remedies")
    flags = parser.parse_args(argv)

    from macml.runner.tracking.terminal import doctor_page

    record: dict[str, Any]
    if flags.explain is not None:
        record, page = dataclasses.asdict(explain(_read(flags.explain))), doctor_page.explanation
    elif flags.forget:
        record, page = {"forgotten": remembered.forget_all()}, doctor_page.forgotten
    elif flags.remembered:
        record, page = {"remembered": _remembered()}, doctor_page.remembered
    else:
        record, page = _check_up(probe=not flags.no_probe), doctor_page.check_up
    print(json.dumps(record, indent=2) if flags.json else page(record))
    return int(record.get("healthy") is False)


def _check_up(probe: bool) -> dict[str, Any]:
    facts = dict(machine.stack())
    facts |= {
        name: version for name in ("pyarrow", "scipy", "keras-hub") if (version := machine.installed(name))
    }
    facts |= {"rosetta": "yes"} if machine.is_under_rosetta() else {}
    problems, probes, races = stacks.problems(facts), [], []
    if probe:
        from macml.runner.api.probing import run_probes, run_races

        probes = run_probes()
        races = run_races() if machine.mlx_has_a_gpu() else []
    return {
        "stack": facts,
        "problems": [dataclasses.asdict(problem) for problem in problems],
        "probes": probes,
        "race": races,
        "remembered": _remembered(),
        "healthy": not problems and all(result["result"] != "fault" for result in probes),
    }


def _remembered() -> list[dict[str, Any]]:
    return [
        {
            "remedy": one.remedy,
            "kind": one.kind,
            "job": one.job,
            "day": one.day,
            "applies": one.stack == machine.stack(),
        }
        for one in remembered.unexpired()
    ]


def _read(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            data = file.read(_LARGEST_LOG + 1)
    except OSError as error:
        raise BadInput(
            f"{name[:200]} cannot be read: {error.strerror}. Give a log file, or - for stdin."
        ) from None
    if len(data) > _LARGEST_LOG:
        raise BadInput(
            f"The log is over {_LARGEST_LOG >> 20} MB. Pass its end: tail -n 5000 LOG | macml-doctor --explain -"
        )
    text, _ = decode(data, "The log")
    return _outputs_of_notebook(text) or text


def _outputs_of_notebook(text: str) -> str | None:
    try:
        outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", ())]
        return "\n".join(
            "\n".join(out.get("traceback", ())) + "".join(out.get("text", ())) for out in outputs
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
