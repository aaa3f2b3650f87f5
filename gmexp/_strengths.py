"""How sure each edge of a learnt graph is, by the bootstrap."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from threading import Lock
from time import monotonic, time
from typing import Any

import networkx as nx
import pandas as pd

from gmexp._base.checks import check_count, generator
from gmexp._base.errors import ModelError, warn
from gmexp._base.memory import check_memory
from gmexp._base.threads import count_threads, share
from gmexp._base.types import Label, Seed
from gmexp.data.frames import Data
from gmexp.data.shards import dask_items, is_dask
from gmexp.learning.search.bootstrap import resample, tally
from gmexp.learning.search.constraints import Edge
from gmexp.learning.search.directions import mark_undecided
from gmexp.optimize.report import Progress
from gmexp.structure.equivalence import UNDECIDED

from ._learning import Task


def edge_strengths(
    data: Data,
    family: str,
    *,
    n: int = 200,
    score: str = "bic",
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    tiers: Sequence[Iterable[Label]] | None = None,
    max_parents: int | None = None,
    seed: Seed = 0,
    n_jobs: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Learn a graph from each of `n` bootstrap resamples of the rows, and count the edges.

    The arguments are those of `learn_structure`. The searches share `n_jobs` threads, or Dask's
    workers if `data` is on Dask, and give the same result on any. `time_limit` is for all of
    them: those that it stops are not counted, with a warning.

    Returns a DataFrame with a row for each pair that any graph joins, strongest first:

    source, target: the pair, in its more frequent direction.
    strength: the share of the graphs that join the pair, in either direction.
    direction: the share of those with source -> target, from 0.5 to 1. An edge that is undecided
        in its graph's equivalence class, or undirected, counts half each way.
    """
    check_memory(100 * check_count(n, "n", 1), "the bootstrap", "lower n")
    seeds = generator(seed).integers(2**63, size=int(n)).tolist()
    count_threads(n_jobs)
    task = Task.read(data, family, score, required, forbidden, tiers, max_parents, **options)
    end = time() + task.effort.deadline - monotonic()  # machines share no monotonic clock
    if is_dask(data):
        results = dask_items(seeds).gather(_replicate, replace(task, source=None), end)
    else:
        with Progress(task.effort.title and "bootstrap", n) as progress:
            lock = Lock()

            def counted(own: int) -> list[Edge] | None:
                arcs = _replicate(own, task, end)
                with lock:
                    progress.record(len(arcs or ()))
                return arcs

            results = share(counted, seeds, n_jobs)
    graphs = [arcs for arcs in results if arcs is not None]
    if not graphs:
        raise ModelError("no search of a resample finished; raise time_limit, or lower restarts")
    if len(graphs) < n:
        warn(f"only {len(graphs):,} of the {n:,} searches finished, and the rest are not counted")
    return tally(list(task.nodes), graphs)


def _replicate(seed: int, task: Task, end: float) -> list[Edge] | None:
    """One resample's edges, with the undecided ones both ways; None if its search was stopped."""
    effort = replace(task.effort, deadline=monotonic() + end - time(), title=None)
    if effort.is_over:
        return None
    columns = resample(task.columns, rng := generator(seed))
    if not columns.values:
        return []
    edges, report = replace(task, effort=effort).search(columns, rng)
    if not report.converged:
        return None
    graph = task.nodes.copy()
    graph.add_edges_from(edges)
    mark_undecided(graph, task.constraints, columns)
    both_ways = nx.get_edge_attributes(graph, UNDECIDED) if graph.is_directed() else edges
    return [*edges, *((v, u) for u, v in both_ways)]
