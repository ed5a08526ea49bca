"""The text of a file, gzipped or not: whole, or in pieces that end with a row."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from macml.runner.codec.reading import Notes
from macml.runner.errors import BadInput
from macml.runner.records.decoding import WESTERN, decode

LARGEST_UNPACKED = 4 << 30
PIECE_LETTERS = 2 << 20
_BLOCK = 1 << 20
_BEST_RATIO = 1032  # Of deflate.


class NeedsWhole(Exception):
    """Raised when a file must be read whole, since in pieces it might be read differently."""


def check_size(path: Path, unpacked: int) -> None:
    """Raise BadInput if a compressed table unpacks to more than the limit."""
    if unpacked >= LARGEST_UNPACKED:
        raise BadInput(f"{path} unpacks to over {LARGEST_UNPACKED >> 30} GB. Save the table as Parquet.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a file for reading bytes, through gzip if it is gzipped, and turn errors of reading into BadInput."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: Path, encoding: str | None = None, notes: Notes | None = None) -> str:
    """Return the whole text of a file, unpacked if it is gzipped, in the given or the detected encoding."""
    with _opened(path) as file:
        if isinstance(file, gzip.GzipFile) and path.stat().st_size * _BEST_RATIO >= LARGEST_UNPACKED:
            while file.read(_BLOCK):  # Counted and dropped, so that a refusal costs no memory.
                check_size(path, file.tell())
            file.seek(0)
        content = file.read()
    return _decoded(content, path, encoding, notes or Notes())[0]


def _decoded(content: bytes, path: Path, encoding: str | None, notes: Notes) -> tuple[str, str]:
    """Decode bytes and return the text with the name of its encoding. Warn if it was guessed to be Western."""
    fix = notes.advise("encoding", "Save it as UTF-8, or name its encoding with data.encoding.")
    text, found = decode(content, path, encoding, fix)
    if found == WESTERN and not encoding:
        advice = notes.advise("encoding", " If accents look wrong, set data.encoding, say to mac_roman.")
        notes.warn(f"Reading text that is not UTF-8 as {found}, which Excel on Windows writes.{advice}")
    return text, found


def _encoding_of(path: Path, notes: Notes) -> str:
    """Detect a file's encoding from its first lines that are not ASCII."""
    with _opened(path) as file:
        while block := file.read(_BLOCK):
            if not block.isascii():
                # In UTF-16 a line may end within a letter, and its byte order mark says all.
                is_wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                return _decoded(block[:4] if is_wide else block + file.readline(), path, None, notes)[1]
    return "utf-8"


def head(path: Path, encoding: str | None, letters: int) -> str:
    """Return the start of a file's text, which is enough to tell its layout.

    What cannot be decoded is named when the rows are read.
    """
    with _opened(path) as file:
        content = file.read(letters)
    try:
        return content.decode(encoding or _encoding_of(path, Notes(quiet=True)), "replace").removeprefix(
            "\ufeff"
        )
    except LookupError:
        return read_text(path, encoding)


def pieces(path: Path, encoding: str | None, notes: Notes, delimiter: str = "") -> Iterator[tuple[str, bool]]:
    """Yield a file's text in pieces that end with a line, each with whether it is the last.

    The last is no shorter than the others, so it holds a table's foot. Given the `delimiter`, no piece ends
    within a quoted cell.
    """
    with _opened(path) as file:
        try:
            lines = io.TextIOWrapper(file, encoding or _encoding_of(path, notes), newline="")
            text = _read_piece(lines, delimiter).removeprefix("\ufeff")
            while len(following := _read_piece(lines, delimiter)) >= PIECE_LETTERS:
                yield text, False
                text = following
        except (UnicodeError, LookupError):
            raise NeedsWhole from None
    yield text + following, True


def _read_piece(lines: IO[str], delimiter: str) -> str:
    """Read the next few megabytes of text, up to the end of a line that does not lie within a quoted cell."""
    texts = [lines.read(PIECE_LETTERS) + lines.readline()]
    cell = _open_cell(texts[0], delimiter)
    while cell and (line := lines.readline()):
        texts.append(line)
        if len(texts) > 10_000:
            raise NeedsWhole
        if '"' in line:
            cell = _open_cell(cell + line, delimiter)
    if texts[-1].endswith("\r") and "\r\r\n" in texts[0]:  # Half of a line's end.
        texts.append(lines.readline())
    return "".join(texts)


def _open_cell(text: str, delimiter: str) -> str:
    """Return the unclosed quoted cell that the text ends in, or "" if there is none."""
    if not delimiter.strip(" ") or '"' not in text:
        return ""
    cells = re.finditer(rf'(?<![^{re.escape(delimiter)}\r\n]) *"[^"]*(?:""[^"]*)*("|\Z)', text)
    return next((cell[0] for cell in cells if not cell[1]), "")
