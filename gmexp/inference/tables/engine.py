"""The base of methods on tables: queries on a batch of rows, derived from `solve`."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np

from gmexp._base.errors import ImpossibleEvidenceError
from gmexp._base.memory import check_rows
from gmexp._base.threads import merged, share, spans
from gmexp._base.types import Codes, Floats
from gmexp.data.rows import Rows
from gmexp.inference.engine import Engine, Solution
from gmexp.structure.cliques import CliqueTable


class TableEngine(Engine):
    """The base of a method for discrete variables. A subclass writes `solve(evidence)`.

    `theta` holds the log-potentials of `cliques`, each finite or -inf. Evidence is the position of
    each variable's state, or -1. An impossible row gives -inf and NaN, and adds no statistics.
    """

    real = False
    mode_only: ClassVar[bool] = False  # whether `solve` is itself the search for the mode
    always_exact: ClassVar[bool] = False  # if so, any exact algorithm may stand in for it
    solves_lazily: ClassVar[bool] = False  # whether a solution works only when it is read
    # A search for the mode that takes a `Pairwise`, the edges' names and the options. It saves a
    # clique table, and is given two states, or tables with no zero.
    pairwise_solution: ClassVar[Callable[..., Solution] | None] = None

    cliques: CliqueTable = field(kw_only=False)

    @property
    def no_evidence(self) -> Codes:
        return np.full(len(self.cliques.cards), -1, np.int32)

    def check_room(self) -> None:
        """Raise TooLargeError now, if the run with no evidence would."""

    def log_masses(self, rows: Rows) -> Floats:
        """`g` with each row clamped."""
        return np.array(self._each(rows, lambda solution: solution.log_partition, -np.inf))

    def marginals(self, rows: Rows, variable: int) -> Floats:
        """One variable's marginal given each row, rows by states."""
        start, end = self.cliques.state_starts[variable : variable + 2]
        check_rows(len(rows), 2 * int(end - start))
        unknown = np.full(end - start, np.nan)
        found = self._each(rows, lambda solution: solution.marginals()[start:end].copy(), unknown)
        return np.reshape(found, (len(rows), end - start))

    def modes(self, rows: Rows) -> Codes:
        """The mode given each row, variables by rows; -1 throughout a row with no mass."""

        def mode(solution: Solution) -> Codes:
            try:
                return solution.mode()
            except ImpossibleEvidenceError:  # which only the search for a mode has shown
                return self.no_evidence

        check_rows(len(rows), len(self.cliques.cards))
        found = self._each(rows, mode, self.no_evidence)
        return np.array(found, np.int32).reshape(len(rows), len(self.cliques.cards)).T

    def expected(self, rows: Rows) -> tuple[float, Floats]:
        """`g` and `mu` with each row clamped, summed with the rows' weights."""

        def one(span: slice) -> tuple[float, Floats]:
            solution, weight = self.run(rows.block(span)[:, 0]), rows.weights_in(span)[0]
            if not weight or not solution.possible:
                return -np.inf if weight else 0.0, np.zeros(self.cliques.size)
            return weight * solution.log_partition, weight * solution.statistics()

        return merged(one, spans(len(rows), 1), self.n_jobs) or (0.0, np.zeros(self.cliques.size))

    def batch_statistics(self, thetas: Floats) -> Floats:
        """`mu` at each row of `thetas`, which needs no `g`; NaN where nothing is possible."""
        nothing = np.full(self.cliques.size, np.nan)
        return np.array(self._at_each(thetas, lambda solution: solution.statistics(), nothing))

    def batch_modes(self, thetas: Floats) -> Codes:
        """The mode at each row of `thetas`, variables by rows; -1 where nothing is possible."""
        found = self._at_each(thetas, lambda solution: solution.mode(), self.no_evidence)
        return np.array(found, np.int32).T

    def _at_each(self, thetas: Floats, answer: Callable[[Solution], Any], impossible: Any) -> Any:
        def one(theta: Floats) -> Any:
            engine = replace(self, theta=theta)
            solution = engine.run(self.no_evidence)
            self.unconverged |= engine.unconverged
            return answer(solution) if solution.possible else impossible

        return share(one, list(thetas), self.n_jobs)

    def _each(self, rows: Rows, answer: Callable[[Solution], Any], impossible: Any) -> list[Any]:
        def one(span: slice) -> Any:
            solution = self.run(rows.block(span)[:, 0])
            return answer(solution) if solution.possible else impossible

        return share(one, spans(len(rows), 1), self.n_jobs)


def weighted_sum(weights: Floats, logs: Floats) -> float:
    """Their dot product, in which 0 * -inf is 0."""
    return float(np.sum(weights * np.where(weights != 0, logs, 0)))
