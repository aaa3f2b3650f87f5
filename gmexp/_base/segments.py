"""Lists of lists held as flat arrays: `starts[k]:starts[k + 1]` is segment k."""

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .types import Offsets


def frozen(values: ArrayLike, dtype: type) -> Any:
    """Return a flat, read-only copy. It lies in `bytes`, so it cannot be made writable again."""
    return np.frombuffer(np.asarray(values, dtype).tobytes(), dtype)


def starts_of(lengths: ArrayLike) -> Offsets:
    """Where each of consecutive segments starts, and where the last ends."""
    lengths = np.asarray(lengths, np.int64)
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def split(items: Iterable[Any], lengths: Iterable[int], kind: type = tuple) -> Iterator[Any]:
    """Consecutive segments of Python objects, each as a `kind`."""
    return map(kind, map(islice, repeat(iter(items)), lengths))


def over_segments(ufunc: np.ufunc, values: np.ndarray, starts: Offsets, empty: Any = None) -> Any:
    """`ufunc` reduced over each segment. An empty one gives `empty`, or the ufunc's identity."""
    filled = starts[1:] > starts[:-1]
    result = np.full(len(filled), ufunc.identity if empty is None else empty, values.dtype)
    with np.errstate(over="ignore"):
        result[filled] = ufunc.reduceat(values, starts[:-1][filled])
    return result
