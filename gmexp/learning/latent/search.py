"""One climb of the evidence, from one start."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm

from gmexp._base.errors import ModelError
from gmexp._base.threads import serial_blas
from gmexp._base.types import Floats
from gmexp.kernels import RBF, Kernel, Matern
from gmexp.kernels.fixed_rows import gram_function, theta_names
from gmexp.likelihoods import FixedNormal, FixedNormals
from gmexp.optimize.descent import BFGS, LBFGS, minimize
from gmexp.optimize.report import FitReport
from gmexp.potentials.inducing import categorical_columns, sensitivity

from .laplace import Laplace
from .outputs import ExactOutputs, InducingOutputs
from .process import Conditioned, Process, TrainingRows
from .regression import ExactRegression, InducingRegression, SmallEvidence
from .restarts import Free
from .tuning import Limits, Tuning

NOISE_FLOOR = 1e-10  # of the prior variance, which keeps noise-free data well conditioned
SMALL_FLOOR = 1e-12  # the same on a few rows, where less rounding builds up
NOISELESS = 1e-5  # of the data's variance, below which a learnt noise is as good as none
WALL = 20.0  # a log hyperparameter that has moved this far is pushed back
PATIENCE = 12  # evaluations without a gain, after which only rounding is left
SETTLED = 3  # the same, where the gradient is small too
NEGLIGIBLE = 5e-4  # nats in a step, at which a fit of several outputs may end
MEMORY = 30  # of L-BFGS; fewer hyperparameters than this get a dense inverse Hessian


class Goal(NamedTuple):
    """What a search moves and minimises; see `fit_process`."""

    free: Free
    restraint: float
    tuning: Tuning
    stall: float  # nats a row in ten iterations, below which it stops


def posterior_of(process: Process, data: TrainingRows, near: Any) -> Conditioned:
    """The posterior, from checked rows. It may raise `LinAlgError`."""
    if type(process.likelihood) is FixedNormals:
        return (ExactOutputs if process.points is None else InducingOutputs)(process, data)
    if type(process.likelihood) is not FixedNormal:
        return Laplace(process, data, near)
    kind = ExactRegression if process.points is None else InducingRegression
    return kind(process, data, process.likelihood.variance)


@contextmanager
def threads_for(process: Process, data: TrainingRows) -> Iterator[None]:
    """BLAS's own threads pay only on large factors; elsewhere they spin against ours."""
    order = len(data.X if process.points is None else process.points)
    with serial_blas() if order < 1200 else nullcontext():
        yield


