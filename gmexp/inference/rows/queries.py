"""Queries on many rows at once, at fitted weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from gmexp._base.checks import first_true
from gmexp._base.errors import ImpossibleEvidenceError
from gmexp._base.threads import share, spans
from gmexp._base.types import Floats
from gmexp._core.tables import softmax
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.points import as_dense
from gmexp.inference.engine import warn_unconverged
from gmexp.inference.tables.schedule import is_small
from gmexp.likelihoods.moments import mean_and_variance
from gmexp.potentials.form import Fitted, Form, Local
from gmexp.potentials.row_blocks import FeatureBlock

from .batch import Batch, Group, Logs
from .checks import needed_nodes, outside_domain
from .entries import Entries
from .gaussians import settled

BATCH = 2**20  # entries in one thread's turn
FEWEST = 128  # rows in it, since each part costs some Python for every term


@dataclass
class RowQueries:
    """A fitted form, and the method that sums over what each row leaves unobserved."""

    form: Form
    fitted: Fitted
    method: str
    options: Mapping[str, Any]
    plans: dict[Any, Any] = field(default_factory=dict)  # of earlier single queries
    unconverged: bool = False

    def checked(self, result: Any) -> Any:
        """Return `result`, with a warning if a run behind it did not converge."""
        if self.unconverged:
            warn_unconverged(self.method)
        return result

    def log_probs(self, rows: MixedRows) -> Floats:
        """(rows,): the log probability of what is observed, given the covariates."""

        def task(part: MixedRows) -> Floats:
            batch, (logs, _, atoms) = self.prepared(part)
            sums = batch.direct_sums(logs)
            for group in batch.groups:
                sums[group.rows] += self.log_partitions(group, logs)
            sums, is_infinite = settled(sums, atoms)
            sums[is_infinite] = np.inf
            if batch.normaliser is None:
                return sums
            normalisers = self.log_partitions(batch.normaliser, logs)
            if at := first_true(normalisers == -np.inf):
                raise ImpossibleEvidenceError(f"no assignment is possible in {part.place(*at)}")
            return sums - normalisers

        return self._in_batches(task, rows, np.empty(0))

    def marginals(self, rows: MixedRows, variable: int) -> Floats:
        """(rows, states), for a variable that no row observes. An impossible row has NaN."""

        def task(part: MixedRows) -> Floats:
            batch, (logs, _, _) = self.prepared(part, self._only(variable))
            found = np.empty((len(part), self.form.sizes[variable]))
            for group in batch.groups:
                found[group.rows] = self._marginal(group, logs, group.numbers[variable])
            found[batch.direct_sums(logs) == -np.inf] = np.nan
            return found

        return self._in_batches(task, rows, np.empty((0, self.form.sizes[variable])))

    def moments(self, rows: MixedRows, variable: int) -> Floats:
        """(rows, 2, d): the mean and variance of a real variable that no row observes."""
        likelihood = self.form.likelihoods[variable]
        size = prod(likelihood.shape)

        def task(part: MixedRows) -> Floats:
            batch = Batch(self.form, part, self._only(variable), merge=self.method == "exact")
            natural = batch.entries.at(self.fitted)
            logs, shares = batch.logs(natural, self.fitted.regressions).vector, batch.counts.copy()
            possible = batch.direct_sums(logs) > -np.inf
            for group in batch.groups:
                statistics = self._statistics(group, logs)
                np.add.at(shares, group.places.ravel(), np.nan_to_num(statistics).ravel())
                possible[group.rows] &= ~np.isnan(statistics[:, 0])
            found = self.mixed(batch, natural, shares, variable)
            found[~possible] = np.nan
            return found

        return self._in_batches(task, rows, np.empty((0, 2, size)))

    def mixed(self, batch: Batch, natural: Floats, shares: Floats, variable: int) -> Floats:
        """(rows, 2, d): a real node's moments, where each of its cases has these `shares`."""
        found = np.zeros((len(batch.rows), 2, prod(self.form.likelihoods[variable].shape)))
        for own, weights, means, variances in self._parts(batch, natural, shares, variable):
            if means.shape[1] == 1 and (weights == 1).all():  # no mixture
                found[own, 0], found[own, 1] = means[:, 0], variances[:, 0]
                continue
            weights = weights.reshape(len(means), -1, 1)
            found[own, 0] = mean = (weights * means).sum(axis=1)
            found[own, 1] = (weights * (variances + (means - mean[:, None]) ** 2)).sum(axis=1)
        return found

    def _parts(self, batch: Batch, natural: Floats, shares: Floats, variable: int) -> Iterator[Any]:
        """Rows, and the weights, means and variances of each one's mixture: (rows, parts, d)."""
        likelihood = self.form.likelihoods[variable]
        for cases in batch.cases[variable]:
            pair = mean_and_variance(likelihood, batch.theta(natural, variable, cases)[0])
            shape = -1, cases.each, prod(likelihood.shape)
            weights = batch.theta(shares, variable, cases)[0][:, 0]
            yield cases.rows, weights, pair[0].reshape(shape), pair[1].reshape(shape)
        for component in batch.components:
            if variable in component.unknown:
                found = component.moments(self.fitted.regressions, [variable])
                yield component.rows, component.of(shares), found[:, :, 0], found[:, :, 1]

    def completed(self, rows: MixedRows) -> MixedRows:
        """The rows with labels at their joint mode, and then numbers at their means.

        An impossible row is left as it is.
        """

        def task(part: MixedRows) -> np.ndarray:
            wanted = summable(self.form, part)
            wanted[list(self.form.likelihoods)] = False
            (batch, (logs, _, _)), codes = self.prepared(part, wanted), part.codes.copy()
            possible = batch.direct_sums(logs) > -np.inf
            for group in batch.groups:
                engine = group.engine(self.method, self.options)
                cells = np.ix_(group.free, group.rows)
                modes = engine.batch_modes(logs[group.places])
                codes[cells] = np.where(batch.hidden[cells], modes, codes[cells])
                possible[group.rows] &= modes[0] >= 0
                self.unconverged |= engine.unconverged
            return np.vstack([np.where(possible, codes, part.codes), possible]).T

        found = self._in_batches(task, rows, np.empty((0, len(rows.codes) + 1), np.int32)).T
        modes = replace(rows, codes=np.ascontiguousarray(found[:-1], np.int32))
        return self.descend(modes, None, found[-1] > 0)

    def descend(
        self, rows: MixedRows, rng: np.random.Generator | None, where: Any = True
    ) -> MixedRows:
        """Fill each missing value given its parents: with a draw, or with the mode or the mean.

        One that has an observed descendant must be linear Gaussian. Those are filled first.
        """
        rows = rows.copy()
        if self.form.gaussian:
            self._fill_inner(rows, rng, np.flatnonzero(np.broadcast_to(where, len(rows))))
        for local in self.form.locals:
            gaps = np.flatnonzero((rows.codes[local.variable] < 0) & where)
            for span in spans(len(gaps), BATCH // 8 // self.form.sizes[local.variable] + 1):
                self.fill(rows, local, gaps[span], rng)
        return rows

    def fill(
        self, rows: MixedRows, local: Local, chosen: np.ndarray, rng: np.random.Generator | None
    ) -> None:
        """Write a draw of a node, or its mode or mean, into rows that observe its parents."""
        variable, likelihood = local.variable, self.form.likelihoods.get(local.variable)
        if likelihood is None:
            rows.codes[variable, chosen] = _pick(self.natural(rows, local, chosen), rng)
            return
        if local.regression:
            values, variances = self.regression(rows, local, chosen)
            values = values if rng is None else rng.normal(values, np.sqrt(variances))
        else:
            theta = self.natural(rows, local, chosen)
            if error := outside_domain(self.form, local, theta, rows, chosen):
                raise error
            values = (
                likelihood.sample(theta, rng) if rng else mean_and_variance(likelihood, theta)[0]
            )
        rows.columns[self.form.names[variable]][chosen] = np.reshape(
            values, (-1, *likelihood.shape)
        )
        rows.codes[variable, chosen] = 0

    def regression(
        self, rows: MixedRows, local: Local, chosen: np.ndarray
    ) -> tuple[Floats, Floats]:
        """The mean and variance of a linear Gaussian node, in rows that observe its parents."""
        assert local.regression is not None
        cells = np.zeros(len(chosen), np.int64)
        for parent in local.parents:
            cells = cells * self.form.sizes[parent] + rows.codes[parent][chosen]
        own = self.form.regressions.cells(self.fitted.regressions, local.regression.name)[cells]
        inputs = as_dense(rows.points(local.regression.inputs, chosen))
        return own[:, 0] + np.einsum("nd,nd->n", own[:, 1:-1], inputs), own[:, -1]

    def _fill_inner(self, rows: MixedRows, rng: np.random.Generator | None, chosen: Any) -> None:
        """Fill the missing linear Gaussians that have observed descendants, all together."""
        is_inner = needed_nodes(self.form, rows.select(chosen)) & (rows.codes[:, chosen] < 0)
        chosen = chosen[is_inner.any(axis=0)]
        for span in spans(len(chosen), BATCH // len(rows.codes) + 1):
            batch = Batch(self.form, rows.select(chosen[span]))
            for component in (each for each in batch.components if each.unknown):
                draws = component.draw(self.fitted.regressions, rng)
                for variable, values in zip(component.unknown, draws.T, strict=True):
                    gaps = batch.hidden[variable, component.rows]
                    places = chosen[span][component.rows][gaps]
                    rows.columns[self.form.names[variable]][places] = values[gaps]
                    rows.codes[variable, places] = 0

    def prepared(self, rows: MixedRows, wanted: Any = False) -> tuple[Batch, Logs]:
        """The rows' batch, and its vector of logs."""
        batch = Batch(self.form, rows, wanted, merge=self.method == "exact")
        return batch, batch.logs(batch.entries.at(self.fitted), self.fitted.regressions)

    def log_partitions(self, group: Group, logs: Floats) -> Floats:
        engine = group.engine(self.method, self.options)
        values = engine.batch(logs[group.places], False)[0]
        self.unconverged |= engine.unconverged
        return values

    def _marginal(self, group: Group, logs: Floats, number: int) -> Floats:
        """Each row's marginal of one of the group's variables, whose own tables come first."""
        start, end = group.cliques.bounds[number:][:2]
        if self.method == "exact" and not is_small(group.cliques, np.inf):
            engine = group.engine(self.method, self.options)
            return engine.batch_marginals(logs[group.places], number)
        return self._statistics(group, logs)[:, start:end]

    def _statistics(self, group: Group, logs: Floats) -> Floats:
        """Each row's marginals of the group's tables; NaN if it is impossible."""
        engine = group.engine(self.method, self.options)
        statistics = engine.batch_statistics(logs[group.places])
        self.unconverged |= engine.unconverged
        return statistics

    def natural(self, rows: MixedRows, local: Local, chosen: np.ndarray) -> Floats:
        """The (rows, width) natural parameters of a node, in rows that observe its parents."""
        entries = Entries(self.form, rows, lambda v: chosen if v == local.variable else chosen[:0])
        entries.add(local.terms, [local.variable], chosen)
        return entries.at(self.fitted).reshape(len(chosen), -1)

    def _only(self, variable: int) -> np.ndarray:
        return (np.arange(len(self.form.names)) == variable)[:, None]

    def _in_batches(self, task: Callable[[MixedRows], Any], rows: MixedRows, empty: Any) -> Any:
        parts = batches_of(self.form, replace(rows, weights=None))
        return np.concatenate([empty, *share(task, parts, self.options.get("n_jobs"))])


def batches_of(form: Form, rows: MixedRows) -> list[MixedRows]:
    """The rows in parts that do not depend on the number of threads."""
    varying = [
        local
        for local in form.locals
        if local.parents or local.reads or local.variable in form.likelihoods
    ]
    entries = 1 + sum(form.sizes[local.variable] * (len(local.terms) or 2) for local in varying)
    entries += sum(prod(form.sizes[v] for v in scope) for scope in form.field)
    entries += sum(8 * len(block.uses) * block.cells for block in form.blocks)
    # A feature function's result is large, and a small one reuses memory that is in the cache.
    functions = [block for block in form.blocks if isinstance(block, FeatureBlock)]
    entries += sum(len(use.inputs) * block.cells for block in functions for use in block.uses)
    count = min(-(-len(rows) * entries // BATCH), -(-len(rows) // FEWEST))
    count += count % 2 * (count > 1)
    cuts = np.append(np.arange(0, len(rows), -(-len(rows) // max(count, 1)) or 1), len(rows))
    if rows.time is not None:
        cuts = np.unique(rows.bounds[rows.bounds.searchsorted(cuts)])
    return [rows.select(slice(*ends)) for ends in pairwise(cuts.tolist())]


def summable(form: Form, rows: MixedRows) -> np.ndarray:
    """The (variables, rows) mask of the nodes that depend on no value that is read and missing."""
    observed = rows.codes >= 0
    found = np.ones(observed.shape, bool)
    for local in form.locals:
        found[local.variable] = found[list(local.summed)].all(axis=0)
        found[local.variable] &= observed[list(local.reads)].all(axis=0)
    return found


def _pick(logs: Floats, rng: np.random.Generator | None) -> np.ndarray:
    if rng is None:
        return logs.argmax(axis=1)
    probabilities = np.empty(logs.shape)
    softmax.normalise(logs, probabilities)
    sums = probabilities.cumsum(axis=1)
    return (sums[:, :-1] <= rng.random((len(logs), 1)) * sums[:, -1:]).sum(axis=1)
