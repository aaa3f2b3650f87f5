"""Convert a spreadsheet's text to and from labels or numbers. Each distinct text is read once."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.types import Floats, Label
from gmexp._core.features.grid import Grid, Spelling

MISSING_MARKS = frozenset({"na", "n/a", "nan", "#n/a", "<na>", "null", "?"})
FEW = 500  # distinct texts, which a table in the first-level cache can tell apart
MOST_MARKS = 20  # spellings of a missing cell, in a column that is read without its texts
_REAL, _MARKED, _EVIDENT = map(int, (Spelling.REAL, Spelling.MARKED, Spelling.EVIDENT))
_FORMULA = re.compile(r"'*(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")
_SPACING = "[ '\u2019\u00a0\u2009\u202f]"
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d[\d:.+Z-]*)?", re.ASCII)
_DURATION = re.compile(r"-?\d+ [a-z]+(?:,? \+?[\d:.]+)?|\d+:\d\d:[\d.]+", re.ASCII)
NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{other}]|{_SPACING})\d{{3}})+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_NUMBER = re.compile("|".join(pattern.pattern for pattern in NUMBERS.values()), re.ASCII)


class Cells:
    """Some rows of a column: cell `k` is `texts[codes[k]]`. Those are found on first use."""

    def __init__(self, grid: Grid, column: int, rows: np.ndarray) -> None:
        self._grid, self._column, self._rows = grid, column, rows
        self._parsed: dict[str, tuple[Floats, np.ndarray]] = {}

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[str]]:
        find, n = partial(self._grid.distinct, self._column, self._rows), len(self._rows)
        codes, texts = find(FEW)
        return (codes, texts) if len(codes) == n else find(n)

    @property
    def codes(self) -> np.ndarray:
        return self._distinct[0]

    @property
    def texts(self) -> list[str]:
        return self._distinct[1]

    def text(self, k: int) -> str:
        return self._grid.texts([self._column], self._rows[k])[0]

    def first_texts(self, count: int) -> list[str]:
        """`texts[:count]`, without making a string of every number in a long column."""
        if "_distinct" in vars(self):
            return self.texts[:count]
        return self._grid.distinct(self._column, self._rows, count)[1]

    def among(self, kept: np.ndarray | slice) -> "Cells":
        return Cells(self._grid, self._column, self._rows[kept])

    def numbers(
        self, marks: Iterable[str], is_missing: Callable[[str], bool], suspects: Collection[float]
    ) -> tuple[Floats, bool] | None:
        """A column of plain numbers and missing cells, and whether the numbers are all whole.

        Otherwise None, and also if its decimal mark, one of `marks`, might separate thousands.
        `is_missing` is asked about the cells that are not plain, or whose values are `suspects`.
        """
        if len(self._rows) and not (is_number(first := self.text(0)) or is_missing(first)):
            return None
        for mark in marks:
            if mark not in self._parsed:
                self._parsed[mark] = self._grid.numbers(self._column, self._rows, ord(mark))
            values, spellings = self._parsed[mark]
            if suspects:
                odd = np.isin(values, list(suspects))
                values, spellings = np.where(odd, np.nan, values), spellings * ~odd
            shown = int(np.bitwise_or.reduce(spellings))
            if not shown or (shown & _MARKED and not shown & _EVIDENT):
                continue
            clean = 0 not in spellings.tobytes()
            others = [] if clean else self.among(spellings == 0).first_texts(MOST_MARKS)
            if len(others) < MOST_MARKS and all(map(is_missing, others)):
                return values, not shown & _REAL
        return None


class Matcher:
    """Finds the known texts that a cell may stand for, by ever looser comparisons."""

    def __init__(self, known: Collection[str], by_value: bool = False) -> None:
        """`by_value` lets `1`, `1.0` and `01` find each other, as a spreadsheet rewrites them."""
        keys: list[Callable[[str], object]] = [str, str.strip, folded]
        keys += [_value] if by_value else [_as_identifier, folded]
        self._known, self._keys = known, keys if known else []
        self._tiers: dict[int, dict[object, list[str]]] = {}

    def candidates(self, text: str) -> tuple[int, tuple[str, ...]]:
        """The index of the strictest comparison that matches `text`, and the texts it matches."""
        for looseness, key in enumerate(self._keys):
            if looseness not in self._tiers:
                groups = self._tiers[looseness] = defaultdict(list)
                for known in self._known:  # the fifth comparison is with R's names for them
                    groups[_as_r_name(known) if looseness == 4 else key(known)].append(known)
            if found := self._tiers[looseness].get(key(text)):
                return looseness, tuple(found)
        return len(self._keys), ()


class Missing:
    """The marks of a missing cell, in any letter case, and for a number in any spelling."""

    def __init__(self, marks: object, decimal: str | None) -> None:
        """`marks` is one text or number, several, or None for `MISSING_MARKS`."""
        self.given, self._decimal = marks is not None, decimal
        marks = MISSING_MARKS if marks is None else marks
        many = marks if isinstance(marks, Iterable) and not isinstance(marks, str) else [marks]
        self._texts = {"", *(folded(str(mark)) for mark in many)}
        self.numbers: set[float] = set()
        numeric = self._texts - MISSING_MARKS - {""}
        self.readings = {x for text in numeric for x in _readings(text, None)}
        for text in numeric:
            values = _readings(text, decimal if "," in text else ".")
            if len(values) == 1:
                self.numbers |= values

    def __contains__(self, text: str) -> bool:
        """A number with two readings, such as 999.000, is left until its column has been read."""
        text = text.strip()
        if (text.lower() if text.isascii() and "  " not in text else folded(text)) in self._texts:
            return True
        values = _readings(text, self._decimal) if self.numbers else set()
        return bool(values) and values <= self.numbers

    def stripped(self, texts: list[str]) -> list[str | None]:
        """Each text without its outer white space, or None if it is missing."""
        texts = list(map(str.strip, texts))
        joined, longest = "".join(texts), max(map(len, self._texts))
        if self.numbers or "  " in joined or not joined.isascii():
            return [None if text in self else text for text in texts]
        if min(map(len, texts), default=0) > longest:
            return [*texts]
        return [None if len(t) <= longest and t.lower() in self._texts else t for t in texts]


def by_text(labels: Iterable[Label]) -> dict[str, Label]:
    """A dict from each label's `str` to the label, or from its `repr` if two would collide."""
    labels = list(labels)
    plain = {str(label): label for label in labels}
    return plain if len(plain) == len(labels) else {repr(label): label for label in labels}


