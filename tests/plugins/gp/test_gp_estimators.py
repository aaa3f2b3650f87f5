"""The estimators against scikit-learn, closed forms and their own promises."""

from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import gaussian_process as peer
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gmexp.kernels import RBF, Linear, Matern, Periodic
from gmexp.likelihoods import Categorical, FixedNormal, Likelihood, Normal, Poisson
from gmexp.testing import check_kernel, check_likelihood
from gmexp_plugins.gp import (
    GP,
    GPClassifier,
    GPRegressor,
    HeteroscedasticGPRegressor,
    PoissonGPRegressor,
)
from gmexp_plugins.gp._inputs import read_numbers
from places import ROOT

rng = np.random.default_rng(0)
X, NEW = rng.uniform(-2, 2, (60, 2)), rng.uniform(-2, 2, (7, 2))
Y = 5 + 3 * np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.5, 60)
LINE = np.linspace(0, 1, 200)[:, None]


@pytest.mark.parametrize("normalize", [False, True])
def test_fixed_kernel_regression_equals_scikit_learn(normalize):
    ours = GPRegressor(Matern([1, 2], 3), noise=0.3, optimize=False, normalize_y=normalize).fit(
        X, Y
    )
    unit = Y.std() if normalize else 1
    theirs = peer.GaussianProcessRegressor(
        3 * peer.kernels.Matern([1, 2]), alpha=0.3 / unit**2, optimizer=None, normalize_y=normalize
    ).fit(X, Y)
    mean, joint = theirs.predict(NEW, return_cov=True)
    y = stats.norm(mean, np.sqrt(joint.diagonal() + 0.3))
    assert_allclose(ours.predict(NEW), mean, rtol=1e-10)
    assert_allclose(ours.predict(NEW, return_std=True), [mean, y.std()], rtol=1e-10)
    assert_allclose(ours.predict_latent(NEW), [mean, joint.diagonal()], rtol=1e-10)
    assert_allclose(ours.predict_interval(NEW, 0.8), y.interval(0.8), rtol=1e-10)
    assert_allclose(ours.log_prob(NEW, Y[:7]), y.logpdf(Y[:7]), rtol=1e-10)
    evidence = theirs.log_marginal_likelihood_value_ - 60 * np.log(unit)
    assert ours.log_marginal_likelihood_ == pytest.approx(evidence, rel=1e-10)
    assert (ours.noise_, ours.jitter_) == (pytest.approx(0.3), 0)
    draws = ours.sample_posterior(NEW, 20_000, seed=0)
    assert_allclose(draws.mean(axis=0), mean, atol=0.03 * unit)
    assert_allclose(np.cov(draws.T), joint, atol=0.04 * joint.max())


def test_tuning_reaches_scikit_learns_evidence_and_holds_what_is_fixed():
    kernel = 1.0 * peer.kernels.RBF([1, 1]) + peer.kernels.WhiteKernel()
    theirs = peer.GaussianProcessRegressor(kernel, normalize_y=True).fit(X, Y)
    evidence = GPRegressor().fit(X, Y).log_marginal_likelihood_ + 60 * np.log(Y.std())
    assert evidence == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-4)
    given = RBF(1.0, 2.0, fixed=["variance"])
    held = GPRegressor(given, noise=0.4).fit(X, Y)
    assert (held.kernel_.variance, held.noise_, given.lengthscale) == (2, pytest.approx(0.4), 1)
    assert held.kernel_.lengthscale != 1
    rigid = RBF(fixed=["variance", "lengthscale"])
    assert GPRegressor(rigid, noise=0.4).fit(X, Y).kernel_ == rigid


def test_defaults_find_a_fast_wave():
    y = np.sin(80 * LINE[:, 0])
    noisy = y + np.random.default_rng(0).normal(0, 0.2, 200)
    assert GPRegressor().fit(LINE, noisy).score(LINE, y) > 0.95


def test_a_period_is_refined_and_not_jumped_over():
    x = np.random.default_rng(1).uniform(0, 40, (200, 1))
    y = np.sin(2 * np.pi * x[:, 0] / 1.003) + np.random.default_rng(0).normal(0, 0.2, 200)
    assert GPRegressor(Periodic()).fit(x, y).kernel_.period == pytest.approx(1.003, abs=1e-3)


