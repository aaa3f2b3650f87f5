"""Split CSV text into cells, and read a column of them as distinct texts or as numbers.

No string is made for a cell unless it is asked for. Quotes and leading spaces are treated as
`csv.reader(skipinitialspace=True)` treats them. Text is handled eight bytes at a time, as a *word*
whose lowest byte is the first, since a branch on each byte is mispredicted once in every cell.
"""

import numpy as np

cimport cython
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.float cimport LDBL_MANT_DIG
from libc.math cimport NAN, isinf
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy


# What a cell's spelling shows. Zero means that it is no plain number.
cpdef enum Spelling:
    WHOLE = 1  # 12 or 12.0
    REAL = 2  # any other number
    MARKED = 4  # it has a decimal mark
    EVIDENT = 8  # which could not separate thousands, as that of 1.234 could

cdef enum:
    BAND = 256  # rows that are stored by column, so that reading a column seldom misses the cache
    AHEAD = 12  # rows by which long cells are fetched early
    MOST_POWER = 27  # of ten that 64 bits of mantissa hold exactly

cdef extern from *:
    """
    #define ONES 0x0101010101010101ULL
    #define LONG_CELL (1ULL << 63)
    #define GOLDEN 0x9E3779B97F4A7C15ULL
    #ifdef __GNUC__
    #define before_flag(x) ((x) ? __builtin_ctzll(x) >> 3 : 8)
    #define prefetch(at) (__builtin_prefetch((at) - 8), __builtin_prefetch((at) + 24))
    #else
    #define before_flag(x) ((((((x) - 1) & ~(x)) >> 7 & ONES) * ONES) >> 56)
    #define prefetch(at)
    #endif
    """
    const uint64_t ONES  # times a byte, it gives a word of eight of them
    const uint64_t LONG_CELL
    const bint PY_LITTLE_ENDIAN
    const uint64_t GOLDEN  # the multiplier of Fibonacci hashing
    Py_ssize_t before_flag(uint64_t flags) nogil  # the bytes before the first with its high bit set
    void prefetch(const uint8_t* at) nogil

cdef uint64_t WHOLE_TENS[20]
cdef double DOUBLE_TENS[23]
cdef long double TENS[MOST_POWER + 1]
WHOLE_TENS[:] = [10**k for k in list(range(20))]
DOUBLE_TENS[:] = [float(10**k) for k in list(range(23))]
TENS[0] = 1
for _power in range(MOST_POWER):
    TENS[_power + 1] = 10 * TENS[_power]


cdef struct Cell:
    const uint8_t* text  # NULL for a short cell
    Py_ssize_t size
    uint64_t head  # its first word


cdef struct Parsed:
    uint64_t key  # plus 1, so that 0 is none
    double value
    uint8_t spelling