def folded(text: str) -> str:
    """`text` with its case, white space and Unicode forms normalised, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def escaped(text: str) -> str:
    """`text`, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not decimal_marks(text) else text


def unescaped(text: str) -> str:
    """Undo `escaped`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def decimal_marks(text: str) -> str:
    """The decimal marks under which this is a number: both for `12` and `1,234`."""
    return "".join(mark for mark, pattern in NUMBERS.items() if pattern.fullmatch(text))


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def normalise_number(text: str) -> str:
    """A number with full-width digits, or an accountant's `(5)` or `5-`, in the usual spelling."""
    if text.isascii() and not text.endswith((")", "-")):
        return text
    narrow = text.translate(_NARROW)
    return re.sub(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", r"-\1\2", narrow)


def plain_numbers(texts: list[str | None]) -> np.ndarray | None:
    """The floats of a column with plain decimal points or no mark, quickly; otherwise None."""
    joined = "".join(filter(None, texts))
    evident = "." not in joined or any(decimal_marks(text or "") == "." for text in texts[:100])
    if evident and not re.search(r"[^0-9.eE+-]", joined):
        with suppress(ValueError):
            values = np.array([float(text or "nan") for text in texts], np.float64)
            return None if np.isinf(values).any() else values
    return None


def number(text: str, mark: str) -> float:
    """The value of a text that `NUMBERS[mark]` matches."""
    return float(text.translate(_PLAIN[mark]))


_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_PLAIN = {
    mark: str.maketrans(f"{mark}\u2212", ".-", other + _SPACING[1:-1])
    for mark, other in (".,", ",.")
}


def _readings(text: str, decimal: str | None) -> set[float]:
    """What a number may mean: `1,234` has two readings, unless the `decimal` mark is known."""
    text = normalise_number(text)
    return {number(text, mark) for mark in decimal or NUMBERS if NUMBERS[mark].fullmatch(text)}


def _value(text: str) -> object:
    marks = decimal_marks(text := text.strip())
    values = {number(text, mark) for mark in marks}
    exact = len(values) == 1 and abs(min(values)) < 2**53
    return min(values) if exact else _time(text) or folded(text)


def _time(text: str) -> tuple[object] | None:
    """An ISO date or a duration, which Python, NumPy and pandas each spell in their own way."""
    with suppress(ValueError, OverflowError):
        if _MOMENT.fullmatch(text):
            return (pd.Timestamp(text),)
        if _DURATION.fullmatch(text) and re.search("day|hour|minute|second|:", text):
            return (pd.Timedelta(text),)
    return None


def _as_identifier(text: str) -> object:
    """R and databases turn a heading's spaces into dots or underscores. NumPy puts `#` first."""
    return _time(text) or re.sub(r"^# |[ ._]", "", folded(text))


def _as_r_name(text: str) -> str:
    """As R's `read.csv` renames a column: `2nd dose (mg)` becomes `X2nd.dose..mg.`."""
    return re.sub(r"\W", ".", folded(text if text[:1].isalpha() else f"X{text}"))


def vector(text: str) -> np.ndarray | None:
    """The finite numbers in a text such as `[1.5, 2]`, or None if it holds anything else."""
    try:
        values = np.array([float(part) for part in text.strip().strip("[]").split(",")])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None
