"""Reads a pasted log: undoes what terminals, notebooks and forums do to it, and finds a loss that explodes."""

from __future__ import annotations

import html
import itertools
import math
import re

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The escape itself is often lost in a paste, or spelt out.
_PASTED_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|\ufffd|␛)\[[0-9;?]*[A-Za-z]|\[\d+(?:;\d+)*m")
_MARGIN = re.compile(r'^[ \t]*(?:(?:>[ \t]?)+|[│|][ \t]?|"(?=.*",?$))', re.MULTILINE)
_LOG_LINE = re.compile(
    r"\d{4}-\d\d-\d\d|[IWEF]\d{4} |Traceback|File \"|Epoch \d|WARNING|[\w.]+(Error|Exception):"
)
_DIGITS = str.maketrans("", "", "0123456789")
_NARROWEST_WRAP = 30
_MOST_CHARACTERS = 1 << 20


def readings(log: str) -> list[str]:
    """Return a pasted log without colours and margins, in up to three versions: as it stands, and with
    wrapped lines joined in two ways.
    """
    text = html.unescape(_PASTED_COLOUR.sub("", log)).replace("\xa0", " ").replace("’", "'").replace("‘", "'")  # noqa: RUF001
    lines = _without_repeats(_MARGIN.sub("", text).splitlines())
    plain = "\n".join(lines)
    if len(plain) > _MOST_CHARACTERS:
        return [f"{plain[: _MOST_CHARACTERS // 2]}\n{plain[-_MOST_CHARACTERS // 2 :]}"]
    return [plain, _unwrapped(lines, between_words=True), _unwrapped(lines, between_words=False)]


def _without_repeats(lines: list[str]) -> list[str]:
    """Keep only the first five of the lines that differ only in their digits."""
    counts: dict[str, int] = {}
    kept = []
    for line in lines:
        pattern = line.translate(_DIGITS)
        counts[pattern] = counts.get(pattern, 0) + 1
        if counts[pattern] <= 5:
            kept.append(line)
    return kept


def _unwrapped(lines: list[str], between_words: bool) -> str:
    """Join lines that a terminal seems to have wrapped, with a space if it wrapped `between_words`."""
    pieces = lines[:1]
    for before, line in itertools.pairwise(lines):
        first_word = (line.split() or [""])[0]
        if len(before) + len(first_word) < _NARROWEST_WRAP or not line.strip() or _LOG_LINE.match(line):
            pieces += ["\n", line]
        elif between_words:
            pieces[-1:] = [pieces[-1].rstrip(), " ", line.lstrip()]
        else:
            pieces.append(line)
    return "".join(pieces)


_LIBRARY = r"(?:tensorflow|keras|tf_keras|mlx|keras_mlx)"
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|Fatal Python error")
# A module's own code runs only while it is imported. IPython gives such a frame no name.
_MODULE_FRAME = re.compile(
    rf"-packages[/\\]{_LIBRARY}[/\\]\S*\.py(?:\"?(?:, line \d+,?|:\d+,)? in <module>|:\d+[ \t]*$)",
    re.MULTILINE,
)
# A compiled module has no frame, so the error comes straight after the statement.
_LAST_STATEMENT = re.compile(
    rf"^\s+(?:import|from) {_LIBRARY}\b.*\n(?:[ ~^]+\n)?(?:Import|Runtime|OS|System)Error: (?!cannot import name)",
    re.MULTILINE,
)


def traceback_of_import(log: str) -> str | None:
    """Return the log's last traceback if it arose inside the import of TensorFlow, Keras or MLX, or else None."""
    last = _TRACEBACK.split(log)[-1]
    return last if _MODULE_FRAME.search(last) or _LAST_STATEMENT.search(last) else None


_NEW_FIT_OR_LOSS = re.compile(
    r"Epoch 1/|(?<!\w)(?:train(?:ing)?_)?loss['\"]?(?: ?[:=] ?| (?=nan|inf))(?:tensor\()?"
    r"(-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan\b|inf\b))",
    re.IGNORECASE,
)
_OTHER_LOSS_IS_NAN = re.compile(r"\b(\w+_loss)['\"]? ?[:=] ?(-?(?:nan|inf))\b", re.IGNORECASE)
_RISE = 10
FROM_THE_START = "from its first value on"


def explosion(log: str) -> str | None:
    """Return a sentence if a loss in the log is NaN or infinite, or grows to ten times what it began with.

    A smaller rise does not count, since a small loss may jump about.
    """
    log = _PASTED_COLOUR.sub("", log)
    first = lowest = None
    for found in _NEW_FIT_OR_LOSS.finditer(log):
        loss = float(found[1]) if found[1] else None
        if loss is not None and first is None and not math.isfinite(loss):
            return f"the loss is {loss:g} {FROM_THE_START}"
        if loss is None or first is None or lowest is None:
            first = lowest = loss
        elif not math.isfinite(loss) or (first > 0 and loss > _RISE * first):
            return f"the loss falls to {lowest:g}, and then rises to {loss:g}"
        else:
            lowest = min(lowest, loss)
    other = _OTHER_LOSS_IS_NAN.search(log)
    return f"{other[1]} is {other[2]}" if other else None


_TROUBLE = re.compile(
    r"Traceback \(most|^[EF]\d{4} |\d: [EF] |^zsh: |\b(?:error|fatal|exception|panic|crash(?:ed)?|terminated)\b(?!_)"
    r"(?![:=] ?\d)|KeyboardInterrupt|Lock blocking|exit (?:code|status) -?[1-9]|[:=] ?nan\b",
    re.IGNORECASE | re.MULTILINE,
)
_STALLED_EPOCHS = 3


def shows_trouble(log: str) -> bool:
    """Return whether a log has the look of a failure: words of an error, or a loss that never moves."""
    log = _PASTED_COLOUR.sub("", log)
    losses = [loss for loss in _NEW_FIT_OR_LOSS.findall(log) if loss]
    if len(losses) >= _STALLED_EPOCHS and len(set(losses)) == 1:
        return True
    return _TROUBLE.search(log) is not None
