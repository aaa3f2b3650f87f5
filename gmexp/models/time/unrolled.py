"""A chain's template, written out for some steps as an ordinary model with tied blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import networkx as nx
import scipy.sparse

from gmexp._base.errors import ModelError
from gmexp._base.types import Label, Scope
from gmexp.models.protocol import ModelFamily
from gmexp.structure.factors import Block, Factor, with_fixed
from gmexp.structure.graphs import copy_graph
from gmexp.structure.template import UNROLLED, lags_of


def unrolled_graph(template: nx.Graph, n: int) -> nx.Graph:
    """The nodes `(v, t)` from the earliest lag to `n - 1`, with the template as an attribute."""
    lags, graph = lags_of(template), type(template)(family=template.graph["family"])
    graph.graph[UNROLLED] = copy_graph(template)
    if "weights" in template.graph:
        graph.graph["weights"] = graph.graph[UNROLLED].graph["weights"]
    kept = {
        v: {k: own[k] for k in ("states", "bins") if k in own} for v, own in template.nodes.items()
    }
    graph.add_nodes_from((node, kept[node]) for node in reversed(lags))
    graph.add_nodes_from(((v, t), kept[v]) for t in range(n) for v in template if v not in lags)
    for edge in template.edges:
        for t in range(1 if set(edge) <= lags.keys() else n):
            graph.add_edge(*(_at(v, t, lags) for v in edge))
    return graph


class Delegate:
    """A family that stands for another, and passes on what it does not change."""

    def __init__(self, family: ModelFamily) -> None:
        self.family = family

    def __getattr__(self, name: str) -> Any:
        if name == "family":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.family, name)


class Unrolled(Delegate):
    """The template's factors at each step. Those of the lags alone come once, at the start."""

    regressions = None

    def check(self, graph: nx.Graph) -> None:
        for node in graph:
            is_pair = isinstance(node, tuple) and len(node) == 2 and isinstance(node[1], Integral)
            if not is_pair or node[1] >= len(graph):
                raise ModelError(f"an unrolled chain has no place for the node {node!r}")

    def factors(self, graph: nx.Graph, states: Mapping[Label, list[Label]]) -> list[Factor]:
        template = graph.graph[UNROLLED]
        lags, n = lags_of(template), 1 + max(t for _, t in graph)
        own = {v: states[_at(v, 0, lags)] for v in template if _at(v, 0, lags) in states}
        found = []
        for factor in with_fixed(self.family.factors(template, own), template):
            is_initial = set(factor.variables) <= lags.keys()
            steps = range(1 if is_initial else n)
            is_local = len(factor.variables) == 1 and (
                template.is_directed() or factor.inputs or factor.likelihood
            )
            for times in [[t] for t in steps] if is_local else [steps]:
                variables = {_at(v, t, lags): None for t in times for v in factor.variables}
                blocks = [
                    moved
                    for t in times
                    for block in factor.blocks
                    if (moved := _moved(block, t, lags))
                ]
                inputs = [_at(v, t, lags) for t in times for v in factor.inputs]
                found.append(Factor(list(variables), blocks, inputs, factor.likelihood))
        return found

    def prepare(self, *_: Any) -> dict[Label, Any]:
        return {}

    def write(self, graph: nx.Graph, weights: dict[Label, Any]) -> None:
        graph.graph["weights"] = weights


def _at(name: Label, t: int, lags: Mapping[Label, tuple[Label, int]]) -> tuple[Label, int]:
    """A node's or a covariate's name at a step."""
    base, k = lags.get(name, (name, 0))
    return base, t - k


def _moved(block: Block, t: int, lags: Mapping[Label, tuple[Label, int]]) -> Block | None:
    def at(names: Sequence[Label]) -> Scope:
        return tuple(_at(name, t, lags) for name in names)

    kept = [
        k for k, scope in enumerate(block.scopes) if not (t and scope and set(scope) <= lags.keys())
    ]
    scopes, potential = [tuple(block.scopes[k]) for k in kept], block.potential
    inputs, values = potential.inputs, getattr(potential, "values", None)
    changes: dict[str, Any] = {}
    if isinstance(inputs, Mapping):
        changes["inputs"] = {at(scope): at(inputs[scope]) for scope in scopes}
    elif len(inputs):
        changes["inputs"] = at(inputs)
    if isinstance(values, Mapping):
        changes["values"] = {at(scope): values[scope] for scope in scopes}
    elif scipy.sparse.issparse(values) and len(kept) < len(block.scopes):
        changes["values"] = scipy.sparse.csr_array(values)[kept]
    return (
        replace(block, scopes=list(map(at, scopes)), potential=replace(potential, **changes))
        if kept or not t
        else None
    )
