"""Data frames to and from CSV files. A model's names and states settle what the text means."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.errors import DataError, listing, warn
from gmexp._base.types import Floats, Label
from gmexp.data.frames import frame_of
from gmexp.data.labels import Labels
from gmexp.formats.disk import FilePath, suffix, write_atomically
from gmexp.formats.text import misspellings, shown
from gmexp.models.protocol import Model, describe

from .cells import (
    NUMBERS,
    Cells,
    Matcher,
    Missing,
    by_text,
    decimal_marks,
    escaped,
    folded,
    is_number,
    normalise_number,
    number,
    plain_numbers,
    unescaped,
    vector,
)
from .doubts import check_rows
from .sheet import WORKBOOKS, Sheet, empty_row

INFINITIES = {"inf": np.inf, "-inf": -np.inf}  # as `write_data` spells them
_NEEDS_QUOTES = re.compile('^[ \ufeff]|[,;|\t"\r\n\x1a]')
WHOLE = re.compile(r"(0|[-+]?[1-9]\d{0,17})(?:[.,]0{1,2})?", re.ASCII)


class Kind(Enum):
    """What a column holds, where there is no list of states to say."""

    REAL = auto()
    LABEL = auto()  # states that are not declared
    EITHER = auto()  # REAL or LABEL, whichever most of its cells are
    TEXT = auto()  # kept as it is written
    WORD = auto()  # text, in which only the user's own marks are missing: `?` and `null` are words
    FEATURE = auto()  # real if it can be, and otherwise text
    VECTOR = auto()  # numbers in brackets: [1.5, 2]
    UNKNOWN = auto()  # there is no model


_MAY_BE_REAL = Kind.REAL, Kind.EITHER, Kind.FEATURE, Kind.UNKNOWN


class BinLabels(list[Label]):
    """The states of a column whose other cells are numbers."""


Kinds = Mapping[Label, Kind | list[Label]]


def read_data(
    path: FilePath,
    *,
    model: Any = None,
    encoding: str = "utf-8",
    missing: str | float | Iterable[str | float] | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> pd.DataFrame:
    """Read a CSV file as a DataFrame. A `model` supplies the columns' names and states.

    The separator and the header are detected. An empty cell is missing, and so are the texts or
    numbers in `missing`, however they are spelt: by default `NA` and the like. `decimal` is "." or
    ",", where numbers do not show it. `header=False` says that there is no header: the columns are
    then the model's, in order, or else 0, 1, ... `header=True` accepts one that looks like data.
    """
    kinds = kinds_of(model)
    table = DataFile(path, kinds, encoding, missing, decimal, header=header)
    frame = table.frame(kinds, Kind.FEATURE if kinds else Kind.UNKNOWN, numbered=False)
    return frame.set_axis(range(frame.shape[1]), axis=1) if header is False and not kinds else frame


def write_data(data: pd.DataFrame, path: FilePath) -> None:
    """Save a DataFrame as CSV, without its index. Labels that look like formulas are escaped."""
    if suffix(path) in WORKBOOKS:
        raise DataError(f"{path}: gmexp writes no workbooks; a spreadsheet can open a .csv file")
    write_atomically(path, csv_text(data, "\t" if suffix(path) == ".tsv" else ",").encode())


def csv_text(data: pd.DataFrame, separator: str = ",") -> str:
    """`data` as CSV text. Floats keep every digit, and a missing value is an empty cell."""
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"data must be a DataFrame, not {type(data)}")
    columns = []
    for name, column in data.items():
        if column.dtype == object:
            column = pd.Series([_vector_text(cell) for cell in column], dtype=object)
        codes, values = pd.factorize(column)
        if column.dtype.kind in "biuf":
            texts = list(map(str, values.tolist()))
        else:
            declared = column.cat.categories if column.dtype == "category" else values
            text_of = {label: text for text, label in by_text(declared).items()}
            texts = [_cell(text_of[value]) for value in values]
            if "" in texts:
                lost = f"the label '' of {shown(name)} is written as a missing value"
                warn(f"{lost}, since CSV cannot tell them apart; rename it", UserWarning)
        columns.append([_cell(str(name)), *np.array([*texts, ""], object)[codes]])
    empty = empty_row(separator, len(columns))
    rows = (separator.join(row) if any(row) else empty for row in zip(*columns, strict=True))
    return "".join(f"{row}\n" for row in rows)


def _vector_text(cell: Any) -> Any:
    return str(np.asarray(cell).tolist()) if isinstance(cell, np.ndarray | list) else cell


def _cell(text: str) -> str:
    """`text`, in quotes if a reader might lose a space or split it, under any separator."""
    text = escaped(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _text_column(texts: list[str | None], codes: np.ndarray) -> Any:
    """`texts[codes]`. Where they repeat much, pandas converts each to its string type only once."""
    distinct = np.fromiter(texts, object, len(texts))
    if len(codes) > 2 * len(texts) + 5000:
        return pd.Index(distinct).array.take(codes)
    return distinct if len(codes) == len(texts) else distinct.take(codes)


def kinds_of(model: Any) -> dict[Label, Kind | list[Label]]:
    """What each of a model's named columns holds."""
    if model is None:
        return {}
    if not isinstance(model, Model) and not callable(getattr(model, "get_params", None)):
        raise DataError(f"model is {shown(model)}; give what gmexp.compile or gmexp.load returns")
    about, kinds = describe(model), dict[Label, Kind | list[Label]]()
    for name, content in about.columns.items():
        if name in about.binned:
            kinds[name] = Kind.REAL if isinstance(content, str) else BinLabels(content)
        else:
            kinds[name] = Kind[content.upper()] if isinstance(content, str) else content
    kinds |= dict.fromkeys(about.undecided, Kind.EITHER)
    # A covariate has no states, so `NA` or a capital letter in it raises no doubt.
    kinds |= {name: Kind.FEATURE for name in about.inputs if kinds[name] is Kind.LABEL}
    return kinds | {v: Kind.WORD if c == "text" else Kind.VECTOR for v, c in about.cells.items()}


