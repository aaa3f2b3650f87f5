"""The model of a discrete DAG whose family declares auxiliary variables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import networkx as nx
import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.errors import TooLargeError, UnsupportedError, warn
from gmexp._base.types import Codes, Floats, Label, Scope
from gmexp.data.frames import Data
from gmexp.data.rows import Rows
from gmexp.data.states.variables import Variables
from gmexp.inference.tables import auxiliary
from gmexp.inference.tables.engine import TableEngine
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.factors import Auxiliary, node_of

from .discrete import DiscreteModel
from .plain import PLAIN_DAG, dag_graph
from .protocol import family_named

_FOR_MODE = (
    "the mode needs a table over the unobserved parents of {!r}, which would be too large; observe "
    "more of them, or use marginals or samples"
)
_FOR_TABLES = (
    "this needs the full table of {!r}, which would be too large; queries and fits do not, and "
    "nor does saving a discrete_dag as .gmexp, .toml or .xdsl"
)


class AuxiliaryModel(DiscreteModel):
    """Queries and fits run on the family's small factors.

    `theta`, `cliques` and the like are those of the nodes' full tables, made when asked for.
    """

    @property
    def cliques(self) -> CliqueTable:
        """The compiled structure, with a table for each scope as in `theta`."""
        return self._expanded.cliques

    @property
    def theta(self) -> Floats:
        """The natural parameters: each scope's log-potentials in C order, end to end."""
        return self._expanded.theta

    def with_theta(self, theta: Any) -> DiscreteModel:
        return self._expanded.with_theta(theta)

    def statistics(self, data: Data, *, n_jobs: int | None = None) -> Floats:
        return self._expanded.statistics(data, n_jobs=n_jobs)

    def fit_moments(self, mu: Any, **options: Any) -> Any:
        node = self._form.auxiliaries[0].node
        raise UnsupportedError(f"fit_moments needs a table for {node!r}; use fit")

    def plain_graph(self) -> nx.Graph:
        parents = {v: self._parents_of(v) for v in self._positions}
        tables = {(*own, v): self._full_table(v, own) for v, own in parents.items()}
        return dag_graph(self.graph, tables)

    def _parents_of(self, node: Label) -> list[Label]:
        inputs = (u for clique in self._own[node] for u in self._form.scopes[clique][:-1])
        return list(dict.fromkeys(u for u in inputs if not isinstance(u, Auxiliary)))

    def _full_table(self, node: Label, parents: list[Label]) -> Floats:
        with self._naming(_FOR_TABLES):
            parts = auxiliary.summed_out(self._exact, len(self._positions), None, self._own[node])
        scope = [self._positions[v] for v in [*parents, node]]
        return sum((auxiliary.spread(part, scope) for part in parts), np.zeros(()))

    @cached_property
    def _own(self) -> dict[Label, list[int]]:
        """The cliques that make up each node's distribution."""
        found: dict[Label, list[int]] = {v: [] for v in self._positions}
        for clique, scope in enumerate(self._form.scopes):
            found[node_of(scope[-1])].append(clique)
        return found

    @cached_property
    def _expanded(self) -> DiscreteModel:
        return family_named(PLAIN_DAG).build(self.plain_graph())

    @cached_property
    def _scopes(self) -> list[Scope]:
        return self._expanded._scopes

    @cached_property
    def _variables(self) -> Variables:
        return Variables(self._labels, len(self._form.auxiliaries))

    def _engine(self, method: str, options: dict[str, Any], n_jobs: int | None = None) -> Any:
        if method == "mean_field":  # it converges, with no sign that it is far off
            node = self._form.auxiliaries[0].node
            warn(f"mean field is very inaccurate on nodes like {node!r}; try 'bp'", UserWarning)
        return super()._engine(method, options, n_jobs)

    def _modes(self, engine: TableEngine, rows: Rows) -> Codes:
        with self._naming(_FOR_MODE):
            return auxiliary.modes(engine, rows, len(self._positions))

    def _run(self, engine: TableEngine, evidence: Codes) -> Any:
        if not engine.mode_only:
            return engine.run(evidence)
        n = len(self._positions)  # its proof must be of the mode without the auxiliaries
        with self._naming(_FOR_MODE):
            tables = auxiliary.summed_out(engine, n, evidence)
        return auxiliary.engine_on(engine, tables, n).run(evidence[:n])

    def _mode_finder(self, engine: TableEngine, evidence: Codes) -> Callable[[], Codes] | None:
        return None if engine.mode_only else partial(self._mode, engine, evidence)

    def _mode(self, engine: TableEngine, evidence: Codes) -> Codes:
        with self._naming(_FOR_MODE):
            return auxiliary.mode(engine, evidence, len(self._positions))

    @contextmanager
    def _naming(self, message: str) -> Iterator[None]:
        try:
            yield
        except auxiliary.TooWideError as error:
            node = self._form.auxiliaries[error.variable - len(self._positions)].node
            raise TooLargeError(message.format(node)) from None
