"""Arrays that vector loads read quickly."""


cdef inline double[::1] aligned(allocate, Py_ssize_t size):
    """`size` floats that start on a cache line. `allocate` is `np.empty` or `np.zeros`."""
    cdef double[::1] room = allocate(size + 8)
    cdef Py_ssize_t start = -<size_t>&room[0] % 64 // 8
    return room[start:start + size]