@cython.final
cdef class Grid:
    """The rows of `content`, whose lines end in a line feed. Rows count from 0.

    Each cell has a key. That of a short cell holds its text, and its size in the highest byte. With
    eight bytes or more, it is `LONG_CELL` plus a place in `letters`.
    """

    cdef uint8_t[::1] letters  # for each long cell, its size in a word, its text, and a NUL
    cdef uint64_t[::1] keys
    cdef int64_t[::1] firsts  # each row's first key
    cdef uint8_t[::1] by_column  # for each band of rows
    cdef readonly object starts  # where each row starts in the UTF-8 of `content`
    cdef readonly object widths  # how many cells each row has
    cdef readonly Py_ssize_t longest  # no cell has more bytes
    cdef readonly bint unclosed  # whether the last row ends inside quotes

    def __init__(self, str content not None, uint8_t separator):
        cdef Py_ssize_t n, lines, cells, rows
        cdef const uint8_t* text = <const uint8_t*>PyUnicode_AsUTF8AndSize(content, &n)
        with nogil:
            lines = occurrences(text, n, b"\n") + 1
            cells = occurrences(text, n, separator) + lines
        self.letters = np.empty(2 * n + 64, np.uint8)  # a long cell takes 9 or more, and adds 8
        self.keys = np.empty(cells, np.uint64)
        self.by_column = np.zeros(lines // BAND + 1, np.uint8)
        firsts, row_starts = np.empty((2, lines + 1), np.int64)
        cdef int64_t[::1] starts = row_starts
        self.firsts = firsts
        with nogil:
            rows = self.split(text, n, separator, &starts[0])
        self.starts, self.widths = row_starts[: rows + 1], firsts[1 : rows + 1] - firsts[:rows]

    cdef Py_ssize_t split(
        self, const uint8_t* text, Py_ssize_t n, uint8_t separator, int64_t* starts
    ) noexcept nogil:
        """Returns the number of rows. `text[n]` is NUL."""
        cdef uint8_t* letters = &self.letters[0]
        cdef uint64_t* keys = &self.keys[0]
        cdef uint8_t* copy = letters + 8
        cdef Py_ssize_t i = 0, cells = 0, rows = 0, longest = 7, size, run
        cdef uint64_t head
        cdef bint more
        self.firsts[0] = starts[0] = 0
        while i < n:
            more = text[i] != b"\n"
            i += not more
            while more:
                while i + 8 <= n and text[i] != b" " and text[i] != b'"':  # short cells, in place
                    head = load(text + i)
                    size = before_flag(matches(head, separator) | matches(head, b"\n"))
                    if size == 8 or text[i + size] != separator:
                        break
                    keys[cells] = short_key(head, size)
                    cells += 1
                    i += size + 1
                size = 0
                while text[i] == b" ":
                    i += 1
                while text[i] == b'"':
                    run = copy_until(text + i + 1, n - i - 1, b'"', b'"', copy + size)
                    size += run
                    i += run + 1
                    self.unclosed = i == n
                    i += i < n
                    copy[size] = b'"'
                    size += text[i] == b'"'  # two quotes stand for one
                run = copy_until(text + i, n - i, separator, b"\n", copy + size)
                size += run
                i += run
                if size < 8:
                    keys[cells] = short_key(load(copy), size)
                else:
                    keys[cells] = LONG_CELL | <uint64_t>(copy - letters)
                    memcpy(copy - 8, &size, sizeof(size))
                    longest = max(longest, size)
                    copy[size] = 0
                    copy += size + 9
                cells += 1
                more = i < n and text[i] == separator
                i += 1
            rows += 1
            self.firsts[rows], starts[rows] = cells, min(i, n)
            if rows % BAND == 0:
                self.by_column[rows // BAND - 1] = self.transpose(&self.firsts[rows - BAND])
        self.longest = longest
        return rows

    cdef bint transpose(self, const int64_t* firsts) noexcept nogil:
        """Store a band by column, if its rows have one width. Returns whether it did."""
        cdef Py_ssize_t width = firsts[1] - firsts[0], row, column
        for row in range(BAND):
            if firsts[row + 1] - firsts[row] != width:
                return False
        cdef uint64_t* keys = &self.keys[0] + firsts[0]
        cdef uint64_t* old = <uint64_t*>malloc(8 * BAND * width)
        if old == NULL:
            return False
        memcpy(old, keys, 8 * BAND * width)
        for column in range(width):
            for row in range(BAND):
                keys[column * BAND + row] = old[row * width + column]
        free(old)
        return True

    cdef inline uint64_t key(self, size_t row, size_t column) noexcept nogil:
        """A cell past the end of its row is empty."""
        if column >= <size_t>(self.firsts[row + 1] - self.firsts[row]):
            return 0
        if self.by_column[row // BAND]:
            return self.keys[self.firsts[row - row % BAND] + column * BAND + row % BAND]
        return self.keys[self.firsts[row] + column]

    cdef inline const uint8_t* place(self, uint64_t key) noexcept nogil:
        """Where a long cell's text starts."""
        return &self.letters[key - LONG_CELL if key & LONG_CELL else 8]

    cdef inline Cell cell(self, uint64_t key) noexcept nogil:
        cdef Cell cell = Cell(NULL, key >> 56, key << 8 >> 8)
        if key & LONG_CELL:
            cell.text = self.place(key)
            cell.head = load(cell.text)
            memcpy(&cell.size, cell.text - 8, sizeof(cell.size))
        return cell

    cdef inline bint equal(self, uint64_t a, uint64_t b) noexcept nogil:
        if a == b or not a & b & LONG_CELL:
            return a == b
        cdef Cell one = self.cell(a), other = self.cell(b)
        return one.size == other.size and memcmp(one.text, other.text, one.size) == 0

    cdef inline str decoded(self, uint64_t key):
        cdef Cell cell = self.cell(key)
        cdef uint8_t short_text[8]
        cdef int k
        for k in range(8):
            short_text[k] = <uint8_t>(key >> 8 * k)
        return (<const char*>(cell.text if cell.text else short_text))[: cell.size].decode("utf-8")

    def extents(self):
        """How many cells each row has, up to the last that is not white space."""
        found = self.widths.copy()
        cdef int64_t[::1] extents = found
        cdef Py_ssize_t row
        cdef uint64_t key
        for row in range(extents.shape[0]):
            while extents[row]:
                key = self.key(row, extents[row] - 1)
                if key and (32 < <uint8_t>self.cell(key).head < 128 or self.decoded(key).strip()):
                    break
                extents[row] -= 1
        return found

    def starting(self, Py_ssize_t column, const int64_t[::1] rows, uint8_t letter):
        """The rows whose cell starts with `letter` in either case, or with no visible ASCII."""
        found = np.empty(rows.shape[0], np.int64)
        cdef int64_t[::1] kept = found
        cdef Py_ssize_t i, count = 0
        cdef uint8_t first
        with nogil:
            for i in range(rows.shape[0]):
                first = <uint8_t>self.cell(self.key(rows[i], column)).head
                kept[count] = rows[i]
                count += (first | 32 == letter | 32) | (first <= 32) | (first > 127)
        return found[:count]

    def texts(self, list columns not None, Py_ssize_t row):
        return [self.decoded(self.key(row, column)) for column in columns]

    def distinct(self, Py_ssize_t column, const int64_t[::1] rows, Py_ssize_t most):
        """Each cell's code, and the texts in order of appearance. Stops once it has `most`."""
        cdef Py_ssize_t n = rows.shape[0], count = 0, i = 0
        cdef int bits = int(2 * min(n, most) + 1).bit_length()
        cdef uint64_t key, slot, mask = (<uint64_t>1 << bits) - 1
        found = np.empty(n, np.int32)
        cdef int32_t[::1] slots = np.zeros(mask + 1, np.int32), codes = found
        cdef uint64_t[::1] seen = np.empty(min(n, most), np.uint64)
        with nogil:
            while i < n and count < most:
                key = self.key(rows[i], column)
                if key & LONG_CELL:
                    prefetch(self.place(self.key(rows[min(i + AHEAD, n - 1)], column)))
                slot = hashed(self.cell(key)) >> (64 - bits)
                while slots[slot] and not self.equal(key, seen[slots[slot] - 1]):
                    slot = (slot + 1) & mask
                if not slots[slot]:
                    seen[count] = key
                    count += 1
                    slots[slot] = count
                codes[i] = slots[slot] - 1
                i += 1
        return found[:i], [self.decoded(seen[i]) for i in range(count)]

    def numbers(self, Py_ssize_t column, const int64_t[::1] rows, uint8_t mark):
        """Each cell's value as `float` gives it, and its `Spelling`; or else NaN and 0."""
        cdef Py_ssize_t n = rows.shape[0], i
        found = np.empty(n), np.empty(n, np.uint8)
        cdef double[::1] values = found[0]
        cdef uint8_t[::1] spellings = found[1]
        cdef int bits = min(12, int(n // 8 + 1).bit_length())
        cdef uint8_t[::1] room = np.zeros(sizeof(Parsed) << bits, np.uint8)
        cdef Parsed* known  # short numbers repeat, so the last of each hash is kept
        cdef uint64_t key
        with nogil:
            for i in range(n):
                key = self.key(rows[i], column)
                known = <Parsed*>&room[0]
                if key & LONG_CELL:
                    prefetch(self.place(self.key(rows[min(i + AHEAD, n - 1)], column)))
                else:
                    known += key * GOLDEN >> (64 - bits)
                if known.key != key + 1:
                    known.key, known.spelling = key + 1, parse(self.cell(key), mark, &known.value)
                values[i], spellings[i] = known.value, known.spelling
        for i in range(n):
            if (spellings[i] != 0) & (values[i] != values[i]):
                values[i] = float(self.decoded(self.key(rows[i], column)).replace(",", "."))
                if isinf(values[i]):
                    values[i], spellings[i] = NAN, 0
        return found


cdef Py_ssize_t occurrences(const uint8_t* text, Py_ssize_t n, uint8_t byte) noexcept nogil:
    cdef Py_ssize_t total = 0, start, i
    cdef uint8_t count  # a narrow sum vectorises best
    for start in range(0, n, 240):
        count = 0
        for i in range(start, min(n, start + 240)):
            count += text[i] == byte
        total += count
    return total


cdef inline uint64_t load(const uint8_t* at) noexcept nogil:
    cdef uint64_t found = 0
    cdef int k
    if PY_LITTLE_ENDIAN:
        memcpy(&found, at, 8)
    else:
        for k in range(8):
            found |= <uint64_t>at[k] << 8 * k
    return found


cdef inline uint64_t short_key(uint64_t head, Py_ssize_t size) noexcept nogil:
    return head & ((1ULL << 8 * size) - 1) | <uint64_t>size << 56


cdef inline uint64_t matches(uint64_t found, uint8_t byte) noexcept nogil:
    """A word whose first high bit, if it has any, marks the first `byte` in `found`."""
    found ^= byte * ONES
    return (found - ONES) & ~found & 0x80 * ONES


cdef inline Py_ssize_t copy_until(
    const uint8_t* text, Py_ssize_t n, uint8_t stop, uint8_t other, uint8_t* copy
) noexcept nogil:
    """Copy up to the first of two bytes, and return how many. It may write eight more."""
    cdef Py_ssize_t i = 0
    cdef uint64_t flags
    while i + 8 <= n:
        flags = matches(load(text + i), stop) | matches(load(text + i), other)
        memcpy(copy + i, text + i, 8)
        if flags:
            return i + before_flag(flags)
        i += 8
    while i < n and text[i] != stop and text[i] != other:
        copy[i] = text[i]
        i += 1
    return i


cdef inline uint64_t word(Cell cell, Py_ssize_t start) noexcept nogil:
    """Eight bytes from `start`, which is at most the size. The first past the end is NUL."""
    return load(cell.text + start) if cell.text else cell.head >> 8 * start


cdef inline uint64_t hashed(Cell cell) noexcept nogil:
    cdef uint64_t found = cell.head * GOLDEN
    cdef Py_ssize_t i
    for i in range(8, cell.size, 8):
        found = (found ^ (found >> 32) ^ load(cell.text + min(i, cell.size - 8))) * GOLDEN
    return found


cdef inline Py_ssize_t digits(Cell cell, Py_ssize_t at, uint64_t* value) noexcept nogil:
    """Append a run of digits to `value`, and return its end. Too many make `value` all ones."""
    cdef uint64_t run
    cdef Py_ssize_t count = 8
    while count == 8:
        run = word(cell, at) ^ 0x30 * ONES
        count = before_flag(((run + 0x76 * ONES) | run) & 0x80 * ONES)  # flags bytes over 9
        run = run << (32 - 4 * count) << (32 - 4 * count)
        # Join the digits in twos, fours and eights.
        run = (10 * run + (run >> 8)) & 0x00FF00FF00FF00FFULL
        run = (100 * run + (run >> 16)) & 0x0000FFFF0000FFFFULL
        run = (10000 * run + (run >> 32)) & 0xFFFFFFFFULL
        run += value[0] * WHOLE_TENS[count]
        value[0] = run if value[0] < WHOLE_TENS[19 - count] else ~0ULL
        at += count
    return at


cdef inline uint8_t parse(Cell cell, uint8_t mark, double* value) noexcept nogil:
    """The spelling. Codes, such as 007 or sixteen digits, are no plain numbers."""
    cdef uint8_t sign = <uint8_t>cell.head, spelling = 0
    cdef int negative = sign == b"-"
    cdef Py_ssize_t first = negative + (sign == b"+"), at, run, before, after = 0
    cdef uint64_t mantissa = 0, whole, exponent = 0
    cdef int64_t power
    cdef bint is_whole
    value[0] = NAN
    at = digits(cell, first, &mantissa)
    before, whole = at - first, mantissa
    if at < cell.size and <uint8_t>word(cell, at) == mark:
        run = at + 1
        at = digits(cell, run, &mantissa)
        after = at - run
        spelling = MARKED | EVIDENT * ((after != 3) | (before > 3) | (whole == 0))
    if (before + after == 0) | (before > 15) | (before > 1) & (<uint8_t>word(cell, first) == b"0"):
        return 0
    is_whole = (spelling == 0) | (0 < after) & (after <= 2) & (
        mantissa == whole * WHOLE_TENS[after & 3]
    )
    is_whole &= (at == cell.size) & (before > 0) & ((whole > 0) | (first == 0))
    power = -after
    if <uint8_t>word(cell, at) | 32 == b"e":
        sign = <uint8_t>word(cell, at + 1)
        run = at + 1 + (sign in b"+-")
        at = digits(cell, run, &exponent)
        if at == run:
            return 0
        power += <int64_t>min(exponent, 1000000000ULL) * (-1 if sign == b"-" else 1)
    if at != cell.size:
        return 0
    value[0] = scaled(mantissa, power) * (1 - 2 * negative)
    return spelling | (WHOLE if is_whole else REAL)


cdef inline double scaled(uint64_t mantissa, int64_t power) noexcept nogil:
    """`mantissa * 10**power` correctly rounded, or NaN where one operation cannot give that."""
    cdef long double wide, mirrored
    cdef int64_t size = power if power > 0 else -power
    cdef double rounded = <int64_t>mantissa
    if mantissa < 1ULL << 53 and size <= 22:
        return rounded * DOUBLE_TENS[size] if power > 0 else rounded / DOUBLE_TENS[size]
    if LDBL_MANT_DIG != 64 or mantissa == ~0ULL or size > MOST_POWER:
        return NAN
    wide = mantissa * TENS[size] if power > 0 else mantissa / TENS[size]
    rounded = <double>wide
    # Rounding twice errs only if the first lands midway between two doubles.
    mirrored = wide + (wide - rounded)
    return NAN if wide != rounded and mirrored == <double>mirrored else rounded
