"""The engine protocol: what every inference method gives, on tables or on Gaussians.

A method writes `Engine.solve`, which returns a `Solution`. The rest is derived from that, and may
be replaced by something faster.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from gmexp._base import registry
from gmexp._base.checks import check_number
from gmexp._base.errors import UnsupportedError, warn
from gmexp._base.memory import check_rows
from gmexp._base.threads import count_threads
from gmexp._base.types import Floats, Seed

Result = TypeVar("Result")


class Solution:
    """One run of a method on one row of evidence.

    A subclass writes the answers that it can give; the others raise `UnsupportedError`. It also
    sets `exact`, `converged` and `bound` ("lower" or "upper", if it bounds `log_partition`).
    """

    method = ""  # the name, which `Engine.run` fills in
    exact = False
    converged = True
    cut_short = False  # whether a later search, for the mode or for samples, stopped unconverged
    bound: str | None = None

    @property
    def possible(self) -> bool:
        """False if the evidence is known to have probability zero. Nothing else is then asked."""
        try:
            return self.log_partition > -np.inf
        except UnsupportedError:
            return True

    @property
    def log_partition(self) -> float:
        """The log of the sum of `exp(score)` over the assignments that agree with the evidence."""
        raise self.lacks("the log-partition")

    @property
    def diagnostics(self) -> dict[str, Any]:
        """A dict of the method's own measurements, such as its number of iterations."""
        return {}

    def marginals(self) -> Floats:
        """The variables' probabilities in one flat array; if real, (2, n) means and variances."""
        raise self.lacks("marginals")

    def statistics(self) -> Floats:
        """The expected statistics `mu`, shaped as `theta` is. Tied cliques add up."""
        raise self.lacks("expected statistics")

    def joint(self, variables: Sequence[int]) -> Floats:
        """Several variables' probabilities, with an axis for each; or their covariance matrix."""
        raise self.lacks("joint marginals")

    def mode(self) -> np.ndarray:
        """The (n,) most probable joint value of all the variables."""
        raise self.lacks("the mode")

    def sample(self, n: int, seed: Seed) -> np.ndarray:
        """Draws, as (variables, n)."""
        raise self.lacks("samples")

    def lacks(self, what: str) -> UnsupportedError:
        name = f"method={self.method!r}" if self.method else "this method"
        return UnsupportedError(f"{name} cannot give {what}")


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
class _Options:
    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, kw_only=True)


class Engine(_Options):
    """A method at one value of the natural parameters `theta`.

    A subclass lists its options as a dataclass lists fields. Making an engine must be cheap.
    """

    group: ClassVar[str] = registry.METHODS
    real: ClassVar[bool]  # whether its variables are real, or else discrete
    variants: ClassVar[tuple[type["Engine"], ...]] = ()  # the method on other kinds of variable
    fits: ClassVar[tuple[str, ...]] = ("directed", "undirected")  # the models that it can fit

    theta: Floats = field(kw_only=False)
    n_jobs: int | None = None
    unconverged: bool = field(default=False, init=False)  # whether any run so far has been

    def __post_init__(self) -> None:
        if self.n_jobs is not None:
            count_threads(self.n_jobs)  # which refuses a wrong value

    def __getstate__(self) -> dict[str, Any]:
        """Its fields, without what it has computed from them."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    @property
    def method(self) -> str:
        """The name that `method=` takes."""
        return registry.label_of(type(self))

    @property
    def no_evidence(self) -> np.ndarray:
        raise NotImplementedError

    def solve(self, evidence: np.ndarray) -> Solution:
        """The method's run on the (n,) evidence."""
        raise NotImplementedError(f"{type(self).__name__} must define solve(evidence)")

    def run(self, evidence: np.ndarray) -> Any:
        """`solve`, with a record of whether it converged. This is what callers use."""
        solution = self.solve(evidence)
        solution.method = self.method
        if not solution.converged and solution.possible:
            self.unconverged = True
        return solution

    def at(self, theta: Floats) -> Self:
        """The same method at other parameters. It may start from this engine's last run."""
        return replace(self, theta=theta)

    def log_partition(self) -> float:
        """`g`."""
        return self.run(self.no_evidence).log_partition

    def moments(self) -> tuple[float, Floats]:
        """`g` and its gradient `mu`."""
        solution = self.run(self.no_evidence)
        if not solution.possible:
            return -np.inf, np.zeros(len(self.theta))
        return solution.log_partition, solution.statistics()

    def batch(self, thetas: Floats, gradient: bool) -> tuple[Floats, Floats | None]:
        """`g`, and with `gradient` also `mu`, at each row of `thetas`."""
        check_rows(len(thetas), 1 + gradient * thetas.shape[1])
        values, mus = np.empty(len(thetas)), np.zeros(thetas.shape) if gradient else None
        for row, theta in enumerate(thetas):
            engine = replace(self, theta=theta)
            if mus is None:
                values[row] = engine.log_partition()
            else:
                values[row], mus[row] = engine.moments()
            self.unconverged |= engine.unconverged
        return values, mus

    def checked(self, result: Result) -> Result:
        """The result, after a `ConvergenceWarning` if a run behind it did not converge."""
        if self.unconverged:
            warn_unconverged(self.method)
        return result


def warn_unconverged(method: str) -> None:
    warn(f"method={method!r} did not converge, and its last state is used; see its options")


def check_damping(damping: Any) -> None:
    check_number(damping, "damping", "at least 0, and less than 1", lambda share: 0 <= share < 1)
