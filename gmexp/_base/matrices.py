"""Dense matrices: factorisations, and work in blocks of rows on threads."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from gmexp._core.kernels.evidence import invert_factored

from .memory import check_memory
from .threads import count_threads, serial_blas, share, spans
from .types import Floats

Result = TypeVar("Result")

BLOCK = 2**17  # entries of a block that stays in the cache
# OpenBLAS's threaded dsyrk, which its dpotrf and dpotri call, overruns a buffer and crashes from
# about 16,000 rows. Above this order we work in panels, by dgemm, which is threaded and safe.
LARGEST_WHOLE, PANEL_WIDTH = 8192, 512
LOG_TWO_PI = float(np.log(2 * np.pi))


def each_block(
    task: Callable[[slice], Result], n_rows: int, width: int, size: int = BLOCK
) -> Iterator[Result]:
    """`task` of each block of rows, in order, on threads. Few results are held at one time."""
    blocks = spans(n_rows, max(size // max(width, 1), 64))
    with serial_blas() if len(blocks) > 1 else nullcontext():
        for turn in spans(len(blocks), 8 * count_threads(None)):
            yield from share(task, blocks[turn])


def stack_blocks(
    task: Callable[[slice], Floats], shape: tuple[int, ...], width: int, size: int = BLOCK
) -> Floats:
    """The array whose rows `task` gives, a block at a time."""
    out = np.empty(shape)
    for _ in each_block(lambda rows: np.copyto(out[rows], task(rows)), len(out), width, size):
        pass
    return out


class Cholesky:
    """The factor of a positive definite matrix, made in place from its lower triangle.

    `upper` holds `L'` in its upper triangle. Its other entries are arbitrary.
    """

    def __init__(self, matrix: Floats) -> None:
        self.upper = _factor(matrix) if len(matrix) <= LARGEST_WHOLE else _factor_in_panels(matrix)
        self.log_det = 2 * np.log(self.upper.diagonal()).sum()

    def solve(self, vector: Floats) -> Floats:
        return self.colour(self.whiten(vector))

    def whiten(self, columns: Floats) -> Floats:
        """`L^-1 columns`, where the matrix is `L L'`."""
        return self._substitute(columns, 1)

    def colour(self, columns: Floats) -> Floats:
        """`L'^-1 columns`, which gives white noise the inverse as its covariance."""
        return self._substitute(columns, 0)

    def extended(self, rows: Floats) -> "Cholesky":
        """The factor of the matrix with k more rows, given as (k, n + k), in time `n^2 k`."""
        n, grown = len(self.upper), copy.copy(self)
        border = self.whiten(rows[:, :n].T)
        corner = Cholesky(rows[:, n:] - inner_products(border))
        grown.upper = np.zeros((rows.shape[1],) * 2, order="F")
        grown.upper[:n, :n], grown.upper[:n, n:] = self.upper, border
        grown.upper[n:, n:], grown.log_det = corner.upper, self.log_det + corner.log_det
        return grown

    def _substitute(self, columns: Floats, transposed: int) -> Floats:
        """LAPACK itself: on small matrices, SciPy's wrapper takes ten times as long."""
        if len(columns) != len(self.upper):
            raise ValueError(f"{len(columns)} rows do not suit a factor of {len(self.upper)}")
        if columns.size == len(columns) > 0:  # one vector, for which dtrtrs copies the factor
            return blas.dtrsv(self.upper, columns.ravel(), trans=transposed).reshape(columns.shape)
        return lapack.dtrtrs(self.upper, columns, 0, transposed)[0] if columns.size else columns

    def lower_inverse(self, overwrite: bool = False) -> Floats:
        """An array whose lower triangle is the inverse's. `overwrite` destroys the factor."""
        if len(self.upper) <= LARGEST_WHOLE:
            upper = np.array(self.upper, order="F", copy=None if overwrite else True)
            invert_factored(upper)
            return upper.T
        lower = lapack.dtrtri(self.upper, overwrite_c=overwrite)[0].T
        for rows in spans(len(lower), PANEL_WIDTH):
            lower[rows, rows] = np.tril(lower[rows, rows])
            lower[rows, : rows.stop] = (
                lower[rows.start :, rows].T @ lower[rows.start :, : rows.stop]
            )
        return lower

    def inverse(self) -> Floats:
        inverse = self.lower_inverse()
        for rows in spans(len(inverse), 128):
            inverse[: rows.start, rows] = inverse[rows, : rows.start].T
            inverse[rows, rows] = np.tril(inverse[rows, rows]) + np.tril(inverse[rows, rows], -1).T
        return inverse


def _factor(matrix: Floats) -> Floats:
    upper, failed = lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)
    if failed or not np.isfinite(upper.diagonal()).all():
        raise np.linalg.LinAlgError("a covariance matrix is not positive definite")
    return upper


def _factor_in_panels(matrix: Floats) -> Floats:
    """Left-looking Cholesky: each panel of columns is updated by those before it, then solved."""
    lower = np.ascontiguousarray(matrix)
    for columns in spans(len(lower), PANEL_WIDTH):
        first, last = columns.start, columns.stop
        lower[first:, columns] -= lower[first:, :first] @ lower[columns, :first].T
        corner = _factor(lower[columns, columns])
        lower[columns, columns] = corner.T
        below = lower[last:, columns].T
        below[:] = solve_triangular(corner, below, trans="T", check_finite=False)
    return lower.T


def cholesky(matrix: Floats) -> Floats:
    """Return the lower triangular `L` with `L L' = matrix`, which may be of any size."""
    return np.tril(Cholesky(np.array(matrix, np.float64, order="C")).upper.T)


def inner_products(columns: Floats) -> Floats:
    """Return `columns.T @ columns`. A copy makes NumPy call dgemm, where dsyrk could crash."""
    return columns.T @ (columns if columns.shape[1] <= LARGEST_WHOLE else columns.copy())


def inverse(matrices: Floats) -> Any:
    """Return the inverse of each matrix. A 1 by 1 avoids LAPACK, whose call would cost more."""
    return 1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices)


def log_det(matrices: Floats) -> Any:
    """Return the log-determinant of each positive definite matrix."""
    small = matrices.shape[-1] == 1
    return np.log(matrices[..., 0, 0]) if small else np.linalg.slogdet(matrices)[1]


def square_root(covariance: Floats) -> Floats:
    """The symmetric root of each positive semidefinite matrix, singular or not."""
    check_memory(5 * covariance.size, "drawing jointly at so many points", "use fewer")
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(values.clip(0))[..., None, :] @ vectors.mT


def generalised_inverse(
    information: Floats, flat: float = 1e-11, sizes: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return a generalised inverse, and as columns the directions that have no information.

    Those have an eigenvalue below `flat`, once the matrix is scaled so that `sizes` are 1. By
    default `sizes` is its diagonal.
    """
    sizes = information.diagonal() if sizes is None else sizes
    units = np.where(sizes > 0, sizes, 1) ** -0.5
    values, vectors = np.linalg.eigh(units[:, None] * information * units)
    known, vectors = values > flat, units[:, None] * vectors
    return vectors[:, known] / values[known] @ vectors[:, known].T, vectors[:, ~known]
