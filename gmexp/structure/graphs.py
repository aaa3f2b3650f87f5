"""Copying and checking the networkx graphs that describe models."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, compress, count, repeat
from operator import is_, not_
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from scipy.sparse import sparray, spmatrix

from gmexp._base.collector import collector_paused
from gmexp._base.errors import ModelError
from gmexp._base.memory import ALWAYS_FITS, check_memory
from gmexp._base.segments import split, starts_of
from gmexp._core.gaussian import linear_dag
from gmexp.data.cells import is_missing

_SCALARS = frozenset({float, str, int, np.float64})
_ARRAYS = np.ndarray, pd.Series, pd.DataFrame, sparray, spmatrix, set


@collector_paused()
def copy_graph(graph: nx.Graph) -> nx.Graph:
    """A copy that shares no container or array. One array used twice is still one array."""
    arrays: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if (kind := type(value)) is list or kind is tuple:
            for item in value:
                if type(item) not in _SCALARS:
                    break
            else:
                return value[:]
            has_rows = kind is list and set(map(type, value)) == {list}
            if has_rows and _SCALARS.issuperset(map(type, chain.from_iterable(value))):
                return list(map(list, value))
            items = list(map(copied, value))
            # A tuple of immutable values stays one object, so that its uses are still tied.
            same = kind is tuple and all(map(is_, items, value))
            return value if same else kind(items)
        if isinstance(value, _ARRAYS):
            if (own := arrays.get(key := id(value))) is None:
                # A broadcast array may be vast once it is copied.
                if isinstance(value, np.ndarray) and value.nbytes > ALWAYS_FITS:
                    check_memory(value.nbytes / 4, "an array on the graph", "use a smaller one")
                own = arrays[key] = value.copy()
            return own
        if isinstance(value, Mapping):
            return {k: v if type(v) in _SCALARS else copied(v) for k, v in value.items()}
        return value

    def attributes(values: Mapping[Any, Any]) -> Any:  # networkx copies the dict itself
        for value in values.values():
            if type(value) not in _SCALARS:
                return copied(values)
        return values

    other = nx.DiGraph() if graph.is_directed() else nx.Graph()
    other.graph.update(copied(graph.graph))
    other.add_nodes_from(graph)
    for (_, own), (_, values) in zip(other.nodes.data(), graph.nodes.data(), strict=True):
        for name, value in values.items():
            own[name] = value if type(value) in _SCALARS else copied(value)
    other.add_edges_from((u, v, edge and attributes(edge)) for u, v, edge in graph.edges(data=True))
    return other


class PackedGraph:
    """A graph as a few flat lists, in about a quarter of the memory. It shares the values."""

    def __init__(self, graph: nx.Graph) -> None:
        self.is_directed, self.attributes = graph.is_directed(), graph.graph
        adjacent = [neighbours for _, neighbours in graph.adjacency()]
        self.nodes, self.degrees = list(graph), list(map(len, adjacent))
        self.neighbours = list(chain.from_iterable(adjacent))
        holders = [attributes for _, attributes in graph.nodes.data()]
        holders += [edge for neighbours in adjacent for edge in neighbours.values()]
        self.counts, self.names = list(map(len, holders)), list(chain.from_iterable(holders))
        values = list(chain.from_iterable(map(dict.values, filter(None, holders))))
        self.is_list = bytes([type(value) is list for value in values])
        lists = list(compress(values, self.is_list))
        self.others = list(compress(values, map(not_, self.is_list))) if lists else values
        self.lengths, self.items = list(map(len, lists)), list(chain.from_iterable(lists))

    @collector_paused()
    def unpacked(self) -> nx.Graph:
        """The graph, with its nodes and edges in the order that a copy has."""
        others, lists = iter(self.others), split(self.items, self.lengths, list)
        values = [next(lists if is_list else others) for is_list in self.is_list]
        holders = split(zip(self.names, values, strict=True), self.counts, dict)
        sources = chain.from_iterable(map(repeat, self.nodes, self.degrees))
        graph = nx.DiGraph() if self.is_directed else nx.Graph()
        graph.graph.update(self.attributes)
        graph.add_nodes_from(self.nodes)
        for (_, attributes), holder in zip(graph.nodes.data(), holders, strict=False):
            attributes.update(holder)
        graph.add_edges_from(zip(sources, self.neighbours, holders, strict=True))
        return graph


def check_graph(graph: nx.Graph, directed: bool | None) -> None:
    """Refuse a graph of the wrong kind, a node named NaN or None, and a cycle in a DAG."""
    family = graph.graph["family"]
    if directed is not None and graph.is_directed() != directed:
        raise ModelError(f"{family} needs a networkx {'DiGraph' if directed else 'Graph'}")
    is_large_dag = directed and len(graph) > 64  # where arrays are quicker than the loops below
    if is_large_dag and {str, int}.issuperset(map(type, graph)) and _is_acyclic(graph):
        return
    for node, neighbours in graph.adjacency():
        if is_missing(node):
            raise ModelError(f"a node is labelled {node!r}, which marks a missing value")
        if node in neighbours:
            raise ModelError(f"{node!r} has an edge to itself, a cycle that {family} cannot have")
    if directed:
        parents_first(graph)


def _is_acyclic(graph: nx.DiGraph) -> bool:
    positions, children = dict(zip(graph, count())), [own for _, own in graph.adjacency()]
    heads = np.fromiter(map(positions.__getitem__, chain.from_iterable(children)), np.int32)
    return len(linear_dag.parents_first(starts_of(list(map(len, children))), heads)) == len(graph)


def parents_first(graph: nx.DiGraph) -> list[Any]:
    """The order of `nx.topological_sort`, without the cost of its views."""
    children, waiting = dict(graph.adjacency()), dict.fromkeys(graph, 0)
    waiting.update(Counter(chain.from_iterable(children.values())))
    order = [node for node, count in waiting.items() if not count]
    for node in order:
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                order.append(child)
    if len(order) < len(waiting):
        loop = max(nx.strongly_connected_components(graph), key=len)
        cycle = [u for u, _ in nx.find_cycle(graph.subgraph(loop))]
        shown = [*map(repr, cycle[:12]), *["..."] * (len(cycle) > 12), repr(cycle[0])]
        raise ModelError(f"the graph has a cycle: {' -> '.join(shown)}")
    return order
