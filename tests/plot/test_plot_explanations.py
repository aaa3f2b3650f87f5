"""The bars of each explanation, against closed forms."""

import networkx as nx
import numpy as np
import pytest

import gmexp
from gmexp import plot
from networks import sprinkler

close = pytest.approx
WET = np.array([0.8 * 0.4 * 0.9, 0.2 * 0.6 * 0.8, 0.2 * 0.4 * 0.99]) / 0.4632


def bars(ax):
    labels = [label.get_text() for label in ax.get_yticklabels()]
    return dict(zip(labels, (bar.get_width() for bar in ax.patches), strict=True))


def entropy(*shares):
    return -np.sum(shares * np.log(shares))


def test_bars_have_the_answers():
    posterior = sprinkler().infer({"wet": "yes"})
    labels = "the best", "rain=yes, sprinkler=no", "rain=yes"
    assert bars(plot.modes(posterior, 5)) == close(dict(zip(labels, WET, strict=True)))
    own = {"rain": entropy(WET[0], 1 - WET[0]), "sprinkler": entropy(WET[1], 1 - WET[1])}
    assert bars(plot.entropy(posterior)) == close(own)
    shared = sum(own.values()) - entropy(*WET)
    assert bars(plot.mutual_information(posterior, "rain")) == close({"sprinkler": shared})
    assert bars(plot.finding_effects(posterior, "rain")) == close({"wet": WET[0] - 0.8})
    slopes = bars(plot.sensitivity(posterior, "rain", "yes"))
    assert slopes["rain=yes"] == close(WET[0] * (1 - WET[0]) / 0.16)


def test_dollar_signs_stay_text_and_no_findings_is_an_empty_chart():
    graph = nx.DiGraph([("$\\a$", "b")])
    graph.nodes["$\\a$"].update(states=["_x", "$\\y$", "z"], cpd=[0.2, 0.3, 0.5])
    graph.nodes["b"].update(states=[0, 1], cpd=[[1, 0], [0.5, 0.5], [0, 1]])
    model = gmexp.compile(graph, "discrete_dag")
    ax = plot.finding_effects(model.infer({"b": 0}), "$\\a$")
    assert [bar.get_width() for bar in ax.patches] == close([4 / 7 - 0.2, 3 / 7 - 0.3, -0.5])
    assert len(ax.get_legend().get_texts()) == 3
    empty = plot.finding_effects(model.infer(), "b")
    assert not empty.patches
    for each in ax, empty, plot.sensitivity(model.infer(), "$\\a$", "$\\y$"):
        each.figure.canvas.draw()


def test_a_chart_of_too_many_rows_is_refused():
    coins = nx.empty_graph(40, nx.DiGraph)
    coins.add_nodes_from(range(40), states=[0, 1], cpd=[0.4, 0.6])
    with pytest.raises(gmexp.TooLargeError, match="at most 500 rows"):
        plot.modes(gmexp.compile(coins, "discrete_dag").infer(), 10**9)
