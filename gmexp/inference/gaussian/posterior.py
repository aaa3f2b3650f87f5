"""A Gaussian model's answer to one query, in the user's names."""

from collections.abc import Mapping
from itertools import repeat
from math import hypot
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_draws, first_true
from gmexp._base.errors import DataError, ImpossibleEvidenceError, UnsupportedError
from gmexp._base.matrices import cholesky
from gmexp._base.memory import check_table
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.cells import LARGEST, as_real
from gmexp.data.frames import name_index
from gmexp.data.states.variables import by_variable, position_of
from gmexp.inference.engine import warn_unconverged
from gmexp.inference.explanations.information import normal_entropy
from gmexp.inference.posterior import Posterior

from .engine import GaussianEngine, GaussianSolution

_FLOATS = frozenset({float, np.float64})


class RealVariables:
    """A model's nodes. The engine has those that are `random`; the others are constants."""

    def __init__(self, positions: Mapping[Label, int], constants: Floats) -> None:
        """`constants` is NaN for a random variable."""
        self.positions, self.constants, self.random = positions, constants, np.isnan(constants)
        self.numbers = np.cumsum(self.random) - 1
        self.all_random, self._blank = bool(self.random.all()), np.full(len(constants), np.nan)

    def values(self, given: Any, name: str) -> Floats:
        """A value for each node, or NaN."""
        values, positions = self._blank.copy(), self.positions
        # The usual evidence is read without a Python loop, which would be most of a small query.
        if type(given) is dict and _FLOATS.issuperset(map(type, numbers := given.values())):
            places = list(map(positions.get, given, repeat(-1)))
            if -1 not in places and hypot(*numbers) <= LARGEST:
                values[np.fromiter(places, np.intp)] = np.fromiter(numbers, np.float64)
                return values
        for variable, value in by_variable(given, name):
            values[position_of(variable, positions)] = as_real(value, variable)
        return values

    def evidence(self, given: Any) -> Floats:
        """The observed value of each random variable, or NaN."""
        values = self.values(given, "evidence")
        if self.all_random:
            return values
        if at := first_true(abs(values - self.constants) > 0):
            (v,) = at
            raise ImpossibleEvidenceError(
                f"the evidence has probability zero: {list(self.positions)[v]!r} = {values[v]}, "
                f"but it is the constant {self.constants[v]}"
            )
        return values[self.random]

    def widened(self, values: Floats, others: float | None = None) -> Floats:
        """From the random variables to all the nodes, along the first axis."""
        if self.all_random:
            return values
        result = np.empty((len(self.random), *values.shape[1:]))
        result.T[...] = self.constants if others is None else others
        result[self.random] = values
        return result

    def sample_size(self, n: int) -> int:
        """Return `n` as an int, if so many rows of draws fit in memory."""
        return check_draws(n, len(self.positions) * (1 if self.all_random else 2))

    def frame(self, draws: Floats) -> pd.DataFrame:
        """From the random variables by rows."""
        return pd.DataFrame(self.widened(draws).T, columns=self._index, copy=False)

    @cached_property
    def _index(self) -> pd.Index:
        return name_index(list(self.positions))


