"""The messages of exact inference, on a junction tree with one bucket for each variable.

Only messages are stored, and a downward message replaces the upward one. A single row of evidence
shrinks its variables to one state, so tables are sliced and never masked; a block of rows keeps
the tables whole and runs as the lanes of one pass.

Sums run on rescaled probabilities. If anything underflows, which the processor's flag tells for
free, the upward pass is run again on logs.
"""

from libc.math cimport INFINITY, M_LN2, log
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from gmexp._core.memory cimport aligned
from .messages cimport MAX_LANES, carry, indicate, recentre, reflect, rescale
from .sweep cimport MAX_SUM, SUM_EXP, SUM_PRODUCT, Algebra, Sweep

from functools import partial

import numpy as np


cdef extern from "<fenv.h>" nogil:
    int FE_UNDERFLOW
    int feclearexcept(int)
    int fetestexcept(int)


cdef enum:
    SHARED = 1 << 18  # entries in a bucket worth waking other threads for


cdef class Propagator:
    """The messages of one thread on one `BucketTree`. `load` tables, then ask.

    Evidence is variables by rows, with -1 for a missing value. The caller has checked it, and
    has checked that `room` and `spare_room` entries hold the messages.
    """

    def __init__(self, tree, Py_ssize_t room, Py_ssize_t spare_room, Py_ssize_t most_lanes):
        self.variables, self.cards = tree.variables, tree.cards
        self.separator_starts, self.separators = tree.separators
        self.child_starts, self.children = tree.children
        self.owned_starts, self.owned = tree.owned
        self.starts, self.members = tree.scopes
        self.root = len(tree.cards) - 1
        self.room, self.spare_room, self.most_lanes = room, spare_room, most_lanes
        self.messages, self.spare = aligned(np.empty, room), aligned(np.empty, spare_room)
        self.peaks = np.empty((self.root + 1) * most_lanes)
        self.indicator = aligned(np.empty, tree.cards.max() * most_lanes if most_lanes > 1 else 1)
        cdef int64_t[:, ::1] places = np.zeros((2, self.root + 2), np.int64)
        cdef int32_t[:, ::1] lists = np.zeros((3, self.root + 1), np.int32)
        self.places, self.spare_places = places[0], places[1]
        self.live, self.first, self.axis_of = lists[0], lists[1], lists[2]
        self.needed = np.zeros(self.root + 1, np.uint8)
        self.sweep = Sweep()
        self.sweeps = [self.sweep]

    def load(self, tables, Py_ssize_t n_threads, share):
        """Take the cliques' offsets, their tables of logs, and what `cells.scale` made of them.

        Large buckets go through `share(task, range(n_threads), n_threads)`.
        """
        self.offsets, self.log_tables, self.scaled_tables, self.log_scales, self.scalable = tables
        self.n_threads, self.share = n_threads, share
        while len(self.sweeps) < n_threads:
            self.sweeps.append(Sweep())

    def sum_product(
        self,
        const int32_t[:, ::1] evidence,
        Py_ssize_t lanes,
        double[::1] log_mass,
        const int64_t[::1] marginal_places=None,
        double[:, ::1] marginals=None,
        double[:, ::1] statistics=None,
        const double[::1] weights=None,
    ):
        """Write each row's log-partition; add its marginals to a column of `marginals`, from each
        variable's place (-1 for none); and add its weighted clique marginals to `statistics`.

        Tables with several columns are the lanes, under one row of evidence.
        """
        cdef Py_ssize_t bucket, lane, i, row = 0
        cdef bint weighted = weights is not None, wanted = marginals is not None
        self.evidence, self.marginal_places = evidence, marginal_places
        self.n_rows = log_mass.shape[0]
        self.marginals = &marginals[0, 0] if wanted and marginals.shape[0] else NULL
        self.statistics = NULL
        if statistics is not None and statistics.shape[0]:
            self.statistics = &statistics[0, 0]
        with nogil:
            for bucket in range(self.root + 1):
                self.needed[bucket] = self.statistics != NULL or self.marginal_place(bucket) >= 0
                for i in range(self.child_starts[bucket], self.child_starts[bucket + 1]):
                    self.needed[bucket] |= self.needed[self.children[i]]
            while row < self.n_rows:
                self.observe(row, min(lanes, self.n_rows - row))
                self.sum_upward(self.root + 1)
                for lane in range(self.lanes):
                    log_mass[row + lane] = self.log_mass[lane]
                    self.spare[lane] = weights[row + lane] if weighted else 1
                    self.spare[lane] *= self.log_mass[lane] > -INFINITY
                if self.needed[self.root]:
                    self.downward()
                row += self.lanes

    def sum_out(self, const int32_t[:, ::1] evidence, Py_ssize_t n_buckets):
        """The first buckets' messages, each rescaled: a view of them all, where each starts, and
        whether they are logs."""
        self.evidence = evidence
        with nogil:
            self.observe(0, 1)
            self.sum_upward(n_buckets)
        return np.asarray(self.messages), np.asarray(self.places), self.logs

    cdef void observe(self, Py_ssize_t row, Py_ssize_t lanes) noexcept nogil:
        """Take the next block of rows, and give each message its place."""
        cdef Py_ssize_t bucket, i, size, column = row if self.evidence.shape[1] > 1 else 0
        cdef int32_t state
        self.row, self.lanes, self.alone = row, lanes, False
        self.masked = lanes > 1 and self.evidence.shape[1] > 1
        self.live[self.root] = 1
        for bucket in range(self.root):
            state = -1 if self.masked else self.evidence[self.variables[bucket], column]
            self.first[bucket] = max(state, 0)
            self.live[bucket] = self.cards[bucket] if state < 0 else 1
        for bucket in range(self.root + 1):
            size = lanes
            for i in range(self.separator_starts[bucket], self.separator_starts[bucket + 1]):
                size *= self.live[self.separators[i]]
            self.places[bucket + 1] = self.places[bucket] + size

    cdef int sum_upward(self, Py_ssize_t n_buckets) except -1 nogil:
        self.unsafe, self.logs = not self.scalable, False
        if not self.unsafe:
            feclearexcept(FE_UNDERFLOW)
            self.upward(SUM_PRODUCT, n_buckets)
            self.unsafe |= fetestexcept(FE_UNDERFLOW) != 0
        if self.unsafe:
            self.logs = True
            self.upward(SUM_EXP, n_buckets)
        return 0

    cdef int upward(self, Algebra algebra, Py_ssize_t n_buckets) except -1 nogil:
        cdef Py_ssize_t lanes = self.lanes, bucket, size, lane, i
        cdef double mantissas[MAX_LANES]
        cdef double exponents[MAX_LANES]
        cdef long double totals[MAX_LANES]  # a million terms, to nine digits
        cdef double* message
        cdef double* peaks
        for lane in range(lanes):
            mantissas[lane], exponents[lane], totals[lane] = 1, 0, 0
        for bucket in range(n_buckets):
            message, peaks = &self.messages[self.places[bucket]], &self.peaks[bucket * lanes]
            size = self.places[bucket + 1] - self.places[bucket]
            self.enter(bucket)
            if algebra == SUM_PRODUCT:
                memset(message, 0, size * sizeof(double))
                self.out = message
                self.visit(bucket, UP, SUM_PRODUCT)
                rescale(message, size // lanes, lanes, peaks, &self.unsafe)
                carry(mantissas, exponents, peaks, lanes)
                if self.unsafe:
                    return 0
                continue
            if algebra == MAX_SUM:
                self.maximise(bucket, message, size)
            else:
                self.sum_around_peaks(bucket, message, size)
                for i in range(size):
                    message[i] = log(message[i]) - self.spare[i]
            recentre(message, size // lanes, lanes, peaks)
            for lane in range(lanes):
                totals[lane] += peaks[lane]
        for lane in range(lanes):
            self.log_mass[lane] = totals[lane] if self.logs else (
                log(mantissas[lane]) + exponents[lane] * M_LN2
                + self.log_scales[lane if self.log_scales.shape[0] > 1 else 0]
            )
        return 0

    cdef int maximise(self, Py_ssize_t bucket, double* out, Py_ssize_t size) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(size):
            out[i] = -INFINITY
        self.out = out
        return self.visit(bucket, UP, MAX_SUM)

    cdef int sum_around_peaks(
        self, Py_ssize_t bucket, double* out, Py_ssize_t size
    ) except -1 nogil:
        """Leave each entry's negated peak in `spare`, and its sum relative to that in `out`."""
        cdef Py_ssize_t i
        self.maximise(bucket, &self.spare[0], size)
        for i in range(size):
            self.spare[i] = -self.spare[i] if self.spare[i] > -INFINITY else 0
            out[i] = 0
        self.out = out
        return self.visit(bucket, UP, SUM_EXP)

    cdef Py_ssize_t renormalise(self, Py_ssize_t bucket) except -1 nogil:
        """Turn a belief into the log of its ratio to the bucket's sum, and say how long it is.

        The upward message will not do: beside a score of -1e30 it has lost that sum to rounding.
        """
        cdef Py_ssize_t i, size = self.places[bucket + 1] - self.places[bucket]
        cdef double* belief = &self.messages[self.places[bucket]]
        self.sum_around_peaks(bucket, &self.spare[size], size)
        for i in range(size):
            belief[i] = log(belief[i] / self.spare[size + i]) if belief[i] > 0 else -INFINITY
        return size

    cdef int downward(self) except -1 nogil:
        """From the root's belief, in `spare`, to the marginals and statistics."""
        cdef Py_ssize_t bucket, i, start, used
        cdef int32_t child
        self.send_down(self.root, 0)
        self.alone = self.logs  # peaks cancel only in sweeps that threads cut alike
        for bucket in range(self.root, -1, -1):
            if not self.needed[bucket]:
                continue
            self.enter(bucket)
            start = used = self.renormalise(bucket) if self.logs else 0
            for i in range(self.child_starts[bucket], self.child_starts[bucket + 1]):
                child = self.children[i]
                self.spare_places[child] = used
                used += self.needed[child] * (self.places[child + 1] - self.places[child])
            memset(&self.spare[0] + start, 0, (used - start) * sizeof(double))
            self.visit(bucket, DOWN, SUM_EXP if self.logs else SUM_PRODUCT)
            for i in range(self.child_starts[bucket], self.child_starts[bucket + 1]):
                if self.needed[self.children[i]]:
                    self.send_down(self.children[i], self.spare_places[self.children[i]])
        return 0

    cdef inline void send_down(self, Py_ssize_t bucket, Py_ssize_t belief) noexcept nogil:
        cdef double* message = &self.messages[self.places[bucket]]
        cdef const double* peaks = &self.peaks[bucket * self.lanes]
        cdef Py_ssize_t rows = (self.places[bucket + 1] - self.places[bucket]) // self.lanes
        if self.logs:
            memcpy(message, &self.spare[belief], rows * self.lanes * sizeof(double))
        else:
            reflect(message, &self.spare[belief], rows, self.lanes, peaks)

    cdef void enter(self, Py_ssize_t bucket) noexcept nogil:
        """Lay out a bucket's axes: its variable, its separator, then the lanes."""
        cdef Py_ssize_t i
        self.n_axes, self.size = 0, self.lanes
        self.add_axis(bucket)
        for i in range(self.separator_starts[bucket], self.separator_starts[bucket + 1]):
            self.add_axis(self.separators[i])
        if self.lanes > 1:
            self.axis_cards[self.n_axes] = self.lanes
            self.n_axes += 1
        if self.masked and bucket < self.root:
            indicate(
                &self.indicator[0], &self.evidence[self.variables[bucket], self.row],
                self.cards[bucket], self.lanes, not self.logs, -INFINITY if self.logs else 0,
            )

    cdef inline void add_axis(self, Py_ssize_t bucket) noexcept nogil:
        if self.live[bucket] > 1:
            self.axis_of[bucket] = self.n_axes
            self.axis_cards[self.n_axes] = self.live[bucket]
            self.axis_buckets[self.n_axes] = bucket
            self.n_axes += 1
            self.size *= self.live[bucket]

    cdef int visit(self, Py_ssize_t bucket, Step step, Algebra algebra) except -1 nogil:
        if self.size < SHARED or self.n_threads == 1 or self.alone:
            return self.visit_part(self.sweep, bucket, step, algebra, 0, 1)
        self.unsafe |= fetestexcept(FE_UNDERFLOW) != 0 and step == UP
        return self.visit_shared(bucket, step, algebra)

    cdef int visit_shared(self, Py_ssize_t bucket, Step step, Algebra algebra) except -1 with gil:
        """Apart from `visit`, since a function with Python locals takes the GIL at every call."""
        task = partial(self.visit_on_thread, bucket, step, algebra)
        self.unsafe |= any(self.share(task, range(self.n_threads), self.n_threads))
        return 0

    def visit_on_thread(self, Py_ssize_t bucket, int step, int algebra, Py_ssize_t part):
        cdef Sweep sweep = self.sweeps[part]
        with nogil:
            feclearexcept(FE_UNDERFLOW)
            self.visit_part(sweep, bucket, <Step>step, <Algebra>algebra, part, self.n_threads)
        return fetestexcept(FE_UNDERFLOW) != 0

    cdef int visit_part(
        self, Sweep sweep, Py_ssize_t bucket, Step step, Algebra algebra,
        Py_ssize_t part, Py_ssize_t parts,
    ) except -1 nogil:
        cdef Py_ssize_t i, place
        cdef int32_t child
        self.add_inputs(sweep, bucket)
        if step == DOWN:
            self.add_message(sweep, bucket, &self.messages[self.places[bucket]], False)
            sweep.operands[sweep.n_operands - 1].late = self.logs
        else:
            self.add_message(sweep, bucket, self.out, True)
        if algebra == SUM_EXP:  # late operands are taken last first
            self.add_message(sweep, bucket, &self.spare[0], False)
            sweep.operands[sweep.n_operands - 1].late = True
        if step == DOWN:
            for i in range(self.child_starts[bucket], self.child_starts[bucket + 1]):
                child = self.children[i]
                if self.needed[child]:
                    self.add_message(sweep, child, &self.spare[self.spare_places[child]], True)
            if self.statistics != NULL:
                self.add_tables(sweep, bucket, self.statistics, True)
            place = self.marginal_place(bucket)
            if place >= 0:
                place = (place + self.first[bucket]) * self.n_rows + self.row
                self.add_unary(sweep, bucket, self.marginals + place, self.n_rows, True)
        return sweep.run(algebra, part, parts)

    cdef inline Py_ssize_t marginal_place(self, Py_ssize_t bucket) noexcept nogil:
        if self.marginals == NULL or bucket == self.root:
            return -1
        return self.marginal_places[self.variables[bucket]]

    cdef int add_inputs(self, Sweep sweep, Py_ssize_t bucket) except -1 nogil:
        cdef Py_ssize_t i, start = self.child_starts[bucket], end = self.child_starts[bucket + 1]
        cdef Py_ssize_t n_owned = self.owned_starts[bucket + 1] - self.owned_starts[bucket]
        sweep.begin(self.axis_cards, self.n_axes, 2 * (end - start + n_owned) + 4)
        if n_owned:
            self.add_tables(
                sweep, bucket,
                &self.log_tables[0, 0] if self.logs else &self.scaled_tables[0, 0], False,
            )
        if self.masked and bucket < self.root:
            self.add_unary(sweep, bucket, &self.indicator[0], self.lanes, False)
        for i in range(start, end):
            self.add_message(
                sweep, self.children[i], &self.messages[self.places[self.children[i]]], False
            )
        return 0

    cdef void add_message(
        self, Sweep sweep, Py_ssize_t sender, const double* data, bint output
    ) noexcept nogil:
        cdef int64_t* strides = sweep.add(data, output)
        cdef Py_ssize_t i, stride = self.lanes
        cdef int32_t member
        if self.lanes > 1:
            strides[self.n_axes - 1] = 1
        for i in range(
            self.separator_starts[sender + 1] - 1, self.separator_starts[sender] - 1, -1
        ):
            member = self.separators[i]
            if self.live[member] > 1:
                strides[self.axis_of[member]] = stride
                stride *= self.live[member]

    cdef void add_tables(
        self, Sweep sweep, Py_ssize_t bucket, const double* tables, bint output
    ) noexcept nogil:
        cdef Py_ssize_t i, j, stride, columns = self.log_tables.shape[1]
        cdef int64_t* strides
        cdef int32_t clique, member
        for i in range(self.owned_starts[bucket], self.owned_starts[bucket + 1]):
            clique, stride = self.owned[i], columns
            strides = sweep.add(tables + self.offsets[clique] * columns, output)
            if columns > 1:
                strides[self.n_axes - 1] = 1
            for j in range(self.starts[clique + 1] - 1, self.starts[clique] - 1, -1):
                member = self.members[j]
                if self.live[member] > 1:
                    strides[self.axis_of[member]] = stride
                sweep.operands[sweep.n_operands - 1].data += self.first[member] * stride
                stride *= self.cards[member]

    cdef void add_unary(
        self, Sweep sweep, Py_ssize_t bucket, const double* data, Py_ssize_t stride, bint output
    ) noexcept nogil:
        cdef int64_t* strides = sweep.add(data, output)
        if self.live[bucket] > 1:
            strides[0] = stride
        if self.lanes > 1:
            strides[self.n_axes - 1] = 1
