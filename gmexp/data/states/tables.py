"""Putting the cells of a labelled table in the order of a model's variables and states."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.types import Floats, Label
from gmexp.data.alignment import is_default
from gmexp.data.labels import plain_label

# For each axis of an array: the names of its levels, and its labels (tuples, if it has several
# levels). Plain tuples, so that a file can hold them.
Axes = tuple[tuple[tuple[Label, ...], tuple[Label, ...]], ...]


def axes_of(table: pd.Series | pd.DataFrame) -> Axes:
    """Return the labels of a pandas table."""
    return tuple((tuple(axis.names), tuple(axis.tolist())) for axis in table.axes)


def has_labels(table: Any) -> bool:
    """Whether this is a pandas table with a name or a label that is not pandas' default."""
    return isinstance(table, pd.Series | pd.DataFrame) and not all(
        is_default(axis) and axis.name is None for axis in table.axes
    )


def arranged(
    values: Floats,
    axes: Axes,
    states: Sequence[Sequence[Label]],
    variables: Sequence[Label] = (),
    fill: float | None = None,
) -> Floats | None:
    """Return `values` with an axis for each list of `states`, or None if its labels do not fit.

    A level that is named after one of `variables` goes to that axis, and the others follow in
    order. Every cell must be given once, unless there is a `fill` for the absent ones.
    """
    levels = _levels(axes, len(states))
    if len(levels) != len(states):
        return None
    names = [name for _, name, _ in levels]
    named = {v: names.index(v) for v in variables if names.count(v) == 1}
    others = (k for k in range(len(levels)) if k not in named.values())
    order = [named[v] if v in named else next(others) for v in variables or [None] * len(states)]
    codes = []
    for level, wanted in zip(order, states, strict=True):
        axis, _, labels = levels[level]
        positions = {plain_label(state): position for position, state in enumerate(wanted)}
        found = [positions.get(plain_label(label), -1) for label in labels]
        if -1 in found:
            return None
        codes.append(np.reshape(found, [-1 if k == axis else 1 for k in range(len(axes))]))
    shape = tuple(map(len, states))
    # `np.ravel_multi_index` takes one axis fewer than an array may have.
    cells = np.ravel(sum(code * prod(shape[k + 1 :]) for k, code in enumerate(codes)))
    uses = np.bincount(cells, minlength=prod(shape))
    if uses.max() > 1 or (fill is None and not uses.all()):
        return None
    table = np.full(uses.size, fill, np.float64)
    table[cells] = values.ravel()
    return table.reshape(shape)


def _levels(axes: Axes, count: int) -> list[tuple[int, Label, Sequence[Label]]]:
    """Each level's axis, name and labels. Tuples are split only while more levels are needed."""
    levels: list[tuple[int, Label, Sequence[Label]]] = []
    for axis, (names, labels) in enumerate(axes):
        wanted = count - len(levels) - (len(axes) - axis - 1)
        sizes = {len(label) if type(label) is tuple else 0 for label in labels}
        if len(sizes) == 1 and 1 < (size := sizes.pop()) <= wanted:
            parts = zip(*labels, strict=True)
            names = names if len(names) == size else (None,) * size
            levels += [(axis, name, part) for name, part in zip(names, parts, strict=True)]
        else:
            levels.append((axis, names[0] if len(names) == 1 else None, labels))
    return levels


def by_scope(values: pd.Series, scopes: Sequence[Sequence[Label]]) -> Any:
    """Return a Series in the order of these monomials, or as it is if it has other labels.

    A label is a monomial either way round, or a variable `v` that stands for `(v,)` or `(v, v)`.
    """
    given = {}
    for position, label in enumerate(values.index):
        if isinstance(values.index, pd.MultiIndex) and pd.isna(label[-1]):
            label = label[:-1]  # pandas pads the shorter tuples
        given[label] = position
    order = []
    for scope in map(tuple, scopes):
        spellings = [scope, scope[::-1], *scope[: len(set(scope)) == 1]]
        order.append(next((given[label] for label in spellings if label in given), -1))
    return values.iloc[order] if sorted(order) == list(range(len(values))) else values
