"""A batch of chains of different lengths, as the compiled loops read it. Nothing is checked."""


cdef class Batch:
    """Chain b has the rows `starts[b]:starts[b + 1]` of `unary` and of `labels` (or None).

    Its tables begin at `edge_starts[b]`; with None for that, every edge has `tables[0]`.
    Unless `rows` is None, the tokens' scores are `unary[rows]`.
    """

    def __init__(self, unary, tables, starts, edge_starts, labels, rows=None):
        cdef Py_ssize_t b
        self.unary, self.tables, self.labels, self.rows = unary, tables, labels, rows
        self.starts, self.edge_starts, self.shared = starts, edge_starts, edge_starts is None
        self.size, self.states = len(starts) - 1, unary.shape[1]
        for b in range(self.size):
            self.longest = max(self.longest, self.starts[b + 1] - self.starts[b])

    cdef Chain chain(self, Py_ssize_t b) noexcept nogil:
        cdef Chain chain
        chain.first, chain.length = self.starts[b], self.starts[b + 1] - self.starts[b]
        chain.states = self.states
        chain.first_edge = 0 if self.shared else self.edge_starts[b]
        chain.stride = 0 if self.shared else self.states * self.states
        chain.unary, chain.rows, chain.tables, chain.labels = NULL, NULL, NULL, NULL
        if chain.length:
            if self.rows is None:
                chain.unary = &self.unary[chain.first, 0]
            else:
                chain.unary, chain.rows = &self.unary[0, 0], &self.rows[chain.first]
            if self.labels is not None:
                chain.labels = &self.labels[chain.first]
        if chain.length > 1:
            chain.tables = &self.tables[chain.first_edge, 0, 0]
        return chain
