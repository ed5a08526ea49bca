"""Text, from a column of a table or from a folder of .txt files a class."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from macml.configs.data_types import Text
from macml.runner.codec import tokens
from macml.runner.codec.description import Description
from macml.runner.codec.reading import Dialect, Notes, Reading, find_column
from macml.runner.codec.text_cells import as_text
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.disk.archives import is_archive
from macml.runner.data.disk.class_folders import list_classes
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.data.splits import Population, split
from macml.runner.data.tabular import labelled_table
from macml.runner.data.tabular.text_file import read_text
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell


def load(config: Text, request: Request) -> Data:
    """Read texts from a table or from class folders, turn them into tokens, and split them into batches."""
    path = Path(config.path)
    if config.length < 3:
        raise BadInput("data.length must be at least 3, since two tokens mark the start and the end.")
    held_out: dict[str, np.ndarray] = {}
    description: Description
    if path.is_dir() or is_archive(path):
        listing = list_classes(path, (".txt",), ".txt files")
        notes = Notes()
        texts = [read_text(Path(file), config.encoding, notes) for file in listing.paths]
        y = listing.labels
        size = len(listing.classes)
        held_out = dict(listing.rows)
        ids = listing.paths
        lines = None
        pool = held_out.pop("train")
        parts = split(Population(len(pool), labels=y[pool]), config, given=held_out)
        description = {"kind": "text", "task": "classification", "classes": listing.classes, "encoding": {}}
        if config.format > 1:
            description["format"] = config.format
            description["encoding"]["reading"] = Reading(Dialect(encoding=config.encoding)).to_json()
    else:
        table = labelled_table.read(config)
        name = _text_column(table, config)
        texts = as_text(table.frame[name]).tolist()
        y = table.target.values
        size = table.target.size
        if not any(texts):
            raise BadInput(f"The column {name} of {config.path} is empty. Name another with data.text.")
        if others := [each for each in table.frame.columns if each not in (name, *table.reserved)]:
            tell(f"Learning from the text of {name} alone, and leaving out the columns {', '.join(others)}.")
        parts = split(table.population, config)
        ids = table.ids
        lines = table.lines
        description = table.description("text", text=name)

    rules: tokens.Rules = "bert" if config.vocabulary else "words"
    if config.format == 1:
        rules = "format_1"
    if request.encoding:
        vocabulary = request.encoding["vocabulary"]
        rules = request.encoding.get("rules", "format_1")
    elif config.vocabulary:
        vocabulary = _read_vocabulary(Path(config.vocabulary))
    else:
        vocabulary = tokens.fit_vocabulary(
            (texts[row] for row in parts.train), config.vocabulary_size, config.lowercase, rules
        )
    tokenizer = tokens.Tokenizer(vocabulary, config.length, config.lowercase, rules)
    x = tokenizer.encode(texts)
    if tokenizer.cut:
        tell(
            f"{tokenizer.cut:,} of {len(texts):,} texts are cut to data.length, which is {config.length} tokens."
        )
    description["encoding"] |= {
        "vocabulary": vocabulary,
        "length": config.length,
        "lowercase": config.lowercase,
        "rules": rules,
    }
    return Data(
        path.name,
        *batches_of_parts((x, y), parts, request, {part: ((x, y), rows) for part, rows in held_out.items()}),
        fingerprint=fingerprint(x, y),
        description=description,
        num_outputs=size,
        train_targets=y[parts.train],
        facts={"vocabulary_size": len(vocabulary)},
        ids=ids,
        lines=lines,
        texts=texts,
    )


def _text_column(table: labelled_table.LabelledTable, config: Text) -> str:
    """Return the column that holds the text: `data.text`, or else the only likely one.

    Raise BadInput if that is unclear.
    """
    if config.text:
        return find_column(config.text, table.frame.columns, "data.text", config.path)
    others = [name for name in table.frame.columns if name not in table.reserved]
    wordy = [name for name in others if as_text(table.frame[name].head(500)).str.count(" ").mean() >= 2]
    if not others:
        raise BadInput(f"{config.path} has no column of text beside {', '.join(table.reserved)}.")
    candidates = wordy or others
    if len(candidates) != 1:
        raise BadInput(
            f"Name the column of {config.path} that holds the text with data.text: {', '.join(candidates)}."
        )
    return str(candidates[0])


def _read_vocabulary(path: Path) -> list[str]:
    """Return the tokens of a BERT `vocab.txt`, or raise BadInput if the special ones are missing."""
    vocabulary = read_text(path, None, Notes(())).replace("\r\n", "\n").removesuffix("\n").split("\n")
    if vocabulary[0] != "[PAD]" or not set(tokens.SPECIAL) <= set(vocabulary):
        raise BadInput(
            f"{path} must be a BERT vocab.txt: one token a line, [PAD] first, with [UNK], [CLS] and [SEP]."
        )
    return vocabulary
