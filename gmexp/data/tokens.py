"""Ragged lists of sequences, checked and laid end to end. An error names the sequence and token."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, pairwise
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from gmexp._base.caching import cached_property
from gmexp._base.checks import as_integers
from gmexp._base.errors import DataError, warn
from gmexp._base.segments import starts_of
from gmexp._base.types import Floats, Offsets
from gmexp._core.features import attributes
from gmexp._core.features.attributes import Vocabulary

from .alignment import aligned
from .cells import TEXT_AND_DATES, as_finite, read_cells, unmasked
from .states.discovery import are_measurements

Matrix = Any  # one row a token: a float array, or a CSR array
LARGEST = attributes.LARGEST
PANDAS = pd.Series, pd.DataFrame


@dataclass(eq=False)
class Ragged:
    """How tokens, laid end to end, divide into examples; and what errors call the two.

    `indexes` has the pandas index of each example that has one, and under None that of `X`.
    `graphs` has the examples' graphs, if their tokens are nodes.
    """

    lengths: Offsets
    nouns: tuple[str, str] = ("sequence", "token")
    indexes: dict[int | None, pd.Index] = field(default_factory=dict)
    graphs: Sequence[Any] = ()

    @cached_property
    def starts(self) -> Offsets:
        return starts_of(self.lengths)

    @property
    def n_tokens(self) -> int:
        return int(self.starts[-1])

    @property
    def lasts(self) -> Offsets:
        """The last token of each example that has one."""
        return self.starts[1:][self.lengths > 0] - 1

    def rows(self, run: slice) -> slice:
        """The tokens of some consecutive examples."""
        return slice(int(self.starts[run.start]), int(self.starts[run.stop]))

    def runs(self, size: int) -> list[slice]:
        """Whole examples, grouped into consecutive runs of about `size` tokens."""
        if self.n_tokens <= size:
            return [slice(0, len(self.lengths))]
        cuts = np.flatnonzero(np.diff(self.starts[:-1] // max(size, 1))) + 1
        return [slice(a, b) for a, b in pairwise([0, *cuts.tolist(), len(self.lengths)])]

    def place(self, token: int) -> str:
        example = int(np.searchsorted(self.starts, token, "right")) - 1
        return f"{self.nouns[0]} {example}, {self.nouns[1]} {token - self.starts[example]}"

    def split(self, values: Any) -> list[Any]:
        """A list or an array with one entry a token, as one piece for each example."""
        return [values[a:b] for a, b in pairwise(self.starts.tolist())]

    def in_order(self, values: Any, example: int | None, name: str) -> Any:
        """Return pandas `values` in the order of an example's nodes, or else of its index."""
        if not isinstance(values, PANDAS):
            return values
        index = self.indexes.get(example)
        if example is None or not self.graphs:
            return aligned(values, index, name)
        graph = self.graphs[example]
        if index is not None and not all(label in graph for label in values.index):
            return aligned(values, index, name)
        flat = values.set_axis(values.index.to_flat_index())  # a grid's nodes are tuples
        found = aligned(flat, pd.Index(list(graph), tupleize_cols=False), name)
        if found is not flat and isinstance(flat.index, pd.RangeIndex) and flat.index.step == 1:
            warn(
                f"the default index of {name} was matched to the nodes, which are in another "
                "order; give its .loc[list(graph)] if that is meant, or an array if it is in "
                "node order",
                UserWarning,
            )
        return found

    def weights(self, sample_weight: Any, X: Any) -> Floats:
        """Return the (examples,) weights, 1 by default. A Series is matched to a Series `X`."""
        if sample_weight is None:
            return np.ones(len(self.lengths))
        given = aligned(sample_weight, X, "sample_weight")
        weights = as_finite(given, "sample_weight")
        if weights.shape != self.lengths.shape or not weights.any() or weights.min() < 0:
            raise DataError(
                f"sample_weight must be one number for each of {len(self.lengths)} "
                f"{self.nouns[0]}s, with none negative and not all zero"
            )
        return weights

    def join(self, y: Any) -> np.ndarray:
        """Return a list of label lists as one column. None for a list leaves it unlabelled.

        A Series whose index is a permutation of its example's is put in the example's order.
        """
        example, token = self.nouns
        if not _is_list(y):
            raise DataError(f"y is {_shown(y)}; give one list of labels for each {example}")
        y = list(self.in_order(y, None, "y"))
        if len(y) != len(self.lengths):
            raise DataError(
                f"X has {len(self.lengths)} {example}s and y has {len(y)}, "
                f"so {example} {min(len(y), len(self.lengths))} has no partner"
            )
        for s, (labels, length) in enumerate(zip(y, self.lengths.tolist(), strict=True)):
            if labels is None:
                y[s] = [None] * length
            elif not _is_sequence(labels) or getattr(labels, "ndim", 1) != 1:
                raise DataError(
                    f"y has {_shown(labels)} for {example} {s}, where a list with one label a "
                    f"{token} belongs, from {token} 0 on"
                )
            elif len(labels) != length:
                raise DataError(
                    f"{example} {s} has {length} {token}s and {len(labels)} labels, "
                    f"so {token} {min(length, len(labels))} has no partner"
                )
            elif isinstance(labels, pd.Series):
                y[s] = self.in_order(labels, s, "y")
        return join_labels(y)


