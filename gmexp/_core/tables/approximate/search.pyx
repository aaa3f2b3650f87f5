"""Backtracking for an assignment of positive probability, maintaining arc consistency."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from .factor_graph cimport FactorGraph
from gmexp._core.signals cimport heed_signals

import numpy as np


cdef struct Mark:  # a state of a variable, and the search as it stood when that was chosen
    int32_t variable, state
    int64_t turn, n_removed


cdef class Search:
    """`blame` counts the dead ends that each variable had a part in; `work` counts steps.

    `exhausted` is set once it is proved that there is no such assignment.
    """

    cdef FactorGraph graph
    cdef const double[::1] logs
    cdef uint8_t[::1] hard, alive, supported, queued
    cdef int32_t[::1] counts, queue
    cdef int32_t[:, ::1] removed
    cdef Mark[::1] choices
    cdef Py_ssize_t n_removed, n_queued, front
    cdef readonly int64_t[::1] blame
    cdef readonly int64_t work
    cdef readonly bint exhausted

    def __init__(self, FactorGraph graph, const double[::1] logs, const uint8_t[::1] hard):
        """`hard` marks the factors that have a zero."""
        cdef Py_ssize_t v, k, f
        self.graph, self.logs, self.hard = graph, logs, np.array(hard)
        self.alive, self.supported = np.ones((2, graph.n_states), np.uint8)
        self.queued = np.zeros(graph.n_factors, np.uint8)
        self.queue = np.empty(graph.n_factors, np.int32)
        self.counts, self.blame = np.array(graph.cards), np.zeros(graph.n, np.int64)
        self.removed = np.empty((graph.n_states, 2), np.int32)
        self.choices = np.empty(graph.n, "i4,i4,i8,i8")
        self.exhausted = logs[graph.size - 1] == -INFINITY
        with nogil:
            for v in range(graph.n):
                for k in range(graph.cards[v]):
                    if logs[graph.state_starts[v] + k] == -INFINITY:
                        self.remove(v, k)
                self.exhausted |= self.counts[v] == 0
            for f in range(graph.n_factors):
                self.enqueue(f)
            self.exhausted |= not self.propagate()

    def run(self, const int64_t[::1] order, const double[::1] preferences, int64_t patience):
        """The first assignment found, or None after `patience` dead ends.

        Variables are chosen in `order`, but that of the last dead end goes first until it is set.
        """
        cdef Py_ssize_t depth = 0, turn = 0, v, culprit = -1, work = 0
        cdef int32_t[::1] states = np.empty(self.graph.n, np.int32)
        cdef bint found = False, consistent
        cdef Mark choice
        with nogil:
            while patience > 0 and not self.exhausted:
                while turn < self.graph.n and self.counts[order[turn]] == 1:
                    turn += 1
                if turn == self.graph.n:
                    found = True
                    break
                v = culprit if culprit >= 0 and self.counts[culprit] > 1 else order[turn]
                self.choices[depth] = Mark(v, self.favourite(v, preferences), turn, self.n_removed)
                consistent = self.assign(v, self.choices[depth].state)
                depth += 1
                culprit = -1 if consistent else v
                while not consistent and depth:
                    depth -= 1
                    patience -= 1
                    choice = self.choices[depth]
                    turn = choice.turn
                    self.undo(choice.n_removed)
                    self.remove(choice.variable, choice.state)
                    consistent = self.propagate()
                    heed_signals(&work, 1 << 17)
                self.exhausted = not consistent
            for v in range(self.graph.n if found else 0):
                states[v] = self.favourite(v, preferences)
            if depth:  # what was ruled out before the first choice is ruled out for good
                self.undo(self.choices[0].n_removed)
        return np.asarray(states) if found else None

    cdef int32_t favourite(self, Py_ssize_t v, const double[::1] preferences) noexcept nogil:
        cdef Py_ssize_t start = self.graph.state_starts[v], k, best = -1
        for k in range(start, start + self.graph.cards[v]):
            if self.alive[k] and (best < 0 or preferences[k] > preferences[best]):
                best = k
        return best - start

    cdef bint assign(self, Py_ssize_t v, Py_ssize_t state) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.graph.cards[v]):
            if k != state and self.alive[self.graph.state_starts[v] + k]:
                self.remove(v, k)
        return self.propagate()

    cdef void remove(self, Py_ssize_t v, Py_ssize_t state) noexcept nogil:
        cdef Py_ssize_t link
        self.alive[self.graph.state_starts[v] + state] = False
        self.counts[v] -= 1
        self.removed[self.n_removed, 0], self.removed[self.n_removed, 1] = v, state
        self.n_removed += 1
        for link in range(self.graph.link_starts[v], self.graph.link_starts[v + 1]):
            self.enqueue(self.graph.link_factors[link])

    cdef void undo(self, Py_ssize_t n_removed) noexcept nogil:
        cdef Py_ssize_t v
        while self.n_removed > n_removed:
            self.n_removed -= 1
            v = self.removed[self.n_removed, 0]
            self.alive[self.graph.state_starts[v] + self.removed[self.n_removed, 1]] = True
            self.counts[v] += 1

    cdef inline void enqueue(self, Py_ssize_t f) noexcept nogil:
        if self.hard[f] and not self.queued[f]:
            self.queue[(self.front + self.n_queued) % self.graph.n_factors] = f
            self.queued[f] = True
            self.n_queued += 1

    cdef bint propagate(self) noexcept nogil:
        """Remove the states that a factor cannot support. False if a variable has none left."""
        cdef bint consistent = True
        cdef Py_ssize_t f
        while self.n_queued:
            f = self.queue[self.front]
            consistent = consistent and self.revise(f)
            self.queued[f], self.front = False, (self.front + 1) % self.graph.n_factors
            self.n_queued -= 1
        return consistent

    cdef bint revise(self, Py_ssize_t f) noexcept nogil:
        cdef Py_ssize_t first = self.graph.starts[f], end = self.graph.starts[f + 1], i, v, k, start
        cdef bint possible
        for i in range(first, end):
            v = self.graph.members[i]
            memset(&self.supported[self.graph.state_starts[v]], 0, self.graph.cards[v])
        possible = self.support(&self.logs[self.graph.bounds[self.graph.ties[f]]], 0, first, end)
        for i in range(first, end):
            v = self.graph.members[i]
            start = self.graph.state_starts[v]
            self.blame[v] += not possible
            for k in range(self.graph.cards[v] if possible else 0):
                if self.alive[start + k] and not self.supported[start + k]:
                    self.remove(v, k)
        return possible

    cdef bint support(
        self, const double* table, Py_ssize_t cell, Py_ssize_t i, Py_ssize_t end
    ) noexcept nogil:
        """Mark the live states, of members `i` onward, that occur in some nonzero cell."""
        cdef Py_ssize_t v = self.graph.members[i], card = self.graph.cards[v], k
        cdef Py_ssize_t start = self.graph.state_starts[v]
        cdef bint possible = False
        self.work += card
        for k in range(card):
            if self.alive[start + k] and (
                table[cell * card + k] > -INFINITY if i + 1 == end
                else self.support(table, cell * card + k, i + 1, end)
            ):
                self.supported[start + k] = possible = True
        return possible
