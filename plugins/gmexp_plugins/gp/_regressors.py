"""Regression on real numbers with one noise variance, and on counts."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from gmexp import DataError, ModelError
from gmexp.kernels import Kernel
from gmexp.likelihoods import FixedNormal, Poisson
from gmexp.plugin import Fixed
from gmexp.plugin.estimator import Description
from gmexp.plugin.latent import Tuning

from ._gp import Declared, Regressor, factor
from ._inputs import Floats, read_numbers, spread
from ._matching import by_row
from ._options import stores_added_options
from ._outputs import NOISE_SHARES, SeveralOutputs, has_columns
from ._starts import starting_kernels


class GPRegressor(SeveralOutputs):
    """y is a function of X plus normal noise. The posterior is exact.

    `noise` is that variance, in y's units: it is held if it is given, and is otherwise tuned with
    the kernel. `alpha` is a known variance, or one for each training row, that adds to it there.
    With `normalize_y` the kernel describes y less its mean, over its deviation. See `GP` for the
    options of the search, whose `bounds` and `priors` may name "noise" too.

    A y of p columns, in which NaN is a missing value, is p outputs that share the kernel. Each has
    its own `noise`, and `output_covariance` is the (p, p) kernel between them, which is tuned
    unless it is given, to a rank of at most `output_rank`. Results then have an axis for the
    outputs, named as y's columns were.
    """

    alpha: Any = None

    @stores_added_options
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        noise: Any = None,
        alpha: Any = None,
        output_covariance: Any = None,
        output_rank: int | None = None,
        optimize: bool = True,
        normalize_y: bool = True,
        n_inducing: Any = None,
        random_state: Any = None,
        bounds: Mapping[str, Any] | None = None,
        priors: Mapping[str, Any] | None = None,
        n_restarts_optimizer: int = 0,
        tol: float | None = None,
        max_iter: int = 500,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel, self.noise, self.optimize = kernel, noise, optimize
        self.normalize_y, self.n_inducing, self.random_state = normalize_y, n_inducing, random_state

    def fit(self, X: Any, y: Any, alpha: Any = None) -> Self:
        """Fit to X and y. `alpha`, each row's known noise variance, replaces the constructor's."""
        return self._fit(X, y, alpha=self._option("alpha") if alpha is None else alpha)

    def partial_fit(self, X: Any, y: Any, alpha: Any = None) -> Self:
        """Add rows in quadratic time, and keep the hyperparameters. The first call is `fit`."""
        usual = self._option("alpha")
        if alpha is None and self.__sklearn_is_fitted__():
            known = self._process.row_noise
            if known is not None and (usual is None or np.ndim(usual)):
                raise DataError("the earlier rows have an alpha each; give one for these, or 0")
        return self._add(X, y, alpha=usual if alpha is None else alpha)

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The (n,) mean of y; and its (n,) deviation or (n, n) covariance, with `noise_` in it.

        For p outputs they are (n, p), (n, p) and (n, n, p).
        """
        if return_std and return_cov:
            raise ModelError("ask for return_std or return_cov, and not both")
        if self._is_several:
            return self._predict_outputs(X, return_std, return_cov)
        if not return_cov:
            return self._predict(X, return_std)
        mean, covariance = self.predict_latent(X, return_cov=True)
        covariance[np.diag_indices(len(mean))] += self.noise_
        return mean, covariance

    @property
    def noise_(self) -> Any:
        """The noise variance in y's units, or one for each output."""
        if self._is_several:
            return self._by_output(self._posterior.noise)
        likelihood = self._process.likelihood
        assert isinstance(likelihood, FixedNormal)
        return likelihood.variance * self.y_scale_**2

    @property
    def jitter_(self) -> Any:
        """What had to be added to `noise_` for the Gram matrix to be factorised; usually 0."""
        if self._is_several:
            return self._by_output(self._posterior.noise - self._posterior.given)
        return self._posterior.jitter * self.y_scale_**2

    def describe(self) -> Description:
        about = super().describe()
        noise = f", noise {self.noise_:.4g}" if about.fitted and not self._is_several else ""
        return replace(about, summary=about.summary + noise)

    def _declare(self, X: Floats, y: Any, offset: Floats) -> Declared:
        if has_columns(y):
            return self._declare_outputs(X, y)
        y, noise = read_numbers(y, len(X)), self.noise
        if noise is not None and not (isinstance(noise, Real) and 0 <= float(noise) < np.inf):
            raise ModelError(
                f"noise is {noise!r:.60}; it must be None, or a variance of zero or more"
                + "; for one a row, give them as alpha, with noise=0" * np.iterable(noise)
            )
        if noise is None and self._alpha is not None and not self.optimize:
            noise = 0
        self.y_mean_, self.y_scale_ = 0.0, 1.0
        if self.normalize_y:
            self.y_mean_, self.y_scale_ = float(y.mean() if np.ptp(y) else y[0]), float(spread(y))
        y = (y - self.y_mean_) / self.y_scale_
        variance = float(spread(y) ** 2)
        noises = [share * variance for share in NOISE_SHARES]
        if noise is not None:
            noises = [max(noise / self.y_scale_**2, 1e-300)]
        kernels = starting_kernels(self.kernel, X, float(variance + y.mean() ** 2))
        starts = [factor(FixedNormal(v), [0], self._function(k)) for k in kernels for v in noises]
        return Declared(y, starts, ("noise",) if noise is None else ())

    def _targets(self, y: Any, n_rows: int) -> Floats:
        return self._read_outputs(y, n_rows) if self._is_several else read_numbers(y, n_rows)

    def _tuning(self) -> Tuning:
        return replace(super()._tuning(), noise_unit=self.y_scale_**2)

    def _origin(self, X: Floats) -> float:
        return self.y_mean_

    @property
    def _unit(self) -> float:
        return self.y_scale_

    def _latent_units(self, X: Floats) -> tuple[Floats, float]:
        return np.diagflat(self.y_scale_), self.y_mean_


