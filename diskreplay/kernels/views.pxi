# The compiled kernels of `views.py`, which documents them.

cdef enum:
    TO_LAST_TRANSITION = 0
    TO_LAST_STEP = 1
    TO_FINAL_OBS = 2

cdef struct Catalog:
    int64_t slice_count
    int64_t* first
    int64_t* stop
    int64_t* previous
    int64_t* next
    int64_t* episode
    int64_t* address0
    int64_t* next_obs_address
    int64_t episode_count
    int64_t* episode_first
    int64_t* episode_stop
    int64_t* last_slice
    uint8_t* episode_end
    uint8_t terminated


cdef Catalog catalog_of(tuple arrays) except *:
    """Pointers into the arrays, which the tuple keeps alive."""
    cdef Catalog catalog
    if arrays is None or len(arrays) != 12:
        raise TypeError("expected the arrays of a catalog")
    cdef int64_t count = len(arrays[0])
    catalog.slice_count = count
    catalog.first = <int64_t*>borrowed(arrays[0], np.NPY_INT64, count)
    catalog.stop = <int64_t*>borrowed(arrays[1], np.NPY_INT64, count)
    catalog.previous = <int64_t*>borrowed(arrays[2], np.NPY_INT64, count)
    catalog.next = <int64_t*>borrowed(arrays[3], np.NPY_INT64, count)
    catalog.episode = <int64_t*>borrowed(arrays[4], np.NPY_INT64, count)
    catalog.address0 = <int64_t*>borrowed(arrays[5], np.NPY_INT64, count)
    catalog.next_obs_address = <int64_t*>borrowed(arrays[6], np.NPY_INT64, count)
    catalog.episode_count = count = len(arrays[7])
    catalog.episode_first = <int64_t*>borrowed(arrays[7], np.NPY_INT64, count)
    catalog.episode_stop = <int64_t*>borrowed(arrays[8], np.NPY_INT64, count)
    catalog.last_slice = <int64_t*>borrowed(arrays[9], np.NPY_INT64, count)
    catalog.episode_end = <uint8_t*>borrowed(arrays[10], np.NPY_UINT8, count)
    catalog.terminated = arrays[11]
    return catalog


cdef inline bint seek(const Catalog* catalog, int64_t* row, int64_t timestep) noexcept nogil:
    """Move `row` along the links to the timeslice that holds the timestep. False if none does."""
    # Links that lead away from where they start cannot form a circle.
    while timestep < catalog.first[row[0]] and not outside(catalog.previous[row[0]], row[0]):
        row[0] = catalog.previous[row[0]]
    while timestep >= catalog.stop[row[0]] and row[0] < catalog.next[row[0]] < catalog.slice_count:
        row[0] = catalog.next[row[0]]
    return catalog.first[row[0]] <= timestep < catalog.stop[row[0]]


cdef inline int64_t stop_of(const Catalog* catalog, int64_t episode, int extent) noexcept nogil:
    """The timestep after the extent of an episode; -1 if an index is outside."""
    if outside(episode, catalog.episode_count):
        return -1
    cdef int64_t stop = catalog.episode_stop[episode], last = catalog.last_slice[episode]
    if extent == TO_LAST_STEP or last < 0:
        return stop
    if outside(last, catalog.slice_count):
        return -1
    cdef bint is_known = catalog.next_obs_address[last] != 0
    if extent == TO_FINAL_OBS:
        return stop + is_known
    return stop - (not is_known and catalog.episode_end[episode] != catalog.terminated)


# In a large catalog each entry misses the processor's cache. The kernels branch on the entries, so
# they would wait for one after another, unless these two functions ask for all of them first.

cdef void prefetch_starts(
    const Catalog* catalog, const int64_t* rows, int64_t count
) noexcept nogil:
    cdef int64_t i, episode
    for i in range(count):
        episode = catalog.episode[rows[i]]
        prefetch(catalog.first + rows[i])
        prefetch(catalog.address0 + rows[i])
        if not outside(episode, catalog.episode_count):
            prefetch(catalog.episode_first + episode)


