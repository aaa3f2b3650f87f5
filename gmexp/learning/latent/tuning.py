"""What a user may say of the search for hyperparameters: bounds, priors, restarts, when to stop."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmexp._base.checks import check_count, check_stopping
from gmexp._base.errors import ModelError, listing
from gmexp._base.types import Floats
from gmexp.priors import Gamma, Normal

MAX_ITER = 500
MARGIN = 0.05  # in logs: the part of an interval, at each end, in which `Limits.fold` bends
SCATTER = 1.5  # in logs: the deviation of a restart that has neither a prior nor both bounds


@dataclass(frozen=True)
class Tuning:
    """Options of the search for hyperparameters.

    `bounds` maps names to (low, high). `priors` maps them to a `Gamma` of the value, or a `Normal`
    of its log. A name is "noise", or is from the kernel's `get_params`, where "variance" stands for
    that of every part. The noise that they describe is `noise_unit` times the likelihood's.
    `n_restarts` more searches start at random. Each stops after `max_iter` steps, or when the
    gradient is within `tol`; None suits the number of rows.
    """

    bounds: Mapping[str, Any] | None = None
    priors: Mapping[str, Any] | None = None
    n_restarts: int = 0
    tol: float | None = None
    max_iter: int = MAX_ITER
    noise_unit: float = 1.0

    def __post_init__(self) -> None:
        check_count(self.n_restarts, "n_restarts_optimizer")
        check_stopping(0 if self.tol is None else self.tol, self.max_iter)
        for option, table in (("bounds", self.bounds), ("priors", self.priors)):
            if not (table is None or isinstance(table, Mapping)):
                raise ModelError(f"{option} is {table!r}; give a dict by hyperparameter's name")
        for name, prior in (self.priors or {}).items():
            scalar = isinstance(prior, Normal) and not np.ndim(prior.location + prior.variance)
            if not (scalar or isinstance(prior, Gamma)):
                raise ModelError(
                    f"the prior of {name!r} is {prior!r}; give a gmexp.priors.Gamma of its value, "
                    "or a gmexp.priors.Normal of its log"
                )

    def check_names(self, tuned: Collection[str]) -> None:
        """Raise `ModelError` for a bound or a prior of something that is not among `tuned`."""
        for option, table in (("bounds", self.bounds), ("priors", self.priors)):
            for key in table or ():
                if not any(_matches(key, name) for name in tuned):
                    raise ModelError(
                        f"{option} has {key!r}, which is not tuned; the tuned hyperparameters are "
                        f"{listing(dict.fromkeys(tuned)) or 'none'}"
                    )


class Limits:
    """The bounds and priors of a vector of changes, where `origin + vector` are logs of values.

    `names` has the name of each entry, or "" for one that is no hyperparameter.
    """

    def __init__(self, tuning: Tuning, names: list[str], origin: Floats) -> None:
        self.origin, self.named = origin, np.array(names) != ""
        self.low, self.high = np.full(len(names), -np.inf), np.full(len(names), np.inf)
        self.priors: list[tuple[Any, Gamma | Normal]] = []
        for name in filter(None, dict.fromkeys(names)):
            at = np.flatnonzero(np.array(names) == name)
            if (key := _best_key(tuning.bounds, name)) is not None:
                self.low[at], self.high[at] = _log_bounds(tuning.bounds, key, len(at)) - origin[at]
            if (key := _best_key(tuning.priors, name)) is not None:
                self.priors.append((at, (tuning.priors or {})[key]))
        self.margin = np.minimum(MARGIN, (self.high - self.low) / 4)

    def fold(self, free: Floats) -> tuple[Floats, Floats]:
        """Return the point within the bounds for any vector, and the derivative of this map.

        It is the identity inside, a parabola that touches each bound, and mirrored beyond. So an
        optimum on a bound is a smooth one, which a search without constraints can find.
        """
        low, high, margin = self.low - self.margin, self.high + self.margin, self.margin
        inside, sign = free, np.ones(len(free))
        while (outside := (inside < low) | (inside > high)).any():
            edge = inside.clip(low, high)
            beyond = np.fmod(inside - edge, 2 * (high - low))
            inside, sign = edge - beyond, np.where(outside, -sign, sign)
        below, above = (low + 2 * margin - inside).clip(0), (inside - high + 2 * margin).clip(0)
        folded = inside + (below**2 - above**2) / (4 * margin)
        return folded, sign * (1 - (below + above) / (2 * margin))

    def clip(self, vector: Floats) -> Floats:
        """Return the nearest vector that `fold` leaves as it is."""
        return vector.clip(self.low + self.margin, self.high - self.margin)

    def penalty(self, vector: Floats) -> tuple[float, Floats]:
        """Return minus the log of the priors' density, up to a constant, and its gradient."""
        value, gradient = 0.0, np.zeros(len(vector))
        for at, prior in self.priors:
            logs = self.origin[at] + vector[at]
            if isinstance(prior, Gamma):
                pull = prior.beta * np.exp(logs)
                value += (pull - (prior.alpha - 1) * logs).sum()
                gradient[at] = pull - (prior.alpha - 1)
            else:
                gradient[at] = (logs - prior.location) / prior.variance
                value += gradient[at] @ (logs - prior.location) / 2
        return value, gradient

    def draw(self, rng: np.random.Generator) -> Floats:
        """Return a random start: from a prior, or log-uniform in bounds, or near the origin."""
        vector = rng.normal(0, SCATTER, len(self.low)) * self.named
        closed = np.isfinite(self.high - self.low)
        vector[closed] = rng.uniform(self.low[closed], self.high[closed])
        for at, prior in self.priors:
            if isinstance(prior, Gamma):
                logs = np.log(rng.gamma(prior.alpha, 1 / prior.beta, len(at)).clip(1e-300))
            else:
                logs = rng.normal(prior.location, prior.variance**0.5, len(at))
            vector[at] = logs - self.origin[at]
        return vector


def _matches(key: Any, name: str) -> bool:
    return key in (name, name.rpartition("__")[2])


def _best_key(table: Mapping[str, Any] | None, name: str) -> str | None:
    """The full name comes before the one that all parts share."""
    return max((key for key in table or () if _matches(key, name)), key=len, default=None)


def _log_bounds(bounds: Any, key: str, size: int) -> Floats:
    """(2, size), a hair inside, so that rounding takes no value out."""
    try:
        ends = np.broadcast_to(np.asarray(bounds[key], float), (size, 2)).T
        valid = np.shape(bounds[key])[-1:] == (2,)
    except (TypeError, ValueError):
        valid = False
    if not (valid and (ends[0] >= 0).all() and (ends[0] * (1 + 1e-9) < ends[1]).all()):
        raise ModelError(
            f"the bounds of {key!r} are {bounds[key]!r}; give (low, high) with 0 <= low < high"
            + f", or {size} such pairs" * (size > 1)
        )
    with np.errstate(divide="ignore"):
        return np.log(ends) + np.array([[1e-12], [-1e-12]])
