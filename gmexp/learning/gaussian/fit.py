"""Fitting a real form: by a closed form or by descent, and by EM around either."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import generator
from gmexp._base.errors import DataError, ModelError, UnsupportedError
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.types import Floats
from gmexp.data.real_rows import RealRows
from gmexp.data.scatter import Scatter
from gmexp.data.shards import Shards
from gmexp.inference.gaussian.engine import NotDefiniteError
from gmexp.inference.gaussian.exact import engine_at
from gmexp.inference.methods import choose
from gmexp.learning.settings import MOST_INFORMED, RESTARTS, FitSettings
from gmexp.learning.symmetry import has_uncoupled
from gmexp.optimize.em import expectation_maximization
from gmexp.optimize.report import FitReport
from gmexp.potentials.gaussian_form import GaussianForm
from gmexp.priors import Normal
from gmexp.priors.dag import Conjugate
from gmexp.priors.weights import on_weights
from gmexp.structure.conditionals import Conditionals

from . import shard
from .descent import MomentMatching
from .regression import (
    SingularError,
    as_dag,
    conditional_loss,
    least_squares,
    refuse_constants,
)

GRADIENT_TOL, GAIN_TOL = 1e-9, 1e-10  # the defaults of `tol`, in descent and in EM


class Estimate(NamedTuple):
    """Weights, the mean that they were fitted about, and the model's other results by name."""

    weights: Floats
    origin: Floats
    results: dict[str, Any]


