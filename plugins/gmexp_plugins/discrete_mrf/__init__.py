"""Markov random fields over discrete variables."""

import warnings
from collections.abc import Mapping
from itertools import combinations, islice
from math import prod
from typing import Any

import networkx as nx

from gmexp import ModelError, TooLargeError
from gmexp.plugin import Block, Factor, Family, Features, Fixed, Table, as_table
from gmexp.plugin.search import Columns, GroupLasso, Lasso

__all__ = ["DiscreteMRF"]

MAX_CLIQUES = 10**6  # a graph of 60 nodes can have billions of maximal cliques

Scope = tuple[Any, ...]


class DiscreteMRF(Family):
    """A Markov random field: tables on cliques, or features with tied weights."""

    directed = False
    options = ("cliques",)
    attributes = {"graph": ("log_potentials", "features"), "node": ("states",)}

    def factors(self, graph: nx.Graph, states: Mapping[Any, list[Any]]) -> list[Factor]:
        tables, features = graph.graph.get("log_potentials"), graph.graph.get("features")
        if features:
            blocks = [Block("log_potentials", list(tables or {}), Fixed(tables or {}))]
            blocks += [Block(name, list(f), Features(f)) for name, f in features.items()]
        elif tables is not None:
            blocks = [Block(scope, [scope], Table(), logs) for scope, logs in tables.items()]
        else:
            blocks = [Block(scope, [scope], Table()) for scope in _free_scopes(graph)]
        return [Factor(list(graph), blocks)]

    def lasso(self, columns: Columns) -> Lasso:
        return GroupLasso(columns)

    def write(self, graph: nx.Graph, weights: dict[Any, Any]) -> None:
        graph.graph["weights" if graph.graph.get("features") else "log_potentials"] = weights

    def check(self, graph: nx.Graph) -> None:
        features = _dict(graph.graph.get("features"), "features")
        sources = {f"the feature {name!r}": tables for name, tables in features.items()}
        sources["log_potentials"] = graph.graph.get("log_potentials")
        stateless = {node for node, states in graph.nodes(data="states") if states is None}
        for place, tables in sources.items():
            for scope, table in _dict(tables, place).items():
                _check_scope(graph, scope, place)
                if table is None:
                    raise ModelError(f"{place} has None on {scope!r}, in place of an array")
                for node in scope:
                    if node in stateless:
                        raise ModelError(f"{place} has a table on {node!r}, which needs `states`")
                if _holds_pandas(table):  # which has labels of its own
                    states = [graph.nodes[v]["states"] for v in scope]
                    # A larger one has a column for each weight, and is arranged with its block.
                    if _size(table) <= prod(map(len, states)):
                        tables[scope] = as_table(table, states, place, scope)
        cliques = graph.graph.get("cliques", "maximal")
        if not isinstance(cliques, str) and hasattr(cliques, "__iter__"):
            graph.graph["cliques"] = [tuple(s) if isinstance(s, list) else s for s in cliques]
            for scope in graph.graph["cliques"]:
                _check_scope(graph, scope, "cliques")
        elif cliques not in ("maximal", "pairwise"):
            raise ModelError(
                f"cliques is {cliques!r}; give 'maximal', 'pairwise' or a list of scopes"
            )
        if "cliques" in graph.graph and (features or graph.graph.get("log_potentials")):
            _drop_unmet_cliques(graph, [s for tables in sources.values() for s in tables or ()])


def _holds_pandas(table: Any) -> bool:
    while isinstance(table, (list, tuple)) and table:
        table = table[0]
    return hasattr(table, "iloc")


def _size(table: Any) -> int:
    return len(table) * _size(table[0]) if isinstance(table, list | tuple) else table.size


def _drop_unmet_cliques(graph: nx.Graph, declared: list[Scope]) -> None:
    """Warn if `cliques` asks for a table that the declared ones, which win, do not cover."""
    holding: dict[Any, list[set[Any]]] = {node: [] for node in graph}
    for scope in declared:
        for node in scope:
            holding[node].append(set(scope))
    for scope in filter(None, _free_scopes(graph)):
        if not any(other.issuperset(scope) for other in holding[scope[0]]):
            del graph.graph["cliques"]
            warnings.warn(
                f"cliques is ignored, so {scope!r} has no table: log_potentials and features "
                "decide the scopes; remove those from the graph to fit other cliques",
                stacklevel=7,
            )
            return


def _free_scopes(graph: nx.Graph) -> list[Scope]:
    cliques = graph.graph.get("cliques", "maximal")
    if cliques == "pairwise":
        return [*graph.edges, *((node,) for node in nx.isolates(graph))]
    if cliques != "maximal":
        return list(dict.fromkeys(cliques))
    nodes, numbered = list(graph), nx.convert_node_labels_to_integers(graph)
    found = sorted(map(sorted, islice(nx.find_cliques(numbered), MAX_CLIQUES + 1)))
    if len(found) > MAX_CLIQUES:
        raise TooLargeError(f"the graph has over {MAX_CLIQUES:,} cliques; try cliques='pairwise'")
    return [tuple(nodes[number] for number in clique) for clique in found]


def _dict(value: Any, place: str) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ModelError(f"{place} must be a dict, not a {type(value).__name__}")
    return value or {}


def _check_scope(graph: nx.Graph, scope: Any, place: str) -> None:
    if not isinstance(scope, tuple):
        raise ModelError(f"{place} has the scope {scope!r}; write a tuple, as in ({scope!r},)")
    for node in scope:
        if node not in graph:
            raise ModelError(f"{place} has the scope {scope!r}, but {node!r} is not a node")
    for u, v in combinations(scope, 2):
        if not graph.has_edge(u, v):
            raise ModelError(
                f"{place} has the scope {scope!r}, which is not a clique: "
                f"no edge joins {u!r} and {v!r}"
            )
