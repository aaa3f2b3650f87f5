"""A stranger's inference method works wherever `method=` is taken."""

import runpy
import weakref

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gmexp
from gmexp.cli import main
from gmexp.plugin import register
from gmexp.testing import check_method
from gmexp_plugins.kernel_crf import GraphCRF
from places import ROOT

EXAMPLE = runpy.run_path(ROOT / "examples/plugin/gmexp_example/brute_force.py")
METHOD = {"method": "test_brute_force"}


@register("test_brute_force")
class BruteForce(EXAMPLE["BruteForce"]):
    pass


@pytest.mark.parametrize(
    "name",
    ["exact", "bp", "trw", "mean_field", "gibbs", "mini_bucket", "graph_cut", "test_brute_force"],
)
def test_a_sound_method_passes_its_check(name):
    assert name in gmexp.methods()
    check_method(name)


@pytest.mark.parametrize(
    ("members", "fault"),
    [
        ({"mode": lambda self: self.states[:, 0]}, "the mode"),
        ({"marginals": lambda self: np.ones(13)}, "marginals"),
        ({"log_partition": 0.0}, "the log-partition"),
        ({"log_partition": 99.0, "exact": False, "bound": "lower"}, "wrong side"),
    ],
)
def test_an_unsound_method_fails_its_check(members, fault):
    @register("test_unsound")
    class Unsound(EXAMPLE["BruteForce"]):
        def solve(self, evidence):
            solution = super().solve(evidence)
            solution.__class__ = type("Wrong", (type(solution),), members)
            return solution

    with pytest.raises(AssertionError, match=fault):
        check_method(Unsound)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_it_answers_and_fits_as_the_junction_tree_does(kind):
    graph = kind(["ab", "bc", "ad", "dc"])
    family = "discrete_dag" if graph.is_directed() else "discrete_mrf"
    rows = dict(zip("abcd", np.random.default_rng(0).integers(2, size=(4, 60)), strict=True))
    rows["b"] = np.where(np.arange(60) < 4, None, rows["b"])
    model = gmexp.compile(graph, family).fit(rows, tol=1e-9)
    other = gmexp.compile(graph, family).fit(rows, tol=1e-9, **METHOD)
    assert_allclose(other.log_prob(rows), model.log_prob(rows), atol=1e-3)
    assert_allclose(model.predict_proba(rows, "c", **METHOD), model.predict_proba(rows, "c"))
    assert model.impute(rows, **METHOD).equals(model.impute(rows))
    assert_allclose(model.expected_statistics(**METHOD), model.expected_statistics())
    assert model.infer({"c": 1}, **METHOD).log_evidence == pytest.approx(
        model.infer({"c": 1}).log_evidence
    )


def test_it_has_options_and_says_what_it_lacks():
    model = gmexp.load(ROOT / "examples/asia.bif")
    with pytest.raises(gmexp.TooLargeError, match="most_assignments=9"):
        model.infer(most_assignments=9, **METHOD)
    with pytest.raises(gmexp.UnsupportedError, match="'most_assignments'"):
        model.infer(most=9, **METHOD)
    with pytest.raises(gmexp.UnsupportedError, match="'test_brute_force' cannot give samples"):
        model.sample(1, **METHOD)


def test_it_serves_arrays_a_crf_and_the_command_line(capsys):
    rng = np.random.default_rng(0)
    unary, pairwise, edges = rng.normal(size=(3, 2)), rng.normal(size=(2, 2)), [(0, 1), (2, 1)]
    ours, theirs = (gmexp.arrays.infer(unary, pairwise, edges, **m) for m in ({}, METHOD))
    assert theirs.log_partition == pytest.approx(ours.log_partition)

    X, y = [(nx.cycle_graph(3), unary)], [[0, 1, 1]]
    assert GraphCRF(**METHOD).fit(X, y).objective_ == pytest.approx(GraphCRF().fit(X, y).objective_)

    query = ["infer", str(ROOT / "examples/asia.bif"), "-e", "xray=yes", "-e", "dysp=yes"]
    main([*query, "-q", "lung", "--method", "test_brute_force"])
    assert "0.621" in capsys.readouterr().out


@pytest.mark.parametrize("always_exact", [False, True])
@pytest.mark.parametrize("lengths", [None, np.arange(21) % 3 + 1])
def test_its_batches_of_arrays_go_in_blocks(always_exact, lengths, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    @register("test_counted")
    class Counted(EXAMPLE["BruteForce"]):
        def __post_init__(self):
            alive.add(self)
            counts.append(len(alive))

    Counted.always_exact, rng = always_exact, np.random.default_rng(0)
    model = rng.normal(size=(21, 3, 2)), rng.normal(size=(3, 2, 2)), [[0, 1], [1, 2], [2, 0]]
    wanted = gmexp.arrays.infer(*model, lengths)
    monkeypatch.setattr("gmexp.inference.pairwise.BLOCK", 30)
    found = gmexp.arrays.infer(*model, lengths, "test_counted")
    for name in "log_partition", "unary_grad", "pairwise_grad":
        assert_allclose(getattr(found, name), getattr(wanted, name))
    assert 0 < max(counts) < 21
    assert (found.mode() == wanted.mode()).all()


def test_blocks_give_what_a_method_has_and_refuse_the_rest(monkeypatch):
    rng = np.random.default_rng(0)
    model = rng.normal(size=(5, 3, 2)), rng.normal(size=(3, 2, 2)), [[0, 1], [1, 2], [2, 0]]
    wanted = gmexp.arrays.infer(*model)
    monkeypatch.setattr("gmexp.inference.pairwise.BLOCK", 30)
    found = gmexp.arrays.infer(*model, method="gibbs", seed=0)
    assert_allclose(found.unary_grad, wanted.unary_grad, atol=0.03)
    with pytest.raises(gmexp.UnsupportedError, match="'gibbs' cannot give the log-partition"):
        found.log_partition  # noqa: B018
