"""Normal observations: of known variance, of free variance, and vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gmexp._base.checks import check_count, check_positive
from gmexp._base.matrices import LOG_TWO_PI, inverse, log_det
from gmexp._base.types import Floats

from ._base import FREE, Likelihood

COLLAPSE = 1e-12  # the least variance, as a share of the raw moment, that rounding can tell from 0


class FixedNormal(Likelihood):
    """A known variance. The statistic is `y / variance`, so the natural parameter is the mean."""

    variance: float = 1.0

    def __post_init__(self) -> None:
        check_positive(self, "variance")

    def statistics(self, y: Floats) -> Floats:
        return y[:, None] / self.variance

    def log_base(self, y: Floats) -> Floats:
        return -(y**2 / self.variance + np.log(self.variance) + LOG_TWO_PI) / 2

    def log_partition(self, theta: Floats) -> tuple[Floats, Floats]:
        return theta[:, 0] ** 2 / (2 * self.variance), theta / self.variance

    def hessian(self, theta: Floats) -> Floats:
        return np.full((len(theta), 1, 1), 1 / self.variance)

    def sample(self, theta: Floats, rng: np.random.Generator) -> Any:
        return rng.normal(theta[:, 0], np.sqrt(self.variance))

    def fit_moments(self, mu: Floats) -> Floats:
        return mu * self.variance


class FreeNormal(Likelihood):
    """Information form, with precision J and h = J mean.

    The statistics are y, its squares, and the product of each pair i < j. Their parameters are
    h, -J_ii / 2 and -J_ij.
    """

    @property
    def _size(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def _pairs(self) -> Any:
        return np.hstack([np.diag_indices(self._size), np.triu_indices(self._size, 1)])

    @property
    def bounds(self) -> Sequence[tuple[float, float]]:
        d = self._size
        return [FREE] * d + [(-np.inf, 0)] * d + [FREE] * (d * (d - 1) // 2)

    def information(self, theta: Floats) -> tuple[Floats, Floats]:
        """h, as (..., d), and J, as (..., d, d)."""
        d, (i, j) = self._size, self._pairs
        upper = np.zeros((*theta.shape[:-1], d, d))
        upper[..., i, j] = -theta[..., d:]
        return theta[..., :d], upper + upper.mT

    def from_information(self, h: Floats, precision: Floats) -> Floats:
        """Undo `information`."""
        i, j = self._pairs
        return np.concatenate([h, -precision[..., i, j] / (1 + (i == j))], axis=-1)

    def contains(self, theta: Floats) -> Any:
        inside = super().contains(theta)
        if self._size == 1:
            return inside
        precision = self.information(np.where(inside[..., None], theta, self.start))[1]
        unit = np.einsum("...aa->...a", precision) ** -0.5
        least = np.linalg.eigvalsh(unit[..., None] * precision * unit[..., None, :])[..., 0]
        return inside & (least > 1e-14)

    def statistics(self, y: Floats) -> Floats:
        y, (i, j) = y.reshape(len(y), self._size), self._pairs
        return np.hstack([y, y[:, i] * y[:, j]])

    def log_partition(self, theta: Floats) -> tuple[Floats, Floats]:
        (mean, covariance), (i, j) = self.moments(theta), self._pairs
        volume = self._size * LOG_TWO_PI + log_det(covariance)
        g = (np.vecdot(mean, theta[:, : self._size]) + volume) / 2
        return g, np.hstack([mean, covariance[:, i, j] + mean[:, i] * mean[:, j]])

    def hessian(self, theta: Floats) -> Floats:
        # A statistic is linear in y - mean, plus a product of two of its entries (Isserlis).
        (mean, covariance), (i, j) = self.moments(theta), self._pairs
        linear, d = self._jacobian(mean), self._size
        hessian = linear @ covariance @ linear.mT
        first, second = covariance[:, i], covariance[:, j]
        hessian[:, d:, d:] += first[..., i] * second[..., j] + first[..., j] * second[..., i]
        return hessian

    def skew(self, theta: Floats, covariance: Floats) -> Floats:
        # The gradients in the mean and covariance of y, taken to theta by the chain rule.
        (mean, spread), (i, j), d = self.moments(theta), self._pairs, self._size
        linear = self._jacobian(mean)
        forms = -self.information(np.eye(theta.shape[1]))[1]  # each statistic's second derivative
        in_mean = 2 * np.einsum("nak,akl->nl", covariance @ linear @ spread, forms)
        mixed = np.einsum("nab,bkl->nakl", covariance, forms)
        in_spread = linear.mT @ covariance @ linear + (forms @ spread[:, None] @ mixed).sum(axis=1)
        in_h = np.einsum("nkl,nl->nk", spread, in_mean)
        pairs = spread @ in_spread @ spread + in_h[:, :, None] * mean[:, None, :]
        return np.hstack([in_h.reshape(-1, d), pairs[:, i, j] + pairs[:, j, i]])

    def sample(self, theta: Floats, rng: np.random.Generator) -> Any:
        mean, covariance = self.moments(theta)
        root = np.linalg.cholesky(covariance) if self._size > 1 else np.sqrt(covariance)
        noise = np.einsum("nab,nb->na", root, rng.standard_normal(mean.shape))
        return (mean + noise).reshape(len(theta), *self.shape)

    def fit_moments(self, mu: Floats) -> Floats:
        d, (i, j) = self._size, self._pairs
        mean, covariance = mu[:, :d], np.empty((len(mu), d, d))
        covariance[:, i, j] = covariance[:, j, i] = mu[:, d:] - mean[:, i] * mean[:, j]
        covariance += np.maximum(COLLAPSE * mu[:, d : 2 * d, None], 1e-100) * np.eye(d)
        precision = inverse(covariance)
        return self.from_information(np.einsum("nab,nb->na", precision, mean), precision)

    def moments(self, theta: Floats) -> tuple[Floats, Floats]:
        """The (n, d) means and the (n, d, d) covariances."""
        h, precision = self.information(theta)
        covariance = inverse(precision)
        return np.einsum("nab,nb->na", covariance, h), covariance

    def _jacobian(self, y: Floats) -> Floats:
        """Of the statistics, as (n, p, d)."""
        eye, (i, j) = np.eye(self._size), self._pairs
        products = y[:, i, None] * eye[j] + y[:, j, None] * eye[i]
        return np.concatenate([np.broadcast_to(eye, (len(y), *eye.shape)), products], axis=1)


class Normal(FreeNormal):
    """Free mean m and variance v. The statistics are (y, y**2), and theta is (m / v, -1 / 2v)."""


class MultivariateNormal(FreeNormal):
    """A vector of `n_dims`. theta is h, each -J_ii / 2, and -J_ij for i < j, for precision J."""

    n_dims: int = 2

    def __post_init__(self) -> None:
        check_count(self.n_dims, f"{type(self).__name__}'s n_dims", 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n_dims,)
