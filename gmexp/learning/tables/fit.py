"""Fitting a discrete form: by a closed form, by EM around one, or by the learner."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gmexp._base.caching import cached_property
from gmexp._base.checks import generator
from gmexp._base.errors import DataError, ModelError, UnsupportedError, listing
from gmexp._base.segments import starts_of
from gmexp._base.types import Floats, Label
from gmexp.data.shards import Shards
from gmexp.inference.tables.engine import weighted_sum
from gmexp.learning.settings import MOST_INFORMED, RESTARTS, FitSettings
from gmexp.learning.symmetry import symmetric_weights
from gmexp.optimize.em import best_run, expectation_maximization
from gmexp.optimize.report import FitReport
from gmexp.potentials.design import States
from gmexp.potentials.table_form import TableForm
from gmexp.priors import Dirichlet, Normal
from gmexp.priors.tables import log_evidence, posterior, pseudocounts
from gmexp.priors.weights import on_weights
from gmexp.structure.factors import node_of

from .counting import closed_form, learnt_rows
from .learner import Learner
from .losses import NegativeLogLikelihood, NegativeLogPseudolikelihood
from .shard import TableShard

SOFT_ZERO = np.log(1e-3)

Fitted = tuple[Floats, dict[str, Any]]  # weights, and the model's other results by name


@dataclass
class DiscreteFit:
    """One call of `fit`."""

    form: TableForm
    shards: Shards
    settings: FitSettings
    learnt_zeros: list[int]  # weights that the last fit took to -inf, as against the user

    def run(self) -> Fitted:
        settings, self.prior = self.settings, self.settings.prior
        if isinstance(self.prior, Normal):
            self.prior = on_weights(self.prior, self.form.design.weight_names)
        self.inference = settings.engine(False, self.form.conditional, 1e-10)
        if settings.pseudolikelihood and settings.options.keys() - {"n_jobs"}:
            raise UnsupportedError(f"pseudolikelihood takes none of {listing(settings.options)}")
        self.rows, gaps = self.shards.total(TableShard.totals)
        if not self.rows:
            raise DataError("the data has no rows, or none with any weight")
        self.complete, self.gapped = not gaps.any(), gaps > 0
        # An auxiliary's states have their meanings from the family, and need no random start.
        self.gapped[len(gaps) - len(self.form.auxiliaries) :] = False
        self.data = self.shards
        if self.complete or self.settings.pseudolikelihood:
            (self.counts,) = self.shards.total(TableShard.counts, self.settings.method)
            self.data = self.counts / self.rows
        self.loss = NegativeLogLikelihood(self.form, self.data, self.rows, *self.inference)
        approximate = settings.method != "exact" and not self.form.conditional
        generic = settings.optimizer or approximate or isinstance(self.prior, Normal)
        maximize = None if generic else closed_form(self.form)
        if maximize is not None:
            weights, results = self._count(maximize) if self.complete else self._em(maximize)
        elif self._dirichlets() is not None:
            raise UnsupportedError(_NOT_CONJUGATE)
        else:
            weights, results = self._descend()
        declared = self.form.design.weights == -np.inf
        declared[self.learnt_zeros] = False
        learnt_zeros = np.flatnonzero((weights == -np.inf) & ~declared).tolist()
        return weights, {**results, "_rows": self.rows, "_learnt_zeros": learnt_zeros}

    def _dirichlets(self) -> dict[Label, Dirichlet] | None:
        prior, design, names = self.prior, self.form.design, self.form.design.slots
        if prior is None or isinstance(prior, Normal):
            return None
        priors = prior if isinstance(prior, Mapping) else dict.fromkeys(names, prior)
        if not self.form.conditional or not all(isinstance(p, Dirichlet) for p in priors.values()):
            raise UnsupportedError(_NOT_CONJUGATE)
        learnt = [name for name, slot in names.items() if not design.held[slot.span].all()]
        # The blocks of a node with auxiliaries take their own priors, or else the node's.
        nodes = {name: list(self._states[name])[-1] for name in names if self.form.auxiliaries}
        keys = {name: name if name in priors else nodes.get(name, name) for name in learnt}
        odd = (priors.keys() - {*names, *nodes.values()}) | (set(keys.values()) - priors.keys())
        if odd:
            raise ModelError(f"give a prior for each node, unlike {listing(odd)}")
        return {name: priors[key] for name, key in keys.items()}

    @cached_property
    def _prior_counts(self) -> Floats:
        """The Dirichlets' parameters, by weight."""
        design, alpha = self.form.design, np.zeros(self.form.design.n_weights)
        for name, prior in (self._dirichlets() or {}).items():
            alpha[design.slots[name].span] = pseudocounts(prior, self._states[name], name).ravel()
        return alpha

    @cached_property
    def _pseudocounts(self) -> Floats:
        """What the prior adds to each cell of the tables."""
        design = self.form.design
        return design.linear(self._prior_counts * ~design.held)

    @cached_property
    def _states(self) -> dict[Label, States]:
        """The variables of each block of free weights, with their states."""
        design = self.form.design
        # Tied tables take the labels of their first scope.
        first = dict(zip(design.ties[::-1], design.scopes[::-1], strict=True))
        return {
            term.name: {node_of(first[table][k]): design.states[first[table][k]] for k in term.axes}
            for table, (_, terms) in enumerate(design.tables)
            for term in terms
        }

    def _count(self, maximize: Callable[[Floats], Floats]) -> Fitted:
        assert not isinstance(self.data, Shards)
        alpha = self._pseudocounts / self.rows
        weights = maximize(self.data + alpha)
        theta = self._theta(weights)
        loss = self._log_partition(theta) - weighted_sum(self.data + alpha, theta)
        if loss == np.inf:
            self._refuse_impossible(theta)
        return weights, {
            "fit_report_": FitReport.closed_form(loss * self.rows),
            **self._bayes(self.counts, theta),
            **self._seen(self.counts),
        }

    def _seen(self, counts: Floats) -> dict[str, Any]:
        """The counts behind each weight of a DAG, with the prior's, for standard errors."""
        if not self.form.conditional:
            return {}
        by_weight = self.form.design.adjoint(counts + self._pseudocounts)
        return {"_seen": {"counts": by_weight, "gaps": not self.complete}}

    def _theta(self, weights: Floats) -> Floats:
        """The tables of a closed form's weights, which are normalised unless some are fixed."""
        design = self.form.design
        return weights if design.is_identity and not design.held.any() else self.form.theta(weights)

    def _refuse_impossible(self, theta: Floats) -> None:
        self.shards.gather(TableShard.refuse_impossible, theta, *self.inference)

    def _bayes(self, counts: Floats, theta: Floats, correction: float = 0.0) -> dict[str, Any]:
        """The posteriors and the marginal likelihood, under Dirichlet priors."""
        if (priors := self._dirichlets()) is None:
            return {}
        design, learnt = self.form.design, learnt_rows(self.form)
        assert learnt is not None
        free, rows = learnt.repeat(self.form.row_lengths), starts_of(self.form.row_lengths[learnt])
        before = self._pseudocounts[free]
        evidence = log_evidence(before, before + counts[free], rows[:-1])
        evidence += weighted_sum(counts[~free], theta[~free])
        tables = design.named(self._prior_counts + design.adjoint(counts * free))
        return {
            "posterior_": {v: posterior(priors[v], tables[v], self._states[v]) for v in priors},
            "log_marginal_likelihood_": float(evidence + correction),
        }

    def _em(self, maximize: Callable[[Floats], Floats]) -> Fitted:
        alpha, design = self._pseudocounts / self.rows, self.form.design

        best: list[Any] = [np.inf, np.zeros(design.size)]  # a loss, and its expected counts

        def expect(weights: Floats) -> tuple[float, Floats]:
            theta = self.form.theta(weights)
            mass, observed = self.loss.clamped(theta)
            if mass == -np.inf:
                self._refuse_impossible(self.form.theta(np.where(design.held, weights, 0)))
                return np.inf, observed
            loss = self._log_partition(theta) - mass - weighted_sum(alpha, theta)
            if loss <= best[0]:
                best[:] = loss, observed
            return loss, observed

        weights, report = expectation_maximization(
            expect,
            lambda observed, _: maximize(observed + alpha),
            self._starts(keep_zeros=self.prior is None),
            tol=1e-8 if self.settings.tol is None else self.settings.tol,
            max_iter=self.settings.max_iter,
        )
        results: dict[str, Any] = {"fit_report_": report.scaled(self.rows)}
        results |= self._seen(self.rows * best[1])
        if self.prior is not None:  # Cheeseman and Stutz's approximation
            mass, observed = self.loss.clamped(theta := self._theta(weights), whole=True)
            correction = self.rows * (mass - weighted_sum(observed, theta))
            results.update(self._bayes(self.rows * observed, theta, correction), _had_gaps=True)
        return weights, results

    def _descend(self) -> Fitted:
        design, loss = self.form.design, self.loss
        pseudo = self.settings.pseudolikelihood
        scored = NegativeLogPseudolikelihood(self.shards, self.rows) if pseudo else loss

        def possible(tables: Floats) -> tuple[float, Floats]:
            """An approximate `g` can put a probability above 1; the search must keep out."""
            value, gradient = scored(tables)
            return np.inf if value < -1e-9 else value, gradient

        learner = Learner(design, possible, self.rows, self.prior)
        usual = 1e-8 if self.complete and self.settings.method == "exact" else 1e-6
        runs = []
        for start in self._starts(keep_zeros=not self.complete and self.prior is None):
            mass, observed = loss.clamped(self.form.theta(start))
            if mass == -np.inf:
                self._refuse_impossible(self.form.theta(start))
            if self.complete and not (pseudo or self.prior or self.form.conditional):
                start[design.free & ~design.held & (design.adjoint(observed) == 0)] = -np.inf
            curvature = second_moments(self.form, observed)
            tol = usual if self.settings.tol is None else self.settings.tol
            runs.append(
                learner.fit(
                    start,
                    curvature,
                    self.settings.optimizer or "lbfgs",
                    tol,
                    self.settings.max_iter,
                )
            )
        weights, report = best_run(runs)
        if self.inference[0] != "exact" and report.converged:
            loss(design.forward(weights))
            if loss.unconverged:
                report = replace(
                    report, converged=False, reason=f"{self.settings.method} did not converge"
                )
        results: dict[str, Any] = {"fit_report_": report, "_by_pseudolikelihood": pseudo}
        if not self.complete and not design.free.any() and len(weights) <= MOST_INFORMED:
            results["_information"] = replace(learner, prior=None).information(weights, curvature)
        return weights, results

    def _starts(self, keep_zeros: bool) -> Iterator[Floats]:
        """The current weights, with guesses for absent ones and noise on symmetric ones."""
        design, rng = self.form.design, generator(self.settings.seed)
        current, unknown = design.weights.copy(), np.isnan(design.weights)
        if (zeros := (current == -np.inf) & ~design.held).any():
            theta = self.form.theta(np.where(unknown, 0, current))
            if not keep_zeros or self.loss.clamped(theta)[0] == -np.inf:
                current[zeros] = SOFT_ZERO
        if self.complete or not unknown.any():
            yield np.nan_to_num(current, neginf=-np.inf)
            # A zero that other data taught may be wrong for these, and no step could leave it.
            if (current[self.learnt_zeros] == -np.inf).any():
                current[self.learnt_zeros] = SOFT_ZERO
                yield current.copy()
            if self.complete:
                return
        # States that are never seen differ in the end only if they start so.
        cliques, seen = self.form.cliques, self.shards.total(TableShard.states_seen)[0]
        unseen = (seen == 0) & self.gapped.repeat(cliques.cards)
        counts = np.add.reduceat(unseen, cliques.state_starts[:-1])
        symmetric, hidden = (counts > 1).any(), (counts == cliques.cards).any()
        # Sines stand for the random guesses, which are never symmetric.
        guessed = np.where(unknown, np.sin(np.arange(len(current))), current)
        shaken = symmetric_weights(self.form, guessed, unseen) & ~design.held
        if not (unknown | shaken).any():
            return
        spread = 1.0 if self.form.conditional else 0.5 / design.largest_features()
        for run in range(self.settings.n_init or (RESTARTS if symmetric else 1)):
            random = run or hidden or not unknown.any()
            guess = spread * rng.normal(size=len(current)) if random else 0
            yield np.where(unknown, guess, current + shaken * guess)

    def _log_partition(self, theta: Floats) -> float:
        return 0.0 if self.form.conditional else self.loss.engine.at(theta).log_partition()


def second_moments(form: TableForm, observed: Floats) -> Floats:
    """Of each weight's features under these tables: the Hessian's diagonal, roughly."""
    sizes = np.diff(form.cliques.bounds)
    tables = abs(observed) + 1e-3 * (form.cliques.uses / sizes).repeat(sizes)
    design = form.design
    if design.is_identity:
        return tables
    # A constant added to a table, or to a row of a conditional one, changes nothing.
    starts = form.row_starts if form.conditional else form.cliques.bounds
    groups = csr_array((tables, np.arange(len(tables)), starts), (len(starts) - 1, len(tables)))
    raw = design.matrix.power(2).T @ tables
    means = (groups @ design.matrix).power(2).T @ (1 / groups.sum(axis=1))
    return np.maximum(raw - means, 1e-14 * raw)


_NOT_CONJUGATE = (
    "a Dirichlet prior is for a DAG of tables, fitted by counting; "
    "every other discrete fit takes prior=Normal(variance=...)"
)
