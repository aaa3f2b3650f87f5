"""Maximum flow by Boykov and Kolmogorov's algorithm (2004).

Two search trees grow from the source and the sink. Where they touch, the path is augmented. That
cuts some nodes from their parents, and these orphans are adopted or set free, so the trees are
never built again. Capacities are real, and may be infinite.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, uint8_t

from gmexp._core.signals cimport heed_signals

import numpy as np


cdef enum:
    TERMINAL = -1  # the parent of a root
    LOST = -3  # an orphan's parent is this less its last, and so below `TERMINAL`


@cython.final
cdef class Network:
    """`n` nodes, and an arc each way for each of `pairs`.

    The caller sets every `excess` and `residual`, and calls `cut`. The nodes of the `SINK` tree
    are then the smallest sink side of a minimum cut.
    """

    def __init__(self, Py_ssize_t n, const int32_t[:, ::1] pairs):
        cdef Py_ssize_t n_pairs = pairs.shape[0], e, v
        cdef int32_t i, j, a, b, total = 0
        self.n, self.storage = n, []
        self.nodes = <Node*>self.allocate((n + 1) * sizeof(Node))
        self.arcs = <Arc*>self.allocate(2 * n_pairs * sizeof(Arc))
        self.forward = <int32_t*>self.allocate(n_pairs * sizeof(int32_t))
        self.orphans = <int32_t*>self.allocate(n * sizeof(int32_t))
        cdef int32_t* places = self.orphans
        with nogil:
            for v in range(n):
                places[v] = 0
            for e in range(n_pairs):
                places[pairs[e, 0]] += 1
                places[pairs[e, 1]] += 1
            for v in range(n):
                self.nodes[v].first = total
                total += places[v]
                places[v] = self.nodes[v].first
            self.nodes[n].first = total
            for e in range(n_pairs):
                i, j = pairs[e, 0], pairs[e, 1]
                a, b = places[i], places[j]
                places[i], places[j], self.forward[e] = a + 1, b + 1, a
                self.arcs[a].head, self.arcs[a].reverse = j, b
                self.arcs[b].head, self.arcs[b].reverse = i, a

    cdef void* allocate(self, Py_ssize_t size) except NULL:
        """From NumPy, which asks for huge pages."""
        cdef uint8_t[::1] block = np.empty(size + 1, np.uint8)
        self.storage.append(block)
        return &block[0]

    cdef int cut(self) except -1 nogil:
        """Push a maximum flow. Returns whether it is finite."""
        cdef int32_t v = -1, start = 0, bridge
        cdef Py_ssize_t work = 0
        push_short_paths(self)
        plant(self)
        while True:
            if v < 0 or self.nodes[v].tree == FREE:
                v = next_active(self)
                if v < 0:
                    return True
                start = self.nodes[v].first
            bridge = grow(self, v, start)
            if bridge < 0:
                v = -1
                continue
            start = outward(self.arcs, bridge, self.nodes[v].tree)  # a hub is scanned only once
            self.clock += 1
            if not augment(self, bridge):
                return False
            while self.n_orphans:
                adopt(self, next_orphan(self))
            heed_signals(&work, 1 << 11)


cdef void push_short_paths(Network net) noexcept nogil:
    """Saturate the paths of one arc, which on an image are most, before there are trees to mend."""
    cdef Node* nodes = net.nodes
    cdef Arc* arcs = net.arcs
    cdef Py_ssize_t v, a
    cdef double flow
    for v in range(net.n):
        if nodes[v].excess < 0:
            for a in range(nodes[v].first, nodes[v + 1].first):
                flow = min(-nodes[v].excess, nodes[arcs[a].head].excess)
                flow = min(flow, arcs[arcs[a].reverse].residual)
                if 0 < flow < INFINITY:
                    nodes[v].excess += flow
                    nodes[arcs[a].head].excess -= flow
                    push(arcs, arcs[a].reverse, flow)


cdef void plant(Network net) noexcept nogil:
    """Make a root of each node with an excess. One that is NaN stays free."""
    cdef Node* node
    cdef int32_t v
    net.front = net.back = -1
    net.clock = net.n_orphans = net.oldest_orphan = 0
    for v in range(net.n):
        node = &net.nodes[v]
        node.tree = SOURCE * (node.excess > 0) + SINK * (node.excess < 0)
        node.parent, node.following, node.stamp, node.depth = TERMINAL, -1, 0, 1
        if node.tree != FREE:
            activate(net, v)


cdef inline void push(Arc* arcs, int32_t a, double flow) noexcept nogil:
    arcs[a].residual -= flow
    arcs[arcs[a].reverse].residual += flow


cdef inline int32_t outward(const Arc* arcs, int32_t a, int32_t tree) noexcept nogil:
    """The arc that carries flow, if `a` leads away from the root of this tree."""
    return a if tree == SOURCE else arcs[a].reverse


cdef inline int32_t inward(const Arc* arcs, int32_t a, int32_t tree) noexcept nogil:
    """The arc that carries flow, if `a` leads towards the root of this tree."""
    return arcs[a].reverse if tree == SOURCE else a


cdef inline void activate(Network net, int32_t v) noexcept nogil:
    if net.nodes[v].following < 0:
        if net.back < 0:
            net.front = v
        else:
            net.nodes[net.back].following = v
        net.nodes[v].following = net.back = v


cdef inline int32_t next_active(Network net) noexcept nogil:
    cdef int32_t v
    while net.front >= 0:
        v = net.front
        net.front = net.nodes[v].following
        if net.front == v:
            net.front = net.back = -1
        net.nodes[v].following = -1
        if net.nodes[v].tree != FREE:
            return v
    return -1


cdef inline void orphan(Network net, int32_t v) noexcept nogil:
    cdef Py_ssize_t place = net.oldest_orphan + net.n_orphans
    net.nodes[v].parent = LOST - net.nodes[v].parent
    net.orphans[place if place < net.n else place - net.n] = v
    net.n_orphans += 1


cdef inline int32_t next_orphan(Network net) noexcept nogil:
    cdef int32_t v = net.orphans[net.oldest_orphan]
    net.n_orphans -= 1
    net.oldest_orphan += 1
    if net.oldest_orphan == net.n or not net.n_orphans:
        net.oldest_orphan = 0
    return v


cdef inline int32_t grow(Network net, int32_t v, int32_t start) noexcept nogil:
    """Take in the free neighbours. Returns an arc from the source's tree to the sink's, or -1."""
    cdef Arc* arcs = net.arcs
    cdef Node* node = &net.nodes[v]
    cdef Node* other
    cdef int32_t a, tree = node.tree
    for a in range(start, node[1].first):
        other = &net.nodes[arcs[a].head]
        if other.tree == tree and (other.depth <= node.depth or other.stamp > node.stamp):
            continue
        if not arcs[outward(arcs, a, tree)].residual > 0:
            continue
        if other.tree == FREE:
            other.tree = tree
            activate(net, arcs[a].head)
        elif other.tree != tree:
            return outward(arcs, a, tree)
        other.parent, other.stamp, other.depth = arcs[a].reverse, node.stamp, node.depth + 1
    return -1


cdef inline bint augment(Network net, int32_t bridge) noexcept nogil:
    """Saturate the path through `bridge`, unless its capacity is infinite."""
    cdef Arc* arcs = net.arcs
    cdef Node* nodes = net.nodes
    cdef double flow = arcs[bridge].residual
    cdef int32_t tree, v, a, carrier
    for tree in range(SOURCE, SINK + 1):
        v = arcs[inward(arcs, bridge, tree)].head
        while nodes[v].parent != TERMINAL:
            a = nodes[v].parent
            flow = min(flow, arcs[inward(arcs, a, tree)].residual)
            v = arcs[a].head
        flow = min(flow, abs(nodes[v].excess))
    if flow == INFINITY:
        return False
    push(arcs, bridge, flow)
    for tree in range(SOURCE, SINK + 1):
        v = arcs[inward(arcs, bridge, tree)].head
        while nodes[v].parent != TERMINAL:
            a = nodes[v].parent
            carrier = inward(arcs, a, tree)
            push(arcs, carrier, flow)
            if arcs[carrier].residual == 0:
                orphan(net, v)
            v = arcs[a].head
        nodes[v].excess -= flow if tree == SOURCE else -flow
        if nodes[v].excess == 0:
            orphan(net, v)
    return True


cdef inline int32_t depth_of(Network net, int32_t start) noexcept nogil:
    """The distance to the terminal, which is noted along the way; INT32_MAX below an orphan."""
    cdef Node* nodes = net.nodes
    cdef int32_t v = start, steps = 0, depth
    while nodes[v].stamp != net.clock:
        if nodes[v].parent < TERMINAL:
            return INT32_MAX
        if nodes[v].parent == TERMINAL:
            nodes[v].stamp, nodes[v].depth = net.clock, 1
        else:
            v, steps = net.arcs[nodes[v].parent].head, steps + 1
    depth, v = nodes[v].depth + steps, start
    while nodes[v].stamp != net.clock:
        nodes[v].stamp, nodes[v].depth = net.clock, depth
        v, depth = net.arcs[nodes[v].parent].head, depth - 1
    return nodes[start].depth


cdef inline void adopt(Network net, int32_t v) noexcept nogil:
    """Give an orphan a parent as near the terminal as its last, or the nearest; or else free it.

    The search starts from the last, so that a hub does not pass its spent arcs each time.
    """
    cdef Arc* arcs = net.arcs
    cdef Node* node = &net.nodes[v]
    cdef Node* other
    cdef int32_t a = max(LOST - node.parent, node.first), _
    cdef int32_t depth, best = -1, least = INT32_MAX, tree = node.tree
    for _ in range(node[1].first - node.first):
        a = a + 1 if a + 1 < node[1].first else node.first
        if net.nodes[arcs[a].head].tree == tree and arcs[inward(arcs, a, tree)].residual > 0:
            depth = depth_of(net, arcs[a].head)
            if depth < least:
                best, least = a, depth
                if depth < node.depth:
                    break
    if best >= 0:
        node.parent, node.stamp, node.depth = best, net.clock, least + 1
        return
    node.tree = FREE
    for a in range(node.first, node[1].first):
        other = &net.nodes[arcs[a].head]
        if other.tree == tree:
            if arcs[inward(arcs, a, tree)].residual > 0:
                activate(net, arcs[a].head)
            if other.parent == arcs[a].reverse:
                orphan(net, arcs[a].head)
