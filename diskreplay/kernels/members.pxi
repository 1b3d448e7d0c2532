# The compiled kernels of `members.py`, which documents them. They keep the GIL, without which
# another thread could resize a list.

cdef extern from "Python.h":
    # Cython's own declaration ignores a failure.
    int PyByteArray_Resize(object array, Py_ssize_t size) except -1

cdef struct Stage:
    int64_t first_position
    const int64_t* slice_rows
    int64_t count


cdef Stage stage_for(Ints positions, int64_t first_position, Ints slice_rows) except *:
    """The stage, which must end after all `positions`. The caller keeps `slice_rows` alive."""
    require_inside(positions, min(first_position + slice_rows.size, <int64_t>1 << 32))
    return Stage(first_position, slice_rows.at, slice_rows.size)


cdef inline int64_t order_key(const Stage* stage, int64_t position) noexcept:
    if outside(position - stage.first_position, stage.count):
        return position
    return position + (stage.slice_rows[position - stage.first_position] + 1) * (<int64_t>1 << 32)


cdef inline uint32_t* first_member(bytearray members) noexcept:
    return <uint32_t*>PyByteArray_AS_STRING(members)


cdef inline int64_t member_count(bytearray members) noexcept:
    return PyByteArray_GET_SIZE(members) // sizeof(uint32_t)


cdef inline int64_t place_of(bytearray members, const Stage* stage, int64_t position) noexcept:
    """How many members come before the position. It is quickest at the two ends."""
    cdef uint32_t* member = first_member(members)
    cdef int64_t middle, low = 0, high = member_count(members), key = order_key(stage, position)
    if not high or order_key(stage, member[high - 1]) < key:
        return high
    if order_key(stage, member[0]) >= key:
        return 0
    while low < high:
        middle = (low + high) >> 1
        if order_key(stage, member[middle]) < key:
            low = middle + 1
        else:
            high = middle
    return low


def find_members(bytearray members not None, positions, stage):
    cdef Ints position = ints(positions), slice_rows = ints(stage[1]), places = empty_like(position)
    cdef Stage order = stage_for(position, stage[0], slice_rows)
    cdef uint32_t* member = first_member(members)
    cdef int64_t[BLOCK] keys
    cdef int64_t i, half, left, more, block = 0
    cdef int64_t* place
    while block < position.size:
        more, place = min(position.size - block, BLOCK), places.at + block
        for i in range(more):
            keys[i], place[i] = order_key(&order, position.at[block + i]), 0
        left = member_count(members) + 1
        while left > 1:
            half = left >> 1
            for i in range(more):
                prefetch(member + place[i] + half - 1)
            for i in range(more):
                place[i] += half & -<int64_t>(
                    order_key(&order, member[place[i] + half - 1]) < keys[i]
                )
            left -= half
        block += more
    return places.array


cdef int remove_members(bytearray members, const int64_t* places, int64_t count) except -1:
    """Remove the members at these rising places. Those between move away from the nearer end."""
    cdef uint32_t* member = first_member(members)
    cdef int64_t i, start, stop, early = 0, length = member_count(members)
    while early < count and places[early] < length >> 1:
        early += 1
    for i in range(early, count):
        start, stop = places[i] + 1, places[i + 1] if i + 1 < count else length
        memmove(member + start - (i + 1 - early), member + start, (stop - start) * sizeof(uint32_t))
    for i in range(early - 1, -1, -1):
        start, stop = places[i - 1] + 1 if i else 0, places[i]
        memmove(member + start + early - i, member + start, (stop - start) * sizeof(uint32_t))
    if early < count:
        PyByteArray_Resize(members, (length - count + early) * sizeof(uint32_t))
    if early:
        del members[: early * sizeof(uint32_t)]
    return 0


cdef int insert_members(
    bytearray members, const Stage* stage, const int64_t* positions, int64_t* places, int64_t count
) except -1:
    """Insert these positions, which are in order and no members. `places` is scratch space."""
    cdef int64_t i, stop = member_count(members)
    for i in range(count):
        places[i] = place_of(members, stage, positions[i])
    PyByteArray_Resize(members, (stop + count) * sizeof(uint32_t))
    cdef uint32_t* member = first_member(members)
    for i in range(count - 1, -1, -1):
        if places[i] < stop:
            memmove(
                member + places[i] + i + 1, member + places[i], (stop - places[i]) * sizeof(uint32_t)
            )
        member[places[i] + i], stop = <uint32_t>positions[i], places[i]
    return 0


def toggle_members(list lists not None, numbers, positions, stage):
    cdef Ints position = ints(positions), number = ints(numbers, position)
    cdef Ints slice_rows = ints(stage[1]), scratch = empty(2 * position.size)
    cdef Stage order = stage_for(position, stage[0], slice_rows)
    cdef int64_t* places = scratch.at
    cdef int64_t* added = scratch.at + position.size
    cdef int64_t i, current, place, old_count, removed_count, added_count, gained = 0
    cdef bint is_by_number = True, has_emptiness_changed = False
    cdef bytearray members
    require_inside(number, len(lists))
    for i in range(1, position.size):
        if order_key(&order, position.at[i - 1]) >= order_key(&order, position.at[i]):
            raise ValueError("the positions are out of order")
        is_by_number &= number.at[i - 1] <= number.at[i]
    if not is_by_number:
        by_number = np.PyArray_ArgSort(numbers, 0, np.NPY_MERGESORT)
        number, position = ints(number.array[by_number]), ints(position.array[by_number])
    i = 0
    while i < position.size:
        current, removed_count, added_count = number.at[i], 0, 0
        members = lists[current]
        if members is None:
            i += 1
            continue
        old_count = member_count(members)
        while i < position.size and number.at[i] == current:
            place = place_of(members, &order, position.at[i])
            if place < old_count and first_member(members)[place] == position.at[i]:
                places[removed_count] = place
                removed_count += 1
            else:
                added[added_count] = position.at[i]
                added_count += 1
            i += 1
        remove_members(members, places, removed_count)
        if added_count:
            insert_members(members, &order, added, places, added_count)
        gained += added_count - removed_count
        has_emptiness_changed |= (old_count == 0) != (member_count(members) == 0)
    return gained, has_emptiness_changed


def members_at(list lists not None, numbers, fractions):
    cdef Ints number = ints(numbers), positions = empty_like(number)
    cdef np.ndarray given = converted(fractions, np.NPY_FLOAT64)
    cdef double* fraction = <double*>np.PyArray_DATA(given)
    cdef uint32_t* found[BLOCK]
    cdef int64_t i, place, more, block = 0
    cdef bytearray members
    if size(given) != number.size:
        raise ValueError("the arrays differ in size")
    require_inside(number, len(lists))
    while block < number.size:
        more = min(number.size - block, BLOCK)
        for i in range(more):
            members = lists[number.at[block + i]]
            require(members is not None)
            place = <int64_t>(fraction[block + i] * member_count(members))
            require(not outside(place, member_count(members)))
            found[i] = first_member(members) + place
            prefetch(found[i])
        for i in range(more):
            positions.at[block + i] = found[i][0]
        block += more
    return positions.array