class DataFile:
    """A file's columns, under the expected `names` where their headings match."""

    def __init__(
        self,
        path: FilePath,
        names: Collection[Label],
        encoding: str = "utf-8",
        missing: str | float | Iterable[str | float] | None = None,
        decimal: str | None = None,
        optional: Collection[str] = (),
        header: bool | None = None,
    ) -> None:
        """`optional` names are matched too, but the header need have none of them."""
        if decimal not in (None, *NUMBERS):
            raise DataError(f"decimal is {decimal!r}; it must be '.' or ','")
        self.path, self._missing, self._decimal = path, Missing(missing, decimal), decimal
        self._sheet = Sheet(path, by_text(names), encoding, header is not False)
        self.columns = self._match_headings(by_text(dict.fromkeys([*names, *optional])))
        self._expected, self._header = names or self.columns, header
        spare = [str(name) for name in self.columns if name not in names]
        for name, heading in misspellings([n for n in names if n not in self.columns], spare):
            warn(f"{path} has no column {name!r}; is {heading!r} meant for it?", UserWarning)

    def frame(self, kinds: Kinds, others: Kind = Kind.TEXT, numbered: bool = True) -> pd.DataFrame:
        """Every column, indexed by the rows' numbers in the file, or else from 0."""
        columns = [self.read(name, kinds.get(name, others)) for name in self.columns]
        declared = [self.columns.get(n) for n, kind in kinds.items() if type(kind) is list]
        guessed = others is Kind.UNKNOWN and self._header is not False
        is_missing = self._missing.__contains__ if guessed else None
        are_text = [column.dtype.kind == "O" for column in columns]
        check_rows(self._sheet, declared, self._header is None, is_missing, are_text)
        rows = self._sheet.rows
        return frame_of(
            list(self.columns), columns, pd.Index(rows if numbered else range(len(rows)))
        )

    def read(self, name: Label, kind: Kind | list[Label]) -> Any:
        cells = self.columns[name]
        if isinstance(kind, BinLabels):
            return self._binned(name, by_text(kind))[cells.codes]
        if not isinstance(kind, Kind):
            return self._states(name, Labels(kind, repr(name)))
        if kind is Kind.TEXT or (kind is Kind.WORD and not self._missing.given):
            return _text_column([unescaped(t).strip() or None for t in cells.texts], cells.codes)
        if kind in _MAY_BE_REAL and (plain := self._clean_numbers(cells, kind)) is not None:
            return plain
        texts = self._missing.stripped(cells.texts)
        if kind is Kind.EITHER:
            votes = [0 if t is None else 1 if is_number(normalise_number(t)) else -1 for t in texts]
            kind = Kind.LABEL if np.array(votes, int)[cells.codes].sum() < 0 else Kind.REAL
        if kind is Kind.REAL:
            return self._numbers(name, texts)[cells.codes]
        if kind is Kind.VECTOR:
            vectors = (self._vector(name, k, t) if t else None for k, t in enumerate(texts))
            return np.fromiter(vectors, object, len(texts))[cells.codes]
        if kind is not Kind.WORD and (numbers := self._if_numbers(name, texts, kind)) is not None:
            return numbers.take(cells.codes)
        if kind is Kind.FEATURE:
            return self.read(name, Kind.WORD)
        if kind is not Kind.WORD:
            self._check_marks(name, texts, kind)
        if kind is Kind.LABEL:
            self.check_case(name, "states; declare the states to say whether they are")
        if "'" in "".join(cells.texts):
            texts = [text and unescaped(text) for text in texts]
        return _text_column(texts, cells.codes)

    def check_case(self, name: Label, meaning: str) -> None:
        """Warn of the first two cells of a column that differ only in case or spacing."""
        seen: dict[str, str] = {}
        for k, text in enumerate(map(str.strip, self.columns[name].texts)):
            if text not in self._missing and (first := seen.setdefault(folded(text), text)) != text:
                both = f"{shown(text)} and {shown(first)}"
                warn(f"{self.place(name, k)}: {both} are read as two {meaning}", UserWarning)
                return

    def place(self, name: Label, text: int) -> str:
        """The file, row and column where the column's distinct text number `text` first occurs."""
        row = self._sheet.rows[np.argmax(self.columns[name].codes == text)]
        return f"{self.path}, row {row}, column {name!r}"

    def _match_headings(self, names: dict[str, Label]) -> dict[Label, Cells]:
        matcher, headings = Matcher(names), [heading for heading, _ in self._sheet.columns]
        matches = [matcher.candidates(heading) for heading in headings]
        closest = {found: looseness for looseness, found in sorted(matches, reverse=True)}
        columns: dict[Label, Cells] = {}
        repeats = Counter[Label]()
        for (heading, cells), (looseness, found) in zip(self._sheet.columns, matches, strict=True):
            name: Label = heading.strip()
            if found and looseness == closest[found]:
                if len(found) > 1:
                    raise DataError(f"{self.path}: the column {name!r} could be {listing(found)}")
                if (name := names[found[0]]) in columns:
                    raise DataError(f"{self.path}: two columns are named {name!r}; rename one")
            stem = name
            while name in columns:
                repeats[stem] += 1
                name = f"{stem}" + "'" * repeats[stem]
            columns[name] = cells
        return columns

    def _states(self, name: Label, labels: Labels) -> Any:
        states = by_text(labels.values)
        matcher, cells, codes = Matcher(states, by_value=True), self.columns[name], []
        for k, text in enumerate(cells.texts):
            looseness, found = matcher.candidates(unescaped(text))
            if not found:
                looseness, found = matcher.candidates(text)
            # A state wins over a default missing mark, and over the user's only if exact.
            if text in self._missing and (not found or (self._missing.given and looseness > 1)):
                codes.append(-1)
            elif len(found) == 1:
                codes.append(labels.codes[states[found[0]]])
            elif found:
                self._refuse(name, k, f"could be any of {listing(found)}; write one exactly")
            else:
                known = f"the states are {listing(labels.values)}"
                self._refuse(name, k, f"is not a state; {known} (if it marks a gap, use --missing)")
        narrow = np.array(codes, np.min_scalar_type(-len(labels) - 1)).take(cells.codes)
        return pd.Categorical.from_codes(narrow, labels.index, validate=False)

    def _binned(self, name: Label, states: Mapping[str, Label]) -> np.ndarray:
        """The distinct cells as numbers, but for those that name a bin, as samples do."""
        texts = [text.strip() for text in self.columns[name].texts]
        named = {k: states[t] for k, t in enumerate(map(unescaped, texts)) if t in states}
        rest = [None if k in named or t in self._missing else t for k, t in enumerate(texts)]
        values = self._numbers(name, rest).astype(object if named else float)
        for k, state in named.items():
            values[k] = state
        return values

    def _vector(self, name: Label, k: int, text: str) -> Floats:
        if (found := vector(text)) is None:
            self._refuse(name, k, "is not a vector, such as [1.5, 2]")
        return found

    def _clean_numbers(self, cells: Cells, kind: Kind) -> np.ndarray | None:
        """What `read` gives for a column whose numbers raise no doubt, quickly; or else None."""
        missing = self._missing
        found = cells.numbers(self._decimal or NUMBERS, missing.__contains__, missing.readings)
        if found is None:
            return None
        values, whole = found
        as_integers = whole and kind not in (Kind.REAL, Kind.EITHER) and not np.isnan(values).any()
        return values.astype(np.int64) if as_integers else values

    def _if_numbers(self, name: Label, texts: list[str | None], kind: Kind) -> Any:
        """The distinct cells as integers or floats, or None unless all of them are numbers."""
        if all(map(WHOLE.fullmatch, filter(None, texts))):
            integers = [int(re.split("[.,]", text)[0]) if text else None for text in texts]
            exact = kind is Kind.LABEL or any(n and abs(n) > 2**53 for n in integers)
            return pd.array(
                integers, np.int64 if None not in texts else "Int64" if exact else float
            )
        infinities = {} if kind is Kind.LABEL else INFINITIES
        # A zero in front marks a code, such as 007, and so do more digits than a float holds.
        finite = (text for text in texts if text and text not in infinities)
        if not all(decimal_marks(t) and not re.fullmatch(r"0\d+|\d{19,}", t) for t in finite):
            return None
        values = self._numbers(name, [None if text in infinities else text for text in texts])
        if kind is Kind.LABEL:
            self._check_distinct(name, values)
        return np.array([infinities.get(t or "", x) for t, x in zip(texts, values, strict=True)])

    def _check_marks(self, name: Label, texts: list[str | None], kind: Kind) -> None:
        """Refuse or warn where a default missing mark, such as NA, may be a label."""
        if all(texts):
            return
        for k, (text, written) in enumerate(zip(texts, self.columns[name].texts, strict=True)):
            if text is None and written.strip() and not self._missing.given:
                choice = f"--missing {written.strip()!r} makes it a gap, and --missing '' a label"
                if kind is Kind.LABEL:
                    self._refuse(
                        name, k, f"may be a gap or a state; declare the states, or {choice}"
                    )
                warn(f"{self.place(name, k)}: {written!r} is read as a gap; {choice}", UserWarning)

    def _check_distinct(self, name: Label, values: Floats) -> None:
        """Warn if two labels, such as 1.1 and 1.10, are read as the same number."""
        texts, seen = [text.strip() for text in self.columns[name].texts], dict[float, str]()
        for k, (text, value) in enumerate(zip(texts, values.tolist(), strict=True)):
            if value % 1 > 0 and seen.setdefault(value, text) != text:
                warn(
                    f"{self.place(name, k)}: {text!r} and {seen[value]!r} are read as one state; "
                    "declare the states to say whether they are",
                    UserWarning,
                )
                return

    def _numbers(self, name: Label, texts: list[str | None]) -> Floats:
        values = self._parsed(name, texts)
        return np.where(np.isin(values, list(self._missing.numbers)), np.nan, values)

    def _parsed(self, name: Label, texts: list[str | None]) -> Floats:
        if self._decimal != "," and (plain := plain_numbers(texts)) is not None:
            return plain
        texts = [text and normalise_number(text) for text in texts]
        marks = [decimal_marks(text) if text else "".join(NUMBERS) for text in texts]
        if "" in marks:
            fault = "is not a number (if it marks a gap, use --missing)"
            self._refuse(name, marks.index(""), fault)
        mark = self._decimal or next((m for m in marks if len(m) == 1), None)
        mark = mark or self._guess_decimal_mark(name, texts)
        k = next((k for k, possible in enumerate(marks) if mark not in possible), None)
        if k is not None:
            self._refuse(name, k, f"is not a number with the decimal mark {mark!r}; see --decimal")
        values = np.array([number(text, mark) if text else np.nan for text in texts], np.float64)
        if (infinite := np.isinf(values)).any():
            self._refuse(name, int(infinite.argmax()), "is too large a number")
        return values

    def _guess_decimal_mark(self, name: Label, texts: list[str | None]) -> str:
        """The decimal mark of a column whose marks could all separate thousands, as in 1,234."""
        marked = [(k, text) for k, text in enumerate(texts) if text and re.search("[.,]", text)]
        if not marked:
            return "."
        used = {mark for _, text in marked for mark in NUMBERS if mark in text}
        own, others = self._marks_shown
        # A column that the model lacks may hold dates or lists, so it cannot make 1,234 a thousand.
        if len(own) == 1:
            return min(own)
        if others == used and len(used) == 1:
            return min(used)
        european = self._sheet.separator == ";"
        throughout = len(marked) == len(texts) - texts.count(None)
        usual = throughout and len(used) == 1 if european else used == {"."}
        if usual and len(others) != 1:
            if european and used == {"."}:
                warn(
                    f"{self.place(name, marked[0][0])}: the point in {marked[0][1]!r} is read as "
                    "decimal; --decimal , makes it a thousands mark",
                    UserWarning,
                )
            return min(used)
        doubt = "has a decimal mark or a thousands mark; say which by --decimal . or --decimal ,"
        self._refuse(name, marked[0][0], doubt)

    @cached_property
    def _marks_shown(self) -> tuple[set[str], set[str]]:
        """The unambiguous decimal marks in the expected numeric columns, and in all of them."""
        own, every = set[str](), set[str]()
        for name, cells in self.columns.items():
            marks = {decimal_marks(t.strip()) for t in cells.texts if t not in self._missing}
            if "" not in marks:
                every |= marks & set(NUMBERS)
                own |= marks & set(NUMBERS) if name in self._expected else set()
        return own, every

    def _refuse(self, name: Label, text: int, fault: str) -> NoReturn:
        cell = shown(self.columns[name].texts[text])
        raise DataError(f"{self.place(name, text)}: {cell} {fault}")
