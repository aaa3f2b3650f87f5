"""Variables whose data are numbers, and whose states are the bins that those fall in."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.checks import as_numbers, first_true
from gmexp._base.errors import DataError, ModelError, NotFittedError, listing, warn
from gmexp._base.types import Codes, Floats, Label
from gmexp.data.cells import STRICT, is_missing, read_cells
from gmexp.data.frames import Frame
from gmexp.data.labels import PLAIN, Labels, Place, as_series, row_at
from gmexp.data.shards import Shards

_LISTS = frozenset({list, tuple, range})
_INTERVAL = re.compile(r"[\[(](-?inf|[-+.\de]+), (inf|[-+.\de]+)[\])]")


class Bins(Labels):
    """States for intervals that are closed on the right; the first is also closed on the left.

    A value is a number, or the label of its bin. `edges` is None until a fit has learnt them.
    """

    def __init__(self, values: Sequence[Label], edges: Floats | None, owner: str) -> None:
        super().__init__(values, owner)
        self.edges = edges

    def code(self, value: Any, place: str = "") -> int:
        return int(self.match(np.fromiter([value], object, 1), lambda _: place)[0][0])

    def match(self, column: Any, place: Place = row_at) -> tuple[np.ndarray, Codes]:
        lookup = np.arange(-1, len(self), dtype=np.int32)
        codes, numbers = _split(column, self.codes, self.owner, place)
        if (given := ~np.isnan(numbers)).any():
            if self.edges is None:
                raise NotFittedError(f"the bins of {self.owner} have no edges yet; call fit")
            low, high = self.edges[[0, -1]]
            if at := first_true((numbers < low) | (numbers > high)):
                raise DataError(
                    f"{self.owner} is {numbers[at]:g}{_at(place(*at))}, outside its bins, which "
                    f"run from {low:g} to {high:g}; an outer edge may be -inf or inf"
                )
            codes = np.where(given, np.searchsorted(self.edges[1:-1], numbers), codes)
        return codes.astype(np.min_scalar_type(-len(lookup))), lookup


def labels_of(node: Label, attributes: dict[str, Any]) -> Labels | None:
    """The encoder that a node's `states` and `bins` declare, or None if a fit must find it."""
    states, bins, owner = attributes.get("states"), attributes.get("bins"), repr(node)
    labels = None if states is None else Labels(states, owner)
    if bins is None:
        return labels
    if labels is not None and any(isinstance(state, Number) for state in labels.values):
        warn(f"the `bins` of {owner} are ignored, as its `states` are numbers", UserWarning)
        return labels
    edges = _edges(bins, owner)
    if edges is not None:
        attributes["bins"] = edges.tolist()
        # Names that were made from other edges would mislead.
        if labels is None or all(_INTERVAL.fullmatch(str(state)) for state in labels.values):
            return Bins(_names(edges), edges, owner)
    if labels is not None and len(labels) != (count := bins if edges is None else len(edges) - 1):
        raise ModelError(
            f"{owner} has {count} bins and {len(labels)} states; give a state for each bin, or "
            "none. A list of edges includes both outer ones"
        )
    return None if labels is None else Bins(labels.values, edges, owner)


class NodeLabels(Mapping[Label, Labels]):
    """The encoder of each node that declares its states, which become a list on the node.

    Many nodes have the same plain `states`. Those are checked once, and encoders wait until used.
    """

    def __init__(self, nodes: Iterable[tuple[Label, dict[str, Any]]]) -> None:
        self.states: dict[Label, tuple[Label, ...]] = {}
        self._made: dict[Label, Labels] = {}
        checked: dict[Any, tuple[Label, ...]] = {}
        for node, attributes in nodes:
            given: Any = attributes.get("states")
            key = None
            if type(given) in _LISTS and "bins" not in attributes:
                key = tuple(given) if PLAIN.issuperset(map(type, given)) else None
            if key is None or (values := checked.get(key)) is None:
                if (labels := labels_of(node, attributes)) is None:
                    continue
                self._made[node] = labels
                values = checked[key] = labels.values
            self.states[node], attributes["states"] = values, [*values]

    def __getitem__(self, node: Label) -> Labels:
        if node not in self._made:
            self._made[node] = Labels(list(self.states[node]), repr(node))
        return self._made[node]

    def __iter__(self) -> Iterator[Label]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.states)


