"""The one label encoder: labels become integers at the edge, and come back once."""

from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.errors import DataError, ModelError, listing
from gmexp._base.types import Codes, Label
from gmexp._core.features.columns import translate

from .cells import is_missing, unmasked

PLAIN = frozenset({str, int})  # whose values, unlike 1 and True, are equal only within a type
Place = Callable[[int], str]  # says where a position is, for an error
_NUMPY_TIMES = (np.datetime64, np.timedelta64)


def as_series(column: Any) -> pd.Series:
    """A column as pandas holds one. The items of a list keep their types."""
    if hasattr(column, "dtype"):
        return pd.Series(native(column), copy=False)
    return pd.Series(np.fromiter(column, object, len(column)), dtype=object)


def without_masked(column: pd.Series) -> pd.Series:
    """Return a column with None for `np.ma.masked`, which pandas does not know as missing."""
    if column.dtype == object and type(np.ma.masked) in set(map(type, column.to_numpy())):
        return pd.Series(_cleaned(column), column.index, object)
    return column


def plain_label(label: Any) -> Any:
    """Return the form in which labels are compared: a time is pandas', whatever its unit."""
    return pd.Timestamp(label) if type(label) is date else _python_scalar(label)


def _python_scalar(value: Any) -> Any:
    if not isinstance(value, np.generic):
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        with suppress(ValueError):  # a duration in months has no fixed length
            return pd.Timestamp(value) if value.dtype.kind == "M" else pd.Timedelta(value)
        return value
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def row_at(position: int) -> str:
    return f"row {position}"


@lru_cache(256)
def _numbered(values: tuple[Label, ...]) -> tuple[tuple[Label, ...], dict[Label, int]]:
    """A large model's variables have few lists of states between them, and share their codes."""
    return values, {label: code for code, label in enumerate(values)}


