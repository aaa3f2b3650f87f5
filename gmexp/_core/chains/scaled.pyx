"""Forward-backward in the linear domain, which needs one exp for each score and hardly a log.

Underflow takes at most 1e-278 from an entry of a forward message, and the backward message says
what that entry was worth. So the answer is right to rounding if backward messages stay below
`CEILING`, and no state is faint in both messages at once: a path that both passes have lost may be
the best. It is right too, with no backward pass, if no transition is below `MILD`, as every state
is then fed afresh at each step. A chain that meets neither test gets NaN, and goes to `log_domain`.
Chains go first to `lanes`, and those that it leaves run here, one at a time.

A long chain is taken in tiles that stay in cache. The forward pass keeps one message for each
tile, and the backward pass works the rest out again, which is quicker than storing them.
"""

cimport cython
from libc.math cimport INFINITY, NAN, isnan, log
from libc.stdint cimport int32_t
from libc.string cimport memcpy

import numpy as np

from . import lanes
from .batch cimport Batch, Chain, add_unary, table_into
from gmexp._core.gaussian.tiles cimport combine, multiply as multiply_transposed
from gmexp._core.rows cimport add_product, add_scaled, exponentiate, fill, peak, total
from gmexp._core.signals cimport heed_signals
from gmexp._core.simd cimport fast_log, inline_double, inline_void, simd_void, target
from gmexp._core.vectors cimport across, duo, has_octets, has_quads, lane, octet, quad, vector


cdef extern from "chains/lanes.h" nogil:
    void if_less "GMEXP_IF_LESS"(...)  # out, a, b, x, y: out = x if a < b else y


cdef double CEILING = 1e200
cdef double MILD = 1e-100
cdef double FAINT = 1e-130  # of the backward messages' sum
cdef double DRIFT = 1e30  # how far from 1 a message's sum may go before it is rescaled
cdef Py_ssize_t TILE = 1 << 15  # doubles


cdef struct Sweep:
    # Rows are padded with zeros to `width`, a whole number of vectors. A shared table's
    # columns are too.
    Py_ssize_t width, tile
    double* tables  # exp of the shared table, or of each edge's in the tile
    double* transposed  # of the shared table
    double* evidence  # exp of each token's scores; the backward pass multiplies beta in
    double* lookup  # the evidence of each row of scores, if tokens share a few; or NULL
    double* lookup_shifts
    double* alpha  # the message from before the tile, then one for each token
    double* scales  # by which each alpha was multiplied
    double* beta
    double* pairs  # for a shared table, the sum of outer(alpha, evidence * beta)
    double* tile_pairs
    double* checkpoints
    double table_shift, log_partition
    double worth, faintest  # the sum of all the backward messages, and the least alpha + beta
    bint mild, sound, octets


cdef inline inline_void exponentiate_table(
    Sweep* sweep, target out, const double* scores, Py_ssize_t states
) noexcept nogil:
    cdef Py_ssize_t i, j, width = sweep.width
    cdef double shift = peak(scores, states * states), floor = shift + log(MILD)
    cdef Py_ssize_t harsh = 0
    fill(out, -INFINITY, states * width)
    for i in range(states):
        for j in range(states):
            out[i * width + j] = scores[i * states + j] - shift
    for i in range(states * states):
        harsh += scores[i] < floor
    exponentiate(out, states * width)
    sweep.table_shift, sweep.mild = shift, sweep.mild and not harsh


