"""What the doctor found, as Markdown that reads well in a terminal and can be pasted into a bug report."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from macml.callbacks.events import FaultKind
from macml.runner.policy.advice import Explanation, advice_for
from macml.runner.policy.pace import duration
from macml.runner.records.doctor_findings import MPS_PREFIX, CheckUp, RaceResult, RememberedRow
from macml.runner.tracking.sentences import count

_LONGEST_DETAIL = 130
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f]")


def check_up(record: CheckUp) -> str:
    """Return the doctor's whole report as Markdown: the versions, probes, races, remembered remedies and problems."""
    parts = [_table(("stack", ""), record["stack"].items())]
    if record["probes"]:
        rows = (
            (one["probe"], one["result"] + (f": {one['kind']}" if one["kind"] else ""), one["detail"])
            for one in record["probes"]
        )
        parts.append(_table(("probe", "result", "detail"), rows))
    if record.get("race"):
        parts.append(_race(record["race"]))
    if record["remembered"]:
        parts.append(remembered(record["remembered"]))
    advice = (
        f"{one['kind']}: {advice_for(FaultKind(one['kind']), under_torch=one['probe'].startswith(MPS_PREFIX))}"
        for one in record["probes"]
        if one["result"] == "fault" and one["kind"]
    )
    parts += dict.fromkeys(advice)
    parts += [f"{problem['text']} To fix it:\n    {problem['fix']}" for problem in record["problems"]]
    if record["healthy"]:
        parts.append(_clean_bill([one["result"] for one in record["probes"]]))
    return "\n\n".join(parts)


def _race(rows: list[RaceResult]) -> str:
    """Return the table of step times on each device, with each one's speed-up over the CPU."""

    def cell(seconds: float | None, on_cpu: float) -> str:
        """Format a step time with its speed-up over the CPU, or "-" if there is none."""
        return "-" if seconds is None else f"{duration(seconds)} ({on_cpu / seconds:.2g}x)"

    cells = (
        (
            row["model"],
            duration(row["cpu"]),
            cell(row["gpu"], row["cpu"]),
            cell(row["mlx"], row["cpu"]),
            row["note"],
        )
        for row in rows
    )
    return _table(("a step of", "CPU", "TensorFlow's GPU (speed-up)", "MLX (speed-up)", ""), cells)


def _clean_bill(results: list[str]) -> str:
    """Return the closing sentence for a healthy machine, which counts the known faults and gaps that macml avoids."""
    gaps = results.count("gap")
    avoided = results.count("avoided")
    said = "Nothing is wrong."
    if avoided:
        said = (
            f"These probes find this GPU safe under macml, which avoids its {count(avoided, 'known fault')}. "
            "Plain Keras does not."
        )
    if gaps:
        said += f" macml-train and macml-run work around the {count(gaps, 'gap')}."
    return said


def explanation(found: Explanation) -> str:
    """Return the page for `--explain`: the kind of fault in a log, its evidence, advice and remedies."""
    lines = [found.kind]
    if found.evidence:
        lines.append(f"    {_printable(found.evidence)}")
    lines += ["", found.advice]
    if found.remedies:
        lines.append(f"`macml-run script.py` tries these for you, in order: {', '.join(found.remedies)}.")
    return "\n".join(lines)


def remembered(remedies: list[RememberedRow]) -> str:
    """Return the table of remembered remedies, or a sentence that says there are none."""
    if not remedies:
        return "No remedy is remembered."
    rows = (
        (
            one["remedy"],
            one["kind"],
            one["job"],
            one["day"] + ("" if one["applies"] else ", on another stack"),
        )
        for one in remedies
    )
    return _table(("remembered", "cured", "in", "on"), rows) + "\n\nmacml-doctor --forget clears these."


def forgotten(number: int) -> str:
    """Return the sentence that says how many remembered remedies were cleared."""
    return f"Remedies forgotten: {number}."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns, in which long cells are shortened."""

    def cell(text: str) -> str:
        """Make a text fit a table's cell: printable, shortened, and with its bars escaped."""
        return textwrap.shorten(_printable(text), _LONGEST_DETAIL, placeholder=" …").replace("|", "\\|")

    table = [list(header), *([cell(text) for text in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table)


def _printable(text: str) -> str:
    """Replace each control character with a space."""
    return _UNPRINTABLE.sub(" ", text)
