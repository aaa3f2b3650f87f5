from libc.stdint cimport int32_t, int64_t

from .operand cimport MAX_AXES, Operand


cdef enum Algebra:
    SUM_PRODUCT  # multiply the inputs, and add into the outputs
    MAX_SUM  # add the inputs, and keep the largest in the outputs
    SUM_EXP  # add the inputs, exponentiate, and add into the outputs


cdef class Sweep:
    cdef Operand* operands
    cdef int64_t* strides
    cdef int32_t* indices
    cdef double* tiles
    cdef Py_ssize_t operand_room, stride_room, index_room, tile_room
    cdef int64_t cards[MAX_AXES]
    cdef int64_t counters[MAX_AXES]
    cdef int32_t inputs[MAX_AXES + 1]
    cdef int32_t outputs[MAX_AXES + 1]
    cdef int32_t lates
    cdef Py_ssize_t n_axes, n_outer, n_operands, tile, pitch, work
    cdef Algebra algebra

    cdef int begin(
        self, const int64_t* cards, Py_ssize_t n_axes, Py_ssize_t most_operands
    ) except -1 nogil
    cdef int64_t* add(self, const double* data, bint output) noexcept nogil
    cdef int run(self, Algebra algebra, Py_ssize_t part, Py_ssize_t parts) except -1 nogil
    cdef int run_packed(self) except -1 nogil
    cdef bint narrow(self, Py_ssize_t part, Py_ssize_t parts) noexcept nogil
    cdef void lay_out(self, Py_ssize_t k) noexcept nogil
    cdef double* locate(self, const Operand* operand, Py_ssize_t level) noexcept nogil
    cdef int descend(
        self, Py_ssize_t level, const double* product, double scalar, double* total
    ) except -1 nogil
