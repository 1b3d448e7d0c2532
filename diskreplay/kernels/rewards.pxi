# The compiled kernels of `rewards.py`, which documents them.

cdef enum:
    # NumPy adds up to this many numbers in 8 interleaved sums, and splits any more.
    LONGEST_UNSPLIT_SUM = 128


cdef inline void sum_rows(
    const cython.floating* rewards, const double* powers, cython.floating* sums,
    int64_t count, int64_t length,
) noexcept nogil:
    """Adds in the order of NumPy's `sum`."""
    cdef int64_t i, k, interleaved = length - length % 8
    cdef double[8] parts
    cdef double total
    for i in range(count):
        total = 0
        if interleaved:
            memset(parts, 0, sizeof(parts))
            for k in range(interleaved):
                parts[k & 7] += rewards[k] * powers[k]
            total = (parts[0] + parts[1]) + (parts[2] + parts[3])
            total += (parts[4] + parts[5]) + (parts[6] + parts[7])
        for k in range(interleaved, length):
            total += rewards[k] * powers[k]
        sums[i] = <cython.floating>total
        rewards += length


def discounted_sums(np.ndarray rewards not None, gamma_powers):
    cdef int kind = np.PyArray_TYPE(rewards)
    if not (kind in (np.NPY_FLOAT32, np.NPY_FLOAT64) and np.PyArray_ISCARRAY_RO(rewards)
            and rewards.ndim >= 2 and rewards.shape[1] <= LONGEST_UNSPLIT_SUM
            and size(rewards) == rewards.shape[0] * rewards.shape[1] > 0):
        return plain.discounted_sums(rewards, gamma_powers)
    cdef np.ndarray powers = converted(gamma_powers, np.NPY_FLOAT64)
    cdef int64_t count = rewards.shape[0], length = rewards.shape[1]
    require(length <= size(powers))
    cdef np.npy_intp[64] shape
    memcpy(shape, rewards.shape + 1, (rewards.ndim - 1) * sizeof(np.npy_intp))
    shape[0] = count
    cdef np.ndarray sums = np.PyArray_EMPTY(rewards.ndim - 1, shape, kind, 0)
    cdef double* power = <double*>np.PyArray_DATA(powers)
    cdef void* source = np.PyArray_DATA(rewards)
    cdef void* target = np.PyArray_DATA(sums)
    cdef PyThreadState* thread = release_gil_for(count * length * sizeof(double))
    if kind == np.NPY_FLOAT32:
        sum_rows(<float*>source, power, <float*>target, count, length)
    else:
        sum_rows(<double*>source, power, <double*>target, count, length)
    take_gil_back(thread)
    return sums


def sum_to_episode_ends(values, lengths, factors):
    cdef np.ndarray array = exact(values, np.NPY_FLOAT64)
    cdef np.ndarray factor_array = converted(factors, np.NPY_FLOAT64)
    cdef Ints length = ints(lengths)
    cdef Rows rows = rows_of(array, array)
    cdef double* sums = <double*>rows.start
    cdef double* factor_of = <double*>np.PyArray_DATA(factor_array)
    cdef double factor
    cdef int64_t i, k, number, start, stop, shift, total = 0, width = rows.width // sizeof(double)
    cdef int64_t pass_count = size(factor_array)
    require_inside(length, rows.count + 1)
    for i in range(length.size):
        total += length.at[i]
    require(total == rows.count and pass_count < 63)
    cdef PyThreadState* thread = release_gil_for(pass_count * total * rows.width)
    for number in range(pass_count):
        factor, stop = factor_of[number], 0
        shift = min(<int64_t>1 << number, total) * width
        for i in range(length.size):
            start, stop = stop, stop + length.at[i] * width
            for k in range(start, stop - shift):
                sums[k] += factor * sums[k + shift]
            for k in range(max(start, stop - shift), min(stop, total * width - shift)):
                sums[k] += 0.0  # As in the twin, this turns -0 into 0.
    take_gil_back(thread)
