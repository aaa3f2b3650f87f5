"""Stationary kernels. A vector `lengthscale` has an entry for each column (ARD)."""

from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from gmexp._base.errors import ModelError
from gmexp._base.types import Floats
from gmexp._core.kernels import gram as compiled

from ._base import Kernel, Slopes
from ._dot import products, scale_columns

WIDE = 20  # columns from which a matrix product finds distances faster than differences do
ORDERS = {0.5: 1, 1.5: 3, 2.5: 5, np.inf: 0}  # nu, as the compiled loops name it


def squared_distances(X: Floats, Z: Floats) -> Floats:
    """(n, m), from C-ordered points of one width. Equal points are exactly 0 apart."""
    if not isinstance(X, np.ndarray):
        sizes = (X * X).sum(axis=1)[:, None] + (Z * Z).sum(axis=1)
        out = np.ascontiguousarray(sizes - 2 * products(X, Z))
        out[out < 1e-13 * sizes] = 0  # what is left of equal points is rounding
    elif X.shape[1] < WIDE:
        out = np.empty((len(X), len(Z)))
        compiled.distances(X, np.ascontiguousarray(Z.T), out)
    else:
        out = X @ Z.T
        compiled.distances_from_products(X, Z, np.vecdot(X, X), np.vecdot(Z, Z), out)
    return out


class _Stationary(Kernel):
    lengthscale: Any = 1.0
    variance: float = 1.0
    hyperparameters: ClassVar[tuple[str, ...]] = ("lengthscale", "variance")

    def diagonal(self, X: Floats) -> Floats:
        return np.full(X.shape[0], float(self.variance))

    def diag_adjoint(self, X: Floats, weights: Floats) -> Floats:
        return self.adjoint(X[:1], X[:1], [[weights.sum()]])


class _Radial(_Stationary):
    """A Matern function of the distance, after `_embed` has mapped the points."""

    reads = "sparse"

    @property
    def _order(self) -> int:
        return ORDERS[np.inf]

    def _embed(self, X: Floats, Z: Floats) -> tuple[Floats, Floats]:
        if not isinstance(X, np.ndarray) and scipy.sparse.issparse(X):
            factors = np.divide(1, self.lengthscale)
            return scale_columns(X, factors), scale_columns(Z, factors)
        return _scaled(X, Z, self.lengthscale)

    def gram(self, X: Floats, Z: Floats) -> Floats:
        out = squared_distances(*self._embed(X, Z))
        compiled.matern(out, self._order, self.variance)
        return out

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        U, V = self._embed(X, Z)
        total, in_u, in_v = self._embedded_slopes(U, V, weights)
        stretch = -np.einsum("ik,ik->k", U, in_u) - np.einsum("jk,jk->k", V, in_v)
        return {"lengthscale": stretch, "variance": total, "Z": in_v / self.lengthscale}

    def _embedded_slopes(self, U: Floats, V: Floats, weights: Floats) -> tuple[Any, Floats, Floats]:
        """`sum(weights * k)`, and its gradients in U and V, which sum the pairs' differences."""
        if weights.shape != (len(U), len(V)):
            raise ModelError(f"weights has shape {weights.shape}, for {len(U)} by {len(V)} points")
        pull, total = self._pull(squared_distances(U, V), weights)
        in_u = pull @ V - (pull @ np.ones(len(V)))[:, None] * U
        in_v = (U.T @ pull).T - (np.ones(len(U)) @ pull)[:, None] * V
        return self.variance * total, self.variance * in_u, self.variance * in_v

    def _pull(self, squared: Floats, weights: Floats) -> tuple[Floats, float]:
        """`-weights * k'(r) / r` and `sum(weights * k)`, for a variance of 1."""
        totals = np.zeros(squared.shape[1])
        compiled.matern_slopes(squared, np.ascontiguousarray(weights), self._order, totals)
        return squared, totals.sum()


class RBF(_Radial):
    """k = variance * exp(-r**2 / 2), where r is the distance in lengthscales."""


class Laplace(_Radial):
    """k = variance * exp(-r), where r is the Euclidean distance in lengthscales."""

    @property
    def _order(self) -> int:
        return ORDERS[0.5]


