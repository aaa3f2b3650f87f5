"""What a normal belief about natural parameters says of the next observation.

The belief is cut to the likelihood's domain and replaced by fixed weighted nodes. So means,
deviations, densities and intervals all come from one mixture, whatever else is in the batch.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri, roots_hermitenorm, roots_legendre, softmax

from gmexp._base.caching import cached_property
from gmexp._base.matrices import LOG_TWO_PI, inverse, log_det, square_root
from gmexp._base.memory import check_rows
from gmexp._base.types import Floats
from gmexp.likelihoods import FixedNormal, FixedNormals, FreeNormal, Likelihood
from gmexp.likelihoods.moments import DRAWS, readout

LINE_NODES, SPACE_NODES = 64, 1024  # in one dimension, and in more
MARGIN = 0.02  # the share of the way from the domain's edge to the prior mean that is left out
REACH = 7.0  # standard deviations that the nodes of a precision cover


class Predictive:
    """The distribution of y in n rows, where the natural parameters are normally distributed.

    They have the (n, p) `mean` and the (n, p, p) `covariance`.

    `anchor` is a point well inside the domain, and `max_variance` bounds a free normal variance.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        mean: Floats,
        covariance: Floats,
        anchor: Floats,
        max_variance: Floats | None = None,
    ) -> None:
        self.likelihood, self.anchor, self.max_variance = likelihood, anchor, max_variance
        self.mean, self.covariance = mean, covariance

    @staticmethod
    def of(likelihood: Likelihood) -> "type[Predictive]":
        """The class that integrates this likelihood best."""
        return NormalPredictive if _is_normal(likelihood) else Predictive

    def pull_inside(self, theta: Floats) -> Floats:
        """Natural parameters, moved towards the anchor as far as they must be to be valid."""
        if self._is_safe(theta).all():
            return theta
        gap, low, high = theta - self.anchor, np.zeros(theta.shape[:-1]), np.ones(theta.shape[:-1])
        for _ in range(50):
            middle = (low + high) / 2
            safe = self._is_safe(self.anchor + middle[..., None] * gap)
            low, high = np.where(safe, middle, low), np.where(safe, high, middle)
        return self.anchor + low[..., None] * gap

    def expected_statistics(self) -> Floats:
        """The (n, p) expected statistics: for classes, their probabilities."""
        nodes, weights = self._mixture
        mu = self.likelihood.log_partition(_rows(nodes))[1]
        return np.einsum("ns,nsp->np", weights, mu.reshape(nodes.shape))

    def moments(self) -> tuple[Floats, Floats]:
        """The mean and variance of each entry of y, as (n, d)."""
        found = readout(self.likelihood, self.anchor)
        if found is None:
            pairs = [
                (y.mean(axis=0), y.var(axis=0)) for y in map(self._draws, range(len(self.mean)))
            ]
            return tuple(np.stack(pairs, axis=1))
        (which, factor), (nodes, weights) = found, self._mixture
        means = self.likelihood.log_partition(_rows(nodes))[1][:, which] * factor
        variances = self.likelihood.hessian(_rows(nodes))[:, which, which] * factor**2
        return _mix(weights, *(part.reshape(*weights.shape, -1) for part in (means, variances)))

    def log_prob(self, y: Floats) -> Floats:
        """The log predictive density of each row."""
        y = np.asarray(y, np.float64)
        if self._is_line:
            nodes, log_weights = self._nodes_around(y)
        else:
            nodes, log_weights = self._mixture[0], _log(self._mixture[1])
        g = self.likelihood.log_partition(_rows(nodes))[0].reshape(log_weights.shape)
        terms = np.vecdot(nodes, self.likelihood.statistics(y)[:, None]) - g
        return logsumexp(terms + log_weights, axis=1) + self.likelihood.log_base(y)

    def quantiles(self, levels: Floats) -> Floats:
        """The (n, len(levels), d) quantiles of each entry of y, estimated from draws."""
        draws = map(self._draws, range(len(self.mean)))
        return np.array([np.quantile(y, levels, axis=0, method="inverted_cdf") for y in draws])

    def _is_safe(self, theta: Floats) -> Any:
        return self.likelihood.contains(self.anchor + (theta - self.anchor) / (1 - MARGIN))

    @property
    def _is_line(self) -> bool:
        """Whether there is one parameter, free and uncertain, for which Gauss's rule is best."""
        free = np.array_equal(self.likelihood.bounds, [(-np.inf, np.inf)])
        return free and bool(self.covariance.any())

    @cached_property
    def _mixture(self) -> tuple[Floats, Floats]:
        """(n, s, p) nodes and their (n, s) weights."""
        n, p = self.mean.shape
        centre = self.pull_inside(self.mean)[:, None]
        if not self.covariance.any():
            return centre, np.ones((n, 1))
        if self._is_line:
            points, weights = _gauss_hermite()
            return centre + np.sqrt(self.covariance) * points[:, None], np.tile(weights, (n, 1))
        check_rows(n, 4 * SPACE_NODES * p, "a predictive distribution")
        root = square_root(self.covariance)
        if self.likelihood.support == "labels":  # nodes go by rank, so no class's name matters
            root = np.take_along_axis(root, self.mean.argsort(axis=1)[:, None], axis=2)
        nodes = centre + _normal_points(p) @ root.mT
        safe = self._is_safe(nodes)
        return np.where(safe[..., None], nodes, centre), _shares(safe)

    def _nodes_around(self, y: Floats) -> tuple[Floats, Floats]:
        """Gauss's nodes about the peak of belief times likelihood, which may be narrow and far."""
        likelihood, statistics = self.likelihood, self.likelihood.statistics(y)
        variance, peak = self.covariance[:, 0].clip(1e-16), self.mean.copy()
        moving = np.ones(peak.shape, bool)
        for _ in range(500):
            precision = likelihood.hessian(peak)[:, 0] + 1 / variance
            slope = statistics - likelihood.log_partition(peak)[1] - (peak - self.mean) / variance
            moving &= slope**2 > 1e-8 * precision
            if not moving.any():
                break
            peak += moving * (slope / precision).clip(-1, 1)
        points, weights = _gauss_hermite()
        nodes = peak + points / np.sqrt(precision)
        ratio = points**2 - (nodes - self.mean) ** 2 / variance - np.log(precision * variance)
        return nodes[..., None], np.log(weights) + ratio / 2

    def _draws(self, row: int) -> Floats:
        nodes, weights = self._mixture
        chosen = weights[row].cumsum()[:-1].searchsorted((np.arange(DRAWS) + 0.5) / DRAWS)
        theta = nodes[row, chosen]
        if self._is_line:  # Gauss's nodes are too far apart to stand for draws
            even = ndtri((np.arange(DRAWS)[:, None] + 0.5) / DRAWS)
            theta = self.mean[row] + np.sqrt(self.covariance[row]) * even
        return np.reshape(self.likelihood.sample(theta, np.random.default_rng(0)), (DRAWS, -1))


