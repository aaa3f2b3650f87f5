"""An order of elimination that keeps a Cholesky factor sparse: approximate minimum degree.

The method is Amestoy, Davis and Duff's. Fill is never formed: an eliminated variable stays as an
element, which stands for the clique of its neighbours. SciPy has an ordering only inside `splu`,
where it takes quadratic time on graphs with no small separators and cannot be stopped; this one
gives up as soon as the factor passes a limit.
"""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free, realloc

from gmexp._core.signals cimport heed_signals

import numpy as np


cdef struct Node:  # a variable while `weight` is positive, then an element while `size` is
    int64_t start  # a variable's neighbours and elements, or an element's members, in `pool`
    int32_t length
    int32_t weight  # how many indistinguishable variables it stands for
    int32_t size  # the weight of an element's members
    int32_t outside  # the weight that it has, or touches, beyond the newest element
    int32_t degree
    int32_t next  # among the variables of its degree, or of its hash
    int32_t previous
    int32_t hash
    int32_t twin  # a ring of the variables that it stands for
    int32_t step  # the last elimination that met it
    int64_t compared  # the last comparison that met it


def minimum_degree(const int64_t[::1] starts, const int32_t[::1] neighbours, double most_entries):
    """The order for a graph in CSR form, or None if its factor would pass `most_entries`."""
    return Quotient(starts, neighbours).eliminate_all(most_entries)


