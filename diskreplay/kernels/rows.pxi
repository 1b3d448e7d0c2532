# The compiled kernels of `rows.py`, which documents them.

cdef enum:
    COPIES_AT_ONCE = 1024
    # How far ahead of its use a chunk's entry, and a row, is asked for from memory.
    ENTRIES_AHEAD = 64
    ROWS_AHEAD = 96

cdef np.ndarray NO_FLAGS = np.PyArray_FROM_OTF([], np.NPY_BOOL, 0)


cdef struct Copies:
    # Rows whose places are known, and which wait to be copied.
    char* sources[COPIES_AT_ONCE]
    char* targets[COPIES_AT_ONCE]
    int64_t sizes[COPIES_AT_ONCE]
    int64_t count


cdef inline void prefetch_row(const char* source, int64_t size) noexcept nogil:
    prefetch(source)
    if size > 8:  # The processor goes on by itself after the first lines.
        prefetch(source + min(size - 1, CACHE_LINE))
    if size > CACHE_LINE + 1:
        prefetch(source + min(size - 1, 2 * CACHE_LINE))


cdef void finish(Copies* copies) noexcept nogil:
    cdef int64_t i, size, count = copies.count
    for i in range(min(ROWS_AHEAD, count)):
        prefetch_row(copies.sources[i], copies.sizes[i])
    for i in range(count):
        if i + ROWS_AHEAD < count:
            prefetch_row(copies.sources[i + ROWS_AHEAD], copies.sizes[i + ROWS_AHEAD])
        size = copies.sizes[i]
        # With a constant size, a copy is one instruction in place of a call.
        if size == 4:
            memcpy(copies.targets[i], copies.sources[i], 4)
        elif size == 1:
            memcpy(copies.targets[i], copies.sources[i], 1)
        elif size == 8:
            memcpy(copies.targets[i], copies.sources[i], 8)
        else:
            memcpy(copies.targets[i], copies.sources[i], size)
    copies.count = 0


cdef inline void copy_soon(Copies* copies, char* target, char* source, int64_t size) noexcept nogil:
    cdef int64_t count = copies.count
    copies.sources[count], copies.targets[count], copies.sizes[count] = source, target, size
    copies.count = count + 1
    if copies.count == COPIES_AT_ONCE:
        finish(copies)


cdef struct Gathering:
    # The arguments and the results of reading one column from its slab and its mapped chunks.
    Rows slab
    uint32_t* chunks
    int64_t chunk_count
    uint64_t* entries
    int64_t entry_count
    unsigned int shift
    uint32_t now
    int64_t* addresses
    int64_t count
    char* out
    int64_t* missing
    int64_t miss_count
    bint is_sound


cdef inline char* mapped_chunk(uint64_t* entry, int64_t chunk_bytes) noexcept nogil:
    """The rows of a chunk that has an entry, or NULL if they fail their checksum."""
    if entry[0] & (IS_CHECKED | WAS_USED) != IS_CHECKED | WAS_USED:
        if not entry[0] & IS_CHECKED and not (
            seems_written(rows_at(entry[0]), chunk_bytes)
            and has_its_checksum(rows_at(entry[0]), chunk_bytes)
        ):
            return NULL
        entry[0] |= IS_CHECKED | WAS_USED
    return rows_at(entry[0])


