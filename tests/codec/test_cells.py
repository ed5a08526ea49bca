from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pytest

from macml.runner.codec.cells import Cells
from macml.runner.codec.reading import Dialect, Notes
from macml.runner.errors import BadInput


def read(cells, delimiter=",", **said):
    column = pd.Series(cells, name="c")
    return Cells.of(column.to_frame(), "file", Dialect(**said), delimiter, Notes()).read(column)


def moment(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "(12.50)", "\u22123", "1e3", "NA", "+.5"], [1234.5, -12.5, -3, 1000, np.nan, 0.5]),
        (["1.234,5 €", "1 234,00 €", "12,50- €", "-3 EUR"], [1234.5, 1234, -12.5, -3]),
        (["$1,200.00", "-$5", "$-6", "($7.00)", "$(8.00)"], [1200, -5, -6, -7, -8]),
        (["1'234.5", '="12"', "1,00,000.5", "12%", "1e-2"], [1234.5, 12, 100000.5, 0.12, 0.01]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    np.testing.assert_allclose(read(cells)[1], values)


@pytest.mark.parametrize(
    "cells",
    [
        ["5'11\"", "6'1\"", "5'4\""],
        ["1 4", "2 7", "12 3"],
        ["$100", "€100", "¥100"],
        ["2-", "2", "1-", "3", "1"],
        ["1.2.11", "1.3.10", "2.10.12"],
        ["12-45-67", "33-87-41", "52-61-99"],
        ["01234", "20095", "00501"],
    ],
    ids=lambda cells: cells[0],
)
def test_what_is_not_plainly_a_number_or_a_date_stays_text(cells, capsys):
    how, values = read(cells)
    assert (how.kind, list(values)) == ("label", cells)
    assert "Reading c as text, since" in capsys.readouterr().err


def test_a_column_that_only_looks_numeric_is_named(capsys):
    read(["$100", "€100", "¥100"])
    assert "Reading c as text, since it mixes $ and ¥ and €" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["13/03/50", "01/02/99", "05/05/04"], (1950, 3, 13)),
        (["13/03/36", "01/02/41", "05/05/75"], (1936, 3, 13)),
        (["03/04/24", "03/25/24"], (2024, 3, 4)),
        (["03.04.2024", "05.06.2024"], (2024, 4, 3)),
        (["3/25/2024 1:05 PM"], (2024, 3, 25, 13, 5)),
        (["2024-03-25T13:05:00+01:00"], (2024, 3, 25, 12, 5)),
        (["Monday, March 4th, 2024"], (2024, 3, 4)),
        (["4 Sept 2024 12:10 am"], (2024, 9, 4, 0, 10)),
        (["1949-01", "1949-02"], (1949, 1, 1)),
    ],
    ids=str,
)
def test_dates_as_people_write_them(cells, first):
    assert read(cells)[1][0] == moment(*first)


def test_a_date_that_stands_for_never_is_missing(capsys):
    np.testing.assert_array_equal(read(["2024-03-10", "9999-12-31"])[1], [moment(2024, 3, 10), np.nan])
    assert "'9999-12-31' in row 1 names no real day" in capsys.readouterr().err


def test_clock_times_are_seconds_since_midnight():
    how, values = read(["11:37", "6:05 pm", "00:00:30"])
    assert (how.kind, values.tolist()) == ("clock", [11 * 3600 + 37 * 60, 18 * 3600 + 300, 30])


@pytest.mark.parametrize(
    ("cells", "key", "said", "first"),
    [
        (["1.234", "2.500"], "decimal", ",", 1234),
        (["01/02/2024"], "date_format", "%d/%m/%Y", moment(2024, 2, 1)),
        (["24-03-10", "24-04-28"], "date_format", "%y-%m-%d", moment(2024, 3, 10)),
    ],
)
def test_what_has_two_readings_needs_a_key(cells, key, said, first):
    with pytest.raises(BadInput, match=rf"row 0, column c: .*data\.{key}"):
        read(cells, ";")
    assert read(cells, ";", **{key: said})[1][0] == first
