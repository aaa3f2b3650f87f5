"""A table as a graph search reads it: codes for the labels, and floats for the numbers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from gmexp._base.errors import warn
from gmexp._base.types import Floats, Label
from gmexp.data.frames import Frame, frame_of
from gmexp.data.labels import Labels
from gmexp.data.real_rows import RealRows
from gmexp.data.shards import Shards
from gmexp.data.states.bins import labels_of, quantile_edges, unlearnt_bins
from gmexp.data.states.discovery import BIN_IT, are_measurements


@dataclass(frozen=True)
class Columns:
    """The rows that a score is made from. Variables go by their positions in `names`.

    `values[name]` has a label's codes, with -1 where it is missing, or floats, with NaN.
    `weights` is None if every row counts once.
    """

    values: Mapping[Label, np.ndarray]
    labels: Mapping[Label, Labels]
    weights: Floats | None

    @classmethod
    def read(cls, frame: Frame, nodes: nx.Graph, real: Collection[Label]) -> "Columns":
        """The columns of the `nodes`, which may declare `states` or `bins`."""
        values, labels, numeric = {}, {}, [name for name in nodes if name in real]
        block = RealRows(frame, numeric).block(slice(0, len(frame)))
        numbers = dict(zip(numeric, block, strict=True))
        for name, attributes in nodes.nodes.items():
            if name in real:
                values[name] = numbers[name]
                continue
            own, column = labels_of(name, attributes), frame.columns[name]
            for count in unlearnt_bins({name: attributes}, {name: own} if own else {}).values():
                attributes["bins"] = quantile_edges(Shards([frame]), name, count, own)
                own = labels_of(name, attributes)
            labels[name] = own or Labels.discover(column, repr(name))
            values[name] = labels[name].encode(column, frame.place)
        found = cls(values, labels, frame.weights)
        return found if frame.weights is None else found.select(np.flatnonzero(frame.weights))

    @property
    def names(self) -> list[Label]:
        """The variables, in order."""
        return list(self.values)

    @property
    def n_rows(self) -> int:
        """The number of rows, whatever their weights."""
        return len(next(iter(self.values.values())))

    @property
    def weight(self) -> float:
        """The number of rows, where a row counts as often as its weight."""
        return self.n_rows if self.weights is None else float(self.weights.sum())

    @property
    def incomplete(self) -> list[Label]:
        """The variables that have missing values."""
        return [name for name in self.values if self.missing(name).any()]

    def frame(self) -> pd.DataFrame:
        """The rows in the user's labels."""
        columns = [
            self.labels[v].decode(x) if v in self.labels else x for v, x in self.values.items()
        ]
        return frame_of(self.names, columns, pd.RangeIndex(self.n_rows))

    def missing(self, name: Label) -> np.ndarray:
        """A mask of the rows in which a variable is missing."""
        return self.values[name] < 0 if name in self.labels else np.isnan(self.values[name])

    def select(self, rows: np.ndarray) -> "Columns":
        """These rows, which may repeat."""
        values = {name: column[rows] for name, column in self.values.items()}
        return replace(
            self, values=values, weights=None if self.weights is None else self.weights[rows]
        )

    def keeping(self, names: Collection[Label]) -> "Columns":
        """The same rows, with only these variables."""
        values = {name: column for name, column in self.values.items() if name in names}
        return replace(
            self, values=values, labels={v: self.labels[v] for v in values.keys() & self.labels}
        )


def screen(columns: Columns, needed: Collection[Label]) -> list[Label]:
    """Warn of the columns that may mislead a search, and return those to leave out of the model.

    A constant or duplicate label stays, as it does no harm. So does any column that is `needed`.
    """
    kept: list[str] = []
    dropped: dict[Label, str] = {}
    alike: dict[Any, list[tuple[Label, np.ndarray]]] = defaultdict(list)
    for name, values in columns.values.items():
        labels, gaps = columns.labels.get(name), columns.missing(name)
        seen, is_harmless = values[~gaps] if gaps.any() else values, labels is not None
        if not len(seen) or seen.min() == seen.max():
            reason = "is constant" if len(seen) else "has no value"
        elif reason := _identifies(seen, labels):
            is_harmless = False
        elif len(seen) > max(20, 2 * len(labels or ())):
            others = alike[is_harmless, _standard(values[:256], is_harmless).round(3).tobytes()]
            twins = (v for v, other in others if _are_twins(values, other, is_harmless))
            reason = "".join(f"duplicates {v!r}" for v in islice(twins, 1))
            others.append((name, values))
        if reason and (is_harmless or name in needed):
            kept.append(f"{name!r} {reason}")
        elif reason:
            dropped[name] = f"{name!r} {reason}"
    for reasons, outcome in (
        (kept, "say little"),
        ([*dropped.values()], "are left out of the model"),
    ):
        if reasons:
            more = f"; and {len(reasons) - 12:,} more" * (len(reasons) > 12)
            warn(f"these columns {outcome}: {'; '.join(reasons[:12])}{more}", UserWarning)
    return list(dropped)


def _identifies(seen: np.ndarray, labels: Labels | None) -> str:
    if len(seen) < 20:
        return ""
    if labels is None:
        is_count = abs(seen[1] - seen[0]) == 1 and seen[0] % 1 == 0 and not np.ptp(np.diff(seen))
        return "numbers the rows" * bool(is_count)
    count = np.count_nonzero(np.bincount(seen))
    if count > 0.9 * len(seen) and not any(isinstance(v, float) for v in labels.values):
        return "is an identifier, with another value in nearly every row"
    return f"has measurements and not states ({BIN_IT})" * are_measurements(
        labels.values, len(seen)
    )


def _are_twins(values: np.ndarray, others: np.ndarray, is_label: bool) -> bool:
    return np.allclose(_standard(values, is_label), _standard(others, is_label), 0, 1e-7)


def _standard(values: np.ndarray, is_label: bool) -> np.ndarray:
    """The same for two columns that differ only in their names of states, or their units."""
    if is_label:
        return np.where(values < 0, -1, pd.factorize(values)[0])
    gaps = np.isnan(values)
    offsets = values - values[gaps.argmin()]
    offsets[gaps] = 0
    if not (spread := abs(offsets).max()):
        return offsets + 0.0
    offsets /= spread if offsets[(offsets != 0).argmax()] > 0 else -spread
    offsets[gaps] = 2
    return offsets + 0.0
