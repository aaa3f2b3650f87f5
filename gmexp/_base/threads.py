"""The one thread pool. Kernels release the GIL, so plain threads scale; OpenMP hangs after fork."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from multiprocessing import current_process
from numbers import Integral
from threading import RLock, current_thread, get_ident
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from . import cgroups
from .errors import ModelError
from .forking import at_fork

WAITING = 2**22  # bytes of results that each thread may leave waiting to be added

Item = TypeVar("Item")
Result = TypeVar("Result")

_ceiling = ContextVar[int | None]("threads", default=None)


def count_threads(n_jobs: int | None) -> int:
    """Return the threads that `n_jobs` asks for: None and -1 are all allowed, -2 all but one."""
    if n_jobs is None:
        return _ceiling.get() or _allowed_threads()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ModelError(f"n_jobs is {n_jobs!r}; give a number of threads, or None for every core")
    if n_jobs > 0:
        return min(int(n_jobs), 4 * _cores())
    return max(1, _allowed_threads() + 1 + int(n_jobs))


def _allowed_threads() -> int:
    """The cores, within the cgroups' quota, `OMP_NUM_THREADS` and a joblib worker's share."""
    most = min([_cores(), *_core_limits()])
    # joblib's default backend and Dask set the variable in their worker processes.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if _in_joblib_pool():
        return 1
    return min(most, int(asked) or most) if asked.isdecimal() else most


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


_core_limits = cache(cgroups.core_limits)


def _in_joblib_pool() -> bool:
    """Whether this is a worker of joblib's "threading" or "multiprocessing" backend."""
    if "joblib" not in sys.modules:
        return False
    # Their workers are daemons, which is much quicker to ask than joblib is.
    if not (current_thread().daemon or current_process().daemon):
        return False
    from joblib.parallel import get_active_backend

    return bool(get_active_backend()[0].nesting_level)


def share(
    task: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None = None
) -> list[Result]:
    """`task` of each item, in order, on threads. An error or Ctrl-C stops it between items.

    The caller works too, so calls may nest, and a busy pool only costs speed.
    """
    n_helpers = min(count_threads(n_jobs), len(items)) - 1 if len(items) > 1 else 0
    if not n_helpers:
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(range(len(items)))[::-1]

    def drain() -> None:
        try:
            while True:
                try:
                    position = waiting.pop()
                except IndexError:
                    return
                results[position] = task(items[position])
        finally:
            waiting.clear()

    helpers = [_pool().submit(copy_context().run, drain) for _ in range(n_helpers)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results


def merged(
    task: Callable[[Item], tuple[Any, ...]], items: Sequence[Item], n_jobs: int | None = None
) -> tuple[Any, ...]:
    """The sum of the tuples that `task` gives. They are added in order, whatever the threads."""
    total: tuple[Any, ...] = ()
    done, n_threads = 0, count_threads(n_jobs)
    while done < len(items):
        # Long waves keep the threads busy, and short ones bound the results that wait.
        size = sum(getattr(value, "nbytes", 8) for value in total) if done else WAITING
        wave = items[done : done + n_threads * min(max(WAITING // (size + 1), 1), 16)]
        total, done = reduce(merge, share(task, wave, n_jobs), total), done + len(wave)
    return total


def merge(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    """The one way that statistics and gradients of shards combine; `()` is no shard."""
    return tuple(x + y for x, y in zip(a, b, strict=True)) if a and b else a or b


def spans(count: int, size: int) -> list[slice]:
    """`range(count)` in consecutive slices of at most `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4 * _cores(), "gmexp")


class _BlasLimit:
    """BLAS has one thread count for the process, so the last caller to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.holders = RLock(), list[int]()  # a thread's id for each open context

    def enter(self) -> None:
        with self.lock:
            if not self.holders:
                self.limiter = _libraries().limit(limits=1, user_api="blas")
            self.holders.append(get_ident())

    def leave(self, thread: int) -> None:
        with self.lock:
            if thread in self.holders:
                self.holders.remove(thread)
                if not self.holders:
                    self.limiter.restore_original_limits()

    def forget_other_threads(self) -> None:
        self.lock = RLock()
        for thread in [thread for thread in self.holders if thread != get_ident()]:
            self.leave(thread)


_libraries, _blas_limit = cache(ThreadpoolController), _BlasLimit()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. Its idle threads spin, which slows a loop of small products."""
    thread = get_ident()
    _blas_limit.enter()
    try:
        yield
    finally:
        _blas_limit.leave(thread)


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """A context in which gmexp uses `n_jobs` threads by default: for an estimator's `n_jobs`.

    None changes nothing. If that is fewer threads than there are cores, BLAS gets one.
    """
    if n_jobs is None:
        yield
        return
    token = _ceiling.set(count := count_threads(n_jobs))
    try:
        with serial_blas() if count < _cores() else nullcontext():
            yield
    finally:
        _ceiling.reset(token)


at_fork(after_in_child=_pool.cache_clear)
at_fork(after_in_child=_core_limits.cache_clear)
at_fork(after_in_child=_blas_limit.forget_other_threads)
