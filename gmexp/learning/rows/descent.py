"""The penalised objective of a form, over all its potentials, and its minimum from a start."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.errors import DataError, ModelError, listing
from gmexp._base.matrices import generalised_inverse
from gmexp._base.types import Floats, Label, Offsets
from gmexp.data.points import stacked
from gmexp.data.shards import Shards
from gmexp.learning.objective import Objective, Penalty
from gmexp.learning.settings import FitSettings
from gmexp.learning.tables.fit import SOFT_ZERO
from gmexp.optimize.descent import ROUNDING, minimize
from gmexp.optimize.report import FitReport
from gmexp.potentials.form import Form
from gmexp.potentials.row_blocks import KernelBlock, Shape
from gmexp.potentials.scoring import check_weights
from gmexp.priors.nodes import NodePriors

from .curvature import (
    MOST_EXPLICIT,
    Coordinates,
    Preconditioner,
    Smooth,
    Steps,
    curvature,
    off_centre,
    smooth_budget,
)
from .identifiable import count_parameters
from .information import plain_information
from .piece import Aims, At, Scoring
from .shard import PILOT, RowShard, statistics_of

CANCELLED = 1e-6  # the relative rounding of an objective whose large weights cancel
RESCALE = "centre and scale any input or real node that is huge, or far from zero for its spread"


class Training(NamedTuple):
    """The rows of a fit, as shards of `MixedRows`, with what `summarise` says of them.

    `sized` gives the form again, once the data has shown the shapes of feature functions' weights.
    """

    form: Form
    sized: Callable[[Mapping[Label, Shape]], Form]
    settings: FitSettings
    priors: NodePriors
    rows: Shards
    weight: float
    n_rows: int
    observed: Floats
    hidden: Floats


class Point(NamedTuple):
    """The design's weights and then each expansion's; and the linear Gaussian parameters."""

    weights: np.ndarray
    regressions: np.ndarray


class Problem:
    """The likelihood of some factors, by their variables; -1 is the undirected part.

    Descent moves the weights of those that are `open`.
    """

    def __init__(
        self, training: Training, factors: Collection[int], opened: Collection[int]
    ) -> None:
        form, settings = training.form, training.settings
        self.training, self.settings, self.unconverged = training, settings, False
        self.inference = settings.engine(False, not form.field_variables, 1e-10)
        skipped = {-1, *(local.variable for local in form.locals)} - set(factors)
        scoring = Scoring(*self.inference, settings.pseudolikelihood, skipped)
        shards = training.rows.map(RowShard.of, form, scoring, bool(opened))
        needs = shards.gather(RowShard.needs)
        shapes = {name: shape for each, _ in needs for name, shape in each.items()}
        self.form = training.sized(shapes) if shapes else form
        self.design, self.drifting = self.form.design, set[int]()
        self.names = self.form.blocks_of(opened)
        self._last: tuple[At | None, Any] = None, None
        self.potentials: dict[int, Any] = {}
        self.information: dict[str, Any] | None = None  # at the optimum, where that is at hand
        self.spans: dict[int, slice] = {}
        firsts = self._place_blocks([points for _, points in needs])
        portable = {number: potential.portable() for number, potential in self.potentials.items()}
        self.shards = shards.map(RowShard.attached, firsts, portable)
        n = self.design.n_weights
        self.moving = np.ones(self.size, bool)
        self.moving[:n] = self.design.mask_of(self.names) & ~self.design.held
        self.precision, self.location = np.ones(self.size), np.zeros(self.size)
        if opened:
            self.precision[:n], self.location[:n] = training.priors.on_weights(self.design)
        self.has_gaps = bool(training.hidden[list(self.form.scope_of(factors))].any())
        # With missing values, a given zero is part of the model. Otherwise the data decide.
        self.zeros = self.moving[:n] & (self.design.weights == -np.inf) & (self.precision[:n] == 0)
        self.zeros &= self.has_gaps
        self.moving[:n] &= ~self.zeros
        self.precision *= self.moving

    def given(self) -> tuple[Floats, np.ndarray]:
        """The current weights, with 0 for those that there are none of; and a mask of those."""
        n, weights, unknown = self.design.n_weights, np.zeros(self.size), np.ones(self.size, bool)
        unknown[:n] = np.isnan(self.design.weights)
        weights[:n] = np.where(unknown[:n], 0, self.design.weights)
        weights[self.moving & (weights == -np.inf)] = SOFT_ZERO
        for number, span in self.spans.items():
            if (function := self.form.given_function(self.form.expansions[number])) is not None:
                weights[span], unknown[span] = self.potentials[number].start(function), False
        return weights, unknown

    def at(self, point: Point) -> At:
        return self._at(point, self._metric(point.weights))

    def penalty(self, point: Point) -> float:
        weights = np.where(self.moving, point.weights, 0)
        return Penalty(self.precision, self.location)(weights, self._metric(weights))[0]

    def descend(
        self, start: Point, max_iter: int | None = None, aims: Aims | None = None, slack: float = 1
    ) -> tuple[Point, FitReport]:
        """Minimise the objective; or the distance from `aims`, with the penalty over `slack`."""
        settings, precision, rows = self.settings, self.precision / slack, self.training
        approximate, is_inner = self.inference[0] != "exact", max_iter is not None
        tol = settings.tol if settings.tol is not None else 1e-6 if approximate else 1e-7
        is_convex = not self.has_gaps and (settings.pseudolikelihood or not self.form.field)
        exact = is_convex and rows.n_rows <= PILOT and self._leading.size >= self.moving.sum()
        every = settings.optimizer == "newton" or (exact and not settings.optimizer)
        limit = settings.max_iter if max_iter is None else max_iter
        nearly: list[Floats] = []  # the point at which the fit had almost converged

        def run(weights: Floats, limit: int, fine: bool) -> tuple[Floats, FitReport, Steps]:
            steps = Steps(partial(self._preconditioner, start, aims, precision, fine), every, exact)

            def measure(vector: Floats, gradient: Floats) -> float:
                size = steps.decrement(vector, gradient) / rows.weight**0.5
                if size > 1e-3:
                    nearly.clear()
                nearly.extend([vector[-1]] if size < 1e-4 and not nearly else [])
                # Newton's steps crawl along a direction that is wrongly flat, so end this run.
                is_crawling = exact and not (fine or is_inner or steps.taken % 30)
                return -1.0 if is_crawling and steps.doubts(rows.weight) else size

            found, report = minimize(
                Objective(partial(self._loss, start, aims), Penalty(precision, self.location)),
                weights,
                steps,
                tol=1e-3 if aims else tol,
                max_iter=limit,
                metric=self._metric if self.potentials else None,
                title=None if is_inner else "fit",
                measure=measure,
                stall=1e-12 * self.has_gaps,  # a hidden node's best table may lie at infinity
                rounding=CANCELLED if fine else ROUNDING,
            )
            return found, report, steps

        found, report, steps = run(np.where(self.moving, start.weights, 0), limit, False)
        is_stuck = not report.converged and report.n_iter < limit and not approximate
        # A second, fine run tells flat directions from nearly flat ones, and bears more rounding.
        if not is_inner and (is_stuck or (report.converged and steps.doubts(rows.weight))):
            found, second, steps = run(found, limit - report.n_iter, True)
            report = second.after(report)
            if report.converged and self._noise(start, found) > CANCELLED * rows.weight:
                report = replace(report, converged=False, reason="rounding hides the optimum")
            if not report.converged:
                report = replace(report, reason=f"{report.reason}; {RESCALE}")
        if report.converged and not is_inner and (names := self._off_centre()):
            reason = f"an input of {listing(names)} is too nearly constant to be sure; {RESCALE}"
            report, nearly[:] = replace(report, converged=False, reason=reason), []
        point = start._replace(weights=np.where(self.moving, found, start.weights))
        if approximate and report.converged and self._is_feasible(point) and self.unconverged:
            report = replace(report, converged=False, reason=f"{settings.method} did not converge")
        if nearly and is_convex and not is_inner and not precision[self.moving].all():
            vectors = self._at(point, nearly[0]).vector, self.at(point).vector
            self.drifting = set().union(*self.shards.gather(RowShard.drifting, *vectors))
        if is_convex and report.converged and not (is_inner or self.form.field or self.potentials):
            self._keep_information(point, steps.made_at / rows.weight**0.5)
        return point, report

    def _keep_information(self, point: Point, distance: float) -> None:
        """The last preconditioner's Hessian serves, if it was made near enough to the optimum."""
        places = self._leading.explicit
        if not 0 < len(places) == self.moving.sum():
            return
        if distance > (2e-2 if self._hessian[1] else 1e-5):
            self._preconditioner(point, None, self.precision, False, point.weights[None])
        matrix = self._hessian[0] + np.diag(self.precision[places])
        self.information = plain_information(self.design, places, matrix, self._hessian[1])
        if count_parameters(self.form) is None:
            self.information["rank"] = self._rank(point, places)

    def _rank(self, point: Point, places: Offsets) -> int | None:
        """How many of these weights the rows tell apart; None if the Hessian cannot say."""
        flat, weights = generalised_inverse(self._hessian[0])[1], point.weights.copy()
        if flat.size:  # sampling or rounding may mislead, so test a long step on all rows
            before = self._loss(point, None, weights)[0]
            weights[places] += 1e4 * flat @ np.random.default_rng(0).normal(size=flat.shape[1])
            if not abs(self._loss(point, None, weights)[0] - before) <= 1e-11 * abs(before):
                return None
        return len(places) - flat.shape[1]

    def feasible(self, start: Point) -> Point:
        """`start`, or else weights that keep each likelihood near its fit with no inputs."""
        if self._is_feasible(start):
            return start
        weights, rows, aims = start.weights.copy(), self.training, {}
        if self.zeros.any():
            weights[: len(self.zeros)][self.zeros] = SOFT_ZERO
            self.moving[: len(self.zeros)] |= self.zeros
            self.zeros[:] = False
            vars(self).pop("_leading", None)
            return self.feasible(start._replace(weights=weights))
        for variable, likelihood in self.form.likelihoods.items():
            if rows.observed[variable] and variable not in self.form.gaussian:
                (sums,) = rows.rows.total(statistics_of, self.form, variable)
                aim = likelihood.fit_moments(sums[None] / rows.observed[variable])
                aims[variable] = aim[0], likelihood.hessian(aim)[0]
        for slack in (1e2, 1e5, 1e8) if aims else ():
            if self._is_feasible(start := self.descend(start, 50, aims, slack)[0]):
                return start
        self.shards.gather(RowShard.refuse, self.at(start))
        raise ModelError("the fit cannot start: the data is impossible at the starting parameters")

    def jittered(self, start: Point, unknown: np.ndarray, rng: np.random.Generator) -> Point:
        """A random point near `start`, at which log probabilities differ by about 1."""
        diagonal = self.shards.total(curvature, self.at(start).vector, None, self._leading)[1]
        step = np.zeros(self.size)
        step[: len(diagonal)] = (
            np.sqrt(self.training.weight / np.where(diagonal > 0, diagonal, np.inf)) / 2
        )
        for span, _ in self.design.slots.values():
            step[span] /= max(1, (span.stop - span.start) / 4) ** 0.5
        step *= rng.normal(size=len(step))
        for span, (anchors, basis, _, _), loadings, _ in self._leading.smooth.values():
            draw = rng.normal(size=(basis.shape[1], loadings.shape[1]))
            step[span].reshape(-1, len(loadings))[anchors] = basis @ draw @ np.linalg.pinv(loadings)
        step *= unknown & self.moving
        while step.any() and not self._is_feasible(
            start._replace(weights=start.weights + 2 * step)
        ):
            step /= 2
        return start._replace(weights=start.weights + step)

    def named(self, point: Point) -> dict[Label, Any]:
        """The weights of the open factors' blocks."""
        found = self.design.named(point.weights)
        for number, block in self.form.expansions.items():
            function = self.form.given_function(block)
            if number in self.spans:
                function = self.potentials[number].result(point.weights[self.spans[number]])
            if function is not None:
                found[block.name] = block.fitted(function)
        return {name: weights for name, weights in found.items() if name in self.names}

    def _place_blocks(self, points: list[Mapping[int, Any]]) -> dict[int, int]:
        """Make the expansions' potentials. Return where each row block's weights start."""
        design, firsts, self.size = self.design, {}, self.design.n_weights
        for number, block in enumerate(self.form.blocks):
            own = [each[number] for each in points if number in each]
            if block.name in design.slots:
                firsts[number] = design.size + design.slots[block.name].span.start
            elif isinstance(block, KernelBlock) and own:
                n_jobs = self.settings.options.get("n_jobs")
                potential = self.potentials[number] = block.potential(
                    stacked(own), self.settings.seed, n_jobs
                )
                self.spans[number] = slice(self.size, self.size + potential.size)
                firsts[number], self.size = design.size + self.size, self.size + potential.size
        check_weights(self.size)
        unseen = {block.name for k, block in enumerate(self.form.blocks) if k not in firsts}
        if names := [name for name in self.form.unknown() if name in unseen & self.names]:
            raise DataError(f"no row observes the nodes of {listing(names)}, or their descendants")
        return firsts

    @cached_property
    def _leading(self) -> Coordinates:
        moving = np.flatnonzero(self.moving[: self.design.n_weights])
        explicit = moving
        if len(moving) > MOST_EXPLICIT and self.form.lags:  # biases and transitions overlap most
            explicit = np.intersect1d(moving, self.design.matrix.indices)
        explicit = explicit if len(explicit) <= MOST_EXPLICIT else moving[:0]
        smooth, first = {}, len(explicit)
        most = smooth_budget(self.training.n_rows, self.form) if self.potentials else 0
        for number, potential in self.potentials.items():
            loadings = self.form.expansions[number].loadings()
            count = max(1, most // len(self.potentials) // loadings.shape[1])
            smooth[number] = Smooth(
                self.spans[number], potential.directions(count), loadings, first
            )
            first = smooth[number].coordinates.stop
        return Coordinates(self.design.matrix, explicit, smooth)

    def _metric(self, weights: Floats) -> Floats:
        lifted = weights.copy()
        for number, span in self.spans.items():
            lifted[span] = self.potentials[number].metric(weights[span])
        return lifted

    def _at(self, base: Point, lifted: Floats) -> At:
        """The parameters with `lifted` for the weights that move."""
        lifted = np.where(self.moving, lifted, base.weights)
        tables = self.design.forward(lifted[: self.design.n_weights])
        return At(np.concatenate([tables, lifted]), base.regressions)

    def _loss(self, base: Point, aims: Aims | None, lifted: Floats) -> tuple[float, Floats]:
        at, (last, found) = self._at(base, lifted), self._last
        # A start that was tested for feasibility is asked for again at once.
        if (
            aims
            or last is None
            or not all(np.array_equal(*pair, True) for pair in zip(at, last, strict=True))
        ):
            found = self.shards.total(RowShard.loss, at, aims)
            self._last = None if aims else at, found
        value, in_vector, failures = found
        in_tables, gradient = np.split(in_vector.copy(), [self.design.size])
        gradient[: self.design.n_weights] += self.design.adjoint(in_tables)
        self.unconverged = failures > 0
        return value, gradient * self.moving

    def _off_centre(self) -> list[Label]:
        """The blocks with a feature that the preconditioner cannot tell from an intercept."""
        is_whole = len(self._leading.explicit) == self.moving[: self.design.n_weights].sum()
        ratio = 1e11 if is_whole else 1e4  # with only a diagonal
        found = self.shards.gather(off_centre, self.moving & (self.precision == 0), ratio)
        return list(dict.fromkeys(name for names in found for name in names))

    def _noise(self, base: Point, weights: Floats) -> float:
        """How much the loss varies with the last digits of the weights."""
        lifted = self._metric(weights)
        return np.ptp([self._loss(base, None, lifted * (1 + k * 1e-14))[0] for k in (-1, 1, 0)])

    def _is_feasible(self, point: Point) -> bool:
        return self._loss(point, None, self._metric(point.weights))[0] < np.inf

    def _preconditioner(
        self, base: Point, aims: Aims | None, precision: Floats, fine: bool, point: Floats
    ) -> Preconditioner:
        vector, moving = self._at(base, point[-1]).vector, self.moving[: self.design.n_weights]
        hessian, diagonal, left_out = self.shards.total(curvature, vector, aims, self._leading)
        self._hessian = hessian, left_out > 0
        found = Preconditioner(hessian, diagonal, precision, moving, self._leading)
        if fine and found.flat.any():
            found.refine(lambda B: self.shards.total(curvature, vector, aims, self._leading, B)[0])
        return found