def test_default_classification_is_not_overconfident_with_many_columns():
    x, y = load_breast_cancer(return_X_y=True)
    linear = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[::3], y[::3])
    loss = -GPClassifier().fit(x[::3], y[::3]).log_prob(x[1::3], y[1::3]).mean()
    assert loss < 1.5 * log_loss(y[1::3], linear.predict_proba(x[1::3]))


def test_two_classes_are_scikit_learns_logistic_gp_with_twice_the_kernel():
    ours = GPClassifier(RBF(1, 2), optimize=False, predictive="laplace").fit(X, Y > 5)
    theirs = peer.GaussianProcessClassifier(4 * peer.kernels.RBF(1), optimizer=None).fit(X, Y > 5)
    assert ours.log_marginal_likelihood_ == pytest.approx(theirs.log_marginal_likelihood_value_)
    assert_allclose(ours.predict_proba(NEW), theirs.predict_proba(NEW), atol=2e-3)


def test_a_label_kernel_in_each_form_and_a_shared_part_that_cancels():
    y = np.digitize(Y, [4, 6]) * 10
    matrix, labels = RBF(10)([0, 10, 20]), [0, 10, 20]
    forms = [
        matrix,
        matrix + 5,
        RBF(10),
        pd.DataFrame(matrix, labels, labels).iloc[[1, 2, 0], ::-1],
        lambda a, b: np.exp(-((a - b) ** 2) / 200),
    ]
    found = [GPClassifier(RBF(), label_kernel=form, optimize=False).fit(X, y) for form in forms]
    for model in found[1:]:
        assert_allclose(model.predict_proba(NEW), found[0].predict_proba(NEW), atol=1e-7)
    doubled = GPClassifier(RBF(), label_kernel=2 * np.eye(3), optimize=False).fit(X, y)
    plain = GP(RBF(1, 2), likelihood=Categorical(3), optimize=False).fit(X, y / 10)
    assert doubled.log_marginal_likelihood_ == pytest.approx(plain.log_marginal_likelihood_)
    assert_allclose(doubled.predict(NEW), plain.predict(NEW) * 10)


def test_exposure_scales_the_counts_and_leaves_the_rate():
    rng = np.random.default_rng(0)
    hours, rate = rng.uniform(1, 30, 200), np.exp(np.sin(6 * LINE[:, 0]))
    counts = rng.poisson(hours * rate)
    model = PoissonGPRegressor().fit(LINE, counts, exposure=hours)
    assert_allclose(model.predict(LINE), rate, rtol=0.2)
    assert_allclose(model.predict(LINE, exposure=hours), hours * model.predict(LINE))
    in_seconds = PoissonGPRegressor().fit(LINE, counts, exposure=3600 * hours)
    assert_allclose(in_seconds.predict(LINE, exposure=3600), model.predict(LINE), rtol=1e-6)
    mass = np.exp(model.log_prob(np.full((100, 1), 0.3), np.arange(100), exposure=10))
    assert mass.sum() == pytest.approx(1)
    ends = np.ravel(model.predict_interval([[0.3]], 0.9, exposure=10))
    assert_allclose(ends, mass.cumsum().searchsorted([0.05, 0.95]), atol=1)


def test_expected_counts_among_zeros_follow_the_exact_posterior():
    x = LINE[::4]
    counts = np.random.default_rng(0).poisson(30 * (x[:, 0] > 0.5))
    model = PoissonGPRegressor(RBF(0.15, 30), optimize=False).fit(x, counts)
    exact = np.exp(model.sample_posterior(x, 2000, seed=0)).mean(axis=0)
    assert_allclose(model.predict(x), exact, rtol=0.02, atol=0.05)
    mode, variance = model.predict_latent(x)
    assert_allclose(model.set_params(predictive="laplace").predict(x), np.exp(mode + variance / 2))
    assert_allclose(model.set_params(predictive="mode").predict(x), np.exp(mode))


