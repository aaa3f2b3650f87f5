"""The graphical lasso of Friedman, Hastie and Tibshirani, on the columns' correlations."""

from math import log, pi

import networkx as nx
import numpy as np
from scipy.linalg.lapack import dpotrf

from gmexp._base.errors import DataError, listing
from gmexp._base.memory import check_memory
from gmexp._base.threads import spans
from gmexp._base.types import Floats
from gmexp._core.search.lasso import sweep
from gmexp.optimize.report import Progress

from .columns import Columns
from .lasso import Estimate, Lasso
from .search import Effort

LEAST_PENALTY = 1e-10  # with which every problem has a solution
COLLINEAR = 1e-8  # the least share of a variance that a variable's neighbours may leave
MOST_SWEEPS = 1000


class GraphicalLasso(Lasso):
    """The `Lasso` for numbers, which penalises the standardised columns' precision matrix.

    The diagonal has none. Missing cells enter by their expected statistics.
    """

    def __init__(self, columns: Columns) -> None:
        n, self.names, self.rows = len(columns.names), columns.names, columns.weight
        check_memory(n * (16 * n + 3 * columns.n_rows), "the graphical lasso", "use fewer columns")
        self.weights = np.ones(columns.n_rows) if columns.weights is None else columns.weights
        self.block = block = np.array(list(columns.values.values()))
        self.gaps, self.origin = np.isnan(block), np.fmax.reduce(block, axis=1)
        spread = self.origin - np.fmin.reduce(block, axis=1)
        self.constant, self.units = ~(spread > 0), np.where(spread > 0, spread, 1)
        block -= self.origin[:, None]
        block /= self.units[:, None]
        unseen = self.constant * float(self.rows)  # a constant stands for a column of noise
        for v in np.flatnonzero(self.gaps.any(axis=1)):  # EM starts from independence
            gaps, values = self.gaps[v], block[v]
            values[gaps] = 0
            if not self.constant[v]:
                seen = self.weights[~gaps].sum()
                values[gaps] = mean = values @ self.weights / seen
                unseen[v] = (values - mean) ** 2 @ self.weights * (self.rows / seen - 1)
        self._summarise(np.diag(unseen))

    def _summarise(self, products: Floats) -> None:
        """`products` has what the missing cells add to those of their expected values."""
        self.block -= (mean := self.block @ self.weights / self.rows)[:, None]
        self.origin = self.origin + mean * self.units
        block = self.block if (self.weights == 1).all() else self.block * np.sqrt(self.weights)
        products += block @ block.T
        roots = np.sqrt(products.diagonal())
        products /= np.outer(roots, roots)
        np.fill_diagonal(products, 1)
        self.correlations, self.scales = products, roots / self.rows**0.5

    def largest_penalty(self) -> float:
        return float(abs(np.triu(self.correlations, 1)).max())

    def fit(
        self, penalties: Floats, start: Estimate | None, tol: float, effort: Effort
    ) -> Estimate:
        correlations, n = self.correlations, len(self.names)
        is_hopeless = (penalties == 0).sum(axis=1).max() >= max(len(self.weights) - 1, 1)
        penalties = np.maximum(penalties, LEAST_PENALTY)
        # The ascent must start positive definite, and within the penalties of the correlations.
        covariance = (start.parameters[1] if start else np.eye(n)) - correlations
        ratios = covariance / penalties
        covariance /= max(ratios.max(), -ratios.min(), 1)
        covariance += correlations
        slopes = start.parameters[2] * (penalties < np.inf) if start else np.zeros((n, n))
        residuals, change = np.ones(n), 1.0
        with Progress(effort.title, MOST_SWEEPS) as progress:
            while change >= tol and progress.n_iter < MOST_SWEEPS and not is_hopeless:
                # One variable's error disturbs the rest, and most of all the best explained.
                inner = min(change, 0.1) / 10 * residuals.min() / residuals.max()
                change = sweep(correlations, penalties, covariance, slopes, residuals, inner)
                progress.record(np.log(residuals).sum())
                if effort.is_over:
                    break
        halves = np.divide(slopes, -2 * residuals[:, None], out=ratios)
        precision = halves + halves.T
        edges = precision != 0
        np.fill_diagonal(precision, 1 / residuals)
        parameters = precision, covariance, slopes
        if is_hopeless or not residuals.min() > COLLINEAR:
            return Estimate(edges, -np.inf, parameters)
        shrinkage = 1e-6
        while (factor := dpotrf(precision.T, clean=False))[1]:  # only if it was stopped early
            precision[edges] /= 1 + shrinkage
            shrinkage *= 4
        loss = np.vdot(precision, correlations) + n * log(2 * pi)
        loss += 2 * np.log(self.scales * self.units / factor[0].diagonal()).sum()
        gains = slopes * slopes.T  # the squares of the partial correlations
        gains *= self.rows / 2
        return Estimate(edges, -self.rows * loss / 2, parameters, gains, change < tol)

    def impute(self, estimate: Estimate, rng: np.random.Generator) -> None:
        precision, n = estimate.parameters[0] / np.outer(self.scales, self.scales), len(self.names)
        pulls = precision @ np.where(self.gaps, 0, self.block)
        counts, spread = self.gaps.sum(axis=0), np.zeros(n * n)
        for count in np.unique(counts[counts > 0]).tolist():
            alike = np.flatnonzero(counts == count)
            for rows in (alike[span] for span in spans(len(alike), 2**20 // count**2 + 1)):
                hidden = np.nonzero(self.gaps[:, rows].T)[1].reshape(-1, count)
                cells = hidden[:, :, None] * n + hidden[:, None]
                covariances = np.linalg.inv(precision.ravel()[cells])
                offsets = np.einsum("rij,rj->ri", covariances, pulls[hidden, rows[:, None]])
                self.block[hidden, rows[:, None]] = -offsets
                np.add.at(spread, cells, covariances * self.weights[rows, None, None])
        self._summarise(spread.reshape(n, n) + np.diag(self.constant * self.rows))

    def write(self, graph: nx.Graph, estimate: Estimate) -> None:
        """As the attributes of `gaussian_mrf`: `h` and `precision`."""
        if constant := [self.names[v] for v in np.flatnonzero(self.constant)]:
            raise DataError(f"{listing(constant)} has no variance, so it can have no edge")
        deviations = self.scales * self.units
        precision = estimate.parameters[0] / np.outer(deviations, deviations)
        fields, at = precision @ self.origin, {name: v for v, name in enumerate(self.names)}
        for name, v in at.items():
            graph.nodes[name].update(h=fields.item(v), precision=precision.item(v, v))
        for u, v, attributes in graph.edges.data():
            attributes["precision"] = precision.item(at[u], at[v])
        graph.graph["fitted_mean"] = self.origin.tolist()
