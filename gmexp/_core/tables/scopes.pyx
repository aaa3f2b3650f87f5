"""Passes over a model's scopes, which may number millions."""

from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


def measure(const int32_t[::1] cards, const int64_t[::1] starts, const int32_t[::1] members):
    """Each scope's number of joint states, and the first repeated (scope, variable) or None."""
    cdef double[::1] sizes = np.empty(starts.shape[0] - 1)
    cdef int64_t[::1] latest = np.full(cards.shape[0], -1, np.int64)
    cdef Py_ssize_t scope, i
    cdef double size
    for scope in range(sizes.shape[0]):
        size = 1
        for i in range(starts[scope], starts[scope + 1]):
            if latest[members[i]] == scope:
                return sizes.base, (scope, members[i])
            latest[members[i]] = scope
            size *= cards[members[i]]
        sizes[scope] = size
    return sizes.base, None


def nearby(
    const int32_t[::1] cards, const int64_t[::1] starts, const int32_t[::1] members, int32_t start
):
    """The variables connected to `start`, in breadth-first order."""
    cdef int64_t[::1] firsts = np.full(cards.shape[0], -1, np.int64)  # each variable's first use
    cdef int64_t[::1] nexts = np.empty(members.shape[0], np.int64), scopes = np.empty_like(nexts)
    cdef int32_t[::1] queue = np.empty(cards.shape[0], np.int32)
    cdef uint8_t[::1] met = np.zeros(cards.shape[0], np.uint8)
    cdef Py_ssize_t scope, use, i, front = 0, end = 1
    for scope in range(starts.shape[0] - 2, -1, -1):
        for i in range(starts[scope], starts[scope + 1]):
            nexts[i], scopes[i], firsts[members[i]] = firsts[members[i]], scope, i
    queue[0], met[start] = start, True
    while front < end:
        use = firsts[queue[front]]
        while use >= 0:
            for i in range(starts[scopes[use]], starts[scopes[use] + 1]):
                if not met[members[i]]:
                    queue[end], met[members[i]] = members[i], True
                    end += 1
            use = nexts[use]
        front += 1
    return queue.base[:end]
