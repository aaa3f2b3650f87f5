from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmexp
from enumeration import Joint
from gmexp import ModelError
from gmexp.inference.chains.engine import Chains
from gmexp.inference.tables import propagation
from gmexp.inference.tables.exact import Exact
from loopy import grid_edges

GRAPHS = {
    "chain": None,
    "tree": [[1, 0], [1, 2], [3, 1]],
    "loopy": [[0, 1], [1, 2], [2, 0], [3, 2], [1, 0]],
    "no edges": np.zeros((0, 2), int),
}


@pytest.mark.filterwarnings("ignore:pairwise has shape .* one table for each edge")
@pytest.mark.parametrize("lengths", [None, [4, 1, 0, 3, 2]])
@pytest.mark.parametrize("table_axes", [2, 3, 4])
@pytest.mark.parametrize("spread", [1, 800])
@pytest.mark.parametrize("graph", GRAPHS)
def test_batches_against_enumeration(graph, spread, table_axes, lengths):
    rng, edges = np.random.default_rng(0), GRAPHS[graph]
    pairs = np.array([[0, 1], [1, 2], [2, 3]] if edges is None else edges)
    unary = rng.normal(0, spread, (5, 4, 3))
    unary[0, 1, 2] = -np.inf
    pairwise = rng.normal(0, spread, (5, len(pairs), 3, 3)[-table_axes:])
    out = gmexp.arrays.infer(unary, pairwise, edges, lengths)
    tables, joints = (
        np.broadcast_to(pairwise, (5, len(pairs), 3, 3)),
        np.zeros((5, len(pairs), 3, 3)),
    )
    for b, n in enumerate(lengths or [4] * 5):
        kept = np.flatnonzero(pairs.max(axis=1) < n)
        assert not out.unary_grad[b, n:].any() and (out.mode()[b, n:] == -1).all()
        if not n:
            assert out.log_partition[b] == 0
            continue
        scopes = [(v,) for v in range(n)] + [tuple(pairs[e]) for e in kept]
        truth = Joint([3] * n, scopes, [*unary[b, :n], *tables[b, kept]])
        assert out.log_partition[b] == pytest.approx(truth.log_partition)
        assert_allclose(out.unary_grad[b, :n].ravel(), truth.marginals(), atol=1e-10)
        assert truth.scores[tuple(out.mode()[b, :n])] == pytest.approx(truth.scores.max())
        joints[b, kept] = truth.statistics()[3 * n :].reshape(-1, 3, 3)
    assert_allclose(out.pairwise_grad, joints.sum(axis=tuple(range(4 - table_axes))), atol=1e-10)
    assert (out.exact, out.converged, out.bound) == (True, True, None)


@pytest.mark.parametrize("graph", GRAPHS)
def test_one_model_alone_is_the_same_as_in_a_batch(graph):
    rng = np.random.default_rng(1)
    unary, pairwise = rng.normal(size=(6, 3, 4)).transpose(0, 2, 1), rng.normal(size=(3, 3)).T
    unary.flags.writeable = False
    batch = gmexp.arrays.infer(unary, pairwise, GRAPHS[graph])
    one = gmexp.arrays.infer(unary[2], pairwise, GRAPHS[graph])
    assert isinstance(one.log_partition, float)
    assert one.log_partition == pytest.approx(batch.log_partition[2])
    assert_allclose(one.unary_grad, batch.unary_grad[2])
    assert one.mode().tolist() == batch.mode()[2].tolist()


