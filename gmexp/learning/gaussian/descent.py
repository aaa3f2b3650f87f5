"""Gaussian moment matching where there is no closed form, posed for the shared descent loop.

The search is in standard units about the data's mean, so that neither its path nor `tol` depends
on the data's scale or origin. Correlations make the problem ill-conditioned, so Newton's method is
the default.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve, pinvh
from scipy.sparse import coo_array, csr_array, diags_array, eye_array, hstack

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError
from gmexp._base.matrices import generalised_inverse
from gmexp._base.types import Floats
from gmexp.data.scatter import Scatter
from gmexp.inference.gaussian.engine import GaussianEngine
from gmexp.learning.objective import Penalty, check_optimizer
from gmexp.optimize.descent import LBFGS, Newton, minimize, truncated_newton
from gmexp.optimize.report import FitReport
from gmexp.potentials.gaussian_form import GaussianForm
from gmexp.priors import Normal
from gmexp.structure.conditionals import Conditionals

from .regression import SingularError, conditional_loss

MOST_DENSE = 2000  # parameters whose Hessian is formed from the whole covariance matrix
MOST_DIFFERENCED = 50  # weights whose Hessian is formed from gradients
MOST_RIDGES = 100  # rounds in the search for a positive definite start


@dataclass
class MomentMatching:
    """Fits a form to statistics: through an `engine`, or each variable given its `inputs`.

    A point of the search stands for `weights = basis @ point + base`. The parameters that it gives
    are `matrix @ point + offset`; those of `inputs` are at `places` among them.
    """

    form: GaussianForm
    scatter: Scatter
    prior: Normal | None
    engine: GaussianEngine | None
    inputs: Conditionals | None = None
    places: np.ndarray | None = None

    def __post_init__(self) -> None:
        form, n = self.form, len(self.scatter.mean)
        self.units = units = _units(self.scatter)
        self.target = self._standard(self.scatter)
        sizes = np.concatenate([units, units**2, units[form.ends[0]] * units[form.ends[1]]])
        standard = diags_array(sizes) @ _shift(form, self.scatter.mean)
        whole = (standard @ hstack([form.matrix, coo_array(form.offset[:, None])])).tocsr()
        following = _following(whole, n)
        whole = whole @ following
        curvature = whole[:, :-1].power(2).sum(axis=0)
        self.penalty = Penalty.of(self.prior, form.n_weights, self.scatter.weight)
        if self.prior is not None:
            self.stiffness = np.ones(form.n_weights) * self.penalty.precision
            curvature += following[:-1, :-1].power(2).T @ self.stiffness
        self.scales = np.where(curvature > 0, curvature, 1) ** -0.5
        self.matrix = whole[:, :-1] @ diags_array(self.scales)
        self.basis = following[:-1, :-1] @ diags_array(self.scales)
        self.offset, self.base = (m[:, [-1]].toarray()[:, 0] for m in (whole, following[:-1]))

    def fit(
        self, current: Floats, optimizer: str, tol: float, max_iter: int, title: str | None = "fit"
    ) -> tuple[Floats, FitReport]:
        """The weights, and a report of all the rows together. `current` may be NaN."""
        check_optimizer(optimizer)
        direction = LBFGS(memory=20) if optimizer == "lbfgs" else Newton(self._newton_step)
        start = self._start(current)
        point, report = minimize(
            self.objective, start, direction, tol=tol, max_iter=max_iter, title=title
        )
        if self.prior is None:
            self._refuse_unbounded(point)
        return self.basis @ point + self.base, report.scaled(self.scatter.weight)

    def objective(self, point: Floats, other: Scatter | None = None) -> tuple[float, Floats]:
        """The negative log posterior for each row, whose gradient vanishes as moments match."""
        target = self.target if other is None else self._standard(other)
        value, mismatch = self._loss(self.matrix @ point + self.offset, target)
        value, gradient = value + np.log(self.units).sum(), self.matrix.T @ mismatch
        if self.prior is None:
            return value, gradient
        penalty, pull = self.penalty(self.basis @ point + self.base)
        return value + penalty, gradient + self.basis.T @ pull

    def covariance(
        self, weights: Floats, slope: Callable[[Floats], Floats] | None = None
    ) -> tuple[Floats, bool]:
        """The pseudo-inverse of the rows' information, and whether it is a true inverse."""
        inverse, flat = generalised_inverse(self._hessian(self._point_of(weights), slope), 1e-9)
        return self.basis @ (self.basis @ inverse).T / self.scatter.weight, not flat.size

    def _point_of(self, weights: Floats) -> Floats:
        """`basis` is the scales, after adding some weights to others that add to none."""
        away = weights - self.base
        return (2 * away - self.basis @ (away / self.scales)) / self.scales

    def _hessian(self, point: Floats, slope: Callable[[Floats], Floats] | None = None) -> Floats:
        """The objective's Hessian; or the Jacobian of `slope`, which is another gradient."""
        if slope is None and self._has_dense_fisher:
            hessian = self.matrix.T @ (self.matrix.T @ self._fisher(point)).T
            if self.prior is not None:
                hessian += (self.basis.T @ diags_array(self.stiffness) @ self.basis).toarray()
            return hessian
        bend = _differences(slope or self._slope, point)
        hessian = np.reshape([bend(axis) for axis in np.eye(len(point))], (len(point),) * 2)
        return (hessian + hessian.T) / 2

    def _standard(self, scatter: Scatter) -> Scatter:
        units, (rows, columns) = self.units, scatter.pairs
        correlations = scatter.products / scatter.weight / units[rows] / units[columns]
        return Scatter(1.0, (scatter.mean - self.scatter.mean) / units, correlations, scatter.pairs)

    def _loss(self, natural: Floats, target: Scatter) -> tuple[float, Floats]:
        if self.inputs is not None:
            places = np.arange(len(natural)) if self.places is None else self.places
            value, slopes = conditional_loss(self.inputs, natural[places], target)
            return value, np.bincount(places, slopes, len(natural)).astype(np.float64)
        assert self.engine is not None
        engine = self.engine.at(natural)
        g, mu = engine.moments()
        if g == np.inf or engine.unconverged:
            return np.inf, np.zeros(len(natural))
        observed = np.append(target.mean, target.about(0))
        return g - float(natural @ observed), mu - observed

    def _slope(self, point: Floats) -> Floats:
        value, gradient = self.objective(point)
        return gradient if value < np.inf else gradient * np.nan

    @cached_property
    def _has_dense_fisher(self) -> bool:
        exact = self.engine is not None and self.engine.method == "exact"
        return exact and max(self.matrix.shape) <= MOST_DENSE

    def _fisher(self, point: Floats) -> Floats:
        """The covariance of the statistics, by Isserlis' theorem, with 1 as one more variable."""
        assert self.engine is not None
        n, solution = len(self.units), self.engine.at(self.matrix @ point + self.offset).prior
        mean = np.append(solution.offsets, 1)
        raw = np.outer(mean, mean)
        raw[:n, :n] += solution.joint(list(range(n)))
        a = np.append(np.arange(n), self.scatter.pairs[0])
        b = np.append(np.full(n, n), self.scatter.pairs[1])
        crossed = raw[a][:, b]
        fisher = raw[a][:, a] * raw[b][:, b] + crossed * crossed.T
        return fisher - np.outer(2 * mean[a] * mean[b], mean[a] * mean[b])

    def _newton_step(self, point: Floats, gradient: Floats) -> Floats:
        if not gradient.any():
            return gradient
        if not (self._has_dense_fisher or len(point) <= MOST_DIFFERENCED):
            return truncated_newton(_differences(self._slope, point), gradient)
        hessian = self._hessian(point)
        sizes = np.diag(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
        for ridge in (1e-15, 1e-12, 1e-9, 1e-6, 1e-3):  # features may be redundant
            try:
                return cho_solve(cho_factor(hessian + ridge * sizes), gradient)
            except np.linalg.LinAlgError:
                continue
        return gradient

    def _start(self, current: Floats) -> Floats:
        """The better of the current weights, and those nearest to independent variables."""
        from scipy.sparse.linalg import lsqr

        n, independent = len(self.units), np.zeros(len(self.offset))
        independent[n : 2 * n] = -0.5
        nearest = lsqr(self.matrix, independent - self.offset, atol=1e-10, btol=1e-10)[0]
        points = [nearest] if np.isnan(current).any() else [self._point_of(current), nearest]
        values = [self.objective(point)[0] for point in points]
        if min(values) < np.inf:
            return points[np.argmin(values)]
        return self._enter_domain(nearest, independent)

    def _enter_domain(self, point: Floats, independent: Floats) -> Floats:
        """Find a positive definite start: add a ridge to the precision, and shrink it to 0."""
        ridged, pairs = copy(self), self.target.pairs
        ridged.prior = None

        def is_definite_with(ridge: float) -> bool:
            ridged.offset = self.offset + ridge * independent
            # A target of this precision draws the weights a few ridges inside the domain.
            aim = 4 * len(self.units) * ridge
            ridged.target = replace(self.target, products=(pairs[0] == pairs[1]) / aim)
            return ridged.objective(point)[0] < np.inf

        ridge = next(filter(is_definite_with, 4.0 ** np.arange(200)), None)
        for _ in range(MOST_RIDGES):
            if ridge is None:
                break
            step = Newton(ridged._newton_step)
            point = minimize(ridged.objective, point, step, tol=0, max_iter=5, title=None)[0]
            if self.objective(point)[0] < np.inf:
                return point
            ridge = next(filter(is_definite_with, ridge * (1 - 0.5 ** np.arange(1, 20))), None)
        raise ModelError("no weights were found at which the precision is positive definite")

    def _refuse_unbounded(self, point: Floats) -> None:
        """Raise SingularError if a variance is collapsing, which a small gradient can hide."""
        n = len(self.units)
        precisions = -2 * (self.matrix @ point + self.offset)[n : 2 * n]
        if precisions.max(initial=0) > 1e5 and point @ self.objective(point)[1] < -0.1:
            raise SingularError(
                f"{self.form.names[precisions.argmax()]!r} is collinear with the variables "
                "around it, or there are too few rows for them"
            )


def _units(scatter: Scatter) -> Floats:
    """The standard deviations, with a pooled one for each variable that is constant."""
    variances = scatter.products[: len(scatter.mean)] / scatter.weight
    if variances.all():
        return np.sqrt(variances)
    pooled = variances.mean() or scatter.mean.var() or 1.0
    return np.sqrt(np.where(variances > 0, variances, pooled))


def _shift(form: GaussianForm, mean: Floats) -> csr_array:
    """From natural parameters to those of the offsets from `mean`."""
    n, size, (first, second) = len(mean), len(form.offset), form.ends
    every, crossed = np.arange(n), np.arange(2 * n, size)
    parts = [(every, n + every, 2 * mean), (second, crossed, mean[first])]
    if form.conditionals is None:
        parts.append((first, crossed, mean[second]))
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return (eye_array(size) + coo_array((values, (rows, columns)), (size, size))).tocsr()


def _following(whole: csr_array, n: int) -> csr_array:
    """A change of weights, after which those of the fields alone keep the mean where it is."""
    size, fields = whole.shape[1], whole[:n]
    alone = np.flatnonzero(abs(whole[n:, :-1]).sum(axis=0) == 0)
    gram = (fields[:, alone].T @ fields[:, alone]).tocsr()
    units = diags_array(np.where(gram.diagonal() > 0, gram.diagonal(), 1) ** -0.5)
    inverse = units @ units
    if np.count_nonzero(gram.diagonal()) < gram.nnz and len(alone) <= MOST_DENSE:
        inverse = units @ csr_array(pinvh((units @ gram @ units).toarray())) @ units
    moves = (inverse @ (fields[:, alone].T @ fields)).tocoo()
    kept = ~np.isin(moves.col, alone)
    cells = alone[moves.row[kept]], moves.col[kept]
    return (eye_array(size) - coo_array((moves.data[kept], cells), (size, size))).tocsr()


def _differences(slope: Callable[[Floats], Floats], point: Floats) -> Callable[[Floats], Floats]:
    """The Hessian times a vector. The step is short in the Hessian's own norm, which is probed."""
    here = slope(point)

    def bend(vector: Floats) -> Floats:
        length = np.linalg.norm(vector)
        for probe in 10.0 ** np.arange(-6, -16, -3) / length:
            curvature = vector @ (slope(point + probe * vector) - here) / probe
            size = 1e-4 / np.sqrt(max(curvature, 1e-10 * length**2))
            if np.isfinite(size):
                bent = (slope(point + size * vector) - slope(point - size * vector)) / (2 * size)
                if np.isfinite(bent).all():
                    return bent
        return vector

    return bend