class Matern(_Radial):
    """Functions with `nu - 1/2` derivatives. `nu` is 0.5 (Laplace), 1.5, 2.5 or inf (RBF)."""

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.iterable(self.nu) or self.nu not in ORDERS:
            raise ModelError(f"Matern's nu is {self.nu!r}; it must be 0.5, 1.5, 2.5 or inf")

    @property
    def _order(self) -> int:
        return ORDERS[self.nu]


class RationalQuadratic(_Radial):
    """k = variance * (1 + r**2 / (2 alpha)) ** -alpha: a mixture of RBFs of many lengthscales."""

    alpha: float = 1.0
    hyperparameters = ("lengthscale", "variance", "alpha")

    def gram(self, X: Floats, Z: Floats) -> Floats:
        squared = squared_distances(*self._embed(X, Z))
        return self.variance * np.exp(-self.alpha * np.log1p(squared / (2 * self.alpha)))

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        rise = squared_distances(*self._embed(X, Z)) / (2 * self.alpha)
        logs = np.log1p(rise)
        in_alpha = np.vdot(weights * np.exp(-self.alpha * logs), rise / (1 + rise) - logs)
        return {**super().gradient(X, Z, weights), "alpha": self.variance * self.alpha * in_alpha}

    def _pull(self, squared: Floats, weights: Floats) -> tuple[Floats, float]:
        rise = squared / (2 * self.alpha)
        terms = weights * np.exp(-self.alpha * np.log1p(rise))
        return terms / (1 + rise), terms.sum()


class Periodic(_Radial):
    """k = variance * exp(-2 sum(sin(pi (x - z) / period)**2 / lengthscale**2)).

    That is the RBF kernel, with each column wrapped round a circle of its own.
    """

    period: Any = 1.0
    hyperparameters = ("lengthscale", "variance", "period")
    per_column = ("lengthscale", "period")
    reads = "numbers"

    def _angles(self, X: Floats, Z: Floats) -> tuple[Floats, Floats]:
        return _scaled(X, Z, np.divide(self.period, 2 * np.pi))

    def _embed(self, X: Floats, Z: Floats) -> tuple[Floats, Floats]:
        # Viewed as floats, a complex column is its cosine beside its sine.
        U, V = ((np.exp(1j * a) / self.lengthscale).view(np.float64) for a in self._angles(X, Z))
        return U, V

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        U, V = self._embed(X, Z)
        total, in_u, in_v = self._embedded_slopes(U, V, weights)
        # The real part is the slope along the radius, and the imaginary part round the circle.
        at_x, at_z = (p.view(complex).conj() * s.view(complex) for p, s in ((U, in_u), (V, in_v)))
        x_angles, z_angles = self._angles(X, Z)
        return {
            "lengthscale": -at_x.real.sum(axis=0) - at_z.real.sum(axis=0),
            "variance": total,
            "period": -(at_x.imag * x_angles).sum(axis=0) - (at_z.imag * z_angles).sum(axis=0),
            "Z": at_z.imag * 2 * np.pi / self.period,
        }


class BSpline(_Stationary):
    """k = variance * prod(B3((x - z) / lengthscale) / B3(0)): zero beyond two lengthscales."""

    def gram(self, X: Floats, Z: Floats) -> Floats:
        U, V = _scaled(X, Z, self.lengthscale)
        out = np.full((len(U), len(V)), float(self.variance))
        compiled.spline(U, np.ascontiguousarray(V.T), out)
        return out

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        U, V = _scaled(X, Z, self.lengthscale)
        terms = self.gram(X, Z)
        terms *= weights
        shift, stretch = np.zeros((2, *V.T.shape))
        compiled.spline_slopes(U, np.ascontiguousarray(V.T), terms, shift, stretch)
        in_z = shift.T / self.lengthscale
        return {"lengthscale": stretch.sum(axis=1), "variance": terms.sum(), "Z": in_z}


def _scaled(X: Floats, Z: Floats, unit: Any) -> tuple[Floats, Floats]:
    """Both sets of points from an origin among them, so that a far origin costs no digits."""
    origin, unit = Z[0], np.asarray(unit)
    U = np.ascontiguousarray((X - origin) / unit, np.float64)
    V = np.ascontiguousarray((Z - origin) / unit, np.float64)
    if U.shape[1:] != V.shape[1:]:
        raise ModelError(f"X has shape {X.shape}, and Z has shape {Z.shape}")
    return U, V
