"""Exact queries on sequences: likelihoods, filtering, smoothing, modes and draws."""

from dataclasses import dataclass, replace

import numpy as np

from gmexp._base.checks import first_true, seed_bits
from gmexp._base.errors import ImpossibleEvidenceError
from gmexp._base.threads import share
from gmexp._base.types import Floats
from gmexp._core.chains.steps import Task
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.sequences import shift
from gmexp.inference.rows.batch import Logs
from gmexp.inference.rows.gaussians import settled
from gmexp.inference.rows.queries import RowQueries, batches_of

from .batch import ChainBatch, Past


@dataclass
class ChainQueries(RowQueries):
    """The rows have times, and their lags are filled in."""

    def step_logs(self, rows: MixedRows) -> Floats:
        """(rows,) terms that add up to each sequence's log probability."""

        def task(part: MixedRows) -> Floats:
            batch = ChainBatch(self.form, part)
            logs = batch.logs(batch.entries.at(self.fitted), self.fitted.regressions)
            sums = _step_logs(batch, logs, batch.walk.log_partitions(logs.vector))
            return (
                sums
                if batch.normaliser is None
                else sums - batch.normaliser.log_partitions(logs.vector)
            )

        parts = batches_of(self.form, replace(rows, weights=None))
        return np.concatenate([np.empty(0), *share(task, parts, self.options.get("n_jobs"))])

    def beliefs(
        self,
        rows: MixedRows,
        variable: int,
        task: Task,
        past: Past | None = None,
        is_last: bool = True,
    ) -> tuple[Floats, Floats, Past]:
        """For one sequence: a node's probabilities or moments at each step, filtered or smoothed;
        the steps' log probabilities, if the model is directed; and what the rows leave.
        """
        batch = ChainBatch(
            self.form, rows, [variable, *self._carried * (not is_last)], past=past, normalised=False
        )
        if batch.state is not None and variable in batch.state.unknown:
            batch.state.wanted, batch.state.is_smoothed = [variable], task == Task.SMOOTH
        natural = batch.entries.at(self.fitted)
        logs = batch.logs(natural, self.fitted.regressions)
        step_logs, counts, belief = batch.walk.run(task, logs.vector)
        step_logs, seen = _possible(batch, logs, step_logs), rows.codes[variable] >= 0
        if variable in self.form.likelihoods:
            found = self.mixed(batch, natural, counts[: batch.size + 2] + batch.counts, variable)
            values = rows.columns[self.form.names[variable]].reshape(len(rows), -1)
            found[seen, 0], found[seen, 1] = values[seen], 0
        elif seen.all():
            found = np.eye(self.form.sizes[variable])[rows.codes[variable]]
        else:
            found = batch.walk.marginals(counts, variable)
            found = found / (found @ np.ones((found.shape[1], 1)))
        return (
            found.reshape(len(rows), -1),
            step_logs,
            Past(belief, batch.state and batch.state.after),
        )

    def path(self, rows: MixedRows, rng: np.random.Generator | None) -> MixedRows:
        """One sequence completed by a draw; or by the labels' mode, and then the numbers' means."""
        form, rows = self.form, rows.copy()
        labels = [v for v in range(len(form.names)) if v not in form.likelihoods]
        batch = ChainBatch(form, rows, labels, normalised=False)
        logs = batch.logs(batch.entries.at(self.fitted), self.fitted.regressions)
        task, seed = (Task.MODE, 0) if rng is None else (Task.DRAW, seed_bits(rng))
        step_logs, counts, _ = batch.walk.run(task, logs.vector, None, seed)
        _possible(batch, logs, step_logs)
        for variable in batch.walk.mask_starts:
            gaps = batch.hidden[variable]
            rows.codes[variable, gaps] = batch.walk.marginals(counts, variable)[gaps].argmax(axis=1)
        shift(rows, form.newer)
        if form.gaussian:
            self._fill_numbers(rows, rng)
        for local in form.locals:
            if local.variable not in form.lags and len(
                gaps := np.flatnonzero(rows.codes[local.variable] < 0)
            ):
                if any(rows.codes[u, gaps].min() < 0 for u in local.reads):
                    ChainBatch(form, rows, [local.variable])  # whose error names the cause
                self.fill(rows, local, gaps, rng)
        return rows

    @property
    def _carried(self) -> list[int]:
        """The linear Gaussians that have lags."""
        return list(self.form.gaussian.intersection(base for base, _ in self.form.lags.values()))

    def _fill_numbers(self, rows: MixedRows, rng: np.random.Generator | None) -> None:
        batch = ChainBatch(self.form, rows, self._carried, normalised=False)
        for component in (each for each in batch.components if each.unknown):
            draws = component.draw(self.fitted.regressions, rng)
            for variable, values in zip(component.unknown, draws.T, strict=True):
                gaps = batch.hidden[variable, component.rows]
                places = np.arange(len(rows))[component.rows][gaps]
                rows.columns[self.form.names[variable]][places] = values[gaps]
                rows.codes[variable, places] = 0
        shift(rows, self.form.newer)


def _step_logs(batch: ChainBatch, logs: Logs, walked: Floats) -> Floats:
    if not logs.atoms.any():
        return batch.direct_sums(logs.vector) + walked
    sums, is_infinite = settled(batch.direct_sums(logs.vector) + walked, logs.atoms)
    return np.where(is_infinite, np.inf, sums)


def _possible(batch: ChainBatch, logs: Logs, walked: Floats) -> Floats:
    sums = _step_logs(batch, logs, walked)
    if at := first_true(sums == -np.inf):
        raise ImpossibleEvidenceError(f"the sequence becomes impossible at {batch.rows.place(*at)}")
    return sums
