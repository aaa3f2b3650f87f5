"""Forward-backward on several chains at once, one in each lane of a vector.

With few states, one chain cannot fill a vector, and each step waits for the last. So chains of
about one length run side by side, under the tests for underflow that `scaled` explains.

A long chain is cut into pieces, each of which starts on the last token of the one before. A
forward pass from each state gives a piece's transfer matrix, and those give the messages at the
cuts. Each piece is then a chain of its own, whose messages must end at those of its neighbours.
"""

cimport cython
from libc.math cimport INFINITY, M_LN2, exp2, fabs, log
from libc.stdint cimport int64_t
from libc.string cimport memcpy

import numpy as np

from .batch cimport Batch, Chain
from gmexp._core.rows cimport add_scaled, exponentiate, fill, peak, total
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport fast_exp, inline_void
from gmexp._core.vectors cimport across, duo, octet, prefetch, quad, vector


cdef extern from "chains/lanes.h" nogil:
    ctypedef void quad_void "GMEXP_QUAD_VOID"
    ctypedef void octet_void "GMEXP_OCTET_VOID"
    int count_lanes "GMEXP_LANES"()
    void if_less "GMEXP_IF_LESS"(...)  # out, a, b, x, y: out = x if a < b else y
    void exponent "GMEXP_EXPONENT"(...)  # out, x: out = floor(log2(x))
    void inverse_power "GMEXP_INVERSE_POWER"(...)  # out, x: out = 2**-floor(log2(x))

cdef double CEILING = 1e200
cdef double MILD = 1e-100
cdef double FAINT = 1e-130
cdef Py_ssize_t MOST_STATES = 32
cdef Py_ssize_t MOST_CUT = 4  # states, since transfer matrices cost a pass for each
cdef Py_ssize_t PIECE = 120  # edges
cdef Py_ssize_t ROOM = 1 << 12  # tokens times states in a lane
cdef double[8] ZEROS

cdef enum Pass:
    GATHER, FORWARD, BACKWARD, PAIRS


cdef struct Group:
    # Arrays are (tokens, states, lanes). Lanes come longest first, and are padded with zeros.
    Py_ssize_t states, lanes
    Chain chains[8]
    double shifts[8]  # taken from each lane's scores, after its first token
    double first_shifts[8]
    double powers[8]  # of two, taken from its forward messages
    double worth  # the sum of all the backward messages
    double faintest  # the least alpha + beta, if the table is harsh
    bint harsh  # whether a transition is below MILD
    double* table
    double* transposed
    double* evidence  # the backward pass multiplies beta in
    double* alpha
    double* lookup  # each row of scores as evidence and its shift, if tokens share a few; or NULL
    double* ends  # (lanes, states): beta at each lane's last token
    double* beta  # one row, and one to work in
    double* pairs  # (states, states, lanes)
    double* marginals