cdef void prefetch_ends(const Catalog* catalog, const int64_t* rows, int64_t count) noexcept nogil:
    cdef int64_t i, episode
    for i in range(count):
        episode = catalog.episode[rows[i]]
        prefetch(catalog.stop + rows[i])
        prefetch(catalog.next + rows[i])
        prefetch(catalog.next_obs_address + rows[i])
        if not outside(episode, catalog.episode_count):
            prefetch(catalog.episode_stop + episode)
            prefetch(catalog.last_slice + episode)
            prefetch(catalog.episode_end + episode)


def episode_stops(tuple arrays, episode_rows, int extent):
    cdef Catalog catalog = catalog_of(arrays)
    cdef Ints episode = ints(episode_rows), stops = empty_like(episode)
    cdef int64_t i
    cdef bint is_sound = True
    for i in range(episode.size):
        stops.at[i] = stop_of(&catalog, episode.at[i], extent)
        is_sound &= stops.at[i] >= 0
    require(is_sound)
    return stops.array


def locate_episodes(tuple arrays, rows, lengths, np.npy_intp width):
    cdef Catalog catalog = catalog_of(arrays)
    cdef Ints start = ints(rows), length = ints(lengths, start)
    cdef int64_t i, row, timestep, count = 0
    # The first pass checks the links, and counts the ranges.
    for i in range(start.size):
        require(0 < length.at[i] <= width)
        row, timestep = start.at[i], 0
        while timestep < length.at[i]:
            require(not outside(row, catalog.slice_count) and catalog.stop[row] > timestep)
            row, timestep, count = catalog.next[row], catalog.stop[row], count + 1
    cdef Ints slice_rows = empty(count), first = empty(count)
    cdef Ints counts = empty(count), places = empty(count)
    cdef np.npy_intp[2] shape = [start.size, width]
    cdef np.ndarray mask = np.PyArray_EMPTY(2, shape, np.NPY_BOOL, 0)
    cdef char* flags = np.PyArray_BYTES(mask)
    count = 0
    for i in range(start.size):
        memset(flags + i * width, 1, length.at[i])
        memset(flags + i * width + length.at[i], 0, width - length.at[i])
        row, timestep = start.at[i], 0
        while timestep < length.at[i]:
            slice_rows.at[count], first.at[count] = row, timestep
            counts.at[count] = min(catalog.stop[row], length.at[i]) - timestep
            places.at[count] = i * width + timestep
            row, timestep, count = catalog.next[row], catalog.stop[row], count + 1
    return slice_rows.array, first.array, counts.array, places.array, mask


cdef struct Window:
    # One row of each result of `locate_windows`.
    int64_t* addresses
    int64_t* slice_rows
    int64_t* timesteps
    char* mask


cdef inline int64_t fill_from_timeslice(
    Window window, const Catalog* catalog, int64_t row, int64_t first, int64_t stop,
    int64_t timestep, const int64_t* offsets, int64_t start, int64_t length,
) noexcept nogil:
    """Fill a window from the column `start` on, while its steps are in bounds and in this row.

    Returns the first column that is not filled.
    """
    cdef int64_t k, end = start, address0 = catalog.address0[row]
    first, stop = max(first, catalog.first[row]), min(stop, catalog.stop[row])
    while end < length and first <= timestep + offsets[end] < stop:
        end += 1
    for k in range(start, end):
        window.timesteps[k] = timestep + offsets[k]
        window.addresses[k], window.slice_rows[k] = address0 + window.timesteps[k], row
    return end


cdef inline int64_t fill_padding(
    Window window, int64_t row, int64_t nearest, int64_t address,
    const int64_t* offsets, int64_t nearest_offset, int64_t start, int64_t length,
) noexcept nogil:
    """Pad a window from the column `start` on, while its steps lie on one side of the `nearest`.

    Returns the first column that is not filled.
    """
    cdef int64_t k, end = start + 1, side = 1 if offsets[start] > nearest_offset else -1
    while end < length and side * (offsets[end] - nearest_offset) > 0:
        end += 1
    for k in range(start, end):
        window.timesteps[k], window.addresses[k], window.slice_rows[k] = nearest, address, row
    memset(window.mask + start, False, end - start)
    return end


