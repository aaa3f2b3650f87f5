"""Scores and expected statistics of the commonest emissions, with states along the fast axis.

Normal observations are centred on each state's own mean. Expanding the square would make this a
matrix product, and lose every digit where states lie far apart. NaN is a missing value.
"""

from libc.math cimport M_PI, log, sqrt
from libc.stdint cimport int32_t

import numpy as np

from gmexp._core.rows cimport add_scaled
from gmexp._core.simd cimport inline_void, simd_void
from gmexp._core.vectors cimport duo, has_octets, has_quads, octet, quad, vector

cdef double[8] ZEROS


cdef inline inline_void score_lanes(
    double* scores, const double* values, const vector* terms, Py_ssize_t count,
    Py_ssize_t columns, Py_ssize_t states,
) noexcept nogil:
    """A row's last vector may run over into the next row, which is written afterwards."""
    cdef Py_ssize_t _, c, k, lanes = sizeof(vector) // 8, size = (states + lanes - 1) // lanes
    cdef const vector* own
    cdef vector found, z, zero = (<vector*>ZEROS)[0]
    for _ in range(count):
        for k in range(size):
            found, own = zero, terms + k
            for c in range(columns):
                if values[c] == values[c]:
                    z = (values[c] - own[0]) * own[size]
                    found = found + (own[2 * size] - z * z)
                own += 3 * size
            (<vector*>scores)[k] = found
        scores, values = scores + states, values + columns


cdef simd_void score_rows(
    double* scores, const double* values, const double* terms, Py_ssize_t count,
    Py_ssize_t columns, Py_ssize_t states, Py_ssize_t lanes,
) noexcept nogil:
    if lanes == 8:
        score_lanes(scores, values, <octet*>terms, count, columns, states)
    elif lanes == 4:
        score_lanes(scores, values, <quad*>terms, count, columns, states)
    else:
        score_lanes(scores, values, <duo*>terms, count, columns, states)


cdef inline inline_void add_lanes(
    vector* moments, const double* values, const double* posterior, const double* means,
    Py_ssize_t count, Py_ssize_t columns, Py_ssize_t states,
) noexcept nogil:
    """Add the moments of one column, for as many states as there are lanes."""
    cdef Py_ssize_t t
    cdef vector* firsts = <vector*>(<double*>moments + states)
    cdef vector* seconds = <vector*>(<double*>moments + 2 * states)
    cdef vector total = moments[0], first = firsts[0], second = seconds[0], gap, weight
    for t in range(count):
        if values[t * columns] == values[t * columns]:
            gap = values[t * columns] - (<vector*>means)[0]
            weight = (<vector*>(posterior + t * states))[0]
            total, first, second = total + weight, first + weight * gap, second + weight * gap * gap
    moments[0], firsts[0], seconds[0] = total, first, second


cdef simd_void add_moments(
    double* moments, const double* values, const double* posterior, const double* means,
    Py_ssize_t count, Py_ssize_t columns, Py_ssize_t states,
) noexcept nogil:
    cdef Py_ssize_t c, k, t
    cdef double gap, weight, total, first, second
    for c in range(columns):
        k = 0
        while states - k >= 8 and has_octets():
            add_lanes(
                <octet*>(moments + k), values + c, posterior + k, means + k, count, columns, states
            )
            k += 8
        while states - k >= 4:
            add_lanes(
                <quad*>(moments + k), values + c, posterior + k, means + k, count, columns, states
            )
            k += sizeof(quad) // 8
        while states - k >= 2:
            add_lanes(
                <duo*>(moments + k), values + c, posterior + k, means + k, count, columns, states
            )
            k += sizeof(duo) // 8
        if k < states:
            total, first, second = moments[k], moments[states + k], moments[2 * states + k]
            for t in range(count):
                gap, weight = values[t * columns + c] - means[k], posterior[t * states + k]
                if gap == gap:
                    total += weight
                    first += weight * gap
                    second += weight * gap * gap
            moments[k], moments[states + k], moments[2 * states + k] = total, first, second
        moments, means = moments + 3 * states, means + states


def normal_scores(
    const double[:, ::1] values, const double[:, :] means, const double[:, :] variances
):
    """Return (steps, states) log densities, for independent columns: (states, columns) each."""
    cdef Py_ssize_t c, k, count = values.shape[0], states = means.shape[0]
    cdef Py_ssize_t lanes = sizeof(duo) // 8
    if lanes > 1 and states > 2 and has_quads():
        lanes = 8 if states > 4 and has_octets() else 4
    cdef double[:, :, ::1] terms = np.zeros((values.shape[1], 3, states + (lanes - 1 & -states)))
    cdef double[::1] out = np.empty(count * states + lanes)
    for c in range(values.shape[1]):
        for k in range(states):
            terms[c, 0, k], terms[c, 1, k] = means[k, c], 1 / sqrt(2 * variances[k, c])
            terms[c, 2, k] = -log(2 * M_PI * variances[k, c]) / 2
    if count:
        with nogil:
            score_rows(
                &out[0], &values[0, 0], &terms[0, 0, 0], count, values.shape[1], states, lanes
            )
    return out.base[:count * states].reshape(count, states)


def normal_moments(
    const double[:, ::1] values, const double[:, ::1] posterior, const double[:, ::1] means,
    double[:, :, ::1] moments,
):
    """Add to `moments[column]` the weighted sums of 1, `x - means[column]` and its square."""
    cdef Py_ssize_t t, count = values.shape[0]
    with nogil:
        for t in range(0, count, 64):
            add_moments(
                &moments[0, 0, 0], &values[t, 0], &posterior[t, 0], &means[0, 0],
                min(64, count - t), values.shape[1], posterior.shape[1],
            )


def count_symbols(const int32_t[::1] symbols, const double[:, ::1] posterior, double[:, ::1] out):
    """out[symbols] += posterior, with repeats, and without the symbols that are -1."""
    cdef Py_ssize_t t
    with nogil:
        for t in range(symbols.shape[0]):
            if symbols[t] >= 0:
                add_scaled(&out[symbols[t], 0], 1, &posterior[t, 0], out.shape[1])
