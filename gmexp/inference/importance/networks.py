"""Each kind of directed model as the sampler sees it: nodes, each with a conditional."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.memory import check_memory
from gmexp._base.threads import spans
from gmexp._base.types import Codes, Floats, Label
from gmexp._core.tables import softmax
from gmexp.data.labels import Labels
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.real_rows import RealRows
from gmexp.data.rows import Rows
from gmexp.data.states.variables import Variables
from gmexp.inference.rows.checks import outside_domain
from gmexp.inference.rows.queries import RowQueries
from gmexp.likelihoods import Likelihood, Normal
from gmexp.potentials.form import Fitted, Form
from gmexp.potentials.table_form import TableForm
from gmexp.structure.conditionals import Conditionals, Regressions
from gmexp.structure.factors import node_of

from .nodes import Choice, Gaussian, Natural

CHUNK = 2**14  # draws whose blocks are scored together

Values = dict[int, np.ndarray]  # by variable: its state or value in each draw


class Network:
    """Variables go by position. One that `do` has made a constant is not in `parents`."""

    parents: dict[int, Sequence[int]]  # in ancestral order

    def __init__(
        self, names: Sequence[Label], labels: Mapping[Label, Labels], real: Mapping[int, Likelihood]
    ) -> None:
        single = Labels([0], "a real node")
        self.names, self.real = names, real
        self.variables = Variables({name: labels.get(name, single) for name in names})

    def conditional(self, variable: int, values: Values, observed: bool = False) -> Any:
        """A node's distribution given its parents' `values`."""
        raise NotImplementedError

    def given(self, rows: Any, row: int) -> tuple["Network", Values]:
        """The network at one row's covariates, and that row's evidence."""
        raise NotImplementedError

    def filled(self, rows: Any, found: Sequence[Values]) -> Any:
        """The rows with their missing values filled in, as the other engines give them."""
        raise NotImplementedError

    def ancestors(self, variables: Iterable[int], known: Container[int] = ()) -> list[int]:
        """These nodes and their ancestors, parents first. The search stops at `known` ones."""
        found, waiting = set(), list(variables)
        while waiting:
            if (v := waiting.pop()) not in found and v not in known and v in self.parents:
                found.add(v)
                waiting += self.parents[v]
        return sorted(found, key=self._ranks.__getitem__)

    @cached_property
    def _ranks(self) -> dict[int, int]:
        return {variable: rank for rank, variable in enumerate(self.parents)}


class TableNetwork(Network):
    """A discrete DAG. The auxiliary variables of a noisy node are summed out in each draw."""

    def __init__(self, form: TableForm, theta: Floats, labels: Mapping[Label, Labels]) -> None:
        super().__init__(list(labels), labels, {})
        self._cards: list[int] = form.cliques.cards.tolist()
        self._tables: dict[int, list[tuple[list[int], Floats]]] = defaultdict(list)
        for clique, names in enumerate(form.scopes):
            own = self._tables[self.variables.positions[node_of(names[-1])]]
            own.append((form.cliques.scope(clique).tolist(), form.cliques.table(theta, clique)))
        order, n = (int(form.cliques.scope(c)[-1]) for c in form.ancestral_order), len(labels)
        self.parents = {
            v: [u for scope, _ in self._tables[v] for u in scope[:-1] if u < n]
            for v in order
            if v < n
        }

    def conditional(self, variable: int, values: Values, observed: bool = False) -> Choice:
        tables = self._tables[variable]
        if len(tables) == 1:
            return Choice(self._at(*tables[0], values)[1])
        # Variable elimination in the family's order. `mass` is over `held`, and then the draws.
        last = {v: step for step, (scope, _) in enumerate(tables) for v in scope}
        held, mass = list[int](), np.ones(1)
        for step, (scope, table) in enumerate(tables):
            free, entries = self._at(scope, np.exp(table), values)
            axes = list(dict.fromkeys([*held, *free]))
            kept = [v for v in axes if last[v] > step or v == variable]
            n = max(mass.shape[-1], entries.shape[-1])
            work = f"summing out the auxiliary variables of {self.names[variable]!r}"
            check_memory(2 * n * prod(self._cards[v] for v in kept), work, "lower n_samples")
            ours, theirs, out = ([*map(axes.index, each), ...] for each in (held, free, kept))
            operands: list[Any] = [mass, ours, entries, theirs, out]
            held, mass = kept, np.einsum(*operands)
        with np.errstate(divide="ignore"):
            return Choice(np.log(mass))

    def given(self, rows: Rows, row: int) -> tuple[Network, Values]:
        return self, self.evidence(rows.block(slice(row, row + 1))[:, 0])

    def evidence(self, codes: Codes) -> Values:
        return {v: codes[v : v + 1] for v in np.flatnonzero(codes >= 0).tolist()}

    def filled(self, rows: Rows, found: Sequence[Values]) -> Codes:
        return _as_matrix(found, len(self.names), -1).astype(np.int32)

    def _at(self, scope: list[int], table: Floats, values: Values) -> tuple[list[int], Floats]:
        """A table's variables that are not parents, and its entries over those and the draws."""
        parents = [v for v in scope[:-1] if v < len(self.names)]
        free = [v for v in scope if v not in parents]
        table = table.transpose([scope.index(v) for v in free + parents])
        cells = np.zeros(1, np.intp)
        for parent, size in zip(parents, table.shape[len(free) :], strict=True):
            cells = cells * size + values[parent]
        return free, table.reshape(*table.shape[: len(free)], -1).take(cells, axis=-1)


