"""Scores from sparse features, and the gradient back: three quarters of a plain CRF's work.

An attribute with many weights has a dense row of them, padded to whole vectors. The weights of
the others are listed one by one with the cell of the scores that they add to, so no loop branches
on an attribute's number of labels.
"""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

import numpy as np

from gmexp._core.rows cimport add_scaled, fill
from gmexp._core.simd cimport inline_void, simd_void, target
from gmexp._core.vectors cimport has_octets, has_quads, octet, quad


ctypedef fused wide:
    quad
    octet


cdef struct Rows:
    const int64_t* starts
    const int32_t* columns
    const double* values
    Py_ssize_t step  # between values: 0 if one stands for all, which saves reading them


cdef inline inline_void sum_rows(
    target out, Rows rows, Py_ssize_t t, const double* table, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j, e = rows.starts[t]
    cdef const int32_t* c
    cdef const double* v
    cdef Py_ssize_t s = rows.step
    fill(out, 0, width)
    while e + 4 <= rows.starts[t + 1]:
        c, v, e = rows.columns + e, rows.values + e * s, e + 4
        for j in range(width):
            out[j] += (
                (v[0] * table[c[0] * width + j] + v[s] * table[c[1] * width + j])
                + (v[2 * s] * table[c[2] * width + j] + v[3 * s] * table[c[3] * width + j])
            )
    for e in range(e, rows.starts[t + 1]):
        add_scaled(out, rows.values[e * s], table + rows.columns[e] * width, width)


cdef inline inline_void spread_vectors(
    wide* table, Rows rows, Py_ssize_t t, const double* row, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t e, j, count = width // <Py_ssize_t>(sizeof(wide) // 8)
    cdef wide own[4]
    cdef wide* out
    cdef double value
    for j in range(count):
        own[j] = (<wide*>row)[j]
    for e in range(rows.starts[t], rows.starts[t + 1]):
        out, value = table + rows.columns[e] * count, rows.values[e * rows.step]
        for j in range(count):
            out[j] = out[j] + value * own[j]


cdef inline inline_void spread_row(
    target table, Rows rows, Py_ssize_t t, const double* row, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t e
    if width > 16 or not has_quads():
        for e in range(rows.starts[t], rows.starts[t + 1]):
            add_scaled(table + rows.columns[e] * width, rows.values[e * rows.step], row, width)
    elif has_octets():  # GCC would unroll so short a loop into scalars
        spread_vectors(<octet*>table, rows, t, row, width)
    else:
        spread_vectors(<quad*>table, rows, t, row, width)


cdef inline inline_void visit(
    bint adjoint, Rows rows, double* table, double* scores, double* row, Py_ssize_t count,
    Py_ssize_t outputs, Py_ssize_t width,
) noexcept nogil:
    # Whole vectors run over into the next row of scores, which costs nothing: forwards that row is
    # written next, and backwards it adds only to the padding. The last rows go through `row`.
    cdef Py_ssize_t t, whole = max(0, count - (width - 1) // outputs)
    if adjoint:
        for t in range(whole):
            spread_row(table, rows, t, scores + t * outputs, width)
    else:
        for t in range(whole):
            sum_rows(scores + t * outputs, rows, t, table, width)
    for t in range(whole, count):
        if adjoint:
            memcpy(row, scores + t * outputs, 8 * outputs)
            spread_row(table, rows, t, row, width)
        else:
            sum_rows(row, rows, t, table, width)
            memcpy(scores + t * outputs, row, 8 * outputs)


cdef simd_void visit_at_width(
    bint adjoint, Rows rows, double* table, double* scores, double* row, Py_ssize_t count,
    Py_ssize_t outputs, Py_ssize_t width,
) noexcept nogil:
    """Loops of a few steps cost more to enter than to run, so small widths are constants."""
    if width == 8:
        visit(adjoint, rows, table, scores, row, count, outputs, 8)
    elif width == 16:
        visit(adjoint, rows, table, scores, row, count, outputs, 16)
    elif width == 24:
        visit(adjoint, rows, table, scores, row, count, outputs, 24)
    else:
        visit(adjoint, rows, table, scores, row, count, outputs, width & -8)


cdef inline inline_void round_trips(
    Rows rows, Py_ssize_t count, const double* table, double* out, double* row, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(count):
        sum_rows(row, rows, t, table, width)
        spread_row(out, rows, t, row, width)


cdef simd_void round_trips_at_width(
    Rows rows, Py_ssize_t count, const double* table, double* out, double* row, Py_ssize_t width
) noexcept nogil:
    if width == 8:
        round_trips(rows, count, table, out, row, 8)
    elif width == 16:
        round_trips(rows, count, table, out, row, 16)
    elif width == 24:
        round_trips(rows, count, table, out, row, 24)
    else:
        round_trips(rows, count, table, out, row, width & -8)


def blank_table(height, outputs):
    """Zeros, padded to whole vectors and by a last row to work in. Each row starts a cache line."""
    shape = height + 1, (outputs + 7) // 8 * 8
    cdef double[::1] room = np.zeros(shape[0] * shape[1] + 8)
    return room.base[(-<size_t> &room[0]) % 64 // 8:][:shape[0] * shape[1]].reshape(shape)


def add_gram_product(
    const int64_t[::1] starts, const int32_t[::1] columns, const double[::1] values,
    const double[:, ::1] table, double[:, ::1] out,
):
    """out += rows.T @ rows @ table, for rows with some entries. Both come from `blank_table`."""
    cdef Rows rows = Rows(&starts[0], &columns[0], &values[0], 1)
    with nogil:
        round_trips_at_width(
            rows, starts.shape[0] - 1, &table[0, 0], &out[0, 0], &out[out.shape[0] - 1, 0],
            out.shape[1],
        )


def multiply(
    bint adjoint, const int64_t[::1] starts, const int32_t[::1] columns, const double[:] values,
    double[:, ::1] table, double[:, ::1] scores,
):
    """`scores = rows @ table`, or if `adjoint` then `table += rows.T @ scores`.

    The table comes from `blank_table`.
    """
    cdef Rows rows = Rows(&starts[0], NULL, NULL, values.strides[0] // 8)
    cdef Py_ssize_t spare = table.shape[0] - 1
    if not scores.shape[0]:
        return
    if values.shape[0]:
        rows.columns, rows.values = &columns[0], &values[0]
    with nogil:
        visit_at_width(
            adjoint, rows, &table[0, 0], &scores[0, 0], &table[spare, 0], scores.shape[0],
            scores.shape[1], table.shape[1],
        )


def add_entries(
    double[::1] out, const int32_t[::1] targets, const double[::1] vector,
    const int32_t[::1] sources, const double[:] values,
):
    """out[targets] += values * vector[sources], with repeats."""
    cdef Py_ssize_t e
    with nogil:
        for e in range(values.shape[0]):
            out[targets[e]] += values[e] * vector[sources[e]]


def gather(double[::1] out, const double[::1] vector, const int64_t[::1] sources):
    """out[:len(sources)] = vector[sources]."""
    cdef Py_ssize_t e
    with nogil:
        for e in range(sources.shape[0]):
            out[e] = vector[sources[e]]


def scatter(double[::1] out, const int64_t[::1] targets, const double[::1] vector):
    """out[targets] += vector[:len(targets)], with repeats."""
    cdef Py_ssize_t e
    with nogil:
        for e in range(targets.shape[0]):
            out[targets[e]] += vector[e]


def add_product(
    const int64_t[::1] starts, const int32_t[::1] columns, const double[::1] values,
    const int64_t[::1] weight_starts, const int64_t[::1] labels, const double[::1] weights,
    double[:, ::1] scores,
):
    """scores += rows @ weights, both compressed by row. For one pass, with nothing to set up."""
    cdef Py_ssize_t t, e, w
    cdef double value
    with nogil:
        for t in range(scores.shape[0]):
            for e in range(starts[t], starts[t + 1]):
                value = values[e]
                for w in range(weight_starts[columns[e]], weight_starts[columns[e] + 1]):
                    scores[t, labels[w]] += value * weights[w]
