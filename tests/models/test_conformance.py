"""One table of cases: every family, on and off a chain, answers the same calls consistently."""

import pickle
from functools import cache
from importlib.metadata import distribution

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import gmexp
from gmexp.errors import NotFittedError


def table(n=60):
    rng = np.random.default_rng(0)
    x, is_high = rng.normal(size=n), rng.random(n) < 0.5
    return pd.DataFrame(
        {
            "a": np.where(is_high, "high", "low"),
            "b": np.where(is_high ^ (rng.random(n) < 0.3), "yes", "no"),
            "x": x,
            "y": x + is_high + rng.normal(size=n),
        },
        index=range(100, 100 + n),
    )


ROWS = table()
JOINT = {  # the kind of graph, and its one edge
    "discrete_dag": (nx.DiGraph, "a", "b"),
    "discrete_mrf": (nx.Graph, "a", "b"),
    "gaussian_dag": (nx.DiGraph, "x", "y"),
    "gaussian_mrf": (nx.Graph, "x", "y"),
    "mixed_dag": (nx.DiGraph, "a", "y"),
}


class Joint:
    """A case: how to declare, fit and score a model of `first` and `last`."""

    takes, formats = "evidence", (".gmexp", ".toml")

    def __init__(self, family, kind, first, last):
        self.family, self.kind, self.first, self.last = family, kind, first, last
        self.rows = ROWS[[first, last]]
        self.holed = self.rows.assign(**{last: self.rows[last].mask(ROWS.index % 7 == 3)})

    def __repr__(self):
        return f"{self.family}-{self.takes}"

    def declared(self):
        return gmexp.compile(self.kind([(self.first, self.last)]), self.family)

    def fit(self, model, rows):
        return model.fit(rows)

    def score(self, model, rows):
        return model.log_prob(rows)

    def ask(self, model, rows):
        """The distribution of `last` in each row, given `first`."""
        query = model.predict_proba if self.last == "b" else model.predict
        return query(rows[[self.first]], self.last)


class Chain(Joint):
    takes = "series"

    def declared(self):
        step = self.kind([((self.first, -1), self.first), (self.first, self.last)])
        return gmexp.compile(gmexp.chain(step), self.family)

    def fit(self, model, rows):
        return model.fit(pieces(rows), tol=1e-4, n_init=1)

    def score(self, model, rows):
        return model.log_prob(pieces(rows))

    def ask(self, model, rows):
        return model.smooth(rows[[self.first]], self.last)


class Regression(Joint):
    takes, formats = "rows", (".gmexp",)


class Hidden(Joint):
    """`first` is the state, and is given."""

    takes, formats = "sequences", (".gmexp",)

    def declared(self):
        return gmexp.compile(gmexp.chain(), self.family, n_states=2)

    def inputs(self, rows):
        return [piece[self.last].to_numpy() for piece in pieces(rows)]

    def labels(self, rows):
        return [piece[self.first].tolist() for piece in pieces(rows)]

    def fit(self, model, rows):
        return model.fit(self.inputs(rows), self.labels(rows))

    def score(self, model, rows):
        return model.log_prob(self.inputs(rows))


class Tagger(Hidden):
    """The labels are `last`."""

    def declared(self):
        return gmexp.compile(gmexp.chain() if self.kind is None else nx.path_graph(4), self.family)

    def __repr__(self):
        return f"{self.family}-{'chain' if self.kind is None else 'graph'}"

    def inputs(self, rows):
        return [piece[[self.first]].to_numpy() for piece in pieces(rows)]

    def labels(self, rows):
        return [piece[self.last].tolist() for piece in pieces(rows)]

    def score(self, model, rows):
        return model.log_prob(self.inputs(rows), self.labels(rows))


def pieces(rows):
    return [rows.iloc[k : k + 4] for k in range(0, len(rows), 4)]


