"""A table read by `pandas.read_csv` must give the model what the same file gave it in training."""

import io

import pandas as pd
import pytest

from macml.runner.codec.messages import BadInput
from macml.runner.codec.pandas_losses import NAN_TO_PANDAS, restore_labels
from macml.runner.codec.text_cells import labels


def folded(column):
    places, names = labels(column, fold=True)
    return names[places].tolist()


def read_both_ways(*cells):
    text = "\n".join(["row,fence", *(f"0,{cell}" for cell in cells)])
    as_written = folded(pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)["fence"])
    recipe = [{"name": "fence", "kind": "label", "categories": sorted(set(as_written))}]
    return folded(restore_labels(pd.read_csv(io.StringIO(text)), recipe)["fence"]), as_written


@pytest.mark.parametrize(
    "cells",
    [("NA", "wood"), ("None", "wood"), ("", "N/A", "wood"), ("NA", "NA"), ("007", "1.10", "None", "12")],
)
def test_labels_that_pandas_has_changed_are_put_back(cells):
    restored, as_written = read_both_ways(*cells)
    assert restored == as_written


@pytest.mark.parametrize("cells", [("NA", "None", "wood"), ("NA", "", "wood"), ("1.1", "1.10")])
def test_labels_that_pandas_has_merged_are_refused(cells):
    with pytest.raises(BadInput, match="keep_default_na=False"):
        read_both_ways(*cells)


def test_every_spelling_that_pandas_reads_as_nan_is_known():
    assert set(folded(pd.Series(sorted(pd._libs.parsers.STR_NA_VALUES)))) == NAN_TO_PANDAS
