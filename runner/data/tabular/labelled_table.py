"""What tables, series and text share: a file's rows, with their targets, groups and times."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from macml.configs.data_types import Tabular
from macml.runner.data import tasks
from macml.runner.data.splits import Population
from macml.runner.data.tabular.cells import Cells, as_spoken, as_text
from macml.runner.data.tabular.table_file import Dialect, TableFile, find_column
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell


@dataclass(frozen=True)
class LabelledTable:
    frame: pd.DataFrame
    cells: Cells
    target: tasks.Target
    target_names: list[str]
    roles: dict[str, str | None]
    """The columns that serve as `id`, `group` and `time`."""
    groups: np.ndarray | None
    times: np.ndarray | None

    @property
    def reserved(self) -> list[str]:
        return [*self.target_names, *filter(None, self.roles.values())]

    @property
    def population(self) -> Population:
        return Population(len(self.frame), self.target.labels, self.groups, self.times)

    def description(self, kind: str, **encoding: Any) -> dict[str, Any]:
        shared = {
            **self.roles,
            "date_format": self.cells.dialect.date_format,
            "decimal": self.cells.dialect.decimal,
        }
        return {"kind": kind, **self.target.description, "encoding": shared | encoding}


def read(config: Tabular) -> LabelledTable:
    path = Path(config.path)
    wanted = [str(name) for name in (config.target if isinstance(config.target, list) else [config.target])]
    if not wanted or config.target is None:
        raise BadInput("This config needs data.target=COLUMN as well.")
    dialect = Dialect(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Dialect)})
    file = TableFile(path, dialect, wanted)
    frame = file.read()
    cells = Cells.of(frame, str(path), dialect, file.delimiter)
    names = [find_column(name, frame.columns, "data.target", str(path)) for name in wanted]
    roles = {
        role: getattr(config, role)
        and find_column(getattr(config, role), frame.columns, f"data.{role}", str(path))
        for role in ("id", "group", "time")
    }
    frame, target = _target(frame, cells, names, config)
    groups = None
    if roles["group"]:
        labels = cells.labels(frame[roles["group"]])
        _require(frame[roles["group"]], labels == "", cells, "Every row needs its group.")
        groups = pd.factorize(labels, sort=True)[0]
    times = read_times(frame[roles["time"]], cells) if roles["time"] else None
    return LabelledTable(frame, cells, target, names, roles, groups, times)


def read_times(column: pd.Series, cells: Cells) -> np.ndarray:
    times = cells.numbers(column) if cells.kind(column) == "number" else cells.dates(column)
    _require(column, np.isnan(times), cells, "Every row needs its time.")
    return times


def _require(column: pd.Series, missing: np.ndarray, cells: Cells, fix: str) -> None:
    if missing.any():
        more = f", and in {missing.sum() - 1:,} more rows" if missing.sum() > 1 else ""
        raise BadInput(
            f"{cells.where}, row {column.index[missing.argmax()]}: {column.name} is missing{more}. {fix}"
        )


def _classes(column: pd.Series, cells: Cells) -> np.ndarray:
    """Each class in its commonest spelling."""
    labels = pd.Series(cells.labels(column), dtype=object)
    usual: dict[str, str] = {}
    spellings = {label: usual.setdefault(as_spoken(label), label) for label in labels.value_counts().index}
    if merged := [f"{odd} as {label}" for odd, label in spellings.items() if odd != label]:
        tell(f"In {column.name}, reading {', '.join(merged[:5])}{' and so on' * (len(merged) > 5)}.")
    return labels.map(spellings).to_numpy(object)


def _target(
    frame: pd.DataFrame, cells: Cells, names: list[str], config: Tabular
) -> tuple[pd.DataFrame, tasks.Target]:
    several = len(names) > 1
    if several and config.task == "classification":
        raise BadInput("Several columns in data.target make a regression. For classes, name one column.")
    numeric = several or config.task == "regression" or cells.kind(frame[names[0]]) == "number"
    numeric = numeric and names[0] not in getattr(config, "categorical", ())
    if numeric and config.task == "classification":
        numeric = as_text(frame[names[0]]).str.fullmatch(r"[-\d.,]*").all()
    columns = [cells.numbers(frame[name]) if numeric else _classes(frame[name], cells) for name in names]
    gaps = [np.isnan(values) if numeric else values == "" for values in columns]
    if not config.drop_unlabelled:
        for name, missing in zip(names, gaps, strict=True):
            _require(frame[name], missing, cells, "Fill it in, or set data.drop_unlabelled=true.")
    kept = ~np.any(gaps, axis=0)
    if not kept.any():
        raise BadInput(f"{cells.where} has no row with a value for {', '.join(names)}.")
    if not kept.all():
        tell(f"Leaving out the rows that have no target: {(~kept).sum():,}.")
    values = np.stack(columns, axis=1)[kept]
    return frame[kept], tasks.target(values, "regression" if several else config.task, names)
