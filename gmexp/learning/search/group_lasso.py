"""The pseudolikelihood of a pairwise field of labels, with a group lasso on each edge's table.

A variable's states are coded as uncorrelated features of variance 1, and an edge's weights join
those of its ends. So the order of the states does not matter, and a penalty is on the scale of a
correlation. The weights are one matrix: a row for each feature, and a column more for intercepts.
"""

from functools import partial

import networkx as nx
import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from gmexp._base.memory import check_memory
from gmexp._base.segments import starts_of
from gmexp._base.threads import merged, spans
from gmexp._base.types import Floats, Label
from gmexp._core.gaussian.scatter import pair_products
from gmexp._core.tables.conditionals import from_log_odds
from gmexp.data.rows import Rows
from gmexp.data.scatter import BLAS_GAIN
from gmexp.optimize.descent import LBFGS, minimize
from gmexp.optimize.proximal import minimize_groups

from .columns import Columns
from .lasso import Estimate, Lasso
from .search import Effort

PRIOR_VARIANCE = 25.0  # of an unpenalised table's contrasts, so that an empty cell stays finite
RARE = 0.005  # added to each feature's variance, so that a rare state's is not huge
MOST_COPIES, COPIED_ROWS = 5, 10_000  # imputations of each row, and the rows that they may make
MOST_ITERATIONS = 2000


