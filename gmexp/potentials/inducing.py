"""Where inducing points go: k-means, in the distance that the kernel sees."""

import numpy as np

from gmexp._base.errors import ModelError
from gmexp._base.memory import check_memory
from gmexp._base.threads import spans
from gmexp._base.types import Floats, Offsets, Seed
from gmexp.data.points import Points, first_of_each, is_numeric_array
from gmexp.kernels import Kernel

ROWS_PER_CENTRE = 40  # more move the centres too little to pay for themselves
ROUNDS = 10


def choose_points(kernel: Kernel, X: Points, count: int, seed: Seed, functions: int = 1) -> Points:
    """`count` centres of the rows of `X`, or its distinct rows if there are no more than that.

    Sparse rows and objects have no centres, so distinct ones are drawn at random. Nor have ids or
    categories: with a column of them, rows are picked that cover its values.
    It raises `TooLargeError` if a fit of that many coupled `functions` on them would not fit.
    """
    if not isinstance(count, int | np.integer) or isinstance(count, bool) or count < 1:
        raise ModelError(f"n_inducing is {count!r}; give a whole number, 1 or more, or None")
    rng = np.random.default_rng(seed)
    rows = X[rng.permutation(X.shape[0])]
    if not is_numeric_array(rows):
        drawn = first_of_each(rows)[:count]
        check_inducing(len(drawn), functions)
        return rows[drawn]
    _, first = np.unique(rows.view(f"V{rows.strides[0]}"), return_index=True)
    distinct = rows[np.sort(first)]
    check_inducing(min(int(count), len(distinct)), functions)  # before k-means, which is slow
    if len(distinct) <= count:
        return distinct
    if (categorical := categorical_columns(kernel, distinct)).any():
        return _covering_rows(kernel, distinct, categorical, int(count))
    rows = distinct[: ROWS_PER_CENTRE * count]
    nearest = _clusters((rows - rows.mean(axis=0)) * sensitivity(kernel, rows), count, rng)
    return _means(rows, nearest, rows[:count])


def check_inducing(count: int, functions: int = 1) -> None:
    """Raise `TooLargeError` if the matrices of that many inducing points would not fit."""
    work = f"a fit with {count:,} inducing points" + f" for {functions} functions" * (functions > 1)
    check_memory(max(6, 4 * functions**2) * count**2, work, "lower n_inducing")


def sensitivity(kernel: Kernel, X: Floats) -> Floats:
    """How fast the kernel's features move with each column: for the RBF, 1 / lengthscale."""
    spread = X.std(axis=0)
    steps, rows = 0.01 * np.where(spread > 0, spread, 1), X[:8]
    variances = kernel.diag(rows)
    moved = [
        (variances + kernel.diag(rows + step) - 2 * kernel(rows, rows + step).diagonal()).mean()
        for step in np.diag(steps)
    ]
    return np.sqrt(np.clip(moved, 0, None) / max(variances.mean(), 1e-300)) / steps


def may_be_ids(X: Floats) -> np.ndarray:
    """Mark the columns that vary, and whose numbers are whole or mostly repeated."""
    X = X[:20_000]
    counts = np.array([len(np.unique(values)) for values in X.T])
    return (counts > 1) & ((2 * counts <= len(X)) | ~(X % 1).any(axis=0))


def categorical_columns(kernel: Kernel, X: Floats) -> np.ndarray:
    """Mark the columns of whole or repeated numbers that the kernel reads as ids or categories.

    It does if it stays still at first on the way from one value to the next, or has made most of
    the change halfway. A mean of such values stands for none of them.
    """
    X, found = X[:20_000], np.zeros(X.shape[1], bool)
    for column in np.flatnonzero(may_be_ids(X)):
        levels, first = np.unique(X[:, column], return_index=True)
        lower = np.arange(0, len(levels) - 1, 1 + len(levels) // 8)
        rows = np.tile(X[first[lower]], (3, 1))
        moved = rows.copy()
        moved[:, column] += np.outer([0.01, 0.5, 1], np.diff(levels)[lower]).ravel()
        moved[-len(lower) :, column] = levels[lower + 1]
        sizes = kernel.diag(rows) + kernel.diag(moved)
        near, half, whole = (sizes - 2 * kernel(rows, moved).diagonal()).reshape(3, -1).sum(axis=1)
        is_felt = whole > 1e-6 * sizes.sum()
        found[column] = is_felt and (near < 1e-7 * whole or half > 0.7 * whole)
    return found


def _covering_rows(kernel: Kernel, X: Floats, categorical: np.ndarray, count: int) -> Floats:
    """Pick rows in turn: of those with most unseen categories, the one that is least explained.

    That is a Cholesky factorisation with pivoting, of a sample that has every category it can.
    """
    firsts = [np.unique(values, return_index=True)[1] for values in X.T[categorical]]
    sample = [np.arange(min(len(X), 10 * count)), *(np.sort(each)[:count] for each in firsts)]
    X = X[np.unique(np.concatenate(sample))]
    check_memory(count * len(X), f"choosing {count:,} inducing points", "lower n_inducing")
    labels, left = X[:, categorical], np.array(kernel.diag(X))
    unseen, least = np.ones(labels.shape, bool), 1e-10 * left.max()
    factor, chosen = np.zeros((count, len(X))), list[int]()
    for k in range(count):
        news = unseen.sum(axis=1)
        news[chosen] = -1
        chosen.append(pick := int(np.where(news == news.max(), left, -np.inf).argmax()))
        unseen &= labels != labels[pick]
        if left[pick] > least:
            covariances = kernel(X[pick : pick + 1], X)[0] - factor[:k, pick] @ factor[:k]
            factor[k] = covariances / np.sqrt(left[pick])
            left -= factor[k] ** 2
    return X[chosen]


def nearest_centres(points: Floats, centres: Floats) -> Offsets:
    """Return the (points,) position of each point's nearest centre."""
    halves = np.vecdot(centres, centres) / 2
    blocks = spans(len(points), max(2**17 // len(centres), 64))
    return np.concatenate([(points[rows] @ centres.T - halves).argmax(axis=1) for rows in blocks])


def _means(X: Floats, clusters: Offsets, otherwise: Floats) -> Floats:
    """The mean of each cluster's rows, or its row of `otherwise` if it has none."""
    sizes = np.bincount(clusters, minlength=len(otherwise))[:, None]
    cells = clusters[:, None] * X.shape[1] + np.arange(X.shape[1])
    sums = np.bincount(cells.ravel(), X.ravel(), otherwise.size).reshape(otherwise.shape)
    return np.where(sizes > 0, sums / np.maximum(sizes, 1), otherwise)


def _clusters(X: Floats, count: int, rng: np.random.Generator) -> Offsets:
    """The cluster of each row, by a few rounds of k-means from a k-means++ start."""
    pool, chosen = X[: 1000 + 3 * count], []
    norms, distances = np.vecdot(pool, pool), np.ones(len(pool))
    for draw in np.random.RandomState(rng.integers(2**31)).random(count):
        chosen.append(pick := distances.cumsum()[:-1].searchsorted(draw * distances.sum()))
        own = np.maximum(norms - 2 * (pool @ pool[pick]) + norms[pick], 0)
        distances = np.minimum(distances, own) if len(chosen) > 1 else own
    centres, enough = pool[chosen], 1e-4 * X.var(axis=0).mean()
    for _ in range(ROUNDS):
        centres, before = _means(X, nearest_centres(X, centres), centres), centres
        if np.square(centres - before).sum() <= enough:
            break
    return nearest_centres(X, centres)
