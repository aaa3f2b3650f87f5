"""Noisy nodes, against the full tables that enumerating their effects gives."""

import itertools
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import gmexp
from gmexp.cli import main
from gmexp.priors import Dirichlet, Normal
from gmexp.testing import check_family
from network_files import NOISY_MAX

PARENTS = {"a": [], "b": ["a"], "c": [], "x": ["c", "a", "b"], "y": ["x", "a"], "z": ["y", "c"]}


def full_table(leak, strengths, combine):
    table = np.zeros([*map(len, strengths), len(leak)])
    for row in np.ndindex(table.shape[:-1]):
        causes = [leak, *(strength[k] for strength, k in zip(strengths, row, strict=True))]
        for effects in itertools.product(range(len(leak)), repeat=len(causes)):
            chances = [cause[k] for cause, k in zip(causes, effects, strict=True)]
            table[(*row, combine(effects))] += np.prod(chances)
    return table


def pair(seed):
    """A random network with two noisy nodes, and the same with tables."""
    rng = np.random.default_rng(seed)
    noisy = nx.DiGraph(PARENTS).reverse()
    sizes = {v: rng.integers(2, 4) for v in PARENTS}
    for v, parents in PARENTS.items():
        cpd = rng.dirichlet(np.ones(sizes[v]), [sizes[u] for u in parents])
        noisy.nodes[v].update(states=[*"pqr"][: sizes[v]], parents=parents, cpd=cpd)
    plain = noisy.copy()
    for v in "xy":
        combine, absent = [(max, 0), (min, -1)][rng.integers(2)]
        leak = rng.dirichlet(np.ones(sizes[v]))
        strengths = [rng.dirichlet(np.ones(sizes[v]), sizes[u]) for u in PARENTS[v]]
        for u, strength in zip(PARENTS[v], strengths, strict=True):
            strength[rng.integers(sizes[u])] = np.eye(sizes[v])[absent]
            noisy.edges[u, v]["strength"] = strength
        noisy.nodes[v].update(noisy=combine.__name__, leak=leak, cpd=None)
        plain.nodes[v]["cpd"] = full_table(leak, strengths, combine)
    return gmexp.compile(noisy, "discrete_dag"), gmexp.compile(plain, "discrete_dag")


def star(strengths, leak=0.1, prior=0.3, **attributes):
    graph = nx.DiGraph(family="discrete_dag")
    for k, strength in enumerate(strengths):
        graph.add_node(f"u{k}", states=[0, 1], cpd=[1 - prior, prior])
        graph.add_edge(f"u{k}", "y", strength=strength)
    graph.nodes["y"].update({"states": [0, 1], "noisy": "or", "leak": leak, **attributes})
    return graph


def with_gaps(rows, share):
    return rows.mask(np.random.default_rng(0).random(rows.shape) < share)


def parameters(model):
    graph = model.graph
    return [graph.nodes["y"]["leak"], *(edge["strength"] for edge in graph.pred["y"].values())]


