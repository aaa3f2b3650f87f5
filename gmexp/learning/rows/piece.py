"""A batch of training rows: its loss and gradient, and its expected statistics."""

from collections.abc import Collection, Mapping
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import first_true
from gmexp._base.errors import DataError, ModelError, listing
from gmexp._base.types import Floats
from gmexp._core.tables import softmax
from gmexp.data.points import Points
from gmexp.inference.rows.batch import Batch, Group
from gmexp.inference.rows.gaussians import settled
from gmexp.potentials.row_blocks import FeatureBlock, KernelBlock, LinearBlock
from gmexp.potentials.scoring import DensePart, features_part

DRIFT = 3  # in log-odds, over the last steps of a fit that has no optimum


Aims = Mapping[int, tuple[Floats, Floats]]  # natural parameters and their Hessian, by variable


class At(NamedTuple):
    """Parameters as shards take them. `vector` is the design's tables, then the lifted weights."""

    vector: Floats
    regressions: Floats


class Scoring(NamedTuple):
    """How rows are scored: the method that sums out missing values, or by pseudolikelihood."""

    method: str
    options: Mapping[str, Any]
    pseudo: bool
    skipped: Collection[int]  # variables whose factors were fitted apart
    along: bool = True  # whether rows that have times are joined by messages


class Piece:
    """A batch, with what each of its row blocks multiplies its weights by."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.entries = batch, batch.entries
        self.offset, self.shapes = np.zeros(self.entries.bounds[-1]), {}
        self.points: dict[int, Points] = {}
        self.parts: dict[int, Any] = {}
        self.firsts: Mapping[int, int] = {}  # where each part's weights start in a `vector`
        for number, block in enumerate(batch.form.blocks):
            if (points := self.entries.points(number)) is None:
                continue
            if isinstance(block, LinearBlock):
                self.parts[number] = DensePart(points, slice(0, points.shape[1] * block.cells))
                continue
            if isinstance(block, KernelBlock) and block.block.fixed is not False:
                if (function := batch.form.given_function(block)) is None:
                    raise ModelError(
                        f"{block.name!r} is fixed, so it needs its points and coefficients"
                    )
                self.offset[self.span(number)] = block.scores(
                    function, points, partial(self.entries.place, number)
                )
                continue
            if not isinstance(block, FeatureBlock):
                self.points[number] = points
                continue
            values, shape = block.values(points, partial(self.entries.place, number))
            if block.fixed:
                self.offset[self.span(number)] = values[:, 0]
                continue
            if values.shape[1]:  # a root's function of its parents has no weights
                self.parts[number] = features_part(values, block.cells)
            self.shapes[number] = shape
        self.matrix = self.entries.matrix
        self.has_gaps = bool(batch.hidden.any())
        if batch.form.likelihoods:
            self._check_offsets()

    def attached(self, firsts: Mapping[int, int], potentials: Mapping[int, Any]) -> "Piece":
        """A copy that also has the parts of these kernel blocks' potentials."""
        other = copy(self)
        other.parts, other.points, other.firsts = dict(self.parts), {}, firsts
        for number, points in self.points.items():
            rows = self.batch.form.expansions[number].rows(points)
            other.parts[number] = potentials[number].on(rows).part(slice(None))
        return other

    def span(self, number: int) -> slice:
        """A row block's place among the scores. The design's tables are block -1."""
        return slice(*self.entries.bounds[number + 1 : number + 3])

    def natural(self, vector: Floats, offset: bool = True) -> Floats:
        scores = self.offset.copy() if offset else np.zeros(len(self.offset))
        scores[self.span(-1)] = vector[self.span(-1)]
        for number, part in self.parts.items():
            scores[self.span(number)] = part.forward(
                vector[self.firsts[number] :][part.index]
            ).ravel()
        return self.matrix @ scores if self.entries.size else np.empty(0)

    def adjoint(self, residuals: Floats, size: int) -> Floats:
        """The gradient in a `vector` of that size, from the gradient in the natural parameters."""
        gradient, in_scores = np.zeros(size), self._transposed @ residuals
        gradient[self.span(-1)] = in_scores[self.span(-1)]
        for number, part in self.parts.items():
            outputs = self.batch.form.blocks[number].outputs
            found = part.adjoint(in_scores[self.span(number)].reshape(-1, outputs))
            gradient[self.firsts[number] :][part.index] += found
        return gradient

    def posterior(self, at: At, scoring: Scoring) -> tuple[float, Floats, list[Floats], int] | None:
        """Minus the log-likelihood, the rows' weight on each entry, `Logs.means`, and the number
        of unconverged runs. None if some row is impossible.
        """
        batch, failures = self.batch, 0
        if (found := batch.normalise(self.natural(at.vector), at.regressions)) is None:
            return None
        (logs, means, atoms), counts, (used, weights) = found, batch.counts.copy(), batch.counted
        value, sums = -float(logs[used] @ weights), np.zeros(len(atoms))
        for group in [*batch.groups, *filter(None, [batch.normaliser])]:
            weights = self._weights(group) * (-1 if group is batch.normaliser else 1)
            g, converged = group.add_expected(
                logs, weights, counts, scoring.method, scoring.options
            )
            value, failures = value - float(weights @ g), failures + (not converged)
            if group is not batch.normaliser:
                sums[group.rows] = g
        if atoms.any():
            value -= float(self.row_weights @ (settled(sums, atoms)[0] - sums))
        return (value, counts, means, failures) if np.isfinite(value) else None

    def expected(self, at: At, scoring: Scoring) -> tuple[Any, ...]:
        """The loss, the expected counts in the design's tables, and each regression's moments.

        Where no value is missing, the parameters may be unknown, and the loss is then NaN.
        """
        batch, regressions = self.batch, self.batch.form.regressions
        if not self.has_gaps and np.isnan(at.vector).all() and np.isnan(at.regressions).all():
            value, counts = np.nan, batch.counts
        else:
            value, counts, *_ = self.posterior(at, scoring) or (np.inf, np.zeros(batch.size + 2))
        sums = np.zeros(regressions.n_sums)
        for component in sorted(batch.components, key=lambda c: -c.size):  # the first is fastest
            weights = self.row_weights[component.rows]
            component.statistics(
                at.regressions, component.of(counts) / weights[:, None], weights, sums
            )
        tables = np.zeros(self.span(-1).stop)
        if self.entries.size:
            tables = (self._transposed @ counts[: self.entries.size])[self.span(-1)]
        return value, tables, *(regressions.moments(sums, name) for name in regressions.slots)

    def loss(self, at: At, scoring: Scoring) -> tuple[float, Floats, int]:
        """Minus the log-likelihood, its gradient, and the number of unconverged runs."""
        if (found := self.posterior(at, scoring)) is None:
            return np.inf, np.zeros(len(at.vector)), 0
        batch, (value, counts, means, failures) = self.batch, found
        counts[batch.runs[-1].span.stop if batch.runs else 0 :] *= -1
        for run, mean in zip(batch.runs, means, strict=True):
            if run.likelihood is None:
                softmax.mismatch(mean, run.of(counts))
                run.of(counts)[:] = mean
            else:
                run.of(counts)[:] = run.of(counts)[:, :1] * (mean - run.statistics)
        return value, self.adjoint(counts[: self.entries.size], len(at.vector)), failures

    def distance(self, at: At, aims: Aims) -> tuple[float, Floats, int]:
        """A quadratic that is least at the `aims`, and its gradient: a loss with no edges."""
        natural, value = self.natural(at.vector), 0.0
        residuals = np.zeros_like(natural)
        for variable, (aim, hessian) in aims.items():
            for cases in self.batch.cases[variable]:
                gaps = self.batch.theta(natural, variable, cases)[0] - aim
                self.batch.theta(residuals, variable, cases)[0][:] = pulls = (
                    gaps @ hessian / cases.each
                )
                value += np.vdot(gaps, pulls) / 2
        return value, self.adjoint(residuals, len(at.vector)), 0

    def drifting(self, before: Floats, after: Floats) -> set[int]:
        """The variables whose natural parameters are far apart at these two vectors.

        A likelihood's have the units of its values, so there its variance must collapse as well.
        """
        with np.errstate(invalid="ignore"):
            change = self.natural(np.nan_to_num(after - before), offset=False)
        if abs(change).max(initial=0) <= 1:
            return set()
        batch, old, new, found = self.batch, self.natural(before), self.natural(after), set()
        change[new == -np.inf] = 0
        for variable, each in batch.cases.items():
            likelihood = batch.form.likelihoods.get(variable)
            for cases in each:
                moves, *ends = (batch.theta(v, variable, cases)[0] for v in (change, old, new))
                far = (abs(moves).max(axis=1) if likelihood else np.ptp(moves, axis=1)) > DRIFT
                if likelihood and far.any():
                    first, last = (np.einsum("naa->na", likelihood.hessian(e[far])) for e in ends)
                    far = last < first / np.e
                if far.any():
                    found.add(variable)
        return found

    def refuse(self, at: At, scoring: Scoring) -> None:
        """Raise an error that names the first row whose loss is infinite, if there is one."""
        batch = self.batch
        logs = batch.logs(self.natural(at.vector), at.regressions).vector
        sums = batch.direct_sums(logs)
        for group in batch.groups:
            sums[group.rows] += group.log_partitions(logs, scoring.method, scoring.options)
        if row := first_true(sums == -np.inf):
            raise DataError(
                f"what is fixed gives {batch.rows.place(*row)} probability zero, "
                "whatever the weights"
            )

    @cached_property
    def _transposed(self) -> Any:
        return self.matrix.T

    @cached_property
    def row_weights(self) -> Floats:
        rows = self.batch.rows
        return np.ones(len(rows)) if rows.weights is None else rows.weights

    def _check_offsets(self) -> None:
        """Refuse a fixed -inf among a likelihood's natural parameters, which no weight can undo."""
        batch, form = self.batch, self.batch.form
        forbidden = self.offset == -np.inf
        forbidden[self.span(-1)] = form.design.offset == -np.inf
        if not forbidden.any():
            return
        reached = self.matrix @ forbidden.astype(float) != 0
        for local in (f for f in form.locals if f.variable in form.likelihoods):
            for cases in batch.cases.get(local.variable, ()):
                infinite, rows = batch.theta(reached, local.variable, cases)
                if not (at := first_true(infinite.ravel())):
                    continue
                scores = self.matrix[[cases.start + at[0]]].indices
                number = np.searchsorted(self.entries.bounds, scores[forbidden[scores]], "right")
                names = [form.blocks[number[0] - 2].name] if number[0] > 1 else local.blocks
                place = batch.rows.place(rows[at[0] // infinite.shape[1]])
                raise DataError(
                    f"what is fixed in {listing(names)} gives {form.names[local.variable]!r} a "
                    f"natural parameter of -inf in {place}, as the log of a zero exposure does; "
                    "drop the row, or leave that node missing"
                )

    def _weights(self, group: Group) -> Floats:
        is_shared = group is self.batch.normaliser and group.count == 1
        return self.row_weights.sum(keepdims=True) if is_shared else self.row_weights[group.rows]
