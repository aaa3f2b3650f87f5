"""The model of a Gaussian family, in the user's names. `theta` leaves out constant nodes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from gmexp._base.caching import cached_property
from gmexp._base.checks import as_numbers, first_true, generator
from gmexp._base.errors import DataError, ModelError, TooLargeError, UnsupportedError, listing, warn
from gmexp._base.types import Floats, Label, Scope, Seed
from gmexp.data.frames import Data, Frame, name_index
from gmexp.data.real_rows import RealRows
from gmexp.data.scatter import Scatter
from gmexp.data.shards import Shards, frames_of
from gmexp.data.states.tables import by_scope
from gmexp.data.states.variables import by_variable, position_of
from gmexp.inference.engine import warn_unconverged
from gmexp.inference.gaussian.exact import GaussianExact, engine_at
from gmexp.inference.gaussian.posterior import GaussianPosterior, RealVariables
from gmexp.inference.gaussian.pruning import Ancestry, PrunedPosterior
from gmexp.inference.importance.networks import GaussianNetwork
from gmexp.inference.methods import choose
from gmexp.learning.gaussian import shard
from gmexp.learning.gaussian.descent import MOST_DENSE
from gmexp.learning.gaussian.fit import Estimate, GaussianFit
from gmexp.learning.gaussian.regression import SingularError
from gmexp.learning.settings import FitSettings
from gmexp.learning.tables.identifiable import rank_of
from gmexp.potentials.declared import needs_rows
from gmexp.potentials.gaussian_form import GaussianForm
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.conditionals import Conditionals, Regressions
from gmexp.structure.factors import Factor, has_fixed, with_fixed
from gmexp.structure.pattern import Pattern

from .joint import JointModel, not_fitted
from .protocol import ModelFamily, family_named


class GaussianModel(JointModel):
    """A joint normal distribution, whose precision is as sparse as its graph."""

    _RESULTS = (*JointModel._RESULTS, "_rows", "_covariance")
    _rows, _had_gaps = 1.0, False  # of the last fit
    _covariance: tuple[Floats, bool] | None = None  # of the weights, if values were missing

    def declared_factors(self) -> Sequence[Factor]:
        """The family's factors."""
        return with_fixed(self._family.factors(self._graph, self.states), self._graph)

    def _needs_rows(self) -> bool:
        """Whether the family's factors differ from row to row."""
        factors = vars(self)["_pending"] = self.declared_factors()  # until `_form` takes them
        return needs_rows(factors, {}, wide=False)

    def _check(self) -> None:
        """Raise `ModelError` if the factors, or the parameters that are there, make no model."""
        if self._dag is not None:
            self._dag.order  # noqa: B018  (refuses a cycle)
        if self._is_fitted():
            self._check_domain()

    @property
    def states(self) -> dict[Label, list[Label]]:
        """Empty: real variables have none."""
        return {}

    @cached_property
    def cliques(self) -> CliqueTable:
        """The variables of each entry of `theta`, as a table with one cell for each."""
        pattern = self._pattern
        every, ends = np.arange(pattern.n), np.column_stack([pattern.first, pattern.second])
        starts = np.append(np.arange(2 * pattern.n), 2 * (pattern.n + np.arange(len(ends) + 1)))
        return CliqueTable(np.ones(pattern.n), starts, np.concatenate([every, every, ends.ravel()]))

    @property
    def theta(self) -> Floats:
        """The natural parameters: `h`, then `-J_ii / 2`, then `-J_ij` for each (moral) edge."""
        return self._exact.raw_theta()

    def information_form(self) -> tuple[Floats, csr_array]:
        """`h` and the sparse `J`, for which the density is proportional to `exp(h.x - x.Jx/2)`."""
        precision = self._exact.precision.copy()
        precision.sort_indices()
        return self.theta[: self._pattern.n], precision

    def infer(
        self,
        evidence: Mapping[Label, float] | None = None,
        *,
        likelihood: None = None,
        method: str = "exact",
        **options: Any,
    ) -> GaussianPosterior:
        """The posterior given observed values."""
        if by_variable(likelihood, "likelihood"):
            raise UnsupportedError(
                "likelihood= weighs states; a noisy reading of a real variable is a node of its own"
            )
        if sampler := self._sampler(method, options):
            given = self._network.evidence(self._variables.evidence(evidence))
            return sampler.posterior(self._network, given, {})
        engine, values = self._engine(method, options), self._variables.evidence(evidence)
        if ancestry := self._ancestry_of(engine):
            return PrunedPosterior(ancestry, self._variables, values)
        solution = engine.run(values) if np.count_nonzero(np.isfinite(values)) else engine.prior
        if not solution.converged:
            warn_unconverged(method)
        # Evidence may cut every loop, and what is called exact must be so throughout.
        normalising = self._exact if solution.exact and method != "exact" else engine
        return GaussianPosterior(solution, self._variables, normalising)

    def log_prob(self, data: Data, *, n_jobs: int | None = None, **options: Any) -> Floats:
        """The log-density of each row, with its missing cells integrated out."""
        frames = frames_of(data, self._exact.pattern.names)
        engine = self._engine("exact", options, frames.task_jobs(n_jobs))
        return np.concatenate(frames.gather(_log_densities, engine, self._ancestry_of(engine)))

    def predict_proba(self, data: Data, v: Label, **options: Any) -> NoReturn:
        """Raise `UnsupportedError`, since real variables have no states. Use `predict`."""
        raise UnsupportedError(f"{v!r} is real and has no states; use predict, impute or infer")

    def predict(
        self,
        data: Data,
        v: Label,
        *,
        method: str = "exact",
        n_jobs: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The `mean` and `variance` of `v` given the rest of each row."""
        position, frame = position_of(v, self._positions), Frame(data, self._positions, [v])
        sampler, variables = self._sampler(method, options, n_jobs), self._variables
        engine = sampler or self._engine(method, options, n_jobs)
        rows = RealRows(frame, self._pattern.names)
        if not len(rows) or not variables.random[position]:
            found = np.tile([variables.constants[position], 0], (len(rows), 1))
        elif sampler:
            found = sampler.moments(rows, position)[..., 0]
        else:
            found = engine.predictions(rows, variables.numbers[position])
        return engine.checked(pd.DataFrame(found, frame.index, ["mean", "variance"]))

    def impute(
        self, data: Data, *, method: str = "exact", n_jobs: int | None = None, **options: Any
    ) -> pd.DataFrame:
        """The frame with each row's missing values at their conditional mean, the joint mode."""
        engine = self._sampler(method, options, n_jobs) or self._engine(method, options, n_jobs)
        frame = Frame(data, self._positions)
        modes = self._variables.widened(engine.modes(RealRows(frame, self._pattern.names)))
        given, filled = RealRows(frame, self.variables).columns, {}
        for name, column, mode in zip(self._positions, given, modes, strict=True):
            if (gaps := np.isnan(column)).any() or name not in frame.columns:
                filled[name] = np.where(gaps, mode, column)
        return engine.checked(frame.replacing(filled))

    def sample(
        self, n: int, *, seed: Seed = None, method: str = "exact", **options: Any
    ) -> pd.DataFrame:
        """`n` rows drawn from the model. A DAG of any width is sampled from its roots down."""
        n = self._variables.sample_size(n)
        if self._dag is None or method != "exact":
            return self._sample_by(n, seed, method, options, real=True)
        choose(method, options, real=True)
        intercepts, variances, weights = self._regressions
        own = generator(seed).standard_normal((self._dag.n, n))
        own *= np.sqrt(variances)[:, None]
        own += intercepts[:, None]
        return self._variables.frame(self._dag.descend(weights, own))

    def pack(self, tables: Mapping[Scope, ArrayLike]) -> Floats:
        """The flat vector of a number for each monomial; an edge's may be either way round."""
        scopes, given = self._scopes, tables if isinstance(tables, Mapping) else {}
        keys = [scope if scope in given else scope[::-1] for scope in scopes]
        if odd := set(keys) ^ set(given):
            raise ModelError(
                f"pack takes a number for each scope and no other, unlike {listing(odd)}; "
                f"the scopes are {listing(scopes)}"
            )
        numbers: Any = [given[key] for key in keys]
        return self._flat(as_numbers(numbers, "the tables").ravel(), "the tables")

    def unpack(self, vector: ArrayLike) -> dict[Scope, Floats]:
        """The number of each monomial, `(v,)`, `(v, v)` or `(u, v)`, in a flat `theta` or `mu`."""
        return dict(zip(self._scopes, self._flat(vector, "the vector"), strict=True))

    def fit_moments(
        self,
        mu: ArrayLike,
        *,
        covariance: ArrayLike | None = None,
        tol: float | None = None,
        max_iter: int = 1000,
        **options: Any,
    ) -> Self:
        """Fit, in place, the maximum-entropy model that has these expected statistics.

        With a `covariance` matrix, of which only the graph's entries count, `mu` is the mean.
        """
        fit = GaussianFit(self._form, FitSettings(tol=tol, max_iter=max_iter, options=options))
        pattern = self._pattern
        if covariance is None:
            flat = self.pack(mu) if isinstance(mu, Mapping) else self._flat(mu, "mu")
            mean = flat[: pattern.n]
            products = flat[pattern.n :] - mean[pattern.pairs[0]] * mean[pattern.pairs[1]]
        else:
            mean, matrix = self._ordered(mu, "mu", 1), self._ordered(covariance, "covariance", 2)
            products = (matrix[pattern.pairs] + matrix.T[pattern.pairs]) / 2
        if at := first_true(products[: pattern.n] <= 0):
            (v,) = at
            raise DataError(_UNMET.format(f"{pattern.names[v]!r} has variance {products[v]:.6g}"))
        try:
            estimate = fit.maximize(Scatter(1, mean, products, pattern.pairs), self._form.weights)
        except SingularError as error:
            raise DataError(_UNMET.format(error)) from None
        return self._install(estimate)

    def do(self, values: Mapping[Label, float]) -> "GaussianModel":
        """The DAG in which these variables are constants, set from outside."""
        if self._dag is None:
            raise UnsupportedError("do needs a DAG; in an undirected model, condition with infer")
        graph, given = self._as_plain_dag(), self._variables.values(values, "an intervention")
        for v, value in zip(self._positions, given.tolist(), strict=True):
            if np.isnan(value):
                continue
            if graph.nodes[v]["variance"] == 0 and graph.nodes[v]["intercept"] != value:
                raise UnsupportedError(
                    f"{v!r} is already a constant in its children's intercepts; "
                    "intervene on the model that it came from"
                )
            for _, child, weight in graph.out_edges(v, data="weight"):
                graph.nodes[child]["intercept"] += weight * value
            graph.remove_edges_from([*graph.in_edges(v), *graph.out_edges(v)])
            graph.nodes[v].update(intercept=value, variance=0.0)
        return family_named(graph.graph["family"]).build(graph)

    def with_theta(self, theta: ArrayLike) -> "GaussianModel":
        """An MRF on the same edges and plan, with these natural parameters."""
        return _Retuned(self, self._engine_at(self._flat(theta, "theta"), "exact", {}))

    def statistics(self, data: Data, *, n_jobs: int | None = None) -> Floats:
        """The mean sufficient statistics of complete rows: raw moments, laid out as `mu` is."""
        rows = RealRows(Frame(data, self._pattern.names).for_training(), self._pattern.names)
        scatter, _ = shard.summary(rows, self._pattern.pairs, n_jobs)
        if np.isnan(scatter.mean).any():
            rows.refuse_missing("statistics")
        return np.append(scatter.mean, scatter.about(0) / scatter.weight)

    @property
    def weights_(self) -> dict[Label, Any]:
        """Each block's weights by name."""
        return self._form.named(self._weights)

    @property
    def n_parameters(self) -> int:
        """The number of free parameters: identifiable weights that are not fixed."""
        if self._family.regressions and has_fixed(self._graph):
            return self._family.regressions().build(self.graph).n_parameters
        return self._form.n_weights if self._form.saturated else rank_of(self._form.matrix)

    def weight_covariance(self) -> pd.DataFrame:
        """The inverse Fisher information of the weights, in the rows last fitted."""
        form, found = self._form, self._covariance
        if form.n_weights > MOST_DENSE:
            raise TooLargeError(f"weight_covariance takes {MOST_DENSE} weights at most")
        if found is None:
            if self._had_gaps:
                warn(_AS_IF_COMPLETE, UserWarning)
            prior, rows = self._exact.prior, self._rows
            own = Scatter(rows, prior.mode(), rows * prior.covariances, self._pattern.pairs)
            found = GaussianFit(form).matching(own).covariance(self._weights)
        if not found[1]:
            warn("not every weight is identifiable, so this is a pseudo-inverse", UserWarning)
        names = name_index(form.weight_names())
        return pd.DataFrame(found[0], names, names, copy=True)

    @property
    def _columns(self) -> list[Label]:
        return self._form.names

    def _fit(self, frames: Shards, settings: FitSettings) -> Self:
        form, graph = self._form, self._graph
        if self._family.regressions and has_fixed(graph):
            fitted = self._family.regressions().build(self.graph)._fit(frames, settings)
            return self._adopt(self._rebuilt(fitted._graph, fitted.get_state()))
        rows = frames.map(RealRows, form.names)
        if not form.held.any():
            return self._install(GaussianFit(form, settings).run(rows))
        estimate = GaussianFit(form.without_held(), settings).run(rows)
        weights = form.weights.copy()
        weights[~form.held] = estimate.weights
        estimate.results.pop("_covariance", None)
        return self._install(estimate._replace(weights=weights))

    def _checked_theta(self, theta: ArrayLike) -> Floats:
        if (thetas := as_numbers(theta, "theta")).ndim != 2:
            return self._flat(theta, "theta")
        return np.reshape([self._flat(row, "theta") for row in thetas], thetas.shape)

    def _engine_at(self, theta: Floats | None, method: str, options: dict[str, Any]) -> Any:
        if theta is None:
            return self._engine(method, options)
        kind, pattern = choose(method, options, real=True), self._pattern
        return kind(theta, pattern, np.zeros(pattern.n), **options)

    @cached_property
    def _form(self) -> GaussianForm:
        factors = vars(self).pop("_pending", None) or self.declared_factors()
        return GaussianForm(
            factors, self._positions, self._given_weights(), self._graph.is_directed()
        )

    @cached_property
    def _variables(self) -> RealVariables:
        return RealVariables(self._positions, self._form.constants)

    @cached_property
    def _dag(self) -> Conditionals | None:
        return self._form.conditionals

    @cached_property
    def _pattern(self) -> Pattern:
        return self._form.pattern

    @cached_property
    def _scopes(self) -> list[Scope]:
        names, (rows, columns) = self._pattern.names, self._pattern.pairs
        products = zip(rows.tolist(), columns.tolist(), strict=True)
        return [(name,) for name in names] + [(names[u], names[v]) for u, v in products]

    @cached_property
    def _weights(self) -> Floats:
        form = self._form
        if not self._is_fitted():
            places = np.flatnonzero(np.isnan(form.forward(form.weights))).tolist()
            scopes = map(form.scope, places)
            unknown = dict.fromkeys(s if s[0] != s[-1] else s[0] for s in scopes)
            raise not_fitted(f"there are no parameters for {listing(unknown)}")
        return form.weights

    @cached_property
    def _regressions(self) -> Regressions:
        assert self._dag is not None
        return self._dag.regressions(self._form.forward(self._weights))

    @cached_property
    def _exact(self) -> GaussianExact:
        origin = self._graph.graph.get("fitted_mean") if self._dag is None else None
        if origin is not None:
            origin = as_numbers(origin, "the graph's fitted_mean")
            if origin.shape != (len(self._form.names),) or not np.isfinite(origin).all():
                origin = None  # the graph was changed after its fit, and the guess is stale
        return engine_at(self._form, self._weights, origin)

    @cached_property
    def _ancestry(self) -> Ancestry | None:
        return self._costly_ancestry(self._exact)

    def _ancestry_of(self, engine: Any) -> Ancestry | None:
        """What prunes an exact engine's queries, if this is a DAG that is worth pruning."""
        return self._ancestry if engine is self._exact else self._costly_ancestry(engine)

    def _costly_ancestry(self, engine: Any) -> Ancestry | None:
        if self._dag is None or not isinstance(engine, GaussianExact):
            return None
        ancestry = Ancestry(self._dag, self._regressions, engine)
        return ancestry if ancestry.is_costly else None

    @cached_property
    def _network(self) -> Any:
        if self._dag is None:
            return None
        return GaussianNetwork(self.variables, self._form.constants, self._dag, self._regressions)

    def _flat(self, vector: ArrayLike, name: str) -> Floats:
        """A copy of a `theta` or a `mu`."""
        if isinstance(vector, pd.Series):
            vector = by_scope(vector, self._scopes)
        flat = as_numbers(vector, name).copy()
        if flat.shape != (self._pattern.size,):
            raise ModelError(f"{name} has shape {flat.shape}, and needs ({self._pattern.size},)")
        if at := first_true(~np.isfinite(flat)):
            raise ModelError(f"{name} is {flat[at]} at {self._scopes[at[0]]!r}; not finite")
        return flat

    def _is_fitted(self) -> bool:
        return self._form.is_complete

    def _check_domain(self) -> None:
        """A dominant diagonal proves the precision definite; failing that, its factor does."""
        if self._dag is not None:
            self._regressions  # noqa: B018  (refuses a variance that is not positive)
            return
        pattern, engine = self._pattern, self._exact
        diagonal, edges = engine.entries[: pattern.n], abs(engine.entries[pattern.n :])
        around = sum(np.bincount(end, edges, pattern.n) for end in (pattern.first, pattern.second))
        if not (diagonal > (1 + 1e-6) * around).all():
            with suppress(TooLargeError):
                engine.prior  # noqa: B018

    def _install(self, estimate: Estimate) -> Self:
        graph, pattern = self._graph_with(self._form.named(estimate.weights)), self._pattern
        if self._dag is None:
            graph.graph["fitted_mean"] = estimate.origin.tolist()
        self._adopt(self._rebuilt(graph, estimate.results))
        if self._dag is None:
            self._pattern.share_plans(pattern)
        return self

    def _ordered(self, given: Any, name: str, n_axes: int) -> Floats:
        """A vector or a matrix over the variables. Labels, where it has them, give the order."""
        names = self._pattern.names
        if isinstance(given, Mapping) and n_axes == 1:
            given = pd.Series(list(given.values()), name_index(list(given)))
        if isinstance(given, pd.Series | pd.DataFrame):
            for axis in range(given.ndim):
                given = given.reindex(name_index(list(names)), axis=axis)
        values = as_numbers(given, name)
        if values.shape != (len(names),) * n_axes:
            raise DataError(f"{name} has shape {values.shape}, for {len(names)} variables")
        if place := first_true(~np.isfinite(values)):
            raise DataError(f"{name} has no finite value for {[names[v] for v in place]!r}")
        return values.copy()

    def _as_plain_dag(self) -> nx.DiGraph:
        """The same distribution in the built-in family, with the user's other attributes."""
        graph, dag, (intercepts, variances, weights) = self.graph, self._dag, self._regressions
        if graph.graph["family"] == "gaussian_dag" and not graph.graph.get("weights"):
            return graph
        assert dag is not None
        plain = nx.DiGraph(family="gaussian_dag")
        plain.add_nodes_from(graph.nodes.items())
        means = self._variables.widened(intercepts)
        variances = self._variables.widened(variances, 0)
        for v, intercept, variance in zip(graph, means.tolist(), variances.tolist(), strict=True):
            plain.nodes[v].update(intercept=intercept, variance=variance)
        for u, v, weight in zip(dag.parents, dag.children, weights.tolist(), strict=True):
            plain.add_edge(dag.names[u], dag.names[v], weight=weight)
        return plain


class _Retuned(GaussianModel):
    """What `with_theta` gives. Research loops make many, so its graph waits until it is needed."""

    def __init__(self, source: GaussianModel, engine: GaussianExact) -> None:
        self._pattern, self._exact, self._dag = engine.pattern, engine, None
        self._positions, self._variables = source._positions, source._variables
        if not source._variables.all_random:
            self._positions = {name: number for number, name in enumerate(engine.pattern.names)}
            self._variables = type(self._variables)(self._positions, engine.origin * np.nan)
        self._check_domain()

    @cached_property
    def _graph(self) -> nx.Graph:
        graph, pattern = nx.Graph(family="gaussian_mrf"), self._pattern
        h, entries = self._exact.theta[: pattern.n].tolist(), self._exact.entries.tolist()
        for v, name in enumerate(pattern.names):
            graph.add_node(name, h=h[v], precision=entries[v])
        for scope, precision in zip(self._scopes[2 * len(h) :], entries[len(h) :], strict=True):
            graph.add_edge(*scope, precision=precision)
        return graph

    @cached_property
    def _family(self) -> ModelFamily:  # type: ignore[override]
        return family_named(self._graph.graph["family"])


_AS_IF_COMPLETE = "this is the covariance of complete rows; the data had gaps, so its own is larger"
_UNMET = "these moments cannot be met: {}"


def _log_densities(frame: Frame, engine: GaussianExact, ancestry: Ancestry | None) -> Floats:
    return (ancestry or engine).log_densities(RealRows(frame, engine.pattern.names))
