"""The fast path of sum-product: pairs, one number of states, and tables with no zero.

A message is at least its table's least entry over its greatest, so the tables alone tell that
nothing can underflow. Where that holds of the product of a variable's messages too, and there are
no weights, messages stay probabilities, and a sweep takes no log and no exp.

One message is a long chain of dependent steps, so small batches of them move through a pipeline:
while one is multiplied by its tables, the next is read from memory and the last is written back.
A variable's states are taken a vector at a time. The last vector overlaps the one before it, so
nothing is padded.
"""

from libc.math cimport INFINITY, exp, fabs, log
from libc.stdint cimport int32_t, int64_t

from .factor_graph cimport FactorGraph
from .factor_tables cimport FactorTables, Table
from gmexp._core.logs cimport peak_of
from gmexp._core.memory cimport aligned
from gmexp._core.simd cimport (
    fast_exp, fast_log, inline_double, inline_void, larger, simd_void, target,
)
from gmexp._core.vectors cimport across, duo, has_octets, octet, prefetch, quad, vector

import numpy as np

from .odds_sweep import OddsSweep


cdef enum:
    BATCH = 64  # entries in messages that are sent together
    AHEAD = 24  # messages between a prefetch and its use
    NEAR = 4  # the same for a table that edges do not share
    LINES = 96  # of such a table, after which the hardware takes over
    GROUP = 4  # the most vectors that stay in registers
    TOGETHER = 4  # messages whose sums stay there too, with the widest vectors
    DEEPEST = 600  # the log of the least number that leaves room to spare


cdef struct Send:
    int32_t variable, link, to
    int32_t side  # twice the table's number, plus the sender's axis
    int32_t needs  # how many of the pass's messages must be in place first


cdef struct Pass:
    Py_ssize_t n_sends, card, sign
    const Send* sends
    const int64_t* link_starts
    const int32_t* factors
    const int32_t* numbers
    const Table* tables
    const double* fields
    double* messages
    double* scratch
    double* changes
    double damping
    bint logs, several  # whether there are several tables


def fast_sweeper(FactorTables tables, messages):
    """A `PairSweep` or an `OddsSweep`; or None, if neither can take these tables."""
    cdef FactorGraph graph = tables.graph
    cdef Py_ssize_t card = graph.most_states, t, v
    cdef const Table* table
    cdef double deepest = 0, most
    cdef bint logs = False
    if graph.widest != 2 or graph.n_states != graph.n * card:
        return None
    for t in range(tables.n_tables):
        table = &tables.tables[t]
        deepest, logs = larger(deepest, table.depth), logs or table.weight != 1
        if table.depth > DEEPEST / 2:
            return None
        if table.potts and table.scaled[card] > 1e4 * exp(-table.depth):
            return None  # its diagonal would be lost in a subtraction
    most = deepest + log(card)
    for v in range(graph.n):
        if tables.logs[v * card] == -INFINITY == peak_of(&tables.logs[v * card], card):
            return None
        if not logs and (1 + graph.link_starts[v + 1] - graph.link_starts[v]) * most > DEEPEST:
            logs = depth_at(tables, v) > DEEPEST
    if card == 2 and not logs and deepest <= DEEPEST / 3:
        return OddsSweep(tables, messages)
    return PairSweep(tables, messages, logs)


cdef double depth_at(FactorTables tables, Py_ssize_t v) noexcept:
    """How far below 1 the product of a variable's messages can lie, in logs."""
    cdef Py_ssize_t card = tables.graph.most_states, link
    cdef double total = 0, deepest = 0, depth
    for link in range(tables.graph.link_starts[v], tables.graph.link_starts[v + 1]):
        depth = tables.tables[tables.numbers[tables.graph.link_factors[link]]].depth
        total, deepest = total + depth + log(card), larger(deepest, depth)
    return total + deepest * (card == 2)  # odds take a table twice


