"""One example a row."""

from __future__ import annotations

from pathlib import Path

from macml.configs.data_types import Table
from macml.runner.codec import features
from macml.runner.data.baselines import Baselines
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.data.splits import split
from macml.runner.data.tabular import labelled_table, recipes
from macml.runner.errors import BadInput


def load(config: Table, request: Request) -> Data:
    """Read a table with one example in each row, encode its columns, and split it into batches."""
    table = labelled_table.read(config, trained=request.encoding)
    for name in table.listed["features"]:
        if name in table.target_names:
            raise BadInput(f"{name} is the target, so it cannot be in data.features too.")
    parts = split(table.population, config)
    recipe = recipes.choose(table, config, parts.train, table.reserved, request.encoding)
    x = features.encode(table.frame, recipe)
    y = table.target.values
    return Data(
        Path(config.path).name,
        *batches_of_parts((x, y), parts, request),
        fingerprint=fingerprint(x[:], y) if config.format == 1 else fingerprint(*x.fingerprint_arrays(), y),
        description=table.description("table", features=recipe),
        num_outputs=table.target.size,
        train_targets=y[parts.train],
        baselines=Baselines(x, table.target, parts, table.times),
        ids=table.ids,
        lines=table.lines,
    )