class NormalPredictive(Predictive):
    """Given its precision, a normal's mean integrates exactly; so only precisions need nodes."""

    def pull_inside(self, theta: Floats) -> Floats:
        if not isinstance(self.likelihood, FreeNormal):
            return theta
        h, precision = self.likelihood.information(theta)
        values, vectors = np.linalg.eigh(precision / self._least)
        precision = vectors * values.clip(1 + 1e-9)[..., None, :] @ vectors.mT * self._least
        return self.likelihood.from_information(h, precision)

    def moments(self) -> tuple[Floats, Floats]:
        weights, means, covariances, _ = self._components
        return _mix(weights, means, np.einsum("nsaa->nsa", covariances))

    def noise(self) -> Floats:
        """The (n, d, d) expected covariance of y about its mean."""
        weights, _, _, noise = self._components
        return np.einsum("ns,nsab->nab", weights, noise)

    def log_prob(self, y: Floats) -> Floats:
        weights, means, covariances, _ = self._components
        gap = np.asarray(y).reshape(len(y), 1, -1) - means
        if not (seen := ~np.isnan(gap)).all():  # an identity in their place sums the missing out
            both = seen[..., None] & seen[..., None, :]
            gap, covariances = np.nan_to_num(gap), np.where(both, covariances, np.eye(y.shape[1]))
        squares = np.einsum("nsa,nsab,nsb->ns", gap, inverse(covariances), gap)
        terms = squares + log_det(covariances) + seen.sum(axis=2) * LOG_TWO_PI
        return logsumexp(_log(weights) - terms / 2, axis=1)

    def quantiles(self, levels: Floats) -> Floats:
        weights, means, covariances, _ = self._components
        means, scales = means[:, None], np.sqrt(np.einsum("nsaa->nsa", covariances))[:, None]
        each = means + scales * ndtri(levels)[:, None, None]
        low, high = each.min(axis=2), each.max(axis=2)
        for _ in range(40 if weights.shape[1] > 1 else 0):
            middle = (low + high) / 2
            mass = np.einsum("ns,nlsd->nld", weights, ndtr((middle[:, :, None] - means) / scales))
            below = mass < levels[:, None]
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return (low + high) / 2

    @cached_property
    def _least(self) -> Floats:
        """The outer product of the roots of the least precisions."""
        assert isinstance(self.likelihood, FreeNormal)
        most = self.max_variance
        if most is None:
            most = np.linalg.inv(self.likelihood.information(self.anchor)[1]).diagonal() / MARGIN
        return np.outer(most, most) ** -0.5

    @cached_property
    def _components(self) -> tuple[Floats, Floats, Floats, Floats]:
        """(n, s) weights; and the means, covariances and noise covariances of as many normals."""
        if isinstance(self.likelihood, FixedNormal | FixedNormals):
            noise = np.tile(np.diagflat(self.likelihood.variance), (len(self.mean), 1, 1, 1))
            return (
                np.ones((len(noise), 1)),
                self.mean[:, None],
                self.covariance[:, None] + noise,
                noise,
            )
        assert isinstance(self.likelihood, FreeNormal)
        d = len(self._least)
        centre, nodes, weights = self._nodes_of_precision(d)
        slope = self.covariance[:, :d, d:] @ np.linalg.pinv(
            self.covariance[:, d:, d:], hermitian=True
        )
        h = self.mean[:, None, :d] + (nodes - centre[:, None]) @ slope.mT
        doubt = self.covariance[:, :d, :d] - slope @ self.covariance[:, d:, :d]
        noise = inverse(self.likelihood.information(np.concatenate([h, nodes], axis=2))[1])
        means = np.einsum("nsab,nsb->nsa", noise, h)
        return weights, means, noise + noise @ doubt[:, None] @ noise, noise

    def _nodes_of_precision(self, d: int) -> tuple[Floats, Floats, Floats]:
        """The centre of the belief about the second-order parameters, their nodes and weights."""
        assert isinstance(self.likelihood, FreeNormal)
        inside = self.pull_inside(self.mean)[:, None]
        if not self.covariance.any():
            return inside[:, 0, d:], inside[..., d:], np.ones((len(inside), 1))
        if d > 1:
            nodes = inside + np.zeros((SPACE_NODES, 1))
            root = square_root(self.covariance[:, d:, d:])
            nodes[..., d:] += _normal_points(root.shape[1]) @ root
            safe = (
                np.linalg.eigvalsh(self.likelihood.information(nodes)[1] / self._least)[..., 0] >= 1
            )
            return (
                inside[:, 0, d:],
                np.where(safe[..., None], nodes, inside)[..., d:],
                _shares(safe),
            )
        # The variance is 1 / precision, so Gauss's rule works in the log of the precision.
        mean, least = -2 * self.mean[:, 1:], self._least.item()
        scale = np.maximum(2 * np.sqrt(self.covariance[:, 1, 1:]), 1e-6 * (abs(mean) + least))
        low = np.log(np.maximum(mean - REACH * scale, least))
        high = np.log(mean + np.hypot((least - mean).clip(0), REACH * scale))
        points, weights = roots_legendre(LINE_NODES)
        nodes = np.exp(low + (high - low) * (points + 1) / 2)
        terms = np.log(weights * nodes) - ((nodes - mean) / scale) ** 2 / 2
        return self.mean[:, 1:], -nodes[..., None] / 2, softmax(terms, axis=1)


