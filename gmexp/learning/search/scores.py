"""The criteria that judge a graph, and their local scores for tables and regressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log, pi

import numpy as np
from scipy.special import gammaln

from gmexp._base.checks import check_number
from gmexp._base.errors import ModelError, TooLargeError, UnsupportedError
from gmexp._base.memory import check_memory
from gmexp._base.types import Floats, Label
from gmexp._core.search.counts import MOST_WEIGHT, TableScore
from gmexp._core.search.regressions import RegressionScore
from gmexp._core.search.score import Score

from .columns import Columns

NAMES = "bic", "aic", "bdeu", "bge"
MOST_STATES = 2**12
MANY_ROWS = 20_000  # beyond which rows outgrow the processor's cache
MOST_REAL_PARENTS = 200


@dataclass(frozen=True)
class Criterion:
    """The score that a search maximises, by `name`. `penalty` scales that of BIC or AIC.

    `ess` is the number of rows that the prior of BDeu, or that on the mean in BGe, is worth.
    """

    name: str = "bic"
    penalty: float = 1.0
    ess: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ModelError(f"score is {self.name!r}; choose one of {', '.join(map(repr, NAMES))}")
        check_number(self.penalty, "penalty", valid=lambda x: 0 <= x < np.inf)
        check_number(self.ess, "ess", "a positive number", lambda x: 0 < x < np.inf)

    def cost(self, rows: float) -> float:
        """What BIC or AIC takes from the log-likelihood of so many rows, for each parameter."""
        if self.name not in ("bic", "aic"):
            raise UnsupportedError(
                f"score={self.name!r} does not suit these columns: 'bdeu' is for labels alone, and "
                "'bge' for numbers alone; use 'bic' or 'aic'"
            )
        return self.penalty * (max(log(rows), 0) / 2 if self.name == "bic" else 1)


class FunctionScore(Score):
    """The score that a function gives to a node's name and a list of its parents' names."""

    def __init__(self, names: Sequence[Label], function: Callable[..., float]) -> None:
        super().__init__(len(names))
        self.names, self.function = names, function
        self.known: dict[tuple[int, frozenset[int]], float] = {}

    def changes(
        self, node: int, parents: Sequence[int], wanted: np.ndarray
    ) -> tuple[float, Floats]:
        own, changed = frozenset(parents), np.full(self.n, -np.inf)
        for u in np.flatnonzero(wanted).tolist():
            changed[u] = -np.inf if u == node else self._of(node, own ^ {u})
        return self._of(node, own), changed

    def _of(self, node: int, parents: frozenset[int]) -> float:
        if (node, parents) not in self.known:
            name, others = self.names[node], [self.names[u] for u in sorted(parents)]
            value = float(self.function(name, others))
            if not value < np.inf:
                raise ModelError(f"the local score of {name!r} given {others!r} is {value}")
            self.known[node, parents] = value
        return self.known[node, parents]


def table_score(columns: Columns, criterion: Criterion) -> Score:
    """A `local_score` for labels, with a table at each node. No value may be missing."""
    cards = [len(columns.labels[name]) for name in columns.names]
    if max(cards) > MOST_STATES:
        raise TooLargeError(
            f"{columns.names[np.argmax(cards)]!r} has {max(cards):,} states, and a search takes "
            f"{MOST_STATES:,}; merge the rare ones, or drop the column"
        )
    size = (columns.n_rows / 8 + sum(cards)) * (sum(cards) + len(cards))
    check_memory(size, "counting for a graph search", "use fewer rows, columns or states")
    codes = np.empty((len(cards), columns.n_rows), np.uint16)
    for row, card, values in zip(codes, cards, columns.values.values(), strict=True):
        commonest_first = np.argsort(-np.bincount(values, minlength=card), kind="stable")
        row[:] = np.argsort(commonest_first)[values]
    weights = columns.weights
    if weights is None and columns.n_rows > MANY_ROWS:
        codes, weights = _merged(codes)
    if criterion.name == "bdeu":
        return TableScore(codes, cards, weights, 0, criterion.ess)
    return TableScore(codes, cards, weights, criterion.cost(columns.weight), 0)


def _merged(codes: np.ndarray) -> tuple[np.ndarray, Floats]:
    """Equal rows as one, with a weight of at most `MOST_WEIGHT`. A hash brings them together."""
    keys = np.zeros(codes.shape[1], np.uint64)
    for variable in codes:
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys += variable
    order = np.argsort(keys)
    codes = codes.take(order, axis=1)
    is_first = np.append(True, (codes[:, 1:] != codes[:, :-1]).any(axis=0))
    is_first[::MOST_WEIGHT] = True
    firsts = np.flatnonzero(is_first)
    return codes.take(firsts, axis=1), np.diff(firsts, append=len(order)).astype(float)


def regression_score(columns: Columns, criterion: Criterion) -> Score:
    """A `local_score` for numbers, with a regression at each node. No value may be missing.

    BGe is that of Kuipers, Moffa and Heckerman (2014), with its prior about the columns' means.
    """
    n, rows = len(columns.names), columns.weight
    check_memory(n * (n + columns.n_rows), "a graph search", "use fewer rows or columns")
    block = np.array(list(columns.values.values()))
    block -= np.average(block, 1, columns.weights, keepdims=True)
    block *= 1 if columns.weights is None else np.sqrt(columns.weights)
    products = block @ block.T
    # With nearly as many parents as rows, any node is fitted all but exactly.
    count = max(rows, columns.n_rows)
    most = min(n - 1, MOST_REAL_PARENTS, int(count / log(count + 1)) - 1)
    k = np.arange(max(most, 0) + 1.0)
    if criterion.name != "bge":
        constants = -rows / 2 * (log(2 * pi / rows) + 1) - criterion.cost(rows) * (k + 2)
        return RegressionScore(products, constants, np.full(len(k), rows / 2), 0)
    ess, spare = criterion.ess, 2.0  # the Wishart's degrees of freedom are n + spare
    scale = ess * (spare - 1) / (ess + 1)
    powers = (rows + spare + k + 1) / 2
    constants = (
        gammaln(powers) - gammaln((spare + k + 1) / 2) + (spare + 2 * k + 1) / 2 * log(scale)
    )
    constants += log(ess / (rows + ess)) / 2 - rows / 2 * log(pi)
    return RegressionScore(products + scale * np.eye(n), constants, powers, 0.5)
