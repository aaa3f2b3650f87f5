"""Conditioning a process on data, and choosing its hyperparameters by the evidence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gmexp._base.errors import DataError, ModelError, warn
from gmexp._base.types import Floats
from gmexp.data.cells import as_points
from gmexp.likelihoods import FixedNormal, FixedNormals
from gmexp.optimize.report import FitReport
from gmexp.potentials.inducing import choose_points, may_be_ids

from .process import Conditioned, Process, TrainingRows
from .regression import ExactRegression, SmallEvidence
from .restarts import Free, has_moved, other_lengthscales, other_periods, tuned_parts, warn_if_poor
from .search import Goal, Search, posterior_of, threads_for
from .tuning import Tuning

PILOT = 8  # rows for each inducing point, in the fit that places them
EXACT_PILOT = 160  # rows in a second, exact one, where a column may hold ids
RESTARTS = 2  # of each kind, while they gain
GAIN = 0.5  # nats, by which a restart must be better
MOVING_STALL = 5e-3  # nats a row in ten iterations, below which inducing points are left alone


def condition(process: Process, data: TrainingRows, alpha: Floats | None = None) -> Conditioned:
    """The posterior: in closed form for fixed normal noise, else by Laplace's method."""
    data = TrainingRows(as_points(data.X), process.likelihood.validate(data.y), data.offset)
    if len({len(part) for part in data}) > 1:
        raise DataError(f"X has {len(data.X)} rows, and y has {len(data.y)}")
    with _solving(process, data):
        posterior = posterior_of(process, data, alpha)
    posterior.forget()
    return posterior


def add_rows(
    posterior: Conditioned, rows: TrainingRows, noise: Floats | None = None
) -> Conditioned:
    """Return a new posterior that has seen more rows, under the same hyperparameters.

    Exact regression extends its Cholesky factor, in time quadratic in all the rows. Laplace's
    method starts from the last mode.

    posterior: from `condition`, `fit_process` or `fit_factor`. It is not changed.
    rows: finite floats, whose `y` has been through the likelihood's `validate`.
    noise: the (n,) known noise variances of those rows, as in `Process.row_noise`.
    """
    process, (old, new) = posterior.process, (len(posterior.data.X), len(rows.X))
    data = TrainingRows(*map(np.concatenate, zip(posterior.data, rows, strict=True)))
    if noise is not None or process.row_noise is not None:
        parts = (process.row_noise, old), (noise, new)
        known = np.concatenate([np.zeros(n) if part is None else part for part, n in parts])
        process = replace(process, row_noise=known)
    if isinstance(posterior, ExactRegression):
        with _solving(process, data):
            found: Conditioned = ExactRegression(process, data, posterior.noise, posterior)
    else:
        alpha = None if posterior.alpha is None else np.pad(posterior.alpha, [(0, new), (0, 0)])
        found = condition(process, data, alpha)
    if not posterior.jitter:
        _warn_of_jitter(found)
    return found


def fit_process(
    starts: Sequence[Process],
    data: TrainingRows,
    *,
    free: Free,
    restraint: float,
    n_inducing: int | None,
    rng: np.random.Generator,
    tuning: Tuning | None = None,
) -> tuple[Conditioned, FitReport]:
    """Return the posterior and a report, after tuning the one of `starts` with most evidence.

    `free` says what the evidence tunes: kernels, by position; "noise", "mean" and "points"; and
    for `FixedNormals`, "loadings". If it is empty, the first start is used as it is.
    `restraint` is the precision of a normal prior on how far each log hyperparameter moves.
    `tuning` has any bounds, priors and restarts, and says when to stop.
    """
    tuning = tuning or Tuning()
    still = {*free} - {"points"}
    goal = Goal(still, restraint, tuning, 1e-6 if tuning.tol is None else 0)
    starts[0].check_overrides(data)
    if still and (tuning.bounds or tuning.priors):
        tuning.check_names(list(filter(None, Search(starts[0], data, goal).names)))
    is_regression = type(starts[0].likelihood) in (FixedNormal, FixedNormals)
    if n_inducing is not None:
        functions = 1 if is_regression else sum(starts[0].counts)
        points = choose_points(starts[0].kernels[0], data.X, n_inducing, rng, functions)
        starts = [replace(start, points=points) for start in starts]
    elif free and starts[0].points is None and not is_regression:
        starts[0].check_room(len(data.X))  # now, and not once the mode has been found
    if n_inducing is None or len(points) < n_inducing or len(points) == len(data.X):
        free = still  # every distinct row is a point already
    elif free:  # the lengthscales from a few rows say where the points are wanted
        rough = goal._replace(stall=MOVING_STALL)
        placed = [_placed(starts, data, max(PILOT * n_inducing, 2000), n_inducing, rough, rng)]
        if is_regression and may_be_ids(data.X).any():
            # Points that begin between ids explain so little that the other columns are given up.
            exact = [replace(start, points=None) for start in starts]
            with suppress(ModelError):
                placed.append(other := _placed(exact, data, EXACT_PILOT, n_inducing, rough, rng))
                if "noise" in free:  # which must take up what the points miss
                    normal: Any = other.likelihood
                    placed.append(replace(other, likelihood=type(normal)(5 * normal.variance)))
        starts = [_best(placed, data, goal)]
    with threads_for(starts[0], data):
        if not free:
            posterior = condition(starts[0], data)
            report = posterior.report
        elif "points" in free:
            stall = MOVING_STALL if tuning.tol is None else 0
            posterior, report = _climb(starts[0], data, goal._replace(free=free, stall=stall))
        else:
            posterior, report = _tune(starts, data, goal, rng)
    _warn_of_jitter(posterior)
    warn_if_poor(posterior, free)
    return posterior, report


