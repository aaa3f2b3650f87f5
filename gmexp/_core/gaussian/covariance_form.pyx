"""Kalman steps on means and covariances: vectorised, and stopped where they would lose digits.

`step_matrices.pxd` compiles a step to `u = F x + M (d + noise)`, with *readings* of `h.u` that are
taken one at a time. Going back, `r` and `N` are the gradient and curvature of the later rows'
log-likelihood in the filtered mean, so that the smoothed moments are `mean + P r` and
`V = P - P N P` with no inverse (Durbin and Koopman 2012, section 6.4). Once `P` or `N` has
converged under one pattern of readings, it is left as it is.

For the way back, each step pushes on a stack its *gains*, unless they are the last step's: each
reading's precision and gain, and the wanted rows of `P`. Then it pushes each reading's error, the
wanted means, and the place of its gains.
"""

cimport cython
from libc.math cimport M_PI, NAN, fabs, isnan, log

import numpy as np

from gmexp._core.gaussian.equations cimport Equations
from gmexp._core.gaussian.step_matrices cimport find_shift, known_part, take_pattern
from gmexp._core.gaussian.tiles cimport (
    add, are_close, combine, copy, dot, dot_squares, multiply, scale, subtract_outer,
    subtract_outers,
)
from gmexp._core.rows cimport fill
from gmexp._core.simd cimport inline_double, inline_void, simd_void
from gmexp._core.vectors cimport duo, has_octets, octet, prefetch, quad, vector

cdef double CONVERGED = 1e-14  # the relative change in one step
cdef double CARRIED = 1 / 32.0  # the share of a step's rounding that counts against the next
cdef double WIDEST = 1e100  # of a variance or a precision


@cython.final
cdef class CovarianceForm:
    """For each slot, `positions` has its place in `u`, and `sources` a lag's place in `x`; or -1.

    `moves` has the equations of the other slots, parents first. An equation's observed inputs are
    `inputs[input_starts[e]:input_starts[e + 1]]`, as places in the step's `columns`.
    """

    def __init__(self, Equations step, positions, sources, moves, readings, inputs, input_starts):
        cdef Py_ssize_t j, e, slot
        self.positions, self.sources, self.moves = positions, sources, moves
        self.inputs, self.input_starts, self.n_readings = inputs, input_starts, len(readings)
        for j in range(step.n_slots):
            self.n += self.sources[j] >= 0
            self.size += self.positions[j] >= 0
        for j in range(self.moves.shape[0]):
            e = self.moves[j]
            self.has_inputs |= self.input_starts[e + 1] > self.input_starts[e]
        self.lanes = 2 if self.size <= 2 else 8 if self.size > 4 and has_octets() else 4
        self.width, self.head = padded(self, self.size), padded(self, self.n_readings)
        allocate(self)
        for j in range(self.n_readings):
            e = readings[j]
            slot = step.slots[step.starts[e + 1] - 1]
            self.readings[j].equation = e
            self.readings[j].column = step.columns[step.starts[e + 1] - 1]
            self.readings[j].position = self.positions[slot] if slot >= 0 else -1

    def room(self, Py_ssize_t n_wanted, bint has_sums):
        """The most numbers that one step pushes on the stack."""
        count = self.n_readings + n_wanted + self.size * has_sums
        return count * self.width + self.head + padded(self, count + 1) + 8

    cdef Py_ssize_t filter(
        self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out, double* stack
    ) noexcept nogil:
        """Go on from `mean` and `covariance`. Return `end`, or the row that would lose digits."""
        self.stack = self.top = aligned(stack)
        fill(self.scales, 0, self.width)
        run(self, step, first, end, out, True)
        return self.row

    cdef Py_ssize_t smooth(
        self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out
    ) noexcept nogil:
        """Go back over the filtered rows. Return `first - 1`, or the row that would lose digits."""
        fill(self.score, 0, self.width)
        fill(self.information, 0, self.width * self.width)
        run(self, step, first, end, out, False)
        return self.row

    cdef bint smooth_start(self) noexcept nogil:
        """After `smooth`, and with the filter's start put back: `mean` and `smoothed` there."""
        cdef Py_ssize_t i
        for i in range(self.n):
            self.mean[i] += dot(<duo*>self.score, self.covariance + i * self.width, self.width)
        return smooth_covariance(self, <duo*>self.covariance, self.n, self.width) > 0


cdef inline Py_ssize_t padded(CovarianceForm self, Py_ssize_t count) noexcept nogil:
    return (count + self.lanes - 1) & -self.lanes


