"""One step's equations, compiled to the matrices on which a `CovarianceForm` runs.

They are `u = F x + M (d + noise)`. There `x` is the last state, `u` is the new state and then any
other slots that are needed, and `d` has the intercepts and observed inputs. Each observed node is
a *reading* of `h.u`. The row's labels pick the parameters, so only what they change is compiled.
"""

from libc.math cimport isnan

from gmexp._core.gaussian.covariance_form cimport CovarianceForm, Reading
from gmexp._core.gaussian.equations cimport Equations
from gmexp._core.gaussian.tiles cimport combine
from gmexp._core.rows cimport add_scaled, fill
from gmexp._core.vectors cimport duo


cdef inline bint take_pattern(CovarianceForm form, Equations step, Py_ssize_t row) noexcept nogil:
    """Compile what the row's labels change, and mark its readings. Return whether nothing did."""
    cdef Py_ssize_t j
    cdef const double* own
    cdef Reading* reading
    cdef bint is_active, is_same = True
    for j in range(form.moves.shape[0]):
        own = parameters_of(step, row, form.moves[j])
        is_same &= own == form.compiled[j]
        form.compiled[j] = own
    if not (is_same and form.is_compiled):
        compile_moves(form, step, row)
    for j in range(form.n_readings):
        reading = form.readings + j
        own = parameters_of(step, row, reading.equation)
        is_active = own != NULL and not isnan(step.values[row, reading.column])
        is_same &= is_active == reading.is_active
        reading.is_active = is_active
        if is_active and own != reading.parameters:
            is_same, reading.parameters = False, own
            compile_reading(form, step, j)
    return is_same


cdef inline const double* parameters_of(
    Equations step, Py_ssize_t row, Py_ssize_t e
) noexcept nogil:
    """NULL if the row leaves this equation out."""
    cdef Py_ssize_t base = step.bases[row, e], count = step.starts[e + 1] - step.starts[e] + 1
    return &step.parameters[step.firsts[e] + base * count] if base >= 0 else NULL


cdef inline void compile_reading(CovarianceForm form, Equations step, Py_ssize_t j) noexcept nogil:
    cdef Reading* reading = form.readings + j
    cdef Py_ssize_t i, first = step.starts[reading.equation]
    cdef Py_ssize_t count = step.starts[reading.equation + 1] - first
    cdef double* h = form.loadings + j * form.width
    if reading.position >= 0 or reading.parameters[count] == 0:
        form.has_exact_reading = True
        form.has_zero_noise |= reading.parameters[count] == 0
        find_floors(form)
    if reading.position >= 0:  # its equation is a move, and the slot itself is read with no noise
        h[reading.position] = 1
        return
    reading.noise = reading.parameters[count]
    for i in range(count - 1):
        if step.slots[first + i] >= 0:
            h[form.positions[step.slots[first + i]]] = reading.parameters[1 + i]


cdef inline void compile_moves(CovarianceForm form, Equations step, Py_ssize_t row) noexcept nogil:
    """Substitute each node's parents in its equation. One that is left out stays at 0."""
    cdef Py_ssize_t width = form.width, i, j, at, first, count, slot
    cdef double* F = form.transition
    cdef double* M = form.work
    cdef const double* own
    fill(F, 0, width * width)
    fill(M, 0, width * width)
    fill(form.spare, 0, width)
    for slot in range(step.n_slots):
        if form.sources[slot] >= 0 and form.positions[slot] >= 0:
            F[form.positions[slot] * width + form.sources[slot]] = 1
    for j in range(form.moves.shape[0]):
        own, first = form.compiled[j], step.starts[form.moves[j]]
        if not own:
            continue
        count = step.starts[form.moves[j] + 1] - first
        at = form.positions[step.slots[first + count - 1]]
        M[at * width + at], form.spare[at] = 1, own[count]
        form.has_zero_noise |= own[count] == 0
        for i in range(count - 1):
            slot = step.slots[first + i]
            if slot >= 0 and form.sources[slot] >= 0:
                F[at * width + form.sources[slot]] += own[1 + i]
            elif slot >= 0:
                add_scaled(F + at * width, own[1 + i], F + form.positions[slot] * width, width)
                add_scaled(M + at * width, own[1 + i], M + form.positions[slot] * width, width)
    for i in range(width):
        for j in range(width):
            form.transposed[j * width + i] = F[i * width + j]
            form.squares[j * width + i] = F[i * width + j] * F[i * width + j]
            form.mixing[j * width + i] = M[i * width + j]
    fill(form.noise, 0, width * width)
    for i in range(form.size):
        for j in range(form.size):
            if M[i * width + j]:
                add_scaled(
                    form.noise + i * width, M[i * width + j] * form.spare[j],
                    form.mixing + j * width, width,
                )
        form.variances[i] = form.noise[i * width + i]
    form.is_compiled = True
    find_shift(form, step, row)
    find_floors(form)


cdef inline void find_floors(CovarianceForm form) noexcept nogil:
    """With noises of 0, as in an ARMA model, exact readings may rightly take a variance to 0.

    Its error is then judged against the variance that the noise first brings to its slot.
    """
    cdef Py_ssize_t i, k, width = form.width
    cdef bint has_grown = form.has_exact_reading and form.has_zero_noise
    fill(form.floors, 0, width)
    add_scaled(form.floors, has_grown, form.variances, width)
    for k in range(form.size):
        if not has_grown:
            return
        combine(<duo*>form.spare, form.floors, form.squares, form.n, width)
        has_grown = False
        for i in range(form.size):
            if form.spare[i] and not (k and form.floors[i]):
                form.floors[i], has_grown = form.floors[i] + form.spare[i], True


cdef inline void find_shift(CovarianceForm form, Equations step, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t j, e, at
    cdef double known
    fill(form.shift, 0, form.width)
    for j in range(form.moves.shape[0]):
        if form.compiled[j]:
            e = form.moves[j]
            at = form.positions[step.slots[step.starts[e + 1] - 1]]
            known = known_part(form, step, row, e, form.compiled[j])
            add_scaled(form.shift, known, form.mixing + at * form.width, form.width)


cdef inline double known_part(
    CovarianceForm form, Equations step, Py_ssize_t row, Py_ssize_t e, const double* own
) noexcept nogil:
    """An equation's intercept, and the terms of its inputs that have no slot."""
    cdef Py_ssize_t i, at
    cdef double found = own[0]
    for i in range(form.input_starts[e], form.input_starts[e + 1]):
        at = form.inputs[i]
        found += own[1 + at - step.starts[e]] * step.values[row, step.columns[at]]
    return found
