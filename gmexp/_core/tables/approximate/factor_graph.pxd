from libc.stdint cimport int32_t, int64_t, uint8_t


cdef enum:
    MAX_ARITY = 32  # a table has at most 2**30 entries, and each axis two states or more


cdef class FactorGraph:
    cdef readonly Py_ssize_t n, n_factors, n_states, size, widest, most_states, largest_table
    cdef readonly bint forest
    cdef readonly const int32_t[::1] variables, cards, members, ties, firsts
    cdef readonly const int64_t[::1] state_starts, starts, bounds
    cdef readonly const int64_t[::1] link_starts, places
    cdef readonly const int32_t[::1] link_factors, ranks
    cdef const int32_t[::1] member_links
    cdef const int32_t[:, ::1] onward
    cdef const uint8_t[::1] link_axes

    cdef const int32_t[::1] source_cards, source_members, homes
    cdef const int64_t[::1] source_starts, source_offsets

    cdef tuple breadth_first(
        self, const int64_t[::1] starts, const int32_t[::1] members, const int32_t[::1] hosts,
        const int64_t[::1] heads, const int32_t[::1] around, const uint8_t[::1] free,
    )
    cdef int link(self) except -1
    cdef int share_tables(
        self, const int64_t[::1] source_ties, const int64_t[::1] starts, const int32_t[::1] hosts,
        const int32_t[::1] kept,
    ) except -1
    cdef bint same_shape(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil
    cdef void transfer(
        self, double* source, double* folded, const int32_t[::1] evidence, bint back
    ) noexcept nogil