@pytest.mark.parametrize("seed", range(6))
def test_every_query_is_that_of_the_full_tables(seed, monkeypatch):
    noisy, plain = pair(seed)
    assert (noisy.variables, noisy.states) == (plain.variables, plain.states)
    soft = {"a": np.arange(1, len(plain.states["a"]) + 1)}
    for evidence, weights in [({}, None), ({"y": "p"}, None), ({"x": "q", "c": "p"}, soft)]:
        found, expected = (m.infer(evidence, likelihood=weights) for m in (noisy, plain))
        assert found.mode() == expected.mode()
        assert found.log_evidence == pytest.approx(expected.log_evidence)
        assert_allclose(found.marginal("x", "b"), expected.marginal("x", "b"), atol=1e-12)
        assert list(found.marginals()) == list(found.sample(1)) == plain.variables
        for v, marginal in expected.marginals().items():
            assert_allclose(found.marginals()[v], marginal, atol=1e-12)
    rows = with_gaps(plain.sample(30, seed=0), 0.4)
    assert_allclose(noisy.log_prob(rows), plain.log_prob(rows), atol=1e-12)
    assert_allclose(noisy.predict_proba(rows, "x"), plain.predict_proba(rows, "x"))
    pd.testing.assert_frame_equal(noisy.impute(rows), plain.impute(rows))
    monkeypatch.setattr("gmexp.inference.tables.auxiliary.SMALL", 0)
    pd.testing.assert_frame_equal(noisy.impute(rows), plain.impute(rows))
    for v in "ax":
        assert_allclose(*(m.do({v: "q"}).infer().marginal("z") for m in (noisy, plain)))
    assert_allclose(np.exp(noisy.theta), np.exp(plain.theta), atol=1e-12)
    assert noisy.unpack(noisy.theta).keys() == plain.unpack(plain.theta).keys()
    frequencies = noisy.statistics(noisy.sample(20_000, seed=0))
    assert_allclose(frequencies, noisy.expected_statistics(), atol=0.015)


def test_the_mode_sums_over_the_effects():
    # The likeliest single explanation is the leak alone (.55 * .4), not u0 (.45 * .6 * .7 at most).
    model = gmexp.compile(star([0.7], leak=0.4, prior=0.45))
    assert model.infer({"y": 1}).mode() == {"u0": 1, "y": 1}


def test_the_checks_of_a_family_refuse_auxiliaries():
    with pytest.raises(gmexp.UnsupportedError, match="auxiliaries"):
        check_family("discrete_dag", star([0.5, 0.6]))


def test_pyagrum_agrees():
    gum = pytest.importorskip("pyagrum")
    peer, strengths = gum.BayesNet(), [0.9, 0.5, 0.2]
    child = peer.addNoisyORNet(gum.RangeVariable("y", "", 0, 1), 0.1)
    for k, strength in enumerate(strengths):
        peer.addWeightedArc(peer.add(gum.RangeVariable(f"u{k}", "", 0, 1)), child, strength)
        peer.cpt(f"u{k}").fillWith([0.7, 0.3])
    engine = gum.LazyPropagation(peer)
    engine.setEvidence({"y": 1, "u1": 0})
    found = gmexp.compile(star(strengths)).infer({"y": 1, "u1": 0})
    for v in "u0", "u2":
        assert_allclose(found.marginal(v), engine.posterior(v).toarray())


def test_200_parents(tmp_path, capsys):
    strengths = np.linspace(0.1, 0.9, 200)
    model = gmexp.compile(star(strengths, prior=0.01))
    off, posterior = 0.9 * np.prod(1 - 0.01 * strengths), model.infer({"y": 1})
    assert posterior.log_evidence == pytest.approx(np.log(1 - off))
    assert posterior.marginal("u0")[1] == pytest.approx(0.01 * (1 - off * 0.9 / 0.999) / (1 - off))
    assert_allclose(model.infer({"y": 1}, method="bp").marginal("u0"), posterior.marginal("u0"))
    assert not any(model.infer({"y": 0}).mode().values())
    assert model.do({"u0": 1}).infer().marginal("y")[0] == pytest.approx(off * 0.9 / 0.999)
    with pytest.raises(gmexp.TooLargeError, match="unobserved parents of 'y'"):
        posterior.mode()
    with pytest.raises(gmexp.TooLargeError, match="full table of 'y'"):
        model.save(tmp_path / "wide.bif")
    rows = with_gaps(model.sample(8, seed=0), 0.02)
    assert model.impute(rows).notna().all(axis=None)
    assert model.fit(rows, tol=1e-2).n_parameters == 401
    model.save(path := tmp_path / "wide.xdsl")
    assert_allclose(gmexp.load(path).log_prob(rows.map("{:.0f}".format).mask(rows.isna())),
                    model.log_prob(rows))  # fmt: skip
    assert not main(["show", str(path)])
    assert "largest clique has 3" in capsys.readouterr().out


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("optimizer", [None, "lbfgs"])
def test_a_fit_finds_the_maximum_of_the_likelihood(gaps, optimizer):
    rows = with_gaps(gmexp.compile(star([0.8, 0.4])).sample(1500, seed=0), gaps)
    graph = nx.DiGraph([("u0", "y"), ("u1", "y")])
    graph.nodes["y"]["noisy"] = "or"
    model = gmexp.compile(graph, "discrete_dag").fit(rows, optimizer=optimizer)
    u, v, y = every = np.indices((2, 2, 2)).reshape(3, -1)
    cells = rows[["u0", "u1", "y"]].to_numpy(float)[:, :, None]
    agrees = ((cells == every) | np.isnan(cells)).all(axis=1)

    def loss(p):
        off = (1 - p[0]) * (1 - p[1]) ** u * (1 - p[2]) ** v
        return -np.log(agrees @ (abs(y - off) * abs(1 - u - p[3]) * abs(1 - v - p[4]))).sum()

    best = minimize(loss, np.full(5, 0.5), bounds=[(0.01, 0.99)] * 5, tol=1e-12)
    assert_allclose(parameters(model), best.x[:3], atol=2e-3)
    assert model.fit_report_.objective == pytest.approx(best.fun)
    assert model.n_parameters == 5


