"""What tables, series and text share: a file's columns as values, with their targets, groups and times."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from macml.configs.data_types import Table, Tabular
from macml.runner.codec.cells import Cells
from macml.runner.codec.description import Description, Encoding
from macml.runner.codec.new_rows import AnyCells, cells_of, read_times, require_present
from macml.runner.codec.reading import (
    DIALECT_KEYS,
    Column,
    Dialect,
    Notes,
    Reading,
    column_named,
    find_column,
    id_column,
)
from macml.runner.codec.text_cells import TEXT, folded, labels, matches, text_of
from macml.runner.data import tasks
from macml.runner.data.splits import Population
from macml.runner.data.tabular import parsed_cache
from macml.runner.data.tabular.marks import UnlistedMarks
from macml.runner.data.tabular.table_file import TableFile
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

_ROLES = ("id", "group", "time")
_COLUMN_LISTS = ("features", "drop", "categorical", "numeric")
_PARSING_KEYS = (
    *DIALECT_KEYS,
    *_ROLES,
    *_COLUMN_LISTS,
    "_target_",
    "format",
    "target",
    "task",
    "drop_unlabelled",
)


@dataclass(frozen=True)
class LabelledTable:
    """A table that has been read, with its inputs apart from its targets, groups, times and ids."""

    frame: pd.DataFrame
    """The columns that may be inputs: text for labels, and float64 for the rest."""
    reading: Reading
    target: tasks.Target
    answered: np.ndarray
    """Which rows have a target. Only a series keeps the others, whose `target.values` mean nothing."""
    roles: dict[str, str | None]
    """The columns that serve as `id`, `group` and `time`."""
    listed: dict[str, list[str]]
    """The columns that `data.features` and the other lists name."""
    groups: np.ndarray | None
    times: np.ndarray | None
    ids: Any
    """Each row's value in its column of ids or else, from 0, its place among the file's rows."""
    lines: np.ndarray | None = None
    """Each row's line in the file, if the table has no column of ids."""

    @property
    def target_names(self) -> list[str]:
        """Return the names of the target columns."""
        return list(self.reading.targets)

    @property
    def reserved(self) -> list[str]:
        """Return the columns that are not inputs by default: the targets, the id, the group and the time."""
        return [*self.target_names, *filter(None, self.roles.values())]

    @property
    def population(self) -> Population:
        """Return what a split of the rows goes by: their number, classes, groups and times."""
        return Population(len(self.frame), self.target.labels, self.groups, self.times)

    def description(self, kind: str, **encoding: Any) -> Description:
        """Return the description for `inputs.json`: the targets, how the table was read, and the given `encoding`."""
        said = self.reading.said
        format = self.reading.format
        how = {"date_format": said.date_format, "decimal": said.decimal}
        shared = self.roles | (how if format == 1 else {"reading": self.reading.to_json()})
        return {
            "format": format,
            "kind": kind,
            **self.target.description,
            "encoding": cast(Encoding, shared | encoding),
        }


def read(config: Tabular, keep_unanswered: bool = False, trained: Encoding | None = None) -> LabelledTable:
    """Read the table that a config names, through the cache, and separate its inputs, targets, groups and times.

    `trained` is an earlier run's encoding, whose input columns are read as they were then.
    """
    if config.target is None or config.target == []:
        raise BadInput("This config needs data.target=COLUMN as well.")
    notes = Notes([each.name for each in dataclasses.fields(config)])
    inputs = {step["name"] for step in trained["features"]} if trained else ()
    earlier = {name: how for name, how in Reading.of_run(trained or {}).columns.items() if name in inputs}
    settings = [*(getattr(config, key, None) for key in _PARSING_KEYS), earlier]
    try:
        frame, facts = parsed_cache.cached(
            Path(config.path), settings, lambda: _parse(config, keep_unanswered, notes, earlier)
        )
    except MemoryError:  # A smaller batch, which is the usual advice, would not help.
        raise BadInput(
            f"{config.path} does not fit in memory, as a table must. Train on a part of it."
        ) from None
    for line in facts["told"]:
        notes.warn(line)

    def columns_under(prefix: str) -> pd.DataFrame:
        """Return the parsed columns whose names start with `prefix`, with the prefix removed."""
        names = [name for name in frame.columns if name.startswith(prefix)]
        return frame[names].rename(columns=lambda name: name.removeprefix(prefix))

    answers = columns_under("target:")
    groups = None
    answered = ~np.any([_gaps(column) for _, column in answers.items()], axis=0)
    if "group" in frame:
        places, names = labels(frame["group"])
        groups = np.argsort(np.argsort(names))[places]
    return LabelledTable(
        columns_under("input:"),
        Reading.from_json(facts["reading"]),
        _target(answers, answered, config),
        answered,
        facts["roles"],
        facts["listed"],
        groups,
        frame["time"].to_numpy() if "time" in frame else None,
        frame["id"].array,
        frame["line"].to_numpy() if "line" in frame else None,
    )


