"""Gaussian Markov random fields."""

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import coo_array

from gmexp.plugin import Block, Factor, Family, Features
from gmexp.plugin.search import Columns, GraphicalLasso, Lasso

__all__ = ["GaussianMRF"]


class GaussianMRF(Family):
    """A Gaussian in information form, exp(h.x - x.Jx / 2), whose J has entries on the edges."""

    directed = False
    real = True
    attributes = {"node": ("h", "precision"), "edge": ("precision",)}

    def factors(self, graph: nx.Graph, states: Mapping[Any, Any]) -> list[Factor]:
        def each(name: str, multiple: float, scopes: list[Any], given: list[Any]) -> Block:
            n, every = len(scopes), np.arange(len(scopes))
            diagonal = coo_array((np.full(n, multiple, float), (every, every)), (n, n))
            return Block(name, scopes, Features(diagonal), given)

        nodes, edges = [node for _, node in graph.nodes.data()], [*iter(graph.edges.data())]
        fields, precisions = ([node.get(name) for node in nodes] for name in ("h", "precision"))
        couplings = [edge.get("precision") for _, _, edge in edges]
        blocks = [
            each("h", 1, [(v,) for v in graph], fields),
            each("node precision", -1 / 2, [(v, v) for v in graph], precisions),
            each("edge precision", -1, [(u, v) for u, v, _ in edges], couplings),
        ]
        return [Factor(list(graph), blocks)]

    def lasso(self, columns: Columns) -> Lasso:
        return GraphicalLasso(columns)

    def write(self, graph: nx.Graph, weights: dict[Any, Any]) -> None:
        nodes = zip(weights["h"].tolist(), weights["node precision"].tolist(), strict=True)
        for attributes, (h, precision) in zip(graph.nodes.values(), nodes, strict=True):
            attributes.update(h=h, precision=precision)
        edges = weights["edge precision"].tolist()
        for (_, _, attributes), precision in zip(graph.edges.data(), edges, strict=True):
            attributes["precision"] = precision
