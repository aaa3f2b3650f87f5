"""Moves that change a variable given its neighbours' states: Gibbs sampling, and greedy ascent."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memset

from .factor_graph cimport FactorGraph
from gmexp._core.logs cimport best_of, exp_below_peak
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport simd_void, uniform

import numpy as np


cdef enum:
    LARGEST_BLOCK = 256  # entries in a table whose variables move together


def walled(FactorGraph graph, const double[::1] logs):
    """Which small tables have nonzero cells that single-variable moves cannot connect."""
    cdef uint8_t[::1] found = np.zeros(graph.firsts.shape[0], np.uint8)
    cdef uint8_t reached[LARGEST_BLOCK]
    cdef const double* table
    cdef Py_ssize_t t, size, cell, n_regions
    for t in range(found.shape[0]):
        table, size, n_regions = &logs[graph.bounds[t]], graph.bounds[t + 1] - graph.bounds[t], 0
        if size <= LARGEST_BLOCK:
            memset(reached, 0, size)
            for cell in range(size):
                n_regions += flood(graph, graph.firsts[t], table, cell, reached)
            found[t] = n_regions > 1
    return np.asarray(found)


cdef bint flood(
    FactorGraph graph, Py_ssize_t f, const double* table, Py_ssize_t cell, uint8_t* reached
) noexcept:
    cdef Py_ssize_t stride = 1, i, card, k
    if reached[cell] or table[cell] == -INFINITY:
        return False
    reached[cell] = True
    for i in range(graph.starts[f + 1] - 1, graph.starts[f] - 1, -1):
        card = graph.cards[graph.members[i]]
        for k in range(card):
            flood(graph, f, table, cell + (k - cell // stride % card) * stride, reached)
        stride *= card
    return True


cdef class Walker:
    """One assignment, which must have positive probability and is changed in place.

    Zeros can trap a variable that moves alone, so the variables of each factor in `blocks` also
    move together.
    """

    cdef FactorGraph graph
    cdef const double[::1] logs
    cdef const int64_t[::1] blocks
    cdef int32_t[::1] states, strides
    cdef int64_t[::1] cells  # where in `logs` each factor's present entry is
    cdef double[::1] scores
    cdef Py_ssize_t work
    cdef public object interrupted  # an Event, for threads that Ctrl-C does not reach

    def __init__(
        self, FactorGraph graph, const double[::1] logs, const int64_t[::1] blocks,
        int32_t[::1] states,
    ):
        cdef Py_ssize_t f, i, stride
        self.graph, self.logs, self.blocks, self.states = graph, logs, blocks, states
        self.strides = np.empty(graph.members.shape[0], np.int32)
        self.cells = np.empty(graph.n_factors, np.int64)
        self.scores = np.empty(max(graph.most_states, graph.largest_table))
        for f in range(graph.n_factors):
            self.cells[f], stride = graph.bounds[graph.ties[f]], 1
            for i in range(graph.starts[f + 1] - 1, graph.starts[f] - 1, -1):
                self.strides[graph.member_links[i]] = stride
                self.cells[f] += stride * states[graph.members[i]]
                stride *= graph.cards[graph.members[i]]

    def climb(self):
        """Make each move that raises the score, once. Returns whether there was any."""
        cdef Py_ssize_t v, b, best, now
        cdef double* scores = &self.scores[0]
        cdef bint moved = False
        with nogil:
            for v in range(self.graph.n):
                self.score_states(v)
                best = best_of(scores, self.graph.cards[v])
                if scores[best] > scores[self.states[v]]:
                    self.move(v, best)
                    moved = True
            for b in range(self.blocks.shape[0]):
                now = self.cell_of(self.blocks[b])
                best = best_of(scores, self.score_cells(self.blocks[b]))
                best = best if scores[best] > scores[now] + 1e-9 else now
                self.move_block(self.blocks[b], best)
                moved |= best != now
        return moved

    def walk(self, uint64_t seed, int64_t first, int64_t end, double[::1] counts=None):
        """Sweeps `first` to `end` of the chain of this seed. After each, the present entry of every
        field and table gains one in `counts`."""
        cdef bint counting = counts is not None
        cdef Py_ssize_t i
        cdef int64_t sweep
        with nogil:
            for sweep in range(first, end):
                self.resample(seed, sweep)
                if counting:
                    for i in range(self.graph.n):
                        counts[self.graph.state_starts[i] + self.states[i]] += 1
                    for i in range(self.graph.n_factors):
                        counts[self.cells[i]] += 1

    def trace(
        self, uint64_t seed, int64_t first, int64_t stride, const int32_t[::1] variables,
        int32_t[:, :] out,
    ):
        """Fill each column of `out` with these variables' states, after `stride` more sweeps."""
        cdef Py_ssize_t column, i
        with nogil:
            for column in range(out.shape[1]):
                for i in range(stride):
                    self.resample(seed, first + column * stride + i)
                for i in range(variables.shape[0]):
                    out[i, column] = self.states[variables[i]]

    cdef int resample(self, uint64_t seed, int64_t sweep) except -1 nogil:
        cdef Py_ssize_t n = self.graph.n, v, b, size, drawn
        cdef uint64_t counter = sweep * (n + self.blocks.shape[0])
        for v in range(n):
            self.score_states(v)
            draw(&self.scores[0], self.graph.cards[v], uniform(seed, counter + v), &drawn)
            self.move(v, drawn)
        for b in range(self.blocks.shape[0]):
            size = self.score_cells(self.blocks[b])
            draw(&self.scores[0], size, uniform(seed, counter + n + b), &drawn)
            self.move_block(self.blocks[b], drawn)
        if heed_signals(&self.work, 128 * (self.strides.shape[0] + n + 1)):
            with gil:
                if self.interrupted is not None and self.interrupted.is_set():
                    raise KeyboardInterrupt
        return 0

    cdef inline void score_states(self, Py_ssize_t v) noexcept nogil:
        cdef Py_ssize_t card = self.graph.cards[v], link, stride, k
        cdef double* scores = &self.scores[0]
        cdef const double* line = &self.logs[self.graph.state_starts[v]]
        for k in range(card):
            scores[k] = line[k]
        for link in range(self.graph.link_starts[v], self.graph.link_starts[v + 1]):
            stride = self.strides[link]
            line = &self.logs[self.cells[self.graph.link_factors[link]] - stride * self.states[v]]
            for k in range(card):
                scores[k] += line[k * stride]

    cdef inline void move(self, Py_ssize_t v, Py_ssize_t state) noexcept nogil:
        cdef Py_ssize_t step = state - self.states[v], link
        self.states[v] = state
        if step:
            for link in range(self.graph.link_starts[v], self.graph.link_starts[v + 1]):
                self.cells[self.graph.link_factors[link]] += step * self.strides[link]

    cdef inline Py_ssize_t cell_of(self, Py_ssize_t f) noexcept nogil:
        return self.cells[f] - self.graph.bounds[self.graph.ties[f]]

    cdef void move_block(self, Py_ssize_t f, Py_ssize_t cell) noexcept nogil:
        cdef Py_ssize_t i, v
        for i in range(self.graph.starts[f + 1] - 1, self.graph.starts[f] - 1, -1):
            v = self.graph.members[i]
            self.move(v, cell % self.graph.cards[v])
            cell //= self.graph.cards[v]

    cdef Py_ssize_t score_cells(self, Py_ssize_t f) noexcept nogil:
        """Score each joint state of a factor's variables, and leave them at the last possible."""
        cdef Py_ssize_t start = self.graph.bounds[self.graph.ties[f]], cell
        cdef Py_ssize_t size = self.graph.bounds[self.graph.ties[f] + 1] - start
        for cell in range(size):
            self.scores[cell] = -INFINITY
            if self.logs[start + cell] > -INFINITY:
                self.move_block(f, cell)
                self.scores[cell] = self.score_around(f)
        return size

    cdef double score_around(self, Py_ssize_t f) noexcept nogil:
        """The entries that a factor's variables touch. One counts for the first member in it."""
        cdef Py_ssize_t i, v, link, g
        cdef double total = 0
        for i in range(self.graph.starts[f], self.graph.starts[f + 1]):
            v = self.graph.members[i]
            total += self.logs[self.graph.state_starts[v] + self.states[v]]
            for link in range(self.graph.link_starts[v], self.graph.link_starts[v + 1]):
                g = self.graph.link_factors[link]
                if total > -INFINITY and not self.has_any(g, self.graph.starts[f], i):
                    total += self.logs[self.cells[g]]
        return total

    cdef inline bint has_any(self, Py_ssize_t g, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(first, end):
            for j in range(self.graph.starts[g], self.graph.starts[g + 1]):
                if self.graph.members[i] == self.graph.members[j]:
                    return True
        return False


cdef simd_void draw(double* scores, Py_ssize_t n, double u, Py_ssize_t* drawn) noexcept nogil:
    cdef Py_ssize_t k, count = 0
    exp_below_peak(scores, scores, n)
    for k in range(1, n):
        scores[k] += scores[k - 1]
    for k in range(n - 1):
        count += scores[k] <= u * scores[n - 1]
    drawn[0] = count