def unlearnt_bins(nodes: Mapping[Label, Any], labels: Mapping[Label, Labels]) -> dict[Label, int]:
    """The number of bins of each node whose edges a fit has yet to learn."""
    return {
        node: int(count)
        for node, attributes in nodes.items()
        if isinstance(count := attributes.get("bins"), Integral)
        if node not in labels or isinstance(labels[node], Bins)
    }


def quantile_edges(frames: Shards, node: Label, count: int, named: Labels | None) -> list[float]:
    """The edges of `count` bins of equal weight: those of `pd.qcut`, but open at both ends.

    They are exact, so they do not depend on how the rows are partitioned.
    """
    parts = frames.gather(_tally, node, {} if named is None else named.codes)
    values, weights = _merged(*map(np.concatenate, zip(*parts, strict=True)))
    if not len(values):
        raise DataError(f"{node!r} has no number to learn its bins from; give `bins` as edges")
    # A weight counts as so many rows, and the lightest value as one row at least.
    ends = np.cumsum(weights / min(weights.min(), 1))
    ranks, shares = np.divmod(np.arange(1, count) * (ends[-1] - 1) / count, 1)
    low, high = (values[np.searchsorted(ends[:-1], ranks + k + 1e-6)] for k in (0, 1))
    cuts = np.unique(low + shares * (high - low))
    cuts = cuts[cuts < values[-1]]  # no value would lie above
    if len(cuts) + 1 < count:
        problem = f"the values of {node!r} repeat, so they make {len(cuts) + 1} of its {count} bins"
        if named is not None:
            raise DataError(f"{problem}; declare fewer `bins` and `states`, or give the edges")
        warn(f"{problem}; ask for fewer `bins`, or give the edges", UserWarning)
    return [-np.inf, *cuts.tolist(), np.inf]


def _tally(frame: Frame, node: Label, states: Mapping[Label, int]) -> tuple[Floats, Floats]:
    """The distinct numbers in a column, and the weight of each."""
    column = frame.columns.get(node, np.full(len(frame), np.nan))
    numbers = _split(column, states, repr(node), frame.place)[1]
    weights = np.ones(len(frame)) if frame.weights is None else frame.weights
    kept = ~np.isnan(numbers) & (weights > 0)
    return _merged(numbers[kept], weights[kept])


def _merged(numbers: Floats, weights: Floats) -> tuple[Floats, Floats]:
    values, groups = np.unique(numbers, return_inverse=True)
    return values, np.bincount(groups, weights, len(values)).astype(np.float64)


def _split(
    column: Any, states: Mapping[Label, int], owner: str, place: Place
) -> tuple[np.ndarray, Floats]:
    """The codes of the cells that are states (else -1), and the other cells' numbers (else NaN)."""

    def refuse(at: tuple[int, ...], cell: Any) -> DataError:
        named = f", or one of {listing(states)}" if states else ""
        return DataError(
            f"{owner} is {cell!r}{_at(place(at[0]))}; it has bins, so give a finite number{named}"
        )

    cells, codes = as_series(column), np.full(len(column), -1)
    if cells.dtype.kind not in "biufmM":
        cells = cells.to_numpy(object, copy=True)
        for row, cell in enumerate(cells):
            if type(cell) is not float and not is_missing(cell) and pd.api.types.is_hashable(cell):
                codes[row] = states.get(cell, -1)
        cells[codes >= 0] = None
    numbers = read_cells(cells, refuse, STRICT).astype(np.float64, copy=False)
    if at := first_true(np.isinf(numbers)):
        raise refuse(at, float(numbers[at]))
    return codes, numbers


def _edges(bins: Any, owner: str) -> Floats | None:
    if isinstance(bins, Integral) and not isinstance(bins, bool) and 1 <= int(bins) <= 10**6:
        return None
    edges = as_numbers(bins, f"the `bins` of {owner}")
    if edges.ndim != 1 or len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        raise ModelError(
            f"{owner} has bins={bins!r}; give a number of quantile bins, or a rising list of "
            "edges that includes both outer ones, as in [0, 18, 65, inf]"
        )
    return edges


def _names(edges: Floats) -> list[str]:
    """Each interval as text, with enough digits to tell the edges apart."""
    for digits in range(6, 18):
        texts = [f"{edge:z.{digits}g}" for edge in edges]
        if len(set(texts)) == len(texts):
            break
    return [
        f"{'(' if k or low == '-inf' else '['}{low}, {high}{')' if high == 'inf' else ']'}"
        for k, (low, high) in enumerate(pairwise(texts))
    ]


def _at(place: str) -> str:
    return f" ({place})" if place else ""
