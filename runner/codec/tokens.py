"""Text to token numbers, with a vocabulary that is fitted or read from BERT's `vocab.txt`."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .description import Rules

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
IDEOGRAPHS = "\u3400-\u9fff\uf900-\ufaff"
WORD = re.compile(rf"[^\W_{IDEOGRAPHS}]+|\S")


@functools.cache
def _word_with_marks() -> re.Pattern[str]:
    """Return the pattern of a word that includes combining marks.

    The vowel signs of Indian scripts are such marks, which Python does not count as letters.
    """
    marks = "".join(letter for letter in map(chr, range(0x12000)) if unicodedata.category(letter)[0] == "M")
    return re.compile(rf"(?:[^\W_{IDEOGRAPHS}][{marks}]*)+|\S")


def words(text: str, lowercase: bool, rules: Rules = "words") -> list[str]:
    """Cut a text into words and punctuation marks. With `lowercase`, its accents are dropped too."""
    if lowercase:
        text = text.lower()
    if text.isascii():
        return WORD.findall(text)
    text = unicodedata.normalize("NFD" if lowercase else "NFC", text)
    # BERT drops every mark that takes no room, vowels included. For our own vocabulary only accents go.
    dropped = ("Mn", "Cf") if lowercase and rules != "words" else ("Cf",)
    text = "".join(letter for letter in text if unicodedata.category(letter) not in dropped)
    if lowercase and rules == "words":
        text = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f\ufe0f]", "", text))
    return (WORD if rules == "format_1" else _word_with_marks()).findall(text)


def fit_vocabulary(texts: Iterable[str], size: int, lowercase: bool, rules: Rules = "words") -> list[str]:
    """Return the special tokens and then the commonest words of the texts, `size` tokens at most."""
    counts = Counter(word for text in texts for word in words(text, lowercase, rules))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    return [*SPECIAL, *ranked[: max(1, size - len(SPECIAL))]]


class Tokenizer:
    """Turns texts into rows of token numbers of one length, by whole words or by BERT's word pieces."""

    def __init__(
        self, vocabulary: Sequence[str], length: int, lowercase: bool, rules: Rules = "words"
    ) -> None:
        """Index the vocabulary, and set up word pieces if it has any."""
        self._numbers = {token: number for number, token in enumerate(vocabulary)}
        self._length = length
        self._lowercase = lowercase
        self._rules = rules
        has_pieces = any(token.startswith("##") for token in vocabulary)
        self._pieces = _word_pieces(self._numbers) if has_pieces else None
        self.cut = 0
        """How many texts were too long."""

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Return a row of token numbers for each text: `[CLS] tokens [SEP]`, cut to length or padded with 0."""
        unknown, first, last = (self._numbers[token] for token in SPECIAL[1:])
        result = np.zeros((len(texts), self._length), np.int32)
        room = self._length - 2
        for row, text in zip(result, texts, strict=True):
            found = words(text, self._lowercase, self._rules)[: room + 1]
            if self._pieces is None:
                numbers = [self._numbers.get(word, unknown) for word in found]
            else:
                numbers = list(self._pieces.encode(" ".join(found)).ids)
            if len(numbers) > room:
                self.cut += 1
            row[: min(len(numbers), room) + 2] = [first, *numbers[:room], last]
        return result


def _word_pieces(numbers: dict[str, int]) -> Any:
    """Return a WordPiece tokenizer of the `tokenizers` library for this vocabulary."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # A step that 1.0 added.
