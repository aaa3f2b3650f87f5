"""A Gaussian process as a conditional exponential family, and what any posterior of one gives."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError, warn
from gmexp._base.memory import check_memory
from gmexp._base.types import Floats
from gmexp.kernels import Kernel
from gmexp.likelihoods import Categorical, Likelihood
from gmexp.optimize.report import FitReport
from gmexp.potentials.expansion import USE_INDUCING

KEPT = 2**28  # bytes of covariances with inducing points that a fit keeps between passes


@dataclass(frozen=True)
class Process:
    """The natural parameters at x are `mean + loadings @ f(x)`, for r independent functions f.

    The first `counts[0]` of them have the prior `kernels[0]`, and so on. With `points`, they are
    expanded on those inducing points. `row_noise` has a known variance for each training row,
    which adds to that of a `FixedNormal`.
    """

    likelihood: Likelihood
    kernels: list[Kernel]
    counts: list[int]
    mean: Floats  # (p,)
    loadings: Floats  # (p, r)
    points: Floats | None = None
    row_noise: Floats | None = None  # (n,)

    def __post_init__(self) -> None:
        """Check the shapes, since a process may come from a file."""
        p, r = len(self.likelihood.bounds), sum(self.counts)
        shapes = np.shape(self.mean), np.shape(self.loadings), len(self.kernels)
        if shapes != ((p,), (p, r), len(self.counts)) or not np.isfinite(self.loadings).all():
            raise ModelError(f"the mean and loadings do not suit {self.likelihood!r}")
        if not self.likelihood.contains(self.mean[None]).all():
            raise ModelError(f"the prior mean is outside the domain of {self.likelihood!r}")

    @cached_property
    def groups(self) -> list[slice]:
        """The functions of each kernel."""
        ends = np.cumsum(self.counts).tolist()
        return [slice(end - count, end) for end, count in zip(ends, self.counts, strict=True)]

    @property
    def is_softmax(self) -> bool:
        """Whether there is one function a class, for more than two; two need only one factor."""
        r = sum(self.counts)
        plain = self.counts == [r] and np.array_equal(self.loadings, np.eye(r))
        return type(self.likelihood) is Categorical and r > 2 and plain

    def check_room(self, n_rows: int) -> None:
        """Raise `TooLargeError` if an exact Laplace posterior would not fit in memory."""
        rank = min(sum(self.counts), len(self.mean) - (self.likelihood.support == "labels"))
        arrays = len(self.kernels) + (2 * rank + 6 if self.is_softmax else 3 * rank**2)
        check_memory(arrays * n_rows**2, f"an exact posterior on {n_rows:,} rows", USE_INDUCING)

    def check_overrides(self, data: "TrainingRows") -> None:
        """Report a subclass's method that disagrees with those that a fit uses in its place."""
        self.likelihood.check_log_prob(data.y[:100])
        X = data.X[:8]
        parts = [part for k in self.kernels for part in (k, *k.get_params().values())]
        for kernel, name in product(parts, ("__call__", "diag")):
            base = getattr(Kernel, name)
            replaced = isinstance(kernel, Kernel) and getattr(type(kernel), name) is not base
            if replaced and not np.allclose(getattr(kernel, name)(X), base(kernel, X), atol=0):
                warn(
                    f"{type(kernel).__name__} overrides {name}, which parts of a fit bypass; "
                    "put the formula in gram(X, Z)",
                    UserWarning,
                )

    def variances(self, X: Floats) -> Floats:
        """The (n, r) prior variances of the functions."""
        return np.column_stack([k.diag(X) for k in self.kernels]).repeat(self.counts, axis=1)


def check_size(n_rows: int, n_parameters: int) -> None:
    """Raise `TooLargeError` if the Hessians of that many natural parameters would not fit."""
    work = f"a fit of {n_parameters:,} natural parameters to {n_rows:,} rows"
    check_memory(4 * n_rows * n_parameters**2, work, "use fewer classes, columns of y or rows")


class TrainingRows(NamedTuple):
    """Checked training rows. `offset` (n, 1) is a known part of the natural parameters."""

    X: Floats
    y: Floats
    offset: Floats


class Slopes(NamedTuple):
    """Gradients of the log evidence. `points` is empty unless it was asked for."""

    kernels: list[Floats]  # in each one's `theta`
    mean: Floats
    points: Floats
    noise: Any = 0.0  # in a normal likelihood's variance, or in each of them
    loadings: Floats | None = None


class Conditioned:
    """A process after its observations. Natural parameters at new rows come without any offset."""

    jitter = 0.0  # added to the noise variance, so that a matrix could be factorised
    alpha: Floats | None = None  # what an iterative fit may start from
    points: Floats  # (m, d): the training rows, or the inducing points

    def __init__(self, process: Process, data: TrainingRows) -> None:
        self.process, self.data = process, data

    @property
    def report(self) -> FitReport:
        """How the mode was found."""
        return FitReport.closed_form(-self.log_evidence)

    @property
    def log_evidence(self) -> float:
        raise NotImplementedError

    def slopes(self, in_points: bool) -> Slopes:
        """The gradient of `log_evidence`. To save memory, it may leave nothing to predict with."""
        raise NotImplementedError

    def residuals(self) -> tuple[Floats, Floats]:
        """The (n, r) gradient of the log-likelihood in the functions, and its variances."""
        raise NotImplementedError

    def mode(self, X: Floats) -> Floats:
        """The (n, p) natural parameters at the mode."""
        raise NotImplementedError

    def covariances(self, X: Floats) -> Floats:
        """Their (n, p, p) covariances, row by row."""
        raise NotImplementedError

    def moments(self, X: Floats) -> tuple[Floats, Floats]:
        """`mode` and `covariances`."""
        return self.mode(X), self.covariances(X)

    @property
    def coefficients(self) -> Floats:
        """(m, r): each function's mode is its kernel with `points`, times its column."""
        raise NotImplementedError

    def explain(self, cross: Floats) -> Floats:
        """`Q cross`, both (m, r, n), where the data lowers prior covariances by `cross' Q cross`.

        `cross` has the prior covariances of the functions at `points` with any n variables.
        """
        raise NotImplementedError

    def sample(self, X: Floats, n: int, rng: np.random.Generator) -> Floats:
        """(n, len(X), p) joint draws from the exact posterior."""
        raise NotImplementedError

    @property
    def variational(self) -> "Conditioned":
        """The normal distribution that is nearest to the exact posterior, in KL divergence."""
        return self

    def forget(self) -> None:
        """Drop what only fitting needs."""
