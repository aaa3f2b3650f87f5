"""Priors of one variable's precision: alone, or with its mean or its regression on others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import lgamma, log
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import cholesky, qr, solve_triangular
from scipy.special import gammaincinv, stdtrit

from gmexp._base.checks import as_numbers, check_level
from gmexp._base.errors import DataError, ModelError, warn
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.alignment import aligned
from gmexp.data.scatter import Scatter
from gmexp.data.states.tables import arranged, axes_of, has_labels

from ._prior import (
    BY_POSITION,
    Labelled,
    Prior,
    as_rows,
    distributions,
    generator_for,
    square,
    summarize,
)


@dataclass(frozen=True, eq=False)
class Gamma(Prior):
    """The precision has shape `alpha` and rate `beta`. The mean is known to be `location`."""

    alpha: float = 1.0
    beta: float = 1.0
    location: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        self._keep("alpha")
        self._keep("beta")
        self._keep("location", positive=False)

    def update(self, data: ArrayLike) -> "Gamma":
        """The posterior, given numbers."""
        seen = summarize(data, 1)
        squares = seen.about(self.location).item()
        return replace(self, alpha=self.alpha + seen.weight / 2, beta=self.beta + squares / 2)

    def log_marginal_likelihood(self, data: ArrayLike) -> float:
        """The log-density of the data, with the precision integrated out."""
        return self.update(data)._log_normalizer - self._log_normalizer

    def mean(self) -> float:
        """The mean of the precision."""
        return self.alpha / self.beta

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The ends of the precision's central credible interval."""
        low, high = gammaincinv(self.alpha, check_level(level)) / self.beta
        return float(low), float(high)

    def predictive(self) -> Any:
        """The next observation's distribution: a frozen `scipy.stats` Student's t."""
        return distributions().t(2 * self.alpha, self.location, self.mean() ** -0.5)

    def sample(self, n: int = 1, *, seed: Seed = None) -> Floats:
        """Draws of the precision."""
        return generator_for(n, seed).gamma(self.alpha, 1 / self.beta, n)

    @property
    def _log_normalizer(self) -> float:
        """With the data's own factor, which `alpha` counts."""
        return lgamma(self.alpha) - self.alpha * (log(self.beta) + LOG_TWO_PI)