cdef class PairSweep:
    """Works in place on `messages`, which are logs before, and again after `finish`. Unless they
    stay `logs` in between, they start as uniform."""

    cdef FactorTables tables
    cdef double[::1] messages, scratch, changes
    cdef const double[::1] fields
    cdef int32_t[:, :, ::1] sends
    cdef bint logs

    def __init__(self, FactorTables tables, double[::1] messages, bint logs):
        cdef FactorGraph graph = tables.graph
        cdef Py_ssize_t card = graph.most_states, room = BATCH + TOGETHER * (card + 8), rising
        cdef double[::1] fields
        self.tables, self.messages, self.fields, self.logs = tables, messages, tables.logs, logs
        self.scratch, self.changes = aligned(np.empty, 4 * room), aligned(np.empty, room)
        self.sends = np.zeros((2, graph.n_factors + AHEAD, sizeof(Send) // 4), np.int32)
        for rising in range(2):
            self.list_sends(<Send*>&self.sends[rising, 0, 0], rising)
        if logs:
            np.maximum(messages, -DEEPEST / 2, out=np.asarray(messages))
        else:
            self.fields = fields = aligned(np.empty, graph.n_states)
            leave_logs(&fields[0], &tables.logs[0], graph.n, card)
            np.asarray(messages).fill(1.0 / card)

    cdef int list_sends(self, Send* sends, bint rising) except -1:
        cdef FactorGraph graph = self.tables.graph
        cdef int32_t[::1] needs = np.zeros(graph.n, np.int32)
        cdef Py_ssize_t step, v, link, f, axis, count = 0
        for step in range(graph.n):
            v = step if rising else graph.n - 1 - step
            for link in range(graph.link_starts[v], graph.link_starts[v + 1]):
                if graph.onward[rising, link] >= 0:
                    f, axis = graph.link_factors[link], graph.link_axes[link]
                    sends[count] = Send(
                        v, link, graph.onward[rising, link], 2 * self.tables.numbers[f] + axis,
                        needs[v],
                    )
                    count += 1
                    needs[graph.members[2 * f + 1 - axis]] = count
        return 0

    def sweep(self, double damping):
        """Update every message once. Returns the largest relative change."""
        cdef FactorGraph graph = self.tables.graph
        cdef Pass state = Pass(
            graph.n_factors, graph.most_states, 0, NULL, &graph.link_starts[0],
            &graph.link_factors[0], &self.tables.numbers[0], self.tables.tables, &self.fields[0],
            &self.messages[0], &self.scratch[0], &self.changes[0], damping, self.logs,
            self.tables.n_tables > 1,
        )
        cdef int rising
        with nogil:
            self.changes[:] = 0
            for rising in range(2):
                state.sign, state.sends = 2 * rising - 1, <Send*>&self.sends[rising, 0, 0]
                run(&state)
        return peak_of(state.changes, self.changes.shape[0])

    def finish(self):
        if not self.logs:
            with nogil:
                take_logs(&self.messages[0], self.messages.shape[0])


cdef simd_void leave_logs(
    target out, const double* logs, Py_ssize_t n, Py_ssize_t card
) noexcept nogil:
    cdef Py_ssize_t v, k
    cdef double peak
    for v in range(n):
        peak = peak_of(logs + v * card, card)
        for k in range(v * card, (v + 1) * card):
            out[k] = logs[k] - peak
    for k in range(n * card):  # in one loop, which vectorises however few the states
        out[k] = fast_exp(out[k])


cdef simd_void take_logs(target messages, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        messages[i] = fast_log(messages[i])


cdef simd_void run(Pass* p) noexcept nogil:
    """Constant sizes give each common case a loop of its own."""
    cdef Py_ssize_t card = p.card
    if sizeof(quad) == sizeof(double):
        run_as(p, card, card, 1, <quad*>p.scratch)
    elif card == 2:
        run_as(p, 2, 1, 1, <duo*>p.scratch)
    elif card == 3:
        run_as(p, 3, 2, 2, <duo*>p.scratch)
    elif card == 4:
        run_as(p, 4, 1, 1, <quad*>p.scratch)
    elif card <= 8:
        run_as(p, card, 2, 2, <quad*>p.scratch)
    elif card <= 12:
        run_as(p, card, 3, 3, <quad*>p.scratch)
    elif card == 16 and has_octets():
        run_as(p, 16, 2, 2, <octet*>p.scratch)
    elif card > 24 and has_octets():
        run_as(p, card, (card + 7) // 8, GROUP, <octet*>p.scratch)
    else:
        run_as(p, card, (card + 3) // 4, GROUP, <quad*>p.scratch)


cdef inline inline_void run_as(
    Pass* state, Py_ssize_t card, Py_ssize_t count, Py_ssize_t group, vector* cavities
) noexcept nogil:
    """One pass, with `count` vectors to a variable, and `group` of them in registers.

    Sends before `stored` are in place. Up to `summed` they have their totals, up to `multiplied`
    their products, and up to `read` their cavities.
    """
    cdef Pass p = state[0]
    cdef Py_ssize_t width = sizeof(vector) // 8, most = max(BATCH // (count * width), TOGETHER)
    cdef Py_ssize_t stored = 0, summed = 0, multiplied = 0, read = 0, sender = -1, m
    cdef vector* fresh = cavities + most * count
    cdef vector* waiting = fresh + most * count
    cdef vector* belief = waiting + most * count
    cdef double shares[BATCH]
    cdef vector own  # 1 in the lanes of the last vector that the one before it lacks
    for m in range(width):
        (<double*>&own)[m] = m >= count * width - card
    while stored < p.n_sends:
        store(&p, p.sends + stored, summed - stored, waiting, shares, card, count)
        for m in range(multiplied - summed):
            shares[m] = 1 / total(fresh + m * count, &own, count)
        fresh, waiting = waiting, fresh
        multiply_all(
            &p, p.sends + multiplied, read - multiplied, fresh, cavities, &own, card, count, group
        )
        stored, summed, multiplied = summed, multiplied, read
        for m in range(min(most, p.n_sends - read)):
            if p.sends[read].needs > stored:
                break
            if p.sends[read].variable != sender:
                sender = p.sends[read].variable
                gather(belief, &p, sender, card, count, group)
            exclude(cavities + m * count, belief, &p, p.sends + read, card, count)
            read += 1


cdef inline inline_void gather(
    vector* belief, const Pass* p, Py_ssize_t v, Py_ssize_t card, Py_ssize_t count,
    Py_ssize_t group,
) noexcept nogil:
    cdef Py_ssize_t width = sizeof(vector) // 8, turn, first, link, b, start
    cdef const double* row
    cdef double scalar
    cdef vector parts[GROUP]
    for turn in range((count + group - 1) // group):
        first, row = min(turn * group, count - group), p.fields + v * card
        for b in range(group):
            start = offset(first + b, count, card, width)
            parts[b] = (<vector*>(row + start))[0]
            if card >= 8:  # the hardware does not prefetch backwards
                prefetch(row + p.sign * (AHEAD // 2) * card + start)
        for link in range(p.link_starts[v], p.link_starts[v + 1]):
            row = p.messages + link * card
            for b in range(group):
                start = offset(first + b, count, card, width)
                if card >= 8:
                    prefetch(row + p.sign * 2 * AHEAD * card + start)
                if p.logs:
                    scalar = p.tables[p.numbers[p.factors[link]]].weight
                    parts[b] += (<vector*>(row + start))[0] * scalar
                else:
                    parts[b] *= (<vector*>(row + start))[0]
        for b in range(group):
            belief[first + b] = parts[b]
    if p.logs:
        scalar = peak_of(<double*>belief, count * width)
        for b in range(count):
            belief[b] -= scalar


cdef inline inline_void exclude(
    vector* cavity, vector* belief, const Pass* p, const Send* send, Py_ssize_t card,
    Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t width = sizeof(vector) // 8, b
    cdef const double* row = p.messages + send.link * card
    cdef const Table* table
    cdef vector message
    for b in range((card + 7) // 8):
        prefetch(p.messages + send[AHEAD].to * card + 8 * b)
    if p.several:
        prefetch(<double*>&p.tables[send[AHEAD].side >> 1].scaled)
        table = &p.tables[send[NEAR].side >> 1]
        for b in range(0 if table.flipped or table.potts else min(card * card // 8 + 1, LINES)):
            prefetch(table.scaled + 8 * b)
    for b in range(count):
        message = (<vector*>(row + offset(b, count, card, width)))[0]
        cavity[b] = belief[b] - message if p.logs else belief[b] / message


cdef inline inline_void multiply_all(
    const Pass* p, const Send* sends, Py_ssize_t n, vector* out, vector* cavities, vector* own,
    Py_ssize_t card, Py_ssize_t count, Py_ssize_t group,
) noexcept nogil:
    cdef Py_ssize_t width = sizeof(vector) // 8, m = 0, i
    cdef const Table* table
    cdef bint axis, alike
    for i in range(n * count * width if p.logs else 0):
        (<double*>cavities)[i] = fast_exp((<double*>cavities)[i])
    while m < n:
        table, axis = p.tables + (sends[m].side >> 1), sends[m].side & 1
        alike = width == 8 and m + TOGETHER <= n and table.flipped != NULL
        for i in range(1, TOGETHER if alike else 0):
            alike &= sends[m + i].side == sends[m].side
        if alike:
            combine_rows(
                out + m * count, table.flipped if axis else table.scaled, cavities + m * count,
                TOGETHER, card, count, group,
            )
        else:
            multiply(out + m * count, table, axis, cavities + m * count, own, card, count, group)
        m += TOGETHER if alike else 1


cdef inline inline_void store(
    const Pass* p, const Send* sends, Py_ssize_t n, vector* fresh, const double* shares,
    Py_ssize_t card, Py_ssize_t count,
) noexcept nogil:
    """Normalise a batch of products, and blend them into their messages."""
    cdef Py_ssize_t width = sizeof(vector) // 8, m, b, i
    cdef vector last, old, value, step
    cdef double* message
    if p.logs:
        for m in range(n):
            for b in range(count):
                fresh[m * count + b] *= shares[m]
        for i in range(n * count * width):
            (<double*>fresh)[i] = fast_log((<double*>fresh)[i])
    for m in range(n):
        message = p.messages + sends[m].to * card
        last = (<vector*>(message + card - width))[0]  # before an overlap changes it
        for b in range(count):
            old, value = (<vector*>message)[b] if b < count - 1 else last, fresh[m * count + b]
            if p.logs:
                step = old - value
            else:
                value *= shares[m]
                step = (old - value) / value
            fresh[m * count + b] = step
            (<vector*>(message + offset(b, count, card, width)))[0] = (
                value * (1 - p.damping) + old * p.damping
            )
    widen(p.changes, <double*>fresh, n * count * width)


cdef inline inline_void widen(target most, const double* steps, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        most[i] = larger(most[i], fabs(steps[i]))


cdef inline inline_void multiply(
    vector* out, const Table* table, bint from_columns, vector* cavity, vector* own,
    Py_ssize_t card, Py_ssize_t count, Py_ssize_t group,
) noexcept nogil:
    """The table times a cavity, which is over its rows or its columns."""
    cdef Py_ssize_t width = sizeof(vector) // 8, last = (count - 1) * width, b, i
    cdef const double* row = table.flipped if from_columns else table.scaled
    cdef vector part
    cdef double scalar
    if card > 4 and table.potts:
        scalar = total(cavity, own, count) * table.scaled[card]
        for b in range(count):
            part = (<vector*>(table.scaled + offset(b, count, card, width)))[0]
            out[b] = (part - table.scaled[card]) * cavity[b] + scalar
    elif row == NULL:
        for i in range(count * width):
            row = table.scaled + card * (i if i < last else i - last + card - width)
            part = (<vector*>(row + card - width))[0] * cavity[count - 1] * own[0]
            for b in range(count - 1):
                part += (<vector*>row)[b] * cavity[b]
            (<double*>out)[i] = across(&part)
    else:
        combine_rows(out, row, cavity, 1, card, count, group)


cdef inline inline_void combine_rows(
    vector* out, const double* rows, vector* cavities, Py_ssize_t n, Py_ssize_t card,
    Py_ssize_t count, Py_ssize_t group,
) noexcept nogil:
    """`n` cavities times one table. They share its loads, and their sums overlap in time."""
    cdef Py_ssize_t width = sizeof(vector) // 8, last = (count - 1) * width
    cdef Py_ssize_t turn, first, m, b, i, at
    cdef vector sums[TOGETHER][GROUP]
    cdef vector part
    cdef const double* weights = <double*>cavities
    for turn in range((count + group - 1) // group):
        first = min(turn * group, count - group)
        for b in range(group):
            part = (<vector*>(rows + offset(first + b, count, card, width)))[0]
            for m in range(n):
                sums[m][b] = part * weights[m * count * width]
        for i in range(1, card):
            at = i if i < last else i + last + width - card
            for b in range(group):
                part = (<vector*>(rows + i * card + offset(first + b, count, card, width)))[0]
                for m in range(n):
                    sums[m][b] += part * weights[m * count * width + at]
        for m in range(n):
            for b in range(group):
                out[m * count + first + b] = sums[m][b]


cdef inline Py_ssize_t offset(
    Py_ssize_t b, Py_ssize_t count, Py_ssize_t card, Py_ssize_t width
) noexcept nogil:
    return b * width if b < count - 1 else card - width


cdef inline inline_double total(vector* values, vector* own, Py_ssize_t count) noexcept nogil:
    cdef vector sums = values[count - 1] * own[0] if count > 1 else values[0]
    cdef Py_ssize_t b
    for b in range(count - 1):
        sums += values[b]
    return across(&sums)
