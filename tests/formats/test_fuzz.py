"""A few hundred rounds of `fuzz.py` for each parser, and the faults that longer runs found."""

import networkx as nx
import pandas as pd
import pytest

import fuzz
import gmexp
from gmexp import kernels, priors


@pytest.mark.parametrize("suffix", fuzz.PARSERS)
def test_a_mutated_file_is_read_or_refused(suffix):
    assert set(fuzz.fuzz(suffix, rounds=300)) == {"read", "refused"}


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ('["a", nan]', "labelled nan"),
        ('["a", "b", { weight = [[], 0.8] }]', "'a'.*'b'"),
    ],
)
def test_a_faulty_edge_is_named(tmp_path, edge, message):
    (path := tmp_path / "a.toml").write_text(f'family = "mixed_dag"\nedges = [{edge}]')
    with pytest.raises(gmexp.ModelError, match=message):
        gmexp.load(path)


def test_an_empty_list_is_no_lag(tmp_path):
    text = 'family = "gaussian_dag"\nrepeat = "step"\nedges = [["a[-1]", "a"], ["a", []]]'
    (path := tmp_path / "a.toml").write_text(text)
    assert gmexp.load(path).variables == ["a", ()]


@pytest.mark.parametrize("make", [kernels.RBF, priors.Dirichlet, lambda x: kernels.Matern(nu=x)])
def test_lists_of_different_lengths_are_refused(make):
    with pytest.raises(gmexp.ModelError):
        make([[1, 2], [3]])


def test_an_unrolled_graph_with_a_stray_step_is_refused():
    graph = gmexp.load(fuzz.ROOT / "tests/saved/chain_unrolled.v2.gmexp").graph
    graph.add_node(("s", 10**10))
    with pytest.raises(gmexp.ModelError, match="no place for the node .*10000000000"):
        gmexp.compile(graph)


@pytest.mark.filterwarnings("ignore:.*states")
def test_a_gaussian_chain_ignores_states():
    step = nx.DiGraph([(("a", -1), "a"), ("a", "b")])
    step.add_node("a", states=[0, 1])
    step.add_node(("a", -1), intercept=0, variance=1, fixed=True)
    steps = pd.DataFrame({"a": [0, 1, 1, 0, 1, 0], "b": [0, 3, 1, 1, 2, -1]})
    model = gmexp.compile(gmexp.chain(step), "gaussian_dag").fit(steps)
    assert model.graph.edges["a", "b"]["weight"] == pytest.approx(2)  # the difference of means