def locate_windows(tuple arrays, rows, timesteps, offsets, int extent, bint blanks_padding):
    cdef Catalog catalog = catalog_of(arrays)
    cdef Ints start = ints(rows), timestep = ints(timesteps, start), offset = ints(offsets)
    cdef np.npy_intp[2] shape = [start.size, offset.size]
    cdef Ints addresses = view(np.PyArray_EMPTY(2, shape, np.NPY_INT64, 0))
    cdef Ints slice_rows = empty_like(addresses), reached = empty_like(addresses)
    cdef np.ndarray mask = np.PyArray_EMPTY(2, shape, np.NPY_BOOL, 0)
    cdef Window window = Window(addresses.at, slice_rows.at, reached.at, np.PyArray_BYTES(mask))
    cdef int64_t i, k, row, t, first, stop, step_stop, nearest, address, length = offset.size
    cdef bint is_sound = True, is_padded = False
    require_inside(start, catalog.slice_count)
    cdef PyThreadState* thread = release_gil_for(addresses.size * 3 * sizeof(int64_t))
    prefetch_starts(&catalog, start.at, start.size)
    prefetch_ends(&catalog, start.at, start.size)
    memset(window.mask, True, addresses.size)
    for i in range(start.size):
        row, t = start.at[i], timestep.at[i]
        stop = stop_of(&catalog, catalog.episode[row], extent)
        if stop < 0:
            is_sound = False
            break
        first = catalog.episode_first[catalog.episode[row]]
        step_stop = min(stop, catalog.episode_stop[catalog.episode[row]])
        k = fill_from_timeslice(window, &catalog, row, first, stop, t, offset.at, 0, length)
        while k < length:
            nearest = min(max(t + offset.at[k], first), stop - 1)
            is_sound &= seek(&catalog, &row, min(nearest, step_stop - 1))
            address = catalog.address0[row] + nearest
            if nearest == step_stop:
                address = catalog.next_obs_address[row]
            if nearest == t + offset.at[k]:
                window.timesteps[k], window.addresses[k] = nearest, address
                window.slice_rows[k] = row
                k += 1
            else:
                is_padded, address = True, 0 if blanks_padding else address
                k = fill_padding(window, row, nearest, address, offset.at, nearest - t, k, length)
            k = fill_from_timeslice(window, &catalog, row, first, stop, t, offset.at, k, length)
        window.addresses += length
        window.slice_rows += length
        window.timesteps += length
        window.mask += length
    take_gil_back(thread)
    require(is_sound)
    return addresses.array, slice_rows.array, reached.array, mask, is_padded


cdef inline bint stack_frames(
    const Catalog* catalog, int64_t row, int64_t timestep, bint blanks_padding,
    int64_t* addresses, int64_t count,
) noexcept nogil:
    """Set the addresses of the `count` frames up to a step's. False if an index is outside."""
    cdef int64_t k, wanted, first
    cdef bint is_sound = True
    if outside(catalog.episode[row], catalog.episode_count):
        return False
    first = catalog.episode_first[catalog.episode[row]]
    for k in range(count):
        wanted = max(timestep - k, first)
        is_sound &= seek(catalog, &row, wanted)
        addresses[count - 1 - k] = (
            0 if blanks_padding and timestep - k < first else catalog.address0[row] + wanted
        )
    return is_sound