FLAT = [Joint(family, *graph) for family, graph in JOINT.items()]
CHAINS = [Chain(family, *graph) for family, graph in JOINT.items()]
ESTIMATORS = [
    Regression("gp", nx.DiGraph, "x", "y"),
    Hidden("hmm", None, "a", "y"),
    Tagger("kernel_crf", None, "y", "a"),
    Tagger("kernel_crf", nx.Graph, "y", "a"),
]
every_case = pytest.mark.parametrize("case", FLAT + CHAINS + ESTIMATORS, ids=repr)
refitted_cases = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (repr(case) == "gaussian_mrf-series"))
        for case in FLAT + CHAINS + ESTIMATORS
    ],
    ids=repr,
)
joint_cases = pytest.mark.parametrize("case", FLAT + CHAINS, ids=repr)


@cache
def fitted(case):
    return case.fit(case.declared(), case.rows)


def test_every_built_in_family_has_a_case():
    points = distribution("gmexp").entry_points.select(group="gmexp.families")
    assert points.names == {case.family for case in FLAT + ESTIMATORS}


@every_case
def test_an_unfitted_model_says_so(case):
    model = case.declared()
    assert not model.describe().fitted
    with pytest.raises(NotFittedError):
        case.score(model, case.rows)


@every_case
def test_a_fit_is_described(case):
    model = fitted(case)
    said = model.describe()
    assert (said.family, said.takes, said.fitted) == (case.family, case.takes, True)
    assert said.report.converged and said.report == model.fit_report_
    assert said.generative == hasattr(model, "sample")


@every_case
def test_a_pickle_and_a_file_give_the_same_answers(case, tmp_path):
    model = fitted(case)
    copies = {"pickle": pickle.loads(pickle.dumps(model))}
    for suffix in case.formats:
        model.save(tmp_path / f"model{suffix}")
        copies[suffix] = gmexp.load(tmp_path / f"model{suffix}")
    for how, copy in copies.items():
        assert_allclose(case.score(copy, case.holed), case.score(model, case.holed), err_msg=how)
        assert copy.describe().columns == model.describe().columns
        if how != ".toml":
            assert copy.fit_report_.objective == model.fit_report_.objective
            assert not hasattr(model, "summary") or copy.summary() == model.summary()


@refitted_cases
def test_a_saved_declaration_fits_to_the_same_model(case, tmp_path):
    case.declared().save(path := tmp_path / f"model{case.formats[-1]}")
    model = case.fit(gmexp.load(path), case.rows)
    assert_allclose(case.score(model, case.rows), case.score(fitted(case), case.rows))


@refitted_cases
def test_a_fit_with_missing_values_does_best_on_them(case):
    model = case.fit(case.declared(), case.holed)
    own, other = (case.score(each, case.holed).sum() for each in (model, fitted(case)))
    assert other - 1e-3 < own < other + 3


@joint_cases
def test_a_query_is_the_ratio_of_two_likelihoods(case):
    model, rows = fitted(case), case.rows[:4]
    found, seen = case.ask(model, rows), rows[case.last]
    assert found.index.equals(rows.index)
    if case.last == "b":
        logs = np.log([found.loc[row, state] for row, state in seen.items()])
    else:
        squares = (seen - found["mean"]) ** 2 / found["variance"]
        logs = -(squares + np.log(2 * np.pi * found["variance"])) / 2
    without = rows.assign(**{case.last: None})
    assert_allclose(logs.sum(), (case.score(model, rows) - case.score(model, without)).sum())


@joint_cases
def test_impute_fills_in_the_likeliest_values(case):
    model, rows = fitted(case), case.holed[:8]
    found = case.ask(model, rows)
    best = found.idxmax(axis=1) if case.last == "b" else found["mean"]
    assert_frame_equal(model.impute(rows), rows.fillna({case.last: best}), check_dtype=False)


@joint_cases
def test_a_sample_is_seeded_and_can_be_scored(case):
    model = fitted(case)
    drawn = model.sample(4, seed=1)
    assert list(drawn) == model.variables == [case.first, case.last] and len(drawn) == 4
    assert_frame_equal(drawn, model.sample(4, seed=1))
    assert np.isfinite(case.score(model, drawn)).all()
    assert list(model.sample(0, seed=1)) == model.variables
    with pytest.raises(gmexp.ModelError, match="seed"):
        model.sample(4, seed="one")