cdef inline double* aligned(double* address) noexcept nogil:
    return address + (-<size_t>address & 63) // 8


cdef allocate(CovarianceForm self):
    """One block of zeros, in which each row starts on a vector's boundary."""
    cdef Py_ssize_t width = self.width, square = width * width, m = self.n_readings
    cdef Py_ssize_t count = 10 * square + (7 + 2 * m) * width + self.head
    cdef double[::1] memory = np.zeros(
        8 + count + self.moves.shape[0] + m * (sizeof(Reading) // 8 + 1)
    )
    cdef double* at = aligned(&memory[0])
    self.memory = memory
    self.transition, self.transposed, self.squares = at, at + square, at + 2 * square
    self.mixing, self.noise, self.covariance = at + 3 * square, at + 4 * square, at + 5 * square
    self.information, self.smoothed = at + 6 * square, at + 7 * square
    self.last, self.work, self.shift = at + 8 * square, at + 9 * square, at + 10 * square
    self.mean, self.scales = self.shift + width, self.shift + 2 * width
    self.score, self.spare = self.shift + 3 * width, self.shift + 4 * width
    self.variances, self.floors = self.shift + 5 * width, self.shift + 6 * width
    self.loadings = self.shift + 7 * width  # and after them, a filter's gains
    self.compiled = <const double**>(at + count)
    self.readings = <Reading*>(at + count + self.moves.shape[0])


cdef simd_void run(
    CovarianceForm self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out, bint forwards
) noexcept nogil:
    """Rows of one vector have their own copies of the loops, in which the width is a constant."""
    if self.lanes == 2:
        run_in(self, step, first, end, out, forwards, <duo*>NULL, 2)
    elif self.lanes == 4:
        run_in(self, step, first, end, out, forwards, <quad*>NULL, self.width)
    elif self.width == 8:
        run_in(self, step, first, end, out, forwards, <octet*>NULL, 8)
    else:
        run_in(self, step, first, end, out, forwards, <octet*>NULL, self.width)


cdef inline inline_void run_in(
    CovarianceForm self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out, bint forwards,
    vector* kind, Py_ssize_t width,
) noexcept nogil:
    if forwards:
        go_forwards(self, step, first, end, out, kind, width)
    else:
        go_back(self, step, first, end, out, kind, width)


cdef inline inline_void go_forwards(
    CovarianceForm self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out, vector* kind,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t row, k, at, m = self.n_readings, count = n_kept(self, out)
    cdef double* gains = self.loadings + m * width
    cdef double* own
    cdef double constant = 0
    cdef bint is_repeat, is_steady = False
    for row in range(first, end):
        self.row = row
        is_repeat = take_pattern(self, step, row) and row > first
        if not (is_repeat and is_steady):
            if is_repeat:
                copy(<vector*>self.last, self.covariance, self.n * width)
            if self.stack:
                gains, self.top = self.top, self.top + self.head + (m + count) * width
            constant = advance_covariance(self, <vector*>gains, width)
            if isnan(constant):
                return
            is_steady = is_repeat and are_close(
                self.covariance, self.last, self.floors, self.n, width, CONVERGED
            )
            for k in range(count if self.stack else 0):
                at = kept_position(self, out, k)
                own = gains + self.head + (m + k) * width
                copy(<vector*>own, self.covariance + at * width, width)
        out.logs[row] = constant - advance_mean(self, step, row, <vector*>gains, width) / 2
        out.atoms[row] = 0
        for k in range(out.n_wanted if not self.stack else 0):
            at = self.positions[out.wanted[k]]
            out.moments[2 * row * out.n_wanted + k] = self.mean[at]
            out.moments[(2 * row + 1) * out.n_wanted + k] = max(self.covariance[at * width + at], 0)
        if self.stack:
            for k in range(count):
                self.top[m + k] = self.mean[kept_position(self, out, k)]
            self.top[m + count] = gains - self.stack
            self.top += padded(self, m + count + 1)
    self.row = end


cdef inline inline_double advance_covariance(
    CovarianceForm self, vector* gains, Py_ssize_t width
) noexcept nogil:
    """Write the gains. Return the log density's constant, or NaN if digits were lost."""
    cdef Py_ssize_t i, j, size = self.size
    cdef double* P = self.covariance
    cdef double* precisions = <double*>gains
    cdef double* gain
    cdef double* h
    cdef double variance, precision, product = 1, logs = 0
    for i in range(self.n):
        self.spare[i] = fabs(P[i * width + i]) + self.floors[i] + CARRIED * self.scales[i]
    combine(<vector*>self.scales, self.spare, self.squares, self.n, width)
    multiply(<vector*>self.work, P, self.transposed, self.n, self.n, width, False)
    multiply(<vector*>P, self.transposed, self.work, self.n, size, width, True)
    add(<vector*>P, 1, self.noise, size * width)
    add(<vector*>self.scales, 1, self.variances, width)
    for j in range(self.n_readings):
        precisions[j] = 0
        if not self.readings[j].is_active:
            continue
        h, gain = self.loadings + j * width, precisions + self.head + j * width
        combine(<vector*>self.spare, h, P, size, width)
        variance = dot(<vector*>self.spare, h, width) + self.readings[j].noise
        if not (
            1 / WIDEST < variance < WIDEST
            and variance * MOST_LOST > dot_squares(<vector*>h, self.scales, width)
        ):
            return NAN
        precisions[j] = precision = 1 / variance
        scale(<vector*>gain, precision, self.spare, width)
        subtract_outer(<vector*>P, self.spare, gain, width)
        product *= 2 * M_PI * variance
        if not 1 / WIDEST < product < WIDEST:
            logs, product = logs + log(product), 1
        if self.readings[j].position >= 0:
            forget(self, self.readings[j].position)
    for i in range(size):
        variance = P[i * width + i] + self.floors[i]
        if not (variance < WIDEST and variance * MOST_LOST >= self.scales[i]):
            return NAN
    return -(logs + log(product)) / 2


cdef inline void forget(CovarianceForm self, Py_ssize_t position) noexcept nogil:
    """An observed slot's covariances are exactly 0."""
    cdef Py_ssize_t i
    self.scales[position] = 0
    for i in range(self.size):
        self.covariance[i * self.width + position] = self.covariance[position * self.width + i] = 0


cdef inline inline_double advance_mean(
    CovarianceForm self, Equations step, Py_ssize_t row, vector* gains, Py_ssize_t width
) noexcept nogil:
    """Return the sum of the readings' squared standard errors."""
    cdef Py_ssize_t j, m = self.n_readings
    cdef double* precisions = <double*>gains
    cdef double value, error, squares = 0
    cdef Reading* reading
    if self.has_inputs:
        find_shift(self, step, row)
    combine(<vector*>self.spare, self.mean, self.transposed, self.n, width)
    copy(<vector*>self.mean, self.spare, width)
    add(<vector*>self.mean, 1, self.shift, width)
    for j in range(m):
        reading = self.readings + j
        if not reading.is_active:
            continue
        error = value = step.values[row, reading.column]
        if reading.position < 0:
            error -= known_part(self, step, row, reading.equation, reading.parameters)
        error -= dot(<vector*>self.mean, self.loadings + j * width, width)
        add(<vector*>self.mean, error, precisions + self.head + j * width, width)
        squares += error * error * precisions[j]
        if reading.position >= 0:
            self.mean[reading.position] = value
        if self.stack:
            self.top[j] = error
    return squares


cdef inline inline_void go_back(
    CovarianceForm self, Equations step, Py_ssize_t first, Py_ssize_t end, Pass* out, vector* kind,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t row, k, m = self.n_readings, count = n_kept(self, out)
    cdef double* gains
    cdef double* errors
    cdef double* rows
    cdef double* found
    cdef double weight = 0  # of the rows whose covariances are still to be added to the sums
    cdef bint is_repeat, is_steady = False
    for row in range(end - 1, first - 1, -1):
        self.row, errors = row, self.top - padded(self, m + count + 1)
        gains = self.stack + <Py_ssize_t>errors[m + count]
        rows = gains + self.head + m * width
        is_repeat = rows + count * width != errors
        self.top = errors if is_repeat else gains
        for k in range(min(errors - gains, gains - self.stack) // 8 if not is_repeat else 0):
            prefetch(gains - 8 * k)  # the step before, which has long left the cache
        for k in range(count):
            errors[m + k] += dot(<vector*>self.score, rows + k * width, width)
        for k in range(out.n_wanted):
            found = out.moments + 2 * row * out.n_wanted + k
            found[0] = errors[m + k]
            found[out.n_wanted] = found[3 * out.n_wanted] if is_steady else smooth_variance(
                self, <vector*>(rows + k * width), self.positions[out.wanted[k]], width
            )
            if isnan(found[out.n_wanted]):
                return
        if not is_steady:
            take_pattern(self, step, row)
            rows += out.n_wanted * width
            if out.sums and not smooth_covariance(self, <vector*>rows, self.size, width):
                return
            if is_repeat:
                copy(<vector*>self.last, self.information, self.n * width)
            recede_information(self, <vector*>gains, width)
        is_steady = is_repeat and (
            is_steady or are_close(self.information, self.last, NULL, self.n, width, CONVERGED)
        )
        recede_score(self, <vector*>gains, errors, width)
        if out.sums:
            weight += out.weights[row]
            add_to_sums(self, step, row, out, errors + m + out.n_wanted, 0 if is_steady else weight)
            weight *= is_steady
    self.row = first - 1


cdef inline inline_double smooth_variance(
    CovarianceForm self, vector* row, Py_ssize_t position, Py_ssize_t width
) noexcept nogil:
    """One entry of V's diagonal, from its row of P; NaN if digits were lost."""
    cdef Py_ssize_t i
    cdef double* own = <double*>row
    cdef double variance, size = own[position]
    combine(<vector*>self.spare, own, self.information, self.n, width)
    variance = size - dot(row, self.spare, width)
    for i in range(self.n):
        size += own[i] * own[i] * self.information[i * width + i]
    return max(variance, 0) if (variance + self.floors[position]) * MOST_LOST >= size else NAN


cdef inline inline_double smooth_covariance(
    CovarianceForm self, vector* filtered, Py_ssize_t size, Py_ssize_t width
) noexcept nogil:
    """Write V. Return 0 if digits were lost."""
    cdef Py_ssize_t i
    cdef double* P = <double*>filtered
    cdef double* own
    multiply(<vector*>self.work, self.information, P, self.n, self.n, width, False)
    multiply(<vector*>self.smoothed, P, self.work, self.n, size, width, True)
    for i in range(width):
        self.spare[i] = self.information[i * width + i]
    for i in range(size):
        own = self.smoothed + i * width
        scale(<vector*>own, -1, own, width)
        add(<vector*>own, 1, P + i * width, width)
        if not (own[i] + self.floors[i]) * MOST_LOST >= (
            P[i * width + i] + dot_squares(<vector*>(P + i * width), self.spare, width)
        ):
            return 0
    return 1


cdef inline inline_void recede_information(
    CovarianceForm self, vector* gains, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j, m = self.n_readings, size = self.size
    cdef double* N = self.information
    cdef double* precisions = <double*>gains
    cdef double* gain
    cdef double* h
    cdef double both
    for j in range(m - 1, -1, -1):
        if precisions[j]:
            h, gain = self.loadings + j * width, precisions + self.head + j * width
            combine(<vector*>self.spare, gain, N, size, width)
            both = dot(<vector*>self.spare, gain, width) + precisions[j]
            add(<vector*>self.spare, -both / 2, h, width)
            subtract_outers(<vector*>N, h, self.spare, width)
    multiply(<vector*>self.work, N, self.transition, size, size, width, False)
    multiply(<vector*>N, self.transition, self.work, size, size, width, True)


cdef inline inline_void recede_score(
    CovarianceForm self, vector* gains, const double* errors, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j, m = self.n_readings
    cdef double* precisions = <double*>gains
    cdef double pull
    for j in range(m - 1, -1, -1):
        if precisions[j]:
            pull = errors[j] * precisions[j]
            pull -= dot(<vector*>self.score, precisions + self.head + j * width, width)
            add(<vector*>self.score, pull, self.loadings + j * width, width)
    combine(<vector*>self.spare, self.score, self.transition, self.size, width)
    copy(<vector*>self.score, self.spare, width)


cdef void add_to_sums(
    CovarianceForm self, Equations step, Py_ssize_t row, Pass* out, const double* means,
    double weight,
) noexcept nogil:
    """Add the row's means, and V with this weight."""
    cdef Py_ssize_t a, b
    cdef double* own
    for a in range(step.n_slots):
        step.means[a] = means[self.positions[a]]
    for a in range(step.n_slots if weight else 0):
        own = self.smoothed + self.positions[a] * self.width
        step.variances[a] = max(own[self.positions[a]], 0)
        for b in range(a + 1, step.n_slots):
            step.covariances[step.link_starts[a] + b - a - 1] = own[self.positions[b]]
    step.add_cases(row, 0, 1, out.weights[row], weight, out.places, out.sums)


cdef inline Py_ssize_t n_kept(CovarianceForm self, Pass* out) noexcept nogil:
    """The wanted slots are kept for the way back, and then for sums the whole of `u`."""
    return out.n_wanted + (self.size if out.sums else 0)


cdef inline Py_ssize_t kept_position(CovarianceForm self, Pass* out, Py_ssize_t k) noexcept nogil:
    return self.positions[out.wanted[k]] if k < out.n_wanted else k - out.n_wanted