@pytest.mark.parametrize("graph", ["chain", "tree"])
def test_no_possible_state_is_never_nan(graph):
    out = gmexp.arrays.infer(np.zeros((4, 2)), np.full((2, 2), -np.inf), GRAPHS[graph])
    assert out.log_partition == -np.inf
    assert not out.unary_grad.any() and not out.pairwise_grad.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unary": np.zeros(3)}, "unary has shape"),
        ({"unary": [[0, 0], [0, np.nan], [0, 0]]}, r"unary has nan at \[1, 1\]"),
        ({"pairwise": np.zeros((3, 2, 2))}, r"it must be \(2, 2\) or \(2, 2, 2\)"),
        ({"edges": [[0, 1], [1, 3]]}, r"edges\[1\] is \[1, 3\]"),
        ({"edges": [[0, -1]]}, r"edges\[0\]"),
        ({"edges": [[2, 2]]}, r"edges\[0\]"),
        ({"edges": [[0.5, 1]]}, "integers"),
        ({"lengths": [4]}, r"lengths\[0\] is 4"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(ModelError, match=message):
        gmexp.arrays.infer(**{"unary": np.zeros((3, 2)), "pairwise": np.zeros((2, 2)), **arguments})


def test_a_labelled_table_is_matched_by_label():
    rng, states = np.random.default_rng(0), [*"abc"]
    unary, pairwise = rng.normal(size=(2, 3)), rng.normal(size=(3, 3))
    joint = np.exp(unary[0][:, None] + pairwise + unary[1])
    table, order = pd.DataFrame(pairwise, states, states), np.ix_([1, 2, 0], [2, 1, 0])
    shuffled = table.iloc[[1, 2, 0], [2, 1, 0]]
    found = gmexp.arrays.infer(pd.DataFrame(unary, columns=states), shuffled)
    assert_allclose(found.pairwise_grad, joint[order] / joint.sum())
    found = gmexp.arrays.infer(unary, table.iloc[:, ::-1])
    assert_allclose(found.log_partition, np.log(joint.sum()))
    with pytest.warns(UserWarning, match="by position"):
        gmexp.arrays.infer(pd.DataFrame(unary, columns=[*"ABC"]), table)


def test_masked_edges_are_refused():
    with pytest.raises(ModelError, match="edges has masked"):
        gmexp.arrays.infer(np.eye(2), np.eye(2), np.ma.array([[0, 1]], mask=True))


@pytest.mark.parametrize("lengths", [None, [4, 1, 3]])
@pytest.mark.parametrize("method", ["exact", "bp"])
@pytest.mark.parametrize("graph", ["chain", "tree"])
@pytest.mark.parametrize("lead", [(3, 1), (1, 3), (1, 1)])
def test_an_axis_of_one_table_is_shared(lead, graph, method, lengths):
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(3, 4, 2)), rng.normal(size=(*lead, 2, 2))
    found = gmexp.arrays.infer(unary, pairwise, GRAPHS[graph], lengths, method)
    full = np.broadcast_to(pairwise, (3, 3, 2, 2))
    truth = gmexp.arrays.infer(unary, full, GRAPHS[graph], lengths)
    shared = tuple(axis for axis in (0, 1) if lead[axis] == 1)
    assert found.pairwise_grad.shape == pairwise.shape
    assert_allclose(found.pairwise_grad, truth.pairwise_grad.sum(shared, keepdims=True))
    assert_allclose(found.unary_grad, truth.unary_grad)
    assert_allclose(found.log_partition, truth.log_partition)
    assert found.mode().tolist() == truth.mode().tolist()


def test_as_many_tables_as_members_and_edges_are_the_edges_with_a_warning():
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(3, 4, 2)), rng.normal(size=(3, 2, 2))
    with pytest.warns(UserWarning, match=r"pairwise\[:, None\]"):
        found = gmexp.arrays.infer(unary, pairwise)
    assert_allclose(found.unary_grad, gmexp.arrays.infer(unary, pairwise[None]).unary_grad)
    with pytest.raises(ModelError, match=r"each member is pairwise\[:, None\]"):
        gmexp.arrays.infer(unary[:, :3], pairwise)


@pytest.mark.parametrize("graph", GRAPHS)
def test_an_empty_batch(graph):
    out = gmexp.arrays.infer(np.zeros((0, 4, 2)), np.eye(2), GRAPHS[graph])
    assert out.unary_grad.shape == (0, 4, 2) and out.mode().shape == (0, 4)
    assert out.log_partition.shape == (0,) and not out.pairwise_grad.any()


@pytest.mark.parametrize("method", ["exact", "bp", "trw"])
@pytest.mark.parametrize("shape", [(1200, 2), (2, 1200, 2)])
@pytest.mark.parametrize("edges", [None, grid_edges(400, 3)])
def test_the_mode_alone_computes_no_marginals(method, shape, edges, monkeypatch):
    unary = np.random.default_rng(0).normal(0, 2, shape)
    sums = {"expectations": Chains, "solve": Exact, "batch": Exact, "sum_product": propagation}
    spies = [create_autospec(f := getattr(sums[name], name), side_effect=f) for name in sums]
    for name, spy in zip(sums, spies, strict=True):
        monkeypatch.setattr(sums[name], name, spy)
    out = gmexp.arrays.infer(unary, 0.2 * np.eye(2), edges, method=method)
    mode = out.mode()
    assert not any(spy.called for spy in spies)
    truth = gmexp.arrays.infer(unary, 0.2 * np.eye(2), edges, method="graph_cut")
    assert mode.tolist() == truth.mode().tolist()
    assert_allclose(out.unary_grad.sum(axis=-1), 1)
    assert any(spy.called for spy in spies)


@pytest.mark.parametrize("method", ["bp", "trw"])
def test_a_large_model_warns_when_its_marginals_are_read(method):
    unary, edges = np.random.default_rng(0).normal(size=(1200, 2)), grid_edges(40, 30)
    out = gmexp.arrays.infer(unary, np.eye(2), edges, method=method, max_iter=2)
    with pytest.warns(gmexp.ConvergenceWarning):
        assert out.unary_grad.shape == unary.shape
    assert not out.converged and out.diagnostics["n_iter"] == 2
    unary[7] = -np.inf
    assert (gmexp.arrays.infer(unary, np.eye(2), edges, method=method).mode() == -1).all()


