"""How a table is read. Training decides it once, `inputs.json` keeps it, and prediction applies it."""

from __future__ import annotations

import dataclasses
import difflib
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from .description import Encoding, Kind
from .messages import BadInput, tell
from .text_cells import clean

FORMAT = 4
ID_NAMES = ("id", "ID", "Id")
"""The columns whose cells name a row in the answers, unless `data.id` names another."""
_MOST_LINES = 200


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
    """How one column is read. `None` stands for what the training file gave no sign of."""

    kind: Kind
    decimal: str | None = None
    unit: str | None = None
    """A currency's sign, or `%`."""
    date_order: str | None = None
    """`DMY`, `MDY` or `YMD`, for dates that do not begin with a whole year."""
    date_mark: str | None = None
    """The character that stood between the numbers of such dates."""
    last_year: int | None = None
    """The latest year that two digits can mean."""
    measure: str | None = None
    """Any other unit that stood beside each number, such as `kg` or `kr`."""
    dash_is_zero: bool = False
    """Whether a dash alone is the zero of accounts, and not a missing value."""


@dataclass(frozen=True)
class Reading:
    """How a whole table was read in training: what the user said, what was detected, and each column."""

    said: Dialect = field(default_factory=Dialect)
    delimiter: str = ""
    decimal: str | None = None
    """The mark that the table as a whole pointed to."""
    unnamed: int = 0
    """The number of columns, if there was no header."""
    columns: dict[str, Column] = field(default_factory=dict)
    targets: dict[str, Column] = field(default_factory=dict)
    format: int = FORMAT
    subheaders: list[dict[str, str]] = field(default_factory=list)
    """The rows below the header that were left out, such as a row of units."""

    def to_json(self) -> dict[str, Any]:
        """Return this record as `inputs.json` stores it."""
        record = dataclasses.asdict(self)
        if self.said.missing is None:  # As format 2 has it.
            del record["said"]["missing"]
        if self.format < 4:  # The release that wrote such a run can still open it.
            del record["subheaders"]
            for column in (*record["columns"].values(), *record["targets"].values()):
                del column["measure"], column["dash_is_zero"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Reading:
        """Rebuild the record that `to_json` stored, or raise BadInput if a later release wrote it."""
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
    def of_run(cls, encoding: Encoding) -> Reading:
        """Return how a run read its table, from the `encoding` in `inputs.json`.

        Format 1 stored only the kinds and two of the keys.
        """
        if "reading" in encoding:
            return cls.from_json(encoding["reading"])
        said = Dialect(decimal=encoding.get("decimal"), date_format=encoding.get("date_format"))
        kinds = {step["name"]: Column(step["kind"]) for step in encoding.get("features", ())}
        return cls(said, columns=kinds, format=1)


class Notes:
    """Warnings about a table. Each is given once, and advises only `data.` keys that the command takes."""

    def __init__(self, keys: Collection[str] = DIALECT_KEYS, quiet: bool = False) -> None:
        """Start with no warnings. Advice may name only `keys`, and with `quiet` nothing is shown."""
        self.keys = keys
        self._quiet = quiet
        self.lines: list[str] = []

    def warn(self, line: str) -> None:
        """Show the user a warning, unless it has been shown before or there have been too many."""
        if not self._quiet and line not in self.lines and len(self.lines) < _MOST_LINES:
            self.lines.append(line)
            tell(line)

    def advise(self, key: str, advice: str) -> str:
        """Return `advice` if the running command takes the `data.` key that it is about, or else ""."""
        return advice if key in self.keys else ""


def setting(key: str, value: str | Iterable[str]) -> str:
    """Return `data.KEY=VALUE`, quoted as it must be typed to get through both the shell and Hydra."""

    def item(text: str) -> str:
        """Quote one value for Hydra, unless Hydra would read it as it stands."""
        is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_]\w*|-?[1-9]\d*|\*+", text, re.I | re.A)
        return text if is_plain else '"{}"'.format(text.replace('"', '\\"'))

    written = item(value) if isinstance(value, str) else f"[{','.join(map(item, value))}]"
    return shlex.quote(f"data.{key}={written}")


def loose_name(name: str) -> str:
    """Return a column's name in lower case with single spaces for underscores, so that near spellings compare equal."""
    return re.sub(r"[\s_]+", " ", clean(name)).casefold()


def column_named(name: Any, columns: Iterable[str]) -> str | None:
    """Return the one column of that name, whatever its case and spacing, or None."""
    names = list(columns)
    if str(name) in names:
        return str(name)
    matches = [column for column in names if loose_name(column) == loose_name(str(name))]
    return matches[0] if len(matches) == 1 else None


def find_column(name: Any, columns: Iterable[str], key: str, where: str) -> str:
    """Return the column of that name, whatever its case and spacing, or raise a BadInput that suggests another."""
    names = list(columns)
    if (found := column_named(name, names)) is None:
        by_loose = {loose_name(column): column for column in names}
        close = difflib.get_close_matches(loose_name(str(name)), by_loose, n=1)
        choices = f" The choices are {', '.join(names)}." if 0 < len(names) <= 40 else ""
        hint = f" Did you mean {by_loose[close[0]]}?" if close else choices
        raise BadInput(f"{key} is {name}, but {where} has no such column.{hint}")
    return found


def id_column(named: str | None, columns: Collection[str]) -> str | None:
    """Return the column that names each row: the given one, or else one called "id", or None."""
    return next((name for name in (named, *ID_NAMES) if name in columns), None)
