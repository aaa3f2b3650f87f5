"""Quasi-Newton steps, preconditioned by the Hessian of a pilot sample of complete rows.

The Hessian is formed in a few hundred *leading* coordinates: the explicit weights if they are few,
and each expansion's smoothest functions. Elsewhere it is taken to be diagonal. In the undirected
part it is the pseudolikelihood's, which is cheap and is flat in the same directions. Along a chain
that needs each label's future too, which `Blankets` adds.

Forming a Hessian squares the design's condition number, so a covariate far from zero can look like
a copy of the intercept. Where that is suspected, the Hessian is formed a second time, in the basis
that whitens the first (as in CholeskyQR2), which doubles the digits.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gmexp._base.threads import serial_blas
from gmexp._base.types import Floats, Label, Offsets
from gmexp.data.points import as_dense, is_numeric_array, stacked
from gmexp.likelihoods import Categorical
from gmexp.optimize.descent import LBFGS
from gmexp.potentials.form import Form
from gmexp.potentials.kernel_scoring import Directions
from gmexp.potentials.row_blocks import KernelBlock

from .piece import Aims, Piece
from .shard import RowShard

MOST_EXPLICIT, MOST_SMOOTH = 500, 320  # leading coordinates of each kind
WORK = 2**27  # multiplications in one Hessian, roughly
FLAT = 1e-13  # the relative curvature that rounding cannot tell from none
LEVEL = 1e-14  # likewise for the gradient, times the square root of the rows' weight


class Smooth(NamedTuple):
    """An expansion's leading coordinates: each of its `directions` times each loading."""

    span: slice  # among the weights
    directions: Directions
    loadings: Floats  # (outputs, rank)
    first: int  # among the leading coordinates

    @property
    def coordinates(self) -> slice:
        return slice(self.first, self.first + len(self.directions.squares) * self.loadings.shape[1])


class Coordinates(NamedTuple):
    """`tables` is the design's matrix. The first coordinates are the `explicit` weights."""

    tables: Any
    explicit: Offsets
    smooth: Mapping[int, Smooth]

    @property
    def size(self) -> int:
        return max([len(self.explicit), *(s.coordinates.stop for s in self.smooth.values())])


def smooth_budget(n_rows: int, form: Form) -> int:
    """How many smooth coordinates there can be, before their Hessian costs more than it saves."""
    sizes = [form.sizes[v] for v in [*form.field_variables, *(f.variable for f in form.locals)]]
    by_all_rows = (WORK / (n_rows * sum(sizes))) ** (1 / 2)
    return int(min(MOST_SMOOTH, max(by_all_rows, (WORK / (4 * max(sizes))) ** (1 / 3))))


