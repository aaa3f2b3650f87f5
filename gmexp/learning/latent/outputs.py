"""Regression on several outputs, whose covariance is `B[a, b] * kernel(x, z)` plus their noises.

B is `loadings @ loadings.T`. Dividing each output by its noise's deviation leaves a system of the
form that `kronecker.py` solves: on the rows if it is exact, and else on the inducing features.
"""

from dataclasses import replace

import numpy as np

from gmexp._base.matrices import LOG_TWO_PI, square_root, stack_blocks
from gmexp._base.memory import check_memory, check_rows
from gmexp._base.types import Floats
from gmexp.likelihoods import FixedNormals
from gmexp.potentials.expansion import (
    JITTER,
    USE_INDUCING,
    InducingExpansion,
    check_exact,
    evaluate,
    symmetric_adjoint,
)

from .kronecker import System, factorize
from .process import KEPT, Conditioned, Process, Slopes, TrainingRows
from .queries import joint_covariance


class _Outputs(Conditioned):
    floor: float  # the least noise, as a share of an output's prior variance
    system: System
    weights: Floats  # (points, r)
    evidence: float

    def __init__(self, process: Process, data: TrainingRows) -> None:
        super().__init__(process, data)
        assert isinstance(process.likelihood, FixedNormals)
        (self.kernel,), self.seen = process.kernels, ~np.isnan(data.y)
        self.between = process.loadings @ process.loadings.T
        self.variances = self.kernel.diag(data.X)
        self.given = process.likelihood.variance
        self.least = self.floor * self.variances.mean() * self.between.diagonal()
        self.noise = np.hypot(self.given, self.least)  # a smooth maximum
        self.unit = np.sqrt(self.noise)
        self.root = process.loadings / self.unit[:, None]
        self.target = np.where(self.seen, data.y - data.offset - process.mean, 0) / self.unit
        self.constant = self.seen.sum(axis=0) @ (np.log(self.noise) + LOG_TWO_PI)

    @property
    def log_evidence(self) -> float:
        return self.evidence

    @property
    def coefficients(self) -> Floats:
        return self.weights

    def residuals(self) -> tuple[Floats, Floats]:
        return self._misfit() @ self.root, self.seen @ self.root**2

    def mode(self, X: Floats) -> Floats:
        functions = evaluate(self.kernel, self.points, self.weights, X)
        return functions @ self.process.loadings.T + self.process.mean

    def covariances(self, X: Floats) -> Floats:
        def block(rows: slice) -> Floats:
            prior = self.kernel.diag(X[rows])[:, None, None] * self.between
            return prior - self._explained(X[rows])

        p = len(self.between)
        check_rows(len(X), 3 * p**2, "the covariances")
        found = stack_blocks(block, (len(X), p, p), len(self.points) * p**2, 2**22)
        found[:, range(p), range(p)] = found.diagonal(axis1=1, axis2=2).clip(0)
        return found

    def joint_covariance(self, X: Floats) -> Floats:
        """The (n, p, n, p) covariance of all outputs at all rows, without their noise."""
        n, p = len(X), len(self.between)
        found = joint_covariance(self, X.repeat(p, axis=0), np.tile(np.eye(p), (n, 1)))
        return found.reshape(n, p, n, p)

    def sample(self, X: Floats, n: int, rng: np.random.Generator) -> Floats:
        mode = self.mode(X)
        check_memory(4 * n * mode.size, f"{n:,} draws at {len(X):,} rows", "ask for fewer")
        root = square_root(self.joint_covariance(X).reshape(mode.size, -1))
        return mode + (rng.standard_normal((n, mode.size)) @ root).reshape(n, *mode.shape)

    def _misfit(self) -> Floats:
        """The (n, p) residuals over the noises' deviations; 0 where y is missing."""
        raise NotImplementedError

    def _explained(self, X: Floats) -> Floats:
        """The prior covariance less the posterior's, as (n, p, p)."""
        raise NotImplementedError

    def _slopes(self, in_kernel: Floats, in_root: Floats, in_log: Floats, in_z: Floats) -> Slopes:
        """The hyperparameters' gradients, from those in `root` and in the log of `noise`."""
        in_least = in_log * (self.least / self.noise) ** 2  # in its log
        each = np.full(len(self.variances), in_least.sum() / (self.variances.sum() or 1))
        in_kernel = in_kernel + self.kernel.diag_adjoint(self.data.X, each)
        stretch = 2 * in_least / self.between.diagonal().clip(1e-300)
        in_loadings = in_root / self.unit[:, None] + stretch[:, None] * self.process.loadings
        in_noise = in_log * (self.given / self.noise) / self.noise
        in_mean = self._misfit().sum(axis=0) / self.unit
        return Slopes([in_kernel], in_mean, in_z, in_noise, in_loadings)


