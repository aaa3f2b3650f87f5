"""Assignments from a junction tree's upward messages: the best, or random draws.

`space` has its tables loaded, and the evidence is as it takes it.
"""

from libc.math cimport INFINITY, exp
from libc.stdint cimport int32_t, uint64_t

from .junction cimport Propagator
from gmexp._core.logs cimport best_of
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport uniform
from .sweep cimport MAX_AXES, MAX_SUM, Operand


def max_product(
    Propagator space,
    const int32_t[:, ::1] evidence,
    Py_ssize_t lanes,
    double[::1] log_mass,
    int32_t[:, ::1] states,
):
    """Write each row's most probable assignment, and its unnormalised log-probability."""
    cdef Py_ssize_t lane, row = 0
    space.evidence = evidence
    with nogil:
        while row < log_mass.shape[0]:
            space.observe(row, min(lanes, log_mass.shape[0] - row))
            space.logs = True
            space.upward(MAX_SUM, space.root + 1)
            for lane in range(space.lanes):
                log_mass[row + lane] = space.log_mass[lane]
            decode(space, states, row, space.lanes, False, 0, space.root, NULL)
            row += space.lanes


def sample(
    Propagator space, const int32_t[:, ::1] evidence, uint64_t seed, int32_t[:, ::1] states
):
    """Independent draws given one row of evidence, whose log-partition is returned."""
    cdef Py_ssize_t row = 0, work = 0, count = states.shape[1]
    space.evidence = evidence
    with nogil:
        space.observe(0, 1)
        space.sum_upward(space.root + 1)
        while row < count and space.log_mass[0] > -INFINITY:
            decode(space, states, row, min(1024, count - row), True, seed, space.root, NULL)
            row += 1024
            heed_signals(&work, 1024 * 32 * space.root)
    return space.log_mass[0]


def complete(Propagator space, int32_t[:, ::1] states, Py_ssize_t n_buckets, double[::1] regrets):
    """After `max_product` on one row, give the first buckets their best states given the rest.

    Write what each of their other states would lose, with the buckets' states end to end.
    """
    with nogil:
        decode(space, states, 0, 1, False, 0, n_buckets, &regrets[0])


cdef int decode(
    Propagator space, int32_t[:, ::1] states, Py_ssize_t row, Py_ssize_t count, bint draw,
    uint64_t seed, Py_ssize_t n_buckets, double* regrets,
) except -1 nogil:
    """Assign the first buckets' variables from the top down, each given those above it."""
    cdef Py_ssize_t bucket, i, k, axis, state, card
    cdef double* scores = &space.spare[0]
    cdef const double* data
    cdef const Operand* operand
    cdef int32_t* chosen
    cdef const int32_t* above[MAX_AXES]
    for bucket in range(n_buckets if regrets != NULL else 0):
        regrets += space.cards[bucket]
    for bucket in range(n_buckets - 1, -1, -1):
        chosen, card = &states[space.variables[bucket], row], space.live[bucket]
        if regrets != NULL:
            regrets -= space.cards[bucket]
        if card == 1:
            for i in range(count):
                chosen[i] = space.first[bucket]
            continue
        space.enter(bucket)
        space.add_inputs(space.sweep, bucket)
        for axis in range(1, space.n_axes - (space.lanes > 1)):
            above[axis] = &states[space.variables[space.axis_buckets[axis]], row]
        for i in range(count):
            for state in range(card):
                scores[state] = 0 if space.logs else 1
            for k in range(space.sweep.n_operands):
                operand = &space.sweep.operands[k]
                data = operand.data
                if space.lanes > 1:
                    data += i * operand.strides[space.n_axes - 1]
                for axis in range(1, space.n_axes - (space.lanes > 1)):
                    data += above[axis][i] * operand.strides[axis]
                for state in range(card):
                    if space.logs:
                        scores[state] += data[state * operand.strides[0]]
                    else:
                        scores[state] *= data[state * operand.strides[0]]
            if draw:
                chosen[i] = pick(
                    scores, card, space.logs, uniform(seed, (row + i) * space.root + bucket)
                )
            else:
                chosen[i] = best_of(scores, card)
        if regrets != NULL:
            for state in range(card):
                if state != chosen[0]:
                    regrets[state] = scores[chosen[0]] - scores[state]
    return 0


cdef inline int32_t pick(double* scores, Py_ssize_t card, bint logs, double u) noexcept nogil:
    cdef double total = 0, peak = scores[best_of(scores, card)] if logs else 0
    cdef int32_t state, found = 0
    for state in range(card):
        total += exp(scores[state] - peak) if logs else scores[state]
        scores[state] = total
    for state in range(card - 1):
        found += scores[state] <= u * total
    return found
