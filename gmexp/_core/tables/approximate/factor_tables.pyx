"""A factor graph's tables, made ready to pass messages through.

Messages come and go as logs. In between, a sum runs on probabilities scaled to at most 1; only an
entry too small to trust is summed again in logs. A Potts table, which is one value off its
diagonal, takes time linear in the states.
"""

from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int32_t
from libc.stdlib cimport calloc, free

from .factor_graph cimport FactorGraph
from gmexp._core.logs cimport best_of, exp_below_peak, peak_of, softmax, sum_of
from gmexp._core.memory cimport aligned
from .products cimport by_columns, by_potts, by_rows
from gmexp._core.simd cimport fast_log, inline_void, larger, simd_void, target

import numpy as np


cdef double TRUSTED = 1e-280  # underflow is negligible in a sum this large


cdef struct Shape:  # a table as three axes, of which the message is over the middle one
    Py_ssize_t before, card, after


cdef class FactorTables:
    """Factor `f` has table `numbers[f]`. That of number `t` is factor `firsts[t]`'s, raised to
    `1 / weights[t]`. Messages are sums, or else maxima. One thread may use it at a time."""

    def __cinit__(
        self, FactorGraph graph, const double[::1] logs, const int32_t[::1] numbers,
        const int32_t[::1] firsts, const double[:] weights, bint maximum,
    ):
        cdef Py_ssize_t n_tables = firsts.shape[0], t, f, rows, size, room = 0
        cdef int32_t[::1] uses = np.zeros(n_tables, np.int32)
        cdef Table* table
        cdef bint pair, filling
        self.graph, self.logs, self.numbers, self.maximum = graph, logs, numbers, maximum
        self.n_tables, self.scratch = n_tables, np.empty(3 * graph.largest_table + 1)
        self.tables = <Table*>calloc(n_tables + 1, sizeof(Table))
        if self.tables == NULL:
            raise MemoryError
        for f in range(numbers.shape[0]):
            uses[numbers[f]] += 1
        for filling in (False, True):  # the first round finds the room that is needed
            self.scaled, room = aligned(np.empty, room + 1), 0
            for t in range(n_tables):
                table, f = &self.tables[t], firsts[t]
                pair = graph.starts[f + 1] - graph.starts[f] == 2
                rows = graph.cards[graph.members[graph.starts[f]]]
                size = graph.bounds[graph.ties[f] + 1] - graph.bounds[graph.ties[f]]
                if not filling:
                    table.logs = &logs[graph.bounds[graph.ties[f]]]
                    table.weight, table.power = weights[t], 1 / weights[t]
                    table.potts = pair and rows > 4 and is_potts(table.logs, rows, size)
                elif not maximum:
                    table.scaled = &self.scaled[room]
                    if pair and uses[t] > 1 and not table.potts:
                        table.flipped = table.scaled + size
                    scale(table, rows, size)
                if not maximum:
                    room += rows + 1 if table.potts else size * (1 + (pair and uses[t] > 1))

    def __dealloc__(self):
        free(self.tables)

    cdef void send(
        self, Py_ssize_t f, Py_ssize_t axis, const double** cavities, const double* old, double* out
    ) noexcept nogil:
        """The message to one axis, given a cavity for each other. What `old` rules out stays so."""
        cdef const int32_t* scope = &self.graph.members[self.graph.starts[f]]
        cdef const int32_t* cards = &self.graph.cards[0]
        cdef Py_ssize_t arity = self.graph.starts[f + 1] - self.graph.starts[f]
        cdef const Table* table = &self.tables[self.numbers[f]]
        cdef double* scratch = &self.scratch[0]
        cdef double nothing = 0
        cdef const double* left = &nothing
        cdef const double* right = &nothing
        cdef Shape shape = Shape(1, cards[scope[axis]], 1)
        if arity > 2:
            shape.before = outer_sum(scratch, cavities, scope, cards, 0, axis)
            left, right = scratch, scratch + shape.before
            shape.after = outer_sum(scratch + shape.before, cavities, scope, cards, axis + 1, arity)
            scratch += shape.before + shape.after
        elif axis:
            left, shape.before = cavities[0], cards[scope[0]]
        else:
            right, shape.after = cavities[1], cards[scope[1]]
        if self.maximum:
            maximise(out, table, shape, left, right, old)
        else:
            marginalise(out, table, shape, left, right, old, scratch)

    cdef void add_belief(self, Py_ssize_t f, const double** cavities, double* out) noexcept nogil:
        """Add the normalised product of a factor's table and all its cavities."""
        cdef const int32_t* scope = &self.graph.members[self.graph.starts[f]]
        cdef Py_ssize_t last = self.graph.starts[f + 1] - self.graph.starts[f] - 1
        cdef double* left = &self.scratch[0]
        cdef Py_ssize_t rows = outer_sum(left, cavities, scope, &self.graph.cards[0], 0, last)
        add_product(
            out, &self.tables[self.numbers[f]], left, rows, cavities[last],
            self.graph.cards[scope[last]], left + rows,
        )