@dataclass(frozen=True, eq=False)
class NormalGamma(Labelled):
    """`precision ~ Gamma(alpha, beta)`, and `mean ~ N(location, 1 / (strength * precision))`.

    With `inputs` the mean is a regression, whose coefficients are the intercept and then a weight
    for each input. `location` is then a vector, or the intercept's with zero for the weights;
    and `strength` may be a matrix. Inputs that came with labels go by them from then on.
    A pandas `location` or `strength` names the inputs, and its one other label is the intercept's.
    """

    location: Any = 0.0
    strength: Any = 0.01
    alpha: float = 1.0
    beta: float = 1.0
    # The triangular root of `strength`. An update keeps it, as squaring it loses half the digits.
    _root: Any = field(default=None, kw_only=True, repr=False, compare=False)
    # The labels of a pandas `location` or `strength`, until inputs show which is the intercept's.
    _terms: tuple[Label, ...] = field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("location", "strength"):
            if has_labels(given := getattr(self, name)):
                object.__setattr__(self, "_terms", self._terms or tuple(given.index))
                terms = [self._terms] * given.ndim
                found = arranged(as_numbers(given, name), axes_of(given), terms)
                object.__setattr__(self, name, given if found is None else found)
        self._keep("location", 1, positive=False)
        self._keep("alpha")
        self._keep("beta")
        if self._root is not None and _is_root(self._root, self.strength):
            self._keep("strength", 2, positive=False)
            self._keep("_root", 2, positive=False)
        else:
            self._keep_matrix("strength")
            object.__setattr__(self, "_root", None)
        self._size("location", "strength")

    @property
    def precision(self) -> Gamma:
        """The precision's own distribution."""
        return Gamma(self.alpha, self.beta)

    def update(self, data: ArrayLike | Scatter, inputs: ArrayLike | None = None) -> "NormalGamma":
        """The posterior, given numbers and, for a regression, a row of `inputs` for each."""
        if self._terms and (names := _names(inputs)):
            return self._with_inputs(names).update(data, inputs)
        inputs, labels = self._aligned(inputs)
        seen = self._summarize(data, inputs)
        size = len(seen.mean)
        location, root = self._arrays(size)
        triangle = least_squares_triangle(summary_rows(seen), location, root)
        root = triangle[:-1, :-1]
        location = solve_triangular(root, triangle[:-1, -1])
        alpha, beta = self.alpha + seen.weight / 2, self.beta + triangle[-1, -1] ** 2 / 2
        if size == 1 and self._n_coefficients is None:
            return NormalGamma(location.item(), self.strength + seen.weight, alpha, beta)
        return NormalGamma(
            location, root.T @ root, alpha, beta, _root=root, _labels=labels, _terms=self._terms
        )

    def log_marginal_likelihood(
        self, data: ArrayLike | Scatter, inputs: ArrayLike | None = None
    ) -> float:
        """The log-density of the data given the inputs, with the parameters integrated out."""
        if self._terms and (names := _names(inputs)):
            return self._with_inputs(names).log_marginal_likelihood(data, inputs)
        seen = self._summarize(data, inputs)
        size = len(seen.mean)
        return self.update(seen)._log_normalizer(size) - self._log_normalizer(size)

    def mean(self) -> tuple[Floats | float, float]:
        """The means of the coefficients and of the precision."""
        return self._shaped(self._arrays()[0]), self.precision.mean()

    def interval(self, level: float = 0.95) -> tuple[Floats | float, Floats | float]:
        """The ends of each coefficient's central credible interval."""
        location, root = self._arrays()
        scale = np.sqrt(self._leverage(root, np.eye(len(root))) / self.precision.mean())
        low, high = (location + scale * stdtrit(2 * self.alpha, p) for p in check_level(level))
        return self._shaped(low), self._shaped(high)

    def predictive(self, inputs: ArrayLike | None = None) -> Any:
        """A frozen `scipy.stats` Student's t: of the next observation, or one for each row."""
        if self._terms and (names := _names(inputs)):
            return self._with_inputs(names).predictive(inputs)
        design = self._design(inputs, 1)
        location, root = self._arrays(design.shape[1])
        centre = design @ location
        scale = np.sqrt((1 + self._leverage(root, design)) / self.precision.mean())
        if inputs is None or (np.ndim(inputs) < 2 and len(design) == 1):
            centre, scale = centre[0], scale[0]
        return distributions().t(2 * self.alpha, centre, scale)

    def sample(self, n: int = 1, *, seed: Seed = None) -> tuple[Floats, Floats]:
        """Draws of the coefficients and of the precision, along a new first axis."""
        location, root = self._arrays()
        rng = generator_for(n, seed, 2 * len(root) + 1)
        precision = self.precision.sample(n, seed=rng)
        noise = solve_triangular(root, rng.standard_normal((len(root), n))) / np.sqrt(precision)
        return self._shaped(location + noise.T), precision

    @property
    def _n_coefficients(self) -> int | None:
        return self._size("location", "strength")

    def _on(self, inputs: tuple[Label, ...]) -> "NormalGamma":
        """The same prior, with a coefficient for each of these inputs in their order."""
        if self._terms:
            return self._with_inputs(inputs)._on(inputs)
        self._arrays(len(inputs) + 1)  # checks the number of inputs
        return self._reordered(np.argsort([-1, *self._order(inputs, ModelError)]), inputs)

    def _with_inputs(self, names: Sequence[Label]) -> "NormalGamma":
        """The same prior, with the one term that is not among these inputs as its intercept."""
        inputs = [term for term in self._terms if term in names]
        others = [term for term in self._terms if term not in names]
        if len(others) == 1:
            order = [self._terms.index(term) for term in others + inputs]
            return self._reordered(np.array(order), tuple(inputs))
        if list(names) != list(range(len(names))):
            warn(BY_POSITION.format("this NormalGamma", "its inputs"), UserWarning)
        return replace(self, _terms=())

    def _reordered(self, order: np.ndarray, inputs: tuple[Label, ...]) -> "NormalGamma":
        location, root = self._arrays(len(order))
        if (np.diff(order) > 0).all():
            return replace(self, location=location, _labels=inputs, _terms=())
        root = qr(root[:, order], mode="r")[0]
        moved = location[order], root.T @ root, self.alpha, self.beta
        return NormalGamma(*moved, _root=root, _labels=inputs)

    def _shaped(self, coefficients: Floats) -> Any:
        return coefficients if self._n_coefficients else coefficients.T[0]

    def _arrays(self, size: int | None = None) -> tuple[Floats, Floats]:
        """`location` and the root of `strength`, for this many coefficients."""
        size, own = size or self._n_coefficients or 1, self._n_coefficients
        if own not in (None, size):
            raise DataError(f"this NormalGamma takes {own - 1} inputs, not {size - 1}")
        location = self.location if np.ndim(self.location) else self.location * np.eye(size)[0]
        if self._root is not None:
            return location, self._root
        return location, cholesky(square(self.strength, size))

    def _log_normalizer(self, size: int) -> float:
        log_root = np.log(abs(self._arrays(size)[1].diagonal())).sum()
        return float(self.precision._log_normalizer - log_root)

    def _design(self, inputs: ArrayLike | None, n_rows: int) -> Floats:
        """Ones, then the inputs."""
        if inputs is None:
            return np.ones((n_rows, 1))
        size = self._n_coefficients
        rows = as_rows(self._aligned(inputs)[0], size - 1 if size else None, "inputs")
        return np.column_stack([np.ones(len(rows)), rows])

    def _summarize(self, data: ArrayLike | Scatter, inputs: ArrayLike | None) -> Scatter:
        """Of the inputs, then the variable."""
        if isinstance(data, Scatter):
            return data
        inputs = self._aligned(inputs)[0]
        column = as_rows(aligned(data, inputs, "the observations"), 1)
        design = self._design(inputs, len(column))
        if len(design) != len(column):
            raise DataError(f"the data has {len(column)} rows, and inputs has {len(design)}")
        rows = np.column_stack([design[:, 1:], column])
        return summarize(np.where(np.isnan(column), np.nan, rows), None)

    @staticmethod
    def _leverage(root: Floats, design: Floats) -> Floats:
        """`u.strength^-1 u` for each row."""
        return np.sum(solve_triangular(root, design.T, trans="T", check_finite=False) ** 2, axis=0)


