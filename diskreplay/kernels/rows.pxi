# The compiled kernels of `rows.py`, which documents them.

cdef struct Copies:
    # Rows that have been asked for from memory, and wait to be copied.
    char* sources[BLOCK]
    char* targets[BLOCK]
    int64_t count
    int64_t width


cdef void finish(Copies* copies) noexcept nogil:
    cdef int64_t i, count = copies.count, width = copies.width
    # With a constant size, a copy is one instruction in place of a call.
    if width == 1:
        for i in range(count):
            memcpy(copies.targets[i], copies.sources[i], 1)
    elif width == 4:
        for i in range(count):
            memcpy(copies.targets[i], copies.sources[i], 4)
    elif width == 8:
        for i in range(count):
            memcpy(copies.targets[i], copies.sources[i], 8)
    else:
        for i in range(count):
            memcpy(copies.targets[i], copies.sources[i], width)
    copies.count = 0


cdef inline void copy_soon(Copies* copies, char* target, char* source) noexcept nogil:
    prefetch(source)
    if copies.width > 8:
        prefetch(source + min(copies.width - 1, CACHE_LINE))
    copies.sources[copies.count], copies.targets[copies.count] = source, target
    copies.count += 1
    if copies.count == BLOCK:
        finish(copies)


def gather(
    np.ndarray cached not None, chunks, unsigned int shift, uint32_t now, regions, path, addresses
):
    if np.PyArray_ISOBJECT(cached):
        return plain.gather(cached, chunks, shift, now, regions, path, addresses)
    cdef np.ndarray entries = exact(chunks, np.NPY_UINT32)
    cdef Ints given = ints(addresses), missing = empty(given.size)
    cdef Rows slab = rows_of(cached, cached)
    cdef np.npy_intp[64] shape
    cdef int outer = given.array.ndim, inner = cached.ndim - 1
    if outer + inner > 64 or shift > 30:
        raise ValueError("too many axes, or rows in a chunk")
    memcpy(shape, given.array.shape, outer * sizeof(np.npy_intp))
    memcpy(shape + outer, cached.shape + 1, inner * sizeof(np.npy_intp))
    cdef np.ndarray result = np.PyArray_EMPTY(outer + inner, shape, np.PyArray_TYPE(cached), 0)
    cdef uint32_t* table = <uint32_t*>np.PyArray_DATA(entries)
    cdef int64_t* address = given.at
    cdef char* out = np.PyArray_BYTES(result)
    cdef int64_t i, chunk, row, count = given.size, chunk_count = size(entries) // 2, miss_count = 0
    cdef bint is_sound = True
    cdef Copies copies
    copies.count, copies.width = 0, slab.width
    with nogil:
        for i in range(count):
            if i + 16 < count and not outside(address[i + 16] >> shift, chunk_count):
                prefetch(table + 2 * (address[i + 16] >> shift))
            chunk = address[i] >> shift
            if outside(chunk, chunk_count) or table[2 * chunk] == ABSENT:
                is_sound &= chunk >= 0
                missing.at[miss_count] = i
                miss_count += 1
                continue
            row = address[i] + ((table[2 * chunk] - chunk) << shift)
            if row >= slab.count:
                is_sound = False
                break
            table[2 * chunk + 1] = now
            copy_soon(&copies, out + i * slab.width, slab.start + row * slab.width)
        finish(&copies)
    require(is_sound)
    for region in regions:
        if miss_count:
            miss_count = gather_region(region, path, cached, out, address, missing.at, miss_count)
    return result, missing.array[:miss_count] if miss_count else None


