"""One shard of discrete rows, and the sums that a learner asks of it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import first_true
from gmexp._base.errors import DataError
from gmexp._base.threads import serial_blas, spans
from gmexp._base.types import Floats
from gmexp.data.frames import Frame
from gmexp.data.rows import Rows
from gmexp.data.states.variables import Variables
from gmexp.inference.methods import make_engine
from gmexp.inference.tables.batches import unpruned_cost
from gmexp.inference.tables.exact import Exact
from gmexp.structure.cliques import CliqueTable

from .pseudolikelihood import pseudolikelihood

AFFORDABLE = 1e10  # table entries of one unpruned pass
WORTH_MERGING = 2**16  # distinct rows up to which EM keeps its own copy of them


class TableShard:
    """Rows, encoded once. Each method returns a tuple that adds up over shards."""

    def __init__(
        self, frame: Frame, variables: Variables, cliques: CliqueTable, n_jobs: int | None
    ) -> None:
        self.rows, self.cliques, self.n_jobs = variables.rows(frame), cliques, n_jobs

    def totals(self) -> tuple[float, Floats]:
        """The rows' total weight, and each variable's number of missing values."""
        rows = self.rows
        weight = len(rows) if rows.weights is None else rows.weights.sum()
        return float(weight), rows.gaps * len(rows)

    def states_seen(self) -> tuple[np.ndarray]:
        """The weight of the rows in each state of each variable."""
        starts, rows = self.cliques.state_starts, self.rows
        seen = np.zeros(starts[-1])
        for span in spans(len(rows), 2**20 // len(starts) + 1):
            for states, (a, b) in zip(rows.block(span), pairwise(starts), strict=True):
                seen[a:b] += np.bincount(states + 1, rows.weights_in(span), b - a + 1)[1:]
        return (seen,)

    def counts(self, purpose: str) -> tuple[Floats]:
        """The weight of the rows in each cell. `purpose` is what needs them to be complete."""
        self.rows.refuse_missing(purpose)
        counter = Exact(np.zeros(self.cliques.size), self.cliques, n_jobs=self.n_jobs)
        return (counter.expected(self.rows)[1],)

    def expected(
        self, theta: Floats, method: str, options: Mapping[str, Any], is_dag: bool, whole: bool
    ) -> tuple[float, Floats, int]:
        """The unnormalised log-likelihood, the expected counts, and 1 if any run is unconverged.

        A DAG's counts may leave out a row's barren nodes; with `whole`, only if they cost too much.
        """
        engine = make_engine(self.cliques, theta, method, **options)
        if isinstance(engine, Exact):
            rows = self._merged_if_few
            whole = whole and engine.prunes and unpruned_cost(engine, rows) < AFFORDABLE
            return *engine.expected(rows, prune=is_dag and not whole), 0
        return *engine.expected(self._merged_if_few), int(engine.unconverged)

    def pseudolikelihood(self, theta: Floats) -> tuple[float, Floats]:
        if not len(self._merged):
            return 0.0, np.zeros(self.cliques.size)
        with serial_blas():
            return pseudolikelihood(self.cliques, theta, self._merged, self.n_jobs)

    def refuse_impossible(self, theta: Floats, method: str, options: Mapping[str, Any]) -> None:
        """Raise a DataError that names the first row of probability zero, if there is one."""
        logs = make_engine(self.cliques, theta, method, **options).log_masses(self.rows)
        weights = self.rows.weights_in(slice(0, len(logs)))
        if at := first_true((logs == -np.inf) & (weights > 0)):
            raise DataError(
                f"the fixed parameters give {self.rows.place(*at)} probability zero, "
                "whatever the weights"
            )

    @cached_property
    def _merged(self) -> Rows:
        return self.rows.distinct(len(self.rows))

    @cached_property
    def _merged_if_few(self) -> Rows:
        return self.rows.distinct(WORTH_MERGING)
