"""The checks of arguments and parameters. Data is read by `gmexp.data.cells`."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import DataError, ModelError
from .memory import ALWAYS_FITS, check_memory, check_rows
from .types import Floats

LARGEST_LOG = 1e290  # bounds a log-potential, so that no sum of them overflows


def first_true(mask: ArrayLike) -> tuple[int, ...]:
    """The index of the first true entry, or () if there is none: `if at := first_true(bad):`."""
    mask = np.atleast_1d(mask)
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else ()


def check_number(
    value: Any,
    name: str,
    wanted: str = "a number, zero or more",
    valid: Callable[[Any], Any] = lambda x: x >= 0,
) -> float:
    """Return `value` as a float. Raise ModelError unless it is a real number and `valid`."""
    if not isinstance(value, Real) or not valid(value):
        raise ModelError(f"{name} is {value!r}; it must be {wanted}")
    return float(value)


def check_count(value: Any, name: str, least: int = 0) -> int:
    """Return `value` as an int. Raise ModelError unless it is a whole number, `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ModelError(f"{name} is {value!r}; it must be a whole number, {least} or more")
    return int(value)


def check_draws(n: Any, width: float) -> int:
    """Return a sample's size as an int, if so many draws of `width` floats each fit in memory."""
    count = check_count(n, "n")
    check_rows(count, width, "a sample")
    return count


def check_positive(owner: object, name: str, most_axes: int = 0) -> None:
    """Raise ModelError unless `owner.name` is a positive number, or a list if that is allowed."""
    value = getattr(owner, name)
    try:
        numbers = np.asarray(value)
    except ValueError:  # lists of different lengths
        numbers = np.empty(0)
    shaped = numbers.dtype.kind in "iuf" and numbers.size and numbers.ndim <= most_axes
    if not (shaped and ((numbers > 0) & (numbers < np.inf)).all()):
        wanted = "a positive number" + (", or a list of them" if most_axes else "")
        raise ModelError(f"{type(owner).__name__}'s {name} is {value!r}; it must be {wanted}")


def check_level(level: float) -> tuple[float, float]:
    """Return the probabilities at the two ends of a central interval of this level."""
    check_number(level, "level", "between 0 and 1, as 0.95 is", lambda x: 0 < x < 1)
    return (1 - level) / 2, (1 + level) / 2


def check_entries(
    array: np.ndarray, name: str, wanted: str, valid: Any, error: type[Exception] = ModelError
) -> None:
    """Raise an error that names the first entry of `array` where the mask `valid` is false."""
    if not valid.all():
        place = np.argwhere(~valid)[0].tolist()
        raise error(f"{name}{place} is {array[tuple(place)]}; it must be {wanted}")


def check_stopping(tol: float, max_iter: int) -> None:
    """Raise ModelError unless `tol` is a number and `max_iter` a whole number, zero or more."""
    check_number(tol, "tol")
    check_count(max_iter, "max_iter")


def generator(seed: Any) -> np.random.Generator:
    """Return a NumPy `Generator`, from a number, None, a `Generator` or a `RandomState`."""
    try:
        legacy = isinstance(seed, np.random.RandomState)
        return np.random.default_rng(seed.randint(2**31) if legacy else seed)
    except (TypeError, ValueError):
        raise ModelError(
            f"the seed is {seed!r}; give a whole number, a Generator or None"
        ) from None


def seed_bits(seed: Any) -> int:
    """Return the 64 bits that seed compiled samplers."""
    return int(generator(seed).integers(2**64, dtype=np.uint64))


def as_numbers(values: ArrayLike, name: str) -> Floats:
    """Return parameters as a contiguous float array, or raise a ModelError that names them."""
    if type(values) is np.ndarray and values.dtype == np.float64 and values.flags.c_contiguous:
        return values
    _check_conversion(values, name)
    try:
        if np.iscomplexobj(values) or np.ma.is_masked(values):
            raise TypeError("it is complex, or masked")
        return np.asarray(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{name} is not an array of real numbers: {error}") from None


def as_finite_numbers(values: ArrayLike, name: str) -> Floats:
    """Return a copy of parameters as floats, all of which must be finite."""
    array = as_numbers(values, name).copy()
    check_entries(array, name, "finite", np.isfinite(array))
    return array


def as_integers(
    values: ArrayLike, name: str, least: int, most: int, dtype: type = np.int64
) -> np.ndarray:
    """Return a copy of a flat list of integers. Raise DataError if one is out of range."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DataError(f"{name} must be a flat list of integers")
    if array.size and not least <= array.min() <= array.max() <= most:
        valid = (array >= least) & (array <= most)
        check_entries(array, name, f"from {least} to {most}", valid, DataError)
    return array.astype(dtype)


def as_scores(values: ArrayLike, name: str) -> Floats:
    """Return a chain's log-potentials, contiguous and aligned for the compiled loops."""
    _check_conversion(values, name)
    try:
        scores = np.require(values, np.float64, ["C", "A", "E"])
    except (TypeError, ValueError) as error:
        raise ModelError(f"{name} is not an array of numbers: {error}") from None
    if not scores.max(initial=0) <= LARGEST_LOG:
        check_entries(scores, name, f"-inf or a number up to {LARGEST_LOG}", scores <= LARGEST_LOG)
    return scores


def checked_logs(values: ArrayLike, name: str, allow_zero: bool = True) -> Floats:
    """Return log-potentials as a contiguous array. -inf needs `allow_zero`; NaN and +inf raise."""
    array, most = as_numbers(values, name), LARGEST_LOG
    if not (array.max(initial=0) <= most and (allow_zero or array.min(initial=0) >= -most)):
        place = np.argwhere(~((array if allow_zero else abs(array)) <= most))[0].tolist()
        allowed = f"-inf or a number up to {most}" if allow_zero else f"within {most} of 0"
        raise ModelError(f"{name} has {array[tuple(place)]} at {place}; it must be {allowed}")
    return array


def _check_conversion(values: ArrayLike, name: str) -> None:
    """A broadcast or narrow array may be far smaller than its copy as floats."""
    if not isinstance(values, np.ndarray) or values.size <= ALWAYS_FITS:
        return
    if not (values.flags.c_contiguous and values.dtype == np.float64):
        check_memory(2 * values.size, f"{name}, of shape {values.shape},", "use a smaller one")
