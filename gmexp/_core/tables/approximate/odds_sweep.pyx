"""Sum-product on pairs of binary variables, where a message is one number: the odds of state 1.

A variable's level is one more than that of its highest earlier neighbour. The edges that leave one
level do not depend on each other, so they are the lanes of one loop, whatever the graph. The
messages are those that a pass over the variables in turn would send.
"""

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t

from .factor_graph cimport FactorGraph
from .factor_tables cimport FactorTables
from gmexp._core.logs cimport peak_of
from gmexp._core.memory cimport aligned
from gmexp._core.simd cimport fast_exp, fast_log, inline_void, larger, simd_void, target
from gmexp._core.vectors cimport prefetch

import numpy as np


cdef enum:
    BATCH = 128  # edges
    FEW = 8  # edges in a level, below which vectors do not pay
    AHEAD = 768  # edges

cdef double CERTAIN = 1e208  # odds that no table can shift, and whose products stay finite


cdef struct Pass:
    Py_ssize_t n_levels, n_edges
    const int32_t* level_starts
    const int32_t* edge_starts  # of each level's edges to later ones
    const int32_t* senders
    const int32_t* receivers
    const double* fields
    const double* tables  # by the earlier variable's state, then the later one's, then edges
    const double* opposite  # the other pass's messages
    double* messages
    double* beliefs  # a variable's field times all its messages
    double* from_before  # the product of its messages from earlier levels
    double* from_after
    double* changes
    double damping
    bint rising, shared  # whether one table serves every edge


cdef class OddsSweep:
    """Starts from uniform messages, and `finish` writes their logs to `out`. The tables must have
    no weights, and lie within the depths that `fast_sweeper` checks."""

    cdef FactorGraph graph
    cdef int32_t[::1] level_starts, edge_starts
    cdef int32_t[:, ::1] ends  # each edge's earlier and later variable, numbered level by level
    cdef int32_t[::1] links  # its link at the earlier
    cdef double[::1] out, fields, tables, messages, products, changes

    def __init__(self, FactorTables tables, double[::1] out):
        cdef FactorGraph graph = tables.graph
        cdef Py_ssize_t n = graph.n, n_edges = graph.n_factors, v
        cdef int32_t[::1] places = self.arrange(graph)
        self.graph, self.out, self.changes = graph, out, aligned(np.empty, BATCH)
        self.fields, self.products = np.empty(n), np.ones(3 * n)
        self.messages = np.ones(2 * n_edges)
        for v in range(n):
            self.fields[places[v]] = tables.logs[2 * v + 1] - tables.logs[2 * v]
        leave_logs(&self.fields[0], n)
        self.lay_tables(tables)

    cdef int32_t[::1] arrange(self, FactorGraph graph):
        """Sort the variables and the edges by level. Returns each variable's place."""
        cdef Py_ssize_t n = graph.n, n_edges = graph.n_factors, f, v, e, level, n_levels = 0
        cdef int32_t[::1] levels = np.zeros(n, np.int32), places = np.empty(n, np.int32)
        cdef int32_t[:, ::1] starts = np.zeros((2, n + 2), np.int32)
        cdef int32_t[:, ::1] ends = np.empty((2, n_edges), np.int32)
        cdef int32_t[::1] links = np.empty(n_edges, np.int32)
        cdef const int32_t* members = &graph.members[0]
        cdef bint flipped
        for f in range(n_edges):  # which are in the order of their earlier variables
            flipped = members[2 * f] > members[2 * f + 1]
            level, v = levels[members[2 * f + flipped]], members[2 * f + 1 - flipped]
            levels[v], n_levels = max(levels[v], level + 1), max(n_levels, level + 2)
            starts[1, level + 2] += 1
        for v in range(n):
            starts[0, levels[v] + 2] += 1
        for level in range(n_levels):
            starts[0, level + 2] += starts[0, level + 1]
            starts[1, level + 2] += starts[1, level + 1]
        for v in range(n):
            places[v] = starts[0, levels[v] + 1]
            starts[0, levels[v] + 1] += 1
        for f in range(n_edges):
            flipped = members[2 * f] > members[2 * f + 1]
            v = members[2 * f + flipped]
            e = starts[1, levels[v] + 1]
            starts[1, levels[v] + 1] += 1
            ends[0, e], ends[1, e] = places[v], places[members[2 * f + 1 - flipped]]
            links[e] = graph.member_links[2 * f + flipped]
        self.level_starts, self.edge_starts = starts[0, :n_levels + 1], starts[1, :n_levels + 1]
        self.ends, self.links = ends, links
        return places

    cdef int lay_tables(self, FactorTables tables) except -1:
        cdef FactorGraph graph = self.graph
        cdef Py_ssize_t count = graph.n_factors, e, axis
        cdef const double* table = tables.tables.scaled
        cdef bint shared = tables.n_tables == 1
        for e in range(count if shared and table[1] != table[2] else 0):
            shared &= graph.link_axes[self.links[e]] == graph.link_axes[self.links[0]]
        count = 1 if shared else count
        cdef double[::1] laid = np.empty(4 * count)
        for e in range(count):
            axis = graph.link_axes[self.links[e]]
            table = tables.tables[tables.numbers[graph.link_factors[self.links[e]]]].scaled
            laid[e], laid[count + e] = table[0], table[1 + axis]
            laid[2 * count + e], laid[3 * count + e] = table[2 - axis], table[3]
        self.tables = laid
        return 0

    def sweep(self, double damping):
        """Update every message once. Returns the largest relative change."""
        cdef Py_ssize_t n = self.graph.n, n_edges = self.graph.n_factors, rising
        cdef Pass state
        with nogil:
            self.changes[:] = 0
            for rising in range(2):
                state = Pass(
                    self.level_starts.shape[0] - 1, n_edges, &self.level_starts[0],
                    &self.edge_starts[0], &self.ends[1 - rising, 0], &self.ends[rising, 0],
                    &self.fields[0], &self.tables[0], &self.messages[(1 - rising) * n_edges],
                    &self.messages[rising * n_edges], &self.products[0], &self.products[n],
                    &self.products[2 * n], &self.changes[0], damping, rising,
                    self.tables.shape[0] == 4,
                )
                run(&state)
        return peak_of(state.changes, BATCH)

    def finish(self):
        cdef Py_ssize_t n_edges = self.graph.n_factors, e, link
        cdef double* logs = &self.messages[0]
        with nogil:
            take_logs(logs, 2 * n_edges)
            for e in range(n_edges):
                link = self.links[e]
                write(&self.out[2 * link], logs[e])
                write(&self.out[2 * self.graph.onward[1, link]], logs[n_edges + e])