cdef void copy_cached(void* argument) noexcept nogil:
    cdef Gathering job = (<Gathering*>argument)[0]
    cdef int64_t* address = job.addresses
    cdef int64_t i = 0, k, chunk, row, length, width = job.slab.width, mask = (1 << job.shift) - 1
    cdef char* source
    cdef Copies copies
    copies.count = 0
    for k in range(min(ENTRIES_AHEAD, job.count)):
        prefetch_entry(&job, address[k] >> job.shift)
    while i < job.count:
        if i + ENTRIES_AHEAD < job.count:
            prefetch_entry(&job, address[i + ENTRIES_AHEAD] >> job.shift)
        chunk, row, length, source = address[i] >> job.shift, address[i] & mask, 1, NULL
        # Consecutive rows of one chunk are copied as one.
        while i + length < job.count and address[i + length] == address[i] + length and row + length <= mask:
            length += 1
        if not outside(chunk, job.entry_count) and job.entries[chunk]:
            source = mapped_chunk(job.entries + chunk, width << job.shift)
        if not source and not outside(chunk, job.chunk_count) and job.chunks[2 * chunk] != ABSENT:
            if (<int64_t>job.chunks[2 * chunk] << job.shift) + row + length > job.slab.count:
                job.is_sound = False
                break
            job.chunks[2 * chunk + 1] = job.now
            source = job.slab.start + (<int64_t>job.chunks[2 * chunk] << job.shift) * width
        if source:
            copy_soon(&copies, job.out + i * width, source + row * width, length * width)
            # Padding repeats a row, which need not be looked up again.
            while i + length < job.count and address[i + length] == address[i]:
                copy_soon(&copies, job.out + (i + length) * width, source + row * width, width)
                length += 1
        else:
            job.is_sound &= chunk >= 0
            for k in range(i, i + length):
                job.missing[job.miss_count] = k
                job.miss_count += 1
        i += length
    finish(&copies)
    (<Gathering*>argument)[0] = job


cdef void unpack_cached(Gathering* given) noexcept nogil:
    cdef Gathering job = given[0]
    cdef int64_t i, address, chunk
    cdef uint8_t* bits = <uint8_t*>job.slab.start
    for i in range(job.count):
        if not outside(job.addresses[i] >> 3, job.slab.count):
            prefetch(bits + (job.addresses[i] >> 3))
            prefetch_entry(&job, job.addresses[i] >> job.shift)
    for i in range(job.count):
        address = job.addresses[i]
        chunk = address >> job.shift
        if outside(chunk, job.chunk_count) or job.chunks[2 * chunk] == ABSENT:
            job.is_sound &= chunk >= 0
            job.missing[job.miss_count] = i
            job.miss_count += 1
        elif address >> 3 < job.slab.count:
            job.out[i] = bits[address >> 3] >> (address & 7) & 1
        else:
            job.is_sound = False
    given[0] = job


cdef inline void prefetch_entry(Gathering* job, int64_t chunk) noexcept nogil:
    if not outside(chunk, job.entry_count):
        prefetch(job.entries + chunk)
    elif not outside(chunk, job.chunk_count):
        prefetch(job.chunks + 2 * chunk)


cdef void copy_from_files(void* argument) noexcept nogil:
    """Like `copy_cached`, but it gives up wherever a file was truncated.

    The system raises SIGBUS only for whole pages, and fills the rest of the last page with zeros.
    """
    cdef Gathering* job = <Gathering*>argument
    cdef int64_t i, chunk, end, width = job.slab.width
    cdef uint64_t entry
    copy_cached(job)
    for i in range(job.count if job.is_sound else 0):
        if job.out[(i + 1) * width - 1]:
            continue
        chunk = job.addresses[i] >> job.shift
        entry = 0 if outside(chunk, job.entry_count) else job.entries[chunk]
        end = (job.addresses[i] - (chunk << job.shift) + 1) * width
        if (
            entry & IS_IN_FILE and entry & IS_CHECKED
            and may_be_cut_off(rows_at(entry) + end - 1)
            and not has_its_checksum(rows_at(entry), width << job.shift)
        ):
            give_up()


def gather(dict slabs not None, wanted, uint32_t now, regions):
    cdef dict arrays = {}, misses = {}
    cdef MappedChunks mapped
    cdef np.ndarray cached
    cdef int was_blocked = -1
    try:
        for path, addresses in wanted.items():
            slab = slabs[path]
            cached, mapped = slab.rows, slab.mapped
            if np.PyArray_ISOBJECT(<np.ndarray?>cached):
                texts, missing_texts = plain.gather(slabs, {path: addresses}, now, regions)
                arrays.update(texts)
                misses.update(missing_texts)
                continue
            if mapped is not None and mapped.file_bytes and was_blocked < 0:
                was_blocked = begin_guard()
            arrays[path], missing = gather_column(slab, cached, mapped, now, regions, path, addresses)
            if missing is not None:
                misses[path] = missing
    finally:
        if was_blocked >= 0:
            end_guard(was_blocked)
    return arrays, misses


