"""Exact Gaussian inference, from a sparse Cholesky factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_number, generator
from gmexp._base.errors import TooLargeError
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.memory import MEMORY_LIMIT, in_bytes
from gmexp._base.threads import merged, share, spans
from gmexp._base.types import Floats, Seed
from gmexp._core.gaussian.cholesky import Cholesky
from gmexp._core.gaussian.panels import Panels
from gmexp.data.real_rows import RealRows
from gmexp.data.scatter import Scatter, scatter_of
from gmexp.potentials.gaussian_form import GaussianForm
from gmexp.structure.pattern import Pattern

from .engine import GaussianEngine, GaussianSolution, NotDefiniteError

REFINEMENTS = 3  # solves from one factor of a stiff model, each from the last one's residual
CELLS = 2**22  # of right-hand sides in one solve
EVERY = slice(None)


class _Plan(NamedTuple):
    """What a `Cholesky` is made from, and the entries of the pattern that it covers."""

    panels: Panels
    entries: Floats
    root: Any
    kept: Any


class GaussianExact(GaussianEngine):
    """Conditioning by elimination; variances by Takahashi's recursion, never a dense inverse."""

    method = "exact"
    memory_limit: float = MEMORY_LIMIT

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.memory_limit, "memory_limit", "a number of bytes")

    def solve(self, evidence: Floats) -> GaussianSolution:
        return _ExactSolution(self, evidence)

    def log_densities(self, rows: RealRows) -> Floats:
        """Of each row, with its missing cells integrated out."""

        def task(span: slice) -> Floats:
            return self.block_densities(rows.block(span))

        self._prepare()
        return np.concatenate([np.zeros(0), *share(task, rows.spans, self.n_jobs)])

    def block_densities(self, block: Floats) -> Floats:
        """The same, of the columns of an (n, rows) array."""
        return self.log_density(*self._complete(block))

    def expected(self, rows: RealRows) -> tuple[float, Scatter]:
        """The weighted log-likelihood, and the statistics that are expected given the rows."""

        def task(span: slice) -> tuple[float, Scatter]:
            weights, unsure = rows.weights_in(span), np.zeros(len(self.entries))
            modes, log_volumes = self._complete(rows.block(span), weights, unsure)
            total = float(weights @ self.log_density(modes, log_volumes))
            sure = scatter_of(modes, weights, self.pattern.pairs)
            return total, Scatter(sure.weight, sure.mean, sure.products + unsure, sure.pairs)

        self._prepare()
        total, found = merged(task, rows.spans, self.n_jobs)
        return total, Scatter(found.weight, self.origin + found.mean, found.products, found.pairs)

    def plan(self, free: np.ndarray) -> _Plan:
        """For evidence that leaves at most these variables free."""
        try:
            return self._whole_plan
        except TooLargeError:
            if free.all():
                raise
        # The observed variables' edges play no part, and without them the factor may fit.
        pattern = self.pattern
        used = free[pattern.first] & free[pattern.second]
        thinned = Pattern(pattern.names, pattern.first[used], pattern.second[used])
        return self._plan_for(thinned, np.append(np.ones(pattern.n, bool), used))

    def check(self, failed: int) -> None:
        """Take what a factorisation gives."""
        if failed >= 0:
            raise NotDefiniteError.at(self.pattern.names[failed])

    @property
    def n_solves(self) -> int:
        return REFINEMENTS if self.root is not None and self.root.stiff else 1

    @cached_property
    def _whole_plan(self) -> _Plan:
        return self._plan_for(self.pattern, EVERY)

    def _plan_for(self, pattern: Pattern, kept: Any) -> _Plan:
        panels, root = pattern.panels(self.memory_limit), None
        if self.root is not None and self.root.stiff:
            # Rows that start early go first, so that each soon finds an empty place.
            matrix, rank = self.root.matrix, np.asarray(panels.rank)
            matrix = matrix[
                np.argsort(np.minimum.reduceat(rank[matrix.indices], matrix.indptr[:-1]))
            ]
            root = matrix.indptr.astype(np.int64), rank[matrix.indices], matrix.data
        return _Plan(panels, self.entries[kept], root, kept)

    def _prepare(self) -> None:
        """Normalise once, before threads would each do so."""
        self.log_density(np.zeros((self.pattern.n, 0)), 0.0)

    def _filled(self, block: Floats) -> Floats:
        return np.where(np.isnan(block), self._complete(block)[0] + self.origin[:, None], block)

    def _complete(
        self, block: Floats, weights: Floats | None = None, covariances: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Each row's mode as offsets, and its `log_volume`. Its covariance is added if asked."""
        free, offsets = np.isnan(block), block - self.origin[:, None]
        counts, log_dets = free.sum(axis=0), np.zeros(block.shape[1])
        if counts.any():
            np.copyto(offsets, 0, where=free)
            # Rows that miss the same values get the same key, so that they share a factor.
            gapped = np.flatnonzero(counts)
            keys = np.sqrt(np.arange(2, len(free) + 2)) @ free
            visits = gapped[np.argsort(keys[gapped])]
            panels, entries, root, kept = self.plan(free.max(axis=1))
            cholesky = Cholesky(panels, entries, root)
            for remaining in reversed(range(self.n_solves)):
                steps = self.pull(offsets)
                sums = None if remaining or covariances is None else np.zeros(len(entries))
                self.check(cholesky.solve_rows(free, visits, steps, log_dets, weights, sums))
                offsets += steps * free
            if covariances is not None:
                covariances[kept] += sums
        return offsets, (counts * LOG_TWO_PI - log_dets) / 2


class _ExactSolution(GaussianSolution):
    exact = True
    engine: GaussianExact

    def __init__(self, engine: GaussianExact, evidence: Floats) -> None:
        super().__init__(engine, evidence)
        # A DAG with no evidence knows its mean and determinant, and is factored only for variances.
        self._root = engine.root if np.count_nonzero(self.free) == len(evidence) else None
        if self._root:
            return
        plan = self._plan = engine.plan(self.free)
        cholesky = self._cholesky = self._factored()
        if plan.root is None and plan.kept is EVERY:  # the factor's own entries give the pull
            cholesky.condition(engine.theta, self.offsets)
            return
        for _ in range(engine.n_solves):
            self.offsets += cholesky.solve(engine.pull(self.offsets[:, None]))[:, 0]

    @property
    def log_det(self) -> float:
        return (self._root or self._cholesky).log_det

    @property
    def log_pivots(self) -> Floats:
        return self._cholesky.log_pivots()

    @cached_property
    def covariances(self) -> Floats:
        found, kept = self._cholesky.covariances(), self._plan.kept
        if kept is EVERY:
            return found
        entries = np.zeros(len(kept))
        entries[kept] = found
        return entries

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {"entries": self._plan.panels.size, "width": self._plan.panels.height}

    def joint(self, variables: Sequence[int]) -> Floats:
        n, count = len(self.free), len(variables)
        if 32 * count**2 > self.engine.memory_limit:
            raise TooLargeError(
                f"the covariance of these {count:,} variables is too large for "
                f"memory_limit={in_bytes(self.engine.memory_limit)}"
            )
        result = np.empty((count, count))
        for span in spans(count, max(1, CELLS // n)):
            units = np.zeros((n, span.stop - span.start))
            units[variables[span], np.arange(units.shape[1])] = 1
            result[:, span] = self._cholesky.solve(units)[variables]
        return (result + result.T) / 2

    def sample(self, n: int, seed: Seed) -> Floats:
        rng, draws = generator(seed), np.empty((len(self.free), n))
        mode = self.mode()[:, None]
        for span in spans(n, max(1, min(CELLS // max(len(mode), 1), 256))):
            noise = rng.standard_normal(draws[:, span].shape)
            draws[:, span] = mode + self._cholesky.solve(noise, whole=False)
        return draws

    @cached_property
    def _plan(self) -> _Plan:
        return self.engine.plan(self.free)

    @cached_property
    def _cholesky(self) -> Cholesky:
        return self._factored()

    def _factored(self) -> Cholesky:
        cholesky = Cholesky(*self._plan[:3])
        self.engine.check(cholesky.factor(self.free))
        return cholesky


def engine_at(form: GaussianForm, weights: Floats, origin: Floats | None = None) -> GaussianExact:
    """The exact engine of a compiled model at these weights.

    `origin` is an estimate of an undirected model's mean. Working about it keeps the digits that
    `h` alone loses far from zero.
    """
    natural = form.forward(weights)
    if form.conditionals is not None:
        theta, mean, root = form.conditionals.joint(form.conditionals.regressions(natural))
        return GaussianExact(theta, form.pattern, mean, root)
    raw = GaussianExact(natural, form.pattern, np.zeros(form.pattern.n))
    return raw if origin is None else raw.about(origin)
