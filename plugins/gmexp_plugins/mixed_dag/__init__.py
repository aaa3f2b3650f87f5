"""Bayesian networks over labels, numbers and counts together."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from gmexp import ModelError
from gmexp.plugin import Factor, Family
from gmexp.plugin.search import Columns, Criterion, mixed_score

from ..discrete_dag import DiscreteDAG, States
from ._node import Node
from ._noise import noise_variance

__all__ = ["BayesianNetworkClassifier", "MixedDAG"]

if TYPE_CHECKING:
    from ._classifier import BayesianNetworkClassifier
else:

    def __getattr__(name: str) -> Any:  # scikit-learn is slow to import
        if name != "BayesianNetworkClassifier":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._classifier import BayesianNetworkClassifier

        return BayesianNetworkClassifier


TABLE = DiscreteDAG.attributes["node"]


class MixedDAG(DiscreteDAG):
    """Each node is a table, or a regression on its real parents in each state of the others."""

    labels_first = True
    attributes = {
        "node": (*TABLE, "intercept", "variance", "likelihood", "kernel", "n_inducing", "function"),
        "edge": ("weight", "strength", "fixed"),
    }

    def factors_of(self, node: Any, graph: nx.DiGraph, states: States) -> list[Factor]:
        own = Node(node, graph, states)
        if own.is_table:
            return super().factors_of(node, graph, states)
        return [Factor([node], own.blocks(), own.attributes["parents"], own.likelihood)]

    def local_score(self, columns: Columns, criterion: Criterion) -> Any:
        return mixed_score(columns, criterion, partial(Family.local_score, self))

    def prepare(self, graph: nx.DiGraph, states: States, sample: Any) -> dict[Any, Any]:
        nodes = [Node(v, graph, states) for v, kernel in graph.nodes(data="kernel") if kernel]
        noisy = [node for node in nodes if node.has_noise and not node.is_fixed("variance")]
        return {node.name: {"variance": noise_variance(node, sample())} for node in noisy}

    def check(self, graph: nx.DiGraph) -> None:
        for node, attributes in graph.nodes.items():
            given = [attributes.get(name) for name in ("intercept", "variance")]
            given += [edge.get("weight") for edge in graph.pred[node].values()]
            labels = [u for u in graph.pred[node] if graph.nodes[u].get("states") is not None]
            is_unordered = len(labels) > 1 and attributes.get("parents") is None
            if is_unordered and any(np.array(value, object).ndim > 1 for value in given):
                raise ModelError(
                    f"{node!r} needs `parents`, a list that orders its parameters' axes"
                )
        super().check(graph)

    def build(self, graph: nx.DiGraph) -> Any:
        model = super().build(graph)
        # While any node lacks states, compiling takes an error in `factors` for a need of them,
        # and every node for a label. So a faulty regression is reported here.
        states = self._declared(graph)
        checked = (v for v in graph if "parents" in graph.nodes[v])  # none, in an unrolled chain
        for own in (Node(node, graph, states) for node in checked):
            if not own.is_table and all(len(axis) for axis in own.axes):
                own.blocks()
        return model

    def restore(self, content: Mapping[str, Any]) -> Any:
        if "classifier" not in content:
            return super().restore(content)
        from ._classifier import BayesianNetworkClassifier

        classifier = BayesianNetworkClassifier(**content["classifier"]["options"])
        network = {"model_": super().restore(content)} if "graph" in content else {}
        classifier.set_state(content["classifier"]["state"] | network)
        return classifier

    def write(self, graph: nx.DiGraph, weights: dict[Any, Any]) -> None:
        states, left = self._declared(graph), dict(weights)
        for own in (Node(node, graph, states) for node in graph):
            if not own.is_table and own.name in left:
                own.write(left)
        super().write(graph, left)

    def _declared(self, graph: nx.DiGraph) -> States:
        """The states on the graph; none for a node whose `bins` have yet to name them."""
        found: dict[Any, list[Any]] = {
            v: [] for v, bins in graph.nodes(data="bins") if bins is not None
        }
        return found | {v: list(own) for v, own in graph.nodes(data="states") if own is not None}