def as_sequences(X: Any, nouns: tuple[str, str] = Ragged.nouns) -> tuple[list[Any], Ragged]:
    """Return `X` as a list of sequences, and their lengths."""
    example, token = nouns
    if not _is_list(X) or isinstance(X, pd.DataFrame) or scipy.sparse.issparse(X):
        raise DataError(f"X is {_shown(X)}; give a list of {example}s, such as [X] for one")
    sequences = list(map(unmasked, X))
    for s, sequence in enumerate(sequences):
        if type(sequence) is not list and not _is_sequence(sequence):
            raise DataError(
                f"{example} {s} is {_shown(sequence)}, which looks like {token} {s} of a flat "
                f"list; X must be a list of {example}s, such as [X] for one"
            )
    lengths = [x.shape[0] if hasattr(x, "shape") else len(x) for x in sequences]
    indexes: dict[int | None, pd.Index] = {None: X.index} if isinstance(X, pd.Series) else {}
    indexes |= {s: x.index for s, x in enumerate(sequences) if isinstance(x, PANDAS)}
    return sequences, Ragged(np.array(lengths, np.int64), nouns, indexes)


def reordered(values: Any, wanted: Sequence[Any], axis: int) -> Any:
    """Return pandas `values` with an axis in the order `wanted`, if it holds just those labels."""
    if not isinstance(values, PANDAS) or axis >= values.ndim or values.shape[axis] != len(wanted):
        return values
    places = {label: place for place, label in enumerate(values.axes[axis])}
    order = [places.pop(label, -1) for label in wanted]
    return values if -1 in order or order == sorted(order) else values.take(order, axis=axis)


def split_by_lengths(X: Any, y: Any, lengths: Any) -> tuple[list[Any], Any]:
    """Return concatenated steps as a list of sequences, and flat labels `y` likewise."""
    if not _is_sequence(X) or scipy.sparse.issparse(X):
        raise DataError(f"X is {_shown(X)}; with lengths, give the steps of all sequences in turn")
    ragged = Ragged(as_integers(lengths, "lengths", 0, 2**40))
    if ragged.n_tokens != len(X):
        raise DataError(
            f"lengths sum to {ragged.n_tokens}, and X has {len(X)} rows; with lengths, X holds "
            "the steps of all sequences in turn"
        )
    if getattr(y, "shape", None) == (len(X), 1):
        y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y[:, 0]
    nested = isinstance(y, list) and any(isinstance(v, (list, np.ndarray, *PANDAS)) for v in y)
    if _is_sequence(y) and not nested:
        if len(y) != len(X):
            raise DataError(f"X has {len(X)} rows, and y has {len(y)} labels")
        y = aligned(y, X, "y")
        y = ragged.split(y.array if isinstance(y, pd.Series) else y)
    return ragged.split(X.iloc if isinstance(X, PANDAS) else X), y


