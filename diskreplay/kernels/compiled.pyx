# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The kernels of `plain.py`, which documents them.

Each takes hold of its arrays, releases the GIL, and checks every index before it uses it. Random
reads go a block at a time, first their addresses and then their values, so that they overlap.
Text is Python objects, which are left to the twins.
"""

import os

cimport cython
cimport numpy as np
from libc.errno cimport EINTR, errno
from libc.math cimport INFINITY, isnan, log1p, nextafter
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset
from posix.unistd cimport pread

from diskreplay.kernels import plain

np.import_array()

cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "The kernels are for little-endian processors."
    #endif
    """
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil

cdef enum:
    BLOCK = 64
    FAN_OUT = 8
    MOST_LEVELS = 24
    CACHE_LINE = 64
    # Neighbouring ranges of a file are read in one call, since a call costs more than this gap.
    WIDEST_GAP = 2048
    LONGEST_SPAN = 65536
    FRAME_HEADER = 10
    # The bits that one pass of a radix sort takes.
    DIGIT = 10

cdef uint32_t ABSENT = 0xFFFFFFFF


# Taking hold of arrays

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


# Finding steps

def spread(starts, counts, int64_t step=1):
    cdef Ints start = ints(starts), count = ints(counts, start)
    cdef int64_t i, k, total = 0
    for i in range(count.size):
        total += count.at[i]
        if count.at[i] < 0 or total < 0:
            raise ValueError("a count is negative, or absurd")
    cdef Ints joined = empty(total)
    cdef int64_t* out = joined.at
    with nogil:
        for i in range(start.size):
            for k in range(count.at[i]):
                out[k] = start.at[i] + k * step
            out += count.at[i]
    return joined.array


def add_at(table, rows, values):
    cdef Ints entry = ints(table), row = ints(rows), value = ints(values, row)
    cdef Ints out = empty_like(value)
    cdef int64_t i
    require_inside(row, entry.size)
    with nogil:
        for i in range(row.size):
            out.at[i] = entry.at[row.at[i]] + value.at[i]
    return out.array


cdef inline void search(
    const int64_t* keys, int64_t stride, int64_t length, int64_t base,
    const int64_t* numbers, int64_t* found, int64_t count,
) noexcept nogil:
    """For each number plus `base`, the last of `length` keys that is not above it, or else 0."""
    cdef int64_t i, half, left, more
    while count:
        more, left = min(count, BLOCK), length
        memset(found, 0, more * sizeof(int64_t))
        while left > 1:
            half = left >> 1
            for i in range(more):
                found[i] += half & -<int64_t>(keys[(found[i] + half) * stride] <= numbers[i] + base)
            left -= half
        numbers, found, count = numbers + more, found + more, count - more


def find_ranges(starts, firsts, int64_t low, int64_t high, numbers):
    cdef Ints start = ints(starts), first = ints(firsts), number = ints(numbers)
    cdef Ints rows = empty_like(number), values = empty_like(number)
    cdef int64_t i, row
    if not number.size:
        return rows.array, values.array
    require(0 <= low < high <= min(start.size, first.size))
    with nogil:
        search(start.at + low, 1, high - low, start.at[low], number.at, rows.at, number.size)
        for i in range(number.size):
            row = rows.at[i] = rows.at[i] + low
            values.at[i] = number.at[i] + start.at[low] - start.at[row] + first.at[row]
    return rows.array, values.array


