# The compiled kernels of `intervals.py`, which documents them.

def united(parts, int64_t limit):
    cdef list held = [part if type(part) is int else ints(part) for part in parts]
    cdef int64_t i, count = 0
    for part in held:
        count += 1 if type(part) is int else (<Ints>part).size
    cdef Ints numbers = empty(count), given
    count = 0
    for part in held:
        if type(part) is int:
            numbers.at[count] = part
            count += 1
        else:
            given = part
            memcpy(numbers.at + count, given.at, given.size * sizeof(int64_t))
            count += given.size
    numbers.array.sort()
    count = 0
    for i in range(numbers.size):
        if numbers.at[i] < limit and (not count or numbers.at[i] != numbers.at[count - 1]):
            numbers.at[count] = numbers.at[i]
            count += 1
    return numbers.array if count == numbers.size else numbers.array[:count]


def affected_ranges(links, episodes, rows, bounds, int64_t old_count):
    cdef Ints first = ints(links[0]), stop = ints(links[1], first)
    cdef Ints previous = ints(links[2], first), following = ints(links[3], first)
    cdef Ints old_high = ints(episodes[0]), live_from = ints(episodes[1]), given = ints(rows)
    cdef Ints owner = ints(bounds[0], given), low = ints(bounds[1], given)
    cdef Ints high = ints(bounds[2], given), affected = empty(0)
    cdef int64_t i, row, old, count
    require_inside(given, first.size)
    require_inside(owner, min(old_high.size, live_from.size))
    while True:  # The first pass only counts.
        count = 0
        for i in range(given.size):
            row, old = given.at[i], old_high.at[owner.at[i]]
            while old != high.at[i] and first.at[row] > min(old, high.at[i]):
                if not 0 <= previous.at[row] < min(row, old_count):
                    break
                row = previous.at[row]
                if count < affected.size:
                    affected.at[count] = row
                count += 1
            row = given.at[i]
            if stop.at[row] < live_from.at[owner.at[i]]:
                continue
            while stop.at[row] < low.at[i] and row < following.at[row] < first.size:
                row = following.at[row]
                if count < affected.size:
                    affected.at[count] = row
                count += 1
        if count == affected.size:
            break
        affected = empty(count)
    if count:
        affected.array.sort()
    return affected.array


def set_intervals(intervals, ranges, rows, low, high, int64_t stride):
    cdef Ints first = changeable(intervals[0]), stop = changeable(intervals[1])
    cdef Ints lowest = ints(ranges[0]), limit = ints(ranges[1]), position = ints(ranges[2])
    cdef Ints given = ints(rows), low_bound = ints(low, given), high_bound = ints(high, given)
    cdef Ints starts = empty(2 * given.size), counts = empty(2 * given.size)
    cdef int64_t i, row, new_first, new_stop, origin, later_first, earlier_stop, lower, upper
    require_inside(given, min(first.size, stop.size, lowest.size, limit.size, position.size))
    require(stride > 0)
    with nogil:
        for i in range(given.size):
            row = given.at[i]
            new_first = min(max(low_bound.at[i], lowest.at[row]), limit.at[row])
            new_stop = max(min(high_bound.at[i], limit.at[row]), new_first)
            new_first = new_first // stride + (new_first % stride > 0)
            new_stop = new_stop // stride + (new_stop % stride > 0)
            later_first, earlier_stop = max(first.at[row], new_first), min(stop.at[row], new_stop)
            lower, upper = min(first.at[row], new_first), max(later_first, earlier_stop)
            origin = position.at[row] - lowest.at[row]
            starts.at[2 * i] = origin + lower * stride
            counts.at[2 * i] = min(later_first, earlier_stop) - lower
            starts.at[2 * i + 1] = origin + upper * stride
            counts.at[2 * i + 1] = max(stop.at[row], new_stop) - upper
            first.at[row], stop.at[row] = new_first, new_stop
    return starts.array, counts.array


def renew_prefix_sums(sums, intervals, int64_t front, int64_t count, changed):
    cdef Ints total = changeable(sums), first = ints(intervals[0]), stop = ints(intervals[1])
    cdef Ints row = ints(changed)
    cdef int64_t i, after, before = front - 1, head = front, tail = front, old_front = front
    require(0 <= front <= count <= min(first.size, stop.size, total.size - 1))
    require_inside(row, count)
    with nogil:
        for i in range(row.size + 1):
            after = row.at[i] if i < row.size else count
            if after < old_front:
                if stop.at[after] > first.at[after]:
                    front = min(front, after)
                continue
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


def locate_staged(stage, positions, out):
    cdef Ints slice_rows = ints(stage[1]), timesteps = ints(stage[2]), position = ints(positions)
    cdef Ints found_rows = changeable(out[0]), found_timesteps = changeable(out[1])
    cdef int64_t i, row, first_position = stage[0]
    require(position.size <= min(found_rows.size, found_timesteps.size))
    for i in range(position.size):
        if position.at[i] >= first_position:
            row = position.at[i] - first_position
            require(not outside(row, min(slice_rows.size, timesteps.size)))
            found_rows.at[i], found_timesteps.at[i] = slice_rows.at[row], timesteps.at[row]
