"""The sparse Cholesky factor of a precision matrix, and the covariances on its pattern.

An observed variable is clamped: its row and column become the identity's. So one layout serves
every row of data, which `splu` cannot offer, and loops skip what is clamped. Takahashi's recursion
is elimination run backwards, and overwrites the factor. Each has a form for one column, and a form
for a panel that has work enough for BLAS.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport hypot, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport calloc, malloc
from libc.stdlib cimport free as release
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport dgemm, dsymm, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpotrf, dpotri

import numpy as np

from .panels cimport Panels
from gmexp._core.signals cimport heed_signals

cdef double ONE = 1, ZERO = 0, MINUS_ONE = -1
cdef int LARGEST_SYRK = 15000  # rows; OpenBLAS's threaded dsyrk can crash on more


cdef struct Column:  # from the diagonal down
    double* values
    const int32_t* rows
    int length


cdef class Cholesky:
    """The factor of the matrix with these `entries`: the diagonal, then one for each edge.

    Given a `root` A in CSR form, with A'A that matrix, it is factored by rotations instead. That
    is slower, and keeps the digits that are lost in forming A'A.
    """

    cdef Panels at
    cdef const double[::1] entries, root_values
    cdef const int64_t[::1] root_starts
    cdef const int32_t[::1] root_columns
    cdef double* values
    cdef double* vector
    cdef double* square
    cdef int32_t* others
    cdef int32_t* places
    cdef int32_t* found
    cdef uint8_t* free  # by column
    cdef Py_ssize_t work
    cdef bint rotates
    cdef readonly double log_det

    def __cinit__(self, Panels at not None, const double[::1] entries, root=None):
        self.at, self.entries, self.rotates = at, entries, root is not None
        self.values = <double*>malloc((at.size + at.n + 2 * at.height * (at.height + 1) + 1) * 8)
        self.others = <int32_t*>calloc(3 * at.height + at.n + 1, sizeof(int32_t))
        if self.values == NULL or self.others == NULL:
            raise MemoryError
        self.vector = self.values + at.size
        self.square = self.vector + at.n + 2 * at.height
        self.places, self.found = self.others + at.height, self.others + 2 * at.height
        self.free = <uint8_t*>(self.found + at.height)
        if self.rotates:
            self.root_starts, self.root_columns, self.root_values = root

    def __dealloc__(self):
        release(self.values)
        release(self.others)

    def factor(self, const uint8_t[::1] free):
        """Factor over the `free` variables. Returns -1, or a variable whose pivot fails."""
        cdef Py_ssize_t j
        with nogil:
            for j in range(self.at.n):
                self.free[j] = free[self.at.order[j]]
            j = self.decompose()
        return j

    def condition(self, const double[::1] fields, double[::1] offsets):
        """Move the free `offsets`, which are zero, to the mode given the rest."""
        cdef Py_ssize_t j, edge, first, second, n = self.at.n
        with nogil:
            for j in range(n):
                self.vector[j] = fields[self.at.order[j]]
            for edge in range(self.at.slots.shape[0]):
                first, second = self.at.ends[edge, 0], self.at.ends[edge, 1]
                self.vector[first] -= self.entries[n + edge] * offsets[self.at.order[second]]
                self.vector[second] -= self.entries[n + edge] * offsets[self.at.order[first]]
            self.forward(self.vector, 1)
            self.backward(self.vector, 1)
            for j in range(n):
                offsets[self.at.order[j]] += self.vector[j]

    def solve(self, block, bint whole=True):
        """The inverse times a (variables, cases) block; or only L^-T times it, to sample."""
        ordered = block.take(self.at.order, axis=0)
        cdef double[:, ::1] x = ordered
        if ordered.size:
            with nogil:
                if whole:
                    self.forward(&x[0, 0], x.shape[1])
                self.backward(&x[0, 0], x.shape[1])
        return ordered.take(self.at.rank, axis=0)

    def log_pivots(self):
        """Each variable's term of `log_det`; 0 for one that is not free."""
        result = np.zeros(self.at.n)
        cdef double[::1] terms = result
        cdef Py_ssize_t j
        with nogil:
            for j in range(self.at.n):
                if self.free[j]:
                    terms[self.at.order[j]] = 2 * log(self.values[self.at.diagonal[j]])
        return result

    def covariances(self):
        """The inverse, in the layout of `entries`."""
        cdef Cholesky copy = Cholesky(self.at, None)
        result = np.zeros(self.entries.shape[0])
        cdef double[::1] total = result
        with nogil:
            memcpy(copy.values, self.values, self.at.size * sizeof(double))
            memcpy(copy.free, self.free, self.at.n)
            copy.add_inverse(1, total)
        return result

    def solve_rows(
        self,
        const uint8_t[:, ::1] free,
        const int64_t[::1] visits,
        double[:, ::1] block,
        double[::1] log_dets,
        const double[::1] weights=None,
        double[::1] covariances=None,
    ):
        """`factor` and `solve` in place, for the cases in `visits`; equal ones should be adjacent.

        Each case's inverse, times its weight, is added to `covariances`. Returns as `factor` does.
        """
        cdef Py_ssize_t i, j, case, failed = -1, n = self.at.n
        cdef int32_t[::1] order = self.at.order
        cdef double weight = 0
        cdef bint changed
        with nogil:
            for i in range(visits.shape[0]):
                case, changed = visits[i], i == 0
                for j in range(n):
                    changed |= self.free[j] != free[order[j], case]
                if changed:
                    self.add_inverse(weight, covariances)
                    for j in range(n):
                        self.free[j] = free[order[j], case]
                    weight, failed = 0, self.decompose()
                    if failed >= 0:
                        break
                for j in range(n):
                    self.vector[j] = block[order[j], case]
                self.forward(self.vector, 1)
                self.backward(self.vector, 1)
                for j in range(n):
                    block[order[j], case] = self.vector[j]
                log_dets[case] = self.log_det
                weight += 0 if covariances is None else weights[case]
            self.add_inverse(weight, covariances)
        return failed

    # The factor

    cdef Py_ssize_t decompose(self) except -2 nogil:
        cdef Py_ssize_t j, failed
        memset(self.values, 0, self.at.size * sizeof(double))
        failed = self.rotate_root() if self.rotates else self.eliminate()
        if failed >= 0:
            return self.at.order[failed]
        self.log_det = 0
        for j in range(self.at.n):
            if self.free[j]:
                self.log_det += 2 * log(self.values[self.at.diagonal[j]])
        return -1

    cdef Py_ssize_t eliminate(self) except -2 nogil:
        cdef Py_ssize_t j, edge, panel, failed, n = self.at.n
        for j in range(n):
            self.values[self.at.diagonal[j]] = self.entries[self.at.order[j]] if self.free[j] else 1
        for edge in range(self.at.slots.shape[0]):
            if self.free[self.at.ends[edge, 0]] & self.free[self.at.ends[edge, 1]]:
                self.values[self.at.slots[edge]] = self.entries[n + edge]
        for panel in range(self.at.n_panels):
            if self.deserves_blas(panel):
                failed = self.eliminate_panel(panel)
                if failed >= 0:
                    return failed
                continue
            for j in range(self.at.first[panel], self.at.first[panel + 1]):
                if self.free[j] and not self.eliminate_column(j):
                    return j
        return -1

    cdef inline bint is_pivot(self, Py_ssize_t j, double pivot) noexcept nogil:
        """Whether the pivot is positive by more than rounding error."""
        return pivot > (self.at.n + 64) * DBL_EPSILON * abs(self.entries[self.at.order[j]])

    cdef inline bint eliminate_column(self, Py_ssize_t j) noexcept nogil:
        cdef Column column = self.column(j)
        cdef double* below = self.vector
        cdef double* target
        cdef Py_ssize_t a, b, count
        if not self.is_pivot(j, column.values[0]):
            return False
        column.values[0] = sqrt(column.values[0])
        count = self.choose_free(column, 1)
        for a in range(count):
            column.values[self.places[a]] /= column.values[0]
            below[a] = column.values[self.places[a]]
        for a in range(count):
            target = self.locate(a, count)
            for b in range(a, count):
                target[self.found[b]] -= below[a] * below[b]
        return True

    cdef Py_ssize_t eliminate_panel(self, Py_ssize_t panel) noexcept nogil:
        cdef Py_ssize_t a, b, count, first = self.at.first[panel]
        cdef Column top = self.column(first)
        cdef int width = self.at.first[panel + 1] - first, height = top.length, info
        cdef int rest = height - width
        cdef double* below = top.values + width
        cdef double* update = self.square
        cdef double* target
        cdef double* source
        dpotrf("L", &width, top.values, &height, &info)
        if info:
            return first + info - 1
        for a in range(width):
            if self.free[first + a]:
                if not self.is_pivot(first + a, top.values[a * (height + 1)] ** 2):
                    return first + a
        if not rest:
            return -1
        dtrsm("R", "L", "T", "N", &rest, &width, &ONE, top.values, &height, below, &height)
        if rest <= LARGEST_SYRK:
            dsyrk("L", "N", &rest, &width, &ONE, below, &height, &ZERO, update, &rest)
        else:
            dgemm(
                "N", "T", &rest, &rest, &width, &ONE, below, &height, below, &height,
                &ZERO, update, &rest,
            )
        count = self.choose_free(top, width)
        for a in range(count):
            target = self.locate(a, count)
            source = update + (self.places[a] - width) * <Py_ssize_t>rest
            for b in range(a, count):
                target[self.found[b]] -= source[self.places[b] - width]
        return -1

    cdef Py_ssize_t rotate_root(self) except -2 nogil:
        """George and Heath's QR: each row of the root is rotated into the factor, and vanishes."""
        cdef double* row = self.vector
        cdef Py_ssize_t i, j, place, n = self.at.n
        memset(row, 0, n * sizeof(double))
        for i in range(self.root_starts.shape[0] - 1):
            j = n
            for place in range(self.root_starts[i], self.root_starts[i + 1]):
                if self.free[self.root_columns[place]] and self.root_values[place] != 0:
                    row[self.root_columns[place]] = self.root_values[place]
                    j = min(j, self.root_columns[place])
            while j < n:
                j = self.rotate(self.column(j), row)
        for j in range(n):
            if not self.free[j]:
                self.values[self.at.diagonal[j]] = 1
            elif not self.values[self.at.diagonal[j]] > 0:
                return j
        return -1

    cdef inline Py_ssize_t rotate(self, Column column, double* row) except -1 nogil:
        """Clear the row's first entry, and return the index of its next."""
        cdef double length = hypot(column.values[0], row[column.rows[0]]), kept, given
        cdef double cosine = column.values[0] / length, sine = row[column.rows[0]] / length
        cdef Py_ssize_t a, following = self.at.n
        column.values[0], row[column.rows[0]] = length, 0
        for a in range(column.length - 1, 0, -1):
            kept, given = column.values[a], row[column.rows[a]]
            column.values[a], given = cosine * kept + sine * given, cosine * given - sine * kept
            row[column.rows[a]] = given
            following = column.rows[a] if given != 0 else following
        heed_signals(&self.work, 6 * column.length)
        return following

    # Substitution, on `cases` numbers for each variable

    cdef inline void forward(self, double* x, Py_ssize_t cases) noexcept nogil:
        cdef Py_ssize_t j, a, case
        cdef Column column
        for j in range(self.at.n):
            if self.free[j]:
                column = self.column(j)
                for case in range(cases):
                    x[j * cases + case] /= column.values[0]
                for a in range(1, column.length):
                    subtract(x + column.rows[a] * cases, column.values[a], x + j * cases, cases)

    cdef inline void backward(self, double* x, Py_ssize_t cases) noexcept nogil:
        cdef Py_ssize_t j, a, case
        cdef Column column
        for j in reversed(range(self.at.n)):
            if not self.free[j]:
                memset(x + j * cases, 0, cases * sizeof(double))
                continue
            column = self.column(j)
            for a in range(1, column.length):
                subtract(x + j * cases, column.values[a], x + column.rows[a] * cases, cases)
            for case in range(cases):
                x[j * cases + case] /= column.values[0]

    # The inverse

    cdef int add_inverse(self, double weight, double[::1] total) except -1 nogil:
        cdef Py_ssize_t j, edge, panel, n = self.at.n
        if not weight:
            return 0
        for panel in reversed(range(self.at.n_panels)):
            if self.deserves_blas(panel):
                self.invert_panel(panel)
                continue
            for j in reversed(range(self.at.first[panel], self.at.first[panel + 1])):
                if self.free[j]:
                    self.invert_column(self.column(j))
        for j in range(n):
            total[self.at.order[j]] += weight * self.free[j] * self.values[self.at.diagonal[j]]
        for edge in range(self.at.slots.shape[0]):
            total[n + edge] += weight * self.values[self.at.slots[edge]]
        return 0

    cdef inline void invert_column(self, Column column) noexcept nogil:
        """One step of Takahashi's recursion, given the covariances of the later variables."""
        cdef Py_ssize_t a, b, count = self.choose_free(column, 1)
        cdef double* slopes = self.vector
        cdef double* across = slopes + count
        cdef double* known
        cdef double total, variance = 1 / column.values[0] ** 2
        for a in range(count):
            slopes[a], across[a] = -column.values[self.places[a]] / column.values[0], 0
        for a in range(count):
            known = self.locate(a, count)
            total = across[a] + known[self.found[a]] * slopes[a]
            for b in range(a + 1, count):
                total += known[self.found[b]] * slopes[b]
                across[b] += known[self.found[b]] * slopes[a]
            column.values[self.places[a]] = total
            variance += total * slopes[a]
        column.values[0] = variance

    cdef void invert_panel(self, Py_ssize_t panel) noexcept nogil:
        cdef Py_ssize_t a, b, count, first = self.at.first[panel]
        cdef Column top = self.column(first)
        cdef int width = self.at.first[panel + 1] - first, height = top.length, info
        cdef int rest = height - width
        cdef double* below = top.values + width
        cdef double* known = self.square
        cdef double* slopes = known + <Py_ssize_t>rest * rest
        cdef double* source
        cdef double* target
        if rest:
            count = self.choose_free(top, width)
            if count < rest:
                memset(known, 0, sizeof(double) * rest * rest)
            for a in range(count):
                source = self.locate(a, count)
                target = known + (self.places[a] - width) * <Py_ssize_t>rest
                for b in range(a, count):
                    target[self.places[b] - width] = source[self.found[b]]
            for a in range(width):
                memcpy(slopes + a * rest, below + a * height, rest * sizeof(double))
            dtrsm("R", "L", "N", "N", &rest, &width, &MINUS_ONE, top.values, &height, slopes, &rest)
            dsymm("L", "L", &rest, &width, &ONE, known, &rest, slopes, &rest, &ZERO, below, &height)
        dpotri("L", &width, top.values, &height, &info)
        if rest:
            dgemm(
                "T", "N", &width, &width, &rest, &ONE, slopes, &rest, below, &height,
                &ONE, top.values, &height,
            )

    # Finding entries

    cdef inline Column column(self, Py_ssize_t j) noexcept nogil:
        cdef Py_ssize_t panel = self.at.panel[j]
        cdef Py_ssize_t start = self.at.row_starts[panel] + j - self.at.first[panel]
        cdef Column column
        column.values, column.rows = &self.values[self.at.diagonal[j]], &self.at.rows[start]
        column.length = self.at.row_starts[panel + 1] - start
        return column

    cdef inline Py_ssize_t choose_free(self, Column column, Py_ssize_t start) noexcept nogil:
        """Put its free rows from `start` down in `others`, and their places in `places`."""
        cdef Py_ssize_t a, count = 0
        for a in range(start, column.length):
            self.others[count], self.places[count] = column.rows[a], a
            count += self.free[column.rows[a]]
        return count

    cdef inline double* locate(self, Py_ssize_t a, Py_ssize_t count) noexcept nogil:
        """The column of `others[a]`, which has row `others[b]` at `found[b]`. Ask in order."""
        cdef Py_ssize_t b, step, j = self.others[a], panel = self.at.panel[j]
        cdef Py_ssize_t place = j - self.at.first[panel], start = self.at.row_starts[panel]
        cdef Py_ssize_t length = self.at.row_starts[panel + 1] - start
        cdef const int32_t* rows = &self.at.rows[start]
        if a == 0 or self.at.panel[self.others[a - 1]] != panel:
            for b in range(a, count):
                while rows[place] != self.others[b]:
                    step = 1
                    while place + 2 * step < length and rows[place + 2 * step] <= self.others[b]:
                        step *= 2
                    place += step
                self.found[b] = place
                place += 1
        return &self.values[self.at.base[j]]

    cdef inline bint deserves_blas(self, Py_ssize_t panel) except -1 nogil:
        cdef Py_ssize_t j, n_free = 0, width = self.at.first[panel + 1] - self.at.first[panel]
        cdef double height = self.at.row_starts[panel + 1] - self.at.row_starts[panel]
        cdef double work
        for j in range(self.at.first[panel], self.at.first[panel + 1]):
            n_free += self.free[j]
        work = n_free * height * height
        heed_signals(&self.work, <Py_ssize_t>work)
        return n_free > 2 and 3 * n_free > width and work > 2000


cdef inline void subtract(
    double* target, double factor, const double* source, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        target[i] -= factor * source[i]
