"""The compiled splitting of CSV text, against the csv module, `float` and the patterns."""

import csv
import io
import re
from decimal import Decimal, localcontext

import numpy as np
import pandas as pd
import pytest

from gmexp._core.features.grid import Grid, Spelling
from gmexp.formats import read_data
from gmexp.formats.tabular.cells import decimal_marks
from gmexp.formats.tabular.csv_file import WHOLE


def scrambles(pieces, count, longest):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(pieces, rng.integers(longest))) for _ in range(count)]


def numbers_of(texts, mark="."):
    grid = Grid("".join(f"{text}\n" for text in texts), ord(";"))
    return grid.numbers(0, np.arange(len(texts)), ord(mark))


@pytest.mark.parametrize("separator", ", ")
def test_cells_are_those_of_the_csv_module(separator):
    for text in scrambles([*'a,,"" \n\né\t\u00a0', "12345678"], 500, 25):
        rows = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
        grid = Grid(text, ord(separator))
        assert grid.widths.tolist() == list(map(len, rows))
        filled = [[k + 1 for k, cell in enumerate(row) if cell.strip()] for row in rows]
        assert grid.extents().tolist() == [max(row, default=0) for row in filled]
        for k in range(3):
            codes, texts = grid.distinct(k, np.arange(len(rows)), len(rows))
            column = ["".join(row[k : k + 1]) for row in rows]
            assert [texts[code] for code in codes] == column
            assert texts == list(dict.fromkeys(column))


def test_long_files_keep_their_cells_whether_or_not_rows_have_one_width():
    rows = np.reshape(scrambles(["a", "é", "1234567"], 3300, 5), (-1, 3)).tolist()
    rows[300].append("more")
    grid = Grid("".join(",".join(row) + "\n" for row in rows), ord(","))
    for k in range(4):
        codes, texts = grid.distinct(k, np.arange(len(rows)), len(rows))
        assert [texts[code] for code in codes] == ["".join(row[k : k + 1]) for row in rows]


def test_numbers_are_rounded_as_float_rounds_them():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=5000) * 10.0 ** rng.integers(-30, 30, 5000)).tolist()
    with localcontext(prec=100):  # next to the midpoint of two doubles, where rounding twice errs
        close = [f"{(Decimal(x) + Decimal(np.nextafter(x, 0))) / 2:.18e}" for x in values]
    texts = [*(f"{x:.{k}e}" for k in (3, 16, 25) for x in values), *close, "5e-324", "1e-999"]
    assert numbers_of(texts)[0].tolist() == list(map(float, texts))
    assert not numbers_of(["1e999", "1e" + "9" * 30])[1].any()


@pytest.mark.parametrize("mark", ".,")
def test_spellings_agree_with_the_patterns(mark):
    texts = scrambles([*"0012-+e", mark, mark], 5000, 8)
    for text, value, spelling in zip(texts, *numbers_of(texts, mark), strict=True):
        marks = decimal_marks(text)
        if mark not in marks or re.match(r"[-+]?0\d", text):
            assert not spelling and np.isnan(value)
        elif np.isfinite(expected := float(text.replace(",", "."))):
            assert value == expected
            assert bool(spelling & Spelling.WHOLE) == bool(WHOLE.fullmatch(text))
            assert bool(spelling & Spelling.EVIDENT) == (marks == mark)


def test_runs_of_digits_of_every_length_are_read_again_alike():
    run = "98765432109876543210987"
    texts = [f"{s}{run[:a]}.{run[:b]}" for s in "+-" for a in range(1, 16) for b in range(23)] * 2
    assert numbers_of(texts)[0].tolist() == list(map(float, texts))
    broken = [f"{run[:k]}{odd}{run[:k]}" for k in range(12) for odd in "/:\0\x7fé\u0663"]
    assert not numbers_of(broken)[1].any()


def test_long_texts_keep_their_values_and_the_type_that_pandas_gives(tmp_path):
    towns = ["Leeds", 'St "A" Albans', None, "York, North", "York, Norte"] * 1100
    pd.DataFrame({"town": towns, "n": 1}).to_csv(path := tmp_path / "rows.csv", index=False)
    found, expected = read_data(path)["town"], pd.read_csv(path)["town"]
    assert found.dtype == expected.dtype and found.fillna("").equals(expected.fillna(""))


def test_a_long_column_of_distinct_labels(tmp_path):
    names = [f"person {k}" for k in range(1000)]
    (path := tmp_path / "rows.csv").write_text("name,n\n" + "".join(f"{v},1\n" for v in names))
    assert read_data(path)["name"].tolist() == names


def test_a_clean_column_of_numbers_makes_no_string_for_each_cell(tmp_path, monkeypatch):
    monkeypatch.setattr("gmexp.formats.tabular.cells.Cells._distinct", property())
    (path := tmp_path / "rows.csv").write_text("n,x\n1,0.5\n2,NA\n7,-99\n4,2.25\n")
    frame = read_data(path, missing=["NA", -99])
    assert frame["n"].tolist() == [1, 2, 7, 4] and frame["n"].dtype == np.int64
    np.testing.assert_array_equal(frame["x"], [0.5, np.nan, np.nan, 2.25])
