# The twin of eviction.py.

def evict(slices, costs, live_from, rows, int64_t excess):
    cdef Ints episode = ints(slices[0]), first = ints(slices[1], episode)
    cdef Ints stop = ints(slices[2], episode), live = changeable(live_from)
    cdef Ints cost = None if costs is None else ints(costs, episode)
    cdef int64_t first_row = rows[0], stop_row = rows[1]
    cdef int64_t row, i, lost_count, step_count = 0, lost_cost = 0, hit_count = 0, left = excess
    require(0 <= first_row <= stop_row <= episode.size)

    # Count the timeslices that are hit, and change nothing yet.
    row = first_row
    while left > 0 and row < stop_row:
        require(not outside(episode.at[row], live.size))
        lost_count = stop.at[row] - max(first.at[row], live.at[episode.at[row]])
        if lost_count > 0:
            hit_count += 1
            left -= lost_count if cost is None else cost.at[row]
        row += 1

    cdef Ints hit_rows = empty(hit_count)
    cdef int64_t live_first
    i = 0
    for row in range(first_row, row):
        require(not outside(episode.at[row], live.size))
        live_first = max(first.at[row], live.at[episode.at[row]])
        lost_count = stop.at[row] - live_first
        if lost_count > 0 and i < hit_count:
            if cost is None:
                lost_count = min(lost_count, excess - step_count)
            else:
                lost_cost += cost.at[row]
            live.at[episode.at[row]] = live_first + lost_count
            step_count += lost_count
            hit_rows.at[i] = row
            i += 1
    # Only timeslices that overlap, which no catalog has, could leave an entry unset.
    require(i == hit_count)
    return hit_rows.array, step_count, lost_cost
