"""The one descent loop, with L-BFGS and Newton directions.

SciPy's L-BFGS-B cannot back out of an infinite objective, take an L1 penalty or work in an RKHS,
and its own step outweighs a pass over the data on a large CRF.

A vector here has one row, or two under a metric M: `v` and `M v`. Sums of vectors carry both, so
an iteration applies M once, to the new gradient.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg.blas import daxpy, saxpy

from gmexp._base.checks import check_stopping
from gmexp._base.errors import ModelError
from gmexp._base.types import Floats

from .report import FitReport, Progress

Objective = Callable[..., tuple[float, Floats]]
Operator = Callable[[Floats], Floats]

ROUNDING = 1e-13  # of an objective, relative
PERIOD = 10  # iterations over which `stall` is judged


class Direction(Protocol):
    def propose(self, point: Floats, gradient: Floats) -> Floats:
        """The step to try first."""

    def learn(self, step: Floats, change: Floats) -> None:
        """Take note of a step that was made, and of the gradient's change along it."""

    def forget(self) -> bool:
        """After a failed search: whether there is now another step to propose."""


class LBFGS:
    """Quasi-Newton steps. `scales` is a guess at the inverse Hessian: its diagonal, or a map.

    With `single`, steps are remembered and proposed in single precision, so twice as many cost the
    same. That suits only a well-scaled problem with no metric.
    """

    def __init__(
        self, memory: int = 10, scales: Floats | Operator | None = None, single: bool = False
    ) -> None:
        self.pairs: deque[tuple[Floats, Floats, float]] = deque(maxlen=memory)
        self.scales = scales
        self.dtype: Any = np.float32 if single else np.float64
        self.axpy = saxpy if single else daxpy

    def propose(self, point: Floats, gradient: Floats) -> Floats:
        step, parts = np.negative(gradient, dtype=self.dtype), []
        for moved, change, curvature in reversed(self.pairs):
            parts.append(_inner(moved, step) / curvature)
            self.axpy(change.ravel(), step.ravel(), a=-parts[-1])
        step = self.precondition(step)
        if not self.pairs:
            return step / max(1.0, _norm(step))
        _, change, curvature = self.pairs[-1]
        step *= curvature / _inner(change, self.precondition(change))
        for (moved, change, curvature), part in zip(self.pairs, reversed(parts), strict=True):
            self.axpy(moved.ravel(), step.ravel(), a=part - _inner(change, step) / curvature)
        return np.asarray(step, np.float64)

    def learn(self, step: Floats, change: Floats) -> None:
        step, change = np.asarray(step, self.dtype), np.asarray(change, self.dtype)
        curvature = _inner(step, change)
        least = 1e-30 if self.dtype is np.float32 else 1e-300
        if curvature > least and _inner(change, change) > least:
            self.pairs.append((step, change, curvature))

    def forget(self) -> bool:
        remembered = bool(self.pairs)
        self.pairs.clear()
        return remembered

    def precondition(self, vector: Floats) -> Floats:
        if callable(self.scales):
            return np.asarray(self.scales(vector), self.dtype)
        return vector if self.scales is None else np.multiply(vector, self.scales, dtype=self.dtype)


class BFGS:
    """The steps of `LBFGS` with no limit on memory, from dense matrices: for a few variables.

    The inverse Hessian is `size * prior + learnt`, and each step updates both matrices.
    """

    prior: Floats
    learnt: Floats

    def __init__(self, scales: Floats) -> None:
        self.scales, self.identity = scales, np.eye(len(scales))
        self.size: float | None = None
        self.forget()

    def propose(self, point: Floats, gradient: Floats) -> Floats:
        if self.size is None:
            step = -gradient * self.scales
            return step / max(1.0, _norm(step))
        return -gradient.dot(self.size * self.prior + self.learnt)

    def learn(self, step: Floats, change: Floats) -> None:
        curvature = _inner(step, change)
        if curvature > 1e-300 and (size := _inner(change, change * self.scales)) > 1e-300:
            scaled = step / curvature
            turn = self.identity - change.T.dot(scaled)
            self.prior = turn.T.dot(self.prior).dot(turn)
            self.learnt = turn.T.dot(self.learnt).dot(turn) + step.T.dot(scaled)
            self.size = curvature / size

    def forget(self) -> bool:
        remembered, self.size = self.size is not None, None
        self.prior, self.learnt = np.diag(self.scales), 0 * self.identity
        return remembered


