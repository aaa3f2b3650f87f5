"""Inference on plain arrays of log-potentials, for research code."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmexp._base.checks import as_numbers, checked_logs, first_true
from gmexp._base.errors import ModelError, listing, warn
from gmexp._base.memory import check_memory
from gmexp._base.types import Codes
from gmexp.data.alignment import is_default
from gmexp.inference.methods import choose
from gmexp.inference.pairwise import SMALLER, Result, run

__all__ = ["Result", "infer"]


def infer(
    unary: ArrayLike,
    pairwise: ArrayLike,
    edges: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    method: str = "exact",
    **options: Any,
) -> Result:
    """The log-partition of a pairwise model, and its gradients: the marginals.

    `unary` is (N, K) or (B, N, K), and `pairwise` (K, K), (E, K, K) or (B, E, K, K). In the last,
    an axis of size 1 is shared: (B, 1, K, K) is one table for each member. `edges` is (E, 2), and
    None is a chain. With `lengths`, member b keeps only its first `lengths[b]` nodes.
    A DataFrame `pairwise` is matched by label to `unary`'s columns, or else to its own rows.
    """
    if isinstance(pairwise, pd.DataFrame):
        rows, columns = _state_order(unary, pairwise)
        found = infer(unary, pairwise.iloc[rows, columns].values, edges, lengths, method, **options)
        back = np.ix_(rows.argsort(), columns.argsort())
        return replace(found, _gradients=lambda: (found.unary_grad, found.pairwise_grad[back]))
    for name, given in ("edges", edges), ("lengths", lengths):
        if np.ma.is_masked(given):
            raise ModelError(f"{name} has masked entries; remove them or fill them in")
    kind = choose(method, options)
    for name, given in ("unary", unary), ("pairwise", pairwise):
        if isinstance(given, np.ndarray):  # itself, its copy and its gradient
            check_memory(3 * given.size, f"{name}, of shape {given.shape},", SMALLER)
    nodes, tables = as_numbers(unary, "unary"), as_numbers(pairwise, "pairwise")
    if nodes.ndim not in (2, 3) or not nodes.shape[-1]:
        raise ModelError(f"unary has shape {nodes.shape}; it must be (N, K) or (B, N, K)")
    *batch, n, k = nodes.shape
    pairs = _checked_edges(edges, n)
    _check_table_shape(tables.shape, batch, len(pairs), k)
    sizes = _checked_lengths(lengths, batch[0] if batch else 1, n)
    if lengths is not None:  # padding may hold anything
        nodes = np.where((np.arange(n) < sizes[:, None]).reshape(*batch, n, 1), nodes, 0)
        if tables.shape[:-2] == (len(sizes), len(pairs)):
            tables = np.where((pairs.max(axis=1) < sizes[:, None])[..., None, None], tables, 0)
    nodes, tables = checked_logs(nodes, "unary"), checked_logs(tables, "pairwise")
    return run(nodes, tables, pairs, sizes, kind, edges is None, options)


def _check_table_shape(shape: tuple[int, ...], batch: list[int], n_edges: int, k: int) -> None:
    shapes = [(k, k), (n_edges, k, k)]
    shapes += [(b, e, k, k) for count in batch for b in (count, 1) for e in (n_edges, 1)]
    if shape not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        hint = "; one table for each member is pairwise[:, None]" * (shape == (*batch, k, k))
        raise ModelError(f"pairwise has shape {shape}; it must be {wanted}{hint}")
    if n_edges > 1 and len(shape) == 3 and batch == [n_edges]:
        warn(
            f"pairwise has shape {shape}, and there are {n_edges} members and {n_edges} edges; it "
            "is read as one table for each edge. Say so with pairwise[None], or give one for each "
            "member as pairwise[:, None]",
            UserWarning,
        )


def _state_order(unary: Any, pairwise: pd.DataFrame) -> list[np.ndarray]:
    """Return the positions of the states in the rows and in the columns of `pairwise`."""
    states = unary.columns if isinstance(unary, pd.DataFrame) else pairwise.index
    orders = []
    for labels in pairwise.axes:
        if labels.is_unique and len(labels) == len(states) and set(labels) == set(states):
            orders.append(labels.get_indexer(states))
            continue
        if not (is_default(labels) or is_default(states)):
            warn(
                f"pairwise is labelled {listing(labels)}, and the states are {listing(states)}; "
                "it is read by position, so check its labels",
                UserWarning,
            )
        orders.append(np.arange(len(labels)))
    return orders


def _checked_edges(edges: ArrayLike | None, n: int) -> Codes:
    try:
        pairs = np.asarray(np.arange(n - 1)[:, None] + [0, 1] if edges is None else edges)
    except ValueError:
        raise ModelError("edges must be (E, 2) integers, and these have several lengths") from None
    if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu"):
        raise ModelError(f"edges must be (E, 2) integers, not {pairs.shape} of {pairs.dtype}")
    pairs = pairs.reshape(-1, 2)
    loops = pairs[:, 0] == pairs[:, 1]
    if len(pairs) and (pairs.min() < 0 or pairs.max() >= n or loops.any()):
        edge = first_true((pairs < 0) | (pairs >= n) | loops[:, None])[0]
        raise ModelError(
            f"edges[{edge}] is {pairs[edge].tolist()}; it must join two nodes from 0 to {n - 1}"
        )
    return pairs.astype(np.int32, order="C")


def _checked_lengths(lengths: ArrayLike | None, count: int, n: int) -> np.ndarray:
    sizes = np.full(count, n) if lengths is None else np.atleast_1d(lengths)
    if sizes.shape != (count,) or (count and sizes.dtype.kind not in "iu"):
        raise ModelError(f"lengths must be {count} integers, one for each member of the batch")
    if at := first_true((sizes < 0) | (sizes > n)):
        raise ModelError(f"lengths[{at[0]}] is {sizes[at]}; it must be from 0 to {n}")
    return sizes.astype(np.int64)
