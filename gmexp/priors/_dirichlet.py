"""The prior of a categorical distribution, or of a table of them."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaln, softmax

from gmexp._base.checks import check_level
from gmexp._base.errors import DataError, ModelError, warn
from gmexp._base.types import Floats, Seed
from gmexp.data.labels import Labels
from gmexp.data.states.tables import Axes, arranged, axes_of, has_labels

from ._prior import BY_POSITION, Prior, as_rows, distributions, generator_for, numbers

MOST_STATES = 10**7  # that observations alone may imply


@dataclass(frozen=True, eq=False)
class Dirichlet(Prior):
    """Pseudo-counts: one number for every cell, or an array whose last axis is the states.

    Leading axes are the parents' states. `ess` in place of `alpha` is BDeu: that many
    pseudo-counts, spread evenly over the table. An observation is the position of its cell: a
    number, or a row with one for each axis. A pandas categorical stands for its codes.

    A pandas `alpha`, or a model's posterior, keeps its labels. A model, a pandas table of counts
    and pandas observations are then matched to it by variable and by state.
    """

    alpha: Any = 1.0
    ess: float | None = field(default=None, kw_only=True)
    _axes: Axes = field(default=(), kw_only=True, repr=False, compare=False)
    # In a posterior: the pseudo-count of a state that it has not met, if its prior had just one.
    _unseen: float | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if has_labels(self.alpha):
            object.__setattr__(self, "_axes", axes_of(self.alpha))
        elif self._axes and np.shape(self.alpha) != tuple(len(labels) for _, labels in self._axes):
            object.__setattr__(self, "_axes", ())  # `dataclasses.replace` gave another table
        self._keep("alpha", 64)
        if self.ess is not None:
            self._keep("ess")
            if not np.array_equal(self.alpha, 1):
                raise ModelError("a Dirichlet takes alpha or ess, not both")

    def update(self, data: ArrayLike) -> "Dirichlet":
        """The posterior. Without an array `alpha`, the states are 0 to the greatest seen."""
        return self.update_counts(self._count(data))

    def log_marginal_likelihood(self, data: ArrayLike) -> float:
        """The log-probability of these observations, in this order, given their parents."""
        return self.log_evidence_of_counts(self._count(data))

    def update_counts(self, counts: ArrayLike) -> "Dirichlet":
        """`update` from a table of counts, which may be fractions."""
        alpha, table = self._beside(counts)
        axes = self._axes or (axes_of(counts) if has_labels(counts) else ())
        return Dirichlet(alpha + table, _axes=axes, _unseen=self._unseen)

    def log_evidence_of_counts(self, counts: ArrayLike) -> float:
        """`log_marginal_likelihood` from a table of counts."""
        alpha, table = self._beside(counts)
        cells = gammaln(alpha + table) - gammaln(alpha)
        totals = gammaln((alpha + table).sum(axis=-1)) - gammaln(alpha.sum(axis=-1))
        return float(cells.sum() - totals.sum())

    def mean(self) -> Floats:
        """The probabilities, in the table's shape."""
        return self._table / self._table.sum(axis=-1, keepdims=True)

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The ends of each probability's central credible interval."""
        others = self._table.sum(axis=-1, keepdims=True) - self._table
        low, high = (
            np.where(others, betaincinv(self._table, others, p), 1) for p in check_level(level)
        )
        return low, high

    def predictive(self) -> Any:
        """The `scipy.stats` distribution of the next state; an array of them, given parents."""
        mean = self.mean()
        found = np.empty(mean.shape[:-1], object)
        for parents in np.ndindex(found.shape):
            values = np.arange(mean.shape[-1]), mean[parents]
            found[parents] = distributions().rv_discrete(values=values)
        return found[()]

    def sample(self, n: int = 1, *, seed: Seed = None) -> Floats:
        """Tables of probabilities, along a new first axis."""
        rng, shape = generator_for(n, seed, 4 * self._table.size), (n, *self._table.shape)
        # Gamma draws of a small shape underflow to zero; their logs do not.
        logs = np.log(rng.gamma(self._table + 1, size=shape))
        return softmax(logs - rng.exponential(size=shape) / self._table, axis=-1)

    @property
    def _table(self) -> Floats:
        if not np.ndim(self.alpha):
            raise ModelError("this Dirichlet has no states yet: give alpha as an array, or update")
        return self.alpha

    def _beside(self, counts: ArrayLike) -> tuple[Floats, Floats]:
        """The pseudo-counts and the counts, in one shape."""
        table = numbers(counts, "the table of counts")
        if not (table.ndim and table.size and table.min() >= 0):
            raise DataError("counts must be a table of numbers, each zero or more")
        if self._axes and has_labels(counts):
            table = self._in_own_order(table, axes_of(counts))
        alpha = self.alpha if self.ess is None else self.ess / table.size
        try:
            return np.broadcast_to(alpha, table.shape), table
        except ValueError:
            raise ModelError(
                f"alpha of shape {np.shape(alpha)} does not fit a table of shape {table.shape}"
            ) from None

    def _in_own_order(self, table: Floats, axes: Axes) -> Floats:
        """Labelled counts, in the order of the prior's labels. An absent cell has no count."""
        own = (*axes[: -len(self._axes)], *self._axes)  # the prior is repeated along leading axes
        names = [object() if names[0] is None else names[0] for names, _ in own]
        found = arranged(table, axes, [labels for _, labels in own], names, fill=0)
        if found is None:
            warn(BY_POSITION.format("the counts", "the prior"), UserWarning)
        return table if found is None else found

    def _positions(self, data: Any) -> Any:
        """Observations as positions, where they are pandas' and hold the prior's own labels."""
        names = [names[0] for names, _ in self._axes]
        if isinstance(data, pd.DataFrame):
            data = data[names] if len(set(names) & set(data)) == len(names) else data
            columns = [column for _, column in data.items()]
        else:
            columns = [data]
        if len(columns) != len(names):
            return data
        pairs = zip(self._axes, columns, strict=True)
        try:
            codes = [Labels(states, "the prior").encode(column) for (_, states), column in pairs]
        except DataError:
            if any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
                warn(BY_POSITION.format("the data", "the prior"), UserWarning)
            return data
        return np.where(np.transpose(codes) < 0, np.nan, np.transpose(codes))

    def _count(self, data: Any) -> Any:
        shape = np.shape(self.alpha)
        if self._axes and isinstance(data, pd.Series | pd.DataFrame | pd.Categorical):
            data = self._positions(data)
        if isinstance(getattr(data, "dtype", None), pd.CategoricalDtype):
            codes, states = pd.Categorical(data).codes, data.dtype.categories
            if not shape:
                counts = np.bincount(codes[codes >= 0], minlength=len(states))
                return pd.Series(counts, states)
            data = codes[codes >= 0]
        rows = as_rows(data, len(shape) or None)
        # A missing state says nothing; a missing parent would break conjugacy, and is refused.
        kept = np.flatnonzero(~np.isnan(rows[:, -1]))
        cells = rows[kept]
        limit = shape or MOST_STATES ** (1 / rows.shape[1])
        wrong = kept[~((cells >= 0) & (cells < limit) & (cells % 1 == 0)).all(axis=1)]
        if len(wrong):
            raise DataError(
                f"row {wrong[0]} is {rows[wrong[0]].tolist()}, which is not the position of a cell"
                + (f" in a table of shape {shape}" if shape else "")
            )
        if not (shape or len(cells)):
            raise DataError("neither alpha nor any observation tells the number of states")
        shape = shape or tuple(cells.max(axis=0).astype(int) + 1)
        flat = np.ravel_multi_index(tuple(cells.astype(np.intp).T), shape)
        return np.bincount(flat, minlength=prod(shape)).reshape(shape).astype(np.float64)