class Search:
    """The free hyperparameters as one vector of changes from `start`; all but a few are logs."""

    def __init__(self, start: Process, data: TrainingRows, goal: Goal) -> None:
        self.start, self.data, self.goal, free = start, data, goal, goal.free
        origins: dict[int | str, Floats] = {k: each.theta for k, each in enumerate(start.kernels)}
        self.thetas = list(origins.values())
        normal = start.likelihood
        noise = normal.variance if isinstance(normal, FixedNormal | FixedNormals) else 1
        origins |= {
            "noise": np.log([noise * goal.tuning.noise_unit]).ravel(),
            "loadings": np.zeros(start.loadings.size),
            "mean": np.zeros(len(start.mean)),
            "points": np.zeros(0 if start.points is None else start.points.size),
        }
        self.places: dict[int | str, slice] = {}
        self.size = 0
        for name in filter(free.__contains__, origins):
            self.places[name] = slice(self.size, self.size + len(origins[name]))
            self.size += len(origins[name])
        self.origin = np.concatenate([origins[name] for name in self.places])
        self.restraint = np.full(self.size, goal.restraint)
        if "points" in free:  # a point moves in lengthscales, or deviations if those are long
            self.restraint[self.places["points"]], spread = 0, data.X.std(axis=0)
            self.stride = spread / np.maximum(sensitivity(start.kernels[0], data.X) * spread, 0.1)
            self.stride[categorical_columns(start.kernels[0], data.X)] = 0
        self.limits = self._limits() if goal.tuning.bounds or goal.tuning.priors else None
        is_small = "mean" not in free and SmallEvidence.suits(start, data)
        self.floor = SMALL_FLOOR if is_small and "noise" in free else NOISE_FLOOR
        self.small = SmallEvidence(start, data, self.floor) if is_small else None
        self.gain = np.inf  # of the last step
        self.level, self.least, self.idle = 0.0, np.inf, 0
        self.gradient = np.full(self.size, np.inf)  # at the least objective
        self.mean: Floats | None = None  # there too, if it has a closed form
        self.trail: tuple[Floats, Floats] | None = None

    @property
    def names(self) -> list[str]:
        """The hyperparameter of each entry of the vector; "" for a mean, a loading or a point."""
        names = [""] * self.size
        for owner, place in self.places.items():
            if isinstance(owner, int):
                names[place] = theta_names(self.start.kernels[owner])
            elif owner == "noise":
                names[place] = ["noise"] * (place.stop - place.start)
        return names

    @property
    def first(self) -> Floats:
        """The vector of the start, moved within any bounds."""
        return np.zeros(self.size) if self.limits is None else self.limits.clip(np.zeros(self.size))

    def run(
        self, rng: np.random.Generator | None = None
    ) -> tuple[Process, FitReport, Floats | None]:
        """The best process, a report on minus its log evidence and log prior, and its `alpha`.

        With `rng` it starts at random.
        """
        n, tuning, first = len(self.data.X), self.goal.tuning, self.first
        self.centre = first
        if rng is not None:
            limits = self.limits or self._limits()
            first = limits.clip(self.centre + (limits.draw(rng) - self.centre).clip(-WALL, WALL))
        tol = 1e-3 + 1e-5 * n if tuning.tol is None else tuning.tol

        stall = self.goal.stall
        if stall and "loadings" in self.places:  # the data hardly settles the last of many
            stall = max(stall, 1e-6 * self.start.loadings.size)

        def steepest(_: Floats, gradient: Floats) -> float:
            """Zero once rounding hides any gain, unless the user has set `tol`."""
            size = float(np.maximum.reduce(abs(gradient), None, initial=0))
            # The gradient in the loadings stays large for many steps after the last real gain.
            settled = self.idle >= SETTLED or ("loadings" in self.places and self.gain < NEGLIGIBLE)
            return 0 if settled and size < 20 * tol and tuning.tol is None else size

        with threads_for(self.start, self.data), np.errstate(all="ignore"):
            scales = self._scales()
            vector, report = minimize(
                self._objective,
                first,
                BFGS(scales) if self.size < MEMORY else LBFGS(MEMORY, scales),
                tol=tol,
                stall=stall,
                max_iter=tuning.max_iter,
                title="evidence",
                measure=steepest,
            )
        history = [float(value + self.level) for value in report.history]
        report = replace(report, objective=history[-1], history=history)
        # Where the data is free of noise, rounding spoils the gradient before it vanishes.
        level = abs(self.gradient).max(initial=0) < 1 + n / 20 or (
            report.n_iter > 3 and np.ptp(history[-3:]) < n / 100
        )
        process = self.process(vector if self.limits is None else self.limits.fold(vector)[0])
        if "noise" in self.places and isinstance(process.likelihood, FixedNormal):
            level |= process.likelihood.variance < NOISELESS * self.data.y.var()
            if self.limits is not None:  # the floor must not lift it past its bound
                most = np.exp(self.origin + self.limits.high)[self.places["noise"]].item()
                noise = min(process.likelihood.variance, most / tuning.noise_unit)
                process = replace(process, likelihood=FixedNormal(noise))
        if self.mean is not None:
            process = replace(process, mean=self.mean)
        if isinstance(process.likelihood, FixedNormals):
            level |= (process.likelihood.variance < NOISELESS * np.nanvar(self.data.y)).any()
        if not report.converged and report.n_iter < tuning.max_iter and level:
            report = replace(report, converged=True, reason="the evidence is level, to rounding")
        if "noise" not in self.places:  # a noise that is held comes back without the floor
            process = replace(process, likelihood=self.start.likelihood)
        return process, report, self.trail[0] if self.trail else None

    def process(self, vector: Floats) -> Process:
        start, moves = self.start, {name: vector[place] for name, place in self.places.items()}
        kernels = [
            kernel.with_theta(self.thetas[k] + moves[k]) if k in moves else kernel
            for k, kernel in enumerate(start.kernels)
        ]
        likelihood, points = start.likelihood, start.points
        if type(likelihood) is FixedNormal:
            floor = self.floor * kernels[0].diag(self.data.X).mean()
            noise = likelihood.variance * np.exp(np.sum(moves.get("noise", 0)))
            likelihood = FixedNormal(float(noise + floor))
        elif type(likelihood) is FixedNormals:  # whose posterior has its own floor
            likelihood = FixedNormals(likelihood.variance * np.exp(moves.get("noise", 0)))
        if "loadings" in moves:
            loadings = start.loadings + moves["loadings"].reshape(start.loadings.shape)
            start = replace(start, loadings=loadings)
        if "points" in moves:
            points = points + moves["points"].reshape(-1, len(self.stride)) * self.stride
        mean = start.mean + moves.get("mean", 0)
        return replace(start, likelihood=likelihood, kernels=kernels, mean=mean, points=points)

    def _limits(self) -> Limits:
        return Limits(self.goal.tuning, self.names, self.origin)

    def _scales(self) -> Floats:
        """A guess at the diagonal of the inverse Hessian."""
        scales = np.ones(self.size)
        if self.start.points is not None:  # each coordinate is as stiff as the rows that it moves
            share = min(1, len(self.start.points) / len(self.data.X))
            for name, place in self.places.items():
                scales[place] = {"points": 1, "noise": 0.1 * share}.get(str(name), 0.1)
        for k, kernel in enumerate(self.start.kernels):
            if k in self.places and type(kernel) not in (RBF, Matern):  # which are not stiff
                scales[self.places[k]] /= _stiffness(kernel, self.data.X)
        return scales

    def _objective(self, free: Floats) -> tuple[float, Floats]:
        """Minus the log evidence, from a level that makes it about n, and so free of y's units."""
        n, first = len(self.data.X), self.least == np.inf
        vector, turn = (free, 1.0) if self.limits is None else self.limits.fold(free)
        moved = vector - self.centre
        near = moved.dot(moved) < WALL**2
        if self.idle > PATIENCE or not (near or abs(moved).max() <= 2 * WALL):
            return np.inf, free
        try:
            value, gradient, posterior = self._loss(vector)
        except (np.linalg.LinAlgError, ModelError):  # a bad trial step
            if first:
                raise
            return np.inf, free
        if self.goal.restraint or not near:
            beyond = moved - moved.clip(-WALL, WALL)
            value += (n * beyond @ beyond + self.restraint @ moved**2) / 2
            gradient += n * beyond + self.restraint * moved
        if self.limits is not None:
            penalty, pull = self.limits.penalty(vector)
            value, gradient = value + penalty, (gradient + pull) * turn
        settled = first or posterior is None or posterior.report.converged
        if not (settled and abs(value + gradient.dot(gradient)) < np.inf):
            return np.inf, free
        self.level = value - n if first else self.level
        self.idle = 0 if value < self.least - 1e-7 * n else self.idle + 1
        if value < self.least:
            self.gain, self.least, self.gradient = self.least - value, value, gradient
            self.mean = posterior.process.mean if isinstance(posterior, ExactOutputs) else None
            self.trail = posterior.trail if isinstance(posterior, Laplace) else None
        return value - self.level, gradient

    def _loss(self, vector: Floats) -> tuple[float, Floats, Conditioned | None]:
        """Minus the log evidence, its gradient, and the posterior if one had to be made."""
        if self.small is not None:
            tuned, noisy = 0 in self.places, "noise" in self.places
            theta = self.thetas[0] + vector[self.places[0]] if tuned else self.thetas[0]
            if found := self.small.loss(theta, vector[-1] if noisy else 0.0):
                return found[0], found[1][0 if tuned else -1 : None if noisy else -1], None
        posterior = posterior_of(self.process(vector), self.data, self.trail)
        if "mean" in self.places and isinstance(posterior, ExactOutputs):
            posterior.move_to_best_mean()  # which saves a third of the steps
        return -posterior.log_evidence, -self._gradient(posterior), posterior

    def _gradient(self, posterior: Conditioned) -> Floats:
        slopes, process, X = (
            posterior.slopes("points" in self.places),
            posterior.process,
            self.data.X,
        )
        found: dict[int | str, Any] = {"mean": slopes.mean, **dict(enumerate(slopes.kernels))}
        if type(process.likelihood) is FixedNormal:
            kernel, each = process.kernels[0], np.full(len(X), self.floor / len(X))
            found[0] = found[0] + slopes.noise * kernel.diag_adjoint(X, each)
            found["noise"] = slopes.noise * (process.likelihood.variance - each @ kernel.diag(X))
        elif type(process.likelihood) is FixedNormals:
            found["noise"] = slopes.noise * process.likelihood.variance
            found["loadings"] = slopes.loadings
        if "points" in self.places:
            found["points"] = slopes.points.reshape(-1, len(self.stride)) * self.stride
        return np.concatenate([found[name] for name in self.places], axis=None)


def _stiffness(kernel: Kernel, X: Floats) -> Floats:
    """1 for each of `theta`; more for one, such as a period, that a plain step would overshoot."""
    at, theta, step, bends = gram_function(kernel, X[:: 1 + len(X) // 100]), kernel.theta, 1e-4, []
    gram = at(theta)[0]
    least = 1e-3 * norm(gram) + 1e-300
    for move in step * np.eye(len(theta)):
        up, down = at(theta + move)[0], at(theta - move)[0]
        bends.append(norm(up - 2 * gram + down) / step**2 / (norm(up - down) / (2 * step) + least))
    return np.where(np.greater(bends, 10), np.square(bends), 1)