class GroupLasso(Lasso):
    """The `Lasso` for labels, on half the negative log-pseudolikelihood.

    An edge's penalty multiplies the norm of its weights, and the root of their number. Missing
    cells are drawn by Gibbs sampling.
    """

    ceiling = 0.0

    def __init__(self, columns: Columns) -> None:
        self.columns, self.rows, n = columns, columns.weight, len(columns.names)
        weights = np.ones(columns.n_rows) if columns.weights is None else columns.weights
        self.codes = np.full((n, columns.n_rows), -1, np.int32)
        self.seen, self.shares = [], []  # the states that each variable takes, and how often
        for codes, values in zip(self.codes, columns.values.values(), strict=True):
            counts = np.bincount(values + 1, weights, 2)[1:]
            self.seen.append(seen := np.flatnonzero(counts) if counts.any() else np.zeros(1, int))
            self.shares.append(counts[seen] / counts.sum() if counts.any() else np.ones(1))
            codes[values >= 0] = np.searchsorted(seen, values[values >= 0])
        self.cards = np.array([len(seen) for seen in self.seen], np.int32)
        self.starts, self.owners = starts_of(self.cards - 1), np.arange(n).repeat(self.cards - 1)
        self.sizes, m = np.outer(self.cards - 1.0, self.cards - 1), len(self.owners)
        size = m * (16 * m + 2 * max(columns.n_rows, COPIED_ROWS))
        check_memory(size, "the group lasso", "use fewer rows, columns or states")
        self.features, variances = zip(*map(_features, self.shares), strict=True)
        self.variances = np.concatenate(variances)
        contrasts = block_diag(*(own[1:] - own[0] for own in self.features))
        self.contrasts = contrasts if m < 64 else csr_array(contrasts)
        odds = np.concatenate([np.log(own[1:] / own[0]) for own in self.shares])
        self.independent = np.column_stack([np.zeros((m, m)), np.linalg.solve(contrasts, odds)])
        copies = np.clip(COPIED_ROWS // columns.n_rows, 1, MOST_COPIES)
        copies = np.where((self.codes < 0).any(axis=0), copies, 1)
        self.codes = self.codes.repeat(copies, axis=1)
        self.weights, self.gaps = (weights / copies).repeat(copies), self.codes < 0
        self._draw(self.independent, np.random.default_rng(0))

    def _inputs(self, codes: np.ndarray) -> Floats:
        parts = [own.T[:, states] for own, states in zip(self.features, codes, strict=True)]
        return np.ascontiguousarray(np.vstack([*parts, np.ones(codes.shape[1])]))

    def _draw(self, matrix: Floats, rng: np.random.Generator) -> None:
        """Draw each missing cell given the rest of its row, and lay the rows out in batches."""
        inputs = self._inputs(self.codes) if self.gaps.any() else np.empty(0)
        for v in np.flatnonzero(self.gaps.any(axis=1)):
            own, rows = slice(*self.starts[v : v + 2]), np.flatnonzero(self.gaps[v])
            used = np.flatnonzero(matrix[own].any(axis=0))
            scores = self.features[v] @ matrix[own, used] @ inputs[used[:, None], rows]
            self.codes[v, rows] = states = (scores + rng.gumbel(size=scores.shape)).argmax(axis=0)
            inputs[own, rows] = self.features[v][states].T
        distinct = Rows.from_codes(self.codes, self.weights).distinct(len(self.weights))
        self.batches = []
        for span in spans(len(distinct), max(256, 2**16 // len(matrix.T))):
            inputs = self._inputs(codes := distinct.block(span))
            room = np.vstack([inputs[:-1], inputs])  # for the log-odds, above the inputs
            self.batches.append((codes, distinct.weights_in(span) / (2 * self.rows), room))

    def impute(self, estimate: Estimate, rng: np.random.Generator) -> None:
        self._draw(estimate.parameters, rng)

    def _loss(self, matrix: Floats, cells: tuple[np.ndarray, ...] = ()) -> tuple[float, Floats]:
        """The mean loss and its gradient. If `cells` are given, the rest are 0 and not wanted."""
        m, coefficients = len(matrix), self.contrasts @ matrix
        is_sparse = bool(cells) and BLAS_GAIN * len(cells[0]) < matrix.size
        if is_sparse:
            coefficients = csr_array((coefficients[cells], cells), matrix.shape)

        def task(batch: tuple[np.ndarray, Floats, Floats]) -> tuple[float, Floats]:
            codes, weights, room = batch
            room[:m] = coefficients @ room[m:]
            loss = from_log_odds(self.cards, room[:m], codes, weights)
            if is_sparse:
                return loss, pair_products(room, cells[0], cells[1] + m)
            return loss, room[:m] @ room[m:].T

        loss, slopes = merged(task, self.batches, self.n_jobs)
        if is_sparse:
            slopes, found = np.zeros(matrix.shape), slopes
            slopes[cells] = found
        gradient = self.contrasts.T @ slopes
        gradient[:, :m] += gradient[:, :m].T.copy()
        return loss, gradient

    def _norms(self, matrix: Floats) -> Floats:
        """Of each pair's weights, over the root of their number."""
        n = len(self.cards)
        pairs = (self.owners[:, None] * n + self.owners).ravel()
        squares = np.bincount(pairs, matrix[:, :-1].ravel() ** 2, n * n).reshape(n, n)
        return np.sqrt(np.maximum(squares, squares.T) / self.sizes.clip(1)) * (1 - np.eye(n))

    def largest_penalty(self) -> float:
        return float(self._norms(self._loss(self.independent)[1]).max())

    def fit(
        self, penalties: Floats, start: Estimate | None, tol: float, effort: Effort
    ) -> Estimate:
        matrix = start.parameters if start else self.independent
        working = (penalties == 0) | (self._norms(matrix) > 0) & (penalties < np.inf)
        is_lasso, converged = bool(((penalties > 0) & (penalties < np.inf)).any()), None
        while True:
            entering = is_lasso and ~working & (self._norms(self._loss(matrix)[1]) > penalties)
            if converged is not None and (effort.is_over or not np.any(entering)):
                break
            working |= entering
            matrix, loss, converged = self._descend(matrix, working, penalties, tol, effort)
        norms = self._norms(matrix)
        # Neighbours that explain a variable leave it less variance, and its edges less information.
        entropies = np.array([-own @ np.log(own) for own in self.shares])
        left = min(2 * loss / entropies.sum(), 1) if entropies.any() else 1
        gains = self.rows / 2 * norms**2 * self.sizes * left**2
        return Estimate(norms > 0, -self.rows * loss, matrix, gains, converged)

    def _descend(
        self, matrix: Floats, working: np.ndarray, penalties: Floats, tol: float, effort: Effort
    ) -> tuple[Floats, float, bool]:
        """The best weights on the `working` edges, their loss, and whether they converged."""
        m, n = len(matrix), len(self.cards)
        mask = np.column_stack([working[np.ix_(self.owners, self.owners)], np.ones(m, bool)])
        cells = tuple(np.array(np.nonzero(mask), np.int32))
        first, second = np.nonzero(np.triu(mask))
        joins, ends = second < m, np.append(self.owners, 0)
        pairs, groups = np.unique((ends[first] * n + ends[second]) * joins, return_inverse=True)
        strengths = np.where(pairs > 0, penalties.flat[pairs], 0) * self.sizes.flat[pairs] ** 0.5
        variances = self.variances[first] * np.append(self.variances, np.inf)[second]
        ridge = (strengths[groups] == 0) / (variances * PRIOR_VARIANCE * self.rows)

        def spread(weights: Floats) -> Floats:
            full = np.zeros((m, m + 1))
            full[first, second], full[second[joins], first[joins]] = weights, weights[joins]
            return full

        def objective(weights: Floats) -> tuple[float, Floats]:
            loss, gradient = self._loss(spread(weights), cells)
            return loss + ridge @ weights**2 / 2, gradient[first, second] + ridge * weights

        if strengths.any():
            solve = partial(
                minimize_groups, groups=groups, penalties=strengths, stop=lambda: effort.is_over
            )
        else:
            solve = partial(
                minimize,
                direction=LBFGS(memory=20),
                stall=100 * tol**2,  # where rare states leave it flat
                measure=lambda _, gradient: 0 if effort.is_over else abs(gradient).max(initial=0),
            )
        weights, report = solve(
            objective, matrix[first, second], tol=tol, max_iter=MOST_ITERATIONS, title=effort.title
        )
        return spread(weights), self._loss(spread(weights), cells)[0], report.converged

    def write(self, graph: nx.Graph, estimate: Estimate) -> None:
        """As the attributes of `discrete_mrf`: `states` and `log_potentials`."""
        parts, matrix = {}, estimate.parameters
        tables: dict[tuple[Label, ...], Floats] = {}
        for v, name in enumerate(self.columns.names):
            graph.nodes[name]["states"] = states = list(self.columns.labels[name].values)
            features, own = np.zeros((len(states), self.cards[v] - 1)), self.starts[v : v + 2]
            features[self.seen[v]] = self.features[v]
            parts[name], field = (features, slice(*own)), features @ matrix[slice(*own), -1]
            # A declared state that no row takes is given about half a row.
            tables[name,] = np.full(
                len(states), field[self.seen[v]].max() - np.log1p(2 * self.rows)
            )
            tables[name,][self.seen[v]] = field[self.seen[v]]
        for u, v in graph.edges:
            (left, rows), (right, columns) = parts[u], parts[v]
            tables[u, v] = left @ matrix[rows, columns] @ right.T
        graph.graph.update(cliques="pairwise", log_potentials=tables)


def _features(shares: Floats) -> tuple[Floats, Floats]:
    """A variable's features, as (states, states - 1), and their variances before scaling."""
    # The constant, whose variance is 0, is moved well below the rest.
    variances, axes = np.linalg.eigh(np.diag(shares) - np.outer(shares, shares) - 1)
    variances, axes = variances[1:] + RARE, axes[:, 1:]
    return (axes - shares @ axes) / np.sqrt(variances), variances