class GaussianNetwork(Network):
    """A Gaussian DAG. `constants` is NaN for each of the `dag`'s variables."""

    def __init__(
        self, names: Sequence[Label], constants: Floats, dag: Conditionals, given: Regressions
    ) -> None:
        super().__init__(names, {}, dict.fromkeys(range(len(names)), Normal()))
        self._constants, self._random = constants, np.flatnonzero(np.isnan(constants))
        self.parents, self._regressions = {}, {}
        for k in dag.order.tolist():
            v, arcs = int(self._random[k]), slice(*dag.starts[k : k + 2])
            self.parents[v] = self._random[dag.parents[arcs]].tolist()
            self._regressions[v] = given.intercepts[k], given.weights[arcs], given.variances[k]

    def conditional(self, variable: int, values: Values, observed: bool = False) -> Gaussian:
        intercept, weights, variance = self._regressions[variable]
        terms = (w * values[u] for w, u in zip(weights, self.parents[variable], strict=True))
        means = sum(terms, np.full(1, intercept))
        return Gaussian(means, np.full(len(means), variance))

    def given(self, rows: RealRows, row: int) -> tuple[Network, Values]:
        return self, self.evidence(rows.block(slice(row, row + 1))[:, 0])

    def evidence(self, random: Floats) -> Values:
        values = self._constants.copy()
        values[self._random] = random
        return {v: values[v : v + 1] for v in np.flatnonzero(~np.isnan(values)).tolist()}

    def filled(self, rows: RealRows, found: Sequence[Values]) -> Floats:
        return _as_matrix(found, len(self.names), np.nan)[self._random]


class RowNetwork(Network):
    """A model with covariates, likelihoods or wide factors, and no undirected part."""

    _row: MixedRows  # whose covariates are used

    def __init__(self, form: Form, fitted: Fitted) -> None:
        super().__init__(form.names, form.schema.labels, form.likelihoods)
        self._form, self._queries = form, RowQueries(form, fitted, "exact", {})
        self._locals = {local.variable: local for local in form.locals}
        self.parents = {v: (*local.summed, *local.reads) for v, local in self._locals.items()}

    def conditional(self, variable: int, values: Values, observed: bool = False) -> Any:
        local, likelihood = self._locals[variable], self.real.get(variable)
        rows = self._rows(self.parents[variable], values)
        every = np.arange(len(rows))
        score: Any = self._queries.regression if local.regression else self._queries.natural
        parts = [score(rows, local, every[span]) for span in spans(len(rows), CHUNK)]
        if local.regression:
            return Gaussian(*np.concatenate(parts, axis=1))
        theta = np.concatenate(parts)
        if likelihood is None:
            softmax.normalise(theta, np.empty(theta.shape))
            return Choice(np.ascontiguousarray(theta.T))
        is_scored = observed and likelihood.contains(theta).all()  # where an overflow is harmless
        if not is_scored and (error := outside_domain(self._form, local, theta, rows, every)):
            raise error
        return Natural(likelihood, theta)

    def given(self, rows: MixedRows, row: int) -> tuple[Network, Values]:
        network = copy(self)
        network._row = one = rows.select(slice(row, row + 1))
        return network, {
            v: one.columns[self.names[v]] if v in self.real else one.codes[v]
            for v in np.flatnonzero(one.codes[:, 0] >= 0).tolist()
        }

    def filled(self, rows: MixedRows, found: Sequence[Values]) -> MixedRows:
        rows = rows.select(np.arange(len(rows)))
        for row, values in enumerate(found):
            for v, (value,) in values.items():
                rows.codes[v, row] = 0 if v in self.real else value
                if v in self.real:
                    rows.columns[self.names[v]][row] = value
        return rows

    def _rows(self, parents: Sequence[int], values: Values) -> MixedRows:
        """A row for each draw, in which only the covariates and these parents may be read."""
        row, n = self._row, max((len(values[u]) for u in parents), default=1)
        rows = replace(row, codes=row.codes[:0], columns={}).select(np.zeros(n, np.intp))
        codes = np.zeros((len(self.names), n), np.int32)
        columns = {name: row.columns[name] for name in row.schema.covariates if name in row.columns}
        for u in parents:
            if u in self.real:
                columns[self.names[u]] = values[u]
            else:
                codes[u] = values[u]
        columns = {name: np.broadcast_to(x, (n, *x.shape[1:])) for name, x in columns.items()}
        return replace(rows, codes=codes, columns=columns)


def _as_matrix(found: Sequence[Values], n_variables: int, gap: float) -> Floats:
    matrix = np.full((n_variables, len(found)), gap, np.float64)
    for row, values in enumerate(found):
        matrix[list(values), row] = [value[0] for value in values.values()]
    return matrix
