"""The junction-tree engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from math import prod
from typing import Any

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_number
from gmexp._base.errors import TooLargeError, figure
from gmexp._base.memory import MEMORY_LIMIT, check_rows, in_bytes
from gmexp._base.threads import count_threads, share, spans
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.tables import decoding
from gmexp._core.tables.cells import Cells, scale
from gmexp._core.tables.junction import Propagator
from gmexp.data.rows import Rows
from gmexp.inference.engine import Solution
from gmexp.inference.gaussian.exact import GaussianExact

from . import batches
from .batches import TASK
from .engine import TableEngine
from .pruning import Part, Relevance
from .schedule import MAX_LANES, Schedule, for_evidence, is_small
from .solutions import PrunedSolution, WholeSolution

SHARED_WORK = 2**18  # table entries below which no bucket is shared, as in junction.pyx


class Exact(TableEngine):
    """Sum-product, max-product and sampling on one junction tree."""

    method = "exact"
    variants = (GaussianExact,)
    always_exact = True
    memory_limit: float = MEMORY_LIMIT
    gave_all: bool = field(default=False, init=False)  # the last query's marginals, as a forecast

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.memory_limit, "memory_limit", "a number of bytes")

    def solve(self, evidence: Codes) -> Solution:
        if self.prunes:
            return PrunedSolution(self, evidence)
        solution = WholeSolution(self, evidence)
        solution.propagate()
        return solution

    def check_room(self) -> None:
        with self.schedule(self.no_evidence).workspace():
            pass

    @cached_property
    def relevance(self) -> Relevance:
        return Relevance(self.cliques, self._tables)

    def pruned(self, evidence: Codes, targets: Sequence[int]) -> tuple["Exact", Codes]:
        """An engine for the joint marginal of `targets` given this possible evidence.

        With it come its variables, as this engine numbers them, in rising order.
        """
        if self.prunes:
            part = self.relevance.for_targets(evidence >= 0, targets)
            if len(part.cliques) < len(self.cliques):
                return self.on(part)[0], part.variables
        return self, np.arange(len(evidence), dtype=np.int32)

    def log_partition(self) -> float:
        if self.prunes:
            return PrunedSolution(self, self.no_evidence).log_partition
        return self.clamped(self.no_evidence, None)

    def moments(self) -> tuple[float, Floats]:
        statistics = np.zeros(self.cliques.size)
        return self.clamped(self.no_evidence, statistics), statistics

    def clamped(self, evidence: Codes, statistics: Floats | None) -> float:
        """`g` given one row of evidence; `mu` is added to `statistics`."""
        log_mass = np.empty(1)
        columns = None if statistics is None else statistics[:, None]
        with self.workspace(self.schedule(evidence), alone=self.cliques.tied) as space:
            space.sum_product(evidence[:, None], 1, log_mass, statistics=columns)
        return float(log_mass[0])

    def joint(self, evidence: Codes, variables: Sequence[int]) -> Floats:
        """Return a joint marginal, as the statistics of an added clique whose table is zero."""
        shape = self.cliques.cards[list(variables)].tolist()
        if 32 * prod(shape) > self.memory_limit:
            raise TooLargeError(
                f"the joint marginal of these {len(shape)} variables has {figure(prod(shape))} "
                f"entries, too many for memory_limit={in_bytes(self.memory_limit)}"
            )
        cliques = self.cliques.extended([variables])
        theta, statistics = np.append(self.theta, np.zeros(prod(shape))), np.zeros(cliques.size)
        replace(self, cliques=cliques, theta=theta).clamped(evidence, statistics)
        return statistics[self.cliques.size :].reshape(shape)

    def batch(self, thetas: Floats, gradient: bool) -> tuple[Floats, Floats | None]:
        single = self.schedule(self.no_evidence)
        schedule = single.widened(len(thetas), self.memory_limit)
        if schedule.lanes < 4 or single.room > TASK:
            return super().batch(thetas, gradient)
        check_rows(len(thetas), 1 + gradient * thetas.shape[1])
        log_masses, mus = np.empty(len(thetas)), np.empty(thetas.shape) if gradient else None

        evidence = self.no_evidence[:, None]

        def run(span: slice) -> None:
            logs = np.ascontiguousarray(thetas[span].T)
            statistics = np.zeros(logs.shape) if gradient else None
            with schedule.workspace() as space:
                space.load(self._scaled(logs), 1, share)
                space.sum_product(evidence, logs.shape[1], log_masses[span], statistics=statistics)
            if mus is not None and statistics is not None:
                mus[span] = statistics.T

        share(run, spans(len(thetas), schedule.lanes), self.room_for_threads(schedule))
        return log_masses, mus

    def batch_statistics(self, thetas: Floats) -> Floats:
        log_masses, mus = self.batch(thetas, True)
        assert mus is not None
        mus[log_masses == -np.inf] = np.nan
        return mus

    def batch_marginals(self, thetas: Floats, variable: int) -> Floats:
        """One variable's marginal at each row of `thetas`; NaN where nothing is possible.

        It leaves out what is not connected to the variable, unless a row has a zero there.
        """
        worst = self.at(np.where((thetas == -np.inf).any(axis=0), -np.inf, 1.0))  # with no head
        part = worst.relevance.for_targets(self.no_evidence >= 0, [variable], check=True)
        cliques, places = part.compiled()
        cliques = cliques.extended([[int(part.variables.searchsorted(variable))]])
        own = np.zeros((len(thetas), cliques.size))
        own[:, : len(places)] = thetas[:, places]
        engine = replace(self, cliques=cliques, theta=np.zeros(cliques.size))
        return engine.batch_statistics(own)[:, len(places) :]

    def batch_modes(self, thetas: Floats) -> Codes:
        single = self.schedule(self.no_evidence)
        schedule = single.widened(len(thetas), self.memory_limit)
        if schedule.lanes < 4 or single.room > TASK:
            return super().batch_modes(thetas)

        def run(span: slice) -> Codes:
            logs = np.ascontiguousarray(thetas[span].T)
            log_mass = np.empty(logs.shape[1])
            states = np.empty((len(self.cliques.cards), len(log_mass)), np.int32)
            with schedule.workspace() as space:
                space.load(self._scaled(logs), 1, share)
                decoding.max_product(
                    space, self.no_evidence[:, None], len(log_mass), log_mass, states
                )
            return np.where(log_mass > -np.inf, states, -1)

        lanes = spans(len(thetas), schedule.lanes)
        return np.hstack(share(run, lanes, self.room_for_threads(schedule)))

    def log_masses(self, rows: Rows) -> Floats:
        return batches.log_masses(self, rows)

    def marginals(self, rows: Rows, variable: int) -> Floats:
        return batches.marginals(self, rows, variable)

    def modes(self, rows: Rows) -> Codes:
        return batches.modes(self, rows)

    def expected(self, rows: Rows, prune: bool = False) -> tuple[float, Floats]:
        return batches.expected(self, rows, prune)

    def schedule(self, evidence: Codes) -> Schedule:
        return for_evidence(self.cliques, evidence >= 0, self.memory_limit)

    @contextmanager
    def workspace(
        self, schedule: Schedule, alone: bool = False, part: Part | None = None
    ) -> Iterator[Propagator]:
        """Loaded with these tables. Unless `alone`, other threads help with its large buckets."""
        with schedule.workspace() as space:
            small = alone or schedule.tree.work < SHARED_WORK
            tables = self._tables if part is None else part.tables
            space.load(tables, 1 if small else count_threads(self.n_jobs), share)
            yield space

    @cached_property
    def prunes(self) -> bool:
        """Whether a question may be quicker on a part of the model."""
        return not is_small(self.cliques, self.memory_limit) and self.relevance.is_directed

    def on(self, part: Part) -> tuple["Exact", Offsets]:
        """This method on a part of the model, and where that part's `theta` lies in the whole."""
        cliques, places = part.compiled()
        return replace(self, cliques=cliques, theta=self.theta[places]), places

    @cached_property
    def _tables(self) -> Any:
        return self._scaled(self.theta[:, None])

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.cliques)

    def _scaled(self, logs: Floats) -> Any:
        assert logs.shape[1] <= MAX_LANES
        return self.cliques.offsets, logs, *scale(self.cliques.bounds, self.cliques.uses, logs)

    def room_for_threads(self, schedule: Schedule | None) -> int:
        if schedule is None:
            return 1
        return max(1, int(min(count_threads(self.n_jobs), self.memory_limit / schedule.memory)))
