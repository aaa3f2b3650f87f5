"""Forward-backward in the log domain: an exp for each transition, and no underflow.

`forward` takes only the chains whose log-partition is NaN, as `scaled` leaves them.
"""

from libc.math cimport INFINITY, isnan, log
from libc.string cimport memcpy

import numpy as np

from .batch cimport Batch, Chain, add_unary, table_into
from gmexp._core.rows cimport add_scaled, exponentiate, fill, max_plus, peak, total
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport inline_void, simd_void, target


cdef inline double normalize(double* row, double* spare, Py_ssize_t states) noexcept nogil:
    """Normalise a row of log-probabilities in place, and return its log-sum-exp."""
    cdef Py_ssize_t j
    cdef double rest, shift = peak(row, states)
    for j in range(states):
        spare[j] = row[j] - shift
    exponentiate(spare, states)
    rest = log(total(spare, states))
    if rest > -INFINITY:
        for j in range(states):
            row[j] = (row[j] - shift) - rest
    return shift + rest


cdef simd_void advance(
    target alpha, const double* table, Py_ssize_t states, target terms, target shifts
) noexcept nogil:
    """alpha[j] = log sum over i of exp(alpha[i] + table[i, j])."""
    cdef Py_ssize_t i, j
    max_plus(shifts, alpha, table, states)
    for j in range(states):
        shifts[j] = 0 if shifts[j] == -INFINITY else shifts[j]
    for i in range(states):
        for j in range(states):
            terms[i * states + j] = alpha[i] + table[i * states + j] - shifts[j]
    exponentiate(terms, states * states)
    for i in range(1, states):
        add_scaled(terms, 1, terms + i * states, states)
    for j in range(states):
        alpha[j] = shifts[j] + log(terms[j])


cdef simd_void retreat(
    target beta, const double* table, Py_ssize_t states, target terms, target sums
) noexcept nogil:
    """beta[i] = log sum over j of exp(table[i, j] + beta[j]); terms[i] / sums[i] is p(j | i)."""
    cdef Py_ssize_t i, j
    cdef double* row
    for i in range(states):
        row = terms + i * states
        for j in range(states):
            row[j] = table[i * states + j] + beta[j]
        sums[i] = peak(row, states)
        for j in range(states):
            row[j] -= sums[i]
    exponentiate(terms, states * states)
    for i in range(states):
        beta[i], sums[i] = sums[i], total(terms + i * states, states)
        beta[i] += log(sums[i])


cdef inline inline_void believe(
    double* alpha, const double* beta, double* spare, Py_ssize_t states
) noexcept nogil:
    """Turn a log message into the token's marginal."""
    add_scaled(alpha, 1, beta, states)
    normalize(alpha, spare, states)
    exponentiate(alpha, states)


def forward(Batch batch, double[::1] log_partitions, double[:, ::1] filtered):
    """Write log-partitions and, unless None, the log of each token's filtered distribution."""
    cdef Py_ssize_t b, t, states = batch.states, work = 0
    cdef double[:, ::1] space = np.empty((states + 2, states))
    cdef double* alpha = &space[0, 0]
    cdef double* spare = &space[1, 0]
    cdef Chain chain
    with nogil:
        for b in range(batch.size):
            if not isnan(log_partitions[b]):
                continue
            chain, log_partitions[b] = batch.chain(b), 0
            fill(alpha, 0, states)
            for t in range(chain.length):
                if t:
                    advance(alpha, table_into(&chain, t), states, &space[2, 0], spare)
                add_unary(alpha, &chain, t, states)
                log_partitions[b] += normalize(alpha, spare, states)
                if filtered is not None:
                    memcpy(&filtered[chain.first + t, 0], alpha, 8 * states)
                heed_signals(&work, states * states + 32)


def backward(
    Batch batch, const unsigned char[::1] chosen, double[:, ::1] marginals,
    double[:, :, ::1] pairs,
):
    """Turn what `forward` wrote into marginals. They are zero where a chain is impossible."""
    cdef Py_ssize_t b, t, i, states = batch.states, work = 0
    cdef double[:, ::1] space = np.empty((states + 3, states))
    cdef double* beta = &space[0, 0]
    cdef double* spare = &space[1, 0]
    cdef double* sums = &space[2, 0]
    cdef double* terms = &space[3, 0]
    cdef double* marginal
    cdef double* edge
    cdef Chain chain
    with nogil:
        for b in range(batch.size):
            chain = batch.chain(b)
            if not chosen[b] or not chain.length:
                continue
            exponentiate(&marginals[chain.first + chain.length - 1, 0], states)
            fill(beta, 0, states)
            for t in range(chain.length - 1, 0, -1):
                add_unary(beta, &chain, t, states)
                normalize(beta, spare, states)
                retreat(beta, table_into(&chain, t), states, terms, sums)
                marginal = &marginals[chain.first + t - 1, 0]
                believe(marginal, beta, spare, states)
                heed_signals(&work, states * states + 32)
                if pairs is None:
                    continue
                edge = &pairs[b if batch.shared and pairs.shape[0] > 1 else chain.first_edge, 0, 0]
                edge += (t - 1) * chain.stride
                fill(edge, 0, chain.stride)
                for i in range(states):
                    if marginal[i] > 0:
                        add_scaled(
                            edge + i * states, marginal[i] / sums[i], terms + i * states, states
                        )
