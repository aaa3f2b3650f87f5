"""The one EM loop, with restarts."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from gmexp._base.checks import check_stopping
from gmexp._base.errors import ModelError

from .report import FitReport, Progress

Parameters = TypeVar("Parameters")
Statistics = TypeVar("Statistics")


def expectation_maximization(
    expect: Callable[[Parameters], tuple[float, Statistics]],
    maximize: Callable[[Statistics, Parameters], Parameters],
    starts: Iterable[Parameters],
    *,
    tol: float,
    max_iter: int,
    scale: float = 1.0,
) -> tuple[Parameters, FitReport]:
    """The best of one run from each start.

    `expect` gives the objective to minimise, and the statistics from which `maximize` makes new
    parameters. A run has converged when an iteration gains less than `tol * scale`. The number of
    rows is a good scale; the objective is not, since it shifts with the data's units.
    """
    check_stopping(tol, max_iter)

    def run(parameters: Parameters) -> tuple[Parameters, FitReport]:
        value, statistics = expect(parameters)
        if not np.isfinite(value):
            raise ModelError("EM cannot start: the data is impossible at the starting parameters")
        with Progress("EM", max_iter) as progress:
            progress.record(value)
            while progress.n_iter < max_iter:
                proposal = maximize(statistics, parameters)
                new_value, new_statistics = expect(proposal)
                gain = value - new_value
                if not (np.isfinite(new_value) and gain >= -1e-10 * max(abs(value), scale)):
                    return parameters, progress.report(False, "a step would worsen the objective")
                if gain >= -1e-14 * abs(value):  # a step can mend digits that the value cannot show
                    parameters, value, statistics = proposal, min(value, new_value), new_statistics
                progress.record(value)
                if tol and gain < tol * scale:
                    return parameters, progress.report(True, "the objective stopped falling")
            return parameters, progress.report(False, "max_iter was reached")

    return best_run(map(run, starts))


def best_run(
    runs: Iterable[tuple[Parameters, FitReport]], rounding: float = 1e-13
) -> tuple[Parameters, FitReport]:
    """Return the run of least objective; of those that differ only by rounding, the first."""
    best = next(runs := iter(runs))
    for run in runs:
        if run[1].objective + rounding * abs(run[1].objective) < best[1].objective:
            best = run
    return best
