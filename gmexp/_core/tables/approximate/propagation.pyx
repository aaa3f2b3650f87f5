"""Message passing in logs on any factor graph: plain or reweighted, sums or maxima.

Variables are visited in turn, down the numbers and then up. Each forms its belief, and each of its
factors then sends to the next variable that the pass will reach, so one pass crosses the graph.
A belief is `field + sum(weight * message)`; less one message, it is the cavity of that link.

A message is -inf only where the zeros of the tables prove a state impossible. Any other stops at
`floor`, so that a loop which feeds on itself cannot overflow into a false proof.
"""

cimport cython
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from .factor_graph cimport MAX_ARITY, FactorGraph
from .factor_tables cimport FactorTables
from gmexp._core.logs cimport best_of, peak_of, softmax, sum_of, without
from gmexp._core.memory cimport aligned
from gmexp._core.simd cimport fast_exp, inline_void, larger, simd_void, target

import numpy as np


cdef enum:
    NEGLIGIBLE = -25  # in logs


def uniform_messages(FactorGraph graph):
    return np.asarray(aligned(np.zeros, graph.places[graph.members.shape[0]]))


@cython.final
cdef class Propagation:
    """`messages` are changed in place. One thread may use it at a time.

    With `chains`, maxima on pairs are shared out as in sequential tree-reweighted message passing
    (TRW-S), and each sweep leaves in `ceiling` an upper bound on any assignment's score.
    """

    cdef FactorGraph graph
    cdef FactorTables tables
    cdef readonly double[::1] messages
    cdef double[::1] beliefs, cavities, scratch
    cdef double floor, change
    cdef long double total
    cdef bint chains
    cdef readonly double ceiling
    cdef readonly bint possible

    def __init__(self, FactorTables tables, double[::1] messages, bint chains=False):
        cdef FactorGraph graph = tables.graph
        self.graph, self.tables, self.messages, self.chains = graph, tables, messages, chains
        self.beliefs = np.zeros(graph.n_states)
        self.cavities = np.zeros(messages.shape[0] if graph.widest > 2 else 0)
        self.scratch = np.empty((graph.widest + 3) * graph.most_states)
        self.floor = -1e300 if graph.forest else -100 * (1 + reach(tables.logs[:graph.size - 1]))
        self.possible, self.ceiling = tables.logs[graph.size - 1] > -INFINITY, INFINITY

    def sweep(self, double damping):
        """Update every message. Returns the largest change in a log belief, relative to its
        maximum and scaled to an undamped step: a damped one is short even far from convergence."""
        cdef Py_ssize_t v
        self.change = 0
        with nogil:
            for v in range(self.graph.n - 1, -1, -1):
                self.visit(v, False, damping)
            self.total = self.tables.logs[self.graph.size - 1]
            for v in range(self.graph.n):
                self.visit(v, True, damping)
        if self.chains:
            self.ceiling = self.total
        return self.change / (1 - damping) if self.possible else 0

    def settle(self):
        """Form the beliefs from the messages as they stand. The methods below need them."""
        with nogil:
            gather_all(self)

    def bethe(self):
        """The Bethe estimate of the log-partition, in a form that is stationary in the messages."""
        cdef const double* cavities[MAX_ARITY]
        cdef long double total = self.tables.logs[self.graph.size - 1]
        cdef double* out = &self.scratch[0]
        cdef Py_ssize_t v, f, k, last, card
        with nogil:
            for v in range(self.graph.n):
                total += (1 - self.graph.link_starts[v + 1] + self.graph.link_starts[v]) * (
                    normalise(out, &self.beliefs[self.graph.state_starts[v]], self.graph.cards[v])
                )
            for f in range(self.graph.n_factors):
                last = self.surround(f, cavities) - 1
                card = self.graph.cards[self.graph.members[self.graph.starts[f] + last]]
                self.tables.send(f, last, cavities, cavities[last], out)
                for k in range(card):
                    out[k] += cavities[last][k]
                total += normalise(out, out, card)
        return <double>total

    def over_forest(self, const int32_t[::1] links):
        """The log-partition of one forest's share of the model: the beliefs, and the tables of its
        pairs less their messages. `links` leave the children, leaves first.

        The shares average to the model whatever the messages, so by convexity their
        log-partitions average to an upper bound.
        """
        cdef FactorGraph graph = self.graph
        cdef double[::1] below = np.array(self.beliefs)
        cdef unsigned char[::1] is_root = np.ones(graph.n, np.uint8)
        cdef const double* cavities[2]
        cdef long double total = self.tables.logs[graph.size - 1]
        cdef double* out = &self.scratch[0]
        cdef double* cavity = out + graph.most_states
        cdef const double* old
        cdef double* belief
        cdef Py_ssize_t i, k, f, axis, child, parent
        cdef double peak
        cavities[0] = cavities[1] = cavity
        with nogil:
            for i in range(links.shape[0]):
                f, axis = links[i] >> 1, links[i] & 1
                child, parent = graph.members[links[i]], graph.members[links[i] ^ 1]
                is_root[child], belief = False, &below[graph.state_starts[child]]
                peak = peak_of(belief, graph.cards[child])
                total += peak
                old = self.message(graph.member_links[links[i]])
                for k in range(graph.cards[child]):
                    cavity[k] = without(without(belief[k], peak), old[k])
                old = self.message(graph.member_links[links[i] ^ 1])
                self.tables.send(f, 1 - axis, cavities, old, out)
                belief = &below[graph.state_starts[parent]]
                for k in range(graph.cards[parent]):
                    belief[k] += without(out[k], old[k])
            for i in range(graph.n):
                if is_root[i]:
                    total += normalise(out, &below[graph.state_starts[i]], graph.cards[i])
        return <double>total

    def believe(self, double[::1] out):
        """Add the variables' beliefs to `out`, which starts as zeros; and, if it has room for
        them, the factors'."""
        cdef const double* cavities[MAX_ARITY]
        cdef Py_ssize_t f
        with nogil:
            if self.graph.n:
                normalise_all(&out[0], &self.beliefs[0], &self.graph.state_starts[0], self.graph.n)
            for f in range(self.graph.n_factors if out.shape[0] == self.graph.size else 0):
                self.surround(f, cavities)
                self.tables.add_belief(f, cavities, &out[self.graph.bounds[self.graph.ties[f]]])

    def believe_factor(self, Py_ssize_t f, double[::1] out):
        """Add one factor's belief to `out`."""
        cdef const double* cavities[MAX_ARITY]
        self.surround(f, cavities)
        self.tables.add_belief(f, cavities, &out[0])

    def decode(self):
        """Each variable's best state given those before it, and the messages from those after."""
        cdef FactorGraph graph = self.graph
        cdef int32_t[::1] states = np.empty(graph.n, np.int32)
        cdef double* scores = &self.scratch[0]
        cdef double* out = scores + graph.most_states
        cdef const double* message
        cdef Py_ssize_t v, link, k
        with nogil:
            for v in range(graph.n):
                memcpy(scores, &self.tables.logs[graph.state_starts[v]], 8 * graph.cards[v])
                for link in range(graph.link_starts[v], graph.link_starts[v + 1]):
                    message = self.message(link)
                    if graph.onward[0, link] >= 0:
                        self.send_given(link, v, &states[0], out)
                        message = out
                    for k in range(graph.cards[v]):
                        scores[k] += message[k]
                states[v] = best_of(scores, graph.cards[v])
        return np.asarray(states)

    cdef void send_given(
        self, Py_ssize_t link, Py_ssize_t v, const int32_t* states, double* out
    ) noexcept nogil:
        """The message along a link of `v`, with the variables before `v` at their states."""
        cdef const double* cavities[MAX_ARITY]
        cdef Py_ssize_t f = self.graph.link_factors[link], start = self.graph.starts[f], axis, u, k
        cdef double* point
        for axis in range(self.graph.starts[f + 1] - start):
            u = self.graph.members[start + axis]
            if u > v:
                cavities[axis] = self.stored(self.graph.member_links[start + axis])
            elif u < v:
                cavities[axis] = point = &self.scratch[(axis + 2) * self.graph.most_states]
                for k in range(self.graph.cards[u]):
                    point[k] = 0 if k == states[u] else -INFINITY
        self.tables.send(f, self.graph.link_axes[link], cavities, self.message(link), out)

    cdef void visit(self, Py_ssize_t v, bint rising, double damping) noexcept nogil:
        cdef const double* cavities[MAX_ARITY]
        cdef Py_ssize_t card = self.graph.cards[v], link, to, f, start, arity, k
        cdef Py_ssize_t first = self.graph.link_starts[v], end = self.graph.link_starts[v + 1]
        cdef double* belief = &self.scratch[0]
        cdef double* out = belief + self.graph.most_states
        cdef double* cavity
        cdef double share = 1, peak
        cdef Py_ssize_t ahead = 0
        self.gather(v, belief, card)
        peak = peak_of(belief, card)
        if peak == -INFINITY:
            self.possible = False
            return
        record(&self.beliefs[self.graph.state_starts[v]], belief, peak, card, &self.change)
        if self.chains:
            for link in range(first, end):
                ahead += self.graph.onward[rising, link] >= 0
            share = 1.0 / max(ahead, end - first - ahead, 1)
            self.total += peak
        for link in range(first, end):
            to, f = self.graph.onward[rising, link], self.graph.link_factors[link]
            start = self.graph.starts[f]
            arity = self.graph.starts[f + 1] - start
            if arity > 2:
                cavity = self.stored(link)
                for k in range(arity):
                    cavities[k] = self.stored(self.graph.member_links[start + k])
            elif to >= 0:
                cavities[0] = cavities[1] = cavity = out + self.graph.most_states
            else:
                continue
            exclude(cavity, belief, share, self.message(link), card)
            if to >= 0:
                self.tables.send(f, self.graph.link_axes[to], cavities, self.message(to), out)
                k = self.graph.places[to + 1] - self.graph.places[to]
                replace(self.message(to), out, k, damping, self.floor, &peak)
                self.total += peak

    cdef inline inline_void gather(self, Py_ssize_t v, target belief, int card) noexcept nogil:
        cdef Py_ssize_t link, k
        cdef const double* message = &self.tables.logs[self.graph.state_starts[v]]
        cdef double weight = self.tables.tables.weight
        for k in range(card):
            belief[k] = message[k]
        for link in range(self.graph.link_starts[v], self.graph.link_starts[v + 1]):
            if self.tables.n_tables > 1:
                k = self.tables.numbers[self.graph.link_factors[link]]
                weight = self.tables.tables[k].weight
            message = self.message(link)
            for k in range(card):
                belief[k] += weight * message[k]

    cdef Py_ssize_t surround(self, Py_ssize_t f, const double** cavities) noexcept nogil:
        """Form a factor's cavities from the beliefs. Returns how many it has."""
        cdef Py_ssize_t start = self.graph.starts[f], arity = self.graph.starts[f + 1] - start
        cdef Py_ssize_t axis, v
        cdef double* cavity
        for axis in range(arity):
            v = self.graph.members[start + axis]
            cavities[axis] = cavity = &self.scratch[(axis + 1) * self.graph.most_states]
            exclude(
                cavity, &self.beliefs[self.graph.state_starts[v]], 1,
                self.message(self.graph.member_links[start + axis]), self.graph.cards[v],
            )
        return arity

    cdef inline double* message(self, Py_ssize_t link) noexcept nogil:
        return &self.messages[self.graph.places[link]]

    cdef inline double* stored(self, Py_ssize_t link) noexcept nogil:
        """The last cavity of a link. Only a factor of three variables or more keeps them."""
        return &self.cavities[self.graph.places[link]]


