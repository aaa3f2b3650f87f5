"""What `GPRegressor` does with a y of several columns: the intrinsic coregionalisation model."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score

from gmexp import DataError, ModelError, UnsupportedError
from gmexp.plugin import Labels, check_count, check_memory, warn
from gmexp.plugin.estimator import Description
from gmexp.plugin.latent import FixedNormals, label_gram

from ._gp import Declared, Regressor, factor
from ._inputs import Floats, check_length, read_floats, read_weights, spread
from ._matching import by_row
from ._starts import starting_kernels

NOISE_SHARES = (0.1, 0.7, 0.003)  # of y's variance, from which a noise that is not given starts
SHRINKAGE = 0.8  # of the columns' correlations, where the search starts
ABOVE_NOISE = 2.5  # times the median singular value, which those of pure noise seldom reach


def has_columns(y: Any) -> bool:
    """Whether `y` is a table of two columns or more."""
    if y is None or getattr(y, "ndim", None) == 1:
        return False
    shape = read_floats(y, "y").shape
    return len(shape) == 2 and shape[1] > 1


class SeveralOutputs(Regressor):
    """Outputs a and b have the covariance `output_covariance_[a, b] * kernel_(x, z)`.

    Each method leaves a y of one column to `Regressor`.
    """

    noise: Any
    normalize_y: bool
    output_covariance: Any = None
    output_rank: int | None = None
    y_mean_: Any
    y_scale_: Any
    _posterior: Any

    @property
    def output_covariance_(self) -> Any:
        """The (p, p) kernel between the outputs, in their units. It multiplies `kernel_`."""
        loadings = self._process.loadings * np.reshape(self.y_scale_, (-1, 1))
        return self._square(loadings @ loadings.T)

    @property
    def output_mean_(self) -> Any:
        """The (p,) prior means of the outputs, in their units."""
        means = self._process.mean * self.y_scale_ + self.y_mean_
        return pd.Series(means, self._names) if self._names else means

    @property
    def output_correlation_(self) -> Any:
        """The (p, p) correlations between the outputs' functions, which leave out their noise."""
        loadings = self._process.loadings
        loadings = loadings / np.linalg.norm(loadings, axis=1, keepdims=True).clip(1e-150)
        correlations = (loadings @ loadings.T).clip(-1, 1)
        np.fill_diagonal(correlations, 1)
        return self._square(correlations)

    @property
    def log_marginal_likelihood_(self) -> float:
        """log p(y | X) in y's units; with inducing points, a lower bound on it."""
        found = super().log_marginal_likelihood_
        return float(found + self._log_units_missing(self._posterior.data.y).sum())

    def predict_covariance(self, X: Any, *, joint: bool = False, noise: bool = True) -> Floats:
        """The covariance between several outputs at each row of `X`, as (n, p, p).

        With `joint` it is (n, p, n, p), between all rows too. It is that of new observations, or
        with `noise=False` that of the functions.
        """
        X = self._read(X)
        if not self._is_several:
            raise UnsupportedError("y has one column; use predict with return_std or return_cov")
        posterior, unit = self._posterior, self.y_scale_
        noises = np.diag(posterior.noise * bool(noise))
        with self._threads():
            if not joint:
                return (posterior.covariances(X) + noises) * np.outer(unit, unit)
            found = posterior.joint_covariance(X)
        found[range(len(X)), :, range(len(X))] += noises
        return found * np.outer(unit, unit)[:, None]

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[Floats, Floats]:
        """The ends of the central interval that holds a new y with probability `level`."""
        return self._named(super().predict_interval(X, level), X)

    def predict_latent(self, X: Any, return_cov: bool = False) -> tuple[Floats, Floats]:
        """The mean and variance of the function, without noise: each (n,), or (n, p).

        With `return_cov`, the second is the covariance between rows: (n, n), or (n, n, p).
        """
        return self._named(super().predict_latent(X, return_cov), X)

    def log_prob(self, X: Any, y: Any) -> Floats:
        """The log predictive density of each row, in y's units. Missing outputs are summed out."""
        found = super().log_prob(X, y)
        if not self._is_several:
            return found
        y = self._read_outputs(self._match_y(by_row(y, "y", X)), len(found))
        return found + self._log_units_missing(y)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R squared; of several outputs, its mean over those that have values."""
        if not self._is_several:
            return super().score(X, y, sample_weight)
        predicted, y = np.asarray(self.predict(X)), by_row(y, "y", X)
        truth = self._read_outputs(self._match_y(y), len(predicted))
        weights, scores = read_weights(sample_weight, X, y), []
        for column, guess in zip(truth.T, predicted.T, strict=True):
            if (seen := ~np.isnan(column)).sum() > 1:
                own = None if weights is None else weights[seen]
                scores.append(r2_score(column[seen], guess[seen], sample_weight=own))
        if not scores:
            raise DataError("R squared needs two values of an output, and no column of y has two")
        return float(np.mean(scores))

    def describe(self) -> Description:
        about = super().describe()
        if not (about.fitted and self._is_several):
            return about
        names = self._names or range(len(self.y_scale_))
        found = np.asarray(self.output_correlation_)
        pairs = sorted(combinations(range(len(found)), 2), key=lambda at: -abs(found[at]))
        shown = ", ".join(f"{found[a, b]:.2f} ({names[a]}, {names[b]})" for a, b in pairs[:3])
        summary = f"{about.summary}, {len(found)} outputs, strongest correlations {shown}"
        return replace(about, outputs=self._names or (), summary=summary)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        if state and self._is_several:  # their likelihood has no registered name
            state["process"]["likelihood"] = state["process"]["likelihood"].variance
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if isinstance(noises := state["process"]["likelihood"], np.ndarray | list):
            state = {**state, "process": {**state["process"], "likelihood": FixedNormals(noises)}}
        super().set_state(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def _is_several(self) -> bool:
        return isinstance(self._process.likelihood, FixedNormals)

    @property
    def _names(self) -> list[Any] | None:
        return getattr(self, "column_labels_", {}).get("y") if np.ndim(self.y_scale_) else None

    def _train(self, X: Floats, y: Any, offset: Floats) -> None:
        if has_columns(y):
            y = _with_gaps(y, len(X))
            counts = np.isfinite(y).sum(axis=0)
            name = self.column_labels_.get("y", range(len(counts)))[counts.argmin()]
            if not counts.min():
                raise DataError(f"y has no value in column {name!r}; drop that column")
            if counts.min() == 1 < counts.max():
                warn(f"y has one value in column {name!r}, so it is taken as constant", UserWarning)
            kept = ~np.isnan(y).all(axis=1)
            X, y, offset = X[kept], y[kept], offset[kept]
        elif any(self._option(name) is not None for name in ("output_covariance", "output_rank")):
            raise ModelError("output_covariance and output_rank are for a y of several columns")
        super()._train(X, y, offset)

    def _declare_outputs(self, X: Floats, y: Floats) -> Declared:
        columns, p = [column[~np.isnan(column)] for column in y.T], y.shape[1]
        check_memory(70 * p**2, f"a kernel between {p:,} outputs", "fit fewer columns at a time")
        means = np.array([c.mean() if np.ptp(c) else c[0] for c in columns])
        deviations = np.array([spread(c) for c in columns])
        self.y_mean_ = means * bool(self.normalize_y)
        self.y_scale_ = np.hypot(deviations, means - self.y_mean_)
        y, also = (y - self.y_mean_) / self.y_scale_, list[str]()
        if self.output_covariance is None:
            between, also = _correlations(y, self._rank(y)), ["loadings"]
        elif self.output_rank is None:
            between = self._read_covariance(p)
        else:
            raise ModelError("give output_covariance or output_rank, and not both")
        if self.normalize_y and np.isnan(y).any():  # means over different rows do not go together
            also.append("mean")
        noises = [share * (deviations / self.y_scale_) ** 2 for share in NOISE_SHARES]
        if self.noise is None:
            also.append("noise")
        else:
            noises = [(self._read_noises(p) / self.y_scale_**2).clip(1e-300)]
        level = float(1 / between.diagonal().mean()) if self.optimize else 1.0
        starts = [
            factor(FixedNormals(noise), np.zeros(p), self._function(kernel, between))
            for kernel in starting_kernels(self.kernel, X, level)
            for noise in noises
        ]
        return Declared(y, starts, tuple(also))

    def _rank(self, y: Floats) -> int:
        if self.output_rank is not None:
            return check_count(self.output_rank, "output_rank", 1)
        if y.shape[1] < len(y):
            return y.shape[1]
        # With as many functions as rows, the evidence grows without limit as the noises vanish.
        singular = np.linalg.svd(np.nan_to_num(y), compute_uv=False)
        return max(int(np.sum(singular > ABOVE_NOISE * np.median(singular))), 1)

    def _read_covariance(self, p: int) -> Floats:
        """`output_covariance`, for the standardised outputs."""
        given, names, unit = self.output_covariance, self._names, self.y_scale_
        try:
            if isinstance(given, pd.DataFrame) and names:
                given = given.loc[names, names]
            if np.shape(given) != (p, p):
                raise ValueError(f"its shape is {np.shape(given)}")
            return label_gram(np.asarray(given) / np.outer(unit, unit), Labels(range(p), "y"))
        except (KeyError, TypeError, ValueError, ModelError) as error:
            reason = str(error).replace("label_kernel", "it")
            raise ModelError(f"output_covariance does not suit y's {p} columns: {reason}") from None

    def _read_noises(self, p: int) -> Floats:
        given, names = self.noise, self._names
        if isinstance(given, Mapping | pd.Series):
            given = [given.get(name) for name in names or range(p)]
        noises = np.asarray(given, object)
        valid = all(isinstance(v, int | float | np.number) and 0 <= v < np.inf for v in noises.flat)
        if not valid or noises.shape not in ((), (p,)):
            raise ModelError(
                f"noise is {self.noise!r:.60}; for {p} outputs it must be None, a variance of zero "
                "or more, or one for each output (and not for each row)"
            )
        return noises.astype(float) * np.ones(p)

    def _read_outputs(self, y: Any, n_rows: int) -> Floats:
        if isinstance(y, pd.DataFrame) and self._names and y.columns.tolist() != self._names:
            raise DataError(f"y has the columns {y.columns.tolist()}, and not {self._names}")
        return self._process.likelihood.validate(_with_gaps(y, n_rows))

    def _predict_outputs(self, X: Any, return_std: bool, return_cov: bool) -> Any:
        if not (return_std or return_cov):
            points = self._read(X)
            with self._threads():
                return self._named([self._in_y(points, self._posterior.mode(points))], X)[0]
        mean, doubt = super().predict_latent(X, return_cov)
        noise = self._posterior.noise * self.y_scale_**2
        if return_cov:
            doubt[np.diag_indices(len(mean))] += noise
        return self._named((mean, doubt if return_cov else np.sqrt(doubt + noise)), X)

    def _log_units_missing(self, y: Floats) -> Floats:
        """What each row's log density must get back, where `Regressor` rescales every output."""
        return np.isnan(y).reshape(len(y), -1) @ np.log(np.ravel(self.y_scale_))

    def _named(self, tables: Any, X: Any) -> Any:
        """Each (n, p) table as a DataFrame with the index of `X`, if y was one."""
        if not self._names:
            return tables
        index = X.index if isinstance(X, pd.DataFrame) else None
        return tuple(pd.DataFrame(t, index, self._names) if t.ndim == 2 else t for t in tables)

    def _by_output(self, variances: Floats) -> Any:
        """Variances of the standardised outputs, in y's units and under its names."""
        values = variances * self.y_scale_**2
        return pd.Series(values, self._names) if self._names else values

    def _square(self, matrix: Floats) -> Any:
        return pd.DataFrame(matrix, self._names, self._names) if self._names else matrix


def _with_gaps(y: Any, n_rows: int) -> Floats:
    """Return `y` as (n_rows, p) floats, each finite or NaN."""
    numbers = np.array(read_floats(y, "y"), order="C")
    if numbers.ndim != 2:
        raise DataError(f"y has shape {numbers.shape}; give a column for each output")
    check_length(numbers, n_rows)
    if (huge := abs(numbers) >= 1e150).any():
        row, k = np.argwhere(huge)[0]
        place = f"row {row}, column {list(getattr(y, 'columns', range(k + 1)))[k]!r}"
        raise DataError(f"y contains {numbers[row, k]} ({place}); put NaN for a missing value")
    return numbers


def _correlations(y: Floats, rank: int) -> Floats:
    """A start of at most that rank, from the rows that each pair of standardised columns shares."""
    filled = np.nan_to_num(y)
    filled /= np.linalg.norm(filled, axis=0).clip(1e-150)
    start = SHRINKAGE * filled.T @ filled
    np.fill_diagonal(start, 1)
    if rank >= len(start):
        return start
    values, vectors = np.linalg.eigh(start + 0.05)  # which joins outputs that share no row
    root = vectors[:, -rank:] * np.sqrt(values[-rank:])
    return root @ root.T