class Labels:
    """The states of one variable, in order. A value is always a label, and never a position."""

    def __init__(self, values: Iterable[Label], owner: str) -> None:
        """`owner` is how errors name the variable."""
        self.owner = owner
        if type(values) is list and len(values) <= 64 and PLAIN.issuperset(map(type, values)):
            self.values, self.codes = _numbered(tuple(values))
            if 0 < len(values) == len(self.codes):
                return
        if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
            raise ModelError(f"the states of {owner} must be a list of labels, not {values!r}")
        self.values = tuple([_python_scalar(v) if isinstance(v, np.generic) else v for v in values])
        try:
            self.codes = {label: code for code, label in enumerate(self.values)}
        except TypeError as error:
            raise ModelError(f"the states of {owner} must be hashable: {error}") from None
        if not self.values:
            raise ModelError(f"{owner} has no states")
        if len(self.codes) < len(self.values):
            twice = next(v for code, v in enumerate(self.values) if self.codes[v] != code)
            raise ModelError(f"{owner} has the state {twice!r} twice")
        if any(map(is_missing, self.values)):
            raise ModelError(f"{owner} has None or NaN as a state; they mark a missing cell")

    @classmethod
    def discover(cls, column: Any, owner: str) -> "Labels":
        """The states of a column: in categorical order, else sorted, else as first seen."""
        if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
            found = column.dtype.categories.tolist()
        else:
            codes, found = _factorize(column, owner)
            with suppress(TypeError):
                found = sorted(found)
            # A missing value turns a column of integers to floats.
            if codes.min(initial=0) < 0 and all(_is_whole_float(v) for v in found):
                found = [int(label) for label in found]
        if not found:
            raise DataError(f"{owner} has no declared states, and no value in the data")
        return cls(found, owner)

    def __len__(self) -> int:
        return len(self.values)

    def code(self, value: Any, place: str = "") -> int:
        """The position of one label, or -1 for a missing value."""
        try:  # NumPy holds a duration of one day equal to the number 1
            return self.codes[_python_scalar(value) if type(value) is np.timedelta64 else value]
        except (KeyError, TypeError):
            if is_missing(value):
                return -1
        value = _python_scalar(value)
        with suppress(KeyError, TypeError):
            return self._plain_codes[plain_label(value)]
        raise DataError(
            f"{self.owner} has no state {value!r}{f' ({place})' if place else ''}; "
            f"its states are {listing(self.values)}"
        )

    def encode(self, column: Any, place: Place = row_at) -> Codes:
        """The position of each label in a list, array or Series; -1 where it is missing."""
        codes, lookup = self.match(column, place)
        encoded = np.empty(len(codes), np.int32)
        translate([(codes, lookup)], 0, encoded[None])
        return encoded

    def match(self, column: Any, place: Place = row_at) -> tuple[np.ndarray, Codes]:
        """`encode` as `lookup[codes + 1]`, with narrow codes: a categorical's are its own."""
        codes, found = _small_integers(column) or _factorize(column, self.owner)
        lookup = np.array([-1, *(self.codes.get(label, -2) for label in found)], np.int32)
        for k in np.flatnonzero(lookup == -2).tolist():
            lookup[k] = self._plain_codes.get(plain_label(found[k - 1]), -2)
        if -2 in lookup:
            unknown = np.flatnonzero(np.isin(codes, np.flatnonzero(lookup == -2) - 1))
            if len(unknown):
                self.code(found[codes[unknown[0]]], place(unknown[0]))
        return np.ascontiguousarray(codes, np.min_scalar_type(-len(lookup))), lookup

    def decode(self, codes: Codes) -> Any:
        """A column for a frame: numbers and bools as themselves, other labels as a categorical."""
        if self.array.dtype != object:
            return self.array.take(codes)
        return pd.Categorical.from_codes(codes, dtype=self._categories, validate=False)

    def filled(self, column: Any, codes: Codes) -> pd.Series:
        """Return the column with missing values set to `codes` (unless -1), in its own dtype."""
        if isinstance(column, pd.Series):
            column = without_masked(column)
        else:
            column = without_masked(as_series(column)).infer_objects()
        gaps = column.isna().to_numpy() & (codes >= 0)
        if isinstance(column.dtype, pd.CategoricalDtype):
            known = set(column.cat.categories)
            new = [self.values[code] for code in np.unique(codes[gaps])]
            column = (
                column.cat.add_categories(
                    pd.Index(
                        [label for label in new if label not in known], object, tupleize_cols=False
                    )
                )
                if not known.issuperset(new)
                else column
            )
            numbers = {label: number for number, label in enumerate(column.cat.categories)}
            lookup = np.array([numbers.get(label, -1) for label in self.values])
            merged = np.where(gaps, lookup[codes], column.cat.codes)
            return pd.Series(pd.Categorical.from_codes(merged, dtype=column.dtype))
        if column.dtype == float and self.array.dtype.kind in "if":
            return pd.Series(np.where(gaps, self.array[codes], column))
        merged = column.to_numpy(object, copy=True)
        merged[gaps] = self.array[codes[gaps]]
        with suppress(TypeError, ValueError):
            typed = pd.Series(merged, dtype=column.dtype)
            if column.dtype != float and typed[gaps].tolist() == merged[gaps].tolist():
                return typed
        return pd.Series(merged).infer_objects()

    @cached_property
    def array(self) -> np.ndarray:
        """The labels, in a numeric array only where that keeps the type of each."""
        if {type(label) for label in self.values} in ({int}, {float}, {bool}):
            array = np.array(self.values)
            if type(array.item(0)) is type(self.values[0]):
                return array
        return np.fromiter(self.values, object, len(self))

    @cached_property
    def index(self) -> pd.Index:
        """The labels as the index of a result."""
        return pd.Index(self.array, tupleize_cols=False)

    @cached_property
    def _plain_codes(self) -> dict[Label, int]:
        return {plain_label(label): code for label, code in self.codes.items()}

    @cached_property
    def _categories(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(self.index)


def _is_whole_float(label: Label) -> bool:
    return isinstance(label, float | np.floating) and label.is_integer()


def native(column: Any) -> Any:
    """In this machine's byte order, as pandas cannot hash the other."""
    swapped = isinstance(getattr(column, "dtype", None), np.dtype) and not column.dtype.isnative
    return column.astype(column.dtype.newbyteorder("=")) if swapped else column


def _small_integers(column: Any) -> tuple[np.ndarray, list[Any]] | None:
    """`_factorize` without hashing, for a long column of integers in a short range."""
    values = column.values if type(column) is pd.Series else column
    if (
        type(values) is not np.ndarray
        or values.dtype.kind != "i"
        or values.ndim != 1
        or len(values) < 1000
    ):
        return None
    values = np.ascontiguousarray(values)
    low, high = int(values.min()), int(values.max())
    if not 0 <= low <= high < 127:
        return None
    return values.astype(np.int8), list(range(high + 1))


def _factorize(column: Any, owner: str) -> tuple[np.ndarray, list[Any]]:
    column = native(unmasked(column))
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        column = as_series(column)  # NumPy would list nanoseconds as integers
    column = column.array if isinstance(column, pd.Series | pd.Index) else column
    if isinstance(column, pd.Categorical):
        found = np.asarray(column.categories, object).tolist()
        if column.codes.min(initial=0) < -1 or column.codes.max(initial=-1) >= len(found):
            raise DataError(f"the codes of {owner} are outside its categories")
        return column.codes, found
    if type(column) is pd.arrays.NumpyExtensionArray:  # pandas 2 warns of factorising one
        column = np.asarray(column)
    elif not hasattr(column, "dtype"):
        column = np.fromiter(column, object, len(column))
    try:
        codes, found = pd.factorize(column)
        if found.dtype == object and any(type(v) in _NUMPY_TIMES for v in found):
            codes, found = pd.factorize(_cleaned(column))
    except (TypeError, ValueError) as error:
        if column.ndim == 1 and any(cell is np.ma.masked for cell in column):  # it has no hash
            return _factorize(_cleaned(column), owner)
        raise DataError(f"the values of {owner} are not a column of labels: {error}") from None
    return codes, found.tolist()


def _cleaned(column: Any) -> np.ndarray:
    """Return objects, with None for each missing value and pandas' times in place of NumPy's."""
    cells = (None if is_missing(cell) else _python_scalar(cell) for cell in column)
    return np.fromiter(cells, object, len(column))