cdef simd_void gather_all(Propagation state) noexcept nogil:
    cdef Py_ssize_t v, card
    cdef double* belief
    for v in range(state.graph.n):
        belief, card = &state.beliefs[state.graph.state_starts[v]], state.graph.cards[v]
        if card == 2:
            state.gather(v, belief, 2)
        else:
            state.gather(v, belief, card)
        if belief[0] == -INFINITY:
            state.possible &= peak_of(belief, card) > -INFINITY


cdef double reach(const double[::1] logs) noexcept nogil:
    """The largest absolute log-potential, ignoring those so negative that they mean zero."""
    cdef double largest = 0
    cdef Py_ssize_t i
    for i in range(logs.shape[0]):
        if fabs(logs[i]) > largest and logs[i] > -1e8:
            largest = fabs(logs[i])
    return largest


cdef inline double normalise(double* out, const double* logs, Py_ssize_t n) noexcept nogil:
    cdef double log_total
    normalise_into(out, logs, n, &log_total)
    return log_total


cdef simd_void normalise_all(
    target out, const double* logs, const int64_t* starts, Py_ssize_t n
) noexcept nogil:
    """Each variable's softmax. The exps are one loop, which vectorises however few the states."""
    cdef Py_ssize_t v, k
    cdef double peak, total
    for v in range(n):
        peak = peak_of(logs + starts[v], starts[v + 1] - starts[v])
        for k in range(starts[v], starts[v + 1]):
            out[k] = without(logs[k], peak)
    for k in range(starts[n]):
        out[k] = fast_exp(out[k])
    for v in range(n):
        total = larger(sum_of(out + starts[v], starts[v + 1] - starts[v]), 1)
        for k in range(starts[v], starts[v + 1]):
            out[k] /= total


