from libc.stdint cimport int32_t, int64_t, uint8_t

from .messages cimport MAX_LANES
from .sweep cimport MAX_AXES, Algebra, Sweep


cdef enum Step:
    UP
    DOWN


cdef class Propagator:
    cdef const int32_t[::1] variables, cards, separators, children, owned, members
    cdef const int64_t[::1] separator_starts, child_starts, owned_starts, starts, offsets
    cdef Py_ssize_t root
    cdef list sweeps
    cdef Sweep sweep
    cdef object share
    cdef Py_ssize_t n_threads
    cdef readonly Py_ssize_t room, spare_room, most_lanes

    cdef const double[:, ::1] log_tables, scaled_tables
    cdef const double[::1] log_scales
    cdef bint scalable

    cdef double[::1] messages, spare, peaks, indicator
    cdef int64_t[::1] places, spare_places  # where each bucket's message starts
    cdef int32_t[::1] live, first  # the states left to each bucket's variable
    cdef int32_t[::1] axis_of
    cdef uint8_t[::1] needed
    cdef int64_t axis_cards[MAX_AXES]
    cdef int32_t axis_buckets[MAX_AXES]
    cdef double log_mass[MAX_LANES]
    cdef Py_ssize_t n_axes, lanes, row
    cdef double size
    cdef bint logs, masked, unsafe, alone
    cdef double* out  # of an upward visit
    cdef const int32_t[:, ::1] evidence
    cdef const int64_t[::1] marginal_places
    cdef double* marginals
    cdef double* statistics
    cdef Py_ssize_t n_rows

    cdef void observe(self, Py_ssize_t row, Py_ssize_t lanes) noexcept nogil
    cdef int sum_upward(self, Py_ssize_t n_buckets) except -1 nogil
    cdef int upward(self, Algebra algebra, Py_ssize_t n_buckets) except -1 nogil
    cdef int maximise(self, Py_ssize_t bucket, double* out, Py_ssize_t size) except -1 nogil
    cdef int sum_around_peaks(
        self, Py_ssize_t bucket, double* out, Py_ssize_t size
    ) except -1 nogil
    cdef Py_ssize_t renormalise(self, Py_ssize_t bucket) except -1 nogil
    cdef int downward(self) except -1 nogil
    cdef inline void send_down(self, Py_ssize_t bucket, Py_ssize_t belief) noexcept nogil
    cdef void enter(self, Py_ssize_t bucket) noexcept nogil
    cdef inline void add_axis(self, Py_ssize_t bucket) noexcept nogil
    cdef int visit(self, Py_ssize_t bucket, Step step, Algebra algebra) except -1 nogil
    cdef int visit_shared(self, Py_ssize_t bucket, Step step, Algebra algebra) except -1 with gil
    cdef int visit_part(
        self, Sweep sweep, Py_ssize_t bucket, Step step, Algebra algebra,
        Py_ssize_t part, Py_ssize_t parts,
    ) except -1 nogil
    cdef inline Py_ssize_t marginal_place(self, Py_ssize_t bucket) noexcept nogil
    cdef int add_inputs(self, Sweep sweep, Py_ssize_t bucket) except -1 nogil
    cdef void add_message(
        self, Sweep sweep, Py_ssize_t sender, const double* data, bint output
    ) noexcept nogil
    cdef void add_tables(
        self, Sweep sweep, Py_ssize_t bucket, const double* tables, bint output
    ) noexcept nogil
    cdef void add_unary(
        self, Sweep sweep, Py_ssize_t bucket, const double* data, Py_ssize_t stride, bint output
    ) noexcept nogil
