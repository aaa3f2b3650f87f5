"""The Gaussian process of any likelihood, which underlies the other estimators."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import gen_batches

from gmexp import DataError, ModelError, UnsupportedError
from gmexp.kernels import Kernel
from gmexp.likelihoods import Categorical, FixedNormal, Likelihood, MultivariateNormal
from gmexp.plugin import (
    Block,
    Expansion,
    Factor,
    Fixed,
    check_count,
    generator,
    limit_threads,
    warn,
)
from gmexp.plugin.estimator import Description, Estimator
from gmexp.plugin.latent import (
    Predictive,
    Process,
    TrainingRows,
    Tuning,
    add_rows,
    check_size,
    condition,
    fit_factor,
    input_gradients,
    joint_covariance,
)

from ._inputs import (
    Floats,
    read_floats,
    read_inputs,
    read_numbers,
    read_variances,
    read_weights,
    spread,
)
from ._matching import by_column, by_row, in_training_units
from ._options import AddedOptions, stores_added_options
from ._starts import starting_kernels


class Declared(NamedTuple):
    """What an estimator makes of its training data."""

    y: Floats  # as the solver sees it
    starts: list[Factor]  # of which the evidence picks one to tune
    also: tuple[str, ...] = ()  # what it tunes beside the kernels: "noise", "mean"
    restraint: float = 0.0  # the precision of a prior on how far the logs of all those move


class GP(AddedOptions, Estimator):
    """The natural parameters of `likelihood` (an object, or its name) as functions of `X`.

    `kernel=None` is an ARD RBF scaled to the data. `optimize` tunes the kernel by the evidence.
    `n_inducing` approximates it through that many points, or through the points given.
    `predictive="laplace"` integrates over the Laplace posterior, and `"mode"` does not. The prior
    mean is zero; where the domain has bounds, it is the best constant fit, whose size is then the
    kernel's unit.

    `bounds` maps hyperparameters' names to (low, high), and `priors` to a `Gamma` of the value or
    a `Normal` of its log. `n_restarts_optimizer` more searches start at random. A search stops
    after `max_iter` steps, or when the evidence's gradient is within `tol`. `n_jobs` is the most
    threads to use.
    """

    family = "gp"
    time_units_: dict[str, list[str | None]]  # of each column of "X", "y" and "exposure"
    column_labels_: dict[str, list[Any]]  # of "X" and "y", where they were frames
    _PREDICTIVES: tuple[str, ...] = ("mode", "laplace")

    @stores_added_options
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        likelihood: Likelihood | str,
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
        self.kernel, self.likelihood, self.optimize = kernel, likelihood, optimize
        self.n_inducing, self.predictive, self.random_state = n_inducing, predictive, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Find the hyperparameters, if they are to be tuned, and the posterior."""
        return self._fit(X, y)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Add rows, and keep the hyperparameters. The first call is `fit`."""
        return self._add(X, y)

    @property
    def n_iter_(self) -> int:
        """The steps of the fit's last search; 1 for a closed form."""
        self.check_fitted()
        return vars(self).get("n_iter_", max(self.fit_report_.n_iter, 1))

    @n_iter_.setter
    def n_iter_(self, count: int) -> None:
        self.__dict__["n_iter_"] = count  # an older subclass may keep a count of its own

    @property
    def kernel_(self) -> Kernel:
        """The kernel that was used."""
        return self._process.kernels[0]

    @property
    def inducing_points_(self) -> Floats | None:
        """The (m, d) inducing points, or None if the kernel is exact."""
        return self._process.points

    @property
    def log_marginal_likelihood_(self) -> float:
        """log p(y | X) in y's units: by Laplace's method, unless the noise is fixed and normal."""
        self.check_fitted()
        return float(self._posterior.log_evidence - len(self._posterior.data.X) * self._log_unit)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and perhaps its standard deviation; for classes, the likeliest."""
        if self._process.likelihood.support == "labels":
            return self._ask(self._read(X), lambda p, _: p.expected_statistics()).argmax(axis=1)
        return self._predict(X, return_std)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[Floats, Floats]:
        """The ends of the central interval that holds a new y with probability `level`."""
        return self._interval(X, level)

    def predict_latent(self, X: Any, return_cov: bool = False) -> tuple[Floats, Floats]:
        """The natural parameters' mode and variance: each (n,), or (n, p) if there are several.

        With `return_cov`, the second is each one's covariance between rows: (n, n), or (n, n, p).
        """
        X = self._read(X)
        with self._threads():
            turn, shift = self._latent_units(X)
            if return_cov:
                mode = self._posterior.mode(X)
                each = [joint_covariance(self._posterior, X, row) for row in _directions(turn, X)]
                variance = np.stack(each, axis=-1)
            else:
                mode, covariances = self._posterior.moments(X)
                variance = np.vecdot(turn @ covariances, turn)
        return _squeeze(np.vecdot(turn, mode[:, None]) + shift), _squeeze(variance)

    def predict_gradient(self, X: Any) -> tuple[Floats, Floats]:
        """The gradients in `X` of `predict_latent`'s mode and variance: each (n, d), or (n, d, p).

        For `GPRegressor` they are those of the mean and variance of y too.
        """
        X = self._read(X)
        with self._threads():
            in_mode, in_variance = self._latent_gradients(X)
        return _squeeze(in_mode), _squeeze(in_variance)

    def sample_posterior(self, X: Any, n: int = 1, *, seed: Any = None) -> Floats:
        """Joint draws of what `predict_latent` describes, from the exact posterior.

        They are (n, len(X)), or (n, len(X), p). Without a `seed`, `random_state` is used.
        """
        X = self._read(X)
        n = check_count(n, "n", 1)
        rng = generator(self.random_state if seed is None else seed)
        with self._threads():
            draws = self._posterior.sample(X, n, rng)
        draws = self._predictive(draws, np.empty(0)).pull_inside(draws)
        turn, shift = self._latent_units(X)
        return _squeeze(np.einsum("...ab,...b->...a", turn, draws) + shift)

    def log_prob(self, X: Any, y: Any) -> Floats:
        """The log predictive density of each row, in y's units."""
        return self._log_prob(X, y)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean of `log_prob`, weighted by `sample_weight`."""
        y = by_row(y, "y", X)
        log_probs = self.log_prob(X, y)
        return float(np.average(log_probs, weights=read_weights(sample_weight, X, y)))

    def describe(self) -> Description:
        about = super().describe()
        if not about.fitted:
            return about

        def training_data() -> tuple[Floats, Floats]:
            """Classes by position, and counts for one unit of exposure."""
            X, y, offset = self._posterior.data
            return X, y if about.labels else self._in_y(X, y).reshape(len(X), -1) / np.exp(offset)

        summary = f"{type(self).__name__} with {self.kernel_!r}"
        return replace(about, training_data=training_data, summary=summary)

    def get_state(self) -> dict[str, Any]:
        """The prior and the training rows. Factorisations are made again on loading."""
        if not self.__sklearn_is_fitted__():
            return {}
        process = {field.name: getattr(self._process, field.name) for field in fields(Process)}
        data, alpha = self._posterior.data._asdict(), self._posterior.alpha
        return {**super().get_state(), "process": process, "data": data, "alpha": alpha}

    def set_state(self, state: dict[str, Any]) -> None:
        process, data = Process(**state["process"]), TrainingRows(**state["data"])
        self._posterior = condition(process, data, state["alpha"])
        super().set_state(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    # What a subclass declares: how y is read, the prior, and the units that the solver works in.

    def _declare(self, X: Floats, y: Any, offset: Floats) -> Declared:
        y = read_numbers(y, len(X), vectors=True)
        likelihood = _likelihood_for(self.likelihood, y)
        check_size(len(X), len(likelihood.bounds))
        y, (low, high) = likelihood.validate(y), np.transpose(likelihood.bounds)
        constant = likelihood.fit_moments(likelihood.statistics(y).mean(axis=0, keepdims=True))
        mean, units, variance = np.zeros_like(low), np.ones_like(low), 1.0
        if np.isfinite([low, high]).any():
            mean, room = constant[0], np.minimum(constant - low, high - constant)[0]
            information = likelihood.hessian(constant)[0].diagonal()
            units = np.where(room < np.inf, room, np.hypot(mean, information**-0.5))
        elif isinstance(likelihood, FixedNormal):
            variance = float(constant.item() ** 2 + spread(y) ** 2)
        else:
            variance += float(np.mean(constant.clip(-10, 10) ** 2))
        kernels = starting_kernels(self.kernel, X, variance)
        scales = np.diag(units**2)
        return Declared(y, [factor(likelihood, mean, self._function(k, scales)) for k in kernels])

    def _function(self, kernel: Kernel, label_kernel: Any = None, tuned: bool = True) -> Expansion:
        options: Any = {"n_inducing": self._inducing, "optimize": tuned and self.optimize}
        return Expansion(kernel, ["X"], label_kernel=label_kernel, **options)

    def _targets(self, y: Any, n_rows: int) -> Floats:
        return self._process.likelihood.validate(read_numbers(y, n_rows, vectors=True))

    def _origin(self, X: Floats) -> Any:
        """The solver's y is `(y - origin) / unit`."""
        return 0.0

    @property
    def _unit(self) -> Any:
        return 1.0

    def _latent_units(self, X: Floats) -> tuple[Floats, Any]:
        """The matrix and shift that take the solver's natural parameters to those of y."""
        return np.eye(len(self._process.mean)), 0.0

    def _latent_gradients(self, X: Floats) -> Floats:
        """(2, n, d, p): of the mode and the variance, where `_latent_units` are constant."""
        rows = _directions(self._latent_units(X)[0], X)
        return np.stack([input_gradients(self._posterior, X, row) for row in rows], axis=-1)

    def _tuning(self) -> Tuning:
        names = "bounds", "priors", "n_restarts_optimizer", "tol", "max_iter"
        return Tuning(*map(self._option, names))

    def _threads(self) -> AbstractContextManager[None]:
        return limit_threads(self._option("n_jobs"))

    def _predictive(self, mode: Floats, covariance: Floats) -> Predictive:
        likelihood = self._process.likelihood
        return Predictive.of(likelihood)(likelihood, mode, covariance, self._process.mean)

    def _match_y(self, y: Any, fitting: bool = False) -> Any:
        """`y` with the training data's order of columns and units of time."""
        return in_training_units(self, by_column(self, y, "y", fitting), "y", fitting)

    # The work behind the public methods. The log of an exposure is added to the natural parameter.

    def _fit(self, X: Any, y: Any, exposure: Any = None, alpha: Any = None) -> Self:
        fitted = copy.copy(self)  # so that a failure leaves this one as it was
        fitted.time_units_, fitted.column_labels_ = {}, {}
        points, y = read_inputs(fitted, X, fitting=True), by_row(y, "y", X)
        offset = fitted._offset(exposure, X, y, fitting=True)
        fitted._alpha = read_variances(alpha, X, y, len(points))
        fitted._inducing = fitted._read_inducing()
        with self._threads():
            fitted._train(points, fitted._match_y(y, fitting=True), _column(offset, points))
        fitted.fit_report_.warn_if_unconverged()
        self.__dict__ = fitted.__dict__
        return self

    def _add(self, X: Any, y: Any, exposure: Any = None, alpha: Any = None) -> Self:
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, exposure, alpha)
        points, y = self._read(X), by_row(y, "y", X)
        offset = _column(self._offset(exposure, X, y), points)
        noise = self._row_noise(read_variances(alpha, X, y, len(points)))
        with self._threads():
            y = (self._targets(self._match_y(y), len(points)) - self._origin(points)) / self._unit
            self._posterior = add_rows(self._posterior, TrainingRows(points, y, offset), noise)
        self._posterior.report.warn_if_unconverged()
        return self

    def _row_noise(self, alpha: Floats | None) -> Floats | None:
        """Known variances, in the solver's units."""
        if alpha is not None and np.ndim(self._unit):
            raise UnsupportedError("alpha is for a y of one column; give `noise` for each output")
        return None if alpha is None else alpha / self._unit**2

    def _read_inducing(self) -> Any:
        """Their number; or the points, read as `X` is."""
        if np.isscalar(self.n_inducing) or self.n_inducing is None:
            return self.n_inducing
        points = self.n_inducing
        try:
            if not isinstance(points, pd.DataFrame):
                points = np.asarray(points)
                points = points[:, None] if points.ndim == 1 else points
                names = getattr(self, "feature_names_in_", None)
                if names is not None and points.shape[1:] == names.shape:
                    points = pd.DataFrame(points, columns=names)
            return read_inputs(self, points).copy()
        except ValueError as error:
            raise ModelError(f"n_inducing is neither a number nor rows like X's: {error}") from None

    def _offset(self, exposure: Any, X: Any, y: Any = None, fitting: bool = False) -> Any:
        """The log of the exposure: one number, or one for each row of `X`."""
        if exposure is None:
            return 0.0
        given = by_row(exposure, "exposure", X, y)
        counted = in_training_units(self, given, "exposure", fitting)
        if counted is given and (units := getattr(self, "time_units_", {}).get("exposure")):
            warn(
                f"the model was fitted to durations, so an exposure of 1 is one {units[0]}; "
                "give a duration, such as np.timedelta64(1, 'h')",
                UserWarning,
            )
        exposure = read_floats(counted, "exposure")
        if exposure.ndim > 1:
            raise DataError(f"exposure has shape {exposure.shape}; give one number, or one a row")
        if not (valid := (exposure > 0) & (exposure < np.inf)).all():
            row = valid.argmin()
            raise DataError(f"exposure is {exposure.flat[row]} in row {row}; it must be positive")
        return np.log(exposure)

    def _train(self, X: Floats, y: Any, offset: Floats) -> None:
        self._choice()
        y, starts, also, restraint = self._declare(X, y, offset)
        self._posterior, self.fit_report_ = fit_factor(
            starts,
            {"X": X, "y": y, "offset": offset},
            also=also if self.optimize else (),
            restraint=restraint,
            seed=0 if self.random_state is None else self.random_state,
            tuning=self._tuning(),
            row_noise=self._row_noise(self._alpha),
        )

    def _predict(self, X: Any, return_std: bool, exposure: Any = None) -> Any:
        X, offset = self._read(X), self._offset(exposure, X)
        likelihood = self._posterior.process.likelihood
        if type(likelihood) is FixedNormal and (not return_std or self._choice() == "laplace"):
            with self._threads():
                if not return_std:  # variances cost far more than means
                    return self._in_y(X, self._posterior.mode(X))
                mode, doubt = self._posterior.moments(X)
            return self._in_y(X, mode), np.sqrt(doubt.ravel() + likelihood.variance) * self._unit
        moments = self._ask(X, lambda p, _: np.stack(p.moments(), axis=1), offset)
        mean = self._in_y(X, moments[:, 0])
        return (
            (mean, np.sqrt(moments[:, 1]).reshape(mean.shape) * self._unit) if return_std else mean
        )

    def _interval(self, X: Any, level: float, exposure: Any = None) -> tuple[Floats, Floats]:
        X, offset = self._read(X), self._offset(exposure, X)
        if not isinstance(level, Real) or not 0 < level < 1:
            raise ModelError(f"level is {level!r}; it must lie between 0 and 1")
        if self._process.likelihood.support == "labels":
            raise UnsupportedError("classes have no interval; use predict_proba or predict_latent")
        ends = self._ask(X, lambda p, _: p.quantiles(np.array([1 - level, 1 + level]) / 2), offset)
        return self._in_y(X, ends[:, 0]), self._in_y(X, ends[:, 1])

    def _log_prob(self, X: Any, y: Any, exposure: Any = None) -> Floats:
        y = by_row(y, "y", X)
        X, offset = self._read(X), self._offset(exposure, X, y)
        y = (self._targets(self._match_y(y), len(X)) - self._origin(X)) / self._unit
        return self._ask(X, lambda p, rows: p.log_prob(y[rows]), offset) - self._log_unit

    def _ask(self, X: Floats, query: Callable[[Any, slice], Any], offset: Any = 0.0) -> Any:
        """A query of the predictive distribution, a block of rows at a time."""
        choice = self._choice()
        with self._threads():
            posterior = self._posterior.variational if choice == "variational" else self._posterior
            mode = posterior.mode(X) + _column(offset, X)
            size, answers = mode.shape[1], []
            for rows in gen_batches(len(X), max(2048 // size**2, 64)):
                certain = np.zeros((*mode[rows].shape, size))
                covariance = certain if choice == "mode" else posterior.covariances(X[rows])
                answers.append(query(self._predictive(mode[rows], covariance), rows))
        return np.concatenate(answers)

    def _choice(self) -> str:
        choice = getattr(self, "predictive", "laplace")
        if choice not in self._PREDICTIVES:
            known = " or ".join(map(repr, self._PREDICTIVES))
            raise ModelError(f"predictive is {choice!r}; it must be {known}")
        return choice

    def _in_y(self, X: Floats, values: Floats) -> Floats:
        shaped = values.reshape(len(X), *self._process.likelihood.shape)
        return shaped * self._unit + self._origin(X)

    def _read(self, X: Any) -> Floats:
        self.check_fitted()
        return read_inputs(self, X)

    @property
    def _log_unit(self) -> float:
        return np.log(self._unit).sum()

    @property
    def _process(self) -> Process:
        self.check_fitted()
        return self._posterior.process


class Regressor(RegressorMixin, GP):
    """A `GP` that is scored by R squared."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R squared of the predicted means, weighted by `sample_weight`."""
        return self._r_squared(self.predict(X), X, by_row(y, "y", X), sample_weight)

    def _r_squared(self, predicted: Floats, X: Any, y: Any, sample_weight: Any) -> float:
        truth = read_numbers(self._match_y(y), len(predicted), vectors=True)
        return r2_score(truth, predicted, sample_weight=read_weights(sample_weight, X, y))


def factor(likelihood: Likelihood, mean: Any, *potentials: Expansion | Fixed) -> Factor:
    """The factor of y, whose natural parameters are a constant `mean` plus these potentials."""
    blocks = [Block(k, [("y",)], each) for k, each in enumerate([Fixed(mean), *potentials])]
    return Factor(["y"], blocks, likelihood=likelihood)


def _likelihood_for(given: Any, y: Floats) -> Likelihood:
    if isinstance(given, Likelihood):
        return copy.deepcopy(given)
    if not isinstance(given, str):
        raise ModelError(f"likelihood is {given!r}; give one from gmexp.likelihoods, or its name")
    kind = Likelihood.named(given)
    if kind is Categorical:
        return Categorical(int(np.clip(y.max() + 1, 2, max(len(y), 2))))
    return MultivariateNormal(y[0].size) if kind is MultivariateNormal else kind()


def _column(offset: Any, X: Floats) -> Floats:
    if np.ndim(offset) and len(offset) != len(X):
        raise DataError(f"X has {len(X)} rows, and exposure has {len(offset)}")
    return np.zeros((len(X), 1)) + np.reshape(offset, (-1, 1))


def _directions(turn: Floats, X: Floats) -> Floats:
    """(p, n, p): for each of y's natural parameters, its mix of the solver's at each row."""
    return np.broadcast_to(turn, (len(X), *turn.shape[-2:])).swapaxes(0, 1)


def _squeeze(values: Floats) -> Floats:
    return values[..., 0] if values.shape[-1] == 1 else values
