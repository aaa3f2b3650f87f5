"""A chain's queries in the user's labels, each by the best way that is open to it.

That is the compiled steps; or else the unrolled model, if gaps are few; or else particles.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from gmexp._base.checks import check_count, generator
from gmexp._base.errors import ImpossibleEvidenceError, TooLargeError, UnsupportedError, warn
from gmexp._base.threads import spans
from gmexp._base.types import Floats, Label, Seed
from gmexp._core.chains.steps import Task
from gmexp.data.cells import is_missing
from gmexp.data.frames import Frame, frame_of
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.real_rows import RealRows
from gmexp.data.sequences import as_sequence, frame_in_time, shift
from gmexp.data.states.variables import by_variable
from gmexp.inference.rows.checks import read_rows, supported
from gmexp.inference.rows.posterior import as_column, as_frame
from gmexp.inference.time.batch import Past
from gmexp.inference.time.information import InformationFilter
from gmexp.inference.time.particles import PARTICLES, Particles
from gmexp.learning.chains.declared import Declared
from gmexp.structure.template import lags_of

from .step import StepModel
from .unrolled import unrolled_graph

CHUNK = 2**20  # cells that a filter holds at once
MOST_UNROLLED, MOST_FILTERED = 5000, 200  # steps, where particles are the other way
MOMENTS = ["mean", "variance"]
NO_PARTICLES = "particles are for directed models"
NOT_EXACT = UnsupportedError, TooLargeError


class UnrolledOnly:
    """Exact answers from the unrolled model. Only `summaries` filters by a query for each step."""

    def __init__(self, family: Any, graph: nx.Graph, inputs: Any = ()) -> None:
        self.family, self.graph, self.inputs = family, graph, inputs
        self.nodes = [v for v in graph if v not in lags_of(graph)]

    def beliefs(
        self, sequence: pd.DataFrame, v: Label, is_smoothed: bool, first: int = 0, **options: Any
    ) -> pd.DataFrame:
        _refuse_particles(**options)
        if not is_smoothed:
            return self.online(v).update(sequence).iloc[first:]
        return self.frame(self.summaries(sequence, v, True, first), v, sequence.index[first:])

    def frame(self, values: Floats, v: Label, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values.reshape(-1, 2), index, MOMENTS)

    def summaries(self, sequence: pd.DataFrame, v: Label, is_smoothed: bool, first: int) -> Floats:
        n, found, model, posterior = len(sequence), [], None, None
        for t in range(first, n):
            if model is None or not (is_smoothed or self.graph.is_directed()):
                model = self.model(n if is_smoothed or self.graph.is_directed() else t + 1)
            if posterior is None or not is_smoothed:
                posterior = model.infer(self.evidence(sequence, n if is_smoothed else t + 1))
                marginals = (
                    posterior.marginals()
                    if self.family.real and not self.family.regressions
                    else {}
                )
            own = marginals.get((v, t)) or posterior.marginal((v, t))
            is_plain = isinstance(own, tuple | pd.Series)
            found.append(np.ravel(own if is_plain else [own.mean(), own.var()]))
        return np.array(found)

    def step_logs(self, frame: Frame, n_jobs: int | None, **options: Any) -> Floats:
        """Each sequence's log probability, at its last step."""
        _refuse_particles(**options)
        logs, end = np.zeros(len(frame)), 0
        for length in filter(None, (length for _, length in frame.sequences)):
            sequence, end = frame.data.iloc[end : end + length], end + length  # type: ignore[union-attr]
            try:
                logs[end - 1] = (
                    self.model(length).infer(self.evidence(sequence, length)).log_evidence
                )
            except ImpossibleEvidenceError:
                logs[end - 1] = -np.inf
        return logs

    def impute(self, sequence: pd.DataFrame) -> pd.DataFrame:
        n = len(sequence)
        mode = self.model(n).infer(self.evidence(sequence, n)).mode() if n else {}
        present = Frame(sequence, [v for v in self.nodes if v in sequence.columns])
        gapped = [v for v in self.nodes if v not in sequence.columns or sequence[v].isna().any()]
        return present.replacing({v: pd.Series([mode[v, t] for t in range(n)]) for v in gapped})

    def sample(self, known: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        n = len(known)
        draw = self.model(n).infer(self.evidence(known, n)).sample(1, seed=rng) if n else {}
        columns = [[draw[v, t].iloc[0] for t in range(n)] for v in self.nodes]
        return frame_of(self.nodes, columns, known.index)

    def online(self, v: Label, **options: Any) -> "OnlineField":
        _refuse_particles(**options)
        return OnlineField(self, v)

    def model(self, n: int) -> Any:
        return self.family.build(unrolled_graph(self.graph, n))

    def evidence(self, sequence: pd.DataFrame, upto: int) -> dict[Label, Any]:
        """The nodes of the first `upto` steps, and all the covariates that the model will read."""
        ends = dict.fromkeys(self.nodes, upto) | dict.fromkeys(self.inputs, len(sequence))
        columns = (
            (v, sequence[v].iloc[:end].tolist()) for v, end in ends.items() if v in sequence.columns
        )
        return {
            (v, t): x for v, column in columns for t, x in enumerate(column) if not is_missing(x)
        }


class Along:
    """The queries of a fitted step."""

    def __init__(self, step: StepModel, family: Any) -> None:
        self.queries, self.graph = step.chain_queries(), step.graph
        self.form, self.lags = self.queries.form, lags_of(self.graph)
        self.unrolled = UnrolledOnly(family, self.graph, step.inputs)
        self.declared = Declared.of(self.form)
        self.markov = self.declared and self.declared.fitted()

    def read(self, sequence: pd.DataFrame) -> MixedRows:
        lengths = np.array([len(sequence)])
        return read_rows(
            frame_in_time(sequence, lengths, self.form.names, self.lags, self.unrolled.inputs),
            self.form,
        )

    def beliefs(
        self,
        sequence: pd.DataFrame,
        v: Label,
        is_smoothed: bool,
        first: int = 0,
        *,
        particles: int | None = None,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """The rows from `first` on."""
        index, variable, reason = sequence.index[first:], self.form.positions[v], None
        if not len(index):
            return self.frame(np.empty(0), v, index)
        try:
            if particles is None:
                return self.frame(self._exact(sequence, variable, is_smoothed)[first:], v, index)
        except NOT_EXACT as error:
            reason = error
            with suppress(*NOT_EXACT):
                if self._is_worth_unrolling(sequence, 1 if is_smoothed else len(index)):
                    return self.frame(
                        self.unrolled.summaries(sequence, v, is_smoothed, first), v, index
                    )
        swarm = self.swarm(particles, seed, reason)
        found = self.frame(
            swarm.run(self.read(sequence), variable, is_smoothed)[0][first:], v, index
        )
        found.attrs.update(exact=False, effective_sample_size=swarm.least_size)
        _warn_of_particles(swarm, reason)
        return found

    def markov_logs(self, frame: Frame, n_jobs: int | None) -> Floats | None:
        """Each sequence's log probability, if the model is an HMM and all are possible."""
        if not (self.declared and self.markov and len(frame)):
            return None
        values, _, states = self.declared.read(supported(self.form.schema.read(frame), self.form))
        lengths = np.array([length for _, length in frame.sequences])
        logs = self.markov.chains(values, lengths, states, n_jobs).log_partition()
        return logs if logs.min() > -np.inf else None

    def step_logs(
        self, frame: Frame, n_jobs: int | None, *, particles: int | None = None, seed: Seed = 0
    ) -> Floats:
        rows, reason = read_rows(frame, self.form), None
        try:
            if particles is None:
                return replace(self.queries, options={"n_jobs": n_jobs}).step_logs(rows)
        except NOT_EXACT as error:
            reason = error
            with suppress(*NOT_EXACT):
                if self._is_worth_unrolling(frame.data, 1, max(n for _, n in frame.sequences)):
                    return self.unrolled.step_logs(frame, n_jobs)
        logs, rng, least = np.zeros(len(rows)), generator(seed), None
        for row in range(len(rows)):
            if not rows.time[row]:
                swarm, is_possible = self.swarm(particles, rng, reason), True
            try:
                logs[row] = swarm.step(rows.select(slice(row, row + 1))) if is_possible else 0
            except ImpossibleEvidenceError:
                logs[row], is_possible = -np.inf, False
            least = swarm if least is None or swarm.least_size < least.least_size else least
        if least is not None:
            _warn_of_particles(least, reason)
        return logs

    def impute(self, sequence: pd.DataFrame) -> pd.DataFrame:
        rows, labels = self.read(sequence), self.form.schema.labels
        try:
            whole = self.queries.path(rows, None) if len(rows) else rows
        except NOT_EXACT:
            if not self._is_worth_unrolling(sequence, 1):
                raise
            return self.unrolled.impute(sequence)
        frame = Frame(sequence, [v for v in self.form.names if v in sequence.columns])
        absent = [None] * len(rows)
        filled = {
            v: labels[v].filled(frame.columns.get(v, absent), codes)
            if v in labels
            else as_column(whole.columns[v])
            for v, codes, before in zip(self.form.names, whole.codes, rows.codes, strict=True)
            if v not in self.lags and (before.min(initial=0) < 0 or v not in frame.columns)
        }
        return frame.replacing(filled)

    def sample(self, known: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        rows = self.read(known)
        try:
            rows = self.queries.path(rows, rng) if len(rows) else rows
        except NOT_EXACT:
            if self.form.field_variables:
                return self.unrolled.sample(known, rng)
            one = Particles(self.queries, 1, rng)  # with nothing observed, a particle is a draw
            for t in range(len(rows)):
                one.step(rows.select(slice(t, t + 1)))
                assert one.rows is not None
                rows.codes[:, t] = one.rows.codes[:, 0]
                for name, column in one.rows.columns.items():
                    rows.columns[name][t] = column[0]
        present = [k for k, v in enumerate(self.form.names) if v not in self.lags]
        return as_frame(rows, present).set_axis(known.index)

    def online(self, v: Label, *, particles: int | None = None, seed: Seed = 0) -> "OnlineFilter":
        return OnlineFilter(
            self, v, None if particles is None else self.swarm(particles, seed, None)
        )

    def swarm(self, count: int | None, seed: Seed, reason: Exception | None) -> Particles:
        if self.form.field_variables:
            raise reason or UnsupportedError(NO_PARTICLES)
        count = PARTICLES if count is None else check_count(count, "particles", 1)
        return Particles(self.queries, count, generator(seed))

    def frame(self, values: Floats, v: Label, index: pd.Index) -> pd.DataFrame:
        schema = self.form.schema
        if v in schema.labels:
            columns: Any = schema.labels[v].index.set_names([v])
        else:
            columns = (
                pd.MultiIndex.from_product([MOMENTS, range(*schema.shapes[v])])
                if schema.shapes[v]
                else MOMENTS
            )
        return pd.DataFrame(values.reshape(len(index), len(columns)), index, columns, copy=False)

    def _exact(self, sequence: pd.DataFrame, variable: int, is_smoothed: bool) -> Floats:
        if is_smoothed and self.declared and self.markov and variable == self.declared.label:
            chains = self.markov.chains(*self.declared.read(self.read(sequence)), 1)
            total, marginals, _ = chains.expectations(pairwise=False)
            if total[0] > -np.inf:
                return marginals
        if is_smoothed:
            return self.queries.beliefs(self.read(sequence), variable, Task.SMOOTH)[0]
        online, found = OnlineFilter(self, self.form.names[variable], None), None
        for span in spans(len(sequence), max(CHUNK // sum(self.form.sizes), 256)):
            part = online.advance(sequence.iloc[span], span.stop == len(sequence))
            found = np.empty((len(sequence), part.shape[1])) if found is None else found
            found[span] = part
        assert found is not None
        return found

    def _is_worth_unrolling(self, sequence: Any, n_queries: int, length: int | None = None) -> bool:
        """Not if a lagged number is hidden throughout, since each step then doubles the work."""
        lagged = {v for v, _ in self.lags.values() if v in self.form.schema.shapes}
        is_hidden = any(v not in sequence.columns or sequence[v].isna().all() for v in lagged)
        is_short = (length or len(sequence)) <= MOST_UNROLLED and n_queries <= MOST_FILTERED
        return is_short and not is_hidden


class OnlineFilter:
    """Filters one variable as rows arrive. In a DAG, `log_prob` is that of the rows so far."""

    def __init__(self, along: Along, v: Label, swarm: Particles | None) -> None:
        self._along, self._name, self._swarm = along, v, swarm
        self._past: Past | None = None
        self._last: MixedRows | None = None
        self.steps, self.exact = 0, swarm is None
        self.log_prob = np.nan if along.form.field_variables else 0.0

    def update(self, row: Mapping[Label, Any] | pd.DataFrame) -> Any:
        """Return the distribution given one more row, as a Series; for a DataFrame, one a row.

        A row that is refused leaves the filter as it was.
        """
        if isinstance(row, pd.DataFrame):
            found = self.advance(as_sequence(row)) if len(row) else np.empty(0)
            return self._along.frame(found, self._name, row.index)
        cells = dict(by_variable(row, "a row"))
        columns = [np.fromiter([cell], object, 1) for cell in cells.values()]
        return self.update(frame_of(list(cells), columns, pd.Index([self.steps]))).iloc[0]

    def advance(self, sequence: pd.DataFrame, is_last: bool = False) -> Floats:
        along, form = self._along, self._along.form
        rows, variable = along.read(sequence), form.positions[self._name]
        if self._last is not None:
            rows.time[:] += self.steps
            for lag, newer in form.newer.items():
                rows.codes[lag, 0] = self._last.codes[newer, 0]
                if lag in form.likelihoods:
                    rows.columns[form.names[lag]][0] = self._last.columns[form.names[newer]][0]
            shift(rows, form.newer)
        if self._swarm is None:
            found, logs, self._past = along.queries.beliefs(
                rows, variable, Task.FILTER, self._past, is_last
            )
        else:
            found, logs = self._swarm.run(rows, variable, False)
        self._last, self.steps = rows.select([len(rows) - 1]), self.steps + len(rows)
        self.log_prob += float(logs.sum())
        return found


class OnlineField(OnlineFilter):
    """The same, for an undirected Gaussian chain."""

    def __init__(self, along: Any, v: Label) -> None:
        self._along, self._name, self._nodes = along, v, along.nodes
        self.steps, self.exact, self.log_prob = 0, True, np.nan
        one, two = along.model(1), along.model(2)
        self._filter = InformationFilter(
            one.variables, one.information_form(), two.variables, two.information_form()
        )

    def advance(self, sequence: pd.DataFrame, is_last: bool = False) -> Floats:
        nodes = self._nodes
        columns = RealRows(Frame(sequence, [v for v in nodes if v in sequence]), nodes).columns
        found = self._filter.run(nodes, np.transpose(columns), self._name)
        self.steps += len(sequence)
        return found


def _refuse_particles(particles: int | None = None, seed: Seed = 0) -> None:
    if particles is not None:
        raise UnsupportedError(NO_PARTICLES)


def _warn_of_particles(swarm: Particles, reason: Exception | None) -> None:
    size = f"an effective sample of {swarm.least_size:.0f} of {swarm.count:,} at its worst step"
    if reason is not None:
        warn(f"this is approximate, by a particle filter with {size}, since {reason}", UserWarning)
    elif swarm.least_size < 10:
        warn(f"the particle filter had {size}; use more particles", UserWarning)
