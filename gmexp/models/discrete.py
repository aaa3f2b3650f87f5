"""The model of a discrete family, in the user's labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self
from warnings import catch_warnings

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmexp._base.caching import cached_property
from gmexp._base.checks import as_numbers, checked_logs, first_true
from gmexp._base.errors import (
    DataError,
    ImpossibleEvidenceError,
    ModelError,
    UnsupportedError,
    listing,
    warn,
)
from gmexp._base.memory import check_table
from gmexp._base.types import Codes, Floats, Label, Scope, Seed
from gmexp.data.frames import Data, Frame, name_index
from gmexp.data.rows import Rows
from gmexp.data.shards import Shards, frames_of
from gmexp.data.states.bins import Bins, NodeLabels, unlearnt_bins
from gmexp.data.states.variables import Variables
from gmexp.inference.engine import Engine, warn_unconverged
from gmexp.inference.explanations.marginal import Query
from gmexp.inference.importance.networks import TableNetwork
from gmexp.inference.methods import IMPORTANCE, choose, make_engine
from gmexp.inference.tables.ancestral import sample_forward
from gmexp.inference.tables.engine import TableEngine
from gmexp.inference.tables.posterior import DiscretePosterior, sample_size
from gmexp.learning.settings import FitSettings
from gmexp.learning.tables.covariance import check_has_covariance, inverse_information
from gmexp.learning.tables.fit import DiscreteFit
from gmexp.learning.tables.identifiable import count_parameters
from gmexp.learning.tables.maximum_entropy import maximum_entropy, tables_with_means, tied_tables
from gmexp.learning.tables.shard import TableShard
from gmexp.potentials.declared import needs_rows
from gmexp.potentials.design import as_table
from gmexp.potentials.table_form import TableForm
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.factors import Factor, auxiliaries_of, with_fixed

from .fitting import fitted_to, with_weights
from .joint import NOTHING_POSSIBLE, JointModel, log_partition_of, not_fitted
from .plain import dag_graph, is_plain_dag, mrf_graph, set_table
from .protocol import Description, ModelFamily, family_named


class DiscreteModel(JointModel):
    """A distribution over variables that each have a finite list of states."""

    _RESULTS = (
        *JointModel._RESULTS,
        "_rows",
        "_information",
        "_learnt_zeros",
        "_by_pseudolikelihood",
        "_declared",
    )
    _real: Mapping[Label, Any] = {}  # the likelihood of each variable that has one
    _obstacle = ""  # why the family could not declare its factors without some states
    _rows = 1.0  # of the last fit
    _learnt_zeros: Sequence[int] = ()
    _by_pseudolikelihood = False
    _declared: nx.Graph | None = None  # the graph as it was before a fit discovered its states
    _information: Floats | None = None  # observed, if that fit had missing values

    def __init__(self, family: ModelFamily, graph: nx.Graph) -> None:
        super().__init__(family, graph)
        self._labels = NodeLabels(graph.nodes.data())

    def declared_factors(self) -> Sequence[Factor]:
        """The family's factors, with stand-ins for any states that are not known yet."""
        states = self._fresh_states()
        is_whole = len(states) == len(self._positions)
        factors = self._family.factors(self._graph, states if is_whole else _States(states))
        return with_fixed(factors, self._graph)

    def _needs_rows(self) -> bool:
        """Whether the family's factors differ from row to row, as far as can be told yet."""
        if self._has_states:
            factors = vars(self)["_pending"] = self.declared_factors()  # until `_form` takes them
            return needs_rows(factors, self._labels)
        try:
            with catch_warnings(action="ignore"):
                return needs_rows(self.declared_factors(), self._labels)
        except Exception as error:  # it may need the real states, and is asked again with them
            self._obstacle = f" (and without them, {error})" * isinstance(error, ModelError)
            return False

    def _has_auxiliaries(self) -> bool:
        """Whether the factors that `_needs_rows` has just read have any."""
        return bool(auxiliaries_of(vars(self).get("_pending", ())))

    def _check(self) -> None:
        """Raise `ModelError` if the parameters are all there, and make no distribution."""
        if self._is_fitted():
            self._check_rows()

    @cached_property
    def states(self) -> dict[Label, list[Label]]:
        """Each variable's states in order, where they are known."""
        return self._fresh_states()  # the user's own copy, which nothing here reads

    @property
    def cliques(self) -> CliqueTable:
        """The compiled structure, with a table for each scope as in `theta`."""
        return self._form.untied

    @property
    def theta(self) -> Floats:
        """The natural parameters: each scope's log-potentials in C order, end to end."""
        return self._form.untie(self._tables).copy()

    def infer(
        self,
        evidence: Mapping[Label, Label] | None = None,
        *,
        likelihood: Mapping[Label, Any] | None = None,
        method: str = "exact",
        **options: Any,
    ) -> DiscretePosterior:
        """The posterior given observed states, and `likelihood` weights on variables' states."""
        sampler = self._sampler(method, options)
        plain = engine = sampler or self._engine(method, options)
        variables = self._variables
        codes, soft = variables.evidence(evidence), variables.soft_evidence(likelihood)
        if sampler:
            return sampler.posterior(self._network, self._network.evidence(codes), soft)
        if soft:
            cliques = plain.cliques.extended([[position] for position in soft])
            theta = np.concatenate([plain.theta, *soft.values()])
            engine = make_engine(cliques, theta, method, **options)
        solution = self._run(engine, codes)
        if not solution.possible:
            shown = variables.in_words(codes, soft)
            raise ImpossibleEvidenceError(
                f"the evidence has probability zero: {shown}" if shown else NOTHING_POSSIBLE
            )
        if not solution.converged:
            warn_unconverged(method)
        normaliser = partial(float, 0) if self._conditional else partial(log_partition_of, plain)
        if not soft and codes.max(initial=-1) < 0:
            normaliser = partial(getattr, solution, "log_partition")
        query = Query(engine, codes, len(variables.names), list(soft), self._conditional)
        mode = self._mode_finder(engine, codes)
        return DiscretePosterior(solution, variables, normaliser, mode, query)

    def do(self, values: Mapping[Label, Label]) -> Any:
        """The DAG in which these variables are set from outside, and so lose their parents."""
        if not self._conditional:
            raise UnsupportedError("do needs a DAG; in an undirected model, condition with infer")
        self._tables  # noqa: B018  (refuses a model that has none)
        graph = self.graph if is_plain_dag(self._graph) else self.plain_graph()
        codes = self._variables.evidence(values, "an intervention")
        for variable, state in values.items():
            if codes[self._positions[variable]] < 0:
                raise DataError(f"an intervention needs a state for {variable!r}, not {state!r}")
            graph.remove_edges_from(list(graph.in_edges(variable)))
            certain = np.zeros(len(self._labels[variable]))
            certain[self._labels[variable].code(state)] = 1
            set_table(graph, variable, [], certain)
        return family_named(graph.graph["family"]).build(graph)

    def log_prob(self, data: Data, *, n_jobs: int | None = None, **options: Any) -> Floats:
        """The log probability of each row, with its missing cells summed out."""
        frames = frames_of(data, self._positions)
        engine = self._engine("exact", options, frames.task_jobs(n_jobs))
        normaliser = 0.0 if self._conditional else engine.log_partition()
        if normaliser == -np.inf:
            raise ImpossibleEvidenceError(NOTHING_POSSIBLE)
        return np.concatenate(frames.gather(_log_masses, self._variables, engine)) - normaliser

    def predict_proba(
        self,
        data: Data,
        v: Label,
        *,
        method: str = "exact",
        n_jobs: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The distribution of `v` given the rest of each row; NaN for an impossible row."""
        engine = self._sampler(method, options, n_jobs) or self._engine(method, options, n_jobs)
        position, frame = self._position(v), Frame(data, self._positions, ignored=[v])
        found = engine.checked(engine.marginals(self._variables.rows(frame), position))
        return pd.DataFrame(found, frame.index, self._labels[v].index.set_names([v]))

    def impute(
        self, data: Data, *, method: str = "exact", n_jobs: int | None = None, **options: Any
    ) -> pd.DataFrame:
        """The frame with each row's missing values at their joint mode, unless it is impossible."""
        engine = self._sampler(method, options, n_jobs) or self._engine(method, options, n_jobs)
        rows = self._variables.rows(frame := Frame(data, self._positions))
        modes = engine.modes(rows) if method == IMPORTANCE else self._modes(engine, rows)
        absent = np.full(len(frame), None)
        filled = {
            variable: labels.filled(frame.columns.get(variable, absent), modes[position])
            for position, (variable, labels) in enumerate(self._labels.items())
            if rows.gaps[position] or variable not in frame.columns
        }
        return frame.replacing(filled)

    def sample(
        self, n: int, *, seed: Seed = None, method: str = "exact", **options: Any
    ) -> pd.DataFrame:
        """`n` rows drawn from the model. A DAG of any width is sampled from its roots down."""
        n = sample_size(n, self._variables)
        if not (self._conditional and method == "exact"):
            return self._sample_by(n, seed, method, options)
        engine = self._engine(method, options)
        codes = sample_forward(self._form, engine.theta, n, seed, engine.n_jobs)
        return self._variables.frame(codes)

    def pack(self, tables: Mapping[Scope, ArrayLike]) -> Floats:
        """Join a dict of tables, by scope, into a flat vector laid out as `theta` is."""
        scopes, vector = self._scopes, np.empty(self.cliques.size)
        if not isinstance(tables, Mapping) or set(tables) != set(scopes):
            odd = set(tables) ^ set(scopes) if isinstance(tables, Mapping) else scopes
            raise ModelError(
                f"pack takes a table for each scope and no other, unlike {listing(odd)}; "
                f"the scopes are {listing(scopes)}"
            )
        for clique, scope in enumerate(scopes):
            states = [self._labels[variable].values for variable in scope]
            table = as_table(tables[scope], states, repr(scope), scope)
            self.cliques.table(vector, clique)[...] = table
        return vector

    def unpack(self, vector: ArrayLike) -> dict[Scope, Floats]:
        """The table of each scope in a flat `theta` or `mu`."""
        flat = as_numbers(vector, "the vector").copy()
        if flat.shape != (self.cliques.size,):
            raise ModelError(f"the vector has shape {flat.shape}, and needs ({self.cliques.size},)")
        return {scope: self.cliques.table(flat, c) for c, scope in enumerate(self._scopes)}

    def fit_moments(
        self,
        mu: ArrayLike | Mapping[Any, ArrayLike],
        *,
        tol: float | None = None,
        max_iter: int = 1000,
        **options: Any,
    ) -> Self:
        """Fit, in place, the maximum-entropy model that has these expected statistics.

        They are a flat vector, a dict of tables by scope, or a dict of features' means by name.
        """
        form, design = self._form, self._form.design
        if isinstance(mu, pd.Series) and set(mu.index) == design.slots.keys():
            mu = mu.to_dict()
        if isinstance(mu, Mapping) and mu.keys() == design.slots.keys() and not design.free.any():
            tied = tables_with_means(form, design.flattened(design.by_columns(mu)))
        else:
            tied = tied_tables(form, self.unpack(self.pack(mu) if isinstance(mu, Mapping) else mu))
        if options.pop("method", "exact") != "exact":
            raise UnsupportedError("fit_moments needs exact inference, to tell what can be met")
        weights, report = maximum_entropy(
            form, tied, 1e-8 if tol is None else tol, max_iter, options
        )
        return self._adopt(with_weights(self, design.named(weights), {"fit_report_": report}))

    def with_theta(self, theta: ArrayLike) -> "DiscreteModel":
        """An MRF on the same cliques and plan, with these log-potentials."""
        return _Retuned(self, make_engine(self.cliques, as_numbers(theta, "theta").copy()))

    def statistics(self, data: Data, *, n_jobs: int | None = None) -> Floats:
        """The mean sufficient statistics of complete rows: each scope's frequencies."""
        frame = Frame(data, self._positions).for_training()
        sample = TableShard(frame, self._variables, self.cliques, n_jobs)
        return sample.counts("statistics")[0] / len(frame)

    @property
    def weights_(self) -> dict[Label, Any]:
        """Each block's weights by name: a feature's number, or a table's log-potentials."""
        self._tables  # noqa: B018  (refuses a model that has none)
        return self._form.design.named(self._form.design.weights)

    @property
    def n_parameters(self) -> int:
        """The number of free parameters: those weights that data could identify."""
        return count_parameters(self._form)

    def weight_covariance(self) -> pd.DataFrame:
        """The inverse Fisher information of the features' weights, in the rows last fitted."""
        form = self._form
        check_has_covariance(form.design)
        if self._by_pseudolikelihood:
            warn("this is the likelihood's covariance; a pseudolikelihood's is larger", UserWarning)
        covariance = inverse_information(
            form, self._exact.moments()[1], self._rows, self._information
        )
        names = name_index(form.design.weight_names())
        return pd.DataFrame(covariance, names, names)

    def describe(self) -> Description:
        unlearnt = unlearnt_bins(self._graph.nodes, self._labels)
        binned = [v for v, labels in self._labels.items() if isinstance(labels, Bins)]
        return replace(super().describe(), binned={*binned, *unlearnt})

    def plain_graph(self) -> nx.Graph:
        tables = self.unpack(self.theta)
        return (
            dag_graph(self.graph, tables)
            if self._conditional
            else mrf_graph(self._fresh_states(), tables)
        )

    def _fit(self, frames: Shards, settings: FitSettings) -> Self:
        return self._adopt(fitted_to(self, frames, settings))

    def _learn(
        self, frames: Shards, settings: FitSettings, shards: Shards | None
    ) -> tuple[dict[Label, Any], dict[str, Any]]:
        """The weights by name, and the other results. `shards` are the frames, if encoded."""
        shards = shards or self._encoded(frames, settings)
        assert shards is not None
        fit = DiscreteFit(self._form, shards, settings, list(self._learnt_zeros))
        weights, results = fit.run()
        return self._form.design.named(weights), results

    def _encoded(self, frames: Shards, settings: FitSettings) -> Shards | None:
        self._check_size()
        n_jobs = settings.options.get("n_jobs")
        return frames.map(TableShard, self._variables, self._form.cliques, n_jobs)

    def _modes(self, engine: TableEngine, rows: Rows) -> Codes:
        return engine.checked(engine.modes(rows))

    def _run(self, engine: TableEngine, evidence: Codes) -> Any:
        return engine.run(evidence)

    def _mode_finder(self, engine: TableEngine, evidence: Codes) -> Callable[[], Codes] | None:
        """What gives a posterior's mode, if its solution cannot."""
        return None

    def _checked_theta(self, theta: ArrayLike) -> Floats:
        logs, size = checked_logs(theta, "theta"), self.cliques.size
        if logs.ndim > 2 or logs.shape[-1:] != (size,):
            raise ModelError(f"theta has shape {logs.shape}; this model needs ({size},)")
        return logs

    def _engine_at(self, theta: Floats | None, method: str, options: dict[str, Any]) -> TableEngine:
        return choose(method, options)(
            self.theta if theta is None else theta, self.cliques, **options
        )

    def _log_normaliser(self, engine: Engine) -> float:
        return 0.0 if self._conditional and engine.method == "exact" else log_partition_of(engine)

    @cached_property
    def _variables(self) -> Variables:
        return self._discrete_variables()

    def _discrete_variables(self) -> Variables:
        return Variables(self._known_labels(), positions=self._positions)

    def _known_labels(self) -> NodeLabels:
        if len(self._labels) < len(self._positions):
            unknown = (variable for variable in self._positions if variable not in self._labels)
            raise not_fitted(f"there are no states for {listing(unknown)}{self._obstacle}")
        return self._labels

    @cached_property
    def _form(self) -> TableForm:
        self._known_labels()  # refuses unknown states, before the family is asked
        return self._table_form(vars(self).pop("_pending", None) or self.declared_factors())

    def _table_form(self, factors: Sequence[Factor]) -> TableForm:
        states = self._known_labels().states
        form = TableForm(factors, states, self._given_weights(), self._graph.is_directed())
        if form.conditional and not self._family.directed:
            form.ancestral_order  # noqa: B018  (refuses a cycle)
        return form

    @cached_property
    def _scopes(self) -> list[Scope]:
        return self._form.scopes

    @cached_property
    def _conditional(self) -> bool:
        return self._form.conditional

    @cached_property
    def _tables(self) -> Floats:
        design = self._form.design
        if np.isnan(design.weights).any():
            unknown = (
                n for n, slot in design.slots.items() if np.isnan(design.weights[slot.span]).any()
            )
            raise not_fitted(f"there are no parameters for {listing(unknown)}")
        return self._form.theta(design.weights)

    @cached_property
    def _exact(self) -> TableEngine:
        return make_engine(self._form.cliques, self._tables)

    @cached_property
    def _network(self) -> Any:
        return TableNetwork(self._form, self._tables, self._labels) if self._conditional else None

    def _fresh_states(self) -> dict[Label, list[Label]]:
        return {variable: [*values] for variable, values in self._labels.states.items()}

    def _is_fitted(self) -> bool:
        return self._has_states and self._form.design.is_complete

    @property
    def _has_states(self) -> bool:
        if not self._real:
            return len(self._labels) == len(self._positions)
        return all(v in self._labels or v in self._real for v in self._positions)

    def _check_rows(self) -> None:
        if not (form := self._form).conditional:
            return
        if at := first_true(form.over_rows(np.maximum, self._tables) == -np.inf):
            table = int(np.searchsorted(form.cliques.bounds, at[0], "right")) - 1
            variable = form.scopes[form.design.ties.index(table)][-1]
            raise ModelError(f"for some states of its inputs, {variable!r} can have no state")

    def _check_size(self) -> None:
        """Raise TooLargeError if a fit, which holds several copies of the tables, cannot fit."""
        check_table([self._form.cliques.size], "a fit of these tables", 8)


class _States(dict[Label, list[Label]]):
    def __missing__(self, variable: Label) -> list[Label]:
        return [0, 1]


class _Retuned(DiscreteModel):
    """What `with_theta` gives. Research loops make many, so its graph waits until it is needed."""

    def __init__(self, source: DiscreteModel, engine: TableEngine) -> None:
        self._positions, self._labels = source._positions, source._labels
        self._variables, self._scopes = source._variables, source._scopes
        self._conditional, self._tables, self._exact = False, engine.theta, engine

    @property
    def cliques(self) -> CliqueTable:
        return self._exact.cliques

    @cached_property
    def _graph(self) -> nx.Graph:
        return mrf_graph(self._fresh_states(), self.unpack(self._tables))

    @cached_property
    def _family(self) -> ModelFamily:  # type: ignore[override]
        return family_named(self._graph.graph["family"])


def _log_masses(frame: Frame, variables: Variables, engine: TableEngine) -> Floats:
    return engine.log_masses(variables.rows(frame))
