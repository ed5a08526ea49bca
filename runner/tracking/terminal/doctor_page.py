"""What the doctor found, as Markdown that reads well in a terminal and can be pasted into a bug report."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from macml.callbacks.events import FaultKind
from macml.runner.policy.faults import FAULTS
from macml.runner.policy.pace import duration
from macml.runner.tracking.sentences import count

_LONGEST_DETAIL = 130
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f]")


def check_up(record: dict[str, Any]) -> str:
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
        parts.append(remembered(record))
    faults = dict.fromkeys(one["kind"] for one in record["probes"] if one["result"] == "fault")
    parts += [f"{kind}: {FAULTS[FaultKind(kind)].advice}" for kind in faults]
    parts += [f"{problem['text']} To fix it:\n    {problem['fix']}" for problem in record["problems"]]
    if record["healthy"]:
        parts.append(_clean_bill([one["result"] for one in record["probes"]]))
    return "\n\n".join(parts)


def _race(rows: list[dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], name: str) -> str:
        seconds = row[name]
        return "-" if seconds is None else f"{duration(seconds)} ({row['cpu'] / seconds:.2g}x)"

    cells = (
        (row["model"], duration(row["cpu"]), cell(row, "gpu"), cell(row, "mlx"), row["note"]) for row in rows
    )
    return _table(("a step of", "CPU", "TensorFlow's GPU (speed-up)", "MLX (speed-up)", ""), cells)


def _clean_bill(results: list[str]) -> str:
    gaps, avoided = results.count("gap"), results.count("avoided")
    said = "Nothing is wrong."
    if avoided:
        said = (
            f"These probes find this GPU safe under macml, which avoids its {count(avoided, 'known fault')}. "
            "Plain Keras does not."
        )
    return said + f" macml-train and macml-run work around the {count(gaps, 'gap')}." * bool(gaps)


def explanation(record: dict[str, Any]) -> str:
    lines = [record["kind"], *filter(None, [record["evidence"] and f"    {_plain(record['evidence'])}"])]
    lines += ["", record["advice"]]
    if record["remedies"]:
        lines.append(f"`macml-run script.py` tries these for you, in order: {', '.join(record['remedies'])}.")
    return "\n".join(lines)


def remembered(record: dict[str, Any]) -> str:
    if not record["remembered"]:
        return "No remedy is remembered."
    rows = (
        (
            one["remedy"],
            one["kind"],
            one["job"],
            one["day"] + ("" if one["applies"] else ", on another stack"),
        )
        for one in record["remembered"]
    )
    return _table(("remembered", "cured", "in", "on"), rows) + "\n\nmacml-doctor --forget clears these."


def forgotten(record: dict[str, Any]) -> str:
    return f"Remedies forgotten: {record['forgotten']}."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return textwrap.shorten(_plain(text), _LONGEST_DETAIL, placeholder=" …").replace("|", "\\|")

    table = [list(header), *([cell(text) for text in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table)


def _plain(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)