def test_diagnostics_have_an_entry_for_each_member():
    unary = np.random.default_rng(0).normal(size=(2, 4, 2))
    found = gmexp.arrays.infer(unary, np.eye(2), GRAPHS["loopy"], method="trw").diagnostics
    one = gmexp.arrays.infer(unary[1], np.eye(2), GRAPHS["loopy"], method="trw").diagnostics
    assert "duality_gap" in one and {name: each[1] for name, each in found.items()} == one
    widths = gmexp.arrays.infer(unary, np.eye(2), GRAPHS["loopy"]).diagnostics["width"]
    assert widths.shape == (2,)


def test_a_loose_tol_does_not_worsen_the_mode_of_trw():
    model = np.random.default_rng(0).normal(size=(1600, 2)), 1.2 * np.eye(2), grid_edges(40, 40)
    found = gmexp.arrays.infer(*model, method="trw", tol=0.1).mode()
    assert found.tolist() == gmexp.arrays.infer(*model, method="graph_cut").mode().tolist()


@pytest.mark.parametrize("lengths", [None, np.arange(21) % 5])
@pytest.mark.parametrize("edges", [None, [[0, 1], [1, 2], [2, 0]]])
def test_a_large_batch_shares_the_tables_of_edges_in_blocks(edges, lengths, monkeypatch):
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(21, 4, 2)), rng.normal(size=(3, 2, 2))
    whole = gmexp.arrays.infer(unary, np.tile(pairwise, (21, 1, 1, 1)), edges, lengths)
    monkeypatch.setattr("gmexp.inference.pairwise.BLOCK", 30)
    found = gmexp.arrays.infer(unary, pairwise, edges, lengths)
    unary[:], pairwise[:] = 0, 0
    np.testing.assert_allclose(found.log_partition, whole.log_partition)
    np.testing.assert_allclose(found.unary_grad, whole.unary_grad)
    np.testing.assert_allclose(found.pairwise_grad, whole.pairwise_grad.sum(axis=0))
    np.testing.assert_array_equal(found.mode(), whole.mode())
    assert found.diagnostics.keys() == whole.diagnostics.keys()


@pytest.mark.parametrize("k", [2, 16, 27])
def test_bp_on_long_loops(k):
    """Six long paths join two hubs. The loops are too long to matter, so BP is exact."""
    rng, paths = np.random.default_rng(k), np.arange(2, 1202).reshape(6, -1)
    walks = [np.r_[0, path, 1] for path in paths]
    edges = np.vstack([np.c_[walk[:-1], walk[1:]] for walk in walks])
    edges[::13] = edges[::13, ::-1]
    model = rng.normal(size=(1202, k)), rng.normal(0, 0.5, (k, k)), edges
    truth = gmexp.arrays.infer(*model)
    for damping in (0, 0.3):
        found = gmexp.arrays.infer(*model, method="bp", tol=1e-12, damping=damping)
        assert_allclose(found.unary_grad, truth.unary_grad, atol=1e-10)
        assert_allclose(found.pairwise_grad, truth.pairwise_grad, atol=1e-8)


def flooding_bp(unary, tables, edges):
    """The beliefs at a fixed point of parallel updates in logs."""
    messages = np.zeros((2, len(edges), unary.shape[1]))  # into each edge's two ends
    for _ in range(150):
        beliefs = unary.copy()
        np.add.at(beliefs, edges.T, messages)
        rows, columns = beliefs[edges.T] - messages
        messages[0] = np.logaddexp.reduce(tables + columns[:, None], axis=2)
        messages[1] = np.logaddexp.reduce(tables + rows[..., None], axis=1)
        messages -= messages.max(axis=2, keepdims=True)
    return np.exp(beliefs - np.logaddexp.reduce(beliefs, axis=1, keepdims=True))


@pytest.mark.parametrize("damping", [0, 0.3])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("k", "n"), [(2, 8), (2, 600), (3, 60), (7, 30), (16, 20)])
def test_bp_on_a_random_graph_with_extreme_fields(k, n, shared, damping):
    rng = np.random.default_rng(n)
    edges = np.unique(np.sort(rng.integers(n, size=(2 * n, 2))), axis=0)
    edges = rng.permuted(edges[edges[:, 0] != edges[:, 1]], axis=1)
    unary = rng.normal(size=(n, k))
    unary[[0, 1, 2, 3], [0, 1, 0, 1]] = -np.inf, -np.inf, -750, -500
    tables = rng.normal(0, 0.3, (k, k) if shared else (len(edges), k, k))
    found = gmexp.arrays.infer(unary, tables, edges, method="bp", tol=1e-13, damping=damping)
    assert_allclose(found.unary_grad, flooding_bp(unary, tables, edges), rtol=1e-10)
    unary[1] = -np.inf
    assert gmexp.arrays.infer(unary, tables, edges, method="bp").log_partition == -np.inf
