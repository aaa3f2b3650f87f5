"""Conditional random fields: any layout of labels, with any potentials on its cliques.

The loss is `g - g clamped to the known labels`, summed over shards of examples. A shard pickles,
and one call gives its value and gradient. Shards do not depend on the number of threads, so
neither does the fit.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gmexp._base.caching import cached_property
from gmexp._base.segments import starts_of
from gmexp._base.threads import count_threads, serial_blas, share, spans
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.features import sparse_scores
from gmexp.data.shards import Shards
from gmexp.data.tokens import Matrix
from gmexp.inference.chains.examples import ChainLayout, ExampleLayout, Scores
from gmexp.learning.objective import Objective, Penalty
from gmexp.optimize.descent import LBFGS, minimize
from gmexp.optimize.report import FitReport
from gmexp.potentials.scoring import Potential, Sparse

SHARDS = 16  # aimed at, while each has from SMALLEST to LARGEST tokens
SMALLEST, LARGEST = 2**11, 2**15
SMALLEST_SPARSE = 2**13  # of chains with sparse features, whose tokens cost least
MANY_WEIGHTS = 2**14  # from here on, L-BFGS's own work counts


class Blocks(NamedTuple):
    """One thing for each type of clique: its potential, its fitted function, or its scores."""

    nodes: Any
    start: Any  # (labels,), at each example's first node
    tables: Any  # (kinds, labels, labels)
    edges: Sequence[Any] = ()  # for each kind, if transitions depend on the input
    bias: Any = None  # (period, labels), which repeats along the nodes

    def flat(self) -> list[Any]:
        bias = [] if self.bias is None else [self.bias]
        return [self.nodes, self.start, self.tables, *self.edges, *bias]

    def like(self, items: Sequence[Any]) -> "Blocks":
        """Undo `flat`, with other things in the same places."""
        end = 3 + len(self.edges)
        return Blocks(items[0], items[1], items[2], items[3:end], *items[end:])


def edge_rows(layout: ExampleLayout, rows: Matrix, kind: int) -> Matrix:
    """Both ends' features for each edge of a kind. An undirected edge has a row each way round."""
    ends = layout.edges[layout.kinds == kind]
    if layout.symmetric:
        ends = np.hstack([ends, ends[:, ::-1]]).reshape(-1, 2)
    if scipy.sparse.issparse(rows):
        return scipy.sparse.hstack([rows[ends[:, 0]], rows[ends[:, 1]]], "csr")
    return rows[ends].reshape(len(ends), 2 * rows.shape[1])


def score(fitted: Blocks, layout: ExampleLayout, rows: Matrix) -> Scores:
    """The log-potentials of new examples."""
    edges = [function(edge_rows(layout, rows, k)) for k, function in enumerate(fitted.edges)]
    return _assemble(layout, fitted._replace(nodes=fitted.nodes(rows), edges=edges))


class Shard:
    """Some examples, with each potential's part for them."""

    def __init__(
        self, layout: ExampleLayout, labels: Codes, parts: Blocks, firsts: list[int]
    ) -> None:
        """`firsts` says where each potential's weights begin."""
        self.layout, self.labels, self.parts = layout, labels, parts
        pieces = [np.r_[p.index] + first for p, first in zip(parts.flat(), firsts, strict=True)]
        self.index = np.concatenate(pieces, dtype=np.int64)  # of the weights that it needs
        self.bounds = starts_of([len(piece) for piece in pieces]).tolist()
        self.cells: tuple[Offsets, Offsets, Floats] | None = None

    def evaluate(self, weights: Floats) -> tuple[float, Floats, bool]:
        """The loss, its gradient in the weights at `index`, and whether inference converged."""
        layout, labels, parts = self.layout, self.labels, self.parts.flat()
        sparse_scores.gather(needed := np.empty(len(self.index)), weights, self.index)
        own = [needed[a:b] for a, b in pairwise(self.bounds)]
        blocks = self.parts.like([part.forward(w) for part, w in zip(parts, own, strict=True)])
        scores = _assemble(layout, blocks)
        free = layout.infer(scores, None, 1)
        log_partition, unary, tables = free.expectations()
        tables, runs = tables.reshape(scores.tables.shape), [free]
        if labels.min(initial=0) >= 0:
            nodes, edges, counts = self.cells = self.cells or self._labelled_cells(scores)
            clamped = scores.unary.take(nodes).sum() + scores.tables.take(edges) @ counts
            sparse_scores.scatter(unary.ravel(), nodes, np.full(len(nodes), -1.0))
            tables.ravel()[edges] -= counts
        else:
            runs.append(layout.infer(scores, labels, 1))
            known = runs[-1].expectations()
            clamped = known.log_partition.sum()
            unary -= known.unary
            tables -= known.pairwise
        residuals = _distribute(layout, blocks, Scores(unary, tables, scores.per_edge)).flat()
        gradients = [part.adjoint(r) for part, r in zip(parts, residuals, strict=True)]
        converged = all(run.converged for run in runs)
        return float(log_partition.sum() - clamped), np.concatenate(gradients), converged

    def _labelled_cells(self, scores: Scores) -> tuple[Offsets, Offsets, Floats]:
        """The flat places of the labels in `unary` and in `tables`, and the uses of the latter."""
        layout, labels = self.layout, self.labels
        places = layout.tables_of(scores), *labels[layout.edges.T]
        edges, counts = np.unique(
            np.ravel_multi_index(places, scores.tables.shape), return_counts=True
        )
        return np.arange(len(labels)) * scores.unary.shape[1] + labels, edges, counts.astype(float)