cdef inline inline_void multiply(target out, const double* row, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        out[j] *= row[j]


cdef inline inline_void rescale(target row, double factor, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        row[j] *= factor


cdef inline inline_void step(
    const Sweep* sweep, double* out, const double* message, const double* table,
    Py_ssize_t states, Py_ssize_t width,
) noexcept nogil:
    """out = message @ table, for a shared table."""
    if width > 32:  # by rows, since a column's entries are too far apart for the cache
        fill(out, 0, width)
        add_product(out, message, 1, table, states, width)
    elif width > 4 and sweep.octets:
        combine(<octet*>out, message, table, states, width)
    elif width == 2:
        combine(<duo*>out, message, table, states, width)
    else:
        combine(<quad*>out, message, table, states, width)


cdef simd_void add_pairs(Sweep* sweep, Py_ssize_t count, Py_ssize_t states) noexcept nogil:
    cdef Py_ssize_t width = sweep.width
    cdef double* out = sweep.tile_pairs
    if width > 4 and sweep.octets:
        multiply_transposed(<octet*>out, sweep.alpha, sweep.evidence, count, states, width, False)
    elif width == 2:
        multiply_transposed(<duo*>out, sweep.alpha, sweep.evidence, count, states, width, False)
    else:
        multiply_transposed(<quad*>out, sweep.alpha, sweep.evidence, count, states, width, False)
    add_scaled(sweep.pairs, 1, out, states * width)


cdef inline inline_double centre(
    double* row, const double* scores, Py_ssize_t states, Py_ssize_t width
) noexcept nogil:
    """Shift scores into a padded row, so that exp cannot overflow, and return the shift."""
    cdef Py_ssize_t j, last = states - 4
    cdef double shift
    cdef quad top
    fill(row + width - min(width, 8), -INFINITY, min(width, 8))
    if width < 8 or states < 4 or not has_quads():
        shift = peak(scores, states)
        for j in range(states):
            row[j] = scores[j] - shift
        return shift
    top = (<quad*>(scores + last))[0]  # which may overlap the one before
    for j in range((states - 1) // 4):
        if_less(top, top, (<quad*>scores)[j], (<quad*>scores)[j], top)
    shift = peak(<double*>&top, 4)
    for j in range((states - 1) // 4):
        (<quad*>row)[j] = (<quad*>scores)[j] - shift
    (<quad*>(row + last))[0] = (<quad*>(scores + last))[0] - shift
    return shift


cdef inline inline_void gather_evidence(
    Sweep* sweep, const Chain* chain, Py_ssize_t start, Py_ssize_t count, Py_ssize_t states,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t t, source
    cdef double gained = 0
    cdef const double* scores
    cdef Sweep own = sweep[0]  # a copy, or every store would have its pointers read again
    cdef const int32_t* rows = chain.rows
    if own.lookup != NULL:
        for t in range(count):
            source = rows[start + t]
            memcpy(own.evidence + t * width, own.lookup + source * width, 8 * width)
            gained += own.lookup_shifts[source]
    elif rows == NULL and chain.labels == NULL:
        scores = chain.unary + start * states
        for t in range(count):
            gained += centre(own.evidence + t * width, scores + t * states, states, width)
    else:
        for t in range(count):
            source = start + t if chain.rows == NULL else chain.rows[start + t]
            scores = chain.unary + source * states
            if chain.labels != NULL:  # the forward step overwrites this row of alpha
                scores = sweep.alpha + (t + 1) * width
                fill(sweep.alpha + (t + 1) * width, 0, states)
                add_unary(sweep.alpha + (t + 1) * width, chain, start + t, states)
            gained += centre(sweep.evidence + t * width, scores, states, width)
    if own.lookup == NULL:
        exponentiate(own.evidence, count * width)
    sweep.log_partition += gained


cdef inline bint fits_register(
    const Sweep* sweep, const Chain* chain, Py_ssize_t width
) noexcept nogil:
    """Whether a message can stay in one. Each step waits for the last, so memory slows it."""
    return sizeof(duo) == 16 and not chain.stride and (width <= 4 or width == 8 and sweep.octets)


cdef inline inline_void forward_in_register(
    Sweep* sweep, vector* alpha, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t t, width = sizeof(vector) // 8
    cdef Sweep own = sweep[0]
    cdef double mass, gained = own.table_shift * (count - (start == 0))
    cdef vector message = alpha[0], moved
    for t in range(count):
        if start + t == 0:
            message = (<vector*>own.evidence)[0]
        else:
            combine(&moved, <double*>&message, own.tables, width, width)
            message = moved * (<vector*>own.evidence)[t]
        mass, own.scales[t] = across(&message), 1
        if not 1 / DRIFT < mass < DRIFT:
            if not mass > 1 / CEILING:
                sweep.sound = False
                fill(<double*>(alpha + t + 1), 0, (count - t) * width)
                break
            mass *= 1e5 / DRIFT if mass < 1 else 1  # sums mostly fall, so leave them room
            own.scales[t] = 1 / mass
            message = own.scales[t] * message
            gained += fast_log(mass)
        alpha[t + 1] = message
    sweep.log_partition += gained


cdef inline inline_void watch(
    Sweep* sweep, const double* alpha, const double* beta, Py_ssize_t states, double scale
) noexcept nogil:
    cdef Py_ssize_t j
    cdef double faintest = INFINITY, worth = 0
    for j in range(states):
        faintest, worth = min(faintest, alpha[j] + beta[j]), worth + beta[j]
    sweep.faintest, sweep.worth = min(sweep.faintest, faintest), sweep.worth + worth * scale


cdef inline inline_void backward_in_register(
    Sweep* sweep, vector* evidence, Py_ssize_t count, Py_ssize_t states, target marginals
) noexcept nogil:
    cdef Py_ssize_t t, j, width = sizeof(vector) // 8
    cdef Sweep own = sweep[0]
    cdef vector beta = (<vector*>own.beta)[0], product
    for t in range(count - 1, -1, -1):
        if marginals != NULL:
            product = (<vector*>own.alpha)[t + 1] * beta
            for j in range(states):
                marginals[t * states + j] = lane(product, j)
        if not own.mild:
            (<vector*>own.beta)[0] = beta
            watch(sweep, own.alpha + (t + 1) * width, own.beta, states, own.scales[t])
        if own.scales[t] != 1:
            beta = own.scales[t] * beta
        if not across(&beta) < CEILING:
            sweep.sound = False
            break
        product = evidence[t] * beta
        evidence[t] = product
        combine(&beta, <double*>&product, own.transposed, width, width)
    (<vector*>own.beta)[0] = beta


cdef inline inline_void forward_steps(
    Sweep* sweep, const Chain* chain, Py_ssize_t start, Py_ssize_t count, Py_ssize_t states,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t t
    cdef double mass, gained = 0
    cdef double* row
    cdef double* table
    gather_evidence(sweep, chain, start, count, states, width)
    if fits_register(sweep, chain, width):
        if width == 2:
            forward_in_register(sweep, <duo*>sweep.alpha, start, count)
        elif width == 4:
            forward_in_register(sweep, <quad*>sweep.alpha, start, count)
        else:
            forward_in_register(sweep, <octet*>sweep.alpha, start, count)
        return
    for t in range(count):
        row = sweep.alpha + (t + 1) * width
        if start + t == 0:
            fill(row, 1, width)
        else:
            if chain.stride:
                table = sweep.tables + t * states * width
                exponentiate_table(sweep, table, table_into(chain, start + t), states)
                fill(row, 0, width)
                add_product(row, row - width, 1, table, states, width)
            else:
                step(sweep, row, row - width, sweep.tables, states, width)
            gained += sweep.table_shift
        multiply(row, sweep.evidence + t * width, width)
        mass, sweep.scales[t] = total(row, width), 1
        if not 1 / DRIFT < mass < DRIFT:
            if not mass > 1 / CEILING:
                sweep.sound = False
                fill(row + width, 0, (count - 1 - t) * width)
                break
            sweep.scales[t] = 1 / mass
            rescale(row, 1 / mass, width)
            gained += log(mass)
    sweep.log_partition += gained


cdef inline inline_void backward_steps(
    Sweep* sweep, const Chain* chain, Py_ssize_t start, Py_ssize_t count, Py_ssize_t states,
    Py_ssize_t width, target marginals, target edges,
) noexcept nogil:
    cdef Py_ssize_t t, i, j
    cdef double* beta = sweep.beta
    cdef double* before
    cdef double* row
    cdef double* table
    if fits_register(sweep, chain, width):
        row = NULL if marginals == NULL else marginals + start * states
        if width == 2:
            backward_in_register(sweep, <duo*>sweep.evidence, count, states, row)
        elif width == 4:
            backward_in_register(sweep, <quad*>sweep.evidence, count, states, row)
        else:
            backward_in_register(sweep, <octet*>sweep.evidence, count, states, row)
        return
    for t in range(count - 1, -1, -1):
        before, row = sweep.alpha + t * width, sweep.evidence + t * width
        if marginals != NULL:
            for j in range(states):
                marginals[(start + t) * states + j] = before[width + j] * beta[j]
        if not sweep.mild:
            watch(sweep, before + width, beta, states, sweep.scales[t])
        if sweep.scales[t] != 1:
            rescale(beta, sweep.scales[t], width)
        if not total(beta, width) < CEILING:
            sweep.sound = False
            break
        multiply(row, beta, width)
        if not chain.stride:
            step(sweep, beta, row, sweep.transposed, states, width)
        elif start + t:
            fill(beta, 0, width)
            for i in range(states):
                table = sweep.tables + (t * states + i) * width
                multiply(table, row, width)
                beta[i] = total(table, width)
                if edges != NULL:
                    for j in range(states):
                        edges[(start + t - 1) * chain.stride + i * states + j] = (
                            before[i] * table[j]
                        )


# Loops of a few steps cost more to enter than to run, so small sizes are constants.
cdef simd_void forward_tile(
    Sweep* sweep, const Chain* chain, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    if chain.states == 2:
        forward_steps(sweep, chain, start, count, 2, 2)
    elif chain.states == 4:
        forward_steps(sweep, chain, start, count, 4, 4)
    elif chain.states == 3:
        forward_steps(sweep, chain, start, count, 3, 4)
    elif chain.states == 8:
        forward_steps(sweep, chain, start, count, 8, 8)
    elif chain.states == 16:
        forward_steps(sweep, chain, start, count, 16, 16)
    elif sweep.width == 8:
        forward_steps(sweep, chain, start, count, chain.states, 8)
    elif sweep.width == 16:
        forward_steps(sweep, chain, start, count, chain.states, 16)
    elif sweep.width == 24:
        forward_steps(sweep, chain, start, count, chain.states, 24)
    else:
        forward_steps(sweep, chain, start, count, chain.states, sweep.width & -8)


cdef simd_void backward_tile(
    Sweep* sweep, const Chain* chain, Py_ssize_t start, Py_ssize_t count, double* marginals,
    double* edges,
) noexcept nogil:
    if chain.states == 2:
        backward_steps(sweep, chain, start, count, 2, 2, marginals, edges)
    elif chain.states == 4:
        backward_steps(sweep, chain, start, count, 4, 4, marginals, edges)
    elif chain.states == 3:
        backward_steps(sweep, chain, start, count, 3, 4, marginals, edges)
    elif chain.states == 8:
        backward_steps(sweep, chain, start, count, 8, 8, marginals, edges)
    elif chain.states == 16:
        backward_steps(sweep, chain, start, count, 16, 16, marginals, edges)
    elif sweep.width == 8:
        backward_steps(sweep, chain, start, count, chain.states, 8, marginals, edges)
    elif sweep.width == 16:
        backward_steps(sweep, chain, start, count, chain.states, 16, marginals, edges)
    elif sweep.width == 24:
        backward_steps(sweep, chain, start, count, chain.states, 24, marginals, edges)
    else:
        backward_steps(sweep, chain, start, count, chain.states, sweep.width & -8, marginals, edges)


@cython.final
cdef class Workspace:
    cdef Sweep sweep
    cdef Py_ssize_t work
    cdef list buffers

    def __init__(self, Batch batch):
        cdef Py_ssize_t i, j, states = batch.states
        cdef Py_ssize_t width = states + states % 2 if 2 <= states <= 4 else (states + 7) // 8 * 8
        cdef Py_ssize_t size = width if batch.shared else width * states
        cdef Py_ssize_t tile = max(1, min(batch.longest, max(TILE // size, 8)))
        self.buffers = []
        self.sweep.width, self.sweep.tile, self.sweep.mild = width, tile, True
        self.sweep.octets = has_octets()
        self.sweep.tables = self.reserve(width * (width if batch.shared else states * tile))
        self.sweep.transposed = self.reserve(width * width)
        self.sweep.tile_pairs = self.reserve(width * width)
        self.sweep.pairs = self.reserve(states * width)
        self.sweep.evidence = self.reserve(tile * width)
        self.sweep.alpha = self.reserve((tile + 1) * width)
        self.sweep.scales = self.reserve(tile)
        self.sweep.beta = self.reserve(width)
        self.sweep.checkpoints = self.reserve((batch.longest // tile + 1) * width)
        if batch.shared:
            exponentiate_table(&self.sweep, self.sweep.tables, &batch.tables[0, 0, 0], states)
            fill(self.sweep.tables + states * width, 0, (width - states) * width)
            fill(self.sweep.transposed, 0, width * width)
            for i in range(states):
                for j in range(states):
                    self.sweep.transposed[j * width + i] = self.sweep.tables[i * width + j]
        if batch.rows is not None and batch.labels is None:
            if batch.unary.shape[0] < batch.starts[batch.size] - batch.starts[0]:
                self.tabulate(batch.unary)

    cdef int tabulate(self, const double[:, ::1] scores) except -1:
        """Take the exp of each row of scores once, for all the tokens that have it."""
        cdef Py_ssize_t r, count = scores.shape[0], states = scores.shape[1]
        cdef Py_ssize_t width = self.sweep.width
        self.sweep.lookup = self.reserve(count * width)
        self.sweep.lookup_shifts = self.reserve(count)
        for r in range(count):
            self.sweep.lookup_shifts[r] = centre(
                self.sweep.lookup + r * width, &scores[r, 0], states, width
            )
        exponentiate(self.sweep.lookup, count * width)
        return 0

    cdef double* reserve(self, Py_ssize_t size) except NULL:
        """Memory that starts on a cache line, and lasts as long as the workspace."""
        cdef double[::1] buffer = np.empty(size + 8)
        self.buffers.append(buffer)
        return &buffer[(-<size_t> &buffer[0]) % 64 // 8]

    cdef int forward(self, const Chain* chain, double* filtered) except -1 nogil:
        """Leaves the last tile in place, and beta ready for it."""
        cdef Sweep* sweep = &self.sweep
        cdef Py_ssize_t t, start = 0, count = 0, width = sweep.width, states = chain.states
        cdef double* row
        cdef double mass
        sweep.log_partition, sweep.sound = 0, True
        sweep.mild = sweep.mild or chain.stride
        fill(sweep.alpha, 0, width)
        while start < chain.length and sweep.sound:
            if start:
                memcpy(sweep.alpha, sweep.alpha + count * width, 8 * width)
            memcpy(sweep.checkpoints + start // sweep.tile * width, sweep.alpha, 8 * width)
            count = min(sweep.tile, chain.length - start)
            forward_tile(sweep, chain, start, count)
            if filtered != NULL:
                fill(filtered + start * states, 0, count * states)
                for t in range(count):
                    row = sweep.alpha + (t + 1) * width
                    add_scaled(filtered + (start + t) * states, 1 / total(row, width), row, states)
            heed_signals(&self.work, count * states * width)
            start += count
        mass = total(sweep.alpha + count * width, width)
        sweep.log_partition += log(mass)
        fill(sweep.beta, 1 / mass, width)
        return 0

    cdef int backward(self, const Chain* chain, double* marginals, double* edges) except -1 nogil:
        cdef Sweep* sweep = &self.sweep
        cdef Py_ssize_t i, j, count, width = sweep.width, states = chain.states
        cdef Py_ssize_t start = (chain.length - 1) // sweep.tile * sweep.tile
        fill(sweep.pairs, 0, states * width)
        sweep.worth, sweep.faintest = 0, INFINITY
        while start >= 0 and sweep.sound:
            count = min(sweep.tile, chain.length - start)
            if start + count < chain.length:
                memcpy(sweep.alpha, sweep.checkpoints + start // sweep.tile * width, 8 * width)
                forward_tile(sweep, chain, start, count)
            backward_tile(sweep, chain, start, count, marginals, edges)
            if edges != NULL and not chain.stride:
                add_pairs(sweep, count, states)
            heed_signals(&self.work, count * states * width)
            start -= sweep.tile
        sweep.sound &= sweep.faintest > FAINT * sweep.worth
        if sweep.sound and edges != NULL and not chain.stride:
            for i in range(states):
                for j in range(states):
                    edges[i * states + j] += (
                        sweep.pairs[i * width + j] * sweep.tables[i * width + j]
                    )
        return 0


def smooth(
    Batch batch, double[::1] log_partitions, double[:, ::1] marginals, double[:, :, ::1] pairs
):
    """Write log-partitions and, unless None, marginals.

    A shared table's `pairs` is added to. It has one table, or one for each chain.
    """
    cdef Py_ssize_t b, left = 0
    log_partitions[:] = NAN
    lanes.smooth(batch, log_partitions, marginals, pairs)
    for b in range(batch.size):
        left += isnan(log_partitions[b])
    if not left:
        return
    cdef Workspace space = Workspace(batch)
    cdef Chain chain
    cdef double found
    cdef double* nodes = NULL
    cdef double* edges
    with nogil:
        for b in range(batch.size):
            if not isnan(log_partitions[b]):
                continue
            chain, log_partitions[b], edges = batch.chain(b), 0, NULL
            if not chain.length:
                continue
            if marginals is not None:
                nodes = &marginals[chain.first, 0]
            if pairs is not None and chain.length > 1:
                edges = &pairs[b if batch.shared and pairs.shape[0] > 1 else chain.first_edge, 0, 0]
            space.forward(&chain, NULL)
            found = space.sweep.log_partition
            if nodes != NULL or not space.sweep.mild:
                space.backward(&chain, nodes, edges)
            log_partitions[b] = found if space.sweep.sound else NAN


def filter(Batch batch, double[::1] log_partitions, double[:, ::1] filtered):
    """Write each token's filtered distribution, given the scores up to it: (tokens, states)."""
    cdef Workspace space = Workspace(batch)
    cdef Chain chain
    cdef Py_ssize_t b
    with nogil:
        for b in range(batch.size):
            chain = batch.chain(b)
            log_partitions[b] = NAN
            if chain.length and (space.sweep.mild or chain.stride):
                space.forward(&chain, &filtered[chain.first, 0])
                if space.sweep.sound and space.sweep.mild:
                    log_partitions[b] = space.sweep.log_partition