class ExactOutputs(_Outputs):
    """The kernel is evaluated once for each pair of rows, however many outputs there are."""

    floor = 1e-10

    def __init__(self, process: Process, data: TrainingRows) -> None:
        super().__init__(process, data)
        check_exact(len(data.X))
        self.points, self.gram = data.X, self.kernel(data.X)
        work = f"an exact fit to {self.seen.sum():,} values in {len(data.X):,} rows"
        self.system = factorize([self.root], [self.gram], self.seen, work, USE_INDUCING)
        self._solve()

    def move_to_best_mean(self) -> None:
        """Take the prior mean with most evidence, by generalised least squares."""
        solved = self.system.solve(self.seen[..., None] * np.eye(len(self.unit)))
        step = np.linalg.lstsq(solved.sum(axis=0), self.solved.sum(axis=0), 1e-13)[0]
        self.process = replace(self.process, mean=self.process.mean + step * self.unit)
        self.target -= self.seen * step
        self._solve()

    def slopes(self, in_points: bool) -> Slopes:
        (between,), (within,), diagonal = self.system.traces()
        pull = self.solved @ self.root

        def lower(rows: slice) -> Floats:
            block = pull[rows] @ pull[: rows.stop].T
            block -= within[rows, : rows.stop]
            return block

        in_kernel = symmetric_adjoint(self.kernel, self.points, lower)
        in_root = self.solved.T @ (self.gram @ pull) - between @ self.root
        in_log = ((self.solved**2).sum(axis=0) - diagonal) / 2
        return self._slopes(in_kernel, in_root, in_log, np.empty(0))

    def _solve(self) -> None:
        self.solved = self.system.solve(self.target[..., None])[..., 0]
        self.weights = self.solved @ self.root
        misfit = np.vdot(self.target, self.solved)
        self.evidence = -(misfit + self.system.log_det + self.constant) / 2

    def _misfit(self) -> Floats:
        return self.solved

    def explain(self, cross: Floats) -> Floats:
        return self.root.T @ self.system.solve(self.root @ cross)

    def _explained(self, X: Floats) -> Floats:
        turn = self.process.loadings @ self.root.T
        return turn @ self.system.quadratic(self.kernel(X, self.points)) @ turn.T


class InducingOutputs(_Outputs):
    """Linear regression on features that all outputs share. The evidence is Titsias's bound.

    Outputs that are seen in the same rows make one term of the weights' precision.
    """

    floor = JITTER

    def __init__(self, process: Process, data: TrainingRows) -> None:
        super().__init__(process, data)
        assert process.points is not None
        self.points, m, r = process.points, len(process.points), self.root.shape[1]
        self.expansion = expansion = InducingExpansion(self.kernel, data.X, self.points, KEPT)
        groups: dict[bytes, list[int]] = {}
        for a, column in enumerate(self.seen.T):
            groups.setdefault(column.tobytes(), []).append(a)
        self.groups = list(groups.values())

        def block(rows: slice) -> tuple[Floats, Floats]:
            features = expansion.whiten(expansion.cross(rows))
            parts = [features[self.seen[rows, group[0]]] for group in self.groups]
            return np.array([part.T @ part for part in parts]), features.T @ self.target[rows]

        self.scatters, pull = np.zeros((len(groups), m, m)), np.zeros((m, r))
        for squares, product in expansion.each(block):
            self.scatters += squares
            pull += product @ self.root
        self.system = factorize(
            [self.root[group].T for group in self.groups],
            list(self.scatters),
            np.ones((m, r), bool),
            f"a fit with {m:,} inducing points for {len(self.root)} outputs",
            "lower n_inducing",
        )
        self.on_features = self.system.solve(pull[..., None])[..., 0]
        self.weights = expansion.whitener @ self.on_features
        self.missed = self.variances @ self.seen  # the prior variance that the features miss
        for group, scatter in zip(self.groups, self.scatters, strict=True):
            self.missed[group] -= scatter.trace()
        self.sizes = np.vecdot(self.root, self.root)
        # From the residuals, since the difference of two sums of squares loses a small noise.
        self.functions = expansion.lift(self.on_features)
        loss = (self._misfit() ** 2).sum() + (self.on_features**2).sum() + self.missed @ self.sizes
        self.evidence = -(loss + self.system.log_det + self.constant) / 2

    def slopes(self, in_points: bool) -> Slopes:
        expansion, w, root, misfit = self.expansion, self.on_features, self.root, self._misfit()
        traces, whitener = self.system.traces(), expansion.whitener
        doubt, inner, turns = root * self.missed[:, None], w @ w.T, []
        for g, group in enumerate(self.groups):
            doubt[group] += root[group] @ traces.between[g]
            left = np.tril(traces.within[g]) + np.tril(traces.within[g], -1).T
            learnt = self.sizes[group].sum() * np.eye(len(w)) - left
            inner += self.scatters[g] @ learnt
            turns.append(whitener @ learnt @ whitener.T)
        pull, on_points = misfit @ root, whitener @ w

        def crossed(rows: slice) -> Floats:
            cross, total = expansion.cross(rows), pull[rows] @ on_points.T
            for group, turn in zip(self.groups, turns, strict=True):
                seen = self.seen[rows, group[0]]
                total[seen] += cross[seen] @ turn
            return total

        slopes = expansion.adjoint(crossed, inner, self.seen @ self.sizes / -2, in_points)
        in_kernel, in_z = np.split(slopes, [len(self.kernel.theta)])
        in_log = ((misfit**2 - self.seen).sum(axis=0) + np.vecdot(doubt, root)) / 2
        return self._slopes(in_kernel, misfit.T @ self.functions - doubt, in_log, in_z)

    def forget(self) -> None:
        self.expansion.forget()

    def _misfit(self) -> Floats:
        return self.seen * (self.target - self.functions @ self.root.T)

    def explain(self, cross: Floats) -> Floats:
        features = np.tensordot(self.expansion.whitener.T, cross, 1)
        return np.tensordot(self.expansion.whitener, features - self.system.solve(features), 1)

    def _explained(self, X: Floats) -> Floats:
        features, loadings = self.expansion.features(X), self.process.loadings
        known = np.vecdot(features, features)[:, None, None] * self.between
        return known - loadings @ self.system.quadratic(features) @ loadings.T