def warn_if_bare(X: Any, y: Any, width: int | None, advice: str = "") -> None:
    """Warn if a 2-D array, which is read as a sequence a row, could also be a step a row.

    `width` is the number of columns in a step, if that is known.
    """
    if not isinstance(X, np.ndarray) or X.ndim != 2 or len(X) < 2:
        return
    n, columns = X.shape
    labelled_by_row = _is_sequence(y) and all(map(_is_sequence, y))
    if columns == 1 or (width in (None, columns) and not labelled_by_row):
        warn(
            f"X is a 2-D array, read as {n} sequences of length {columns}; give list(X) if that "
            f"is meant, or [X] for one sequence of {n} steps{advice}",
            UserWarning,
        )


def join_labels(sequences: list[Any]) -> np.ndarray:
    """Sequences of labels as one column, which holds objects unless all are of one plain type."""
    filled = [pd.Series(x) if _holds_times(x) else x for x in map(unmasked, sequences) if len(x)]
    types = {labels.dtype if type(labels) is np.ndarray else None for labels in filled}
    if len(types) == 1 and (only := types.pop()) is not None and only.kind in "biuf":
        return filled[0] if len(filled) == 1 else np.concatenate(filled)
    return np.fromiter(chain.from_iterable(filled), object, sum(map(len, filled)))


def warn_if_measurements(values: Sequence[Any], n_tokens: int, what: str, advice: str) -> None:
    """Warn if the distinct `values` of some labels or symbols look like measurements."""
    if are_measurements(values, n_tokens):
        warn(
            f"{what} look like measurements: {len(values):,} distinct values in {n_tokens:,} "
            f"tokens, each taken as a category of its own; {advice}",
            UserWarning,
        )


def stack_numbers(sequences: list[Any], ragged: Ragged, width: int | None, flat: bool) -> Floats:
    """Sequences of numbers as tokens by columns. With `flat`, one column needs no second axis."""
    arrays = []
    for s in np.flatnonzero(ragged.lengths).tolist():
        arrays.append(as_rows(sequences[s], ragged, s, flat))
        width = _same_width(arrays[-1], width, ragged, s)
    if len(arrays) != 1:
        arrays = [np.concatenate(arrays or [np.empty((0, width or 1))], dtype=np.float64)]
    return np.require(arrays[0], np.float64, ["C", "A"])


def headings_of(sequence: Any) -> tuple[str, ...] | None:
    """Return a DataFrame's columns, if they are distinct strings."""
    if isinstance(sequence, pd.DataFrame) and sequence.columns.is_unique:
        names = sequence.columns
        return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else None
    return None


def order_of(sequence: Any) -> tuple[Any, ...] | None:
    """Return a DataFrame's columns, if it has several and a file can hold their labels."""
    if not isinstance(sequence, pd.DataFrame) or sequence.shape[1] < 2:
        return None
    names = tuple(sequence.columns.tolist())
    parts = chain.from_iterable(name if type(name) is tuple else [name] for name in names)
    return names if all(type(part) in (str, int, float, bool) for part in parts) else None


def by_headings(
    sequences: list[Any], ragged: Ragged, headings: Sequence[str] | None, order: Any = None
) -> list[Any]:
    """Return the sequences, with each DataFrame cut to the columns `headings`, in that order.

    Without headings, only a DataFrame whose columns are a permutation of `order` is changed.
    """
    if headings is None:
        return sequences if order is None else [reordered(x, order, 1) for x in sequences]
    found, wanted = list(sequences), list(headings)
    for s, frame in enumerate(sequences):
        if isinstance(frame, pd.DataFrame) and len(frame) and list(frame.columns) != wanted:
            if absent := [name for name in wanted if name not in frame.columns]:
                raise DataError(f"{ragged.nouns[0]} {s} has no column {absent[0]!r}")
            found[s] = frame[wanted]
    return found