cdef inline np.ndarray prepare_gathering(
    Gathering* job, np.ndarray cached, np.ndarray chunks, MappedChunks mapped, unsigned int shift,
    bint is_packed, uint32_t now, np.npy_intp* outer_shape, int outer,
):
    """Fill in all of `job` but its addresses and `missing`, and return the array for its rows."""
    cdef np.npy_intp[64] shape
    cdef int inner = cached.ndim - 1
    job.slab, job.shift, job.now = rows_of(cached, cached), shift, now
    if outer + inner > 64 or job.shift > 30:
        raise ValueError("too many axes, or rows in a chunk")
    memcpy(shape, outer_shape, outer * sizeof(np.npy_intp))
    memcpy(shape + outer, cached.shape + 1, inner * sizeof(np.npy_intp))
    cdef np.ndarray like = NO_FLAGS if is_packed else cached
    if is_packed and (inner or job.slab.width != 1):
        raise TypeError("expected bits in an array of bytes")
    cdef np.ndarray result = np.PyArray_EMPTY(outer + inner, shape, np.PyArray_TYPE(like), 0)
    job.chunks, job.chunk_count = <uint32_t*>np.PyArray_DATA(chunks), size(chunks) // 2
    job.out, job.miss_count, job.is_sound, job.entry_count = np.PyArray_BYTES(result), 0, True, 0
    if mapped is not None and mapped.chunk_count:
        require(mapped.chunk_bytes == job.slab.width << job.shift)
        job.entries, job.entry_count = <uint64_t*>mapped.entries.at, mapped.entries.size
    return result


cdef tuple gather_column(
    slab, np.ndarray cached, MappedChunks mapped, uint32_t now, regions, path, addresses
):
    cdef np.ndarray chunks = exact(slab.chunks, np.NPY_UINT32)
    cdef Ints given = ints(addresses), missing = empty(given.size)
    cdef bint is_packed = slab.is_packed
    cdef Gathering job
    cdef np.ndarray like = NO_FLAGS if is_packed else cached, result = prepare_gathering(
        &job, cached, chunks, mapped, slab.shift, is_packed, now, given.array.shape, given.array.ndim
    )
    job.addresses, job.count, job.missing = given.at, given.size, missing.at
    cdef bint reads_files = job.entry_count and mapped.file_bytes, has_survived = True
    cdef PyThreadState* thread = release_gil_for(job.count * job.slab.width)
    if is_packed:
        unpack_cached(&job)
    elif reads_files:
        has_survived = survives(copy_from_files, &job)
    else:
        copy_cached(&job)
    take_gil_back(thread)
    if not has_survived:
        mapped.remove_files()
        return gather_column(slab, cached, mapped, now, regions, path, addresses)
    require(job.is_sound)
    for region in regions:
        if job.miss_count:
            job.miss_count = gather_region(
                region, path, like, job.out, given.at, missing.at, job.miss_count
            )
    return result, missing.array[: job.miss_count] if job.miss_count else None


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
    copies.count = 0
    cdef PyThreadState* thread = release_gil_for(miss_count * rows.width)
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
        copy_soon(&copies, out + miss[i] * rows.width, rows.start + row * rows.width, rows.width)
    finish(&copies)
    take_gil_back(thread)
    require(is_sound)
    return left


cdef struct RangeGathering:
    # Here `addresses` are the ranges' first addresses, and `missing` are indexes of ranges.
    Gathering column
    int64_t* counts
    int64_t* places
    int64_t row_count
    bint is_packed


cdef inline void unpack_bits(char* out, uint8_t* bits, int64_t first, int64_t stop) noexcept nogil:
    cdef uint64_t flags
    while first < stop:
        if first & 7 or stop - first < 8:
            out[0] = bits[first >> 3] >> (first & 7) & 1
            out, first = out + 1, first + 1
            continue
        # Byte k keeps only bit k of a copy of the bits. Adding 0x7F carries that to its top bit.
        flags = (bits[first >> 3] * 0x0101010101010101ULL) & 0x8040201008040201ULL
        flags = (flags + 0x7F7F7F7F7F7F7F7FULL) >> 7 & 0x0101010101010101ULL
        memcpy(out, &flags, 8)
        out, first = out + 8, first + 8