cdef inline void write(double* message, double log_odds) noexcept nogil:
    message[0], message[1] = -0.5 * log_odds, 0.5 * log_odds


cdef simd_void leave_logs(target values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        values[i] = INFINITY if values[i] > 708 else fast_exp(values[i])


cdef simd_void take_logs(target values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        values[i] = fast_log(values[i])


cdef simd_void run(Pass* state) noexcept nogil:
    """Constant flags give each case a loop of its own."""
    if state.shared and state.damping:
        run_as(state[0], True, True)
    elif state.shared:
        run_as(state[0], True, False)
    elif state.damping:
        run_as(state[0], False, True)
    else:
        run_as(state[0], False, False)


cdef inline inline_void run_as(Pass p, bint shared, bint damped) noexcept nogil:
    cdef Py_ssize_t step, level, start, end, size, e
    cdef double* gathering = p.from_before if p.rising else p.from_after
    cdef double beliefs[BATCH]
    for step in range(p.n_levels):
        level = step if p.rising else p.n_levels - 1 - step
        if p.rising:
            believe(p.beliefs, p.from_after, p.from_before, &p, level)
        start, end = p.edge_starts[level], p.edge_starts[level + 1]
        if end - start < FEW:
            for e in range(start, end):
                send(p.messages + e, p.changes, p.beliefs + p.senders[e], &p, e, 1, shared, damped)
                gathering[p.receivers[e]] *= p.messages[e]
            start = end
        while start < end:
            size = min(end - start, BATCH)
            fetch(&p, start + (AHEAD if p.rising else -AHEAD), size)
            for e in range(size):
                beliefs[e] = p.beliefs[p.senders[start + e]]
            send(p.messages + start, p.changes, beliefs, &p, start, size, shared, damped)
            for e in range(start, start + size):
                gathering[p.receivers[e]] *= p.messages[e]
            start += size
        if not p.rising:
            believe(p.beliefs, p.from_before, p.from_after, &p, level)


cdef inline inline_void fetch(const Pass* p, Py_ssize_t start, Py_ssize_t size) noexcept nogil:
    """Levels are too short for the hardware to prefetch, and half the passes go backwards."""
    cdef Py_ssize_t line, entry
    for line in range((size + 7) // 8):
        prefetch(p.messages + start + 8 * line)
        prefetch(p.opposite + start + 8 * line)
        prefetch(<double*>(p.senders + start + 8 * line))
        prefetch(<double*>(p.receivers + start + 8 * line))
        for entry in range(0 if p.shared else 4):
            prefetch(p.tables + entry * p.n_edges + start + 8 * line)


cdef inline inline_void believe(
    target beliefs, target stale, const double* fresh, const Pass* p, Py_ssize_t level
) noexcept nogil:
    """Form a level's beliefs, and clear the `stale` products for the next pass to gather."""
    cdef const double* fields = p.fields
    cdef Py_ssize_t first = p.level_starts[level], end = p.level_starts[level + 1], line, v
    for line in range((end - first) // 8):
        v = first + 8 * line + (AHEAD if p.rising else -AHEAD)
        prefetch(beliefs + v)
        prefetch(stale + v)
        prefetch(fresh + v)
        prefetch(fields + v)
    for v in range(first, end):
        beliefs[v], stale[v] = min(fields[v] * (stale[v] * fresh[v]), CERTAIN), 1


cdef inline inline_void send(
    target messages, target changes, const double* beliefs, const Pass* p, Py_ssize_t start,
    Py_ssize_t size, bint shared, bint damped,
) noexcept nogil:
    cdef Py_ssize_t count = 1 if shared else p.n_edges, e, at
    cdef const double* stay_0 = p.tables + (0 if shared else start)
    cdef const double* rise = stay_0 + count * (2 - p.rising)
    cdef const double* fall = stay_0 + count * (1 + p.rising)
    cdef const double* stay_1 = stay_0 + count * 3
    cdef const double* opposite = p.opposite + start
    cdef double above, below, old, new_share, old_share, damping = p.damping
    for e in range(size):
        # The cavity is (1, belief / opposite), here times the opposite to save a division.
        at, old = 0 if shared else e, messages[e]
        above = opposite[e] * rise[at] + beliefs[e] * stay_1[at]
        below = opposite[e] * stay_0[at] + beliefs[e] * fall[at]
        changes[e] = larger(changes[e], fabs(above - old * below) / above)
        if damped:  # the probabilities, so that the order of the states does not matter
            new_share, old_share = (1 - damping) * (1 + old), damping * (above + below)
            above, below = new_share * above + old_share * old, new_share * below + old_share
        messages[e] = above / below
