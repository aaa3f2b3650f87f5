"""A discrete family's factors, compiled: the cliques, and how weights fill their tables."""

from collections.abc import Mapping, Sequence
from itertools import count, repeat
from typing import Any

import networkx as nx
import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError, listing
from gmexp._base.segments import starts_of
from gmexp._base.types import Floats, Label, Offsets, Scope
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.factors import Factor, auxiliaries_of
from gmexp.structure.graphs import parents_first

from .design import Design, States


class TableForm:
    """One normalised product of all the blocks, or if `conditional`, a table for each variable.

    `cliques` keeps ties, and is what engines run on; users' `theta` has a table for each scope.
    Any `auxiliaries` are numbered after the variables of `states`.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        states: States,
        given: Mapping[Label, Any],
        directed: bool,
    ) -> None:
        self.auxiliaries = auxiliaries_of(factors)
        if self.auxiliaries:
            states = {**states, **{v: states[v.node] for v in self.auxiliaries if v.node in states}}
        self.conditional = is_conditional(factors, list(states), directed)
        if self.auxiliaries and not self.conditional:
            raise ModelError("an Auxiliary needs a DAG, in which each factor has one variable")
        if self.conditional:
            self.design = Design.conditional(factors, states, given)
        else:
            self.design = Design.joint([b for f in factors for b in f.blocks], states, given)
        design, positions = self.design, dict(zip(states, count()))
        cards, starts = list(map(len, states.values())), starts_of(design.lengths)
        members = list(map(positions.__getitem__, design.members))
        ties = design.ties if design.is_tied else None
        try:
            self.cliques = CliqueTable(cards, starts, members, ties)
        except ModelError:
            if bad := [scope for scope in self.scopes if len(set(scope)) < len(scope)]:
                raise ModelError(f"the scope {bad[0]!r} has a variable twice") from None
            raise
        self.cliques.names = tuple(states)

    @property
    def scopes(self) -> list[Scope]:
        return self.design.scopes

    def theta(self, weights: Floats) -> Floats:
        """The flat log-potentials of `cliques`, from the weights: (cliques.size,)."""
        return self.normalised(self.design.forward(weights))

    def normalised(self, tables: Floats) -> Floats:
        """The log `tables`, shifted if `conditional` so each row's probabilities sum to 1."""
        if not self.conditional:
            return tables
        peaks = self.over_rows(np.maximum, tables)
        tables = tables - np.where(peaks > -np.inf, peaks, 0)
        return tables - np.log(np.maximum(self.over_rows(np.add, np.exp(tables)), 1))

    def over_rows(self, ufunc: np.ufunc, tables: Floats) -> Floats:
        """For each cell of the conditional tables, `ufunc` reduced over that cell's row."""
        return np.repeat(ufunc.reduceat(tables, self.row_starts[:-1]), self.row_lengths)

    @cached_property
    def row_lengths(self) -> Offsets:
        cliques, cards = self.cliques, np.empty(len(self.cliques.bounds) - 1, np.int64)
        cards[cliques.ties] = cliques.cards[cliques.members[cliques.starts[1:] - 1]]
        return np.repeat(cards, np.diff(cliques.bounds) // cards)

    @cached_property
    def row_starts(self) -> Offsets:
        return starts_of(self.row_lengths)

    @cached_property
    def ancestral_order(self) -> Offsets:
        """The cliques of a conditional model, each after those of its inputs."""
        numbers = {scope[-1]: clique for clique, scope in enumerate(self.scopes)}
        graph = nx.DiGraph((u, scope[-1]) for scope in self.scopes for u in scope[:-1])
        graph.add_nodes_from(numbers)
        return np.array([numbers[variable] for variable in parents_first(graph)], np.int64)

    @cached_property
    def untied(self) -> CliqueTable:
        return self.cliques.untied() if self.cliques.tied else self.cliques

    def untie(self, tables: Floats) -> Floats:
        """`tables` with a copy for each tied clique: (cliques.size,) to (untied.size,)."""
        if not self.cliques.tied:
            return tables
        shifts = np.repeat(self.cliques.offsets - self.untied.offsets, np.diff(self.untied.bounds))
        return tables[np.arange(self.untied.size) + shifts]


def check_factors(factors: Sequence[Factor], variables: Sequence[Label]) -> None:
    """Raise `ModelError` unless each variable belongs to one of the factors."""
    if not isinstance(factors, Sequence) or not all(map(isinstance, factors, repeat(Factor))):
        raise ModelError("a family's `factors` must return a list of Factor")
    owned = [variable for factor in factors for variable in factor.variables]
    if len(owned) != len(variables) or (owned != variables and set(owned) != set(variables)):
        if extra := set(owned) - set(variables):
            raise ModelError(
                f"a factor has {listing(extra)}, which the graph lacks; add nodes in `build`"
            )
        wrong = set(owned) ^ set(variables) or {v for v in owned if owned.count(v) > 1}
        raise ModelError(f"each node must be a variable of one factor, unlike {listing(wrong)}")


def is_conditional(factors: Sequence[Factor], variables: Sequence[Label], directed: bool) -> bool:
    """Whether each variable has a factor of its own, as in a DAG."""
    check_factors(factors, variables)
    one_each = {len(factor.variables) for factor in factors} <= {1}
    has_inputs = any(len(factor.inputs) for factor in factors)
    if has_inputs and not one_each:
        raise ModelError("where factors have inputs, each factor must have one variable")
    return has_inputs or (one_each and directed)