cdef bint is_potts(const double* logs, Py_ssize_t rows, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i, j
    if size != rows * rows:
        return False
    for i in range(rows):
        for j in range(rows):
            if i != j and logs[i * rows + j] != logs[1]:
                return False
    return True


cdef simd_void scale(Table* table, Py_ssize_t rows, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t n = rows + 1 if table.potts else size, columns = size // rows, i, j
    cdef double lowest = INFINITY
    for i in range(n):
        j = i if not table.potts else i * (rows + 1) if i < rows else 1
        table.scaled[i] = table.power * table.logs[j]
        lowest = min(lowest, table.scaled[i])
    table.peak = exp_below_peak(table.scaled, table.scaled, n)
    table.depth = table.peak - lowest if lowest > -INFINITY else INFINITY
    if table.flipped:
        for i in range(rows):
            for j in range(columns):
                table.flipped[j * rows + i] = table.scaled[i * columns + j]


cdef inline Py_ssize_t outer_sum(
    double* out, const double** vectors, const int32_t* scope, const int32_t* cards,
    Py_ssize_t first, Py_ssize_t end,
) noexcept nogil:
    """The table over these axes that adds their vectors; and its size."""
    cdef Py_ssize_t size = 1, axis, k, i
    out[0] = 0
    for axis in range(end - 1, first - 1, -1):
        for k in range(cards[scope[axis]] - 1, -1, -1):
            for i in range(size):
                out[k * size + i] = out[i] + vectors[axis][k]
        size *= cards[scope[axis]]
    return size


cdef simd_void marginalise(
    target out, const Table* table, Shape shape, const double* left, const double* right,
    const double* old, double* scratch,
) noexcept nogil:
    cdef Py_ssize_t card = shape.card, k
    cdef double* weights = scratch + shape.after
    cdef double* part = weights + shape.before
    cdef double shift = table.peak
    cdef bint doubtful = False
    if shape.after == 1:
        shift += exp_below_peak(weights, left, shape.before)
        if table.potts:
            by_potts(out, table.scaled, weights, card)
        else:
            by_rows(out, table.scaled, weights, shape.before, card)
    else:
        shift += exp_below_peak(scratch, right, shape.after)
        if table.potts:
            by_potts(out, table.scaled, scratch, card)
        elif table.flipped:
            by_rows(out, table.flipped, scratch, shape.after, card)
        elif shape.before == 1:
            by_columns(out, table.scaled, scratch, card, shape.after)
        else:
            shift += exp_below_peak(weights, left, shape.before)
            by_rows(part, table.scaled, weights, shape.before, card * shape.after)
            by_columns(out, part, scratch, card, shape.after)
    for k in range(card):
        doubtful |= (out[k] < TRUSTED) & (old[k] > -INFINITY)
        out[k] = -INFINITY if (out[k] < TRUSTED) | (old[k] == -INFINITY) else (
            fast_log(out[k]) + shift
        )
    if doubtful:
        for k in range(card):
            if out[k] == -INFINITY and old[k] > -INFINITY:
                out[k] = sum_in_logs(table, shape, k, left, right)


cdef double sum_in_logs(
    const Table* table, Shape shape, Py_ssize_t state, const double* left, const double* right
) noexcept nogil:
    cdef double peak = -INFINITY, total = 0, term
    cdef const double* row
    cdef Py_ssize_t i, j
    for i in range(shape.before):
        row = table.logs + (i * shape.card + state) * shape.after
        for j in range(shape.after):
            term = left[i] + table.power * row[j] + right[j]
            if term > peak:
                total, peak = total * exp(peak - term) + 1, term
            elif term > peak - 40:
                total += exp(term - peak)
            elif term == peak:  # so large that 40 is lost in rounding, or -inf
                total += 1
    return peak + log(total)


cdef simd_void maximise(
    target out, const Table* table, Shape shape, const double* left, const double* right,
    const double* old,
) noexcept nogil:
    cdef Py_ssize_t card = shape.card, i, j, k
    cdef const double* row = table.logs
    cdef double best
    for k in range(card):
        out[k] = -INFINITY
    if table.potts:
        maximise_potts(out, row, left if shape.after == 1 else right, card)
    elif shape.after == 1:
        for i in range(shape.before):
            for k in range(card):
                out[k] = larger(out[k], left[i] + row[i * card + k])
    else:
        for i in range(shape.before):
            for k in range(card):
                best = -INFINITY
                for j in range(shape.after):
                    best = larger(row[j] + right[j], best)
                out[k] = larger(out[k], left[i] + best)
                row += shape.after
    for k in range(card):
        out[k] = out[k] if old[k] > -INFINITY else -INFINITY


cdef inline inline_void maximise_potts(
    target out, const double* logs, const double* cavity, Py_ssize_t card
) noexcept nogil:
    cdef Py_ssize_t top = best_of(cavity, card), k
    cdef double second = larger(peak_of(cavity, top), peak_of(cavity + top + 1, card - top - 1))
    for k in range(card):
        out[k] = larger(
            cavity[k] + logs[k * (card + 1)], logs[1] + (second if k == top else cavity[top])
        )


cdef simd_void add_product(
    target out, const Table* table, const double* left, Py_ssize_t rows, const double* right,
    Py_ssize_t columns, target scratch,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double* across = scratch + rows
    cdef double* sums = across + columns
    cdef double mass, weight
    # The sum is at least exp(-depth), so a shallow table needs an exp for each side alone.
    if min(rows, columns) > 2 and table.scaled and not table.potts and table.depth < 300:
        exp_below_peak(scratch, left, rows)
        exp_below_peak(across, right, columns)
        by_rows(sums, table.scaled, scratch, rows, columns)
        for j in range(columns):
            sums[j] *= across[j]
        mass = larger(sum_of(sums, columns), 1e-300)
        for i in range(rows):
            weight = scratch[i] / mass
            for j in range(columns):
                out[i * columns + j] += weight * across[j] * table.scaled[i * columns + j]
        return
    for i in range(rows):
        for j in range(columns):
            scratch[i * columns + j] = (
                left[i] + table.power * table.logs[i * columns + j] + right[j]
            )
    softmax(scratch, scratch, rows * columns)
    for i in range(rows * columns):
        out[i] += scratch[i]
