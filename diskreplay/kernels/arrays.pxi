# Taking hold of arrays, and checking indexes, for all kernels.

cdef np.ndarray exact(object given, int kind):
    """An array to change in place."""
    if not (np.PyArray_Check(given) and np.PyArray_ISCARRAY(given)
            and np.PyArray_TYPE(given) == kind):
        raise TypeError("expected a contiguous, writable array of another dtype")
    return <np.ndarray>given


cdef np.ndarray converted(object given, int kind):
    """An array to read: the same one if it is contiguous and of that dtype."""
    if np.PyArray_Check(given) and np.PyArray_ISCARRAY_RO(given) and np.PyArray_TYPE(given) == kind:
        return <np.ndarray>given
    return np.PyArray_FROM_OTF(given, kind, np.NPY_ARRAY_IN_ARRAY)


cdef inline int64_t size(np.ndarray array) noexcept:
    cdef int64_t axis, count = 1
    for axis in range(array.ndim):
        count *= array.shape[axis]
    return count


cdef void* borrowed(object given, int kind, int64_t count) except? NULL:
    """The `count` entries of an array to read, which the caller keeps alive."""
    if not (np.PyArray_Check(given) and np.PyArray_ISCARRAY_RO(given)
            and np.PyArray_TYPE(given) == kind):
        raise TypeError("expected a contiguous array of another dtype")
    if size(<np.ndarray>given) != count:
        raise ValueError("the arrays differ in size")
    return np.PyArray_DATA(<np.ndarray>given)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Ints:
    """A flat view of int64. Unlike a typed memoryview, it is made without the buffer protocol."""
    cdef np.ndarray array
    cdef int64_t* at
    cdef int64_t size


cdef Ints view(np.ndarray array):
    cdef Ints made = Ints.__new__(Ints)
    made.array, made.at, made.size = array, <int64_t*>np.PyArray_DATA(array), size(array)
    return made


cdef Ints ints(object given, Ints like=None):
    """To read. It must be as long as `like`."""
    cdef Ints made = view(converted(given, np.NPY_INT64))
    if like is not None and made.size != like.size:
        raise ValueError("the arrays differ in size")
    return made


cdef inline Ints changeable(object given):
    return view(exact(given, np.NPY_INT64))


cdef inline Ints empty(np.npy_intp count):
    return view(np.PyArray_EMPTY(1, &count, np.NPY_INT64, 0))


cdef inline Ints empty_like(Ints other):
    return view(np.PyArray_EMPTY(other.array.ndim, other.array.shape, np.NPY_INT64, 0))


cdef inline bint outside(int64_t index, int64_t count) noexcept nogil:
    return <uint64_t>index >= <uint64_t>count


cdef int require(bint is_inside) except -1:
    if not is_inside:
        raise IndexError("an index is outside its array")
    return 0


cdef int require_inside(Ints indexes, int64_t count) except -1:
    cdef bint is_any_outside = False
    cdef int64_t i
    for i in range(indexes.size):
        is_any_outside |= outside(indexes.at[i], count)
    return require(not is_any_outside)


cdef struct Rows:
    char* start
    int64_t count
    int64_t width


cdef Rows rows_of(np.ndarray array, np.ndarray like) except *:
    """The rows of a contiguous array of numbers, which are of the same kind as those of `like`."""
    cdef Rows rows
    cdef int64_t axis
    if not (array.ndim and array.ndim == like.ndim and np.PyArray_IS_C_CONTIGUOUS(array)
            and np.PyArray_ISNUMBER(array) and np.PyArray_ISNOTSWAPPED(array)
            and np.PyArray_EquivArrTypes(array, like)):
        raise TypeError("expected contiguous arrays of numbers, of one dtype")
    rows.start, rows.count = np.PyArray_BYTES(array), array.shape[0]
    rows.width = np.PyArray_ITEMSIZE(array)
    for axis in range(1, array.ndim):
        if array.shape[axis] != like.shape[axis]:
            raise ValueError("the arrays' rows differ in shape")
        rows.width *= array.shape[axis]
    return rows
