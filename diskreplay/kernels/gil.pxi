# Releasing the GIL only for work that is worth it. Between the two calls, a kernel may use no
# Python object, and must not raise.

cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state) noexcept nogil

cdef enum:
    # Less work keeps the GIL, since getting it back from a busy thread can take 5 ms.
    LEAST_BYTES_WITHOUT_GIL = 1 << 18


cdef inline PyThreadState* release_gil_for(int64_t touched_bytes) noexcept:
    return PyEval_SaveThread() if touched_bytes >= LEAST_BYTES_WITHOUT_GIL else NULL


cdef inline void take_gil_back(PyThreadState* thread) noexcept nogil:
    if thread:
        PyEval_RestoreThread(thread)