def test_a_noisy_max_is_learnt():
    truth, _ = pair(1)
    rows = with_gaps(truth.sample(2000, seed=0), 0.1)
    model = gmexp.compile(truth.graph).fit(rows, tol=1e-5)
    gain = model.log_prob(rows).sum() - truth.log_prob(rows).sum()
    assert 0 < gain < model.n_parameters  # twice the gain is chi-squared
    for u in PARENTS["x"]:
        before, after = (m.graph.edges[u, "x"]["strength"] for m in (truth, model))
        assert np.array_equal(before == 1, after == 1)


@pytest.mark.parametrize("prior", [None, Dirichlet(2), Normal(variance=4)])
def test_fixed_parts_stay(prior):
    rows = gmexp.compile(star([0.8, 0.4])).sample(200, seed=0)
    for fixed, kept in [(["leak"], [1, 1, 0]), ("strength", [0, 1, 1]), (True, [1, 1, 1])]:
        graph = star([0.7, 0.3], leak=0.07, fixed=fixed)
        graph.edges["u0", "y"]["fixed"] = True
        model = gmexp.compile(graph).fit(rows, prior=prior)
        assert np.equal(parameters(model), [0.07, 0.7, 0.3]).tolist() == kept
        assert model.n_parameters == 5 - sum(kept)


def test_priors_go_by_node_and_can_be_carried_on(tmp_path):
    rows = gmexp.compile(star([0.8])).sample(200, seed=0)
    model = gmexp.compile(star([None], None)).fit(rows, prior={"u0": Dirichlet(), "y": Dirichlet()})
    model.save(tmp_path / "model.gmexp")
    with pytest.warns(UserWarning, match="approximate"):
        prior = gmexp.load(tmp_path / "model.gmexp").posterior_
    assert list(prior) == ["u0", ("leak", "y"), ("strength", "u0", "y")]
    assert_allclose(parameters(model), parameters(model.fit(rows, prior=prior)), atol=0.02)


def test_dask_fits_the_same():
    rows = with_gaps(gmexp.compile(star([0.8, 0.4])).sample(200, seed=0), 0.1)
    parts = pytest.importorskip("dask.dataframe").from_pandas(rows, 3)
    models = (gmexp.compile(star([None, 0.5], fixed=["leak"])) for _ in range(2))
    fits = (m.fit(data, tol=1e-4) for m, data in zip(models, (rows, parts), strict=True))
    assert_allclose(*map(parameters, fits))


