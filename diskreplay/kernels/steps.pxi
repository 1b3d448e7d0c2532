# The compiled kernels of `steps.py`, which documents them.

cdef enum:
    # How many bisections fit in the registers, and for how many steps their keys stay cached.
    IN_REGISTERS = 8
    CACHED_STEPS = 13


def spread(starts, counts, int64_t step=1):
    cdef Ints start = ints(starts), count = ints(counts, start)
    cdef int64_t i, k, total = 0
    for i in range(count.size):
        total += count.at[i]
        if count.at[i] < 0 or total < 0:
            raise ValueError("a count is negative, or absurd")
    cdef Ints joined = empty(total)
    cdef int64_t* out = joined.at
    cdef PyThreadState* thread = release_gil_for(total * sizeof(int64_t))
    for i in range(start.size):
        for k in range(count.at[i]):
            out[k] = start.at[i] + k * step
        out += count.at[i]
    take_gil_back(thread)
    return joined.array


def add_at(table, rows, values):
    cdef Ints entry = ints(table), row = ints(rows), value = ints(values), out = empty_like(value)
    cdef int64_t i, k, base, width = 1
    if row.array.ndim == 1 and value.array.ndim == 2:
        width = value.array.shape[1]
    if value.size != row.size * width:
        raise ValueError("the arrays differ in size")
    require_inside(row, entry.size)
    cdef PyThreadState* thread = release_gil_for(value.size * sizeof(int64_t))
    if width == 1:
        for i in range(row.size):
            out.at[i] = entry.at[row.at[i]] + value.at[i]
    else:
        for i in range(row.size):
            base = entry.at[row.at[i]]
            for k in range(i * width, (i + 1) * width):
                out.at[k] = base + value.at[k]
    take_gil_back(thread)
    return out.array


def scale_to_ranks(fractions, double total):
    cdef np.ndarray given = converted(fractions, np.NPY_FLOAT64)
    cdef Ints ranks = view(np.PyArray_EMPTY(given.ndim, given.shape, np.NPY_INT64, 0))
    cdef double* fraction = <double*>np.PyArray_DATA(given)
    cdef int64_t i, count = ranks.size
    for i in range(count):
        ranks.at[i] = <int64_t>(fraction[i] * total)
    return ranks.array


cdef inline int64_t bisect_in_registers(
    const int64_t* keys, int64_t stride, int64_t length, int64_t base,
    const int64_t* numbers, int64_t* found,
) noexcept nogil:
    """Take the first steps of `search` for a few numbers. Returns how many keys each has left."""
    cdef int64_t[IN_REGISTERS] rows
    cdef int64_t i, half, further, enough = (length >> CACHED_STEPS) + 1
    for i in range(IN_REGISTERS):
        rows[i] = 0
    while length > enough:
        half = length >> 1
        for i in range(IN_REGISTERS):
            further = rows[i] + half
            rows[i] = further if keys[further * stride] <= numbers[i] + base else rows[i]
        length -= half
    for i in range(IN_REGISTERS):
        found[i] = rows[i]
    return length


cdef inline void search(
    const int64_t* keys, int64_t stride, int64_t length, int64_t base,
    const int64_t* numbers, int64_t* found, int64_t count,
) noexcept nogil:
    """For each number plus `base`, the last of `length` keys that is not above it, or else 0.

    The first steps of all bisections look at the same few keys, which stay in the processor's
    cache. Later steps wait for memory, so each is taken for a whole block at once.
    """
    cdef int64_t i, half, left, more, done
    while count:
        more, left = min(count, BLOCK), length
        if more < IN_REGISTERS:
            memset(found, 0, more * sizeof(int64_t))
        else:
            more -= more % IN_REGISTERS
            for i in range(more // IN_REGISTERS):
                done = i * IN_REGISTERS
                left = bisect_in_registers(keys, stride, length, base, numbers + done, found + done)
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
    cdef PyThreadState* thread = release_gil_for(number.size * CACHE_LINE)
    search(start.at + low, 1, high - low, start.at[low], number.at, rows.at, number.size)
    for i in range(number.size):
        row = rows.at[i] = rows.at[i] + low
        values.at[i] = number.at[i] + start.at[low] - start.at[row] + first.at[row]
    take_gil_back(thread)
    return rows.array, values.array


def map_runs(runs, ids):
    cdef Ints table = ints(runs), given = ints(ids), out = empty_like(given)
    cdef int64_t* run
    cdef int64_t i
    require(table.size >= 3 or not given.size)
    cdef PyThreadState* thread = release_gil_for(given.size * CACHE_LINE)
    search(table.at, 3, table.size // 3, 0, given.at, out.at, given.size)
    for i in range(given.size):
        run = table.at + 3 * out.at[i]
        out.at[i] = given.at[i] + run[2] if run[0] <= given.at[i] < run[1] else -1
    take_gil_back(thread)
    return out.array


def following(stops, ends, rows, timesteps, addresses):
    cdef Ints stop = ints(stops), end = ints(ends), row = ints(rows)
    cdef Ints timestep = ints(timesteps, row), address = ints(addresses, row)
    cdef Ints out = empty_like(address), lasts = empty(row.size)
    cdef int64_t i, last_count = 0
    require_inside(row, min(stop.size, end.size))
    cdef PyThreadState* thread = release_gil_for(row.size * sizeof(int64_t))
    for i in range(row.size):
        out.at[i] = address.at[i] + 1
        if timestep.at[i] + 1 == stop.at[row.at[i]]:
            out.at[i], lasts.at[last_count] = end.at[row.at[i]], i
            last_count += 1
    take_gil_back(thread)
    return out.array, lasts.array[:last_count]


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
    cdef np.npy_intp[2] shape = [size(table) // 5, start.size]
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
    cdef PyThreadState* thread = release_gil_for(addresses.size * CACHE_LINE)
    for i in range(start.size):
        owner = owners.at[start.at[i]]
        if outside(owner, lengths.size) or outside(last_rows.at[owner], ends.size):
            is_sound = False
            break
        most.at[i] = lengths.at[owner] - timestep.at[i] - (ends.at[last_rows.at[owner]] == 0)
    while is_sound and place < addresses.size:
        for i in range(start.size):
            row, distance, chance = start.at[i], most.at[i], kinds[addresses.size + place]
            if 0 <= rule[4] < distance:
                distance = <int64_t>rule[4]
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
        rule += 5
    take_gil_back(thread)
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
    cdef PyThreadState* thread = release_gil_for(found.size * 2 * sizeof(int64_t))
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
    take_gil_back(thread)
    require(is_sound)
    return found.array, reached.array, beginnings
