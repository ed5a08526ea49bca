"""`macml-doctor`: is this stack sound, what does its GPU do wrong, and what does this log mean?"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from macml.runner import machine
from macml.runner.cli.exits import add_version_flag, exit_with
from macml.runner.errors import BadInput
from macml.runner.policy import stacks
from macml.runner.policy.advice import explain
from macml.runner.records import remembered
from macml.runner.records.decoding import decode
from macml.runner.records.doctor_findings import CheckUp, ProbeResult, RaceResult, RememberedRow

_LARGEST_LOG = 200 << 20


def main() -> None:
    """Run `macml-doctor` with this process's command line, and exit."""
    exit_with(run)


def run(argv: list[str]) -> int:
    """Do what the arguments of `macml-doctor` ask, print the findings, and return 1 if anything is wrong."""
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
    add_version_flag(parser)
    flags = parser.parse_args(argv)

    from macml.runner.tracking.terminal import doctor_page

    record: Mapping[str, object]
    if flags.explain is not None:
        explanation = explain(_read_log(flags.explain))
        record = dataclasses.asdict(explanation)
        page = doctor_page.explanation(explanation)
    elif flags.forget:
        forgotten = remembered.forget_all()
        record = {"forgotten": forgotten}
        page = doctor_page.forgotten(forgotten)
    elif flags.remembered:
        rows = _remembered_rows()
        record = {"remembered": rows}
        page = doctor_page.remembered(rows)
    else:
        check_up = _check_up(probe=not flags.no_probe)
        record = check_up
        page = doctor_page.check_up(check_up)
    print(json.dumps(record, indent=2) if flags.json else page)
    return 1 if record.get("healthy") is False else 0


def _check_up(probe: bool) -> CheckUp:
    """Check the installed versions and, with `probe`, test and time the GPU, and return all the findings."""
    facts = dict(machine.stack())
    facts |= {
        name: version for name in ("pyarrow", "scipy", "keras-hub") if (version := machine.installed(name))
    }
    if machine.is_under_rosetta():
        facts["rosetta"] = "yes"
    problems = stacks.problems(facts)
    probes: list[ProbeResult] = []
    races: list[RaceResult] = []
    if probe:
        from macml.runner.api.probing import run_probes, run_races

        probes = run_probes()
        races = run_races() if machine.has_tensorflow() and machine.mlx_has_a_gpu() else []
    return {
        "stack": facts,
        "problems": [
            {"about": problem.about, "text": problem.text, "fix": problem.fix} for problem in problems
        ],
        "probes": probes,
        "race": races,
        "remembered": _remembered_rows(),
        "healthy": not problems and all(result["result"] != "fault" for result in probes),
    }


def _remembered_rows() -> list[RememberedRow]:
    """Return a row for each remembered remedy, which also says whether it applies to the installed versions."""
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


def _read_log(name: str) -> str:
    """Return the text of the log file `name`, or of stdin for "-". Of a notebook, return its cells' outputs."""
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
    """Return the tracebacks and printed text in a notebook's JSON, or None if `text` is not a notebook."""
    try:
        outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", ())]
        return "\n".join(
            "\n".join(out.get("traceback", ())) + "".join(out.get("text", ())) for out in outputs
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
