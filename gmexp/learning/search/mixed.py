"""The local score of a conditional Gaussian network."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gmexp._base.errors import UnsupportedError, listing, warn
from gmexp._base.memory import check_memory
from gmexp._core.search.cells import CellScore, MixedScore
from gmexp._core.search.score import Score

from .columns import Columns
from .constraints import Constraints
from .scores import Criterion, FunctionScore, regression_score, table_score


def mixed_score(
    columns: Columns, criterion: Criterion, rest: Callable[[Columns, Criterion], Callable]
) -> Score:
    """A `local_score` for labels and numbers together, as `mixed_dag` models them.

    `rest` is the `local_score` of a label that has a real parent. No value may be missing.
    """
    names, is_label = columns.names, np.array([v in columns.labels for v in columns.names])
    if is_label.all() or not is_label.any():
        return (table_score if is_label.all() else regression_score)(columns, criterion)
    cost, labels = criterion.cost(columns.weight), columns.keeping(columns.labels)
    tables = table_score(labels, criterion)
    check_memory(2 * len(names) * columns.n_rows, "a graph search", "use fewer rows or columns")
    codes = np.stack(list(labels.values.values()), axis=1).astype(np.uint16)
    values = np.stack([columns.values[v] for v in names if v not in columns.labels], axis=1)
    values -= np.average(values, 0, columns.weights)
    weights = np.ones(len(values)) if columns.weights is None else columns.weights
    cards = [len(labels.labels[v]) for v in labels.names]
    return MixedScore(
        np.argsort(~is_label, kind="stable").tolist(),
        tables,
        CellScore(codes, cards, values, weights, cost),
        FunctionScore(names, rest(columns, criterion)),
    )


def with_labels_first(constraints: Constraints, columns: Columns) -> Constraints:
    """Forbid a number as a label's parent, unless that is required or its tier is earlier."""
    tiers, required = constraints.tiers, set(constraints.required)
    pairs = [(u, v) for u in columns.names if u not in columns.labels for v in columns.labels]
    asked = {(u, v) for u, v in pairs if tiers.get(u, np.inf) < tiers.get(v, -1)}
    asked = (asked | required).difference(constraints.forbidden)
    incomplete, why = set(columns.incomplete), "a softmax cannot integrate out a missing number"
    blocked = [pair for pair in pairs if pair in asked and pair[0] in incomplete]
    if edges := [pair for pair in blocked if pair in required]:
        raise UnsupportedError(f"required has {listing(edges)}, and {why}; drop those rows")
    if blocked:
        numbers = listing(dict.fromkeys(u for u, _ in blocked))
        warn(f"no label gets {numbers} as a parent, since {why}", UserWarning)
    banned = [pair for pair in pairs if pair not in asked] + blocked
    return replace(constraints, forbidden=[*constraints.forbidden, *banned])
