"""The factor graph of a model's unobserved variables: the input of every approximate method.

Observed and one-state variables are sliced away. A table over one variable joins that variable's
field, and one that lies within another joins that factor, so neither makes a loop. The rest are
numbered breadth first: a pass down the numbers and one back up solve a tree, and memory is read
in order.

The log-potentials are one vector: the fields end to end, the factors' tables, and a constant.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


cdef enum:
    NOWHERE = -1  # the home of a clique whose table another has brought
    CONSTANT = -2
    FIELD = -3


cdef class FactorGraph:
    """Variable `v` is the model's `variables[v]`. Factor `f` is over
    `members[starts[f]:starts[f + 1]]`, and its table starts at `bounds[ties[f]]`. The first factor
    to use table `t` is `firsts[t]`.

    A link joins a variable to a factor. Those of `v` run from `link_starts[v]`, and link `l` has
    room for a message at `places[l]`. In its factor, the link of the next lower variable is
    `onward[0, l]` and that of the next higher `onward[1, l]`, or -1.
    """

    def __init__(self, cliques, const uint8_t[::1] free):
        self.source_cards, self.source_offsets = cliques.cards, cliques.offsets
        self.source_starts, self.source_members = cliques.starts, cliques.members
        starts, members = free_scopes(self.source_starts, self.source_members, free)
        hosts, heads, around = find_hosts(starts, members, free.shape[0])
        kept, n_components = self.breadth_first(starts, members, hosts, heads, around, free)
        self.cards = cliques.cards.take(self.variables)
        self.state_starts = running(self.cards)
        self.n_states, self.most_states = self.state_starts[self.n], np.max(self.cards, initial=1)
        self.forest = self.members.shape[0] == self.n + self.n_factors - n_components
        self.share_tables(cliques.ties, starts, hosts, kept)
        self.link()

    def fold(self, const double[::1] theta, const int32_t[::1] evidence):
        """This graph's log-potentials, from the model's and the observed states."""
        cdef double[::1] logs = np.zeros(self.size)
        if theta.shape[0]:
            with nogil:
                self.transfer(<double*>&theta[0], &logs[0], evidence, False)
        return np.asarray(logs)

    def unfold(self, const double[::1] beliefs, const int32_t[::1] evidence, double[::1] mu):
        """The adjoint of `fold`: add to the model's statistics."""
        if mu.shape[0]:
            with nogil:
                self.transfer(&mu[0], <double*>&beliefs[0], evidence, True)

    def spread(self, const double[::1] beliefs, const int64_t[::1] starts, double[::1] marginals):
        """Copy each variable's belief to its place among all the model's marginals."""
        cdef Py_ssize_t v, k
        with nogil:
            for v in range(self.n):
                for k in range(self.cards[v]):
                    marginals[starts[self.variables[v]] + k] = beliefs[self.state_starts[v] + k]

    def score(self, const double[::1] logs, const int32_t[::1] states):
        """The unnormalised log-probability of one assignment."""
        cdef long double total = logs[self.size - 1]
        cdef Py_ssize_t v, f, i, cell
        with nogil:
            for v in range(self.n):
                total += logs[self.state_starts[v] + states[v]]
            for f in range(self.n_factors):
                cell = 0
                for i in range(self.starts[f], self.starts[f + 1]):
                    cell = cell * self.cards[self.members[i]] + states[self.members[i]]
                total += logs[self.bounds[self.ties[f]] + cell]
        return <double>total

    cdef tuple breadth_first(
        self, const int64_t[::1] starts, const int32_t[::1] members, const int32_t[::1] hosts,
        const int64_t[::1] heads, const int32_t[::1] around, const uint8_t[::1] free,
    ):
        """Number the free variables and the hosts in the order met. Returns those hosts, and the
        number of components."""
        cdef int32_t[::1] ranks = np.full(free.shape[0], -1, np.int32), queue = np.empty_like(ranks)
        cdef int32_t[::1] kept = np.empty_like(hosts), renamed = np.empty_like(members)
        cdef int64_t[::1] new_starts = np.empty_like(starts)
        cdef uint8_t[::1] waiting = np.equal(hosts, np.arange(len(hosts), dtype=np.int32)).view("B")
        cdef Py_ssize_t root, k, i, c, front = 0, end = 0, n_kept = 0, size = 0, n_components = 0
        new_starts[0] = 0
        for root in range(free.shape[0]):
            if free[root] and ranks[root] < 0:
                queue[end], ranks[root] = root, end
                end += 1
                n_components += 1
            while front < end:
                for k in range(heads[queue[front]], heads[queue[front] + 1]):
                    c = around[k]
                    if not waiting[c]:
                        continue
                    for i in range(starts[c], starts[c + 1]):
                        if ranks[members[i]] < 0:
                            queue[end], ranks[members[i]] = members[i], end
                            end += 1
                        renamed[size] = ranks[members[i]]
                        size += 1
                    kept[n_kept], waiting[c], new_starts[n_kept + 1] = c, False, size
                    n_kept += 1
                front += 1
        self.variables, self.ranks, self.n, self.n_factors = queue[:end], ranks, end, n_kept
        self.starts, self.members = new_starts[:n_kept + 1], renamed[:size]
        return kept[:n_kept], n_components

    cdef int share_tables(
        self, const int64_t[::1] source_ties, const int64_t[::1] starts, const int32_t[::1] hosts,
        const int32_t[::1] kept,
    ) except -1:
        """Give each factor a table and each clique a home. Tied cliques, if whole, stay tied."""
        cdef Py_ssize_t n_cliques = hosts.shape[0], n_tables = 0, c, f, i, size, arity
        cdef int32_t[::1] homes = np.empty_like(hosts), shared = np.full(n_cliques, -1, np.int32)
        cdef int32_t[::1] ties = np.empty(self.n_factors, np.int32), firsts = np.empty_like(ties)
        cdef int64_t[::1] bounds = np.empty(self.n_factors + 1, np.int64)
        cdef bint uniform = self.n_states == self.n * self.most_states
        cdef int32_t tie
        bounds[0] = self.n_states
        # Until its turn, a host's home is its tie, or -1 if it is not whole. Factors come in no
        # order of the cliques, so each reads only that.
        for c in range(n_cliques):
            arity = self.source_starts[c + 1] - self.source_starts[c]
            homes[c] = source_ties[c] if arity == starts[c + 1] - starts[c] else -1
        for c in range(n_cliques):
            if hosts[c] >= 0 and hosts[c] != c:
                homes[hosts[c]] = -1
        for f in range(self.n_factors):
            c, arity = kept[f], self.starts[f + 1] - self.starts[f]
            tie = homes[c]
            if tie >= 0 and shared[tie] >= 0 and (
                uniform or self.same_shape(f, firsts[shared[tie]])
            ):
                ties[f], homes[c] = shared[tie], NOWHERE
                continue
            if tie >= 0:
                shared[tie] = n_tables
            size = 1
            for i in range(self.starts[f], self.starts[f + 1]):
                size *= self.cards[self.members[i]]
            ties[f], homes[c], firsts[n_tables] = n_tables, f, f
            bounds[n_tables + 1] = bounds[n_tables] + size
            n_tables += 1
            self.widest, self.largest_table = max(self.widest, arity), max(self.largest_table, size)
        for c in range(n_cliques):
            if hosts[c] != c:
                homes[c] = homes[hosts[c]] if hosts[c] >= 0 else hosts[c]
        self.homes, self.ties, self.size = homes, ties, bounds[n_tables] + 1
        self.firsts, self.bounds = np.array(firsts[:n_tables]), np.array(bounds[:n_tables + 1])
        return 0

    cdef bint same_shape(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil:
        cdef Py_ssize_t a = self.starts[f], b = self.starts[g], i
        if self.starts[f + 1] - a != self.starts[g + 1] - b:
            return False
        for i in range(self.starts[f + 1] - a):
            if self.cards[self.members[a + i]] != self.cards[self.members[b + i]]:
                return False
        return True

    cdef int link(self) except -1:
        cdef Py_ssize_t n_links = self.members.shape[0], f, i, v, link
        cdef int32_t[::1] factors = np.empty(n_links, np.int32), links = np.empty_like(factors)
        cdef int32_t[::1] latest = np.full(self.n_factors, -1, np.int32)
        cdef int32_t[:, ::1] onward = np.full((2, n_links), -1, np.int32)
        cdef uint8_t[::1] axes = np.empty(n_links, np.uint8)
        cdef int64_t[::1] places = np.zeros(n_links + 1, np.int64)
        self.link_starts = running(counted(self.members, self.n))
        cdef int64_t[::1] ends = np.array(self.link_starts)
        for f in range(self.n_factors):
            for i in range(self.starts[f], self.starts[f + 1]):
                link = ends[self.members[i]]
                ends[self.members[i]] += 1
                factors[link], axes[link], links[i] = f, i - self.starts[f], link
        for v in range(self.n):
            for link in range(self.link_starts[v], self.link_starts[v + 1]):
                places[link + 1], f = places[link] + self.cards[v], factors[link]
                if latest[f] >= 0:
                    onward[0, link], onward[1, latest[f]] = latest[f], link
                latest[f] = link
        self.link_factors, self.link_axes, self.member_links = factors, axes, links
        self.onward, self.places = onward, places
        return 0

    cdef void transfer(
        self, double* source, double* folded, const int32_t[::1] evidence, bint back
    ) noexcept nogil:
        """Add each clique's slice to the table that is its home, or the other way."""
        cdef int64_t cards[MAX_ARITY]
        cdef int64_t strides[MAX_ARITY]
        cdef const int32_t* scope = NULL
        cdef Py_ssize_t c, i, axis, n_axes, stride, place, start
        cdef int32_t home, v
        for c in range(self.homes.shape[0]):
            home, start = self.homes[c], self.source_offsets[c]
            if home == NOWHERE:
                continue
            n_axes, place, cards[0], strides[0] = 1, self.size - 1, 1, 0
            if home >= 0:
                scope, place = &self.members[self.starts[home]], self.bounds[self.ties[home]]
                n_axes = self.starts[home + 1] - self.starts[home]
                for axis in range(n_axes):
                    cards[axis], strides[axis] = self.cards[scope[axis]], 0
            stride = 1
            for i in range(self.source_starts[c + 1] - 1, self.source_starts[c] - 1, -1):
                v = self.ranks[self.source_members[i]]
                if v < 0:
                    start += stride * max(evidence[self.source_members[i]], 0)
                elif home == FIELD:
                    place, cards[0], strides[0] = self.state_starts[v], self.cards[v], stride
                else:
                    for axis in range(n_axes):
                        strides[axis] += stride * (scope[axis] == v)
                stride *= self.source_cards[self.source_members[i]]
            add_strided(source + start, folded + place, cards, strides, n_axes, back)


cdef double* add_strided(
    double* source, double* table, const int64_t* cards, const int64_t* strides,
    Py_ssize_t n_axes, bint back,
) noexcept nogil:
    """Returns the end of `table`, which is in C order."""
    cdef Py_ssize_t k
    for k in range(cards[0]):
        if n_axes > 1:
            table = add_strided(
                source + k * strides[0], table, cards + 1, strides + 1, n_axes - 1, back
            )
        elif back:
            source[k * strides[0]] += table[k]
        else:
            table[k] += source[k * strides[0]]
    return table if n_axes > 1 else table + cards[0]


cdef running(lengths):
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


cdef counted(const int32_t[::1] values, Py_ssize_t n):
    cdef int32_t[::1] counts = np.zeros(n, np.int32)
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        counts[values[i]] += 1
    return counts


cdef free_scopes(const int64_t[::1] starts, const int32_t[::1] members, const uint8_t[::1] free):
    if np.all(free):
        return starts, members
    cdef int64_t[::1] new_starts = np.zeros(starts.shape[0], np.int64)
    cdef int32_t[::1] kept = np.empty(members.shape[0] + 1, np.int32)
    cdef Py_ssize_t c, i, end = 0
    for c in range(starts.shape[0] - 1):
        for i in range(starts[c], starts[c + 1]):
            kept[end] = members[i]
            end += free[members[i]]
        new_starts[c + 1] = end
    return new_starts, kept[:end]


cdef find_hosts(const int64_t[::1] starts, const int32_t[::1] members, Py_ssize_t n):
    """The widest clique that holds each one; and each variable's cliques, widest first."""
    arities = np.diff(starts).astype(np.int8)
    cdef int32_t[::1] hosts = np.where(arities, np.int32(FIELD), np.int32(CONSTANT))
    cdef int64_t[::1] order = np.argsort(-arities, kind="stable")[:np.count_nonzero(arities > 1)]
    cdef int64_t[::1] heads = np.zeros(n + 2, np.int64)
    cdef int32_t[::1] around = np.empty(members.shape[0], np.int32), seen, partner, marks
    cdef Py_ssize_t k, c, i, j, v, u, other, shared
    seen, partner, marks = np.full((3, n), -1, np.int32)
    for k in range(order.shape[0]):
        for i in range(starts[order[k]], starts[order[k] + 1]):
            heads[members[i] + 2] += 1
    for v in range(n):
        heads[v + 2] += heads[v + 1]
    for k in range(order.shape[0]):
        for i in range(starts[order[k]], starts[order[k] + 1]):
            around[heads[members[i] + 1]] = order[k]
            heads[members[i] + 1] += 1
    for v in range(n):  # pairs, in linear time however dense the graph
        for k in range(heads[v], heads[v + 1]):
            c = around[k]
            for i in range(starts[c], starts[c + 1]):
                u = members[i]
                if seen[u] != v:
                    seen[u], partner[u] = v, c
                if u != v and starts[c + 1] - starts[c] == 2:
                    hosts[c] = partner[u]
    for k in range(np.count_nonzero(arities > 2)):
        c = order[k]
        v = members[starts[c]]
        for i in range(starts[c], starts[c + 1]):
            u = members[i]
            marks[u] = c
            v = u if heads[u + 1] - heads[u] < heads[v + 1] - heads[v] else v
        for j in range(heads[v], heads[v + 1]):
            other, shared = around[j], 0
            for i in range(starts[other], starts[other + 1]):
                shared += marks[members[i]] == c
            if shared == starts[c + 1] - starts[c]:
                hosts[c] = other
                break
    return hosts, heads, around
