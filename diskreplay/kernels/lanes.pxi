# The twins of lanes.py. They keep the GIL: most calls are for a few rows, and take a microsecond.

# The layout of `timeslices.RECORD`.
cdef struct Record:
    int64_t first_id
    int64_t episode_id
    int64_t first_step
    int64_t length
    double reward_sum
    uint8_t end
    uint8_t has_next_obs
    uint8_t jumps
    int64_t address
    int64_t slice_address
    int64_t cost
    int64_t previous_episode


cdef Record* records_of(np.ndarray array) except? NULL:
    if not (array.ndim == 1 and np.PyArray_ISCARRAY_RO(array) and not array.dtype.hasobject
            and np.PyArray_ITEMSIZE(array) == sizeof(Record)):
        raise TypeError("expected a contiguous array of records")
    return <Record*>np.PyArray_DATA(array)


def lane_discontinuities(np.ndarray latest not None, lanes, int64_t first_row,
                         list leaves not None):
    cdef Record* before = records_of(latest)
    cdef Ints lane = ints(lanes), previous = empty(lane.size), last_row = empty(latest.shape[0])
    cdef np.npy_intp count = lane.size
    cdef np.ndarray result = np.PyArray_ZEROS(1, &count, np.NPY_BOOL, 0), next_obs, obs
    cdef char* differs = np.PyArray_BYTES(result)
    cdef Rows earlier, later
    cdef int64_t i
    require_inside(lane, last_row.size)
    for i in range(count):
        last_row.at[lane.at[i]] = before[lane.at[i]].slice_address
    for i in range(count):
        previous.at[i] = last_row.at[lane.at[i]]
        last_row.at[lane.at[i]] = first_row + i
    for next_obs, obs in leaves:
        if next_obs is None or obs is None or np.PyArray_ISOBJECT(obs):
            return plain.lane_discontinuities(latest, lanes, first_row, leaves)
        earlier, later = rows_of(next_obs, obs), rows_of(obs, next_obs)
        for i in range(count):
            if previous.at[i] >= 0:
                require(previous.at[i] < earlier.count and not outside(first_row + i, later.count))
                differs[i] |= 0 != memcmp(
                    earlier.start + previous.at[i] * later.width,
                    later.start + (first_row + i) * later.width,
                    later.width,
                )
    return result


def cut_lanes(np.ndarray latest not None, lanes, int64_t first_row, ends, is_discontinuity,
              int64_t first_episode_id):
    cdef Record* before = records_of(latest)
    cdef np.ndarray end_array = converted(ends, np.NPY_UINT8)
    cdef np.ndarray jump_array = converted(is_discontinuity, np.NPY_BOOL)
    cdef uint8_t* end = <uint8_t*>np.PyArray_DATA(end_array)
    cdef uint8_t* jumps = <uint8_t*>np.PyArray_DATA(jump_array)
    cdef Ints lane = ints(lanes), record_of_row = empty(lane.size)
    # By lane: its last new row so far, or -1.
    cdef Ints last_row = empty(latest.shape[0])
    cdef int64_t i, last, number, count = 0, episode_count = 0, place = 0
    cdef bint is_in_order = True
    if not lane.size == size(end_array) == size(jump_array):
        raise ValueError("the arrays differ in size")
    require_inside(lane, last_row.size)

    # Number the timeslices.
    for i in range(lane.size):
        last_row.at[lane.at[i]] = -1
    for i in range(lane.size):
        last = last_row.at[lane.at[i]]
        if last < 0 or end[last] or jumps[i]:
            record_of_row.at[i] = count
            count += 1
        else:
            record_of_row.at[i] = record_of_row.at[last]
            is_in_order &= last == i - 1
        last_row.at[lane.at[i]] = i

    # Fill in their records.
    cdef np.ndarray record_array = numpy.empty(count, latest.dtype)
    cdef Record* records = <Record*>np.PyArray_DATA(record_array)
    cdef Record* record
    cdef Record* predecessor
    cdef Ints record_lanes = empty(count), rows_before = empty(count)
    for i in range(lane.size):
        last_row.at[lane.at[i]] = -1
    number = 0
    for i in range(lane.size):
        record = &records[record_of_row.at[i]]
        if record_of_row.at[i] == number:
            last = last_row.at[lane.at[i]]
            predecessor = &before[lane.at[i]] if last < 0 else &records[record_of_row.at[last]]
            record[0] = predecessor[0]
            record.first_id += predecessor.length
            record.first_step += predecessor.length
            record.address += predecessor.length
            record.length = 0
            if predecessor.end or jumps[i]:
                record.episode_id = first_episode_id + episode_count
                record.previous_episode = predecessor.episode_id
                record.first_step, record.reward_sum = 0, 0
                rows_before.at[episode_count] = predecessor.slice_address
                episode_count += 1
            record_lanes.at[number] = lane.at[i]
            number += 1
        record.length += 1
        record.end, record.slice_address = end[i], first_row + i
        last_row.at[lane.at[i]] = i
    if is_in_order:
        return record_array, record_lanes.array, None, rows_before.array[:episode_count]

    # Sort the rows by record.
    cdef Ints next_place = empty(count), rows = empty(lane.size)
    for number in range(count):
        next_place.at[number] = place
        place += records[number].length
    for i in range(lane.size):
        rows.at[next_place.at[record_of_row.at[i]]] = first_row + i
        next_place.at[record_of_row.at[i]] += 1
    return record_array, record_lanes.array, rows.array, rows_before.array[:episode_count]