cdef inline bint copy_from_chunk(
    Gathering* job, bint is_packed, char* out, int64_t address, int64_t length
) noexcept nogil:
    """Copy consecutive rows of one chunk, and say whether that chunk is cached."""
    cdef int64_t chunk = address >> job.shift, width = job.slab.width, first_row
    cdef int64_t row = address - (chunk << job.shift)
    cdef char* source
    if not outside(chunk, job.entry_count) and job.entries[chunk]:
        source = mapped_chunk(job.entries + chunk, width << job.shift)
        if source:
            memcpy(out, source + row * width, length * width)
            # The file may have been truncated, as in `copy_from_files`.
            if (
                job.entries[chunk] & IS_IN_FILE and may_be_cut_off(source + (row + length) * width - 1)
                and not has_its_checksum(source, width << job.shift)
            ):
                give_up()
            return True
    if outside(chunk, job.chunk_count) or job.chunks[2 * chunk] == ABSENT:
        return False
    if is_packed:
        job.is_sound &= (address + length - 1) >> 3 < job.slab.count
        if job.is_sound:
            unpack_bits(out, <uint8_t*>job.slab.start, address, address + length)
        return True
    first_row = (<int64_t>job.chunks[2 * chunk] << job.shift) + row
    job.is_sound &= first_row + length <= job.slab.count
    if job.is_sound:
        job.chunks[2 * chunk + 1] = job.now
        memcpy(out, job.slab.start + first_row * width, length * width)
    return True


cdef void copy_ranges(void* argument) noexcept nogil:
    cdef RangeGathering* ranges = <RangeGathering*>argument
    cdef Gathering* job = &ranges.column
    cdef int64_t i, address, stop, length, filled = 0, width = job.slab.width
    cdef int64_t chunk_rows = 1 << job.shift
    cdef bint is_cached
    for i in range(job.count):
        prefetch_entry(job, job.addresses[i] >> job.shift)
    for i in range(job.count):
        address, stop = job.addresses[i], job.addresses[i] + ranges.counts[i]
        if not (
            0 <= address <= stop and filled <= ranges.places[i]
            and 0 <= ranges.counts[i] <= ranges.row_count - ranges.places[i]
        ):
            job.is_sound = False
            return
        memset(job.out + filled * width, 0, (ranges.places[i] - filled) * width)
        filled, is_cached = ranges.places[i], True
        while address < stop:
            length = min(stop - address, chunk_rows - (address & (chunk_rows - 1)))
            is_cached &= copy_from_chunk(job, ranges.is_packed, job.out + filled * width, address, length)
            address, filled = address + length, filled + length
        if not is_cached:
            job.missing[job.miss_count] = i
            job.miss_count += 1
    memset(job.out + filled * width, 0, (ranges.row_count - filled) * width)


cdef int copy_region_ranges(RangeGathering* ranges, region, path, np.ndarray like) except -1:
    """Copy the missing ranges that the region has, and leave the others in `missing`."""
    cdef Gathering* job = &ranges.column
    cdef int64_t start, stop, i, index, row, count, left = 0
    cdef Rows rows
    cdef PyThreadState* thread
    start, stop, arrays, numbers = region
    for i in range(job.miss_count):
        index = job.missing[i]
        row, count = job.addresses[index] - start, ranges.counts[index]
        if numbers is not None or not start <= job.addresses[index] <= stop - count:
            job.missing[left] = index
            left += 1
            continue
        array = arrays[path]
        rows = rows_of(<np.ndarray?>array, like)
        require(0 <= row <= rows.count - count)
        thread = release_gil_for(count * rows.width)
        memcpy(job.out + ranges.places[index] * rows.width, rows.start + row * rows.width, count * rows.width)
        take_gil_back(thread)
    job.miss_count = left
    return 0