cdef int64_t gather_region(
    region, path, np.ndarray like, char* out, int64_t* address, int64_t* miss, int64_t miss_count
) except -1:
    """Copy the missing rows that the region has. Leaves the others in `miss`, and counts them."""
    cdef int64_t start, stop, i, row, left = 0, number_count = -1
    start, stop, arrays, numbers = region
    while left < miss_count and not start <= address[miss[left]] < stop:
        left += 1
    if left == miss_count:
        return left
    cdef np.ndarray array = arrays[path], row_numbers
    cdef Rows rows = rows_of(<np.ndarray?>array, like)
    cdef int32_t* row_number = NULL
    if numbers is not None:
        row_numbers = converted(numbers, np.NPY_INT32)
        row_number, number_count = <int32_t*>np.PyArray_DATA(row_numbers), size(row_numbers)
    cdef bint is_sound = True
    cdef Copies copies
    copies.count, copies.width = 0, rows.width
    with nogil:
        for i in range(left, miss_count):
            if not start <= address[miss[i]] < stop:
                miss[left] = miss[i]
                left += 1
                continue
            row = address[miss[i]] - start
            if number_count >= 0:
                row = -1 if outside(row, number_count) else row_number[row] - 1
            if outside(row, rows.count):
                is_sound = False
                break
            copy_soon(&copies, out + miss[i] * rows.width, rows.start + row * rows.width)
        finish(&copies)
    require(is_sound)
    return left


def copy_rows(np.ndarray source not None, rows, np.ndarray out not None, places):
    if np.PyArray_ISOBJECT(source):
        return plain.copy_rows(source, rows, out, places)
    cdef Rows read = rows_of(source, out), written = rows_of(exact(out, np.PyArray_TYPE(out)), out)
    cdef Ints row = ints(rows), place = ints(places, row)
    cdef int64_t i, width = read.width
    cdef Copies copies
    copies.count, copies.width = 0, width
    require_inside(row, read.count)
    require_inside(place, written.count)
    with nogil:
        for i in range(row.size):
            copy_soon(&copies, written.start + place.at[i] * width, read.start + row.at[i] * width)
        finish(&copies)


def rows_differ(np.ndarray left not None, left_rows, np.ndarray right not None, right_rows):
    if np.PyArray_ISOBJECT(left):
        return plain.rows_differ(left, left_rows, right, right_rows)
    cdef Rows one = rows_of(left, right), other = rows_of(right, left)
    cdef Ints row = ints(left_rows), other_row = ints(right_rows, row)
    cdef np.npy_intp count = row.size
    cdef np.ndarray result = np.PyArray_EMPTY(1, &count, np.NPY_BOOL, 0)
    cdef char* differs = np.PyArray_BYTES(result)
    cdef int64_t i, width = one.width
    require_inside(row, one.count)
    require_inside(other_row, other.count)
    with nogil:
        for i in range(count):
            differs[i] = 0 != memcmp(
                one.start + row.at[i] * width, other.start + other_row.at[i] * width, width
            )
    return result


def group(keys, places, unsigned int shift):
    cdef Ints key = ints(keys), given = ints(places)
    cdef Ints order = empty(given.size), spare = empty(given.size)
    cdef Ints numbers = empty(given.size), edges = empty(given.size + 1)
    cdef int64_t* source = given.at
    cdef int64_t[(1 << DIGIT) + 1] starts
    cdef int64_t digit, i, number, skipped, mask = (1 << DIGIT) - 1, last = -1, bits = 0, count = 0
    cdef bint is_sorted = True
    require_inside(given, key.size)
    require(shift < 63)
    for i in range(given.size):
        number = key.at[given.at[i]] >> shift
        bits, is_sorted, last = bits | number, is_sorted and number >= last, number
    require(bits >= 0)
    # A stable sort by each digit of the numbers, from the lowest.
    for digit in range(0 if is_sorted else (int(bits).bit_length() + DIGIT - 1) // DIGIT):
        order, spare, skipped = spare, order, shift + DIGIT * digit
        with nogil:
            memset(starts, 0, sizeof(starts))
            for i in range(given.size):
                starts[((key.at[source[i]] >> skipped) & mask) + 1] += 1
            for i in range(1 << DIGIT):
                starts[i + 1] += starts[i]
            for i in range(given.size):
                number = (key.at[source[i]] >> skipped) & mask
                order.at[starts[number]] = source[i]
                starts[number] += 1
        source = order.at
    cdef Ints packed = spare  # The sort is done with it.
    with nogil:
        for i in range(given.size):
            order.at[i], number = source[i], key.at[source[i]] >> shift
            if not count or number != numbers.at[count - 1]:
                numbers.at[count], edges.at[count] = number, i
                count += 1
            packed.at[i] = key.at[source[i]] + ((count - 1 - number) << shift)
        edges.at[count] = given.size
    return numbers.array[:count], edges.array[: count + 1], order.array, packed.array