@joint_cases
def test_the_graph_is_the_model(case):
    model = fitted(case)
    copy = gmexp.compile(model.graph)
    assert_allclose(case.score(copy, case.holed), case.score(model, case.holed))
    assert copy.n_parameters == model.n_parameters
    assert copy.weights_.keys() == model.weights_.keys()
    assert model.summary().startswith(repr(model)[1:-1])


@joint_cases
def test_a_label_or_a_column_that_is_unknown_is_named(case):
    with pytest.raises(gmexp.DataError, match="maybe"):
        case.score(fitted(case), case.rows.assign(**{case.last: "maybe"}))
    with pytest.raises(gmexp.DataError, match="no rows"):
        case.fit(case.declared(), case.rows[:0])


@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize("family", JOINT)
def test_names_and_states_need_no_order(family, is_chain, tmp_path):
    names = {"a": ("a", 1, 2), "b": 7, "x": ("x", "y"), "y": "y"}
    states = pd.Index([("high", 1), "low"], tupleize_cols=False)
    labels = {v: pd.Categorical.from_codes(pd.factorize(ROWS[v])[0], states) for v in "ab"}
    rows = ROWS.assign(**labels, c=ROWS.b.shift().bfill())
    kind, first, _ = JOINT[family]
    edges = ["ac", "bc", "ab"] if first == "a" else ["xy"]
    edges += ["xc", "ay", "by"] * (family == "mixed_dag")
    graph = nx.relabel_nodes(kind(edges), names)
    rows = rows.rename(columns=names)[list(graph)]
    if is_chain:
        graph.add_edge((names[first], -1), names[first])
        graph, rows = gmexp.chain(graph), pieces(rows)
    prior = gmexp.priors.Dirichlet(1) if family == "discrete_dag" else None
    model = gmexp.compile(graph, family).fit(rows, prior=prior, tol=1e-2, n_init=1)
    if kind is nx.DiGraph and first == "a":
        assert set(model.cpd("c").index.get_level_values(0)) == set(states)
    model.save(tmp_path / "model.gmexp")
    copy = gmexp.load(tmp_path / "model.gmexp")
    assert copy.summary() == model.summary()
    if prior and not is_chain:
        assert_allclose(copy.posterior_["c"].mean(), model.posterior_["c"].mean())


@pytest.mark.parametrize("case", [case for case in FLAT if case.kind is nx.DiGraph], ids=repr)
def test_the_seed_of_a_sample_seeds_its_method_too(case):
    model, how = fitted(case), {"method": "importance", "n_samples": 200}
    assert_frame_equal(model.sample(5, seed=3, **how), model.infer(seed=3, **how).sample(5, seed=3))


@pytest.mark.parametrize("case", CHAINS, ids=repr)
def test_a_filter_goes_on_from_a_pickle(case):
    model, rows = fitted(case), case.holed[:6]
    tracker = model.online(case.last)
    tracker.update(rows[:3])
    old = pickle.dumps(tracker, protocol=2)
    assert_frame_equal(pickle.loads(old).update(rows[3:]), model.filter(rows, case.last)[3:])


@pytest.mark.parametrize("case", CHAINS, ids=repr)
def test_bic_counts_steps(case):
    model = fitted(case)
    expected = np.log(60) * model.n_parameters - 2 * case.score(model, case.rows).sum()
    assert_allclose(model.bic(pieces(case.rows)), expected)


def test_a_file_keeps_a_table_whose_labels_have_no_order(tmp_path):
    levels = [pd.Index([("high", 1), "low"], tupleize_cols=False), ["no", "yes"]]
    index = pd.MultiIndex(levels, [[0, 1, 1], [1, 0, -1]], names=["a", "b"])
    graph = nx.DiGraph(["ab"], notes=pd.Series([1, 2, 3], index))
    gmexp.compile(graph, "discrete_dag").save(tmp_path / "model.gmexp")
    assert gmexp.load(tmp_path / "model.gmexp").graph.graph["notes"].index.equals(index)
