"""Viterbi, k-best decoding and sampling of chains. Ties go to the lower state."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint64_t

import numpy as np

from .batch cimport Batch, Chain, add_unary, table_into
from gmexp._core.rows cimport exponentiate, fill, max_plus, peak, total
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport inline_void, larger, simd_void, uniform

cdef enum:
    FEW = 4  # the most states whose backpointers fit in one int32, a byte each


cdef inline Py_ssize_t argmax(const double* row, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j, found = 0
    cdef double most = peak(row, n)
    for j in range(n - 1, -1, -1):
        found = j if row[j] == most else found
    return found


cdef inline void score_sources(
    double* out, const double* message, const Chain* chain, Py_ssize_t t, Py_ssize_t following
) noexcept nogil:
    """Token t's message, plus the edge to the state that follows it, if any does."""
    cdef Py_ssize_t i, states = chain.states
    for i in range(states):
        out[i] = message[i]
    if t + 1 < chain.length:
        for i in range(states):
            out[i] += table_into(chain, t + 1)[i * states + following]


cdef simd_void extend_tile(
    double* best, const Chain* chain, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t t, states = chain.states
    for t in range(start, stop):
        if t:
            max_plus(best + t * states, best + (t - 1) * states, table_into(chain, t), states)
        else:
            fill(best, 0, states)
        add_unary(best + t * states, chain, t, states)


cdef double trace(const double* best, const Chain* chain, int32_t* path) noexcept nogil:
    """Backtrack from the end, recomputing each backpointer, and return the path's score."""
    cdef Py_ssize_t t = chain.length - 1, i, states = chain.states
    cdef Py_ssize_t state = argmax(best + t * states, states)
    cdef const double* column
    cdef double score, most, found = best[t * states + state]
    path[t] = state
    for t in range(t - 1, -1, -1):
        column, most, state = table_into(chain, t + 1) + state, -INFINITY, 0
        for i in range(states):
            score = best[t * states + i] + column[i * states]
            state += (i - state) & -<Py_ssize_t> (score > most)  # a branch would be mispredicted
            most = larger(score, most)
        path[t] = state
    return found


cdef inline inline_void decode_steps(
    Chain chain, int32_t* path, double* found, Py_ssize_t states
) noexcept nogil:
    """Viterbi in registers. Until the backtrack, `path` holds a byte per state's backpointer."""
    cdef Py_ssize_t t, i, j
    cdef double[FEW] before, best
    cdef const double* table
    cdef double score
    cdef int32_t source, sources, state
    fill(best, 0, states)
    add_unary(best, &chain, 0, states)
    for t in range(1, chain.length):
        table, sources = table_into(&chain, t), 0
        for j in range(states):
            before[j] = best[j]
        for j in range(states):
            best[j], source = before[0] + table[j], 0
            for i in range(1, states):
                score = before[i] + table[i * states + j]
                source += (i - source) & -<int32_t> (score > best[j])
                best[j] = larger(score, best[j])
            sources |= source << 8 * j
        add_unary(best, &chain, t, states)
        path[t] = sources
    state = argmax(best, states)
    found[0] = best[state]
    for t in range(chain.length - 1, 0, -1):
        path[t], state = state, path[t] >> 8 * state & 255
    path[0] = state


cdef simd_void decode_few(const Chain* chain, int32_t* path, double* found) noexcept nogil:
    """Loops of a few steps cost more to enter than to run, so small sizes are constants."""
    if chain.states == 1:
        decode_steps(chain[0], path, found, 1)
    elif chain.states == 2:
        decode_steps(chain[0], path, found, 2)
    elif chain.states == 3:
        decode_steps(chain[0], path, found, 3)
    else:
        decode_steps(chain[0], path, found, FEW)


def viterbi(Batch batch, double[::1] scores, int32_t[::1] path):
    """Write each chain's best score and labels.

    With more than a few states, only scores are stored, and no backpointers, so it vectorises.
    """
    cdef Py_ssize_t b, start, stop, states = batch.states, work = 0
    cdef Py_ssize_t tile = 1 + (1 << 24) // (states * states)
    cdef double[:, ::1] best = np.empty((batch.longest if states > FEW else 0, states))
    cdef Chain chain
    with nogil:
        for b in range(batch.size):
            chain, scores[b], stop = batch.chain(b), 0, 0
            if not chain.length:
                continue
            if states <= FEW:
                decode_few(&chain, &path[chain.first], &scores[b])
                continue
            while stop < chain.length:
                start, stop = stop, min(stop + tile, chain.length)
                extend_tile(&best[0, 0], &chain, start, stop)
                heed_signals(&work, (stop - start) * states * states)
            scores[b] = trace(&best[0, 0], &chain, &path[chain.first])


cdef void merge(
    const double[:, ::1] lists, const double* bonus, double* heads, int32_t* taken,
    double* merged, int32_t* sources,
) noexcept nogil:
    """The k best of `lists[i] + bonus[i]`, each descending, and where in `lists` they were."""
    cdef Py_ssize_t i, rank, states = lists.shape[0], k = lists.shape[1]
    for i in range(states):
        heads[i], taken[i] = lists[i, 0] + bonus[i], 0
    for rank in range(k):
        i = argmax(heads, states)
        merged[rank], sources[rank] = heads[i], i * k + taken[i]
        taken[i] += 1
        if rank + 1 < k:
            heads[i] = lists[i, taken[i]] + bonus[i]


def k_best(Batch batch, double[:, ::1] scores, int32_t[:, ::1] paths):
    """Write each chain's k best scores and k rows of labels. Missing ranks score -inf."""
    cdef Py_ssize_t b, t, j, rank, place, states = batch.states, k = scores.shape[1], work = 0
    cdef double[:, :, ::1] lists = np.empty((2, states, k))
    cdef int32_t[:, ::1] sources = np.empty((batch.longest + 1, states * k), np.int32)
    cdef double[:, ::1] rows = np.zeros((4, states))
    cdef int32_t[::1] taken = np.empty(states, np.int32)
    cdef double* zeros = &rows[0, 0]
    cdef double* unary = &rows[1, 0]
    cdef double* bonus = &rows[2, 0]
    cdef double* heads = &rows[3, 0]
    cdef double* merged
    cdef Chain chain
    with nogil:
        for b in range(batch.size):
            chain = batch.chain(b)
            if not chain.length:
                fill(&scores[b, 0], -INFINITY, k)
                scores[b, 0] = 0
                continue
            for t in range(chain.length):
                fill(unary, 0, states)
                add_unary(unary, &chain, t, states)
                for j in range(states):
                    merged = &lists[t % 2, j, 0]
                    if t:
                        score_sources(bonus, zeros, &chain, t - 1, j)
                        merge(lists[1 - t % 2], bonus, heads, &taken[0], merged, &sources[t, j * k])
                    else:
                        fill(merged, -INFINITY, k)
                        merged[0] = 0
                    for rank in range(k):
                        merged[rank] += unary[j]
                heed_signals(&work, states * states * k)
            t = chain.length
            merge(lists[1 - t % 2], zeros, heads, &taken[0], &scores[b, 0], &sources[t, 0])
            for rank in range(k):
                place = rank
                for t in range(chain.length, 0, -1):
                    place = sources[t, place]
                    paths[rank, chain.first + t - 1] = place // k


cdef inline Py_ssize_t draw(double* row, Py_ssize_t states, double chance) noexcept nogil:
    """Draw a state with probability proportional to exp(row)."""
    cdef Py_ssize_t i, found = 0
    cdef double shift = peak(row, states)
    for i in range(states):
        row[i] -= shift
    exponentiate(row, states)
    chance *= total(row, states)
    for i in range(states):
        if row[i] > 0:
            found, chance = i, chance - row[i]
            if chance < 0:
                break
    return found


def sample(Batch batch, const double[:, ::1] log_filtered, uint64_t seed, int32_t[:, ::1] paths):
    """Fill each row of `paths` with a draw of every chain, from its end to its start."""
    cdef Py_ssize_t b, t, n, token, state = 0, states = batch.states, work = 0
    cdef double[::1] row = np.empty(states)
    cdef Chain chain
    with nogil:
        for b in range(batch.size):
            chain = batch.chain(b)
            for n in range(paths.shape[0]):
                for t in range(chain.length - 1, -1, -1):
                    token = chain.first + t
                    score_sources(&row[0], &log_filtered[token, 0], &chain, t, state)
                    state = draw(&row[0], states, uniform(seed, n * paths.shape[1] + token))
                    paths[n, token] = state
                heed_signals(&work, 16 * chain.length * states)