cdef class Quotient:
    cdef Node* nodes
    cdef int32_t* pool
    cdef int32_t[::1] by_degree, by_hash, order
    cdef Py_ssize_t n, used, room, n_ordered, remaining, least
    cdef int64_t comparison
    cdef int32_t step

    def __cinit__(self, const int64_t[::1] starts, const int32_t[::1] neighbours):
        cdef Py_ssize_t i, v, n = starts.shape[0] - 1
        self.n = self.remaining = n
        self.used, self.room = neighbours.shape[0], 2 * neighbours.shape[0] + n + 1
        self.by_degree, self.by_hash, self.order = np.full((3, n + 1), -1, np.int32)
        self.nodes = <Node*>calloc(n + 1, sizeof(Node))
        self.pool = <int32_t*>calloc(self.room, sizeof(int32_t))
        if self.nodes == NULL or self.pool == NULL:
            raise MemoryError
        for i in range(self.used):
            self.pool[i] = neighbours[i]
        for v in range(n):
            if (starts[v + 1] - starts[v]) ** 2 > 100 * n:  # a hub would be walked at every step
                self.remaining -= 1
                self.order[self.remaining] = v
                continue
            self.nodes[v].start, self.nodes[v].weight, self.nodes[v].twin = starts[v], 1, v
            self.nodes[v].length = self.nodes[v].degree = starts[v + 1] - starts[v]
            self.link(v)

    def __dealloc__(self):
        free(self.nodes)
        free(self.pool)

    def eliminate_all(self, double most_entries):
        cdef double entries = 0, certain = 0
        cdef int32_t pivot
        cdef Py_ssize_t work = 0
        with nogil:
            while self.remaining and certain <= most_entries:
                while self.by_degree[self.least] < 0:
                    self.least += 1
                pivot = self.by_degree[self.least]
                entries += self.eliminate(pivot)
                certain = entries + <double>self.nodes[pivot].size ** 2 / 2
                heed_signals(&work, 1 << 15)
        return np.array(self.order[:self.n]) if certain <= most_entries else None

    cdef double eliminate(self, int32_t pivot) except -1 nogil:
        """Turn a variable into an element, and give the entries that this adds to the factor."""
        cdef Node* element = &self.nodes[pivot]
        cdef Node* member
        cdef Py_ssize_t i, size = 0, before = self.n_ordered
        self.step += 1
        self.unlink(pivot)
        self.emit(pivot)
        self.gather(element)
        cdef int32_t* members = self.pool + element.start
        for i in range(element.length):
            self.unlink(members[i])
            self.measure(&self.nodes[members[i]])
        for i in range(element.length):
            self.prune(members[i], pivot)
            size += self.nodes[members[i]].weight
        for i in range(element.length):
            self.merge_twins(self.nodes[members[i]].hash)
        for i in range(element.length):
            member = &self.nodes[members[i]]
            if member.weight:
                member.degree = min(member.degree, member.outside)
                member.degree = min(member.degree + size, self.remaining) - member.weight
                self.link(members[i])
        element.size = size
        cdef double width = self.n_ordered - before
        return width * (size + (width + 1) / 2)

    cdef int gather(self, Node* element) except -1 nogil:
        """List its neighbours, and the members of its elements, which it absorbs."""
        cdef Py_ssize_t i, j, start = self.used
        cdef Node* other
        cdef void* larger
        if self.used + self.n > self.room:
            larger = realloc(self.pool, 2 * self.room * sizeof(int32_t))
            if larger == NULL:
                raise MemoryError
            self.pool, self.room = <int32_t*>larger, 2 * self.room
        for i in range(element.start, element.start + element.length):
            self.enlist(self.pool[i])
            other = &self.nodes[self.pool[i]]
            if other.size:
                other.size = 0
                for j in range(other.start, other.start + other.length):
                    self.enlist(self.pool[j])
        element.start, element.length = start, self.used - start
        return 0

    cdef inline void enlist(self, int32_t v) noexcept nogil:
        if self.nodes[v].weight and self.nodes[v].step != self.step:
            self.nodes[v].step = self.step
            self.pool[self.used] = v
            self.used += 1

    cdef inline void measure(self, Node* member) noexcept nogil:
        """Take a member of the new element from the `outside` of each of its older ones."""
        cdef Py_ssize_t i
        cdef Node* other
        for i in range(member.start, member.start + member.length):
            other = &self.nodes[self.pool[i]]
            if other.size:
                if other.step != self.step:
                    other.step, other.outside = self.step, other.size
                other.outside -= member.weight

    cdef inline void prune(self, int32_t v, int32_t pivot) noexcept nogil:
        """Replace what the new element covers in a member's list, which therefore never grows."""
        cdef Node* member = &self.nodes[v]
        cdef Node* other
        cdef int32_t* listed = self.pool + member.start
        cdef int64_t i, beyond, kept = 0, outside = 0, total = 0
        for i in range(member.length):
            other = &self.nodes[listed[i]]
            if other.size:
                beyond = other.outside
                other.size = other.size if beyond else 0
            else:
                beyond = other.weight if other.step != self.step else 0
            if beyond:
                outside += beyond
                total += listed[i]
                listed[kept] = listed[i]
                kept += 1
        listed[kept] = pivot
        member.length, member.outside, member.hash = kept + 1, min(outside, self.n), total % self.n
        if kept:
            member.next, self.by_hash[member.hash] = self.by_hash[member.hash], v
        else:
            self.emit(v)

    cdef inline void merge_twins(self, int32_t hash) noexcept nogil:
        """Make one variable of those in a hash bucket whose lists are equal."""
        cdef Node* first
        cdef Node* second
        cdef int32_t v = self.by_hash[hash], u
        cdef Py_ssize_t i
        self.by_hash[hash] = -1
        while v >= 0:
            first = &self.nodes[v]
            u = v = first.next
            if u < 0 or not first.weight:
                continue
            self.comparison += 1
            for i in range(first.start, first.start + first.length):
                self.nodes[self.pool[i]].compared = self.comparison
            while u >= 0:
                second = &self.nodes[u]
                if second.weight and second.length == first.length and self.matches(second):
                    first.weight, second.weight = first.weight + second.weight, 0
                    first.twin, second.twin = second.twin, first.twin
                u = second.next

    cdef inline bint matches(self, Node* node) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(node.start, node.start + node.length):
            if self.nodes[self.pool[i]].compared != self.comparison:
                return False
        return True

    cdef inline void emit(self, int32_t v) noexcept nogil:
        cdef int32_t _, weight = self.nodes[v].weight
        self.remaining -= weight
        self.nodes[v].weight = 0
        for _ in range(weight):
            self.order[self.n_ordered] = v
            self.n_ordered += 1
            v = self.nodes[v].twin

    cdef inline void link(self, int32_t v) noexcept nogil:
        cdef Node* node = &self.nodes[v]
        node.previous, node.next = -1, self.by_degree[node.degree]
        if node.next >= 0:
            self.nodes[node.next].previous = v
        self.by_degree[node.degree] = v
        self.least = min(self.least, node.degree)

    cdef inline void unlink(self, int32_t v) noexcept nogil:
        cdef Node* node = &self.nodes[v]
        if node.next >= 0:
            self.nodes[node.next].previous = node.previous
        if node.previous >= 0:
            self.nodes[node.previous].next = node.next
        else:
            self.by_degree[node.degree] = node.next
