"""What a likelihood derives from its statistics and its log-partition function."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from gmexp._base import registry
from gmexp._base.errors import DataError, ModelError, listing
from gmexp._base.parameters import Parameterized, drop_shortcuts
from gmexp._base.types import Floats
from gmexp.data.cells import as_finite
from gmexp.optimize.descent import Newton, minimize

FREE = (-np.inf, np.inf)
SUPPORTS: dict[str, tuple[str, Callable[[Floats], Any]]] = {
    "real": ("real numbers", np.isfinite),
    "positive": ("positive numbers", lambda y: y > 0),
    "unit": ("numbers between 0 and 1", lambda y: (y > 0) & (y < 1)),
    "counts": ("counts: whole numbers, none negative", lambda y: (y >= 0) & (y % 1 == 0)),
    "labels": ("the positions of classes, from 0", lambda y: (y >= 0) & (y % 1 == 0)),
}


class Likelihood(Parameterized):
    """log p(y | theta) = statistics(y).theta - log_partition(theta) + log_base(y).

    A subclass writes `statistics`, `log_partition` and `sample`; `log_base` unless it is 0; and
    `hessian` for speed. `theta` is always (n, p). It declares `bounds`, the open interval of each
    of the p natural parameters, and `support`, the kind of `y`: "real", "positive", "unit",
    "counts" or "labels". Its own methods only ever see a valid `y` and a valid `theta`.
    """

    group: ClassVar[str] = registry.LIKELIHOODS
    support: ClassVar[str] = "real"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        drop_shortcuts(cls, Likelihood, "log_partition", ("hessian", "skew", "fit_moments"))

    @property
    def bounds(self) -> Sequence[tuple[float, float]]:
        """(low, high) for each natural parameter; by default there is one, and it is free."""
        return [FREE]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    def statistics(self, y: Floats) -> Floats:
        """The (n, p) sufficient statistics."""
        raise NotImplementedError(f"{type(self).__name__} must define statistics(y)")

    def log_base(self, y: Floats) -> Floats:
        """The (n,) terms of the log density that are free of `theta`."""
        return np.zeros(len(y))

    def log_partition(self, theta: Floats) -> tuple[Floats, Floats]:
        """g, as (n,), and its gradient mu, the (n, p) expected statistics."""
        raise NotImplementedError(f"{type(self).__name__} must define log_partition(theta)")

    def hessian(self, theta: Floats) -> Floats:
        """The (n, p, p) covariances of the statistics."""
        slopes = self._differences(lambda near: self.log_partition(near)[1], theta)
        return (slopes + slopes.mT) / 2

    def sample(self, theta: Floats, rng: np.random.Generator) -> Any:
        """One observation for each row of `theta`."""
        raise NotImplementedError(f"{type(self).__name__} must define sample(theta, rng)")

    @staticmethod
    def named(name: str) -> "type[Likelihood]":
        """The class that is registered under a name, such as "poisson"."""
        return registry.find(registry.LIKELIHOODS, name)

    @property
    def start(self) -> Floats:
        """(p,) natural parameters inside the domain."""
        low, high = np.array(self.bounds, float).T
        room = np.minimum(1, (high - low) / 2)
        return np.clip(0, low + room, high - room)

    def contains(self, theta: Floats) -> Any:
        """Whether each row lies in the domain, outside which g is infinite."""
        low, high = np.transpose(self.bounds)
        return ((theta > low) & (theta < high)).all(axis=-1)

    def validate(self, y: Any, name: str = "y") -> Floats:
        """`y` as floats, or a `DataError` that names the first row outside the support."""
        owner = type(self).__name__
        if self.support not in SUPPORTS:
            raise ModelError(f"{owner}'s support is {self.support!r}; use {listing(SUPPORTS)}")
        y = as_finite(y, name)
        if y.ndim and y.shape[1:] in ((), (1,)) and self.shape in ((), (1,)):
            y = y.reshape(len(y), *self.shape)
        if not y.ndim or y.shape[1:] != self.shape:
            wanted = f"{self.shape[0]} numbers" if self.shape else "one number"
            raise DataError(f"{name} has shape {y.shape}; {owner} takes {wanted} a row")
        kind, allowed = SUPPORTS[self.support]
        valid = allowed(y) & (y < len(self.bounds) if self.support == "labels" else True)
        if not valid.all():
            at = tuple(np.argwhere(~valid)[0])
            raise DataError(f"{name} is {y[at]:g} in row {at[0]}; {owner} takes {kind}")
        return y

    def log_prob(self, theta: Floats, y: Any) -> Floats:
        """log p(y | theta), row by row. It is -inf outside the domain."""
        y = self.validate(y)
        theta = np.broadcast_to(theta, (len(y), len(self.bounds)))
        inside = self.contains(theta)
        theta = np.where(inside[:, None], theta, self.start)
        value = np.vecdot(self.statistics(y), theta) - self.log_partition(theta)[0]
        return np.where(inside, value + self.log_base(y), -np.inf)

    def check_log_prob(self, y: Floats) -> None:
        """Raise `ModelError` if a subclass's `log_prob` of `y` is not the density that fits use."""
        if type(self).log_prob is Likelihood.log_prob:
            return
        for theta in (self.start, self.start + np.linspace(0.1, 0.3, len(self.bounds))):
            rows = np.tile(theta if self.contains(theta) else self.start, (len(y), 1))
            if not np.allclose(self.log_prob(rows, y), Likelihood.log_prob(self, rows, y)):
                raise ModelError(
                    f"{type(self).__name__} overrides log_prob, which a fit cannot use: it needs "
                    "an exponential family; define statistics, log_partition and log_base instead"
                )

    def fit_moments(self, mu: Floats) -> Floats:
        """The (k, p) natural parameters whose expected statistics are the rows of `mu`.

        Given weighted means of `statistics(y)`, this is maximum likelihood.
        """
        return np.array([self._match(target) for target in mu])

    def skew(self, theta: Floats, covariance: Floats) -> Floats:
        """The (n, p) gradients in `theta` of `sum(hessian(theta) * covariance)`."""
        return self._differences(
            lambda near: np.einsum("nab,nab->n", self.hessian(near), covariance), theta
        )

    def _match(self, target: Floats) -> Floats:
        def objective(theta: Floats) -> tuple[float, Floats]:
            if not self.contains(theta[None])[0]:
                return np.inf, theta
            g, mu = self.log_partition(theta[None])
            return g[0] - theta @ target, mu[0] - target

        def solve(theta: Floats, gradient: Floats) -> Floats:
            hessian = self.hessian(theta[None])[0]
            unit = 1 / np.sqrt(hessian.diagonal().clip(1e-300))  # statistics have their own units
            step = unit * np.linalg.lstsq(unit[:, None] * hessian * unit, unit * gradient)[0]
            return step / max(1, (abs(step) / (10 + 10 * abs(theta))).max())

        with np.errstate(all="ignore"):  # a trial step may overflow
            return minimize(
                objective, self.start, Newton(solve), tol=1e-300, max_iter=100, title=None
            )[0]

    def _differences(self, function: Callable[[Floats], Floats], theta: Floats) -> Floats:
        """Central differences in each parameter, on a last axis, by steps that stay inside."""
        low, high = np.transpose(self.bounds)
        steps = 1e-4 * np.minimum(np.maximum(abs(theta), 1), np.minimum(theta - low, high - theta))
        slopes = []
        for step, axis in zip(steps.T, np.eye(len(low)), strict=True):
            shift = step[:, None] * axis
            rise = function(theta + shift) - function(theta - shift)
            slopes.append((rise.T / (2 * step)).T)
        return np.stack(slopes, axis=-1)
