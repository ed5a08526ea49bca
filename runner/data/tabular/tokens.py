"""Text to token numbers, by BERT's rules, with a vocabulary that is fitted or read from a `vocab.txt`."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
IDEOGRAPHS = "\u3400-\u9fff\uf900-\ufaff"
WORD = re.compile(rf"[^\W_{IDEOGRAPHS}]+|\S")


def words(text: str, lowercase: bool) -> list[str]:
    if lowercase:
        text = text.lower()
    if not text.isascii():
        dropped = ("Mn", "Cf") if lowercase else ("Cf",)
        text = unicodedata.normalize("NFD" if lowercase else "NFC", text)
        text = "".join(letter for letter in text if unicodedata.category(letter) not in dropped)
    return WORD.findall(text)


def fit_vocabulary(texts: Iterable[str], size: int, lowercase: bool) -> list[str]:
    counts = Counter(word for text in texts for word in words(text, lowercase))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    return [*SPECIAL, *ranked[: max(1, size - len(SPECIAL))]]


class Tokenizer:
    def __init__(self, vocabulary: Sequence[str], length: int, lowercase: bool) -> None:
        self._numbers = {token: number for number, token in enumerate(vocabulary)}
        self._length, self._lowercase = length, lowercase
        self._has_pieces = any(token.startswith("##") for token in vocabulary)
        self.cut = 0
        """How many texts were too long."""

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Rows of `[CLS] tokens [SEP]`, padded with 0."""
        first, last, room = self._numbers["[CLS]"], self._numbers["[SEP]"], self._length - 2
        result = np.zeros((len(texts), self._length), np.int32)
        for row, text in zip(result, texts, strict=True):
            numbers = [
                number for word in words(text, self._lowercase)[: room + 1] for number in self._pieces(word)
            ]
            self.cut += len(numbers) > room
            row[: min(len(numbers), room) + 2] = [first, *numbers[:room], last]
        return result

    def _pieces(self, word: str) -> list[int]:
        """WordPiece: the longest known start of the word, again and again."""
        if word in self._numbers:
            return [self._numbers[word]]
        unknown = [self._numbers["[UNK]"]]
        if not self._has_pieces or len(word) > 100:
            return unknown
        pieces: list[int] = []
        while word:
            prefix = "##" if pieces else ""
            end = next((end for end in range(len(word), 0, -1) if prefix + word[:end] in self._numbers), 0)
            if not end:
                return unknown
            pieces.append(self._numbers[prefix + word[:end]])
            word = word[end:]
        return pieces
