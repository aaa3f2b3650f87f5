"""Tables of probabilities, between a graph's attributes and a block's weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from gmexp import ModelError
from gmexp.plugin import as_table

ROUNDING = 0.02  # how far from 1 a row's sum may be: published tables have two or three digits
FEWEST_STACKED, LARGEST_STACKED = 4, 1024  # tables of one shape, and the entries of each

_FLOAT = np.dtype(np.float64)

States = Mapping[Any, list[Any]]


def normalised(given: Any, name: str, scope: Sequence[Any], states: States) -> np.ndarray:
    """The attribute `name` as an array over `scope`, whose last axis sums to 1."""
    node = scope[-1]
    cpd = as_table(given, [states[v] for v in scope], f"the {name} of {node!r}", scope)
    sums = cpd @ _ones(cpd.shape[-1])
    miss = abs(sums - 1.0)
    worst = miss.item(miss.argmax())  # on a small table, far quicker than `max`
    if not (worst <= ROUNDING + 1e-12 and cpd.item(cpd.argmin()) >= 0):
        parents = scope[:-1]
        row = tuple(np.argwhere(~(miss <= ROUNDING + 1e-12) | (cpd.min(axis=-1) < 0))[0])
        given = ", ".join(f"{p!r} = {states[p][i]!r}" for p, i in zip(parents, row, strict=True))
        raise ModelError(
            f"the {name} of {node!r}{given and f' (row {given})'} is {cpd[row].tolist()}, which "
            f"sums to {sums[row]:.6g}; probabilities are not negative, and sum to 1"
        )
    # A table that is already normalised is left as it is, so that saving changes no bit.
    return cpd / sums[..., None] if worst > 1e-15 * cpd.shape[-1] else cpd


def stacked_logs(nodes: list[tuple[Any, dict[str, Any]]], states: States) -> list[Any]:
    """Normalise the small cpds of each shape together, and return each node's logs.

    It is None for a node that is left to `normalised`, which reads labels and words errors.
    """
    found: list[Any] = [None] * len(nodes)
    groups = defaultdict(list)
    for k, (node, attributes) in enumerate(nodes):
        if attributes.get("cpd") is not None and "noisy" not in attributes:
            shape: tuple[int, ...] = ()
            for parent in attributes["parents"]:
                shape += (len(states[parent]),)
            groups[*shape, len(states[node])].append(k)
    for shape, numbers in groups.items():
        if len(numbers) < FEWEST_STACKED or prod(shape) > LARGEST_STACKED:
            continue
        given = [nodes[k][1]["cpd"] for k in numbers]
        if (cpds := _stack(given, shape)) is None:
            continue
        sums = cpds @ _ones(shape[-1])
        worst = abs(sums - 1.0).reshape(len(cpds), -1).max(axis=1)
        if not (worst.max() <= ROUNDING + 1e-12 and cpds.min() >= 0):
            continue
        rounded = worst > 1e-15 * shape[-1]
        cpds[rounded] /= sums[rounded][..., None]
        rows = zip(numbers, given, rounded.tolist(), np.log(cpds), strict=True)
        for row, (k, cpd, is_rounded, logs) in enumerate(rows):
            found[k] = logs
            if is_rounded or type(cpd) is not np.ndarray or cpd.dtype != _FLOAT:
                nodes[k][1]["cpd"] = cpds[row]
    return found


def _stack(tables: list[Any], shape: tuple[int, ...]) -> np.ndarray | None:
    """Plain arrays or nested lists of real numbers as one float array, if all have this shape."""
    parts, left = tables, shape
    try:
        while left and (kinds := set(map(type, parts))) != {np.ndarray}:
            if not kinds <= {np.ndarray, list, tuple} or set(map(len, parts)) != {left[0]}:
                return None
            parts, left = list(chain.from_iterable(parts)), left[1:]
        stack = np.array(parts)
    except (TypeError, ValueError):
        return None
    if stack.shape[1:] != left or stack.dtype.kind not in "fi":
        return None
    return stack.astype(np.float64, copy=False).reshape(-1, *shape)


@lru_cache(64)
def _ones(count: int) -> np.ndarray:
    return np.ones(count)


def probabilities(logs: np.ndarray) -> np.ndarray:
    """The softmax of each row."""
    odds = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def is_unchanged(table: Any, logs: np.ndarray) -> bool:
    """Whether these are the logs of `table`. It is then kept, as exp(log(p)) may differ from p."""
    with np.errstate(divide="ignore"):
        return isinstance(table, np.ndarray) and np.array_equal(np.log(table), logs)


def fixed_names(node: Any, attributes: Mapping[str, Any], names: list[str]) -> list[str]:
    """Those of a node's parameters, `names`, that its `fixed` holds."""
    given = attributes.get("fixed")
    if given is None or not np.iterable(given):
        return names if given else []
    chosen = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in chosen if name not in names]:
        raise ModelError(
            f"{node!r} has no parameter {unknown[0]!r} to fix; `fixed` is True, or a list from "
            f"{names}"
        )
    return chosen


def has_states(attributes: Mapping[str, Any]) -> bool:
    """Whether a node's states are known before any fit: by name, or by the edges of its bins."""
    return attributes.get("states") is not None or np.iterable(attributes.get("bins"))
