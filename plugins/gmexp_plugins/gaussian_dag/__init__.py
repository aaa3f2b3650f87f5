"""Linear Gaussian Bayesian networks."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from math import inf, isfinite, nan
from numbers import Real
from typing import Any

import networkx as nx
from scipy.sparse import diags_array

from gmexp import ModelError
from gmexp.plugin import Block, Factor, Family, Features, Fixed
from gmexp.plugin.search import Columns, Criterion, regression_score

from ..mixed_dag import MixedDAG

__all__ = ["GaussianDAG"]


class _Regressions(MixedDAG):
    """The same network where natural parameters do not reach: fixed slopes, and variances of 0."""

    def factors(self, graph: nx.DiGraph, states: Mapping[Any, Any]) -> list[Factor]:
        return super().factors(graph, {})

    def _declared(self, graph: nx.DiGraph) -> dict[Any, Any]:
        return {}


class GaussianDAG(Family):
    """A Gaussian Bayesian network: each node is a linear function of its parents, plus noise."""

    directed = True
    real = True
    attributes = {
        "node": ("parents", "intercept", "variance", "fixed"),
        "edge": ("weight", "fixed"),
    }
    regressions = _Regressions

    def build(self, graph: nx.DiGraph) -> Any:
        exact = [
            v
            for v, variance in graph.nodes(data="variance")
            if isinstance(variance, (float, Real)) and variance == 0
        ]
        is_singular = any(graph.degree(v) for v in exact) or graph.graph.get("interventions")
        is_plain = type(self).factors is GaussianDAG.factors and "repeat" not in graph.graph
        if is_plain and is_singular:
            return _Regressions().build(graph)
        return super().build(graph)

    def factors(self, graph: nx.DiGraph, states: Mapping[Any, Any]) -> list[Factor]:
        return [_factor(graph, v, attributes) for v, attributes in graph.nodes.data()]

    def local_score(self, columns: Columns, criterion: Criterion) -> Any:
        return regression_score(columns, criterion)

    def write(self, graph: nx.DiGraph, weights: dict[Any, Any]) -> None:
        for v, natural in weights.items():
            field, precision, *pulls = natural.tolist()
            graph.nodes[v].update(intercept=field / precision, variance=1 / precision)
            for edge, pull in zip(graph.pred[v].values(), pulls, strict=True):
                edge["weight"] = pull / precision


def _factor(graph: nx.DiGraph, v: Any, attributes: Mapping[str, Any]) -> Factor:
    """The weights are the intercept, 1, and the edges' weights, each over the variance."""
    intercept, variance = _number(attributes, "intercept", v), _number(attributes, "variance", v)
    if variance == 0 and not graph.degree(v):  # what `do` leaves
        return Factor([v], [Block(v, [(v,), (v, v)], Fixed({(v,): intercept, (v, v): -inf}))])
    if variance <= 0:
        raise ModelError(f"the variance of {v!r} is {variance}; it must be positive, or 0")
    scopes, weights = [(v,), (v, v)], [intercept / variance, 1 / variance]
    parents = list(graph.predecessors(v))
    for u in parents:
        scopes.append((u, v))
        weights.append(_number(graph.get_edge_data(u, v), "weight", (u, v)) / variance)
    return Factor([v], [Block(v, scopes, _features(len(scopes)), weights)], inputs=parents)


@cache
def _features(count: int) -> Features:
    return Features(diags_array([1, -1 / 2] + [1] * (count - 2), format="coo"))


def _number(attributes: Mapping[str, Any], name: str, owner: Any) -> float:
    """NaN where it is left for `fit`."""
    value = attributes.get(name)
    if isinstance(value, float) and isfinite(value):
        return float(value)
    if value is None:
        return nan
    with suppress(OverflowError):
        if isinstance(value, Real) and isfinite(value):
            return float(value)
    raise ModelError(f"the {name} of {owner!r} is {value!r}; it must be a finite number")
