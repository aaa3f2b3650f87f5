"""One pass over a clique: combine the input tables, and marginalise into the output tables.

The clique's own table is never stored. Its last axes form a tile that stays in the first-level
cache, and nested loops walk the others. An operand is touched only in the innermost loop that
moves it, so partial products and partial sums are shared by all the loops inside.

A batch is one more axis, the last, so the same code serves evidence rows and sets of parameters.
"""

from libc.math cimport INFINITY
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from .lanes cimport multiply_lanes, suits_lanes
from .packing cimport (
    MOST_LANES, PACKED_ROOM, Packing, entries, finish_packing, multiply_block, place_copies,
    plan_packing,
)
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport fast_exp, inline_void, larger, simd_void, target


cdef enum:
    TILE = 256  # entries that a tile aims for
    SHORT_RUN = 8  # below this, a loop for each run costs more than an index for each entry


cdef class Sweep:
    """Scratch for one thread. Call `begin`, `add` for each table, then `run`."""

    def __dealloc__(self):
        free(self.operands)
        free(self.strides)
        free(self.indices)
        free(self.tiles)

    cdef int begin(
        self, const int64_t* cards, Py_ssize_t n_axes, Py_ssize_t most_operands
    ) except -1 nogil:
        cdef Py_ssize_t cells = most_operands * n_axes + 1
        reserve(<void**>&self.operands, &self.operand_room, most_operands * sizeof(Operand))
        reserve(<void**>&self.strides, &self.stride_room, cells * sizeof(int64_t))
        memset(self.strides, 0, cells * sizeof(int64_t))
        memcpy(self.cards, cards, n_axes * sizeof(int64_t))
        self.n_axes, self.n_operands = n_axes, 0
        return 0

    cdef int64_t* add(self, const double* data, bint output) noexcept nogil:
        """Take one more table. The caller fills in the strides returned, which start at 0."""
        cdef Operand* operand = &self.operands[self.n_operands]
        operand.data, operand.output, operand.late = <double*>data, output, False
        operand.strides = self.strides + self.n_operands * self.n_axes
        self.n_operands += 1
        return operand.strides

    cdef int run(self, Algebra algebra, Py_ssize_t part, Py_ssize_t parts) except -1 nogil:
        """Do one of `parts` shares of the pass. Shares write to different entries."""
        cdef Py_ssize_t k, grown
        if parts > 1 and not self.narrow(part, parts):
            return 0
        if algebra == SUM_PRODUCT and suits_lanes(
            self.operands, self.n_operands, self.cards, self.n_axes
        ):
            multiply_lanes(self.operands, self.n_operands, self.cards, self.n_axes)
            return 0
        self.algebra, self.tile, self.n_outer = algebra, 1, self.n_axes
        while self.n_outer:
            grown = self.tile * self.cards[self.n_outer - 1]
            if grown > TILE and self.tile >= 8 and (self.tile >= 64 or grown > 8 * TILE):
                break
            self.tile = grown
            self.n_outer -= 1
        self.pitch = (self.tile + 7) & ~7
        reserve(<void**>&self.indices, &self.index_room, self.n_operands * self.tile * 4)
        reserve(<void**>&self.tiles, &self.tile_room, (self.n_outer + 1) * self.pitch * 24 + 64)
        for k in range(self.n_outer + 1):
            self.inputs[k] = self.outputs[k] = -1
        self.lates = -1
        for k in range(self.n_operands):
            self.lay_out(k)
        if algebra == SUM_PRODUCT and self.run_packed():
            return 0
        return self.descend(0, NULL, 1.0 if algebra == SUM_PRODUCT else 0.0, NULL)

    cdef int run_packed(self) except -1 nogil:
        """Do the pass on packed copies of the tables, if that pays, and say whether it did."""
        cdef Packing packing
        cdef Py_ssize_t block
        if not plan_packing(
            &packing, self.operands, self.n_operands, self.cards, self.n_axes, nested_cost(self)
        ):
            return False
        reserve(<void**>&self.indices, &self.index_room, self.n_operands * MOST_LANES * 8)
        reserve(<void**>&self.tiles, &self.tile_room, PACKED_ROOM * 8 + 64)
        place_copies(&packing, on_cache_line(self.tiles), self.indices)
        for block in range(<Py_ssize_t>entries(&packing, packing.block_axes)):
            multiply_block(&packing, block)
            heed_signals(
                &self.work, 8 * <Py_ssize_t>entries(&packing, packing.row_axes | packing.lane_axes)
            )
        finish_packing(&packing)
        return True

    cdef bint narrow(self, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
        """Keep one share of an axis that every output has. False if that share is empty."""
        cdef Py_ssize_t axis, k, best = -1, first
        cdef double share, least = 1
        for axis in range(self.n_axes):
            share = <double>((self.cards[axis] + parts - 1) // parts) / self.cards[axis]
            for k in range(self.n_operands):
                if self.operands[k].output and self.operands[k].strides[axis] == 0:
                    share = 1
            if share * 1.1 < least:  # early axes keep memory access in long stretches
                best, least = axis, share
        if best < 0:
            return part == 0
        first = self.cards[best] * part // parts
        self.cards[best] = self.cards[best] * (part + 1) // parts - first
        for k in range(self.n_operands):
            self.operands[k].data += first * self.operands[k].strides[best]
        return self.cards[best] > 0

    cdef void lay_out(self, Py_ssize_t k) noexcept nogil:
        """Find operand k's loop level, and how a tile maps onto it."""
        cdef Operand* operand = &self.operands[k]
        cdef int64_t* strides = operand.strides
        cdef Py_ssize_t level = self.n_outer, axis = self.n_axes - 1, run = 1, count = 1, state, i
        cdef int32_t* index = self.indices + k * self.tile
        cdef int32_t* heads = &self.outputs[0] if operand.output else &self.inputs[0]
        cdef int32_t step
        while level and strides[level - 1] == 0:
            level -= 1
        if operand.late:
            operand.next, self.lates = self.lates, k
        else:
            operand.next, heads[level] = heads[level], k
        operand.constant = axis < 0 or strides[axis] == 0
        while axis >= self.n_outer and strides[axis] == (0 if operand.constant else run):
            run *= self.cards[axis]
            axis -= 1
        if run < SHORT_RUN and run < self.tile:
            run, axis, operand.constant = 1, self.n_axes - 1, False
        operand.run, operand.index, index[0] = run, index, 0
        while axis >= self.n_outer:
            for state in range(1, self.cards[axis]):
                step = state * strides[axis]
                for i in range(count):
                    index[state * count + i] = index[i] + step
            count *= self.cards[axis]
            axis -= 1

    cdef inline double* locate(self, const Operand* operand, Py_ssize_t level) noexcept nogil:
        cdef double* data = operand.data
        cdef Py_ssize_t axis
        for axis in range(level):
            data += self.counters[axis] * operand.strides[axis]
        return data

    cdef int descend(
        self, Py_ssize_t level, const double* product, double scalar, double* total
    ) except -1 nogil:
        """The loops from `level` inward. Outer inputs came to `scalar` times the tile `product`,
        which is NULL for a tile of ones; `total`, if any, collects tiles for outer outputs."""
        cdef bint logs = self.algebra != SUM_PRODUCT, maximum = self.algebra == MAX_SUM
        cdef Py_ssize_t tile = self.tile, state
        cdef double* spare = on_cache_line(self.tiles) + 3 * level * self.pitch
        cdef double* other = spare + self.pitch
        cdef double* own = other + self.pitch
        cdef const Operand* operand
        cdef double* data
        cdef int32_t k = self.inputs[level], late
        while k >= 0:
            operand = &self.operands[k]
            k, data = operand.next, self.locate(operand, level)
            if operand.run == tile and operand.constant:
                scalar = scalar + data[0] if logs else scalar * data[0]
                if scalar == (-INFINITY if logs else 0):
                    return 0
            elif operand.run == tile and product == NULL:
                product = data
            else:
                combine(spare, product, data, operand, tile, logs)
                product, spare, other = spare, other, spare

        k = self.outputs[level]
        if level < self.n_outer:
            if k >= 0:
                fill(own, tile, -INFINITY if maximum else 0)
            for state in range(self.cards[level]):
                self.counters[level] = state
                self.descend(level + 1, product, scalar, own if k >= 0 else total)
            if k < 0:
                return 0
            product, scalar = own, 0 if maximum else 1
        else:
            if product == NULL:
                fill(own, tile, 0 if logs else 1)
                product = own
            if self.algebra == SUM_EXP:
                if self.lates >= 0:
                    shift(spare, product, tile, scalar)
                    product, spare, other, scalar, late = spare, other, spare, 0, self.lates
                    while late >= 0:
                        operand = &self.operands[late]
                        combine(spare, product, self.locate(operand, level), operand, tile, True)
                        product, spare, other, late = spare, other, spare, operand.next
                exponentiate(spare, product, tile, scalar)
                product, scalar = spare, 1
            heed_signals(&self.work, 8 * tile)
        while k >= 0:
            operand = &self.operands[k]
            scatter(self.locate(operand, level), product, scalar, operand, tile, maximum)
            k = operand.next
        if total != NULL:
            scatter(total, product, scalar, NULL, tile, maximum)
        return 0


cdef double nested_cost(Sweep sweep) noexcept nogil:
    """An estimate of the cycles that `descend` would take."""
    cdef double visits = 1, cost = 0, each
    cdef const Operand* operand
    cdef Py_ssize_t level, k, output
    for level in range(sweep.n_outer + 1):
        each = 30
        for output in range(2):
            k = sweep.outputs[level] if output else sweep.inputs[level]
            while k >= 0:
                operand = &sweep.operands[k]
                if output or operand.run < sweep.tile:
                    each += sweep.tile * (1 + output / 2.0) * min(1, 0.15 + 8.0 / operand.run)
                k = operand.next
        cost += visits * each
        visits *= sweep.cards[level] if level < sweep.n_outer else 1
    return cost


cdef inline int reserve(void** buffer, Py_ssize_t* room, Py_ssize_t size) except -1 nogil:
    if size > room[0]:
        free(buffer[0])
        buffer[0] = malloc(2 * size)
        room[0] = 2 * size if buffer[0] else 0
        if buffer[0] == NULL:
            raise MemoryError
    return 0


cdef inline double* on_cache_line(double* room) noexcept nogil:
    return <double*>((<size_t>room + 63) & ~<size_t>63)


cdef simd_void fill(target out, Py_ssize_t n, double value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = value


cdef simd_void shift(target out, const double* logs, Py_ssize_t n, double by) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = logs[i] + by


cdef simd_void exponentiate(
    target out, const double* logs, Py_ssize_t n, double by
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = fast_exp(logs[i] + by)


cdef inline double times(double a, double b, bint logs) noexcept nogil:
    return a + b if logs else a * b


cdef inline double plus(double a, double b, bint maximum) noexcept nogil:
    return larger(a, b) if maximum else a + b


cdef inline inline_void combine_as(
    target out, const double* product, const double* data, const Operand* operand,
    Py_ssize_t tile, bint logs, bint first,
) noexcept nogil:
    cdef const int32_t* index = operand.index
    cdef Py_ssize_t run = operand.run, start = 0, i
    cdef const double* source
    cdef double value
    if run == 1:
        for i in range(tile):
            out[i] = data[index[i]] if first else times(product[i], data[index[i]], logs)
        return
    while start < tile:
        source = data + index[0]
        if operand.constant:
            value = source[0]
            for i in range(start, start + run):
                out[i] = value if first else times(product[i], value, logs)
        else:
            for i in range(run):
                out[start + i] = source[i] if first else times(product[start + i], source[i], logs)
        start += run
        index += 1


cdef simd_void combine(
    target out, const double* product, const double* data, const Operand* operand,
    Py_ssize_t tile, bint logs,
) noexcept nogil:
    # Constant flags give each case a loop of its own.
    if product == NULL:
        combine_as(out, product, data, operand, tile, False, True)
    elif logs:
        combine_as(out, product, data, operand, tile, True, False)
    else:
        combine_as(out, product, data, operand, tile, False, False)


cdef inline inline_void accumulate(
    target out, const double* values, double scalar, Py_ssize_t n, bint maximum
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = plus(out[i], times(values[i], scalar, maximum), maximum)


cdef inline inline_void fold(
    target out, const double* values, double scalar, Py_ssize_t n, bint maximum
) noexcept nogil:
    """Reduce n >= 1 values into one entry. Eight running totals let the compiler vectorise."""
    cdef double totals[8]
    cdef double total = -INFINITY if maximum else 0
    cdef Py_ssize_t block, i
    if n >= 16:
        for i in range(8):
            totals[i] = values[i]
        for block in range(1, n >> 3):
            for i in range(8):
                totals[i] = plus(totals[i], values[8 * block + i], maximum)
        for i in range(4):
            total = plus(total, plus(totals[i], totals[i + 4], maximum), maximum)
    for i in range(n & ~7 if n >= 16 else 0, n):
        total = plus(total, values[i], maximum)
    out[0] = plus(out[0], times(total, scalar, maximum), maximum)


cdef inline inline_void scatter_as(
    target out, const double* values, double scalar, const Operand* operand,
    Py_ssize_t tile, bint maximum,
) noexcept nogil:
    cdef const int32_t* index
    cdef Py_ssize_t start = 0, i
    if operand == NULL:
        accumulate(out, values, scalar, tile, maximum)
        return
    index = operand.index
    if operand.run == 1:
        for i in range(tile):
            out[index[i]] = plus(out[index[i]], times(values[i], scalar, maximum), maximum)
        return
    while start < tile:
        if operand.constant:
            fold(out + index[0], values + start, scalar, operand.run, maximum)
        else:
            accumulate(out + index[0], values + start, scalar, operand.run, maximum)
        start += operand.run
        index += 1


cdef simd_void scatter(
    target out, const double* values, double scalar, const Operand* operand,
    Py_ssize_t tile, bint maximum,
) noexcept nogil:
    """Reduce a tile into an operand, or into another tile if there is none."""
    if maximum:
        scatter_as(out, values, scalar, operand, tile, True)
    else:
        scatter_as(out, values, scalar, operand, tile, False)