cdef inline int64_t measure_spans(
    const Catalog* catalog, const int64_t* rows, const int64_t* timesteps, int64_t count,
    int64_t most, int extent, int64_t* spans, int64_t* end_indexes, int64_t* end_rows,
) noexcept nogil:
    """Set the spans, and return the longest, or 0 if one is unsound.

    The last two arrays are room to work in, for the spans that reach their timeslices' ends.
    """
    cdef int64_t i, k, end_count = 0
    for i in range(count):
        prefetch(catalog.address0 + rows[i])
        prefetch(catalog.stop + rows[i])
    for i in range(count):
        spans[i], end_indexes[end_count], end_rows[end_count] = most, i, rows[i]
        end_count += timesteps[i] + most >= catalog.stop[rows[i]]
    prefetch_ends(catalog, end_rows, end_count)
    cdef int64_t longest = most if end_count < count else 1
    for k in range(end_count if most > 1 else 0):
        i = end_indexes[k]
        spans[i] = min(stop_of(catalog, catalog.episode[rows[i]], extent) - timesteps[i], most)
        if spans[i] < 1:
            return 0
        longest = max(longest, spans[i])
    return longest


def locate_transitions(
    tuple arrays, rows, timesteps, gamma_powers, int extent, int64_t frames, bint blanks_padding
):
    cdef Catalog catalog = catalog_of(arrays)
    cdef Ints start = ints(rows), timestep = ints(timesteps, start)
    cdef np.ndarray powers = converted(gamma_powers, np.NPY_FLOAT64)
    cdef int64_t most = size(powers) - 1, longest, count = start.size
    if extent == TO_FINAL_OBS or frames < 1 or most < 1:
        raise ValueError("there are no such transitions")
    cdef Ints spans = empty(count), firsts = empty(count), lasts = empty(count)
    cdef int64_t i, k, row, t, span, address, next_obs
    cdef bint is_sound = True
    require_inside(start, catalog.slice_count)
    longest = measure_spans(
        &catalog, start.at, timestep.at, count, most, extent, spans.at, firsts.at, lasts.at
    )
    require(longest > 0)

    cdef np.npy_intp[2] shape = [count, longest]
    cdef Ints spanned = view(np.PyArray_EMPTY(2, shape, np.NPY_INT64, 0))
    cdef np.ndarray discounts = np.PyArray_EMPTY(1, shape, np.NPY_FLOAT32, 0)
    shape[0], shape[1] = 2 * count, frames
    cdef Ints both = view(np.PyArray_EMPTY(1 + (frames > 1), shape, np.NPY_INT64, 0))
    cdef float* discount = <float*>np.PyArray_DATA(discounts)
    cdef double* power = <double*>np.PyArray_DATA(powers)
    cdef int64_t* step_addresses = spanned.at
    cdef int64_t* obs = both.at
    cdef int64_t* next_stack = both.at + count * frames
    cdef PyThreadState* thread = release_gil_for((spanned.size + both.size) * sizeof(int64_t))
    prefetch_starts(&catalog, start.at, count if frames > 1 else 0)
    for i in range(count):
        row, t, span = start.at[i], timestep.at[i], spans.at[i]
        firsts.at[i] = obs[0] = step_addresses[0] = address = catalog.address0[row] + t
        if frames > 1:
            is_sound &= stack_frames(&catalog, row, t, blanks_padding, obs, frames)
        for k in range(1, span):
            t, address = t + 1, address + 1
            if t >= catalog.stop[row]:
                is_sound &= seek(&catalog, &row, t)
                address = catalog.address0[row] + t
            step_addresses[k] = address
        for k in range(span, longest):
            step_addresses[k] = 0
        lasts.at[i], next_obs, discount[i] = address, address + 1, <float>power[span]
        if t + 1 == catalog.stop[row]:
            next_obs = catalog.next_obs_address[row]
            if catalog.next[row] < 0:
                if outside(catalog.episode[row], catalog.episode_count):
                    is_sound = False
                elif catalog.episode_end[catalog.episode[row]] == catalog.terminated:
                    discount[i] = 0
        if frames > 1:
            is_sound &= stack_frames(&catalog, row, t, blanks_padding, next_stack, frames - 1)
        next_stack[frames - 1] = next_obs
        step_addresses += longest
        obs, next_stack = obs + frames, next_stack + frames
    take_gil_back(thread)
    require(is_sound)
    return firsts.array, lasts.array, spanned.array, both.array, spans.array, discounts