class Newton:
    """Steps from `solve(x, gradient)`, which applies the inverse Hessian at x, or nearly."""

    def __init__(self, solve: Callable[..., Floats]) -> None:
        """Under a metric, each argument and the result has two rows: `v` and `M v`."""
        self.solve = solve

    def propose(self, point: Floats, gradient: Floats) -> Floats:
        if len(point) == 1:
            return -self.solve(point[0], gradient[0])[None]
        return -self.solve(point, gradient)

    def learn(self, step: Floats, change: Floats) -> None:
        pass

    def forget(self) -> bool:
        return False


def conjugate_gradients(
    product: Operator,
    residual: Floats,
    tolerance: Callable[[float], float],
    max_iter: int,
    precondition: Operator = lambda residual: residual,
    inner: Callable[[Floats, Floats], Any] = np.vdot,
) -> tuple[Floats, float]:
    """Solve `product(x) = residual`, until its squared norm shrinks by `tolerance(squared norm)`.

    Return x and an error: 0 if it converged, infinity after `max_iter` steps, or the squared norm
    that was left when a direction had no positive curvature.
    """
    x, search = np.zeros_like(residual), precondition(residual)
    size = float(inner(residual, search))
    enough = size * tolerance(size)
    for _ in range(max_iter):
        image = product(search)
        curvature = float(inner(image, search))
        if not 0 < 1e-12 * size < curvature < np.inf:
            return x, size
        x, residual = x + size / curvature * search, residual - size / curvature * image
        scaled = precondition(residual)
        size, previous = float(inner(residual, scaled)), size
        if size <= enough:
            return x, 0.0
        search = scaled + size / previous * search
    return x, np.inf


def truncated_newton(hessian: Operator, gradient: Floats) -> Floats:
    """Return a rough solution of `hessian(step) = gradient`, tighter as the gradient vanishes."""
    step, _ = conjugate_gradients(hessian, gradient, lambda s: min(0.1, max(s**0.5, 1e-8)), 200)
    return step if step.any() else gradient


class _Point(NamedTuple):
    vector: Floats
    value: float
    gradient: Floats  # of the smooth part, in one row