def curvature(
    shard: RowShard, vector: Floats, aims: Aims | None, at: Coordinates, basis: Floats | None = None
) -> tuple[Floats, Floats, int]:
    """The loss's Hessian in the leading coordinates, its diagonal in all explicit weights, and a
    count that is 0 if these come from all the rows.

    With a `basis` of those coordinates, the Hessian is in its columns.
    """
    hessian = np.zeros((at.size, at.size))
    diagonal = np.zeros(at.tables.shape[1])
    pilot = shard.pilot
    if pilot is None:
        return hessian, diagonal, 0
    natural = pilot.natural(vector)
    left_out = sum(len(piece.batch.rows) for piece in shard.pieces) - len(pilot.batch.rows)
    for variable, (aim, _) in (aims or {}).items():
        for cases in pilot.batch.cases[variable]:
            pilot.batch.theta(natural, variable, cases)[0][:] = aim
    for run in pilot.batch.runs:
        likelihood, theta = run.likelihood or Categorical(run.width), run.of(natural)
        weights = run.of(pilot.batch.counts).sum(axis=1)
        weights *= likelihood.contains(theta) if run.likelihood else theta.max(axis=1) > -np.inf
        most = max(4 * at.size, min(WORK // (at.size**2 + 1), 2**22 // run.width) // run.width, 64)
        left_out += max(int(np.count_nonzero(weights)) - most, 0)
        chosen, weights = _thinned(weights, most)
        if not len(chosen):
            continue
        each = likelihood.hessian(theta[chosen]) * weights[:, None, None]
        entries = (run.span.start + chosen[:, None] * run.width + np.arange(run.width)).ravel()
        with serial_blas():
            jacobian = _jacobian(diagonal, pilot, pilot.matrix[entries], each, at)
            if basis is not None:
                if run.likelihood is None:  # only the log-odds matter, and this says so exactly
                    jacobian = jacobian - jacobian[:: run.width].repeat(run.width, axis=0)
                jacobian = jacobian @ basis
            used = np.flatnonzero(jacobian.any(axis=0))
            jacobian = jacobian if len(used) == at.size else jacobian.take(used, axis=1)
            bent = (each @ jacobian.reshape(len(each), run.width, -1)).reshape(jacobian.shape)
            hessian[np.ix_(used, used)] += jacobian.T @ bent
    return hessian, diagonal, left_out


def off_centre(shard: RowShard, free: np.ndarray, ratio: float) -> list[Label]:
    """The blocks with a dense feature that is `ratio` times its own range, on a `free` weight."""
    if (pilot := shard.pilot) is None:
        return []
    found = []
    for number, part in pilot.parts.items():
        block = pilot.batch.form.blocks[number]
        if isinstance(block, KernelBlock) or not is_numeric_array(part.rows):
            continue
        sizes = abs(part.rows)
        top = sizes.max(axis=0)
        spread = top - np.where(sizes > 0, sizes, top).min(axis=0)
        own = free[pilot.firsts[number] - pilot.span(-1).stop :][part.index]
        is_far = (1e-14 * top < spread) & (spread * ratio < top)  # and not a rounded constant
        is_far &= own.reshape(len(top), block.outputs).any(axis=1)
        if (np.count_nonzero(sizes[:, is_far], axis=0) > 8).any():  # a few may be close by chance
            found.append(block.name)
    return found


def _thinned(weights: Floats, most: int) -> tuple[Offsets, Floats]:
    """At most so many cases, with weights that stand for them all: systematic sampling."""
    if np.count_nonzero(weights) > most:
        step = weights.sum() / most
        weights = np.diff(np.floor(weights.cumsum() / step + 0.5), prepend=0) * step
    return np.flatnonzero(weights), weights[weights > 0]


def _jacobian(diagonal: Floats, pilot: Piece, rows: Any, each: Floats, at: Coordinates) -> Floats:
    """The Jacobian of some cases' entries in the leading coordinates. It adds to `diagonal` too.

    `rows` map the scores to those entries, and the cases' own Hessians are `each`.
    """
    (n, width), n_tables = each.shape[:2], at.tables.shape[0]
    variances, n_explicit = np.einsum("naa->na", each).ravel(), len(at.explicit)
    jacobian = np.zeros((n * width, at.size))
    static = rows[:, :n_tables] @ at.tables
    diagonal += (static * static).T @ variances
    jacobian[:, :n_explicit] = static[:, at.explicit].toarray()
    for number, part in pilot.parts.items():
        block = rows[:, pilot.span(number)]
        if not block.nnz:
            continue
        if number in at.smooth:
            smooth = at.smooth[number]
            functions, (outputs, rank) = part.along(smooth.directions.values), smooth.loadings.shape
            spread = scipy.sparse.eye_array(block.shape[1] // outputs)
            loaded = (block @ scipy.sparse.kron(spread, smooth.loadings, "csr")).tocsc()
            for k in range(rank):
                jacobian[:, smooth.coordinates][:, k::rank] = as_dense(
                    loaded[:, k::rank] @ functions
                )
            continue
        outputs, first = pilot.batch.form.blocks[number].outputs, pilot.firsts[number] - n_tables
        if outputs == 1:
            features = block @ part.rows
        else:
            each_cell = [block[:, k::outputs] @ part.rows for k in range(outputs)]
            order = np.arange(outputs * part.rows.shape[1]).reshape(outputs, -1).T.ravel()
            features = stacked(each_cell, axis=1)[:, order]
        diagonal[first : first + features.shape[1]] += (features * features).T @ variances
        own = np.flatnonzero((at.explicit >= first) & (at.explicit < first + features.shape[1]))
        jacobian[:, own] += as_dense(features[:, at.explicit[own] - first])
    return jacobian


class Preconditioner:
    """A guess at the inverse Hessian, which takes vectors of one row or two, as `minimize` does."""

    def __init__(
        self, hessian: Floats, diagonal: Floats, precision: Floats, moving: Floats, at: Coordinates
    ) -> None:
        """`precision` is the penalty's for each weight, and weights that are not `moving` stay."""
        self.at, self.scales = at, np.zeros(len(precision))
        diagonal = diagonal + precision[: len(diagonal)]
        self.scales[: len(diagonal)] = moving / np.where(diagonal > 0, diagonal, 1)
        self.own = own = np.zeros(at.size)
        own[: len(at.explicit)] = precision[at.explicit]
        for smooth in at.smooth.values():
            own[smooth.coordinates] = precision[smooth.span.start]
            least = min(hessian.diagonal()[smooth.coordinates], default=0)
            self.scales[smooth.span] = 1 / (precision[smooth.span.start] + least)
        hessian = hessian + np.diag(own)
        unit = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1) ** -0.5
        values, vectors = np.linalg.eigh(unit[:, None] * hessian * unit)
        self.flat = values <= FLAT
        self.root = unit[:, None] * vectors / np.sqrt(np.where(self.flat, 1, values))
        self.inverses = {k: np.linalg.pinv(smooth.loadings) for k, smooth in at.smooth.items()}

    def refine(self, hessian_in: Callable[[Floats], Floats]) -> None:
        """Look again at the flat directions, magnified, with the loss's Hessian in a basis."""
        basis = self.root * np.where(self.flat, FLAT**-0.5, 1)
        values, vectors = np.linalg.eigh(hessian_in(basis) + basis.T * self.own @ basis)
        self.flat = values <= FLAT
        self.root = basis @ vectors / np.sqrt(np.where(self.flat, 1 / FLAT, values))

    def flat_slope(self, gradient: Floats) -> float:
        """The largest derivative along a direction with no curvature; 0 if it is truly flat."""
        return float(abs(self._slopes(gradient) @ self.root[:, self.flat]).max(initial=0))

    def _slopes(self, vector: Floats) -> Floats:
        at, slopes = self.at, np.empty(self.at.size)
        slopes[: len(at.explicit)] = vector[0, at.explicit]
        for smooth in at.smooth.values():
            grid = vector[0, smooth.span].reshape(-1, len(smooth.loadings))
            slopes[smooth.coordinates] = (
                smooth.directions.values.T @ grid @ smooth.loadings
            ).ravel()
        return slopes

    def __call__(self, vector: Floats) -> Floats:
        at, steps, slopes = self.at, vector * self.scales, self._slopes(vector)
        moves = self.root @ (slopes @ self.root)
        steps[:, at.explicit] = moves[: len(at.explicit)]
        for number, smooth in at.smooth.items():
            span, (anchors, basis, values, _), loadings, _ = smooth
            extra = moves[smooth.coordinates] - self.scales[span.start] * slopes[smooth.coordinates]
            extra = extra.reshape(-1, loadings.shape[1])
            steps[0, span].reshape(-1, len(loadings))[anchors] += (
                basis @ extra @ self.inverses[number]
            )
            steps[1, span] += (values @ extra @ loadings.T).ravel()
        return steps


class Steps(LBFGS):
    """L-BFGS whose preconditioner is made again at ever longer intervals, or at `every` step.

    If it is `exact`, the steps are Newton's.
    """

    def __init__(self, make: Callable[[Floats], Preconditioner], every: bool, exact: bool) -> None:
        super().__init__(memory=20)
        self.make, self.every, self.exact = make, every, exact
        self.taken = self.due = 0
        self.made_at = np.inf  # the decrement where the preconditioner was last made

    def decrement(self, point: Floats, gradient: Floats) -> float:
        """The gradient's norm under the inverse Hessian, which no change of units alters."""
        if is_due := self.taken == self.due:
            self.scales, self.due = (
                self.make(point),
                self.taken + 1 if self.every else 4 * self.taken + 4,
            )
            if self.exact:
                self.pairs.clear()
        self.taken, self.gradient = self.taken + 1, gradient
        found = abs(float(gradient[0] @ self.precondition(gradient)[-1])) ** 0.5
        self.made_at = found if is_due else self.made_at
        return found

    def doubts(self, weight: float) -> bool:
        """Whether the last gradient, of rows of this weight, is not 0 along a flat direction."""
        assert isinstance(self.scales, Preconditioner)
        return self.scales.flat_slope(self.gradient) > LEVEL * weight**0.5

    def propose(self, point: Floats, gradient: Floats) -> Floats:
        return super().propose(point, gradient) if self.pairs else -self.precondition(gradient)
