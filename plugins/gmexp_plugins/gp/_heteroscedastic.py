"""Regression whose noise varies: both natural parameters of a normal are functions of X."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmexp import ModelError
from gmexp.kernels import Kernel
from gmexp.likelihoods import MultivariateNormal, Normal
from gmexp.plugin import aligned
from gmexp.plugin.latent import Predictive, Process, Tuning, check_size

from ._gp import Declared, Regressor, factor
from ._inputs import Floats, read_numbers
from ._options import stores_added_options
from ._regressors import GPRegressor
from ._starts import starting_kernels

NOISE_VARIANCE = 0.25  # of the default noise kernel: the precision may vary by about its own size
HEADROOM = 2, 10  # the default `max_variance`: times the greatest fitted variance, or the average
PREFIX = "noise_kernel__"


class HeteroscedasticGPRegressor(Regressor):
    """Regression of numbers or vectors whose noise varies with X. The statistics are y and y y'.

    It is fitted to the standardised residuals of a `GPRegressor` for each column of y. `kernel` is
    the prior of that mean, and then of the first natural parameter, which corrects it.
    `noise_kernel` is the prior of the second: minus half the precision of those residuals.
    No noise variance is predicted above `max_variance`, in y's units.
    In `bounds` and `priors`, names that start with "noise_kernel__" are of that kernel.
    """

    @stores_added_options
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        noise_kernel: Kernel | None = None,
        max_variance: Any = None,
        optimize: bool = True,
        n_inducing: Any = None,
        predictive: str = "laplace",
        random_state: Any = None,
        bounds: Mapping[str, Any] | None = None,
        priors: Mapping[str, Any] | None = None,
        n_restarts_optimizer: int = 0,
        tol: float | None = None,
        max_iter: int = 500,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel, self.noise_kernel, self.max_variance = kernel, noise_kernel, max_variance
        self.optimize, self.n_inducing = optimize, n_inducing
        self.predictive, self.random_state = predictive, random_state

    @property
    def noise_kernel_(self) -> Kernel:
        """The kernel that was used for the second natural parameter."""
        return self._process.kernels[-1]

    def predict_noise(self, X: Any) -> Floats:
        """The expected noise variance at each row; for vectors, the (n, d, d) covariance."""
        noise = self._ask(self._read(X), lambda predictive, _: predictive.noise())
        shape = self._process.likelihood.shape
        return (noise * np.outer(self.y_scale_, self.y_scale_)).reshape(-1, *shape, *shape)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        return state and {**state, "means": [mean.get_state() for mean in self._means]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._means = [GPRegressor() for _ in state["means"]]
        for mean, saved in zip(self._means, state["means"], strict=True):
            mean.set_state(saved)
        super().set_state(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _declare(self, X: Floats, y: Any, offset: Floats) -> Declared:
        y = read_numbers(y, len(X), vectors=True)
        likelihood = Normal() if y.ndim == 1 else MultivariateNormal(y.shape[1])
        columns = y.reshape(len(y), -1).T
        d, p = len(columns), len(likelihood.bounds)
        check_size(len(X), p)
        limit = aligned(
            self.max_variance, pd.Index(self.column_labels_.get("y", [])), "max_variance"
        )
        self.max_variance_ = _read_limit(limit, d)
        noise_kernels = starting_kernels(self.noise_kernel, X, NOISE_VARIANCE, "noise_kernel")
        if self.n_inducing is None:  # before the means, which take long where this is refused
            Process(likelihood, noise_kernels[:1], [p], likelihood.start, np.eye(p)).check_room(
                len(X)
            )
        options = {name: self._option(name) for name in ("n_restarts_optimizer", "tol", "max_iter")}
        options |= {"optimize": self.optimize, "random_state": self.random_state}
        options |= {"n_inducing": self._inducing, **self._limits(of_noise=False)}
        self._means = [GPRegressor(self.kernel, **options).fit(X, column) for column in columns]

        fitted, doubts = np.stack([mean.predict_latent(X) for mean in self._means], axis=1)
        residuals, floor = columns - fitted, [1e-6 * mean.noise_ for mean in self._means]
        noise = residuals @ residuals.T / len(X) + np.diag(doubts.mean(axis=1) + floor)
        scale = np.sqrt(noise.diagonal())
        self.y_scale_ = scale.reshape(likelihood.shape)
        precision = np.linalg.inv(noise / np.outer(scale, scale))
        mean = likelihood.from_information(np.zeros(d), precision)
        # While the precision is at its prior mean, the residuals' mean has the prior of y's.
        first = precision * [regressor.y_scale_ for regressor in self._means] / scale
        # Only the noise is tuned: residuals show no signal, and would leave the mean no doubt.
        corrections = [
            self._function(regressor.kernel_, np.outer(column, column), tuned=False)
            for regressor, column in zip(
                self._means, np.pad(first.T, [(0, 0), (0, p - d)]), strict=True
            )
        ]
        changes = _relative_changes(likelihood, precision)
        noises = [self._function(kernel, changes.T @ changes) for kernel in noise_kernels]
        starts = [factor(likelihood, mean, *corrections, each) for each in noises]
        return Declared((residuals.T / scale).reshape(y.shape), starts)

    def _train(self, X: Floats, y: Any, offset: Floats) -> None:
        super()._train(X, y, offset)
        if self.max_variance is None:
            precisions = self._normal.information(self._posterior.mode(X))[1]
            greatest = np.linalg.inv(precisions).max(axis=0).diagonal()
            self.max_variance_ = np.maximum(HEADROOM[0] * greatest, HEADROOM[1]) * self.y_scale_**2

    def _tuning(self) -> Tuning:
        return replace(super()._tuning(), **self._limits(of_noise=True))

    def _limits(self, of_noise: bool) -> dict[str, Any]:
        """The `bounds` and `priors` of the noise kernel, or of the rest."""
        given = super()._tuning()
        return {
            option: {
                str(name).removeprefix(PREFIX): value
                for name, value in (getattr(given, option) or {}).items()
                if str(name).startswith(PREFIX) == of_noise
            }
            for option in ("bounds", "priors")
        }

    @property
    def _normal(self) -> Normal | MultivariateNormal:
        assert isinstance(self._process.likelihood, Normal | MultivariateNormal)
        return self._process.likelihood

    def _origin(self, X: Floats) -> Floats:
        means = np.transpose([mean.predict(X) for mean in self._means])
        return means.reshape(len(X), *self._process.likelihood.shape)

    @property
    def _unit(self) -> Floats:
        return self.y_scale_

    def _latent_units(self, X: Floats) -> tuple[Floats, float]:
        return self._turn(self._origin(X).reshape(len(X), -1)), 0.0

    def _turn(self, origins: Floats) -> Floats:
        """The (..., p, p) maps from the residual's (h, J) to y's, about (..., d) means."""
        likelihood, scale = self._normal, np.ravel(self.y_scale_)
        h, precision = likelihood.information(np.eye(len(likelihood.bounds)))
        precision = np.tile(precision / np.outer(scale, scale), (*origins.shape[:-1], 1, 1, 1))
        h = h / scale + np.einsum("...pab,...b->...pa", precision, origins)
        return likelihood.from_information(h, precision).mT

    def _latent_gradients(self, X: Floats) -> Floats:
        # The map is affine in the means, which move with X too.
        slopes = np.stack([mean.predict_gradient(X)[0] for mean in self._means], axis=-1)
        change, turn = self._turn(slopes) - self._turn(0 * slopes), self._latent_units(X)[0]
        mode, covariances = self._posterior.moments(X)
        in_mode = np.einsum("ndab,nb->nda", change, mode)
        in_variance = 2 * np.einsum("ndab,nab->nda", change, turn @ covariances)
        return super()._latent_gradients(X) + np.array([in_mode, in_variance])

    def _predictive(self, mode: Floats, covariance: Floats) -> Predictive:
        likelihood, most = self._process.likelihood, self.max_variance_ / self.y_scale_**2
        return Predictive.of(likelihood)(likelihood, mode, covariance, self._process.mean, most)


def _read_limit(given: Any, size: int) -> Floats:
    limit = np.asarray(1.0 if given is None else given)
    numeric = limit.dtype.kind in "iuf" and limit.shape in ((), (size,))
    if not (numeric and ((limit > 0) & (limit < np.inf)).all()):
        raise ModelError(f"max_variance is {given!r}; give a positive number, or one for each of y")
    return limit * np.ones(size)


def _relative_changes(likelihood: Normal | MultivariateNormal, precision: Floats) -> Floats:
    """Rows of steps that change a precision in proportion to itself, and favour no direction."""
    d, (values, vectors) = len(precision), np.linalg.eigh(precision)
    root = vectors * np.sqrt(values) @ vectors.T
    h, changes = likelihood.information(np.eye(len(likelihood.bounds))[d:])
    changes[d:] *= 2**0.5
    return likelihood.from_information(h, root @ changes @ root)
