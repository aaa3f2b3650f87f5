"""The search for EM's best optimum where a label is hidden: starts by k-means, and restarts."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.types import Floats, Offsets
from gmexp.kernels import Linear
from gmexp.optimize.em import best_run
from gmexp.optimize.report import FitReport
from gmexp.potentials.inducing import choose_points, nearest_centres

THOROUGH = 6  # from this many starts on, more are made while their results disagree
MORE = 4  # at most this many for each that was asked for,
BUDGET = 2**25  # and only until all the runs together have computed this many scores
OVERHEAD = 2000  # the fixed cost of an iteration, in scores

Run = tuple[Any, FitReport]


class Restarts(NamedTuple):
    """How runs on `n_rows` compare. An iteration costs about as much as `passes` of an HMM's."""

    n_rows: float
    n_states: int
    is_collapsed: Callable[[Any], bool]
    passes: int = 1
    rounding: float = 1e-13

    def best(self, runs: Iterable[Run]) -> Run:
        """The run of least objective, preferring any in which no variance collapsed."""
        runs = list(runs)
        sound = [run for run in runs if not self.is_collapsed(run[0])]
        return best_run(sound or runs, self.rounding)

    def agree(self, one: Run, other: Run) -> bool:
        """Whether two runs count as one optimum."""
        return abs(one[1].objective - other[1].objective) <= self._margin

    def search(
        self, run: Callable[[int], Run], n_init: int, has_vote: Callable[[int], Any] | None = None
    ) -> Run:
        """The best of `n_init` attempts, and of a few more like the second if their optima differ.

        Only attempts that have a vote count towards agreement; by default, all do.
        """
        runs = [run(attempt) for attempt in range(n_init)]
        votes = [own for attempt, own in enumerate(runs) if not has_vote or has_vote(attempt)]
        cost = self.passes * (self.n_rows * self.n_states + OVERHEAD)
        for _ in range(MORE * n_init if n_init >= THOROUGH else 0):
            best, ends = self.best(runs), np.sort([report.objective for _, report in votes])
            n_optima = 1 + np.sum(np.diff(ends) > self._margin)
            if (
                sum(self.agree(best, vote) for vote in votes) > n_optima
                or cost * sum(report.n_iter for _, report in runs) > BUDGET
                or not best[1].converged
            ):
                break
            runs.append(run(1))
            votes.append(runs[-1])
        return self.best(runs)

    @property
    def _margin(self) -> float:
        return 0.5 + 1e-4 * self.n_rows


def clusters(points: Floats, count: int, rng: np.random.Generator) -> Offsets:
    """Each point's nearest centre, of those that k-means finds in a small sample."""
    sample = points[rng.integers(len(points), size=40 * count)]
    return nearest_centres(points, choose_points(Linear(), sample, count, rng))
