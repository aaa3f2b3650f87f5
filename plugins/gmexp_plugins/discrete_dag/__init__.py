"""Bayesian networks over discrete variables."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import networkx as nx
import numpy as np

from gmexp import ModelError
from gmexp.plugin import Block, Factor, Family, Table
from gmexp.plugin.search import Columns, Criterion, table_score

from . import _noisy
from ._tables import (
    States,
    fixed_names,
    has_states,
    is_unchanged,
    normalised,
    probabilities,
    stacked_logs,
)

__all__ = ["DiscreteDAG"]

_TABLE = Table()


class DiscreteDAG(Family):
    """A Bayesian network: each node has a table of probabilities given its parents."""

    directed = True
    attributes: ClassVar[Mapping[str, Sequence[str]]] = {
        "node": ("states", "parents", "cpd", "fixed", "bins", "noisy", "leak"),
        "edge": ("strength", "fixed"),
    }

    def factors(self, graph: nx.DiGraph, states: States) -> list[Factor]:
        is_plain, factors = type(self).factors_of is DiscreteDAG.factors_of, []
        with np.errstate(divide="ignore"):
            nodes = list(graph.nodes.data())
            found = stacked_logs(nodes, states) if is_plain else [None] * len(nodes)
            for (node, attributes), logs in zip(nodes, found, strict=True):
                if logs is None:
                    factors += self.factors_of(node, graph, states)
                else:
                    factors.append(_factor(node, attributes, logs))
        return factors

    def factors_of(self, node: Any, graph: nx.DiGraph, states: States) -> list[Factor]:
        """What one node declares."""
        attributes, logs = graph.nodes[node], None
        parents = attributes["parents"]
        if attributes.get("noisy"):
            return _noisy.factors(node, graph, states)
        if attributes.get("cpd") is not None:
            attributes["cpd"] = normalised(attributes["cpd"], "cpd", (*parents, node), states)
            logs = np.log(attributes["cpd"])
        return [_factor(node, attributes, logs)]

    def local_score(self, columns: Columns, criterion: Criterion) -> Any:
        return table_score(columns, criterion)

    def write(self, graph: nx.DiGraph, weights: dict[Any, Any]) -> None:
        for node, logs in weights.items():
            if node not in graph:
                _noisy.write(graph, node, logs)
            elif not is_unchanged(graph.nodes[node].get("cpd"), logs):
                graph.nodes[node]["cpd"] = probabilities(logs)

    def check(self, graph: nx.DiGraph) -> None:
        stateless = {v for v, attributes in graph.nodes.data() if not has_states(attributes)}
        for node, attributes in graph.nodes.data():
            found, listed = list(graph.predecessors(node)), attributes.get("parents")
            has_cpd = attributes.get("cpd") is not None
            if has_cpd and len(found) > 1 and isinstance(listed, set | frozenset | None):
                raise ModelError(f"{node!r} needs `parents`, a list that orders its cpd's axes")
            parents = attributes["parents"] = found if listed is None else _as_list(listed)
            if parents is not found and not (
                len(parents) == len(found) and all(map(parents.__contains__, found))
            ):
                raise ModelError(f"{node!r} has parents={listed!r}, but has edges from {found!r}")
            for variable in [*parents, node] if stateless and has_cpd else ():
                if variable in stateless:
                    raise ModelError(f"{node!r} has a cpd, so {variable!r} needs `states`")
            if has_cpd and "fixed" in attributes:
                fixed_names(node, attributes, ["cpd"])
            if "noisy" in attributes or "leak" in attributes:
                _noisy.check(node, graph)


def _factor(node: Any, attributes: Mapping[str, Any], logs: Any) -> Factor:
    parents = attributes["parents"]
    fixed = "fixed" in attributes and bool(fixed_names(node, attributes, ["cpd"]))
    return Factor([node], [Block(node, [(*parents, node)], _TABLE, logs, fixed)], parents)


def _as_list(parents: Any) -> list[Any]:
    is_list = type(parents) is list or (np.iterable(parents) and not isinstance(parents, str))
    return list(parents) if is_list else [parents]
