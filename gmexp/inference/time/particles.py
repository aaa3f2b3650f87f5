"""A bootstrap particle filter, for directed chains that have no exact one."""

from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from gmexp._base.errors import ImpossibleEvidenceError
from gmexp._base.memory import check_memory
from gmexp._base.types import Floats
from gmexp.data.mixed_rows import MixedRows
from gmexp.inference.importance.nodes import Gaussian
from gmexp.inference.rows.queries import RowQueries
from gmexp.potentials.form import Local

PARTICLES = 4096


class Particles:
    """Each step draws what is unobserved from its parents, weighs by the rest, and resamples."""

    def __init__(self, queries: RowQueries, count: int, rng: np.random.Generator) -> None:
        self.queries, self.form, self.count, self.rng = queries, queries.form, count, rng
        check_memory(
            count * (10 + 3 * len(self.form.names)), "the particle filter", "use fewer particles"
        )
        self.rows: MixedRows | None = None
        self.weights, self.everyone = np.full(count, 1 / count), np.arange(count)
        self.ancestors, self.least_size = self.everyone, float(count)

    def step(self, row: MixedRows) -> float:
        """Take in one row, and return an estimate of its log probability given those before."""
        form, rows, before = self.form, row.select(np.zeros(self.count, np.intp)), self.rows
        if before is not None:
            points = (self.everyone + self.rng.random()) / self.count
            self.ancestors = self.weights.cumsum()[:-1].searchsorted(points, "right")
            for lag, newer in form.newer.items():
                rows.codes[lag] = before.codes[newer, self.ancestors]
                if lag in form.likelihoods:
                    rows.columns[form.names[lag]][:] = before.columns[form.names[newer]][
                        self.ancestors
                    ]
        logs = np.zeros(self.count)
        for local in form.locals:
            if rows.codes[local.variable, 0] < 0:
                self.queries.fill(rows, local, self.everyone, self.rng)
            elif local.variable not in form.lags:
                logs += self._log_densities(rows, local)
        if logs.max() == -np.inf:
            raise ImpossibleEvidenceError(f"no particle agrees with {row.place(0)}")
        total = float(logsumexp(logs))
        self.rows, self.weights = rows, np.exp(logs - total)
        self.least_size = min(self.least_size, 1 / (self.weights @ self.weights))
        return total - np.log(self.count)

    def run(self, rows: MixedRows, variable: int, is_smoothed: bool) -> tuple[Floats, Floats]:
        """As `ChainQueries.beliefs`. Smoothing follows the last particles' ancestors back."""
        check_memory(
            2 * len(rows) * self.count * is_smoothed, "smoothing by particles", "use fewer"
        )
        found, logs, history = [], [], []
        for t in range(len(rows)):
            logs.append(self.step(rows.select(slice(t, t + 1))))
            if is_smoothed:
                history.append((self._values(variable), self.ancestors))
            else:
                found.append(self._summary(variable, self._values(variable), self.weights))
        weights = self.weights
        for values, ancestors in reversed(history):
            found.insert(0, self._summary(variable, values, weights))
            self.least_size = min(self.least_size, 1 / (weights @ weights))
            weights = np.bincount(ancestors, weights, self.count)
        return np.array(found), np.array(logs)

    def _values(self, variable: int) -> Any:
        assert self.rows is not None
        is_real = variable in self.form.likelihoods
        return (
            self.rows.columns[self.form.names[variable]]
            if is_real
            else self.rows.codes[variable].copy()
        )

    def _summary(self, variable: int, values: Any, weights: Floats) -> Floats:
        if variable not in self.form.likelihoods:
            return np.bincount(values, weights, self.form.sizes[variable]).astype(float)
        mean = values[0] + weights @ (values - values[0])
        return np.append(mean, weights @ (values - mean) ** 2)

    def _log_densities(self, rows: MixedRows, local: Local) -> Floats:
        variable, likelihood = local.variable, self.form.likelihoods.get(local.variable)
        if likelihood is None:
            logs = log_softmax(self.queries.natural(rows, local, self.everyone), axis=1)
            return logs[:, rows.codes[variable, 0]]
        values = rows.columns[self.form.names[variable]]
        if not local.regression:
            return likelihood.log_prob(self.queries.natural(rows, local, self.everyone), values)
        logs = Gaussian(*self.queries.regression(rows, local, self.everyone)).log_prob(values)
        return np.where(logs < np.inf, logs, 0)  # a point mass that is met has probability 1
