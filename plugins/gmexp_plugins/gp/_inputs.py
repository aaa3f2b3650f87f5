"""`X` and `y`: gmexp reads their cells, and scikit-learn checks their shapes and column names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from gmexp import DataError
from gmexp.plugin import read_cells

from ._matching import by_column, by_row, in_training_units

Floats = NDArray[np.float64]


def read_inputs(estimator: Any, X: Any, fitting: bool = False) -> Floats:
    """Return `X` as finite (rows, columns) floats. A fit copies it, and records the columns."""
    known = vars(estimator)
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype == np.float64
    is_plain = is_plain and np.vdot(X, X) < 1e300  # which NaN and infinity fail
    if is_plain and fitting:
        known.pop("feature_names_in_", None)
        estimator.n_features_in_ = X.shape[1]
    if is_plain and X.shape[1] == known.get("n_features_in_") and "feature_names_in_" not in known:
        # scikit-learn's checks would take longer than a small prediction.
        return np.array(X, order="C", copy=fitting or None)
    X = by_column(estimator, X, "X", fitting)
    numbers = read_floats(in_training_units(estimator, X, "X", fitting), "X")
    with _as_data_error("X"):
        numbers = check_array(numbers, order="C", copy=fitting, ensure_all_finite=False)
        validate_data(estimator, X, reset=fitting, skip_check_array=True)
    return _finite(numbers, "X", getattr(estimator, "feature_names_in_", range(numbers.shape[1])))


def read_numbers(y: Any, n_rows: int, vectors: bool = False) -> Floats:
    """Return `y` as finite floats: (n_rows,), or (n_rows, d) if `vectors` are allowed."""
    check_given(y)
    y = read_floats(y, "y")
    if y.shape == (n_rows,):
        return _finite(y.copy(), "y")
    with _as_data_error("y"):
        y = check_array(
            y, copy=True, ensure_2d=False, ensure_all_finite=False, ensure_min_samples=0
        )
        y = y if vectors else column_or_1d(y, warn=True)
    check_length(y, n_rows)
    return _finite(y, "y")


def read_floats(values: Any, name: str) -> Floats:
    """Return floats in the shape of `values`, with NaN for missing values."""

    def refuse(at: tuple[int, ...], cell: Any) -> DataError:
        if scipy.sparse.issparse(cell):
            return _NotNumbersError(f"{name}: Sparse data is not supported; call its toarray()")
        reason = "the argument must be a number, or a string that holds a number"
        if isinstance(cell, complex):  # scikit-learn's checks look for both wordings
            reason = "Complex data not supported"
        place = _place(at or (0,), getattr(values, "columns", None))
        return _NotNumbersError(f"{name}: cannot convert {cell!r:.40} ({place}); {reason}")

    return read_cells(values, refuse).astype(np.float64, copy=False)


def read_weights(weights: Any, X: Any, y: Any) -> Floats | None:
    """Return one finite weight for each row of `y`, or None."""
    if weights is None:
        return None
    weights = read_floats(by_row(weights, "sample_weight", X, y), "sample_weight")
    if weights.shape != (len(y),):
        raise DataError(f"sample_weight has shape {weights.shape}, for {len(y)} rows")
    return _finite(weights, "sample_weight")


def read_variances(alpha: Any, X: Any, y: Any, n_rows: int) -> Floats | None:
    """Return the known noise variance of each row, from one number or one for each; or None."""
    if alpha is None:
        return None
    alpha = read_floats(by_row(alpha, "alpha", X, y), "alpha")
    if alpha.shape not in ((), (n_rows,)):
        raise DataError(f"alpha has shape {alpha.shape}; give one variance, or {n_rows} of them")
    alpha = _finite(alpha + np.zeros(n_rows), "alpha")
    if alpha.min() < 0:
        raise DataError(f"alpha is {alpha.min()} in row {alpha.argmin()}; a variance is 0 or more")
    return alpha


def read_labels(y: Any, n_rows: int) -> Any:
    """`y` as one column, in which each label keeps its type."""
    check_given(y)
    if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
        row = np.argwhere(np.atleast_1d(y.mask))[0, 0]
        raise DataError(f"y has a masked entry (row {row}); drop or fill in that row")
    if isinstance(y, list | tuple) and not any(isinstance(v, list | np.ndarray) for v in y):
        y = np.fromiter(y, object, len(y))
    elif getattr(y, "ndim", None) != 1:
        with _as_data_error("y"):
            y = column_or_1d(y, warn=True)
    check_length(y, n_rows)
    return y


def check_given(y: Any) -> None:
    if y is None:
        raise DataError("a Gaussian process requires y to be passed, but the target y is None")


def check_length(y: Any, n_rows: int) -> None:
    if len(y) != n_rows:
        raise DataError(f"X has {n_rows} rows, and y has {len(y)}")


def spread(values: Floats) -> Floats:
    """Each column's standard deviation; for one that is constant, its size, or 1."""
    deviation, size = values.std(axis=0), abs(values).max(axis=0)
    return np.where(deviation > 1e-14 * size, deviation, np.where(size > 0, size, 1))


def _finite(numbers: Floats, name: str, columns: Any = None) -> Floats:
    if not (valid := abs(numbers) < 1e150).all():
        at = tuple(np.argwhere(~valid)[0].tolist())
        what = "NaN" if np.isnan(numbers[at]) else numbers[at]
        raise DataError(f"{name} contains {what} ({_place(at, columns)}); drop or fill in that row")
    return numbers


def _place(at: tuple[int, ...], columns: Any) -> str:
    named = len(at) > 1 and columns is not None
    return f"row {at[0]}" + (f", column {columns[at[1]]!r}" if named else "")


class _NotNumbersError(DataError, TypeError):
    """A DataError that is also the TypeError which scikit-learn's callers expect."""


@contextmanager
def _as_data_error(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = _NotNumbersError if isinstance(error, TypeError) else DataError
        raise kind(f"{name}: {error}") from None