def _placed(
    starts: Sequence[Process],
    data: TrainingRows,
    n_rows: int,
    n_inducing: int,
    goal: Goal,
    rng: np.random.Generator,
) -> Process:
    """The process after tuning on a sample of `n_rows`, with points that suit its kernel."""
    rows, known = rng.permutation(len(data.X))[:n_rows], starts[0].row_noise
    pilot = TrainingRows(*(part[rows] for part in data))
    if known is not None:
        starts = [replace(start, row_noise=known[rows]) for start in starts]
    with threads_for(starts[0], pilot):
        tuned = _tune(starts, pilot, goal, rng)[0].process
    points = choose_points(tuned.kernels[0], data.X, n_inducing, rng)
    return replace(tuned, points=points, row_noise=known)


def _climb(
    start: Process, data: TrainingRows, goal: Goal, rng: np.random.Generator | None = None
) -> tuple[Conditioned, FitReport]:
    """The posterior at the local optimum that is uphill of `start`, or of a random point."""
    with _solving(start, data):
        process, report, alpha = Search(start, data, goal).run(rng)
    posterior = condition(process, data, alpha)
    return posterior, report if posterior.report.converged else posterior.report


def _tune(
    starts: Sequence[Process], data: TrainingRows, goal: Goal, rng: np.random.Generator
) -> tuple[Conditioned, FitReport]:
    """`_climb` from the best start, from any random ones, and again if the optimum looks poor."""
    start, free = _best(starts, data, goal), goal.free
    posterior, report = _climb(start, data, goal)

    def improves(other: Process, rng: np.random.Generator | None = None) -> bool:
        nonlocal posterior, report
        with suppress(ModelError):  # a start that we made up may be invalid for a user's kernel
            found = _climb(other, data, goal, rng)
            if found[1].objective < report.objective - (GAIN if rng is None else GAIN / 500):
                posterior, report = found
                return True
        return False

    periods = tuned_parts(posterior.process, free, data.X.shape[1], "period")
    if any(has_moved(part, start) for part in periods):
        # Early steps, while the other hyperparameters are far off, can throw a period away.
        held = start
        for part in periods:
            held = part.changed(held, fixed=[*np.ravel(part.kernel.fixed).tolist(), "period"])
        if any(len(kernel.theta) for kernel in held.kernels):
            held = _climb(held, data, goal)[0].process
            for part in periods:
                held = part.changed(held, fixed=part.kernel.fixed)
            improves(held)
    for propose in (other_periods, other_lengthscales):
        for _ in range(RESTARTS):
            others = propose(start, posterior, free)
            if not (others and improves(_best(others, data, goal))):
                break
    for _ in range(goal.tuning.n_restarts):
        improves(start, rng)
    return posterior, report


def _best(starts: Sequence[Process], data: TrainingRows, goal: Goal) -> Process:
    """The start with most evidence. A later one must be clearly better, so rounding never decides.

    One that cannot be conditioned on is passed over; if none can, this is the first.
    """
    scores, small = np.full(len(starts), -np.inf), None
    for k, start in enumerate(starts if len(starts) > 1 else []):
        penalty, evidence = k / 1000, None
        if goal.tuning.bounds or goal.tuning.priors:
            search = Search(start, data, goal)
            assert search.limits is not None
            start = search.process(search.first)
            penalty += search.limits.penalty(search.first)[0]
        with suppress(ModelError):
            if SmallEvidence.suits(start, data):
                small = SmallEvidence(start, data, 0, small)
                evidence = small.log_evidence()
            evidence = condition(start, data).log_evidence if evidence is None else evidence
            scores[k] = evidence - penalty
    return starts[int(np.where(np.isnan(scores), -np.inf, scores).argmax())]


@contextmanager
def _solving(process: Process, data: TrainingRows) -> Iterator[None]:
    """Choose BLAS's threads, and turn a failed factorisation into a `ModelError`."""
    try:
        with threads_for(process, data):
            yield
    except np.linalg.LinAlgError as error:
        kernels = ", ".join(map(repr, process.kernels))
        raise ModelError(f"{error} under {kernels}; check the kernel and its scale") from None


def _warn_of_jitter(posterior: Conditioned) -> None:
    if posterior.jitter:
        warn(f"a jitter of {posterior.jitter:.2g} was added to the noise variance", UserWarning)
