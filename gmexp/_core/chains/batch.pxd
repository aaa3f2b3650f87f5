from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from gmexp._core.rows cimport fill
from gmexp._core.simd cimport inline_void, target


cdef struct Chain:
    Py_ssize_t length, states
    Py_ssize_t first, first_edge  # its place among the batch's tokens and tables
    Py_ssize_t stride  # from one edge's table to the next: 0 if they share one
    const double* unary
    const int32_t* rows  # each token's row of `unary`; NULL if they follow one another
    const double* tables
    const int32_t* labels  # NULL if none is clamped


cdef class Batch:
    cdef const double[:, ::1] unary
    cdef const double[:, :, ::1] tables
    cdef const int64_t[::1] starts, edge_starts
    cdef const int32_t[::1] labels, rows
    cdef Py_ssize_t size, states, longest
    cdef bint shared

    cdef Chain chain(self, Py_ssize_t b) noexcept nogil


cdef inline inline_void add_unary(
    target row, const Chain* chain, Py_ssize_t t, Py_ssize_t states
) noexcept nogil:
    """Add token t's scores to a row. A clamped label rules out the others."""
    cdef Py_ssize_t j
    cdef const double* scores = chain.unary + (t if chain.rows == NULL else chain.rows[t]) * states
    cdef double kept
    if chain.labels == NULL or chain.labels[t] < 0:
        for j in range(states):
            row[j] += scores[j]
    else:
        kept = row[chain.labels[t]] + scores[chain.labels[t]]
        fill(row, -INFINITY, states)
        row[chain.labels[t]] = kept


cdef inline const double* table_into(const Chain* chain, Py_ssize_t t) noexcept nogil:
    """The scores of the edge from token t - 1 to token t."""
    return chain.tables + (t - 1) * chain.stride
