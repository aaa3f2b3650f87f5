"""What a discrete model loses on its data: one `Loss` for each way to score it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gmexp._base.types import Floats
from gmexp.data.shards import Shards
from gmexp.inference.methods import make_engine
from gmexp.inference.tables.engine import weighted_sum
from gmexp.potentials.table_form import TableForm

from .shard import TableShard


class NegativeLogLikelihood:
    """`g` with nothing clamped, less its mean with each row clamped.

    Complete data enter as their mean statistics alone, so a call's cost does not grow with them.
    """

    def __init__(
        self,
        form: TableForm,
        data: Floats | Shards,
        rows: float = 1.0,
        method: str = "exact",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.form, self.data, self.rows = form, data, rows
        self.method, self.options = method, options or {}
        self.engine = make_engine(form.cliques, np.zeros(form.cliques.size), method, **self.options)
        self.unconverged = False  # whether inference was, at the last call

    def clamped(self, theta: Floats, whole: bool = False) -> tuple[float, Floats]:
        """The rows' mean unnormalised log-likelihood, and their mean expected statistics."""
        if not isinstance(self.data, Shards):
            self.unconverged = False
            return weighted_sum(self.data, theta), self.data
        mass, counts, failures = self.data.total(
            TableShard.expected, theta, self.method, self.options, self.form.conditional, whole
        )
        self.unconverged = failures > 0
        return mass / self.rows, counts / self.rows

    def __call__(self, tables: Floats) -> tuple[float, Floats]:
        if not tables.max(initial=0) < np.inf:
            return np.inf, np.zeros_like(tables)
        theta = self.form.normalised(tables)
        mass, observed = self.clamped(theta)
        if mass == -np.inf:
            return np.inf, np.zeros_like(tables)
        if self.form.conditional:  # each row of each table is its own exponential family
            return -mass, np.exp(theta) * self.form.over_rows(np.add, observed) - observed
        self.engine = self.engine.at(theta)
        log_partition, expected = self.engine.moments()
        self.unconverged |= self.engine.unconverged
        return log_partition - mass, expected - observed


class NegativeLogPseudolikelihood:
    """Linear in the distinct rows."""

    unconverged = False

    def __init__(self, shards: Shards, rows: float) -> None:
        self.shards, self.rows = shards, rows

    def __call__(self, tables: Floats) -> tuple[float, Floats]:
        loss, gradient = self.shards.total(TableShard.pseudolikelihood, tables)
        return loss / self.rows, gradient / self.rows