def add_reward_sums(np.ndarray records not None, np.ndarray sums not None):
    cdef Record* record = records_of(exact(records, np.NPY_VOID))
    cdef bint is_narrow = np.PyArray_TYPE(sums) == np.NPY_FLOAT32
    cdef np.ndarray floats = converted(sums, np.NPY_FLOAT32 if is_narrow else np.NPY_FLOAT64)
    cdef void* values = np.PyArray_DATA(floats)
    cdef int64_t i
    if floats.ndim != 1 or floats.shape[0] != records.shape[0]:
        raise ValueError("the arrays differ in size")
    for i in range(records.shape[0]):
        record[i].reward_sum += (<float*>values)[i] if is_narrow else (<double*>values)[i]


def extend_slices(np.ndarray records not None, episode_rows, int64_t first_slice, slices, episodes):
    cdef Record* record = records_of(records)
    cdef Ints episode = ints(episode_rows), stop = changeable(slices[0])
    cdef Ints own_address = changeable(slices[1]), next_obs_address = changeable(slices[2])
    cdef Ints last_slice = ints(episodes[0]), episode_stop = changeable(episodes[1])
    cdef np.ndarray ends = exact(episodes[2], np.NPY_UINT8)
    cdef np.ndarray reward_sums = exact(episodes[3], np.NPY_FLOAT64)
    cdef int64_t slice_count = min(stop.size, own_address.size, next_obs_address.size)
    cdef int64_t episode_count = min(
        last_slice.size, episode_stop.size, size(ends), size(reward_sums)
    )
    cdef Ints slice_rows = empty(episode.size), extended_rows = empty(episode.size)
    cdef int64_t i, slice_row, episode_row, extended_count = 0, step_count = 0
    if episode.size != records.shape[0]:
        raise ValueError("the arrays differ in size")
    for i in range(episode.size):
        episode_row, slice_rows.at[i] = episode.at[i], -1
        if episode_row < 0:
            continue
        require(episode_row < episode_count)
        slice_row = last_slice.at[episode_row]
        if slice_row < max(first_slice, 0):
            continue
        require(slice_row < slice_count)
        stop.at[slice_row] += record[i].length
        own_address.at[slice_row] = record[i].slice_address
        next_obs_address.at[slice_row] = record[i].slice_address if record[i].has_next_obs else 0
        episode_stop.at[episode_row] = stop.at[slice_row]
        (<uint8_t*>np.PyArray_DATA(ends))[episode_row] = record[i].end
        (<double*>np.PyArray_DATA(reward_sums))[episode_row] = record[i].reward_sum
        slice_rows.at[i] = extended_rows.at[extended_count] = slice_row
        extended_count += 1
        step_count += record[i].length
    return slice_rows.array, extended_rows.array[:extended_count], step_count


def enter_steps(np.ndarray records not None, slice_rows, stage_rows, int64_t first_id, tables):
    cdef Record* record = records_of(records)
    cdef Ints slice_row = ints(slice_rows), stage_row = ints(stage_rows)
    cdef np.ndarray row_numbers = exact(tables[0], np.NPY_INT32)
    cdef Ints cells = changeable(tables[1]), slice_row_table = changeable(tables[2])
    cdef Ints timesteps = changeable(tables[3])
    cdef int64_t cell_count = size(row_numbers)
    cdef int64_t row_count = min(cells.size, slice_row_table.size, timesteps.size)
    cdef int64_t i, step, row, cell, place = 0, id_limit = 0
    if slice_row.size != records.shape[0]:
        raise ValueError("the arrays differ in size")
    for i in range(slice_row.size):
        if record[i].length > stage_row.size - place:
            raise ValueError("the arrays differ in size")
        for step in range(record[i].length):
            row, cell = stage_row.at[place], record[i].first_id - first_id + step
            require(not outside(row, row_count) and not outside(cell, cell_count))
            cells.at[row], slice_row_table.at[row] = cell, slice_row.at[i]
            timesteps.at[row] = record[i].first_step + step
            (<int32_t*>np.PyArray_DATA(row_numbers))[cell] = row + 1
            id_limit = max(id_limit, first_id + cell + 1)
            place += 1
    if place != stage_row.size:
        raise ValueError("the arrays differ in size")
    return id_limit