def _is_normal(likelihood: Any) -> bool:
    """Whether it is a built-in normal, or a subclass that leaves the density as it is."""
    if not isinstance(likelihood, FreeNormal | FixedNormal):
        return type(likelihood) is FixedNormals
    kind: Any = FixedNormal if isinstance(likelihood, FixedNormal) else FreeNormal
    y, theta = np.full((1, *likelihood.shape), 0.7), 1.3 * likelihood.start[None] - 0.01
    arguments = {"statistics": y, "log_base": y, "log_partition": theta}
    return all(
        np.allclose(getattr(likelihood, name)(x)[0], getattr(kind, name)(likelihood, x)[0], atol=0)
        for name, x in arguments.items()
        if getattr(type(likelihood), name) is not getattr(kind, name)
    )


def _mix(weights: Floats, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
    mean = np.einsum("ns,nsd->nd", weights, means)
    return mean, np.einsum("ns,nsd->nd", weights, variances + (means - mean[:, None]) ** 2)


def _rows(nodes: Floats) -> Floats:
    return nodes.reshape(-1, nodes.shape[-1])


def _log(weights: Floats) -> Floats:
    return np.log(weights, out=np.full_like(weights, -np.inf), where=weights > 0)


def _shares(safe: Any) -> Floats:
    """Equal weights on the valid nodes. The others stand at the centre, in case none is valid."""
    counted = safe | ~safe.any(axis=1, keepdims=True)
    return counted / counted.sum(axis=1, keepdims=True)


@cache
def _gauss_hermite() -> tuple[Floats, Floats]:
    points, weights = roots_hermitenorm(LINE_NODES)
    return points, weights / weights.sum()


@cache
def _normal_points(size: int) -> Floats:
    """Evenly spread points whose mean is exactly 0, and whose covariance is exactly I."""
    from scipy.stats import qmc  # slow to import

    half = ndtri(qmc.Sobol(size, seed=0).random(SPACE_NODES // 2))
    half = half @ np.linalg.pinv(square_root(half.T @ half / len(half)))
    return np.vstack([half, -half])