def _parse(
    config: Tabular, keep_unanswered: bool, notes: Notes, earlier: dict[str, Column]
) -> parsed_cache.Parsed:
    """Read the file and convert each needed column to numbers or text, and return them with facts about how
    they were read.
    """
    where = config.path
    wanted = [str(name) for name in (config.target if isinstance(config.target, list) else [config.target])]
    dialect = Dialect(**{key: getattr(config, key) for key in DIALECT_KEYS})
    file = TableFile(Path(where), dialect, wanted, notes, format=config.format)
    frame = file.read()
    cells = cells_of(frame, str(file.path), dialect, file.delimiter, notes, config.format)

    def resolve_column(name: str, key: str) -> str:
        """Return the column that a config key names, by its name or by a negative place from the end."""
        from_the_end = re.fullmatch(r"-[1-9]\d*", name) and -int(name) <= len(frame.columns)
        if from_the_end and column_named(name, frame.columns) is None:
            return frame.columns[int(name)]
        return find_column(name, frame.columns, f"data.{key}", where)

    names = [resolve_column(name, "target") for name in wanted]
    if isinstance(cells, Cells):
        cells = dataclasses.replace(cells, targets=names, accounting_columns=file.accounting_columns)
    roles = {role: getattr(config, role) and resolve_column(getattr(config, role), role) for role in _ROLES}
    listed = {
        key: [resolve_column(name, key) for name in getattr(config, key, None) or []] for key in _COLUMN_LISTS
    }
    known = dict.fromkeys(listed["numeric"], Column("number"))
    known |= dict.fromkeys(listed["categorical"], Column("label"))
    known |= earlier
    task = "regression" if len(names) > 1 else config.task
    targets = {}
    columns = {}
    values = {}
    marks = UnlistedMarks(
        where, dialect, notes, config.format, () if keep_unanswered or config.drop_unlabelled else names
    )
    for name in names:
        targets[name], values[f"target:{name}"] = marks.read_and_collect(
            _read_target, frame[name], cells, task, known.get(name), notes
        )
    gaps = [_gaps(pd.Series(each)) for each in values.values()]
    own = id_column(roles["id"], frame.columns)
    values["id"] = pd.array(text_of(frame[own]), TEXT) if own else np.arange(len(frame))
    if not own:
        values["line"] = frame.index.to_numpy()
    if not (config.drop_unlabelled or keep_unanswered):
        for name, absent in zip(names, gaps, strict=True):
            require_present(frame[name], absent, where, "Fill it in, or set data.drop_unlabelled=true.")
    kept = ~np.any(gaps, axis=0)
    if not kept.any():
        raise BadInput(f"{where} has no row with a value for {', '.join(names)}.")
    if not (kept.all() or keep_unanswered):
        notes.warn(f"Leaving out the rows that have no target: {(~kept).sum():,}.")
        frame = frame[kept]
        values = {key: each[kept] for key, each in values.items()}

    if group := roles["group"]:
        values["group"] = pd.array(text_of(frame[group]), TEXT)
        require_present(frame[group], _gaps(pd.Series(values["group"])), where, "Every row needs its group.")
    if time := roles["time"]:
        columns[time], values["time"] = read_times(frame[time], cells)
    unused = {*listed["drop"], *([] if listed["features"] else filter(None, roles.values()))}
    unused -= set(earlier) - set(listed["drop"])
    for name in frame.columns:
        if not isinstance(config, Table):
            values[f"input:{name}"] = pd.array(text_of(frame[name]), TEXT)
        elif name in unused or (name in names and not keep_unanswered):
            continue
        elif name in names and config.format > 1:
            columns[name] = targets[name]
            values[f"input:{name}"] = values[f"target:{name}"]
        # The dates that put a series in order are needed whether or not they are inputs.
        elif name in (listed["features"] or [name]):
            columns[name], values[f"input:{name}"] = marks.read_and_collect(
                cells.read, frame[name], known.get(name)
            )
        elif keep_unanswered and isinstance(cells, Cells) and cells.kind(frame[name]) in ("date", "clock"):
            columns[name], values[f"input:{name}"] = cells.read(frame[name])
    marks.report()
    unnamed = 0 if file.has_header else len(frame.columns)
    reading = Reading(
        dialect, file.delimiter, cells.decimal, unnamed, columns, targets, config.format, file.subheaders
    )
    facts = {"reading": reading.to_json(), "roles": roles, "listed": listed, "told": list(notes.lines)}
    return pd.DataFrame(values, index=frame.index, copy=False), facts