cdef inline inline_void load(vector* out, const double** rows, Py_ssize_t j) noexcept nogil:
    cdef Py_ssize_t k
    cdef vector found = (<vector*>ZEROS)[0]
    for k in range(<Py_ssize_t>sizeof(vector) // 8):
        (<double*>&found)[k] = rows[k][j]
    out[0] = found


cdef inline inline_void gather(Group* group, vector* row, Py_ssize_t states) noexcept nogil:
    cdef Py_ssize_t t, j, k, source, lanes = sizeof(vector) // 8, count = group.chains[0].length
    cdef const Chain* chains = group.chains
    cdef Py_ssize_t plain = 0 if chains[0].rows else chains[lanes - 1].length  # tokens to transpose
    cdef const double* lookup = group.lookup
    cdef const double* rows[8]
    cdef vector zero = (<vector*>ZEROS)[0], never = zero - INFINITY, shifts = zero, left = zero
    cdef vector shift
    for k in range(lanes):
        (<double*>&left)[k], rows[k] = chains[k].length, chains[k].unary
    for j in range(plain * states):
        prefetch(chains[j & (lanes - 1)].unary + j + 64)
        load(row + j, rows, j)
    for t in range(count):
        if lookup:
            for k in range(lanes):
                rows[k] = lookup + chains[k].rows[t * (t < chains[k].length)] * (states + 1)
            load(&shift, rows, states)
            for j in range(states):
                load(row + j, rows, j)
                if_less(row[j], zero, left, row[j], zero)
        else:
            if t >= plain:
                for k in range(lanes):
                    source = t * (t < chains[k].length)
                    source = chains[k].rows[source] if chains[0].rows else source
                    rows[k] = chains[k].unary + source * states
                for j in range(states):
                    load(row + j, rows, j)
            for k in range(lanes if chains[0].labels else 0):
                for j in range(states if t < chains[k].length and chains[k].labels[t] >= 0 else 0):
                    if j != chains[k].labels[t]:
                        (<double*>row)[j * lanes + k] = -INFINITY
            shift = row[0]
            for j in range(1, states):
                if_less(shift, shift, row[j], row[j], shift)
            if_less(shift, never, shift, shift, zero)
            for j in range(states):
                if_less(row[j], zero, left, row[j] - shift, never)
        if t:
            if_less(shifts, zero, left, shifts + shift, shifts)
        else:
            (<vector*>group.first_shifts)[0] = shift
        row, left = row + states, left - 1
    (<vector*>group.shifts)[0] = shifts
    if not lookup:
        exponentiate(group.evidence, count * states * lanes)


cdef inline inline_void move_some(
    vector* out, const vector* message, const double* table, Py_ssize_t states, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef vector sums[8]
    for j in range(count):
        sums[j] = table[j] * message[0]
    for i in range(1, states):
        for j in range(count):
            sums[j] = sums[j] + table[i * states + j] * message[i]
    for j in range(count):
        out[j] = sums[j]


cdef inline inline_void move(
    vector* out, const vector* message, const double* table, Py_ssize_t states
) noexcept nogil:
    """out = message @ table, in blocks that stay in registers. The last may overlap another."""
    cdef Py_ssize_t j, first
    if states <= 4:
        move_some(out, message, table, states, states)
        return
    for j in range(states // 8):
        move_some(out + 8 * j, message, table + 8 * j, states, 8)
    for j in range((states % 8 + 2) // 3):
        first = min(states // 8 * 8 + 3 * j, states - 3)
        move_some(out + first, message, table + first, states, 3)


cdef inline inline_void add_up(vector* out, const vector* row, Py_ssize_t states) noexcept nogil:
    cdef Py_ssize_t j
    out[0] = row[0]
    for j in range(1, states):
        out[0] = out[0] + row[j]


cdef inline inline_void forward(Group* group, vector* alpha, Py_ssize_t states) noexcept nogil:
    """Fill `alpha` from its first row.

    A step is scaled by a power of two, from the sum before it, which need not be waited for.
    """
    cdef Py_ssize_t _, j, lanes = sizeof(vector) // 8
    cdef vector* evidence = <vector*>group.evidence
    cdef const double* table = group.table
    cdef vector zero = (<vector*>ZEROS)[0], powers = zero, left = zero
    cdef vector mass, scale = zero, power = zero
    for j in range(lanes):
        (<double*>&left)[j] = group.chains[j].length
    for _ in range(group.chains[0].length - 1):
        add_up(&mass, alpha, states)
        inverse_power(scale, mass)
        exponent(power, mass)
        left = left - 1
        if_less(powers, zero, left, powers + power, powers)
        move(alpha + states, alpha, table, states)
        alpha, evidence = alpha + states, evidence + states
        for j in range(states):
            alpha[j] = alpha[j] * (evidence[j] * scale)
    (<vector*>group.powers)[0] = powers


cdef inline inline_void backward(Group* group, vector* beta, Py_ssize_t states) noexcept nogil:
    """Leaves `beta` at the first token."""
    cdef Py_ssize_t t, j, k, live = 0, lanes = sizeof(vector) // 8
    cdef double* marginals = group.marginals
    cdef double* out
    cdef vector* row
    cdef vector* alpha
    cdef vector* product = beta + states
    cdef vector worth = (<vector*>ZEROS)[0], scale = worth, mass
    cdef vector zero = worth, faintest = zero + INFINITY, least
    fill(<double*>beta, 0, states * lanes)
    for t in range(group.chains[0].length - 1, -1, -1):
        while live < lanes and group.chains[live].length > t:
            for j in range(states):
                (<double*>beta)[j * lanes + live] = group.ends[live * states + j]
            live += 1
        row, alpha = <vector*>group.evidence + t * states, <vector*>group.alpha + t * states
        add_up(&mass, alpha - states if t else alpha, states)
        inverse_power(scale, mass)
        add_up(&mass, beta, states)
        worth = worth + mass * scale
        if group.harsh:
            least = faintest
            for j in range(states):
                if_less(least, alpha[j] + beta[j], least, alpha[j] + beta[j], least)
            if_less(faintest, zero, mass, least, faintest)
        for j in range(states):
            product[j], row[j] = beta[j] * alpha[j], row[j] * scale * beta[j]
        if t:
            move(beta, row, group.transposed, states)
        for k in range(live if marginals else 0):
            out = marginals + (group.chains[k].first + t) * states
            for j in range(states):
                out[j] = (<double*>product)[j * lanes + k]
    group.worth += across(&worth)
    for k in range(lanes):
        group.faintest = min(group.faintest, (<double*>&faintest)[k])


cdef inline inline_void add_pairs(
    Group* group, vector* pairs, Py_ssize_t states, Py_ssize_t side
) noexcept nogil:
    """pairs += outer(alpha, evidence * beta), in square tiles that may read past a row's end."""
    cdef Py_ssize_t _, i, j, a, b
    cdef vector sums[16]
    cdef vector* left
    cdef vector* right
    for a in range((states + side - 1) // side):
        for b in range((states + side - 1) // side):
            left = <vector*>group.alpha + a * side
            right = <vector*>group.evidence + states + b * side
            for i in range(side * side):
                sums[i] = (<vector*>ZEROS)[0]
            for _ in range(group.chains[0].length - 1):
                for i in range(side):
                    for j in range(side):
                        sums[i * side + j] = sums[i * side + j] + left[i] * right[j]
                left, right = left + states, right + states
            left = pairs + (a * states + b) * side
            for i in range(side):
                for j in range(side):
                    if a * side + i < states and b * side + j < states:
                        left[i * states + j] = left[i * states + j] + sums[i * side + j]


cdef inline inline_void run_states(
    Group* group, Pass step, vector* alpha, Py_ssize_t states, Py_ssize_t side
) noexcept nogil:
    if step == GATHER:
        gather(group, <vector*>group.evidence, states)
    elif step == FORWARD:
        forward(group, alpha, states)
    elif step == BACKWARD:
        backward(group, <vector*>group.beta, states)
    else:
        add_pairs(group, <vector*>group.pairs, states, side)


cdef inline inline_void run_lanes(Group* group, Pass step, vector* alpha) noexcept nogil:
    """Loops of a few steps cost more to enter than to run, so small sizes are constants."""
    if group.states == 2:
        run_states(group, step, alpha, 2, 2)
    elif group.states == 3:
        run_states(group, step, alpha, 3, 3)
    elif group.states == 4:
        run_states(group, step, alpha, 4, 4)
    else:
        run_states(group, step, alpha, max(group.states, 5), 4 if sizeof(vector) == 64 else 3)


cdef octet_void run_octets(Group* group, Pass step) noexcept nogil:
    run_lanes(group, step, <octet*>group.alpha)


cdef quad_void run_quads(Group* group, Pass step) noexcept nogil:
    run_lanes(group, step, <quad*>group.alpha)


cdef void run(Group* group, Pass step) noexcept nogil:
    if count_lanes() == 8:
        run_octets(group, step)
    elif count_lanes() == 4:
        run_quads(group, step)
    else:
        run_lanes(group, step, <duo*>group.alpha)


cdef inline double normalise(double* row, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    cdef double mass = total(row, n)
    for j in range(n):
        row[j] /= mass
    return mass


cdef bint agrees(
    const double* lane, Py_ssize_t stride, const double* message, Py_ssize_t n
) noexcept nogil:
    """Whether a lane is a multiple of a normalised message, in every entry."""
    cdef Py_ssize_t j
    cdef double mass = 0
    for j in range(n):
        mass += lane[j * stride]
    for j in range(n):
        if not fabs(lane[j * stride] / mass - message[j]) <= 1e-13 * message[j] + 1e-290:
            return False
    return True


@cython.final
cdef class Workspace:
    cdef Group group
    cdef double[::1] room, lookup
    cdef double* transfers  # (pieces, states, states)
    cdef double* weights  # (pieces, states), of those matrices' rows
    cdef double* alphas  # (cuts, states)
    cdef double* betas
    cdef double* edges
    cdef double table_shift
    cdef bint goes_back
    cdef Py_ssize_t work

    def __init__(self, Batch batch, Py_ssize_t lanes, Py_ssize_t longest):
        cdef Group* group = &self.group
        cdef Py_ssize_t i, states = batch.states, size = states * lanes, square = states * states
        cdef Py_ssize_t tokens = min(batch.longest, longest) + 1
        cdef Py_ssize_t cuts = batch.longest // PIECE + 2 * lanes if states <= MOST_CUT else 0
        cdef const double* scores = &batch.tables[0, 0, 0]
        self.room = np.empty(
            8 + (2 * tokens + 3 + states) * size + 2 * square + cuts * (square + 3 * states)
        )
        group.states, group.lanes = states, lanes
        group.evidence = &self.room[(-<size_t> &self.room[0]) % 64 // 8]
        group.alpha = group.evidence + tokens * size
        group.beta = group.alpha + tokens * size
        group.ends, group.pairs = group.beta + 2 * size, group.beta + 3 * size
        group.table = group.pairs + states * size
        group.transposed, self.alphas = group.table + square, group.table + 2 * square
        self.betas, self.weights = self.alphas + cuts * states, self.alphas + 2 * cuts * states
        self.transfers = self.weights + cuts * states
        self.table_shift = peak(scores, square)
        for i in range(square):
            group.table[i] = scores[i] - self.table_shift
            group.transposed[i % states * states + i // states] = group.table[i]
            group.harsh |= group.table[i] < log(MILD)
        exponentiate(group.table, 2 * square)
        fill(group.pairs, 0, states * size)
        if batch.rows is not None and batch.labels is None:
            if batch.unary.shape[0] < batch.starts[batch.size] - batch.starts[0]:
                self.tabulate(batch.unary)

    cdef int tabulate(self, const double[:, ::1] scores) except -1:
        """Take the exp of each row of scores once, for all the tokens that have it."""
        cdef Py_ssize_t r, j, count = scores.shape[0], states = scores.shape[1]
        cdef double* row
        self.lookup = np.empty(count * (states + 1))
        self.group.lookup = &self.lookup[0]
        for r in range(count):
            row = &self.lookup[r * (states + 1)]
            row[states] = peak(&scores[r, 0], states)
            for j in range(states):
                row[j] = fast_exp(scores[r, j] - row[states])
        return 0

    cdef inline double* last(self, Py_ssize_t k) noexcept nogil:
        """Lane k of alpha, at its last token."""
        cdef Group* group = &self.group
        return group.alpha + (group.chains[k].length - 1) * group.states * group.lanes + k

    cdef double finish(self, Py_ssize_t k, const double* beta) noexcept nogil:
        """Scale beta for the end of lane k, and return the scale. NULL stands for ones."""
        cdef Py_ssize_t j, states = self.group.states
        cdef double mass = 0
        for j in range(states):
            mass += self.last(k)[j * self.group.lanes] * (beta[j] if beta else 1)
        for j in range(states):
            self.group.ends[k * states + j] = (beta[j] if beta else 1) / mass
        return mass

    cdef void flush(self, bint sound) noexcept nogil:
        cdef Group* group = &self.group
        cdef Py_ssize_t i, square = group.states * group.states
        if sound and self.edges != NULL:
            for i in range(square):
                self.edges[i] += total(group.pairs + i * group.lanes, group.lanes) * group.table[i]
        fill(group.pairs, 0, square * group.lanes)

    cdef bint run_back(self) noexcept nogil:
        run(&self.group, BACKWARD)
        cdef bint sound = self.group.worth < min(CEILING, self.group.faintest / FAINT)
        if sound and self.edges != NULL:
            run(&self.group, PAIRS)
        return sound

    cdef int whole(self, const int64_t* chosen, Py_ssize_t count, double* found) except -1 nogil:
        """Run the chains that are in the group. They are number `chosen` in the batch."""
        cdef Group* group = &self.group
        cdef Py_ssize_t k
        cdef double masses[8]
        run(&self.group, GATHER)
        memcpy(group.alpha, group.evidence, 8 * group.states * group.lanes)
        run(group, FORWARD)
        for k in range(count):
            masses[k] = self.finish(k, NULL)
            if not masses[k] > 0:
                return 0
        if not self.goes_back or self.run_back():
            for k in range(count):
                found[chosen[k]] = (
                    group.first_shifts[k] + group.shifts[k] + M_LN2 * group.powers[k]
                    + log(masses[k]) + self.table_shift * (group.chains[k].length - 1)
                )
        heed_signals(&self.work, group.chains[0].length * group.states * 256)
        return 0

    cdef int cut(self, const Chain* chain, Py_ssize_t block, Py_ssize_t blocks) except -1 nogil:
        """Gather piece `k * blocks + block` into lane k, which thus reads memory in order."""
        cdef Py_ssize_t p, k, start, size = (chain.length - 1) // (blocks * self.group.lanes)
        cdef Py_ssize_t longer = (chain.length - 1) % (blocks * self.group.lanes)
        cdef Chain* piece
        for k in range(self.group.lanes):
            piece, p = &self.group.chains[k], k * blocks + block
            start = p * size + min(p, longer)
            piece[0] = chain[0]
            piece.first, piece.length = chain.first + start, size + 1 + (p < longer)
            if chain.rows == NULL:
                piece.unary += start * chain.states
            else:
                piece.rows += start
            if chain.labels != NULL:
                piece.labels += start
        run(&self.group, GATHER)
        heed_signals(&self.work, size * 1024)
        return 0

    cdef double bridge(self, const Chain* chain, Py_ssize_t blocks) except? 0 nogil:
        """Find the normalised messages at the cuts, and return the log-partition."""
        cdef Group* group = &self.group
        cdef Py_ssize_t block, p, i, j, k, states = group.states, lanes = group.lanes
        cdef Py_ssize_t pieces = blocks * lanes
        cdef double top, mass, found = self.table_shift * (chain.length - 1)
        cdef double* weights
        cdef double* row
        for block in range(blocks):
            self.cut(chain, block, blocks)
            found += total(group.shifts, lanes)
            if not block:
                found += group.first_shifts[0]
                for j in range(states):
                    self.alphas[j] = group.evidence[j * lanes]
            for i in range(states):
                fill(group.alpha, 0, states * lanes)
                fill(group.alpha + i * lanes, 1, lanes)
                run(group, FORWARD)
                for k in range(lanes):
                    p = (k * blocks + block) * states + i
                    self.weights[p] = group.powers[k]
                    for j in range(states):
                        self.transfers[p * states + j] = self.last(k)[j * lanes]
        for p in range(pieces):
            weights, row = self.weights + p * states, self.alphas + (p + 1) * states
            top = peak(weights, states)
            fill(row, 0, states)
            for i in range(states):
                weights[i] = exp2(weights[i] - top)
                for j in range(states):
                    self.transfers[(p * states + i) * states + j] *= weights[i]
                add_scaled(row, row[i - states], self.transfers + (p * states + i) * states, states)
            mass = normalise(row, states)
            if not mass > 1 / CEILING:  # underflow may have taken digits from it
                return -INFINITY
            found += M_LN2 * top + log(mass)
        fill(self.betas + pieces * states, 1, states)
        for p in range(pieces - 1, -1, -1):
            row = self.betas + p * states
            fill(row, 0, states)
            for i in range(states):
                for j in range(states):
                    row[i] += self.transfers[(p * states + i) * states + j] * row[states + j]
            normalise(row, states)
        return found

    cdef int in_pieces(self, const Chain* chain, double* found) except -1 nogil:
        cdef Group* group = &self.group
        cdef Py_ssize_t block, p, j, k, states = group.states, lanes = group.lanes
        cdef Py_ssize_t blocks = (chain.length - 2) // (PIECE * lanes) + 1
        cdef double log_partition = self.bridge(chain, blocks)
        cdef bint sound = log_partition > -INFINITY
        self.flush(True)
        for block in range(blocks if self.goes_back else 0):
            if not sound:
                break
            self.cut(chain, block, blocks)
            for k in range(lanes):
                for j in range(states):
                    group.alpha[j * lanes + k] = self.alphas[(k * blocks + block) * states + j]
            run(group, FORWARD)
            for k in range(lanes):
                p = (k * blocks + block + 1) * states
                self.finish(k, self.betas + p)
                sound &= agrees(self.last(k), lanes, self.alphas + p, states)
            sound &= self.run_back()
            for k in range(lanes):
                p = (k * blocks + block) * states
                sound &= agrees(group.beta + k, lanes, self.betas + p, states)
        self.flush(sound)
        if sound:
            found[0] = log_partition
        return 0


def smooth(
    Batch batch, double[::1] log_partitions, double[:, ::1] marginals, double[:, :, ::1] pairs
):
    """As `scaled.smooth`, for the chains that gain by it. The others' log-partitions stay NaN."""
    cdef Py_ssize_t lanes = count_lanes()
    cdef Py_ssize_t k, count, tokens, b = 0, longest = ROOM // batch.states
    if sizeof(duo) != 16 or not batch.shared or not 2 <= batch.states <= MOST_STATES:
        return
    if batch.starts[batch.size] - batch.starts[0] < 64 or pairs is not None and len(pairs) > 1:
        return
    cdef Workspace space = Workspace(batch, lanes, longest)
    cdef Chain* chains = space.group.chains
    cdef Chain chain
    cdef int64_t[::1] order = _longest_first(batch, longest + 1)
    space.group.marginals = NULL if marginals is None else &marginals[0, 0]
    space.edges = NULL if pairs is None else &pairs[0, 0, 0]
    space.goes_back = space.group.harsh or marginals is not None
    with nogil:
        while b < batch.size:
            count = tokens = 0
            for k in range(lanes):
                chain = batch.chain(order[min(b + k, batch.size - 1)])
                if b + k >= batch.size or not chain.length:  # a spare lane reads the first's scores
                    chain = batch.chain(order[b])
                    chain.length = 0
                chains[k] = chain
                count, tokens = count + (chains[k].length > 0), tokens + chains[k].length
            chain, space.group.worth, space.group.faintest = chains[0], 0, INFINITY
            if chain.length <= longest and 2 * tokens > lanes * chain.length:
                space.whole(&order[b], count, &log_partitions[0])
                b += count
                continue
            if batch.states <= MOST_CUT and chain.length > PIECE:
                space.in_pieces(&chain, &log_partitions[order[b]])
            b += 1
        space.flush(True)


cdef _longest_first(Batch batch, Py_ssize_t limit):
    cdef short[::1] keys = np.empty(batch.size, np.int16)  # which NumPy sorts in linear time
    cdef Py_ssize_t b
    for b in range(batch.size):
        keys[b] = -min(batch.starts[b + 1] - batch.starts[b], limit)
    return keys.base.argsort(kind="stable")
