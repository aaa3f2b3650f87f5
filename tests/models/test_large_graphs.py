"""Compiling many nodes at once gives the model, and the errors, of compiling each alone."""

import gc
import pickle
import tracemalloc

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import gmexp
from gmexp.models.joint import PACKED_FROM
from gmexp.plugin import Block, Factor, Family, Features
from gmexp.structure.graphs import PackedGraph, copy_graph

STATES = ["low", "middle", "high"]


def markov_chain(n, written=lambda table, k: table):
    """A path of two and three states in turn, and its tables."""
    rng, graph, tables = np.random.default_rng(0), nx.DiGraph(), []
    nx.add_path(graph, [f"x{k}" for k in range(n)])
    for k, node in enumerate(graph.nodes.values()):
        tables.append(rng.dirichlet(np.ones(2 + k % 2), 3 - k % 2 if k else None))
        node.update(states=STATES[: 2 + k % 2], cpd=written(tables[-1].copy(), k))
    return graph, tables


def reversed_rows(table, k):
    return [pd.Series(row, STATES[: len(row)])[::-1] for row in table] if k == 5 else table


FORMS = {
    "arrays": lambda table, k: table,
    "lists": lambda table, k: table.tolist(),
    "rows": lambda table, k: tuple(table),
    "mixed": lambda table, k: table.tolist() if k % 3 else table,
    "rounded": lambda table, k: table * (1.01 if k % 3 else 1),
    "labelled": reversed_rows,
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_are_read_however_they_are_written(form):
    graph, tables = markov_chain(20, FORMS[form])
    model = gmexp.compile(graph, "discrete_dag")
    expected = np.linalg.multi_dot(tables)
    np.testing.assert_allclose(model.infer().marginal("x19"), expected, rtol=1e-12)
    for table, (_, cpd) in zip(tables, model.graph.nodes(data="cpd"), strict=True):
        assert cpd.dtype == float
        np.testing.assert_allclose(cpd, table, rtol=1e-14)


@pytest.mark.parametrize(
    ("cpd", "message"),
    [
        ([[0.5, 0.5, 0], [0.5, 0.4, 0]], r"cpd of 'x7' \(row 'x6' = 'middle'\).* sums to 0.9"),
        ([[0.5, 0.5, 0], [1.5, -0.5, 0]], "cpd of 'x7' .* not negative"),
        ([[0.5, 0.5, 0], [1, np.nan, 0]], "cpd of 'x7' .* sums to nan"),
        ([[0.5, 0.5], [0.5, 0.5], [0.5, 0.5]], r"cpd of 'x7' has shape \(3, 2\)"),
        ([[0.5, 0.5, 0, 0], [0.5, 0.5]], "cpd of 'x7' is not an array of real numbers"),
        (np.full((2, 3), 1 / 3, complex), "cpd of 'x7' is not an array of real numbers"),
        (np.array(1.0), r"cpd of 'x7' has shape \(\)"),
    ],
)
@pytest.mark.parametrize("form", ["arrays", "lists"])
def test_one_bad_table_among_many_is_named(form, cpd, message):
    graph, _ = markov_chain(20, FORMS[form])
    graph.nodes["x7"]["cpd"] = cpd
    with pytest.raises(gmexp.ModelError, match=message):
        gmexp.compile(graph, "discrete_dag")


def test_nodes_with_equal_states_keep_their_own_names_and_types():
    graph = nx.empty_graph("abc", nx.DiGraph)
    nx.set_node_attributes(graph, {"a": [0, 1], "b": range(2), "c": [False, True]}, "states")
    nx.set_node_attributes(graph, [0.5, 0.5], "cpd")
    model = gmexp.compile(graph, "discrete_dag")
    assert repr(model.states) == "{'a': [0, 1], 'b': [0, 1], 'c': [False, True]}"
    with pytest.raises(gmexp.DataError, match="'b' has no state 2"):
        model.infer({"b": 2})


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_a_packed_graph_comes_back_whole_and_in_order(kind):
    graph = kind(name="g")
    graph.add_nodes_from([(3, {"a": [], 1: None}), (1, {}), ((2, 0), {"b": [[1], 2], "a": (1,)})])
    graph.add_edges_from([((2, 0), 1, {"c": ["x"]}), (3, 1), (3, (2, 0), {"weight": 2.0})])
    expected = copy_graph(graph)
    found = PackedGraph(expected).unpacked()
    assert type(found) is kind and found.graph == expected.graph
    for view in "nodes", "adj", "pred" if kind is nx.DiGraph else "adj":
        assert repr([*getattr(found, view).items()]) == repr([*getattr(expected, view).items()])


def autoregression(n):
    graph = nx.path_graph(n, nx.DiGraph)
    nx.set_edge_attributes(graph, 0.5, "weight")
    for node in graph.nodes.values():
        node.update(intercept=1.0, variance=3.0)
    return graph


@pytest.mark.parametrize("family", ["discrete_dag", "gaussian_dag"])
def test_a_large_model_is_small_and_owns_its_graph(family):
    is_real = family == "gaussian_dag"
    graph = autoregression(PACKED_FROM) if is_real else markov_chain(PACKED_FROM)[0]
    before, second = copy_graph(graph), list(graph)[1]
    gmexp.compile(graph.subgraph(list(graph)[:2]), family).infer().marginal(second)  # imports
    tracemalloc.start()
    try:
        model = gmexp.compile(graph, family)
        answer = model.infer().marginal(second)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 1000 * len(graph)

    if is_real:
        graph.nodes[1]["variance"] = graph.edges[0, 1]["weight"] = 9.0
        assert (answer.mean(), answer.var()) == pytest.approx((1.5, 3.75))
    else:
        graph.nodes["x1"]["cpd"][:], graph.nodes["x1"]["states"][0] = 1 / 3, "other"
        np.testing.assert_allclose(answer, before.nodes["x0"]["cpd"] @ before.nodes["x1"]["cpd"])
    graph.clear_edges()
    again = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(again.theta, model.theta)
    assert list(again.graph.edges.data()) == list(before.edges.data())
    own = model.graph.nodes[second]
    for name, value in before.nodes[second].items():
        np.testing.assert_array_equal(own[name], value)


@pytest.mark.parametrize(("head", "message"), [(97, "97 -> 98|98 -> 99|99 -> 97"), (99, "itself")])
def test_a_cycle_in_a_large_graph_is_named(head, message):
    graph = autoregression(100)
    graph.add_edge(99, head, weight=1.0)
    with pytest.raises(gmexp.ModelError, match=message):
        gmexp.compile(graph, "gaussian_dag")


def test_narrow_floats_compile_without_a_warning():
    graph = nx.Graph()
    graph.add_node("x", h=np.float32(3), precision=np.float16(2))
    assert gmexp.compile(graph, "gaussian_mrf").infer().marginal("x").mean() == pytest.approx(1.5)


@pytest.mark.parametrize("n", [2, 20])
def test_a_numpy_boolean_is_no_weight_however_many_the_blocks(n):
    class Independent(Family):
        real = True

        def factors(self, graph, states):
            both = Features({(0,): [1, 0], (0, 0): [0, 1]})
            blocks = [Block(v, [(v, v)], Features(1.0), -0.5) for v in range(1, n)]
            return [Factor(list(graph), [Block(0, [(0,), (0, 0)], both, [np.True_, -1]), *blocks])]

    with pytest.raises(gmexp.ModelError, match="must be a finite number"):
        Independent().build(nx.Graph({v: [] for v in range(n)}, family="independent"))
