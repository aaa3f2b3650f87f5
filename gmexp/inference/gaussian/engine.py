"""The base of methods on Gaussians.

All work is in offsets from an origin near the mean. Raw natural parameters and moments cancel
badly far from zero, so they are formed only when they are asked for.
"""

from dataclasses import field, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.memory import check_rows
from gmexp._base.threads import share
from gmexp._base.types import Codes, Floats
from gmexp.data.real_rows import RealRows
from gmexp.inference.engine import Engine, Solution
from gmexp.structure.conditionals import Root
from gmexp.structure.pattern import Pattern

ROUNDING = 1e-15  # of a sum, over the sum of its terms' sizes


class NotDefiniteError(ModelError):
    """The parameters are outside the domain, where `g` is infinite."""

    @classmethod
    def at(cls, name: object) -> "NotDefiniteError":
        return cls(
            f"the precision is not positive definite at {name!r}: its own precision is too small "
            "for those of the edges around it"
        )


class GaussianSolution(Solution):
    """A run on a Gaussian. A subclass fills in `offsets`, and writes `covariances` and `log_det`.

    `offsets` is the (n,) mean less the engine's `origin`, and `free` marks what is unobserved.
    """

    possible = True

    def __init__(self, engine: "GaussianEngine", evidence: Floats) -> None:
        self.engine, self.evidence = engine, evidence
        self.free = np.isnan(evidence)
        self.offsets = evidence - engine.origin  # `solve` makes it the mode
        self.offsets[self.free] = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """It is run again where it arrives."""
        return self.engine.run, (self.evidence,)

    @property
    def log_det(self) -> float:
        """The log-determinant of the precision among the free variables."""
        raise self.lacks("the log-partition")

    @property
    def log_pivots(self) -> Floats:
        """(n,) terms that add up to `log_det`, and to that of any part that no edge leaves."""
        raise self.lacks("each row's likelihood")

    @property
    def covariances(self) -> Floats:
        """The covariance at each of the engine's `pairs`; 0 where a variable is observed."""
        raise self.lacks("variances")

    @property
    def variances(self) -> Floats:
        return self.covariances[: len(self.free)]

    @property
    def log_volume(self) -> float:
        """The log-partition, less the unnormalised log density at the mode."""
        return (np.count_nonzero(self.free) * LOG_TWO_PI - self.log_det) / 2

    @property
    def log_partition(self) -> float:
        engine, offsets = self.engine, self.offsets
        linear = engine.theta[: len(offsets)] @ (engine.origin + offsets)
        quadratic = engine.squared(engine.origin) - engine.squared(offsets)
        return float(linear + quadratic / 2 + self.log_volume)

    def marginals(self) -> Floats:
        return np.stack([self.mode(), self.variances])

    def mode(self) -> Floats:
        """The means, with observed values as they were given."""
        return np.where(self.free, self.engine.origin + self.offsets, self.evidence)

    def statistics(self) -> Floats:
        """`mu`: the raw moments."""
        mean, (rows, columns) = self.mode(), self.engine.pattern.pairs
        return np.concatenate([mean, self.covariances + mean[rows] * mean[columns]])


class GaussianEngine(Engine):
    """The base of a method for Gaussians. A subclass writes `solve(evidence)`.

    `theta` holds the natural parameters of `x - origin`. Evidence is NaN for a free variable.
    """

    real = True

    pattern: Pattern = field(kw_only=False)
    origin: Floats = field(kw_only=False)
    root: Root | None = field(default=None, kw_only=False)

    @property
    def no_evidence(self) -> Floats:
        return np.full(self.pattern.n, np.nan)

    @property
    def pairs(self) -> tuple[Codes, Codes]:
        """The rows and the columns of the precision's entries: the diagonal, then the edges."""
        return self.pattern.pairs

    def at(self, theta: Floats) -> Self:
        """The same method at other raw parameters."""
        return replace(self, theta=theta, origin=np.zeros(self.pattern.n), root=None)

    def about(self, origin: Floats) -> Self:
        """From raw parameters, the same model about a point, which may be its mean."""
        left = self.pull(origin[:, None])[:, 0]
        rounding = ROUNDING * (abs(self.precision) @ abs(origin))
        theta = self.theta.copy()
        theta[: len(origin)] = np.where(abs(left) > rounding, left, 0)
        return replace(self, theta=theta, origin=origin)

    @cached_property
    def prior(self) -> GaussianSolution:
        """The run with no evidence."""
        return self.run(self.no_evidence)

    @cached_property
    def entries(self) -> Floats:
        """The precision's."""
        return self.theta[self.pattern.n :] / self.pattern.multiples

    @cached_property
    def precision(self) -> csr_array:
        """The sparse (n, n) precision matrix."""
        return self.pattern.matrix(self.entries)

    def raw_theta(self) -> Floats:
        """The natural parameters of `x` itself."""
        theta = self.theta.copy()
        theta[: self.pattern.n] = self.pull(-self.origin[:, None])[:, 0]
        return theta

    def log_partition(self) -> float:
        """`g`."""
        try:
            return self.prior.log_partition
        except NotDefiniteError:
            return np.inf

    def moments(self) -> tuple[float, Floats]:
        """`g` and its gradient `mu`; outside the domain, infinity and NaN."""
        g = self.log_partition()
        return g, self.prior.statistics() if g < np.inf else np.full(self.pattern.size, np.nan)

    def modes(self, rows: RealRows) -> Floats:
        """The mode given each row, variables by rows."""
        check_rows(len(rows), 2 * self.pattern.n)
        result = np.empty((self.pattern.n, len(rows)))

        def task(span: slice) -> None:
            result[:, span] = self._filled(rows.block(span))

        share(task, rows.spans, self.n_jobs)
        return result

    def predictions(self, rows: RealRows, v: int) -> Floats:
        """The (rows, 2) mean and variance of the variable `v`, given each row."""
        means, block = self.modes(rows)[v], rows.block(slice(0, len(rows)))
        # A variance depends on which cells are missing, and not on the others' values.
        _, firsts, groups = np.unique(np.packbits(np.isnan(block), axis=0), True, True, axis=1)
        variances = np.array([self.run(block[:, k].copy()).variances[v] for k in firsts])
        return np.column_stack([means, variances[groups.ravel()]])

    def pull(self, offsets: Floats) -> Floats:
        """The gradient of the log-density at each column of the (n, k) offsets from `origin`."""
        if self.root is not None and self.root.stiff:
            return -(self.root.matrix.T @ (self.root.matrix @ offsets))
        return self.theta[: self.pattern.n, None] - self.precision @ offsets

    def squared(self, steps: Floats) -> Any:
        """`x.precision x`, for a vector or for each column."""
        left = steps if self.root is None else self.root.matrix @ steps
        right = self.precision @ steps if self.root is None else left
        return np.einsum("i...,i...->...", left, right)

    def log_density(self, modes: Floats, log_volumes: Floats | float) -> Floats:
        """Of the evidence that has each column as its mode's offsets, and these volumes."""
        if self.root is not None:
            whole = (self.pattern.n * LOG_TWO_PI - self.root.log_det) / 2
        else:
            modes, whole = modes - self.prior.offsets[:, None], self.prior.log_volume
        return log_volumes - whole - self.squared(modes) / 2

    def _filled(self, block: Floats) -> Floats:
        for row in np.flatnonzero(np.isnan(block).any(axis=0)):
            block[:, row] = self.run(block[:, row]).mode()
        return block