def map_runs(runs, ids):
    cdef Ints table = ints(runs), given = ints(ids), out = empty_like(given)
    cdef int64_t* run
    cdef int64_t i
    require(table.size >= 3 or not given.size)
    with nogil:
        search(table.at, 3, table.size // 3, 0, given.at, out.at, given.size)
        for i in range(given.size):
            run = table.at + 3 * out.at[i]
            out.at[i] = given.at[i] + run[2] if run[0] <= given.at[i] < run[1] else -1
    return out.array


def following(stops, ends, rows, timesteps, addresses):
    cdef Ints stop = ints(stops), end = ints(ends), row = ints(rows)
    cdef Ints timestep = ints(timesteps, row), address = ints(addresses, row)
    cdef Ints out = empty_like(address), lasts = empty(row.size)
    cdef int64_t i, last_count = 0
    require_inside(row, min(stop.size, end.size))
    with nogil:
        for i in range(row.size):
            out.at[i] = address.at[i] + 1
            if timestep.at[i] + 1 == stop.at[row.at[i]]:
                out.at[i], lasts.at[last_count] = end.at[row.at[i]], i
                last_count += 1
    return out.array, lasts.array[:last_count]


def walk(links, rows, timesteps, offsets, low, stop):
    cdef Ints firsts = ints(links[0]), stops = ints(links[1], firsts)
    cdef Ints earlier = ints(links[2], firsts), later = ints(links[3], firsts)
    cdef Ints start = ints(rows), timestep = ints(timesteps, start), offset = ints(offsets)
    cdef Ints lowest = ints(low, start), limit = ints(stop, start)
    cdef np.npy_intp[2] shape = [start.size, offset.size]
    cdef Ints found = view(np.PyArray_EMPTY(2, shape, np.NPY_INT64, 0)), reached = empty_like(found)
    cdef np.ndarray are_wanted = np.PyArray_EMPTY(2, shape, np.NPY_BOOL, 0)
    cdef char* is_wanted = np.PyArray_BYTES(are_wanted)
    cdef int64_t i, k, row, wanted, nearest, place = 0
    cdef bint is_sound = True
    require_inside(start, firsts.size)
    with nogil:
        for i in range(start.size):
            row = start.at[i]
            for k in range(offset.size):
                wanted = timestep.at[i] + offset.at[k]
                nearest = min(max(wanted, lowest.at[i]), limit.at[i] - 1)
                # Links that lead away from where they start cannot form a circle.
                while nearest < firsts.at[row] and not outside(earlier.at[row], row):
                    row = earlier.at[row]
                while nearest >= stops.at[row] and row < later.at[row] < firsts.size:
                    row = later.at[row]
                is_sound &= firsts.at[row] <= nearest < stops.at[row]
                found.at[place], reached.at[place], is_wanted[place] = row, nearest, nearest == wanted
                place += 1
    require(is_sound)
    return found.array, reached.array, are_wanted


def draw_goals(ranges, episodes, order, steps, rules, chances, int64_t total):
    cdef Ints firsts = ints(ranges[0]), stops = ints(ranges[1], firsts)
    cdef Ints later = ints(ranges[3], firsts), owners = ints(ranges[4], firsts)
    cdef Ints address0 = ints(ranges[5], firsts), ends = ints(ranges[6], firsts)
    cdef Ints lengths = ints(episodes[0]), last_rows = ints(episodes[1], lengths)
    cdef Ints keys = ints(order[0]), sorted_rows = ints(order[1], keys)
    cdef Ints bases = ints(order[2]), last_keys = ints(order[3], bases)
    cdef Ints start = ints(steps[0]), timestep = ints(steps[1], start), most = empty_like(start)
    cdef np.ndarray table = converted(rules, np.NPY_FLOAT64)
    cdef np.ndarray drawn = converted(chances, np.NPY_FLOAT64)
    cdef np.npy_intp[2] shape = [size(table) // 4, start.size]
    cdef Ints addresses = view(np.PyArray_EMPTY(2, shape, np.NPY_INT64, 0))
    cdef Ints distances = empty_like(addresses)
    cdef Ints indexes = empty(addresses.size), ranks = empty(addresses.size)
    cdef double* kinds = <double*>np.PyArray_DATA(drawn)
    cdef double* rule = <double*>np.PyArray_DATA(table)
    cdef double chance, ahead
    cdef int64_t i, row, owner, distance, before, wanted, near, place = 0, random_count = 0
    cdef bint is_sound = True
    if size(drawn) != 2 * addresses.size or (bases.size and not keys.size):
        raise ValueError("the arrays differ in size")
    require_inside(start, firsts.size)
    with nogil:
        for i in range(start.size):
            owner = owners.at[start.at[i]]
            if outside(owner, lengths.size) or outside(last_rows.at[owner], ends.size):
                is_sound = False
                break
            most.at[i] = lengths.at[owner] - timestep.at[i] - (ends.at[last_rows.at[owner]] == 0)
        while is_sound and place < addresses.size:
            for i in range(start.size):
                row, distance, chance = start.at[i], most.at[i], kinds[addresses.size + place]
                if kinds[place] >= rule[1]:
                    distance = 0
                elif kinds[place] < rule[0]:
                    ahead = 1 + (chance * distance if isnan(rule[3]) else log1p(-chance) * rule[3])
                    distance = <int64_t>ahead if 0 <= ahead < distance else distance
                before, owner = timestep.at[i] + max(distance - 1, 0), owners.at[row]
                if before >= stops.at[row] and owner < bases.size:
                    wanted = min(bases.at[owner] + before, last_keys.at[owner])
                    search(keys.at, 1, keys.size, 0, &wanted, &near, 1)
                    if outside(sorted_rows.at[near], owners.size):
                        is_sound = False
                    elif owners.at[sorted_rows.at[near]] == owner:
                        row = sorted_rows.at[near]
                while before >= stops.at[row] and row < later.at[row] < firsts.size:
                    row = later.at[row]
                is_sound &= firsts.at[row] <= before < stops.at[row]
                addresses.at[place] = address0.at[row] + before + (distance > 0)
                if distance > 0 and before + 1 == stops.at[row]:
                    addresses.at[place] = ends.at[row]
                if kinds[place] >= rule[2]:
                    indexes.at[random_count], ranks.at[random_count] = place, <int64_t>(chance * total)
                    distance, random_count = -1, random_count + 1
                distances.at[place] = distance
                place += 1
            rule += 4
    require(is_sound)
    return addresses.array, distances.array, indexes.array[:random_count], ranks.array[:random_count]


def chase(ranges, chains, rows, timesteps, np.npy_intp length):
    cdef Ints owners = ints(ranges[0]), stops = ints(ranges[1], owners)
    cdef Ints later = ints(ranges[2], owners), ends = ints(chains[0])
    cdef Ints next_rows = ints(chains[1], ends), next_timesteps = ints(chains[2], ends)
    cdef Ints start = ints(rows), timestep = ints(timesteps, start)
    cdef np.npy_intp[2] shape = [start.size, length]
    cdef Ints found = view(np.PyArray_EMPTY(2, shape, np.NPY_INT64, 0)), reached = empty_like(found)
    cdef np.ndarray beginnings = np.PyArray_ZEROS(2, shape, np.NPY_BOOL, 0)
    cdef char* begins = np.PyArray_BYTES(beginnings)
    cdef int64_t i, k, row, t, owner, stop, limit, place = 0
    cdef bint is_sound = True
    with nogil:
        for i in range(start.size):
            row, t, limit = start.at[i], timestep.at[i], place + length
            while is_sound and place < limit:
                if outside(row, owners.size) or outside(owners.at[row], ends.size):
                    is_sound = False
                    break
                owner = owners.at[row]
                stop = min(stops.at[row], ends.at[owner])
                is_sound = 0 <= t < stop
                for k in range(min(stop - t, limit - place) if is_sound else 0):
                    found.at[place], reached.at[place] = row, t + k
                    place += 1
                if stop != ends.at[owner]:
                    row, t = later.at[row], stop
                elif place < limit:
                    row, t, begins[place] = next_rows.at[owner], next_timesteps.at[owner], True
    require(is_sound)
    return found.array, reached.array, beginnings


# Intervals

def set_intervals(intervals, ranges, rows, low, high, int64_t stride):
    cdef Ints first = changeable(intervals[0]), stop = changeable(intervals[1])
    cdef Ints lowest = ints(ranges[0]), limit = ints(ranges[1]), position = ints(ranges[2])
    cdef Ints given = ints(rows), low_bound = ints(low, given), high_bound = ints(high, given)
    cdef Ints starts = empty(2 * given.size), counts = empty(2 * given.size)
    cdef int64_t i, row, new_first, new_stop, gained, origin
    require_inside(given, min(first.size, stop.size, lowest.size, limit.size, position.size))
    require(stride > 0)
    with nogil:
        for i in range(given.size):
            row = given.at[i]
            new_first = min(max(low_bound.at[i], lowest.at[row]), limit.at[row])
            new_stop = max(min(high_bound.at[i], limit.at[row]), new_first)
            new_first = new_first // stride + (new_first % stride > 0)
            new_stop = new_stop // stride + (new_stop % stride > 0)
            origin, gained = position.at[row] - lowest.at[row], max(stop.at[row], new_first)
            starts.at[2 * i] = origin + first.at[row] * stride
            counts.at[2 * i] = min(new_first, stop.at[row]) - first.at[row]
            starts.at[2 * i + 1], counts.at[2 * i + 1] = origin + gained * stride, new_stop - gained
            first.at[row], stop.at[row] = new_first, new_stop
    return starts.array, counts.array


def renew_prefix_sums(sums, intervals, int64_t front, int64_t count, changed):
    cdef Ints total = changeable(sums), first = ints(intervals[0]), stop = ints(intervals[1])
    cdef Ints row = ints(changed)
    cdef int64_t i, after, before = front - 1, head = front, tail = front
    require(0 <= front <= count <= min(first.size, stop.size, total.size - 1))
    require_inside(row, count)
    with nogil:
        if row.size and row.at[0] < front:
            front = head = tail = row.at[0]
        else:
            for i in range(row.size + 1):
                after = row.at[i] if i < row.size else count
                if after - before - 1 > tail - head:
                    head, tail = before + 1, after
                before = after
        for i in range(head - 1, front - 1, -1):
            total.at[i] = total.at[i + 1] - (stop.at[i] - first.at[i])
        for i in range(tail, count):
            total.at[i + 1] = total.at[i] + (stop.at[i] - first.at[i])
        while front + 1 < count and total.at[front + 1] == total.at[front]:
            front += 1
    return front


# Moving rows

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


# The tree of priorities

cdef struct Levels:
    double* nodes[MOST_LEVELS]
    int64_t sizes[MOST_LEVELS]
    int count


cdef int hold_levels(tuple arrays, Levels* levels) except -1:
    """Each level must be whole groups of children, each with a parent in the next."""
    cdef np.ndarray array
    cdef int64_t k
    if not 0 < len(arrays) <= MOST_LEVELS:
        raise ValueError("a tree has too many levels, or none")
    levels.count = len(arrays)
    for k in range(levels.count):
        array = exact(arrays[k], np.NPY_FLOAT64)
        levels.nodes[k], levels.sizes[k] = <double*>np.PyArray_DATA(array), size(array)
        require(levels.sizes[k] > 0 and levels.sizes[k] % FAN_OUT == 0)
        require(k == 0 or levels.sizes[k - 1] <= FAN_OUT * levels.sizes[k])
    return 0


cdef inline void renew(Levels* sums, Levels* minima, int level, int64_t node) noexcept nogil:
    cdef double* child = sums.nodes[level - 1] + node * FAN_OUT
    cdef double total = child[0], least = INFINITY
    cdef int k
    for k in range(1, FAN_OUT):
        total += child[k]
    if level == 1:
        for k in range(FAN_OUT):
            least = min(least, child[k] if child[k] != 0 else INFINITY)
    else:
        child = minima.nodes[level - 2] + node * FAN_OUT
        for k in range(FAN_OUT):
            least = min(least, child[k])
    sums.nodes[level][node], minima.nodes[level - 1][node] = total, least


def set_leaves(sums, minima, leaves, masses):
    cdef tuple sum_arrays = tuple(sums), minimum_arrays = tuple(minima)
    cdef Levels totals, least
    hold_levels(sum_arrays, &totals)
    hold_levels(minimum_arrays, &least)
    require(least.count == totals.count - 1)
    cdef int level
    for level in range(least.count):
        require(least.sizes[level] == totals.sizes[level + 1])
    cdef Ints given = ints(leaves)
    cdef np.ndarray masses_ = converted(masses, np.NPY_FLOAT64)
    cdef int64_t i, node, last, count = given.size
    cdef int64_t* leaf = given.at
    cdef double* mass = <double*>np.PyArray_DATA(masses_)
    require(size(masses_) == count)
    require_inside(given, totals.sizes[0])
    with nogil:
        for i in range(count):
            totals.nodes[0][leaf[i]] = mass[i]
        for level in range(1, totals.count):
            if totals.sizes[level - 1] <= count * FAN_OUT:  # There are fewer nodes than leaves.
                for node in range(totals.sizes[level - 1] // FAN_OUT):
                    renew(&totals, &least, level, node)
                continue
            last = -1
            for i in range(count):
                node = leaf[i] >> 3 * level
                if node != last:
                    renew(&totals, &least, level, node)
                last = node


def descend(sums, shares):
    cdef tuple arrays = tuple(sums)
    cdef Levels tree
    hold_levels(arrays, &tree)
    cdef np.ndarray shares_ = converted(shares, np.NPY_FLOAT64)
    cdef Ints result = empty(size(shares_))
    cdef double* share = <double*>np.PyArray_DATA(shares_)
    cdef int64_t* node = result.at
    cdef int64_t i, more, left = size(shares_)
    cdef double[BLOCK] rest
    cdef int level
    cdef bint is_sound = True
    with nogil:
        while left and is_sound:
            more = min(left, BLOCK)
            for i in range(more):
                node[i], rest[i] = 0, share[i] * tree.nodes[tree.count - 1][0]
            for level in range(tree.count - 2, -1, -1):
                for i in range(more):
                    if node[i] * FAN_OUT >= tree.sizes[level]:
                        is_sound = False
                        node[i] = 0
                    prefetch(tree.nodes[level] + node[i] * FAN_OUT)
                for i in range(more):
                    node[i] = child_at(tree.nodes[level], node[i] * FAN_OUT, &rest[i])
            node, share, left = node + more, share + more, left - more
    require(is_sound)
    return result.array


cdef inline int64_t child_at(const double* level, int64_t first, double* rest) noexcept nogil:
    """The child, from `first` on, that holds `rest`, which then counts from that child's start."""
    cdef double[FAN_OUT + 1] before
    cdef double left = rest[0]
    cdef int k, passed = 0
    before[0], before[1] = 0, level[first]
    for k in range(1, FAN_OUT):
        before[k + 1] = before[k] + level[first + k]
    if left >= before[FAN_OUT]:
        left = nextafter(before[FAN_OUT], 0)
    for k in range(1, FAN_OUT):
        passed += before[k] <= left
    rest[0] = left - before[passed]
    return first + passed


# Files

cdef int64_t read_fully(int descriptor, char* out, int64_t count, int64_t offset) noexcept nogil:
    """How many bytes there were, or minus the error's number."""
    cdef int64_t got, done = 0
    while done < count:
        got = pread(descriptor, out + done, min(count - done, 1 << 30), offset + done)
        if got == 0:
            break
        if got < 0 and errno != EINTR:
            return -errno
        done += max(got, 0)
    return done


def read_ranges(descriptors, offsets, sizes, out, starts):
    cdef Ints file = ints(descriptors), offset = ints(offsets, file), length = ints(sizes, file)
    cdef Ints start = ints(starts, file), counts = empty(file.size), memory = empty(LONGEST_SPAN // 8)
    cdef np.ndarray buffer = exact(out, np.NPY_UINT8)
    cdef char* target = np.PyArray_BYTES(buffer)
    cdef char* span = <char*>memory.at
    cdef int64_t i, first = 0, last, end, skipped, got = 0
    require_inside(offset, 1LL << 62)
    require_inside(start, size(buffer) + 1)
    for i in range(file.size):
        require(0 <= length.at[i] <= size(buffer) - start.at[i])
    with nogil:
        while first < file.size and got >= 0:
            last, end = first, offset.at[first] + length.at[first]
            while (
                last + 1 < file.size
                and file.at[last + 1] == file.at[first]
                and 0 <= offset.at[last + 1] - end <= WIDEST_GAP
                and offset.at[last + 1] + length.at[last + 1] - offset.at[first] <= LONGEST_SPAN
            ):
                last += 1
                end = offset.at[last] + length.at[last]
            got = read_fully(
                file.at[first], span if last > first else target + start.at[first],
                end - offset.at[first], offset.at[first],
            )
            for i in range(first, last + 1):
                skipped = offset.at[i] - offset.at[first]
                counts.at[i] = max(min(length.at[i], got - skipped), 0)
                if last > first:
                    memcpy(target + start.at[i], span + skipped, counts.at[i])
            first = last + 1
    if got < 0:
        raise OSError(-got, os.strerror(-got))
    return counts.array


cdef uint64_t PRIME1 = 0x9E3779B185EBCA87ULL, PRIME2 = 0xC2B2AE3D27D4EB4FULL
cdef uint64_t PRIME3 = 0x165667B19E3779F9ULL, PRIME4 = 0x85EBCA77C2B2AE63ULL
cdef uint64_t PRIME5 = 0x27D4EB2F165667C5ULL


cdef inline uint64_t rotated(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept nogil:
    return rotated(state + word * PRIME2, 31) * PRIME1


cdef inline uint64_t merged(uint64_t state, uint64_t lane) noexcept nogil:
    return (state ^ mixed(0, lane)) * PRIME1 + PRIME4


cdef inline uint64_t word_at(const unsigned char* start, int width) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, start, width)
    return word


cdef uint64_t xxh64(const unsigned char* content, int64_t length) noexcept nogil:
    """The hash of which a zstd frame's checksum is the low half, for at least 32 bytes."""
    cdef uint64_t a = PRIME1 + PRIME2, b = PRIME2, c = 0, d = -PRIME1, state
    cdef const unsigned char* end = content + length
    while end - content >= 32:
        a, b = mixed(a, word_at(content, 8)), mixed(b, word_at(content + 8, 8))
        c, d = mixed(c, word_at(content + 16, 8)), mixed(d, word_at(content + 24, 8))
        content += 32
    state = rotated(a, 1) + rotated(b, 7) + rotated(c, 12) + rotated(d, 18)
    state = merged(merged(merged(merged(state, a), b), c), d) + length
    while end - content >= 8:
        state = rotated(state ^ mixed(0, word_at(content, 8)), 27) * PRIME1 + PRIME4
        content += 8
    if end - content >= 4:
        state = rotated(state ^ word_at(content, 4) * PRIME1, 23) * PRIME2 + PRIME3
        content += 4
    while content < end:
        state = rotated(state ^ content[0] * PRIME5, 11) * PRIME1
        content += 1
    state = (state ^ state >> 33) * PRIME2
    state = (state ^ state >> 29) * PRIME3
    return state ^ state >> 32


def raw_frames(chunks):
    cdef np.ndarray chunks_ = converted(chunks, np.NPY_UINT8)
    if chunks_.ndim != 2 or outside(chunks_.shape[1] - 256, 1 << 16):
        raise ValueError("expected rows of 256 to 65,791 bytes")
    cdef int64_t i, length = chunks_.shape[1]
    cdef np.npy_intp[2] shape = [chunks_.shape[0], FRAME_HEADER + length + 4]
    cdef np.ndarray frames = np.PyArray_EMPTY(2, shape, np.NPY_UINT8, 0)
    cdef unsigned char* content = <unsigned char*>np.PyArray_DATA(chunks_)
    cdef char* frame = np.PyArray_BYTES(frames)
    cdef uint64_t checksum, sizes = (length - 256) | (length << 3 | 1) << 16
    with nogil:
        for i in range(shape[0]):
            checksum = xxh64(content, length)
            memcpy(frame, b"\x28\xb5\x2f\xfd\x64", 5)
            memcpy(frame + 5, &sizes, 5)
            memcpy(frame + FRAME_HEADER, content, length)
            memcpy(frame + FRAME_HEADER + length, &checksum, 4)
            content, frame = content + length, frame + shape[1]
    return frames


# Video

cdef extern from *:
    """
    #include <stdint.h>

    #define PAIRS_AT_ONCE 256

    static inline __attribute__((always_inline)) uint8_t level(int16_t sum) {
        int16_t whole = sum >> 5;
        whole = whole < 0 ? 0 : whole;
        return whole > 255 ? 255 : whole;
    }

    /* Two lines of pixels share one line of colour. The compiler vectorizes both loops. */
    static inline __attribute__((always_inline)) void convert_lines(
        const uint8_t* restrict luma, int64_t stride, const uint8_t* restrict blue,
        const uint8_t* restrict red, int64_t pairs, uint8_t* restrict out
    ) {
        int16_t r[2 * PAIRS_AT_ONCE], g[2 * PAIRS_AT_ONCE], b[2 * PAIRS_AT_ONCE];
        for (int64_t start = 0; start < pairs; start += PAIRS_AT_ONCE) {
            int64_t count = pairs - start < PAIRS_AT_ONCE ? pairs - start : PAIRS_AT_ONCE;
            for (int64_t i = 0; i < count; i++) {
                int16_t u = blue[start + i] - 128, v = red[start + i] - 128;
                r[2 * i] = r[2 * i + 1] = (13075 * v - 148272) >> 8;
                g[2 * i] = g[2 * i + 1] = (-3209 * u - 6660 * v - 148272) >> 8;
                b[2 * i] = b[2 * i + 1] = (16525 * u - 148272) >> 8;
            }
            for (int64_t line = 0; line < 2; line++) {
                const uint8_t* restrict source = luma + line * stride + 2 * start;
                uint8_t* restrict target = out + 6 * (line * pairs + start);
                for (int64_t i = 0; i < 2 * count; i++) {
                    /* As source[i] * 9539 >> 8, but within 16 bits. */
                    int16_t light = source[i] * 37 + ((uint16_t)(source[i] * 67) >> 8);
                    target[3 * i] = level(light + r[i]);
                    target[3 * i + 1] = level(light + g[i]);
                    target[3 * i + 2] = level(light + b[i]);
                }
            }
        }
    }

    #if defined(__x86_64__)
    /* The instructions that every x86 processor has cannot interleave three channels. */
    __attribute__((target("avx2"))) static void convert_lines_avx2(
        const uint8_t* luma, int64_t stride, const uint8_t* blue, const uint8_t* red,
        int64_t pairs, uint8_t* out
    ) {
        convert_lines(luma, stride, blue, red, pairs, out);
    }
    #define lines_to_rgb(...) (__builtin_cpu_supports("avx2") \\
        ? convert_lines_avx2(__VA_ARGS__) : convert_lines(__VA_ARGS__))
    #else
    #define lines_to_rgb convert_lines
    #endif
    """
    void lines_to_rgb(
        const uint8_t* luma, int64_t stride, const uint8_t* blue, const uint8_t* red,
        int64_t pairs, uint8_t* out
    ) noexcept nogil


cdef np.ndarray plane(object given, int64_t rows, int64_t columns):
    cdef np.ndarray array = converted(given, np.NPY_UINT8)
    if array.ndim != 2 or array.shape[0] < rows or array.shape[1] < columns:
        raise ValueError("a plane is smaller than the frame")
    return array


def yuv_to_rgb(luma, blue, red, int height, int width):
    if height < 0 or width < 0:
        raise ValueError("a plane is smaller than the frame")
    cdef int64_t row, rows = (<int64_t>height + 1) // 2, pairs = (<int64_t>width + 1) // 2
    cdef np.ndarray luma_ = plane(luma, 2 * rows, 2 * pairs)
    cdef np.ndarray blue_ = plane(blue, rows, pairs), red_ = plane(red, rows, pairs)
    cdef np.npy_intp[3] shape = [2 * rows, 2 * pairs, 3]
    cdef np.ndarray frame = np.PyArray_EMPTY(3, shape, np.NPY_UINT8, 0)
    cdef uint8_t* y = <uint8_t*>np.PyArray_DATA(luma_)
    cdef uint8_t* u = <uint8_t*>np.PyArray_DATA(blue_)
    cdef uint8_t* v = <uint8_t*>np.PyArray_DATA(red_)
    cdef uint8_t* out = <uint8_t*>np.PyArray_DATA(frame)
    cdef int64_t y_stride = luma_.shape[1], u_stride = blue_.shape[1], v_stride = red_.shape[1]
    with nogil:
        for row in range(rows):
            lines_to_rgb(y, y_stride, u, v, pairs, out)
            y, u, v, out = y + 2 * y_stride, u + u_stride, v + v_stride, out + 12 * pairs
    return frame[:height, :width]
