"""Large and extreme models, threads and processes. Sizes are such that a blow-up would not end."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gmexp
from gmexp import TooLargeError
from networks import COUPLING, ising, random_mrf, sprinkler, with_gaps, with_states


def grid_edges(side):
    nodes = np.arange(side * side).reshape(side, side)
    right, down = [nodes[:, :-1], nodes[:, 1:]], [nodes[:-1], nodes[1:]]
    return np.concatenate([np.reshape(ends, (2, -1)).T for ends in (right, down)])


def test_all_marginals_of_a_large_tree():
    tree = nx.random_labeled_tree(10_000, seed=0)
    posterior = ising(tree, coupling=2.0, field=0.0).infer({0: 1})
    assert posterior.log_partition == pytest.approx(9_999 * np.log(2 * np.cosh(2)), rel=1e-13)
    depths = nx.shortest_path_length(tree, 0)
    expected = [(1 + np.tanh(2) ** depths[node]) / 2 for node in tree]
    assert_allclose([p[1] for p in posterior.marginals().values()], expected, atol=1e-12)


def test_the_mode_of_a_long_chain():
    mode = ising(nx.path_graph(200), coupling=-1.0, field=0.0).infer({0: 1}).mode()
    assert list(mode.values()) == [1, -1] * 100


def test_a_hub_with_thousands_of_observed_children():
    star = with_states(nx.DiGraph(("hub", child) for child in range(5000)))
    nx.set_node_attributes(star, dict.fromkeys(star, ((0.9, 0.1), (0.1, 0.9))), "cpd")
    star.nodes["hub"]["cpd"] = [0.5, 0.5]
    model = gmexp.compile(star, "discrete_dag")
    posterior = model.infer({child: int(child < 2500) for child in range(4999)})
    assert_allclose(posterior.marginal("hub"), [0.1, 0.9])
    assert_allclose(posterior.marginal(4999), [0.18, 0.82])
    assert posterior.log_evidence == pytest.approx(2499 * np.log(0.09) + np.log(0.5), rel=1e-13)


@pytest.mark.parametrize("edges", [None, "listed"])
def test_a_very_long_chain(edges):
    n = 1_000_000 if edges is None else 200_000
    edges = edges and np.arange(n - 1)[:, None] + [0, 1]
    out = gmexp.arrays.infer(np.full((n, 2), 1000.0), COUPLING, edges)
    expected = 1000.0 * n + np.log(2) + (n - 1) * np.log(2 * np.cosh(1))
    assert out.log_partition == pytest.approx(expected, rel=1e-11)
    assert_allclose(out.unary_grad, 0.5, atol=1e-9)


def test_a_grid_is_eliminated_along_one_front():
    posterior = ising(nx.grid_2d_graph(16, 16), coupling=0.0, field=0.0).infer()
    assert posterior.diagnostics["width"] <= 17
    assert posterior.log_partition == pytest.approx(256 * np.log(2))


@pytest.mark.parametrize("side", [40, 400])
def test_a_hopeless_grid_is_refused(side):
    with pytest.raises(TooLargeError, match='memory_limit=4 GiB; try method="bp"'):
        gmexp.arrays.infer(np.zeros((side * side, 2)), COUPLING, grid_edges(side))


def test_a_fit_that_is_too_large_names_a_method_that_fits():
    model = gmexp.compile(nx.complete_graph(14), "discrete_mrf", cliques="pairwise")
    data = dict(enumerate(np.random.default_rng(0).integers(2, size=(14, 200))))
    with pytest.raises(TooLargeError, match='"pseudolikelihood" to fit an MRF'):
        model.fit(data, memory_limit=1000)
    assert model.fit(data, method="pseudolikelihood").fit_report_.converged


def test_the_memory_limit_is_the_callers():
    model = ising(nx.complete_graph(14), coupling=0.1, field=0.0)
    with pytest.raises(TooLargeError, match=r"256 KiB \(a clique of 14 variables\).*=10 KiB"):
        model.infer(memory_limit=10 * 1024)
    assert model.infer(dict.fromkeys(range(6), 1), memory_limit=10 * 1024).exact
    with pytest.raises(TooLargeError, match="joint marginal"):
        ising(nx.path_graph(50), coupling=1, field=0).infer().marginal(*range(50))


@pytest.mark.slow
def test_a_wide_dag_is_sampled_and_scored_without_a_tree():
    grid = with_states(nx.DiGraph(grid_edges(60).tolist()))
    for node, attributes in grid.nodes.items():
        parents = list(grid.predecessors(node))
        attributes.update(parents=parents, cpd=np.full([2] * (len(parents) + 1), 0.5))
    model = gmexp.compile(grid, "discrete_dag")
    frame = with_gaps(model.sample(3, seed=0), 0.1)
    assert_allclose(model.log_prob(frame), frame.count(axis=1) * np.log(0.5))


def test_one_model_answers_many_threads():
    model = random_mrf(nx.grid_2d_graph(5, 5))
    cases = [row.dropna() for _, row in with_gaps(model.sample(200, seed=0), 0.8).iterrows()]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda case: model.infer(case).log_evidence, cases))
    assert together == [model.infer(case).log_evidence for case in cases]


def test_results_do_not_depend_on_threads():
    truth = random_mrf(nx.ladder_graph(20))
    frame = with_gaps(truth.sample(20_000, seed=0), 0.2)
    assert_array_equal(truth.log_prob(frame, n_jobs=1), truth.log_prob(frame, n_jobs=3))


def score(model, frame):
    return model.log_prob(frame, n_jobs=2).sum()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_after_threads():
    model = sprinkler()
    frame = with_gaps(model.sample(400_000, seed=0), 0.2)
    expected = score(model, frame)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(score, (model, frame)).get(60) == expected


def test_ctrl_c_stops_long_work_and_spoils_nothing(ctrl_c):
    model = ising(nx.complete_graph(22), coupling=0.01, field=0.0)
    rows = {node: [None] * 10**6 for node in model.variables}
    ctrl_c(0.5)
    with pytest.raises(KeyboardInterrupt):
        model.log_prob(rows)  # hours of work
    assert_allclose(model.infer().marginal(0), 0.5)