@pytest.mark.parametrize("n_inducing", [None, 15])
def test_varying_noise_is_found_and_one_distribution_gives_every_answer(n_inducing):
    deviation = 0.1 + LINE[:, 0]
    y = 50 + np.sin(6 * LINE[:, 0]) + np.random.default_rng(0).normal(0, deviation)
    model = HeteroscedasticGPRegressor(n_inducing=n_inducing, max_variance=4).fit(LINE, y)
    assert np.median(abs(np.log(model.predict_noise(LINE) / deviation**2))) < 0.4
    grid = np.linspace(-30, 130, 4001)
    for x in (0.1, 1.2, 50):
        mass = np.exp(model.log_prob(np.full((len(grid), 1), x), grid)) * (grid[1] - grid[0])
        (mean,), (spread,) = model.predict([[x]], return_std=True)
        found = [mass.sum(), mass @ grid, mass @ (grid - mean) ** 2]
        assert_allclose(found, [1, mean, spread**2], rtol=1e-3)
        assert model.predict_noise([[x]]) <= 4
    assert (model.sample_posterior([[50]], 40, seed=0)[..., 1] <= -1 / 8).all()
    first, second = model.predict_latent(LINE)[0].T
    at_mode = stats.norm(-first / (2 * second), (-2 * second) ** -0.5)
    assert_allclose(model.set_params(predictive="mode").log_prob(LINE, y), at_mode.logpdf(y))


@pytest.mark.slow
def test_a_vectors_correlation_may_change_sign():
    x = np.linspace(0, 1, 600)[:, None]
    (a, b), rho = np.random.default_rng(0).normal(size=(2, 600)), 1.6 * x[:, 0] - 0.8
    y = np.column_stack([a + 3 * x[:, 0], 100 * (rho * a + np.sqrt(1 - rho**2) * b)])
    model = HeteroscedasticGPRegressor(n_inducing=8).fit(x, y)
    noise = model.predict_noise([[0.1], [0.9], [40]])
    correlation = noise[:, 0, 1] / np.sqrt(noise[:, 0, 0] * noise[:, 1, 1])
    assert_allclose(correlation[:2], [-0.64, 0.64], atol=0.25)
    assert (np.linalg.eigvalsh(noise) > 0).all()
    assert np.shape(model.predict(LINE[:5], return_std=True)) == (2, 5, 2)
    apart = sum(GPRegressor(n_inducing=8).fit(x, column).log_prob(x, column) for column in y.T)
    assert model.log_prob(x, y).mean() > apart.mean() + 0.05


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (GPRegressor, Y),
        (HeteroscedasticGPRegressor, Y),
        (PoissonGPRegressor, Y.round().clip(0)),
        (GPClassifier, np.digitize(Y, [4, 6])),
    ],
)
def test_enough_inducing_points_give_the_exact_answer(kind, y):
    exact, full = (kind(RBF(0.7), optimize=False, n_inducing=m).fit(X, y) for m in (None, 100))
    assert exact.inducing_points_ is None
    assert full.log_marginal_likelihood_ == pytest.approx(exact.log_marginal_likelihood_, abs=1e-3)
    assert_allclose(full.log_prob(NEW, y[:7]), exact.log_prob(NEW, y[:7]), rtol=1e-3)
    few = kind(n_inducing=12).fit(X, y)
    assert few.inducing_points_.shape == (12, 2)
    assert few.score(X, y) > 0.7


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_a_strangers_kernel_and_likelihood_work_unchanged(unit, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "plugin")
    kernel = import_module("gmexp_example.kernel").RationalQuadratic
    gamma = import_module("gmexp_example.gamma").Gamma()
    check_kernel(kernel([1, 2]))
    check_likelihood(gamma)
    mean = unit * (2 + np.sin(6 * LINE[::2, 0]))
    y = np.random.default_rng(0).gamma(20, mean / 20)
    model = GP(kernel(0.3), likelihood=gamma).fit(LINE[::2], y)
    assert_allclose(model.predict(LINE[::2]), mean, rtol=0.25)
    assert model.score(LINE[::2], y) > stats.gamma.logpdf(y, 20, scale=mean / 20).mean() - 0.1
    assert np.isfinite(model.predict([[9.0]], return_std=True)).all()
    assert gamma.contains(model.sample_posterior([[9.0]], 20, seed=0)).all()


