"""How a table is read. Training decides it once, `inputs.json` keeps it, and prediction applies it."""

from __future__ import annotations

import dataclasses
import difflib
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from .messages import BadInput, tell
from .text_cells import clean

FORMAT = 3
_MOST_LINES = 200
Kind = Literal["number", "date", "clock", "label", "empty"]


@dataclass(frozen=True)
class Dialect:
    """What the user said about the file. `None` leaves it to be found."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    date_format: str | None = None
    sheet: str | None = None
    missing: list[str] | None = None


DIALECT_KEYS = tuple(each.name for each in dataclasses.fields(Dialect))


@dataclass(frozen=True)
class Column:
    """`None` stands for what the training file gave no sign of."""

    kind: Kind
    decimal: str | None = None
    unit: str | None = None
    """A currency's sign, or `%`."""
    date_order: str | None = None
    """`DMY`, `MDY` or `YMD`, for dates that do not begin with a whole year."""
    date_mark: str | None = None
    """What stood between their numbers."""
    last_year: int | None = None
    """The latest year that two digits can mean."""


@dataclass(frozen=True)
class Reading:
    said: Dialect = field(default_factory=Dialect)
    delimiter: str = ""
    decimal: str | None = None
    """The mark that the table as a whole pointed to."""
    unnamed: int = 0
    """The number of columns, if there was no header."""
    columns: dict[str, Column] = field(default_factory=dict)
    targets: dict[str, Column] = field(default_factory=dict)
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        if self.said.missing is None:  # As format 2 has it.
            del record["said"]["missing"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Reading:
        if record["format"] > FORMAT:
            raise BadInput(
                f"This run reads its table by format {record['format']}, from a later macml-train. Upgrade it."
            )
        typed: dict[str, Any] = {
            part: {name: Column(**column) for name, column in record[part].items()}
            for part in ("columns", "targets")
        }
        typed["said"] = Dialect(**record["said"])
        return cls(**record | typed)

    @classmethod
    def of_run(cls, encoding: dict[str, Any]) -> Reading:
        """From the `encoding` in `inputs.json`. Format 1 stored only the kinds and two of the keys."""
        if "reading" in encoding:
            return cls.from_json(encoding["reading"])
        said = Dialect(decimal=encoding.get("decimal"), date_format=encoding.get("date_format"))
        kinds = {step["name"]: Column(step["kind"]) for step in encoding.get("features", ())}
        return cls(said, columns=kinds, format=1)


class Notes:
    """Warnings about a table. Each is given once, and advises only `data.` keys that the command takes."""

    def __init__(self, keys: Collection[str] = DIALECT_KEYS, quiet: bool = False) -> None:
        self.keys, self._quiet = keys, quiet
        self.lines: list[str] = []

    def warn(self, line: str) -> None:
        if not self._quiet and line not in self.lines and len(self.lines) < _MOST_LINES:
            self.lines.append(line)
            tell(line)

    def advise(self, key: str, advice: str) -> str:
        return advice if key in self.keys else ""


def setting(key: str, value: str | Iterable[str]) -> str:
    """`data.KEY=VALUE`, as it must be typed to get through both the shell and Hydra."""

    def item(text: str) -> str:
        is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_]\w*|-?[1-9]\d*|\*+", text, re.I | re.A)
        return text if is_plain else '"{}"'.format(text.replace('"', '\\"'))

    return shlex.quote(
        f"data.{key}={item(value) if isinstance(value, str) else '[' + ','.join(map(item, value)) + ']'}"
    )


def loose(name: str) -> str:
    return re.sub(r"[\s_]+", " ", clean(name)).casefold()


def column_named(name: Any, columns: Iterable[str]) -> str | None:
    """The column of that name, whatever its case and spacing."""
    names = list(columns)
    if str(name) in names:
        return str(name)
    matches = [column for column in names if loose(column) == loose(str(name))]
    return matches[0] if len(matches) == 1 else None


def find_column(name: Any, columns: Iterable[str], key: str, where: str) -> str:
    names = list(columns)
    if (found := column_named(name, names)) is None:
        by_loose = {loose(column): column for column in names}
        close = difflib.get_close_matches(loose(str(name)), by_loose, n=1)
        choices = f" The choices are {', '.join(names)}." * (0 < len(names) <= 40)
        hint = f" Did you mean {by_loose[close[0]]}?" if close else choices
        raise BadInput(f"{key} is {name}, but {where} has no such column.{hint}")
    return found


def id_column(named: str | None, columns: Collection[str]) -> str | None:
    return next((name for name in (named, "id", "ID", "Id") if name in columns), None)