def minimize(
    objective: Objective,
    start: Floats,
    direction: Direction | None = None,
    *,
    tol: float,
    max_iter: int,
    stall: float = 0.0,
    l1: Floats | float | None = None,
    metric: Operator | None = None,
    title: str | None = "fit",
    measure: Callable[[Floats, Floats], float] | None = None,
    rounding: float = ROUNDING,
) -> tuple[Floats, FitReport]:
    """Minimise `objective(x) + sum(l1 * abs(x))`, by L-BFGS unless told otherwise.

    `objective` gives a value, infinite outside its domain, and a fresh gradient. Under a `metric`
    it is called as `objective(x, metric(x))`, and gives the `r` whose `metric(r)` is the gradient.

    It has converged when the gradient's largest entry (its norm, under a metric) is below `tol`,
    or when ten iterations gain less than the fraction `stall`. With both 0 it runs `max_iter`.
    `measure(x, gradient)` replaces that size of the gradient, and is called once before each step.
    Values that differ by less than the fraction `rounding` are compared by their slopes.
    """
    check_stopping(tol, max_iter)
    direction = direction or LBFGS()

    def lift(vector: Floats) -> Floats:
        return vector[None] if metric is None else np.stack([vector, metric(vector)])

    def evaluate(vector: Floats) -> _Point:
        value, gradient = objective(*vector)
        value = value if l1 is None else value + np.sum(l1 * abs(vector[0]))
        return _Point(vector, float(value) if abs(value) < np.inf else np.inf, gradient)

    point = evaluate(lift(np.array(start, np.float64)))
    if point.value == np.inf:
        raise ModelError("the fit cannot start: the data is impossible at the starting parameters")
    gradient, stuck = lift(point.gradient), False
    with Progress(title, max_iter) as progress:
        while True:
            progress.record(point.value)
            steepest = gradient if l1 is None else _least_subgradient(point, l1)
            size = abs(steepest).max(initial=0) if metric is None else _norm(steepest)
            size = size if measure is None else measure(point.vector, steepest)
            if size < tol:
                return point.vector[0], progress.report(True, "the gradient vanished")
            gain = progress.history[-PERIOD - 1 :][0] - point.value
            if progress.n_iter >= PERIOD and abs(gain) < stall * abs(point.value):
                return point.vector[0], progress.report(True, "the objective stopped falling")
            if progress.n_iter == max_iter:
                reason = f"max_iter was reached with a gradient of {size:.2g}"
                return point.vector[0], progress.report(False, reason)
            found = None
            while found is None and not stuck:
                step = direction.propose(point.vector, steepest)
                found = _search(evaluate, point, step, steepest, l1 is not None, rounding)
                stuck = found is None and not direction.forget()
            if found is not None:
                gradient, before = lift(found.gradient), gradient
                direction.learn(found.vector - point.vector, gradient - before)
                point = found
            elif tol or stall:
                if gain < stall * abs(point.value) and size**2 <= stall * abs(point.value):
                    return point.vector[0], progress.report(True, "the objective stopped falling")
                reason = f"the line search failed with a gradient of {size:.2g}"
                return point.vector[0], progress.report(False, reason)


def _search(
    evaluate: Callable[[Floats], _Point],
    start: _Point,
    step: Floats,
    steepest: Floats,
    orthant: bool,
    rounding: float,
) -> _Point | None:
    """A point that meets Wolfe's conditions, or failing that one that is lower."""
    if orthant:  # OWL-QN: a weight may reach zero in one step, and never cross it
        signs = np.where(start.vector == 0, -np.sign(steepest), np.sign(start.vector))
        step = np.where((start.vector == 0) & (step * signs <= 0), 0, step)
    slope = _inner(steepest, step)
    if not slope < 0:
        return None
    low, high, length, best = 0.0, np.inf, 1.0, None
    for _ in range(40):
        vector = start.vector + (step if length == 1 else length * step)
        if orthant:
            vector[vector * signs < 0] = 0
        trial = evaluate(vector)
        rise = trial.value - start.value
        new_slope = trial.gradient @ step[-1] if rise < np.inf else np.inf
        if orthant and rise < np.inf:
            new_slope += slope - start.gradient @ step[-1]
        # Near the optimum values differ by rounding alone, and only slopes can tell.
        level = abs(rise) <= rounding * max(abs(start.value), 1e-3)
        lower = new_slope <= -0.8 * slope if level else rise <= 1e-4 * length * slope
        if lower and (new_slope >= 0.9 * slope or (not level and (orthant or high < np.inf))):
            return trial
        if lower:
            low, best = length, best if level else trial
        else:
            high = length
        if high == np.inf:
            length *= 4
        elif low or level or rise == np.inf:
            length = (low + high) / 2
        else:  # the least of the parabola through both ends
            length *= min(0.5, max(0.1, -slope * length / (2 * (rise - slope * length))))
    return best


def _least_subgradient(point: _Point, l1: Floats | float) -> Floats:
    shrunk = point.gradient - np.clip(point.gradient, -l1, l1)
    return np.where(point.vector == 0, shrunk, point.gradient + l1 * np.sign(point.vector))


def _inner(a: Floats, b: Floats) -> float:
    return float(a[0].dot(b[-1]))


def _norm(vector: Floats) -> float:
    return abs(_inner(vector, vector)) ** 0.5