class FieldObjective:
    """The penalised loss of labelled examples, as a function of all the potentials' weights."""

    def __init__(
        self, layout: ExampleLayout, labels: Codes, potentials: Blocks, n_jobs: int | None
    ) -> None:
        self.potentials: list[Potential] = potentials.flat()
        bounds = starts_of([potential.size for potential in self.potentials]).tolist()
        self.spans = [slice(a, b) for a, b in pairwise(bounds)]
        self.n_jobs, self.shards, self.converged = n_jobs, [], True
        cheap = isinstance(layout, ChainLayout) and isinstance(potentials.nodes, Sparse)
        smallest = SMALLEST_SPARSE if cheap else SMALLEST
        size = min(max(layout.ragged.n_tokens // SHARDS + 1, smallest), LARGEST)
        stops = np.zeros(layout.n_kinds, np.int64)  # among each kind's edge rows
        for run in layout.ragged.runs(size):
            piece, rows = layout.part(run), layout.ragged.rows(run)
            if not piece.ragged.n_tokens:
                continue
            counts = np.bincount(piece.kinds, minlength=len(stops)) * (1 + layout.symmetric)
            starts, stops = stops, stops + counts
            chosen = [rows, rows, rows, *map(slice, starts, stops), rows]
            parts = [p.part(span) for p, span in zip(self.potentials, chosen, strict=False)]
            self.shards.append(Shard(piece, labels[rows], potentials.like(parts), bounds[:-1]))
        self.potentials = [potential.without_rows() for potential in self.potentials]
        self.blocks = potentials.like(self.potentials)

    def objective(self, weights: Floats, lifted: Floats | None = None) -> tuple[float, Floats]:
        """`lifted` is `metric(weights)`. The gradient is in it, as `minimize` asks."""
        return Objective(self._watched_loss, self._penalty)(weights, lifted)

    @cached_property
    def _penalty(self) -> Penalty:
        precisions = [2 * potential.c2 for potential in self.potentials]
        if len(set(precisions)) == 1:
            return Penalty(precisions[0])
        return Penalty(np.repeat(precisions, [potential.size for potential in self.potentials]))

    def _watched_loss(self, lifted: Floats) -> tuple[float, Floats]:
        value, gradient, failures = self.loss(lifted)
        self.converged = not failures
        return value, gradient

    def loss(self, lifted: Floats) -> tuple[float, Floats, int]:
        """The examples' loss, its gradient, and the number of runs left unconverged."""
        value, gradient, failures = 0.0, np.zeros_like(lifted), 0
        for wave in spans(len(self.shards), 8 * count_threads(self.n_jobs)):
            shards = self.shards[wave]
            found = share(lambda shard: shard.evaluate(lifted), shards, self.n_jobs)
            for shard, (loss, slopes, converged) in zip(shards, found, strict=True):
                value, failures = value + loss, failures + (not converged)
                sparse_scores.scatter(gradient, shard.index, slopes)
        return value, gradient, failures

    def metric(self, weights: Floats) -> Floats:
        pairs = zip(self.potentials, self.spans, strict=True)
        return np.concatenate([potential.metric(weights[span]) for potential, span in pairs])

    def precondition(self, vector: Floats) -> Floats:
        pairs = zip(self.potentials, self.spans, strict=True)
        return np.hstack([potential.precondition(vector[:, span]) for potential, span in pairs])

    def steps(self, n_tokens: int) -> LBFGS:
        """L-BFGS for this problem. A longer memory saves passes, but costs in every weight."""
        size = max(self.spans[-1].stop, 1)
        is_diagonal = isinstance(self.blocks.nodes, Sparse) and not self.blocks.edges
        if size > MANY_WEIGHTS and is_diagonal and self._euclidean:
            scales = self.precondition(np.ones((1, size)))
            if 1e-3 < scales.min() <= scales.max() < 1e3:  # well within single precision
                memory = np.clip(min(60 * n_tokens, 10**7) // size, 20, 100)
                return LBFGS(int(memory), scales.astype(np.float32), single=True)
        return LBFGS(int(np.clip(min(30 * n_tokens, 2**22) // size, 10, 50)))

    @property
    def _euclidean(self) -> bool:
        return all(potential.euclidean for potential in self.potentials)

    def solve(
        self, earlier: Blocks | None, steps: LBFGS, **stopping: Any
    ) -> tuple[Blocks, FitReport]:
        """The fitted functions, from `earlier` ones if any. `stopping` goes to `minimize`."""
        start = np.zeros(self.spans[-1].stop)
        starts = zip(self.potentials, self.spans, earlier.flat() if earlier else (), strict=False)
        for potential, span, result in starts:
            start[span] = 0 if result is None else potential.start(result)
        metric = None if self._euclidean else self.metric
        steps.scales = self.precondition if steps.scales is None else steps.scales
        with serial_blas():
            weights, report = minimize(self.objective, start, steps, metric=metric, **stopping)
        if report.objective < -1e-6:
            reason = "the objective is negative, as no true likelihood's is; raise the penalties"
            report = replace(report, converged=False, reason=reason)
        elif not self.converged:
            reason = "inference did not converge at the last weights"
            report = replace(report, converged=False, reason=reason)
        pairs = zip(self.potentials, self.spans, strict=True)
        return self.blocks.like([p.result(weights[span]) for p, span in pairs]), report


class DaskFieldObjective(FieldObjective):
    """The same problem, where each shard of `workers` is a layout, its rows and its labels."""

    def __init__(self, workers: Shards, blank: ExampleLayout, potentials: Blocks) -> None:
        super().__init__(blank, np.empty(0, np.int32), potentials, None)
        self.workers = workers.map(_local_problem, potentials)

    def loss(self, lifted: Floats) -> tuple[float, Floats, int]:
        return self.workers.total(FieldObjective.loss, lifted)


def _local_problem(part: tuple[ExampleLayout, Matrix, Codes], potentials: Blocks) -> FieldObjective:
    layout, rows, labels = part
    problem = FieldObjective(
        layout, labels, potentials._replace(nodes=potentials.nodes.on(rows)), 1
    )
    del problem.potentials, problem.blocks  # its shards have all that `loss` needs
    return problem


def _assemble(layout: ExampleLayout, blocks: Blocks) -> Scores:
    unary, states = blocks.nodes, len(blocks.start)
    if layout.entered:
        unary[layout.firsts] += _entering(blocks)[0]
    elif blocks.start.any():
        unary[layout.firsts] += blocks.start
    if blocks.bias is not None:
        unary = (unary.reshape(-1, *blocks.bias.shape) + blocks.bias).reshape(unary.shape)
    if not blocks.edges:
        return Scores(unary, blocks.tables, per_edge=False)
    tables = blocks.tables[layout.kinds]
    for kind, rows in enumerate(blocks.edges):
        each = rows.reshape(-1, states, states)
        tables[layout.kinds == kind] += (
            (each[::2] + each[1::2].mT) / 2 if layout.symmetric else each
        )
    return Scores(unary, tables, per_edge=True)


def _entering(blocks: Blocks) -> tuple[Floats, Floats]:
    """The first label's scores with the one before summed out, and that one's distribution."""
    joint = blocks.start[:, None] + blocks.tables[0]
    scores = np.logaddexp.reduce(joint, axis=0)
    return scores, np.exp(joint - scores)


def _distribute(layout: ExampleLayout, blocks: Blocks, residuals: Scores) -> Blocks:
    """The adjoint of `_assemble`, at `blocks`."""
    unary, tables, per_edge = residuals
    start = unary[layout.firsts].sum(axis=0)
    bias = None if blocks.bias is None else unary.reshape(-1, *blocks.bias.shape).sum(axis=0)
    if layout.entered:
        moves = _entering(blocks)[1] * start
        start, tables = moves.sum(axis=1), tables + moves
    if not per_edge:
        return Blocks(unary, start, tables, (), bias)
    by_kind = [tables[layout.kinds == kind] for kind in range(layout.n_kinds)]
    sums = np.array([each.sum(axis=0) for each in by_kind])
    if layout.symmetric:
        by_kind = [np.stack([each, each.mT], axis=1) / 2 for each in by_kind]
    return Blocks(unary, start, sums, [each.reshape(-1, len(start) ** 2) for each in by_kind], bias)
