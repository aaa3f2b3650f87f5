import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess_prod
from sklearn.linear_model import Lasso

from gmexp import ModelError
from gmexp.optimize.descent import LBFGS, Newton, minimize, truncated_newton


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def newton_on_rosenbrock():
    return Newton(lambda x, g: truncated_newton(lambda v: rosen_hess_prod(x, v), g))


@pytest.mark.parametrize("direction", [LBFGS, newton_on_rosenbrock])
def test_reaches_the_bottom_of_a_curved_valley(direction):
    x, report = minimize(rosenbrock, np.zeros(6), direction(), tol=1e-9, max_iter=300)
    assert report.converged
    assert x == pytest.approx(1, abs=1e-8)
    assert np.diff(report.history).max() < 1e-15


def test_backs_out_of_an_infinite_objective():
    def barrier(x):
        return (50 * x.sum() - np.log(x).sum(), 50 - 1 / x) if x.min() > 0 else (np.inf, x)

    x, report = minimize(barrier, np.array([0.5, 9.0]), tol=1e-9, max_iter=200)
    assert report.converged
    assert x == pytest.approx(1 / 50)
    with pytest.raises(ModelError, match="cannot start"):
        minimize(barrier, np.array([-1.0]), tol=1e-9, max_iter=5)


@pytest.mark.parametrize("seed", range(5))
def test_l1_is_the_lasso(seed):
    rng = np.random.default_rng(seed)
    design, target = rng.normal(size=(40, 25)), rng.normal(size=40)

    def squares(w):
        residual = design @ w - target
        return residual @ residual / 80, design.T @ residual / 40

    w, report = minimize(squares, np.zeros(25), l1=0.08, tol=1e-9, max_iter=500)
    lasso = Lasso(0.08, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(design, target).coef_
    assert report.converged
    assert w == pytest.approx(lasso, abs=1e-7)
    assert np.array_equal(w == 0, lasso == 0)


def test_a_metric_gives_kernel_ridge_regression():
    x = np.linspace(0, 5, 60)
    gram, y = np.exp(-((x[:, None] - x) ** 2)), np.sin(x)

    def ridge(alpha, f):
        return (f - y) @ (f - y) / 2 + alpha @ f / 2, f - y + alpha

    alpha, report = minimize(ridge, np.zeros(60), metric=gram.dot, tol=1e-7, max_iter=100)
    assert report.converged
    assert gram @ alpha == pytest.approx(gram @ np.linalg.solve(gram + np.eye(60), y), abs=1e-6)


def test_no_tolerance_runs_every_iteration_and_claims_nothing():
    _, report = minimize(lambda x: (x @ x, 2 * x), np.ones(3), tol=0, max_iter=17)
    assert (report.n_iter, len(report.history), report.converged) == (17, 18, False)


def test_a_wrong_gradient_is_not_convergence():
    _, report = minimize(lambda x: (x @ x, -2 * x), np.ones(3), tol=1e-6, max_iter=50)
    assert not report.converged
    assert "line search" in report.reason


def test_single_precision_survives_a_gradient_whose_square_underflows():
    def decay(x):
        return np.exp(-x).sum(), -np.exp(-x)

    steps = LBFGS(20, np.full(5, 2e-3), single=True)
    assert minimize(decay, np.arange(5.0), steps, tol=0, max_iter=150)[1].objective < 1e-14
