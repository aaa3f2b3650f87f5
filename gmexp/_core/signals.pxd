"""Ctrl-C in loops that do not hold the GIL."""

from cpython.exc cimport PyErr_CheckSignals


cdef inline int heed_signals(Py_ssize_t* work, Py_ssize_t more) except -1 nogil:
    """Add `more` to a count of `work`, in vectorised operations, and check for Ctrl-C a few times
    a second. Returns whether it checked."""
    work[0] += more
    if work[0] <= 1 << 27:
        return False
    work[0] = 0
    with gil:
        PyErr_CheckSignals()
    return True