class PoissonGPRegressor(Regressor):
    """y is a count, whose mean is `exposure * exp(intercept + f(x))`.

    The intercept starts at the log of the overall rate, and is tuned with the kernel. The latent
    function is the log of the rate for one unit of exposure. Predictions integrate over the
    nearest normal to its posterior, which stays sound among zeros; or `predictive` may be
    "laplace" or "mode".
    """

    _PREDICTIVES = ("mode", "laplace", "variational")

    @stores_added_options
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        fit_intercept: bool = True,
        optimize: bool = True,
        n_inducing: Any = None,
        predictive: str = "variational",
        random_state: Any = None,
        bounds: Mapping[str, Any] | None = None,
        priors: Mapping[str, Any] | None = None,
        n_restarts_optimizer: int = 0,
        tol: float | None = None,
        max_iter: int = 500,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel, self.fit_intercept, self.optimize = kernel, fit_intercept, optimize
        self.n_inducing, self.predictive, self.random_state = n_inducing, predictive, random_state

    def fit(self, X: Any, y: Any, exposure: Any = None) -> Self:
        """Fit to counts. `exposure` is the time or area over which each row was counted."""
        return self._fit(X, y, exposure)

    def partial_fit(self, X: Any, y: Any, exposure: Any = None) -> Self:
        """Add rows, and keep the hyperparameters and the intercept. The first call is `fit`."""
        return self._add(X, y, exposure)

    @property
    def intercept_(self) -> float:
        """The prior mean of the log rate."""
        return self._process.mean.item()

    def predict(self, X: Any, return_std: bool = False, *, exposure: Any = None) -> Any:
        """The expected count, and perhaps the count's standard deviation."""
        return self._predict(X, return_std, exposure)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, exposure: Any = None
    ) -> tuple[Floats, Floats]:
        """The counts between which a new one lies with probability `level`, or more."""
        return self._interval(X, level, exposure)

    def log_prob(self, X: Any, y: Any, exposure: Any = None) -> Floats:
        """The log predictive probability of each count."""
        return self._log_prob(X, y, exposure)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """Return R squared of the expected counts, weighted by `sample_weight`."""
        y = by_row(y, "y", X)
        if isinstance(exposure, pd.Series):
            exposure = by_row(exposure, "exposure", X, y).to_numpy()
        return self._r_squared(self.predict(X, exposure=exposure), X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _declare(self, X: Floats, y: Any, offset: Floats) -> Declared:
        y = self._targets(y, len(X))
        level = np.log(max(y.sum(), 0.5) / np.exp(offset).sum())  # half an event, if none was seen
        mean = np.array([level if self.fit_intercept else 0.0])
        kernels = starting_kernels(self.kernel, X, float(1 + (level - mean[0]) ** 2))
        exposure = Fixed(np.asarray, ["offset"])
        starts = [factor(Poisson(), mean, self._function(k), exposure) for k in kernels]
        return Declared(y, starts, ("mean",) if self.fit_intercept and y.any() else ())

    def _targets(self, y: Any, n_rows: int) -> Floats:
        return Poisson().validate(read_numbers(y, n_rows))