class GaussianPosterior(Posterior):
    """The distribution of real variables, given evidence."""

    _HEADINGS = "mean", "standard deviation"
    _solution: GaussianSolution

    def __init__(
        self, solution: GaussianSolution, variables: RealVariables, normalising: GaussianEngine
    ) -> None:
        """`normalising` is the engine for the log-partition that `log_evidence` subtracts."""
        super().__init__(solution, variables.positions, normalising.log_partition)
        self._variables, self._normalising = variables, normalising

    @cached_property
    def log_evidence(self) -> float:
        """The log-density of the evidence. From an approximate method it is an estimate."""
        # The difference of two log-partitions would cancel, far from the origin.
        solution, engine = self._solution, self._normalising
        if solution.free.all():
            return 0.0
        found = engine.log_density(solution.offsets[:, None], solution.log_volume)
        if engine.root is None and not engine.prior.converged:
            warn_unconverged(engine.method)
        return found.item()

    def marginal(self, *variables: Label) -> Any:
        """A frozen `scipy.stats` normal of one unobserved variable, or of several together."""
        from scipy import stats

        positions = self._chosen(variables)
        chosen = self._variables.numbers[positions].tolist()
        for variable, position, number in zip(variables, positions, chosen, strict=True):
            if not (self._variables.random[position] and self._solution.free[number]):
                raise DataError(f"{variable!r} is known, and has no density; see marginals()")
        mean = self._solution.engine.origin[chosen] + self._solution.offsets[chosen]
        if len(chosen) == 1:
            return stats.norm(mean[0], self._solution.variances[chosen[0]] ** 0.5)
        check_table([len(chosen)] * 2, "the covariance matrix", 4)
        # Given a matrix, SciPy would take variables of unlike units for a singular one.
        try:
            root = cholesky(covariance := self._solution.joint(chosen))
        except np.linalg.LinAlgError:
            if not self.converged:
                raise UnsupportedError("a run that has not converged has no such joint") from None
            return stats.multivariate_normal(mean, covariance, allow_singular=True)
        return stats.multivariate_normal(mean, stats.Covariance.from_cholesky(root))

    def marginals(self) -> dict[Label, tuple[float, float]]:
        """Every variable's mean and variance, which is 0 where it is known."""
        variances = self._variables.widened(self._solution.variances, 0)
        pairs = zip(self._means.tolist(), variances.tolist(), strict=True)
        return dict(zip(self._positions, pairs, strict=True))

    def mode(self, *variables: Label) -> dict[Label, float]:
        """The most probable value of the named variables together, or of all: their means."""
        if variables:
            return dict(zip(variables, self._means[self._chosen(variables)].tolist(), strict=True))
        return dict(zip(self._positions, self._means.tolist(), strict=True))

    def entropy(self, *variables: Label) -> float:
        self._check_exact()
        named, solution = np.array(self._named(variables), int), self._solution
        chosen = self._variables.numbers[named[~self._observed[named]]].tolist()
        if len(chosen) == np.count_nonzero(solution.free):
            return float(solution.log_volume + len(chosen) / 2)
        if len(chosen) < 2:
            return normal_entropy(np.diag(solution.variances[chosen]))
        check_table([len(chosen)] * 2, "the covariance matrix", 4)
        return normal_entropy(solution.joint(chosen))

    def sample(self, n: int, *, seed: Seed = None) -> pd.DataFrame:
        """`n` rows drawn from this distribution."""
        return self._variables.frame(self._solution.sample(self._variables.sample_size(n), seed))

    @property
    def _means(self) -> Floats:
        return self._variables.widened(self._solution.mode())

    @property
    def _observed(self) -> np.ndarray:
        return self._variables.widened(self._solution.free.astype(float), 0) == 0

    def _information(self, target: int) -> Floats:
        """Half the log of the factor by which observing the target shrinks each variance."""
        number, solution = self._variables.numbers[target], self._solution
        given = self._with(number, solution.mode()[number])._solution
        ratios = np.ones(len(given.free))
        np.divide(solution.variances, given.variances, out=ratios, where=given.free)
        return self._variables.widened(np.log(np.maximum(ratios, 1)) / 2, 0)

    def _findings(self) -> list[int]:
        return np.flatnonzero(self._observed & self._variables.random).tolist()

    def _without(self, finding: int) -> Posterior:
        return self._with(self._variables.numbers[finding], np.nan)

    def _with(self, number: int, value: float) -> "GaussianPosterior":
        evidence = self._solution.evidence.copy()
        evidence[number] = value
        solution = self._solution.engine.run(evidence)
        return GaussianPosterior(solution, self._variables, self._normalising)

    def _cells(self, variable: Label, marginal: tuple[float, float]) -> list[str]:
        return [f"{marginal[0]:.6g}", f"{marginal[1] ** 0.5:.6g}"]
