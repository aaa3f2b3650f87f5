"""A model's answer to one query, in the user's labels."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from gmexp._base import html
from gmexp._base.caching import cached_property
from gmexp._base.errors import DataError, GmexpError, UnsupportedError
from gmexp._base.types import Floats, Label
from gmexp.data.frames import name_index
from gmexp.data.states.variables import position_of

from .engine import Solution


class Posterior:
    """The distribution given evidence, from `infer`. `exact` is False if it is approximate."""

    _HEADINGS: ClassVar[tuple[str, str]]

    def __init__(
        self, solution: Solution, positions: Mapping[Label, int], normaliser: Callable[[], float]
    ) -> None:
        """`normaliser` gives the log-partition with no evidence, by the same method."""
        self._solution, self._positions, self._normaliser = solution, positions, normaliser
        self.exact: bool = solution.exact
        self.converged: bool = solution.converged
        self.bound: str | None = solution.bound

    @property
    def log_partition(self) -> float:
        """The log of the sum of the unnormalised probabilities that agree with the evidence."""
        return self._solution.log_partition

    @cached_property
    def log_evidence(self) -> float:
        """log P(evidence). From an approximate method on an MRF it is an estimate, and no bound."""
        return self.log_partition - self._normaliser()

    @property
    def diagnostics(self) -> dict[str, Any]:
        """A dict of the method's own measurements, such as its number of iterations."""
        return self._solution.diagnostics

    def modes(self, k: int, *variables: Label) -> list[tuple[dict[Label, Label], float]]:
        """The `k` most probable assignments, best first, as `(dict, log probability)`.

        They are of the named discrete `variables`, with the others summed out, or else of all.
        Probabilities are given the evidence. The list is shorter if fewer are possible.
        """
        raise UnsupportedError("modes lists states, and real variables have none; use mode()")

    def entropy(self, *variables: Label) -> float:
        """The joint entropy of the named variables, or of all, in nats.

        Observed variables add nothing. That of real variables is the differential entropy.
        """
        raise self._solution.lacks("the entropy")

    def mutual_information(self, target: Label) -> pd.Series:
        """Each other unobserved variable's mutual information with `target`, largest first.

        It is in nats, given the evidence: the entropy that `target` is expected to lose if that
        variable is observed next. It is NaN where there is no exact value.
        """
        position = self._target(target)
        others = ~self._observed & (np.arange(len(self._positions)) != position)
        index = name_index(list(self._positions)).set_names(["variable"])
        found = pd.Series(self._information(position), index, name=target)
        return found[others].sort_values(ascending=False, kind="stable")

    def finding_effects(self, target: Label) -> pd.DataFrame:
        """How far each finding moves `target`, given all the other findings, largest first.

        A row is a variable that is observed or has a likelihood. A column is a state of `target`,
        or the mean or variance of a real one. A cell is its value now, less that without the
        finding, or NaN if there is no exact answer without it.
        """
        self._target(target)
        now, names = self._summary(target), list(self._positions)
        findings = self._findings()
        values = np.full((len(findings), len(now)), np.nan)
        for row, v in zip(values, findings, strict=True):
            with suppress(UnsupportedError):
                row[:] = now - self._without(v)._summary(target)
        index = name_index([names[v] for v in findings]).set_names(["finding"])
        sizes = abs(values[:, : 1 if now.name == "moments" else None]).sum(axis=1)
        return pd.DataFrame(values, index, now.index).iloc[(-sizes).argsort(kind="stable")]

    def sensitivity(self, target: Label, state: Label) -> pd.DataFrame:
        """The derivative of `P(target = state | evidence)` in each table entry, largest first.

        A row has the entry's `variable` and `state`, the dict of parents' states that it is
        `given`, its `value` and the `derivative`. As an entry moves, the rest of its row keeps its
        proportions, or shares equally if it is all 0. In an undirected model the value is a
        log-potential, and moves alone.
        """
        raise UnsupportedError("sensitivity is for a model of discrete tables, with no covariates")

    def __repr__(self) -> str:
        kind = "exact" if self.exact else "approximate" if self.converged else "not converged"
        return f"<Posterior of {len(self._positions)} variables by {self._solution.method}: {kind}>"

    def _repr_html_(self) -> str | None:
        try:
            marginals = self.marginals()  # type: ignore[attr-defined]
        except GmexpError:
            return None
        shown = islice(marginals.items(), html.MOST_ROWS)
        rows = [[html.text(v), *self._cells(v, marginal)] for v, marginal in shown]
        return html.table(self, ["variable", *self._HEADINGS], rows, len(marginals))

    def _cells(self, variable: Label, marginal: Any) -> list[str]:
        """One variable's HTML under `_HEADINGS`."""
        raise NotImplementedError

    @property
    def _observed(self) -> np.ndarray:
        """A mask of the variables whose values are known."""
        raise NotImplementedError

    def _information(self, target: int) -> Floats:
        """Each variable's mutual information with this one."""
        raise NotImplementedError

    def _findings(self) -> list[int]:
        """The variables that are observed, or have a likelihood."""
        raise NotImplementedError

    def _without(self, finding: int) -> "Posterior":
        """The posterior in which nothing is known of this variable."""
        raise NotImplementedError

    def _summary(self, variable: Label) -> pd.Series:
        """A variable's probabilities, or its mean and variance."""
        self._check_exact()
        if isinstance(found := self.marginal(variable), pd.Series):  # type: ignore[attr-defined]
            return found
        if np.ndim(found.mean()):
            raise UnsupportedError(f"a target is a label or one number, unlike {variable!r}")
        index = pd.Index(["mean", "variance"]).set_names([variable])
        return pd.Series([found.mean(), found.var()], index, name="moments")

    def _check_exact(self) -> None:
        if not self.exact:
            raise self._needs_exact()

    def _needs_exact(self) -> UnsupportedError:
        return self._solution.lacks("explanations; use method='exact'")

    def _target(self, variable: Label) -> int:
        self._check_exact()
        if self._observed[position := position_of(variable, self._positions)]:
            raise DataError(f"the target {variable!r} is known already; leave it unobserved")
        return position

    def _named(self, variables: tuple[Label, ...]) -> list[int]:
        """The positions of these variables, or of all if there are none."""
        return self._chosen(variables) if variables else list(range(len(self._positions)))

    def _chosen(self, variables: tuple[Label, ...]) -> list[int]:
        positions = [position_of(variable, self._positions) for variable in variables]
        if not positions or len(set(positions)) < len(positions):
            raise DataError(f"a marginal is of one or more different variables, not {variables!r}")
        return positions
