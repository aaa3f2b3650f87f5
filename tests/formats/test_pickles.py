"""Pickles that the first release wrote, each with its data and the answers that it gave.

Those of GPs are tested with their family.
"""

import pickle
import subprocess
import sys

import networkx as nx
import pytest
from numpy.testing import assert_allclose

import gmexp
from gmexp_plugins.kernel_crf import GraphCRF
from places import SAVED

PICKLES = pickle.loads((SAVED / "sequences.v1.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_of_the_first_release_answers_saves_and_fits_again(name, tmp_path):
    pickled, X, y, log_prob, marginals = PICKLES[name]
    model = pickle.loads(pickled)
    if isinstance(model, GraphCRF):
        X = [(nx.cycle_graph(len(x)), x) for x in X]
    model.save(tmp_path / "kept.gmexp")
    for same in (model, gmexp.load(tmp_path / "kept.gmexp"), pickle.loads(pickle.dumps(model))):
        assert_allclose(same.log_prob(X, y), log_prob, rtol=1e-9)
        assert_allclose(same.predict_marginals(X), marginals, atol=1e-9)
    objective = model.fit_report_.objective
    model.set_params(warm_start=True).fit(X, y)
    if name == "graph_inducing":  # a fit chooses its own points
        assert model.fit_report_.objective <= objective
    else:
        assert_allclose(model.fit_report_.objective, objective, rtol=1e-4)


def test_importing_gmexp_is_enough_to_find_a_moved_class_and_loads_none():
    code = """
import pickle, sys, gmexp
assert "numpy" not in sys.modules
assert pickle.loads(b"cgmexp.learning.report\\nFitReport\\n.").closed_form(1).converged
"""
    subprocess.run([sys.executable, "-c", code], check=True)