def gather_ranges(slab, ranges, uint32_t now, regions, path):
    cdef Ints starts = ints(ranges[0]), counts = ints(ranges[1], starts)
    cdef Ints places = ints(ranges[2], starts), missing = empty(starts.size)
    cdef np.ndarray cached = slab.rows, chunks = exact(slab.chunks, np.NPY_UINT32)
    cdef MappedChunks mapped = slab.mapped
    cdef np.npy_intp[2] shape
    shape[0], shape[1] = ranges[3]
    cdef RangeGathering job
    job.is_packed = slab.is_packed
    cdef np.ndarray result = prepare_gathering(
        &job.column, cached, chunks, mapped, slab.shift, job.is_packed, now, shape, 2
    )
    job.column.addresses, job.column.count, job.column.missing = starts.at, starts.size, missing.at
    job.counts, job.places, job.row_count = counts.at, places.at, shape[0] * shape[1]
    cdef bint reads_files = job.column.entry_count and mapped.file_bytes, has_survived = True
    cdef int was_blocked = begin_guard() if reads_files else -1
    cdef PyThreadState* thread = release_gil_for(job.row_count * job.column.slab.width)
    if reads_files:
        has_survived = survives(copy_ranges, &job)
    else:
        copy_ranges(&job)
    take_gil_back(thread)
    if reads_files:
        end_guard(was_blocked)
    if not has_survived:
        mapped.remove_files()
        return gather_ranges(slab, ranges, now, regions, path)
    require(job.column.is_sound)
    for region in regions if job.column.miss_count else ():
        copy_region_ranges(&job, region, path, NO_FLAGS if job.is_packed else cached)
    return result, missing.array[: job.column.miss_count]


def copy_rows(np.ndarray source not None, rows, np.ndarray out not None, places):
    if np.PyArray_ISOBJECT(source):
        return plain.copy_rows(source, rows, out, places)
    cdef Rows read = rows_of(source, out), written = rows_of(exact(out, np.PyArray_TYPE(out)), out)
    cdef Ints row = ints(rows), place = ints(places, row)
    cdef int64_t i, width = read.width
    cdef Copies copies
    copies.count = 0
    require_inside(row, read.count)
    require_inside(place, written.count)
    with nogil:
        for i in range(row.size):
            copy_soon(
                &copies, written.start + place.at[i] * width, read.start + row.at[i] * width, width
            )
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


def total_length(np.ndarray values not None):
    cdef int64_t total = 0
    for value in <list?>values.tolist():
        total += len(value)
    return total


def join_alike(list parts not None):
    require(len(parts) > 0)
    first = parts[0]
    for part in parts:
        if type(part) is not type(first):
            return None
    if np.PyArray_CheckExact(first):
        return joined_arrays(parts)
    return joined_dicts(parts) if type(first) is dict else None


cdef joined_dicts(list parts):
    cdef dict first = parts[0], part, joined = {}
    cdef list values
    for key in first:
        values = []
        for part in parts:
            if len(part) != len(first) or (value := part.get(key)) is None:
                return None
            values.append(value)
        joined[key] = value = join_alike(values)
        if value is None:
            return None
    return joined if first or not any(parts) else None


cdef joined_arrays(list parts):
    cdef np.ndarray first = parts[0], part
    cdef np.npy_intp[64] shape
    cdef int64_t row_count = 0, later_axes_bytes = (first.ndim - 1) * sizeof(np.npy_intp)
    for part in parts:
        if not (
            part.ndim and part.ndim == first.ndim and np.PyArray_TYPE(part) == np.PyArray_TYPE(first)
            and np.PyArray_ISNUMBER(part) and np.PyArray_ISCARRAY_RO(part)
        ):
            return plain.join_alike(parts)
        if memcmp(part.shape + 1, first.shape + 1, later_axes_bytes):
            return None
        row_count += part.shape[0]
    shape[0] = row_count
    memcpy(shape + 1, first.shape + 1, later_axes_bytes)
    cdef np.ndarray joined = np.PyArray_EMPTY(first.ndim, shape, np.PyArray_TYPE(first), 0)
    cdef char* target = np.PyArray_BYTES(joined)
    cdef char* source
    cdef int64_t part_bytes
    cdef PyThreadState* thread
    for part in parts:
        source, part_bytes = np.PyArray_BYTES(part), size(part) * np.PyArray_ITEMSIZE(part)
        thread = release_gil_for(part_bytes)
        memcpy(target, source, part_bytes)
        take_gil_back(thread)
        target += part_bytes
    return joined