class LogNormal(Likelihood):
    """No statistic is y itself, so its moments must come from draws."""

    support = "positive"

    def statistics(self, y):
        return np.log(y)[:, None]

    def log_base(self, y):
        return stats.lognorm.logpdf(y, 1)

    def log_partition(self, theta):
        return theta[:, 0] ** 2 / 2, theta

    def sample(self, theta, rng):
        return rng.lognormal(theta[:, 0])


def test_a_likelihood_whose_mean_is_no_statistic():
    model = GP(RBF(), likelihood=LogNormal(), optimize=False).fit(X, np.exp(Y / 5))
    logs = GP(RBF(), likelihood=FixedNormal(1), optimize=False).fit(X, Y / 5)
    mean, deviation = logs.predict(NEW, return_std=True)
    assert_allclose(model.predict(NEW), np.exp(mean + deviation**2 / 2), rtol=0.05)


@pytest.mark.parametrize(("name", "likelihood"), [("poisson", Poisson()), ("normal", Normal())])
def test_a_likelihood_may_be_named(name, likelihood):
    y = Y.round().clip(0)
    named, given = (GP(likelihood=each).fit(X, y) for each in (name, likelihood))
    assert_allclose(named.predict(NEW), given.predict(NEW))
    assert np.corrcoef(named.predict(X), y)[0, 1] > 0.8


def test_a_grid_search_reaches_into_a_pipelines_kernel():
    steps = make_pipeline(StandardScaler(), GPRegressor(RBF() + Linear(), optimize=False))
    search = GridSearchCV(steps, {"gpregressor__kernel__k1__lengthscale": [0.01, 0.7, 100]})
    assert list(search.fit(X, Y).best_params_.values()) == [0.7]


class OwnNamesFirst(GPRegressor):
    def __init__(self, alpha=0.5, bounds=((0, 1),), n_jobs="all"):
        self.alpha, self.bounds, self.n_jobs = alpha, bounds, n_jobs
        super().__init__()


class OwnNamesLast(GPRegressor):
    def __init__(self, alpha=0.5, bounds=((0, 1),), max_iter=1):
        super().__init__()
        self.alpha, self.bounds, self.max_iter = alpha, bounds, max_iter

    def fit(self, X, y):
        self.n_iter_ = self.max_iter
        return super().fit(X, y)


class OwnNamesInTheClass(GPRegressor):
    alpha, bounds, tol = 0.5, ((0, 1),), "loose"


@pytest.mark.parametrize("kind", [OwnNamesFirst, OwnNamesLast, OwnNamesInTheClass])
def test_an_older_subclass_keeps_attributes_that_are_named_as_newer_options(kind):
    expected = GPRegressor().fit(X, Y).predict(X)
    for model in (kind(), clone(kind())):
        assert_allclose(model.fit(X, Y).predict(X), expected)
        assert (model.alpha, model.bounds) == (0.5, ((0, 1),))


def test_a_subclass_has_the_options_that_it_passes_on():
    class Passing(GPRegressor):
        def __init__(self, alpha=None):
            super().__init__(RBF(), alpha=alpha, optimize=False, normalize_y=False)

    expected = RBF()(X) @ np.linalg.solve(RBF()(X) + 0.5 * np.eye(len(X)), Y)
    assert_allclose(Passing().set_params(alpha=0.5).fit(X, Y).predict(X), expected, atol=1e-8)


class RoundingPoisson(PoissonGPRegressor):
    """scikit-learn's checks pass fractions, which are no counts."""

    def _targets(self, y, n_rows):
        return read_numbers(y, n_rows).round()


def conforms(estimators):
    @parametrize_with_checks(estimators)
    def test(estimator, check):
        check(estimator)

    return test


test_scikit_learns_checks = conforms([GPRegressor(), GPClassifier(optimize=False)])
test_scikit_learns_checks_of_the_rest = pytest.mark.slow(
    conforms(
        [
            GPClassifier(),
            HeteroscedasticGPRegressor(),
            RoundingPoisson(),
            GP(likelihood=FixedNormal()),
            GPRegressor(n_inducing=30),
        ]
    )
)
