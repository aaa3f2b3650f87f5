"""The HMM against hmmlearn, enumeration and closed forms."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.base import clone

import gmexp
from gmexp import DataError, ModelError
from gmexp.likelihoods import Categorical, Likelihood, MultivariateNormal, Normal, Poisson
from gmexp_plugins.hmm import HMM
from places import SAVED

START, MOVES = np.array([0.5, 0.3, 0.2]), np.array([[7, 2, 1], [0, 8, 2], [3, 1, 6]]) / 10
MEANS = np.array([[0, 1], [3, -2], [-2, -3.0]])
FULL = np.array([[[1, 0.5], [0.5, 2]], [[0.5, -0.3], [-0.3, 1]], [[2, 0], [0, 0.3]]])
EMISSIONS = {
    "categorical": {"probabilities": np.array([[7, 1, 1, 1], [1, 6, 3, 0], [1, 1, 2, 6]]) / 10},
    "poisson": {"rates": np.array([[1, 8], [5, 0.5], [12, 4]])},
    "diag": {"means": MEANS, "variances": np.array([[1, 2], [0.5, 1], [2, 0.3]])},
    "full": {"means": MEANS, "variances": FULL},
}
each_emission = pytest.mark.parametrize("kind", EMISSIONS)


def make(kind, lengths=(40, 1, 70)):
    model = HMM.from_parameters(START, MOVES, **EMISSIONS[kind])
    X, y = zip(*(model.sample(n, seed=seed) for seed, n in enumerate(lengths)), strict=True)
    return model, list(X), list(y)


def peer(kind):
    hmm = pytest.importorskip("hmmlearn.hmm")
    options, given = {"init_params": "", "n_iter": 3, "tol": -np.inf}, EMISSIONS[kind]
    if kind == "categorical":
        model = hmm.CategoricalHMM(3, **options)
        model.emissionprob_ = given["probabilities"]
    elif kind == "poisson":
        model = hmm.PoissonHMM(3, **options)
        model.lambdas_ = given["rates"]
    else:
        model = hmm.GaussianHMM(3, kind, covars_prior=0, **options)
        model.means_, model.covars_ = given["means"], given["variances"]
    model.startprob_, model.transmat_ = START, MOVES
    return model


def with_gaps(X, share=0.3):
    rng = np.random.default_rng(0)
    return [np.where(rng.random(x.shape) < share, np.nan, x) for x in X]


def log_density(kind, state, x):
    given, known = {k: v[state] for k, v in EMISSIONS[kind].items()}, ~np.isnan(x)
    if not known.any():
        return 0
    if kind == "categorical":
        return np.log(p) if (p := given["probabilities"][int(x)]) else -np.inf
    if kind == "poisson":
        return stats.poisson.logpmf(x[known], given["rates"][known]).sum()
    covariance = given["variances"] if kind == "full" else np.diag(given["variances"])
    return stats.multivariate_normal.logpdf(
        x[known], MEANS[state, known], covariance[known][:, known]
    )


@each_emission
def test_queries_and_em_steps_equal_hmmlearns(kind):
    (model, X, _), theirs = make(kind), peer(kind)
    flat, lengths = np.concatenate(X).reshape(111, -1), [40, 1, 70]
    assert_allclose(model.log_prob(X).sum(), theirs.score(flat, lengths), rtol=1e-12)
    found = np.vstack(model.predict_marginals(X))
    assert_allclose(found, theirs.predict_proba(flat, lengths), atol=1e-11)
    assert_array_equal(np.concatenate(model.predict(X)), theirs.predict(flat, lengths))
    with pytest.warns(gmexp.ConvergenceWarning):
        model.set_params(tol=0, max_iter=3).fit(X)
    theirs.fit(flat, lengths)
    assert_allclose(model.transitions_, theirs.transmat_, atol=1e-9)
    assert_allclose(-model.fit_report_.objective, theirs.score(flat, lengths), rtol=1e-10)


@pytest.mark.parametrize("states", [1, 2, 3, 4, 7, 8, 15])
def test_an_em_step_of_independent_states_gives_weighted_moments(states):
    rng, start = np.random.default_rng(states), np.full(states, 1 / states)
    x, means = rng.normal(size=(150, 2)), rng.normal(size=(states, 2))
    x[rng.random(x.shape) < 0.2] = np.nan
    model = HMM.from_parameters(start, [start] * states, means=means, variances=1 + 0 * means)
    with pytest.warns(gmexp.ConvergenceWarning):
        model.set_params(tol=0, max_iter=1).fit([x])
    logs = np.nansum(stats.norm.logpdf(x[:, None], means), axis=2, keepdims=True)
    weights = np.exp(logs - logsumexp(logs, axis=1, keepdims=True)) * (x == x)[:, None]
    weights /= weights.sum(0)
    assert_allclose(model.means_, np.nansum(weights * x[:, None], axis=0))
    assert_allclose(model.variances_, np.nansum(weights * (x[:, None] - model.means_) ** 2, axis=0))


@each_emission
def test_gaps_are_summed_out(kind):
    model, X, _ = make(kind, [6])
    (x,) = with_gaps(X, 0.4)
    table = np.array([[log_density(kind, k, step) for k in range(3)] for step in x])

    def joint(length):
        paths = np.array(list(itertools.product(range(3), repeat=length)))
        prior = START[paths[:, 0]] * MOVES[paths[:, :-1], paths[:, 1:]].prod(1)
        return paths, prior * np.exp(table[np.arange(length), paths].sum(1))

    paths, p = joint(6)
    assert_allclose(model.log_prob([x]), np.log(p.sum()), rtol=1e-12)
    assert_allclose(
        model.log_prob([x], [[None, 2, *[None] * 4]]), np.log(p[paths[:, 1] == 2].sum())
    )
    assert model.predict([x]) == [paths[p.argmax()].tolist()]
    draws = model.sample_posterior([x], 4000, seed=0)[0]
    assert_allclose(
        np.eye(3)[draws].mean(0), np.tensordot(p / p.sum(), np.eye(3)[paths], 1), atol=0.04
    )
    paths, p = joint(4)
    now = np.bincount(paths[:, -1], p) / p.sum()
    assert_allclose(model.filter([x])[0][3], now, atol=1e-12)
    assert_allclose(model.forecast([x[:4]], 2)[0], [now @ MOVES, now @ MOVES @ MOVES], atol=1e-12)
    assert_allclose(model.forecast([[]])[0], [START])


@each_emission
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_em_from_nothing_beats_the_truth_and_never_worsens(kind, gaps):
    truth, X, _ = make(kind, [300, 300])
    X = with_gaps(X, gaps)
    model = clone(truth).set_params(n_init=2, tol=1e-5).fit(X)
    assert model.fit_report_.converged
    assert np.all(np.diff(model.fit_report_.history) <= 0)
    assert_allclose(model.log_prob(X).sum(), -model.fit_report_.objective, rtol=1e-12)
    assert model.score(X) > truth.score(X)


def test_a_full_covariance_with_gaps_is_the_maximum_likelihood_one():
    (x,) = with_gaps([np.random.default_rng(0).multivariate_normal([5, 1], FULL[0], 60)])

    def loss(p):
        root = np.array([[p[2], 0], [p[3], p[4]]])
        given = {"means": [p[:2]], "variances": [root @ root.T]}
        return -HMM.from_parameters([1], [[1]], **given).log_prob([x])[0]

    model = HMM(1, covariance="full", tol=1e-12, n_init=1).fit([x])
    assert_allclose(model.fit_report_.objective, minimize(loss, [5, 1, 1, 0, 1]).fun, rtol=1e-9)


def test_a_supervised_fit_counts():
    X, y = [[4, 1, 4], [1, 2], []], [["rain", "sun", "sun"], ["sun", "rain"], []]
    model = HMM(2, emission="categorical").fit(X, y)
    assert (model.classes_.tolist(), model.symbols_.tolist()) == (["rain", "sun"], [1, 2, 4])
    assert_allclose(model.transitions_, [[0, 1], [0.5, 0.5]])
    assert_allclose(model.probabilities_, [[0, 1 / 2, 1 / 2], [2 / 3, 0, 1 / 3]])
    assert model.predict([[2, 1]]) == [["rain", "sun"]]
    assert model.log_prob([[1], [1, 2, 2]])[1] == -np.inf
    with pytest.raises(gmexp.ImpossibleEvidenceError, match="sequence 1, token 2"):
        model.predict([[1], [1, 2, 2]])
    with pytest.raises(DataError, match=r"no state 3 \(sequence 0, token 1\).* 1, 2, 4"):
        model.predict([[1, 3]])
    smooth = model.set_params(pseudocount=1).fit(X, y)
    assert_allclose(smooth.transitions_, [[1 / 3, 2 / 3], [0.5, 0.5]])


def test_states_far_apart_keep_their_digits():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    x = 1e9 + 1e5 * y + rng.normal(size=200)
    model = HMM(2).fit([x], [y])
    assert_allclose(model.variances_, [x[y == k].var() for k in (0, 1)], rtol=1e-10)
    assert_allclose(np.sort(HMM(2).fit([x]).variances_), np.sort(model.variances_), rtol=1e-8)


@each_emission
def test_a_few_labels_name_the_states(kind):
    truth, X, y = make(kind, [600])
    given = [[f"s{k}" if t % 10 == 0 else None for t, k in enumerate(y[0])]]
    model = clone(truth).set_params(tol=1e-5).fit(X, given)
    assert np.mean(np.array(model.predict(X)[0]) == [f"s{k}" for k in truth.predict(X)[0]]) > 0.8
    assert model.predict(X, given)[0][::10] == given[0][::10]
    assert_allclose(model.log_prob(X, given).sum(), -model.fit_report_.objective)


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_units_and_origin_only_move_the_fit(covariance):
    (x,) = make("full", [200])[1]
    model, unit = HMM(3, covariance=covariance, n_init=2), np.array([1e-5, 1e5])
    plain = clone(model).fit([x]).predict_marginals([x])[0]
    moved = (x + 500) * unit
    assert_allclose(model.fit([moved]).predict_marginals([moved])[0], plain, atol=1e-6)


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize(
    "x", [[2.0] * 9, [0, 0, 0, 1, 1, 1, 0], [3.0], [[1, 2], [2, 4], [4, 8]] * 3]
)
def test_collapse_and_spare_states_leave_valid_parameters(x, covariance):
    with pytest.warns(gmexp.ConvergenceWarning) as caught:
        model = HMM(4, covariance=covariance, n_init=3).fit([x])
    assert "variance collapsed" in str(caught[-1].message)
    assert "floor" in model.fit_report_.reason
    assert np.all(np.diff(model.fit_report_.history) <= 0)
    given = {"means": model.means_.reshape(4, -1), "variances": model.variances_}
    again = HMM.from_parameters(model.start_, model.transitions_, **given)
    assert_allclose(again.log_prob([x]), -model.fit_report_.objective)


def test_a_state_with_no_data_keeps_its_parameters():
    model = HMM.from_parameters([0.5, 0.5], np.full((2, 2), 0.5), means=[0, 1e4], variances=[1, 1])
    with pytest.warns(gmexp.ConvergenceWarning, match="no step.*: 1"):
        model.fit([[0.0, 1.0, 2.0]])
    assert_allclose([model.means_, model.variances_], [[1, 1e4], [2 / 3, 1]])
    assert_allclose(model.transitions_, [[1, 0], [0.5, 0.5]])


class Exponential(Likelihood):
    support, bounds = "positive", ((-np.inf, 0),)

    def statistics(self, y):
        return y[:, None]

    def log_partition(self, theta):
        return -np.log(-theta[:, 0]), -1 / theta

    def sample(self, theta, rng):
        return rng.exponential(-1 / theta[:, 0])


def test_a_strangers_likelihood():
    rng, y = np.random.default_rng(0), np.arange(400) // 50 % 2
    x = rng.exponential(np.where(y, 30, 1))
    model = HMM(2, emission=Exponential()).fit([x], [y])
    assert_allclose(-1 / model.theta_[:, 0], [x[y == k].mean() for k in (0, 1)])
    assert model.sample(5, seed=0)[0].shape == (5,)
    assert HMM(2, emission=Exponential(), n_init=1).fit([x]).score([x]) >= model.score([x])
    with pytest.raises(DataError, match=r"sequence 1, token 2 is -1.*positive"):
        model.predict([x, [1, np.nan, -1]])


@pytest.mark.parametrize(
    ("kind", "likelihood"),
    list(zip(EMISSIONS, [Categorical(4), Poisson(), Normal(), MultivariateNormal(2)], strict=True)),
)
def test_each_shortcut_lands_where_its_likelihood_does(kind, likelihood, tmp_path):
    model, X, y = make(kind)
    y = [[k if t % 2 else None for t, k in enumerate(row)] for row in y]
    HMM(3, emission=likelihood, tol=1e-10).fit(X, y).save(tmp_path / "m.gmexp")
    expected = clone(model).set_params(tol=1e-10).fit(X, y).log_prob(X, y)
    assert_allclose(gmexp.load(tmp_path / "m.gmexp").log_prob(X, y), expected, atol=1e-4)


@each_emission
def test_its_crf_has_the_same_posterior_and_then_learns(kind, tmp_path):
    model, X, y = make(kind)
    X = X if kind == "full" else with_gaps(X, 0.1)
    model.to_crf().save(tmp_path / "m.gmexp")
    crf, conditional = gmexp.load(tmp_path / "m.gmexp"), model.log_prob(X, y) - model.log_prob(X)
    assert crf.predict(X) == model.predict(X)
    assert_allclose(crf.log_prob(X, y), conditional, atol=1e-10)
    assert_allclose(
        np.vstack(crf.predict_marginals(X)), np.vstack(model.predict_marginals(X)), atol=1e-11
    )
    crf.set_params(c2=1e-4).fit(X, y)
    assert crf.fit_report_.history[0] < 1 - conditional.sum()
    assert crf.log_prob(X, y).sum() > conditional.sum()
    assert clone(crf).fit(X, y).log_prob(X, y).sum() > conditional.sum()


@each_emission
def test_saving_pickling_and_threads_change_nothing(kind, tmp_path):
    truth, X, _ = make(kind, [30] * 40)
    X, options = X * 80, {"tol": 1e-2, "n_init": 1}
    model = clone(truth).set_params(n_jobs=1, **options).fit(X)
    model.save(tmp_path / "m.gmexp")
    threaded = clone(model).set_params(n_jobs=3).fit(X)
    for other in (gmexp.load(tmp_path / "m.gmexp"), pickle.loads(pickle.dumps(model)), threaded):
        assert_array_equal(other.log_prob(X[:3]), model.log_prob(X[:3]))


def test_version_1_files_still_answer():
    moves = np.array([[0.7, 0.3], [0.4, 0.6]])
    joint = np.outer([0.6 * 0.5, 0.4 * 0.1], [0.1, 0.6]) * moves
    assert_allclose(gmexp.load(SAVED / "hmm.v1.gmexp").log_prob([[0, 2]]), np.log(joint.sum()))
    logs = np.log([0.6, 0.4]) + stats.norm.logpdf(1, [0, 3], [1, 2])
    assert_allclose(gmexp.load(SAVED / "hmm_gaussian.v1.gmexp").log_prob([[1]]), logsumexp(logs))
    crf = gmexp.load(SAVED / "hmm_crf.v1.gmexp")
    assert_allclose(crf.log_prob([[1]], [[0]]), logs[0] - logsumexp(logs))


def test_forms_of_a_sequence():
    model = HMM.from_parameters([0.5, 0.5], np.full((2, 2), 0.5), rates=[0, 3])
    x = np.array([0, np.nan, 4])
    expected = np.log((1 + np.exp(-3)) / 2 * stats.poisson.pmf(4, 3) / 2)
    forms = [x, x[:, None], [0, None, 4], pd.Series(x, dtype="Int64"), pd.DataFrame(x)]
    assert_allclose(model.log_prob(forms), expected)
    words = gmexp.compile(gmexp.chain(), "hmm", n_states=1, emission="categorical")
    assert_allclose(words.fit([["b", None, "a"], [["b"]]]).probabilities_, [[1 / 3, 2 / 3]])


@pytest.mark.parametrize(
    ("options", "X", "y", "message"),
    [
        ({}, [1.0, 2.0], None, "sequence 0 .* flat list"),
        ({}, np.array([1.5, 2.0]), None, "sequence 0 is 1.5, which"),
        ({}, [[], []], None, "nothing to fit"),
        ({}, [[np.nan, None]], None, "every observation is missing"),
        ({}, [[1, 2], [3, np.inf]], None, "sequence 1, token 1 is inf"),
        ({}, [[1, 2], [3, "x"]], None, "sequence 1, token 1 has 'x'"),
        ({}, [np.ones((2, 2)), np.ones((2, 3))], None, "sequence 1, token 0 has 3 columns"),
        ({}, [[1, 2]], [[0]], "2 tokens and 1 labels"),
        ({}, [[1, 2, 3]], [[0, 1, 2]], "3 different labels"),
        ({"emission": "poisson"}, [[1, 2], [0, 2.5]], None, "sequence 1, token 1 is 2.5"),
        ({"emission": "categorical"}, [np.ones((2, 2))], None, "one symbol a token"),
        ({"emission": MultivariateNormal()}, [[[1, 2], [1, None]]], None, "partly missing"),
        ({"emission": "normal"}, [[1, 2]], None, "emission"),
        ({"n_states": 0}, [[1, 2]], None, "n_states"),
        ({"covariance": "tied"}, [[1, 2]], None, "covariance"),
        ({"pseudocount": -1}, [[1, 2]], None, "pseudocount"),
        ({"tol": -1}, [[1, 2]], [[0, 1]], "tol"),
    ],
)
def test_bad_fits_are_named(options, X, y, message):
    model = HMM(**options)
    with pytest.raises(gmexp.GmexpError, match=message):
        model.fit(X, y)
    with pytest.raises(gmexp.NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0.5, 0.6]}, "start sums to 1.1"),
        ({"transitions": [[1, 0], [0.5, 0.4]]}, "row 1 of transitions sums to 0.9"),
        ({"transitions": [[2, -1], [0, 1]]}, r"transitions\[0, 1\] is -1"),
        ({"transitions": np.eye(3)}, "shape"),
        ({"variances": [1, 0]}, r"variances\[1\] is 0"),
        ({"variances": None}, "give one emission"),
        ({"rates": [1, 2]}, "give one emission"),
        ({"means": [0, np.nan]}, r"means\[1\] is nan"),
        ({"means": np.eye(2), "variances": [np.eye(2), np.ones((2, 2))]}, r"variances\[1\]"),
    ],
)
def test_bad_parameters_are_named(change, message):
    good = {"start": [1, 0], "transitions": np.eye(2), "means": [0, 1], "variances": [1, 1]}
    with pytest.raises(ModelError, match=message):
        HMM.from_parameters(**good | change)


@pytest.mark.parametrize("change", [{"n_states": 2}, {"emission": "categorical"}, {"emission": 3}])
def test_a_warm_start_needs_the_same_model(change):
    for kind in ("diag", "poisson"):
        model, X, _ = make(kind)
        with pytest.raises(ModelError, match="warm_start"):
            model.set_params(**change).fit(X)


def test_earthquakes_reach_hmmlearns_best(data):
    hmm = pytest.importorskip("hmmlearn.hmm")
    counts = pd.read_csv(data / "sequences/earthquakes.csv.gz").iloc[:, -1:].to_numpy()
    peers = [hmm.PoissonHMM(3, n_iter=200, tol=1e-6, random_state=seed) for seed in range(5)]
    best = max(peer.fit(counts).score(counts) for peer in peers)
    assert HMM(3, emission="poisson").fit([counts]).log_prob([counts])[0] > best - 1e-3
