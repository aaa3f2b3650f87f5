"""One call of `fit` on a form: each factor by the fastest way that is open to it.

A lone expansion is a Gaussian process. Tables and linear Gaussians have closed forms, and EM where
there are gaps. All else descends. Where both kinds meet a gap, each step of EM is followed by a
few of descent on the same likelihood (ECME; Liu and Rubin 1994).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gmexp._base.checks import generator
from gmexp._base.errors import DataError, UnsupportedError, listing, warn
from gmexp._base.threads import serial_blas
from gmexp._base.types import Label
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.shards import Shards
from gmexp.learning.objective import check_optimizer
from gmexp.learning.restarts import THOROUGH, Restarts
from gmexp.learning.settings import RESTARTS, FitSettings
from gmexp.learning.tables.fit import SOFT_ZERO
from gmexp.optimize.em import best_run, expectation_maximization
from gmexp.optimize.report import FitReport
from gmexp.potentials.form import Form, Local
from gmexp.potentials.row_blocks import KernelBlock, Shape
from gmexp.priors import Dirichlet, Normal
from gmexp.priors.nodes import NodePriors

from .climb import climb
from .closed_forms import ClosedForm, Expected, GaussianNode, TableNode
from .descent import Point, Problem, Training
from .guess import guessed, start_as_usual
from .one_node import OneNode
from .pairwise import fit_pairwise
from .piece import At, Scoring
from .shard import RowShard, opening, read_shard, summarise

SAMPLE = 2**12  # rows from which EM's starts are guessed
EVIDENCE = "log_marginal_likelihood_"
INNER_STEPS = 3
WARM_UP = 3  # steps of EM before those along the gradient


class RowFit:
    """`weights` and `results` fill up as the parts are fitted."""

    def __init__(
        self,
        form: Form,
        sized: Callable[[Mapping[Label, Shape]], Form],
        frames: Shards,
        settings: FitSettings,
    ) -> None:
        check_optimizer(settings.optimizer or "lbfgs")
        settings.engine(False, not form.field_variables, 0)  # refuses a wrong method
        blocks = {form.names[local.variable]: local.blocks for local in form.locals}
        rows, priors = frames.map(read_shard, form), NodePriors(settings.prior, blocks)
        self.training = Training(form, sized, settings, priors, rows, *rows.total(summarise, form))
        if not self.training.weight:
            raise DataError("the data has no rows, or none with any weight")
        self.form, self.settings, self.rng = form, settings, generator(settings.seed)
        hidden = self.training.hidden > 0
        unseen = (
            set(np.flatnonzero(hidden & (self.training.observed == 0)).tolist()) - form.lags.keys()
        )
        self.is_symmetric = bool(unseen)
        self.n_states = sum(form.sizes[v] for v in unseen - form.likelihoods.keys())
        # EM creeps where numbers are hidden, most of all along a chain.
        self.is_state_space = bool(form.lags) and bool(unseen) and unseen <= form.gaussian
        factors = [local.variable for local in form.locals] + [-1] * bool(form.field_variables)
        self.gapped = {f.variable for f in form.locals if hidden[[*f.summed, f.variable]].any()}
        self.gapped |= {-1} if hidden[form.field_variables].any() else set()
        self.closed = self._closed_forms()
        for node in self.closed:
            if self.is_state_space and isinstance(node, GaussianNode):
                node.may_vanish = node.local.variable in unseen
        names = {node.name for node in self.closed}
        self.counted = {f.variable for f in form.locals if f.blocks and f.blocks[0] in names}
        self.open = set(factors) - self.counted
        for variable in self.open:
            priors.of(form.names[variable] if variable >= 0 else None, [Normal])
        priors.check_taken()
        self.weights: dict[Label, Any] = {}
        self.results: dict[str, Any] = {"_rows": self.training.weight}
        self.evidences: dict[int, Any] = {}  # of each Gaussian process, or a function for it

    def run(self) -> tuple[dict[Label, Any], dict[str, Any]]:
        """Each block's weights by name, and the model's other results."""
        reports, closed = self._fit_processes(), self.counted
        is_bayesian = self.open <= self.evidences.keys()
        is_bayesian &= all(node.prior is not None for node in self.closed)
        together = self.open if self.gapped & closed and self.gapped & self.open else set()
        with serial_blas():
            if closed:
                reports.append(
                    self._fit_closed(
                        Problem(self.training, closed | together, together), is_bayesian
                    )
                )
            if (
                self.open == {-1}
                and not self.is_symmetric
                and (field := fit_pairwise(self.training))
            ):
                self.weights.update(field[0])
                reports.append(field[1])
            elif self.open and not together:
                reports.append(self._descend(Problem(self.training, self.open, self.open)))
        if is_bayesian and self.evidences:
            parts = [self.results.get(EVIDENCE, 0.0), *self.evidences.values()]
            is_known = not any(map(callable, parts))
            self.results[EVIDENCE] = sum(parts) if is_known else partial(_total, parts)
        reports = reports or [FitReport.closed_form(0)]
        main = min(reports, key=lambda report: (report.converged, -report.n_iter))
        report = main.shifted(sum(other.objective for other in reports if other is not main))
        return self.weights, {**self.results, "fit_report_": report}

    def _closed_forms(self) -> list[ClosedForm]:
        form, priors = self.form, self.training.priors
        gaussian = {local.blocks[0]: local for local in form.locals if local.regression}
        owners = defaultdict(list)
        for local in form.locals:
            for name in local.blocks:
                owners[name].append(local)
        shared = form.blocks_of([-1])
        plain = [own for name, own in owners.items() if name not in shared and self._is_table(own)]
        tables = [local for own in plain for local in own]
        nodes = [TableNode(form, own[0], priors) for own in plain]
        # If descent must sum out the same missing values, it is faster to let it move tables too.
        by_em = not self.gapped - {local.variable for local in tables} or bool(
            self.gapped & form.gaussian
        )
        counted = [
            node
            for node in nodes
            if isinstance(node.prior, Dirichlet)
            or (
                node.prior is None
                and not self.settings.optimizer
                and (by_em or node.local.variable not in self.gapped)
            )
        ]
        return [
            *counted,
            *(GaussianNode(form, f, priors, f.variable in self.gapped) for f in gaussian.values()),
        ]

    def _is_table(self, owners: Sequence[Local]) -> bool:
        """Whether these factors are all one free table, and nothing else."""
        if any(f.reads or f.variable in self.form.likelihoods for f in owners):
            return False
        names = {self.form.table_of(local) for local in owners}
        if (
            len(names) > 1
            or (name := names.pop()) is None
            or len({f.terms[0].number for f in owners}) > 1
        ):
            return False
        held = self.form.design.held[self.form.design.slots[name].span]
        return bool(held.all() or not held.any())

    def _fit_processes(self) -> list[FitReport]:
        """Fit the Gaussian processes that are tuned, or that their own solvers fit faster."""
        form, reports = self.form, []
        owners: dict[int, list[KernelBlock]] = defaultdict(list)
        for block in form.expansions.values():
            owner = block.uses[0].owner
            owners[owner if owner >= 0 else form.field_variables[0]].append(block)
        for variable, blocks in owners.items():
            try:
                node, rows = OneNode(form, variable), self._plain_rows(variable, blocks)
                is_taken = node.tuned or (node.is_shortcut and not self.settings.optimizer)
                data = node.read(node.observed(rows)) if is_taken else None
            except UnsupportedError as reason:
                free = [b for b in blocks if b.block.fixed is False]
                if names := [b.name for b in free if b.declared.optimize]:
                    warn(f"the kernel of {listing(names)} is not tuned, as {reason}", UserWarning)
                continue
            self.evidences[variable] = partial(_evidence, node, rows, self.weights)
            if data is not None:
                functions, report, evidence = node.fit(data, self.settings.seed)
                for block, function in zip(node.expansions, functions, strict=True):
                    self.weights[block.name] = block.fitted(function)
                if evidence is not None:
                    self.evidences[variable] = float(evidence)
                self.open.remove(variable)
                reports.append(report)
        return reports

    def _plain_rows(self, variable: int, blocks: Sequence[KernelBlock]) -> MixedRows:
        """The rows, if a Gaussian process's solvers can learn these blocks from them."""
        shards, name = self.training.rows, self.form.names[variable]
        if type(shards) is not Shards or shards.parts[0].weights is not None:
            raise UnsupportedError("the rows are on Dask, or have weights")
        is_hidden = self.training.hidden[variable] or variable in self.form.lags
        if is_hidden or not self.training.observed[variable]:
            raise UnsupportedError(f"{name!r} is missing where it must be summed out")
        if any(block.block.fixed is not False for block in blocks):
            raise UnsupportedError(f"an expansion of {name!r} is fixed")
        return shards.parts[0]

    def _descend(self, problem: Problem) -> FitReport:
        weights, unknown = problem.given()
        start = problem.feasible(Point(weights, self.form.regressions.weights))
        is_hidden = self.is_symmetric and problem.has_gaps
        is_flat = is_hidden and _is_flat(weights[problem.moving & ~unknown])
        count = self.settings.n_init or (RESTARTS if is_hidden else 1)
        if not (problem.has_gaps and (is_flat or (unknown & problem.moving).any())):
            count = 1
        varied = unknown | is_flat
        is_plain = not (is_hidden and unknown[problem.moving].all())
        starts = (
            start if is_plain and not run else problem.jittered(start, varied, self.rng)
            for run in range(count)
        )
        point, report = best_run(map(problem.descend, starts))
        if problem.information and not problem.drifting:
            self.results.setdefault("_seen", {})["information"] = problem.information
        self.weights.update(problem.named(point))
        if names := [self.form.names[variable] for variable in sorted(problem.drifting)]:
            warn(
                f"the data separate the values of {listing(names)}, so the likelihood has no "
                "maximum; the weights stopped at large finite values, and prior=Normal() "
                "would hold them",
                UserWarning,
            )
        return report

    def _fit_closed(self, problem: Problem, is_bayesian: bool) -> FitReport:
        weights, unknown = problem.given()
        given = Point(weights, self.form.regressions.weights)
        if problem.has_gaps:
            point, report = self._em(problem, given, unknown)
            value, seen = self._expected(problem.shards, problem.at(point))
            self._maximize(seen, point, True)  # which notes the doubts of the run that won
        else:
            _, seen = self._expected(problem.shards, _unknown(problem.at(given)))
            point = self._maximize(seen, given, False)
            if (value := self._loss(seen, point)) == np.inf:
                problem.shards.gather(RowShard.refuse, problem.at(point))
            report = FitReport.closed_form(value + self._penalty(seen, point))
        named = problem.design.named(point.weights) | self.form.regressions.named(point.regressions)
        self.weights.update({node.name: named[node.name] for node in self.closed})
        self.weights.update(problem.named(point))
        for node in self.closed:
            # A sequence has only one first step, so too few rows for it deserve no warning.
            for doubt in node.doubts if node.local.variable not in self.form.initial else ():
                warn(doubt, UserWarning)
        self.results.setdefault("_seen", {}).update(
            counts={n.name: n.counts(seen) + n.alpha for n in self.closed if type(n) is TableNode},
            moments={name: [m.weights, m.means, m.products] for name, m in seen.moments.items()},
            gaps=problem.has_gaps,
        )
        if self.form.lags:
            first = (node for node in self.closed if node.local.variable in self.form.lags)
            self.results["n_unlearnt"] = sum(node.n_unlearnt for node in first)
        if updated := {n.node: n.posterior(seen) for n in self.closed if n.prior is not None}:
            self.results["posterior_"] = {
                node: posterior for node, (posterior, _) in updated.items()
            }
            self.results["_had_gaps"] = problem.has_gaps
        if is_bayesian:  # with missing values, Cheeseman and Stutz's approximation
            evidence = sum(evidence for _, evidence in updated.values())
            self.results[EVIDENCE] = float(evidence + self._loss(seen, point) - value)
        return report

    def _em(self, problem: Problem, given: Point, unknown: np.ndarray) -> tuple[Point, FitReport]:
        def expect(point: Point) -> tuple[float, Expected]:
            value, seen = self._expected(problem.shards, problem.at(point))
            return value + self._penalty(seen, point) + problem.penalty(point), seen

        def maximize(seen: Expected, point: Point) -> Point:
            point = self._maximize(seen, point, True)
            return problem.descend(point, INNER_STEPS)[0] if problem.moving.any() else point

        settings, scale = self.settings, self.training.weight
        climbs = bool(settings.optimizer or self.is_state_space) and not problem.moving.any()
        climbs &= all(node.prior is None for node in self.closed)
        stuck = [n.node for n in self.closed if type(n) is GaussianNode and n.is_noiseless]
        if stuck and self.is_state_space and not climbs:
            warn(
                f"EM cannot move the weights of {listing(stuck)}, whose variance is 0, so they "
                "stay near their start; fix them, or fit with no prior",
                UserWarning,
            )

        def run_from(start: Point) -> tuple[Point, FitReport]:
            tol, steps = 1e-8 if settings.tol is None else settings.tol, settings.max_iter
            point, report = expectation_maximization(
                expect,
                maximize,
                [start],
                tol=tol,
                max_iter=min(steps, WARM_UP) if climbs else steps,
                scale=scale,
            )
            if not climbs or report.n_iter == steps:
                return point, report
            tol = (1e-7 if settings.tol is None else settings.tol) * scale**0.5
            point, rest = climb(self.closed, expect, point, tol, steps - report.n_iter)
            history = report.history + rest.history[1:]
            return point, replace(rest, n_iter=len(history) - 1, history=history)

        collapsed: list[Point] = []
        passes = 2 * len(self.form.locals)
        restarts = Restarts(scale, self.n_states, lambda p: any(p is c for c in collapsed), passes)
        usual = RESTARTS if self.is_symmetric and not self.is_state_space else 1
        count = settings.n_init or (THOROUGH if self.n_states else usual)

        def noted(start: Point) -> tuple[Point, FitReport]:
            run = run_from(start)
            # Without a hidden label, a variance of 0 can be a true maximum.
            if self.n_states and any(node.is_collapsed for node in self.closed):
                collapsed.append(run[0])
            return run

        def best_of(free: Point) -> tuple[Point, FitReport]:
            starts = self._starts(problem, given, free)
            return restarts.search(lambda _: noted(next(starts)), count)

        unknowns = Point(unknown, np.isnan(given.regressions))
        if (
            any(node.own(unknowns).any() for node in self.closed)
            or (unknown & problem.moving).any()
        ):
            return best_of(unknowns)
        run = noted(self._possible(problem, given))
        # Given parameters that are the same in each hidden state are a saddle, where EM stops.
        if (
            not self.is_symmetric
            or run[1].n_iter > 2
            or self.is_state_space
            or self.settings.max_iter <= 2
        ):
            return run
        free = Point(given.weights > -np.inf, ~self.form.regressions.held)
        free.weights[: problem.design.n_weights] &= ~problem.design.held
        return restarts.best([run, best_of(free)])

    def _starts(self, problem: Problem, given: Point, unknown: Point) -> Iterator[Point]:
        """For the parameters not given, closed forms on a sample that is completed by guesses."""
        sample = max(self.training.rows.gather(opening, SAMPLE), key=len)
        skipped = set(range(-1, len(self.form.names))) - self.counted
        while True:
            rows = guessed(self.form, sample, self.rng)
            shard = RowShard.of(rows, self.form, Scoring("exact", {}, False, skipped, False), False)
            _, seen = self._expected(Shards([shard]), _unknown(problem.at(given)))
            smoothed = seen._replace(tables=seen.tables + 0.5)
            guess = self._maximize(smoothed, given, False)
            for node in self.closed:
                if node.local.regression and node.local.variable in self.form.lags:
                    start_as_usual(node.own(guess), rows.columns[node.node])
            start = self._possible(problem, Point(*map(np.where, unknown, guess, given)))
            is_varied = self.is_symmetric and problem.moving.any()
            yield problem.jittered(start, unknown.weights, self.rng) if is_varied else start

    def _possible(self, problem: Problem, start: Point) -> Point:
        """`start`, with its tables' zeros softened if a prior or the data rule them out."""
        start = Point(start.weights.copy(), start.regressions)
        is_possible = self._expected(problem.shards, problem.at(start))[0] < np.inf
        for node in self.closed:
            if isinstance(node, TableNode) and not node.is_held and (node.prior or not is_possible):
                np.copyto(node.own(start), SOFT_ZERO, where=node.own(start) == -np.inf)
        return start if is_possible else problem.feasible(start)

    def _expected(self, shards: Shards, at: At) -> tuple[float, Expected]:
        value, tables, *moments = shards.total(RowShard.expected, at)
        return value, Expected(tables, dict(zip(self.form.regressions.slots, moments, strict=True)))

    def _maximize(self, seen: Expected, point: Point, is_step: bool) -> Point:
        point = Point(point.weights.copy(), point.regressions.copy())
        for node in self.closed:
            node.own(point)[:] = node.maximize(seen, node.own(point), is_step)
        return point

    def _loss(self, seen: Expected, point: Point) -> float:
        return sum(node.loss(seen, node.own(point)) for node in self.closed)

    def _penalty(self, seen: Expected, point: Point) -> float:
        return sum(n.penalty(seen, n.own(point)) for n in self.closed if n.prior is not None)


def _evidence(node: OneNode, rows: MixedRows, weights: Mapping[Label, Any]) -> float:
    return float(node.condition(rows, weights).log_evidence)


def _total(parts: Sequence[Any]) -> float:
    return sum(part() if callable(part) else part for part in parts)


def _unknown(at: At) -> At:
    """Parameters that ask a shard of complete rows for its statistics alone."""
    return At(*(np.full(len(part), np.nan) for part in at))


def _is_flat(weights: Sequence[float] | np.ndarray) -> bool:
    """Whether given weights repeat so much that hidden states may be alike, which is a saddle."""
    return 0 < len(np.unique(weights)) <= len(weights) / 2