def _gaps(column: pd.Series) -> np.ndarray:
    """Return which cells of a parsed column are missing."""
    if column.dtype != TEXT:
        return np.isnan(column.to_numpy())
    places, names = labels(column)
    return (names == "")[places]


def _read_target(
    column: pd.Series, cells: AnyCells, task: str, known: Column | None, notes: Notes
) -> tuple[Column, Any]:
    """Read a target column as numbers or as labels, by the task and by what its cells look like."""
    label = Column("label")
    if known or task == "regression":
        return cells.read(column, known or Column("number"))
    if cells.kind(column) != "number":
        return cells.read(column, label)
    if task == "classification" and not matches(text_of(column), r"[-\d.,]*").all():
        return cells.read(column, label)
    how, values = (
        cells.read(column, is_target=task == "auto") if isinstance(cells, Cells) else cells.read(column)
    )
    if how.kind == "number" and isinstance(cells, Cells):
        counts = (pd.Series(some).nunique() for some in (values[:1000], values))
        if task == "classification" or all(count <= tasks.MOST_NUMBERED_CLASSES for count in counts):
            if how.measure and not np.nansum(values % 1):  # Classes such as "36 months" keep their names.
                return cells.read(column, label)
            places, names = labels(column)
            spelt = pd.DataFrame({"place": places, "value": values}).dropna().drop_duplicates()
            twins = spelt[spelt.duplicated("value", keep=False)].sort_values("value")["place"]
            if len(twins):
                first, second = names[twins.to_numpy()[:2]]
                notes.warn(
                    f"Reading {column.name} as text, since it has both {first} and {second}. "
                    "Set data.task=regression if they are one number."
                )
                return cells.read(column, label)
    return how, values


def classes_of(column: pd.Series) -> np.ndarray:
    """Return each row's class name, with spellings that differ only in case or a final dot merged into the commonest."""
    places, names = labels(column)
    usual: dict[str, str] = {}
    ranked = names[np.argsort(-np.bincount(places), kind="stable")]
    spellings = {label: usual.setdefault(folded(label), label) for label in ranked}
    if merged := [f"{odd} as {label}" for odd, label in spellings.items() if odd != label]:
        more = " and so on" if len(merged) > 5 else ""
        tell(f"In {column.name}, reading {', '.join(merged[:5])}{more}.")
    return np.array([spellings[label] for label in names], dtype=object)[places]


def _target(answers: pd.DataFrame, answered: np.ndarray, config: Tabular) -> tasks.Target:
    """Encode the target columns for the loss. Rows with no answer get zeros."""
    columns = [classes_of(each) if each.dtype == TEXT else each.to_numpy() for _, each in answers.items()]
    names = list(answers.columns)
    y = np.stack(columns, axis=1)
    given = y if answered.all() else y[answered]
    if len(names) == 1:
        target = tasks.encode_target(given, config.task, names)
    else:
        target = tasks.encode_several_targets(
            given, config.task if config.format > 2 or config.task != "auto" else "regression", names
        )
    if answered.all():
        return target
    values = np.zeros((len(answered), *target.values.shape[1:]), target.values.dtype)
    values[answered] = target.values
    return dataclasses.replace(target, values=values)