cdef simd_void normalise_into(
    double* out, const double* logs, Py_ssize_t n, double* log_total
) noexcept nogil:
    log_total[0] = softmax(out, logs, n)


cdef inline inline_void record(
    target last, target belief, double peak, Py_ssize_t n, double* change
) noexcept nogil:
    """Subtract a log belief's maximum, store it in `last`, and update `change`.

    With zeros, some logs fall for ever, so only a rise counts once they are negligible.
    """
    cdef double most = change[0]
    cdef Py_ssize_t k
    for k in range(n):
        belief[k] -= peak
        most = larger(without(belief[k] * (1 + 1e-13), last[k]), most)  # less its rounding
        most = larger(last[k] - larger(belief[k], NEGLIGIBLE), most)
        last[k] = belief[k]
    change[0] = most


cdef inline inline_void exclude(
    target cavity, const double* belief, double share, const double* message, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n):
        cavity[k] = without(share * belief[k], message[k])


cdef inline inline_void replace(
    target message, const double* fresh, Py_ssize_t n, double damping, double floor, double* peak
) noexcept nogil:
    cdef double value, top = peak_of(fresh, n)
    cdef Py_ssize_t k
    for k in range(n):
        value = larger(fresh[k] - top, floor) * (1 - damping) + message[k] * damping
        message[k] = value if fresh[k] > -INFINITY else -INFINITY
    peak[0] = top