@pytest.mark.filterwarnings("ignore:in XDSL, pyAgrum")
@pytest.mark.parametrize("suffix", ["gmexp", "toml", "xdsl", "bif", "net"])
@pytest.mark.parametrize("seed", range(3))
def test_files(suffix, seed, tmp_path):
    noisy, plain = pair(seed)
    noisy.save(path := tmp_path / f"model.{suffix}")
    loaded, rows = pickle.loads(pickle.dumps(gmexp.load(path))), plain.sample(50, seed=0)
    assert loaded.states == plain.states
    assert_allclose(loaded.log_prob(rows), plain.log_prob(rows))
    kind = None if suffix in ("bif", "net") else noisy.graph.nodes["x"]["noisy"]
    assert loaded.graph.nodes["x"].get("noisy") == kind


def test_xdsl_rows_follow_the_strengths(tmp_path):
    (path := tmp_path / "a.xdsl").write_text(NOISY_MAX)
    off = gmexp.load(path).predict_proba({"a": [*"pqr"]}, "y")["off"]
    assert_allclose(off, 0.9 * np.array([0.6, 1, 0.1]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 0 1", "2 0", "line 5: 'y' needs 3 strengths"),
        ("2 0 1", "2 0 x", "line 5: the strengths of 'y' for 'a'"),
        ("0.6 0 1", "0.6 0.5 0.5", "must be 0 ... 0 1"),
        ("0.4 0.6", "0.4 0.9", "line 6: row 2 of the parameters of 'y' sums to 1.3"),
        ("0.4 0.6", "", "line 6: .* needs 8 numbers"),
    ],
)
def test_xdsl_faults(old, new, message, tmp_path):
    (path := tmp_path / "a.xdsl").write_text(NOISY_MAX.replace(old, new))
    with pytest.raises(gmexp.ModelError, match=message):
        gmexp.load(path)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (star([0.5], noisy="and"), "noisy='and'; choose"),
        (star([0.5], cpd=[[1, 0], [0, 1]]), "noisy and has a cpd"),
        (star([0.5], fixed=["cpd"]), "no parameter 'cpd'"),
        (star([0.5], states=None), "'y' needs `states`"),
        (star([0.5], states=[0, 1, 2]), "use noisy='max'"),
        (star([0.5], states=[0, 1, 2], noisy="max"), r"leak of 'y' can be one number only"),
        (star([0.5], leak="0.1"), "leak of 'y' is '0.1'"),
        (star([1.5]), r"strength of \('u0', 'y'\) is 1.5"),
        (star([np.nan]), "is nan"),
        (star([[[0.9, 0.1], [0.5, 0.5]]]), "needs a row in which 'y' is certain to be 0"),
        (star([[[1, 0], [0.5, 0.9]]]), r"row 'u0' = 1.*sums to 1.4"),
    ],
)
def test_mistakes_are_named(graph, message):
    with pytest.raises(gmexp.ModelError, match=message):
        gmexp.compile(graph)


def test_an_impossible_row_keeps_its_gaps():
    rows = pd.DataFrame(0.0, [0, 1], [f"u{k}" for k in range(30)]).assign(u0=None, y=1)
    graph = star([0, *[0.5] * 29], leak=0)
    filled = gmexp.compile(graph).impute(rows.assign(u1=[0, 1]))
    assert filled.u0.isna().tolist() == [True, False]


def test_likely_slips_warn():
    with pytest.warns(UserWarning, match="mean field is very inaccurate on nodes like 'y'"):
        gmexp.compile(star([0.5])).infer(method="mean_field")
    with pytest.warns(UserWarning, match="first state of 'y' as absent, and it is 'yes'"):
        gmexp.compile(star([0.5], states=["yes", "no"]))
    with pytest.warns(UserWarning, match="`leak` of 'y' is ignored"):
        gmexp.compile(star([0.5], noisy=None))
    with pytest.raises(gmexp.NotFittedError, match="'strength', 'u0', 'y'"):
        gmexp.compile(star([None])).infer()
    with pytest.raises(gmexp.DataError, match="row 0 probability zero"):
        gmexp.compile(star([None], leak=0, fixed=["leak"])).fit({"u0": [0], "y": [1]})