@dataclass
class GaussianFit:
    """One call of `fit` or `fit_moments`."""

    form: GaussianForm
    settings: FitSettings = field(default_factory=FitSettings)

    def __post_init__(self) -> None:
        form, dag = self.form, self.form.conditionals
        self.prior = self.settings.prior
        self.inference = self.settings.engine(True, dag is not None, 1e-13)
        self.conjugate: Conjugate | None = None
        if isinstance(self.prior, Normal) and not (dag and form.saturated):
            self.prior = on_weights(self.prior, form.weight_names)
            shapes = {np.shape(self.prior.location), np.shape(self.prior.variance)}
            if shapes - {(), (form.n_weights,)}:
                raise ModelError(f"the prior must be of one weight, or of all {form.n_weights}")
        elif self.prior is not None:
            if dag is None or not form.saturated or self.settings.optimizer:
                raise UnsupportedError(
                    "a conjugate prior is for a Gaussian DAG with a closed form; "
                    "every other Gaussian fit takes prior=Normal(variance=...)"
                )
            self.conjugate = Conjugate(dag, self.prior)

    def run(self, shards: Shards) -> Estimate:
        """On shards of `RealRows`."""
        pattern = (
            self._neighbours[0].pattern if self.settings.pseudolikelihood else self.form.pattern
        )
        scatter, n_rows = shards.total(
            shard.summary, pattern.pairs, self.settings.options.get("n_jobs")
        )
        if not n_rows:
            raise DataError("the data has no rows, or none with any weight")
        try:
            if not np.isnan(scatter.mean).any():
                estimate = self.maximize(scatter, self.form.weights, n_rows)
                estimate.results.update(self._seen(scatter, gaps=False))
            else:
                if self.settings.method != "exact":
                    shards.gather(RealRows.refuse_missing, f"method={self.settings.method!r}")
                estimate = self._em(shards, scatter.weight)
        except SingularError as error:
            conjugate = self.form.conditionals and self.form.saturated
            remedy = "NormalGamma()" if conjugate else "Normal(variance=...)"
            raise SingularError(
                f"{error}, so the likelihood has no maximum; prior={remedy} would mend it"
            ) from None
        estimate.results["_rows"] = scatter.weight
        return estimate

    def maximize(
        self, scatter: Scatter, current: Floats, n_rows: float = np.inf, inner: bool = False
    ) -> Estimate:
        """The fit to statistics. An `inner` one is a step of EM, and has its own tolerance."""
        form = self.form
        if self.conjugate is not None:
            return self._update(self.conjugate, scatter)
        if self._dag is not None:
            kin = "neighbours" if form.conditionals is None else "parents"
            found = least_squares(self._dag, scatter, n_rows, kin)
            natural = self._dag.natural(found)
            if form.conditionals is None:
                entries = self._dag.precision(found)
                fields = form.pattern.matrix(entries) @ scatter.mean
                natural = np.append(fields, entries * form.pattern.multiples)
            loss = np.sum(np.log(found.variances) + LOG_TWO_PI + 1) / 2
            report = FitReport.closed_form(scatter.weight * loss)
            return Estimate(form.weights_for(natural), scatter.mean, {"fit_report_": report})
        if form.saturated and self.prior is None:
            variances = scatter.products[: len(form.names)] / scatter.weight
            refuse_constants(form.names, scatter.mean, variances)
        tol = GRADIENT_TOL if inner or self.settings.tol is None else self.settings.tol
        settings = (tol, 100, None) if inner else (tol, self.settings.max_iter, "fit")
        weights, report = self.matching(scatter).fit(
            current, self.settings.optimizer or "newton", *settings
        )
        return Estimate(weights, scatter.mean, {"fit_report_": report})

    def matching(self, scatter: Scatter) -> MomentMatching:
        form = self.form
        if self.settings.pseudolikelihood:
            return MomentMatching(form, scatter, self.prior, None, *self._neighbours)
        if form.conditionals is not None:
            return MomentMatching(form, scatter, self.prior, None, form.conditionals)
        (method, options), pattern = self.inference, form.pattern
        kind = choose(method, options, real=True)
        engine = kind(np.zeros(pattern.size), pattern, np.zeros(pattern.n), **options)
        return MomentMatching(form, scatter, self.prior, engine)

    @cached_property
    def _neighbours(self) -> tuple[Conditionals, np.ndarray]:
        """Each variable given all its neighbours, and where `theta` has their parameters."""
        pattern = self.form.pattern
        ends = np.append(pattern.first, pattern.second), np.append(pattern.second, pattern.first)
        inputs = Conditionals(pattern.names, *ends)
        edges = np.tile(np.arange(2 * pattern.n, pattern.size), 2)
        return inputs, np.append(np.arange(2 * pattern.n), edges[inputs.given])

    @cached_property
    def _dag(self) -> Conditionals | None:
        """The regressions that give the answer, where there are such."""
        if (
            self.settings.optimizer
            or self.prior
            or self.settings.method != "exact"
            or not self.form.saturated
        ):
            return None
        return self.form.conditionals or as_dag(self.form.pattern)

    def _seen(self, scatter: Scatter, gaps: bool) -> dict[str, Any]:
        """What the standard errors of a DAG's regressions need."""
        if self.form.conditionals is None or not self.form.saturated:
            return {}
        return {"_seen": {"scatter": [scatter.mean, scatter.products], "gaps": gaps}}

    def _update(self, conjugate: Conjugate, scatter: Scatter) -> Estimate:
        dag, posteriors = conjugate.dag, conjugate.update(scatter)
        found = conjugate.means(posteriors)
        natural = dag.natural(found)
        loss = scatter.weight * conditional_loss(dag, natural, scatter)[0]
        results = {
            "fit_report_": FitReport.closed_form(loss + conjugate.penalty(found, scatter.weight)),
            "posterior_": dict(zip(dag.names, posteriors, strict=True)),
            "log_marginal_likelihood_": conjugate.log_marginal_likelihood(posteriors),
        }
        return Estimate(self.form.weights_for(natural), scatter.mean, results)

    def _em(self, shards: Shards, weight: float) -> Estimate:
        def expect(estimate: Estimate) -> tuple[float, Any]:
            try:
                if not estimate.results.get("collapse"):
                    total, scatter = self._expected(shards, estimate)
                    return self._penalty(estimate.weights, weight) - total, scatter
            except NotDefiniteError:
                pass
            return np.inf, None

        def maximize(scatter: Scatter, estimate: Estimate) -> Estimate:
            try:
                found = self.maximize(scatter, estimate.weights, inner=True)
                return found._replace(results=found.results | self._seen(scatter, gaps=True))
            except SingularError as error:
                estimate.results["stopped"] = f"a variance is collapsing, as {error}"
                return estimate._replace(results={"collapse": True})

        starts = self._starts(shards, weight)
        tol = GAIN_TOL if self.settings.tol is None else self.settings.tol
        best, report = expectation_maximization(
            expect, maximize, starts, tol=tol, max_iter=self.settings.max_iter, scale=weight
        )
        report = replace(report, reason=best.results.get("stopped", report.reason))
        results: dict[str, Any] = {"fit_report_": report, "_had_gaps": True}
        results["_seen"] = best.results.get("_seen", {})
        if self.conjugate is not None:
            results = self._as_if_seen(self.conjugate, shards, best) | results
        if not self.form.saturated and self.form.n_weights <= MOST_INFORMED:
            results["_covariance"] = self._observed_covariance(shards, best)
        return best._replace(results=results)

    def _as_if_seen(self, conjugate: Conjugate, shards: Shards, best: Estimate) -> dict[str, Any]:
        """The conjugate update by expected statistics, with Cheeseman and Stutz's evidence."""
        total, scatter = self._expected(shards, best)
        results = self._update(conjugate, scatter).results
        loss, _ = conditional_loss(conjugate.dag, self.form.forward(best.weights), scatter)
        results["log_marginal_likelihood_"] += total + scatter.weight * loss
        return results

    def _expected(self, shards: Shards, estimate: Estimate) -> tuple[Any, ...]:
        engine = engine_at(self.form, estimate.weights, estimate.origin)
        return shards.total(shard.expected, replace(engine, **self.settings.options))

    def _penalty(self, weights: Floats, weight: float) -> float:
        if self.conjugate is not None:
            found = self.conjugate.dag.regressions(self.form.forward(weights))
            return self.conjugate.penalty(found, weight)
        if self.prior is None:
            return 0.0
        return float(np.sum((weights - self.prior.location) ** 2 / self.prior.variance)) / 2

    def _starts(self, shards: Shards, weight: float) -> Iterator[Estimate]:
        """The current weights, or independence, with random correlations for hidden variables."""
        form, pattern, rng = self.form, self.form.pattern, generator(self.settings.seed)
        mean = np.zeros(pattern.n)
        for _ in range(2):  # the second pass is about the mean, and so is accurate
            (powers,) = shards.total(
                shard.observed_powers, mean, self.settings.options.get("n_jobs")
            )
            hidden = powers[0] == 0
            drift, squares = powers[1:] / np.where(hidden, 1, powers[0])
            mean = mean + drift
        variances = np.where(hidden, 1, np.maximum(squares - drift**2, 0))
        if form.saturated and self.prior is None:
            refuse_constants(form.names, mean, variances)
        if not np.isnan(form.weights).any():
            yield Estimate(form.weights, mean, {})
            if not (hidden.any() and has_uncoupled(form, form.weights, hidden)):
                return
        first, second = pattern.first, pattern.second
        degrees = np.bincount(np.append(first, second), minlength=pattern.n)
        # Correlations within these bounds are diagonally dominant.
        bounds = 0.9 / np.maximum(degrees[first], degrees[second])
        bounds *= np.sqrt(variances[first]) * np.sqrt(variances[second])
        for run in range(self.settings.n_init or (RESTARTS if hidden.any() else 1)):
            varied = hidden[first] | hidden[second] | (run > 0)
            covariances = np.append(variances, varied * rng.uniform(-bounds, bounds))
            guess = Scatter(weight, mean, weight * covariances, pattern.pairs)
            yield self.maximize(guess, form.weights, inner=True)

    def _observed_covariance(self, shards: Shards, estimate: Estimate) -> tuple[Floats, bool]:
        """Invert the observed information. By Fisher's identity, an E step gives the gradient."""
        plain = GaussianFit(self.form, replace(self.settings, prior=None))
        centre = plain.matching(self._expected(shards, estimate)[1])

        def slope(point: Floats) -> Floats:
            if centre.objective(point)[0] == np.inf:
                return point * np.nan
            moved = estimate._replace(weights=centre.basis @ point + centre.base)
            return centre.objective(point, self._expected(shards, moved)[1])[1]

        return centre.covariance(estimate.weights, slope)