class FeatureReader:
    """Reads tokens' features: named ones through a vocabulary, or numbers in `width` columns.

    `headings` or `order` are the columns of the training DataFrames, as `by_headings` takes them.
    """

    order: Sequence[Any] | None = None  # for older pickles, which have none

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        width: int,
        headings: Sequence[str] | None = None,
        order: Sequence[Any] | None = None,
    ) -> None:
        self.vocabulary, self.width = vocabulary, width
        self.headings, self.order = headings, order

    @classmethod
    def learn(
        cls, sequences: list[Any], ragged: Ragged, earlier: "FeatureReader | None" = None
    ) -> tuple["FeatureReader", Matrix]:
        """The reader of some training data, and their rows. `earlier` keeps its columns."""
        sequences = by_headings(sequences, ragged, earlier.headings if earlier else None)
        if _is_numeric(first := sequences[np.flatnonzero(ragged.lengths)[0]]):
            headings = earlier.headings if earlier else headings_of(first)
            width = len(headings) if headings else None
            order = earlier.order if earlier else None if headings else order_of(first)
            rows = _read_numbers(by_headings(sequences, ragged, headings, order), ragged, width)
            return cls(None, rows.shape[1], headings, order), rows
        known = earlier.vocabulary.names() if earlier and earlier.vocabulary else ()
        vocabulary = Vocabulary(known)
        rows = _read_names(sequences, ragged, vocabulary, grow=True)
        return cls(vocabulary, len(vocabulary)), rows

    def read(self, sequences: list[Any], ragged: Ragged) -> Matrix:
        """One row a token. An attribute that training did not see is left out."""
        if self.vocabulary is None:
            sequences = by_headings(sequences, ragged, self.headings, self.order)
            return _read_numbers(sequences, ragged, self.width)
        return _read_names(sequences, ragged, self.vocabulary, grow=False)

    def names(self) -> list[Any]:
        """What each column is called: its attribute, its heading, or its position."""
        if self.vocabulary is None:
            return list(self.headings or range(self.width))
        return self.vocabulary.names()

    def get_state(self) -> dict[str, Any]:
        if self.headings:
            return {"headings": list(self.headings)}
        if self.order:
            return {"width": self.width, "order": list(self.order)}
        return {"width": self.width} if self.vocabulary is None else {"attributes": self.names()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "FeatureReader":
        if "headings" in state:
            return cls(None, len(state["headings"]), tuple(map(str, state["headings"])))
        if "width" in state:
            return cls(None, int(state["width"]), None, state.get("order"))
        vocabulary = Vocabulary(state["attributes"])
        return cls(vocabulary, len(vocabulary))


def _read_names(sequences: list[Any], ragged: Ragged, names: Vocabulary, grow: bool) -> Matrix:
    tokens = (x if type(x) is list else _tokens_of(x) for x in sequences)
    try:
        values, columns, counts = attributes.read(tokens, names, grow)
    except attributes.BadToken as error:
        s, t, fault = error.args
        raise DataError(f"{ragged.nouns[0]} {s}, {ragged.nouns[1]} {t}: {fault}") from None
    starts = starts_of(counts)
    starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts  # or SciPy widens columns
    return scipy.sparse.csr_array((values, columns, starts), (ragged.n_tokens, len(names)))


def _tokens_of(sequence: Any) -> Any:
    if isinstance(sequence, pd.DataFrame):
        return sequence.to_dict("records")
    return sequence.tolist() if isinstance(sequence, np.ndarray) else sequence


def _read_numbers(sequences: list[Any], ragged: Ragged, width: int | None) -> Matrix:
    if any(map(scipy.sparse.issparse, sequences)) and ragged.n_tokens:
        rows = _stack_sparse(sequences, ragged, width)
    else:
        rows = stack_numbers(sequences, ragged, width, flat=False)
    values = rows.data if scipy.sparse.issparse(rows) else rows.ravel()
    if not -LARGEST <= values.min(initial=0) <= values.max(initial=0) <= LARGEST:
        at = int((abs(values) <= LARGEST).argmin())
        if scipy.sparse.issparse(rows):
            token, column = int(np.searchsorted(rows.indptr, at, "right")) - 1, rows.indices[at]
        else:
            token, column = divmod(at, rows.shape[1])
        raise DataError(
            f"{ragged.place(token)}: the feature in column {column} is {values[at]}, "
            f"and must be a number within {LARGEST} of 0"
        )
    return rows


def _stack_sparse(sequences: list[Any], ragged: Ragged, width: int | None) -> Matrix:
    blocks = []
    for s in np.flatnonzero(ragged.lengths).tolist():
        block = sequences[s]
        if not scipy.sparse.issparse(block):
            block = scipy.sparse.csr_array(as_rows(block, ragged, s, flat=False))
        if block.ndim != 2 or block.dtype.kind not in "biuf":
            raise DataError(f"{ragged.place(ragged.starts[s])} is not a row of real numbers")
        width = _same_width(block, width, ragged, s)
        blocks.append(block.tocsr())
    rows = scipy.sparse.csr_array(scipy.sparse.vstack(blocks, "csr", np.float64))
    try:
        rows.check_format()
    except ValueError as error:
        raise DataError(f"a sparse matrix in X is damaged: {error}") from None
    return rows


def as_rows(sequence: Any, ragged: Ragged, s: int, flat: bool) -> np.ndarray:
    """Return sequence number `s` as (tokens, columns) numbers, with NaN for missing values."""

    def refuse(at: tuple[int, ...], cell: Any) -> DataError:
        place = ragged.place(ragged.starts[s] + (at[0] if at else 0))
        if len(at) == 1 and _is_sequence(cell):
            return DataError(f"{place} has {len(cell)} numbers, unlike the first")
        return DataError(f"{place} has {_shown(cell)}, where a real number belongs")

    array = read_cells(sequence, refuse, TEXT_AND_DATES)
    array = array[:, None] if flat and array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1]:
        raise DataError(
            f"{ragged.place(ragged.starts[s])} has shape {array.shape[1:]}, and must be a row of "
            f"numbers; X is a list of {ragged.nouns[0]}s, such as [X] for one"
        )
    return array


def _same_width(block: Any, width: int | None, ragged: Ragged, s: int) -> int:
    if width not in (None, block.shape[1]):
        place = ragged.place(ragged.starts[s])
        raise DataError(f"{place} has {block.shape[1]} columns, where {width} are expected")
    return block.shape[1]


def _is_numeric(sequence: Any) -> bool:
    if _holds_times(sequence):  # the reader of numbers refuses them by name
        return True
    if isinstance(sequence, pd.DataFrame):
        return all(dtype.kind in "biufc" for dtype in sequence.infer_objects().dtypes)
    if scipy.sparse.issparse(sequence):
        return True
    first = next(iter(sequence))
    if _is_sequence(first) and not scipy.sparse.issparse(first) and len(first):
        first = next(iter(first))
    return isinstance(first, Number | np.bool_)


def _holds_times(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "mM"


def _is_list(value: object) -> bool:
    scalar = isinstance(value, str | bytes | Mapping | Set) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not scalar


def _is_sequence(value: object) -> bool:
    return _is_list(value) and hasattr(value, "__len__")


def _shown(value: object) -> str:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    plain = isinstance(value, str | Number | Mapping | np.generic) or value is None
    return f"{value!r:.40}" if plain else f"a {type(value).__name__}"