def summary_rows(seen: Scatter) -> Floats:
    """Rows of ones, inputs and the variable, on which least squares is as on the data."""
    rows = np.zeros((len(seen.mean) + 1,) * 2)
    rows[0] = seen.weight**0.5 * np.append(1, seen.mean)
    rows[1:, 1:] = _rows_with_products(seen.products)
    return rows


def least_squares_triangle(rows: Floats, location: Floats, root: Floats) -> Floats:
    """The R factor of those rows, together with rows that stand for a normal prior."""
    both = np.vstack([rows, np.column_stack([root, root @ location])])
    return qr(both, mode="r")[0][: len(location) + 1]


def _names(inputs: Any) -> list[Label]:
    """The names of the inputs; none if they have no labels."""
    return list(inputs.keys()) if isinstance(inputs, pd.DataFrame | Mapping) else []


def _rows_with_products(products: Floats) -> Floats:
    """A root of a matrix that may be singular, found in units in which its diagonal is one."""
    units = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    values, vectors = np.linalg.eigh(products / units / units[:, None])
    values[values < 1e-15] = 0
    return np.sqrt(values)[:, None] * vectors.T * units * (products.diagonal() > 0)


def _is_root(root: Any, strength: Any) -> bool:
    """False after `dataclasses.replace` has changed `strength`."""
    if np.ndim(root) != 2 or np.shape(root) != np.shape(strength):
        return False
    sizes = np.linalg.norm(root, axis=0)
    return bool((abs(np.transpose(root) @ root - strength) <= 1e-14 * np.outer(sizes, sizes)).all())
