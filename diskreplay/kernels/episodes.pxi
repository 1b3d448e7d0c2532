# The compiled kernels of `episodes.py`, which documents them.

cdef int require_trees(Ints nodes, Ints starts, Ints sizes, Ints trees) except -1:
    cdef bint is_any_outside = False
    cdef int64_t i, start
    require_inside(trees, min(starts.size, sizes.size))
    for i in range(trees.size):
        start = starts.at[trees.at[i]]
        is_any_outside |= (
            outside(start, nodes.size)
            or not 1 <= sizes.at[trees.at[i]] <= nodes.size - start
        )
    return require(not is_any_outside)


def add_counts(forest, trees, indexes, amounts):
    cdef Ints nodes = changeable(forest[0]), starts = ints(forest[1]), sizes = ints(forest[2])
    cdef Ints tree = ints(trees), index = ints(indexes, tree), amount = ints(amounts, tree)
    cdef int64_t i, number, count
    cdef int64_t* node
    require_trees(nodes, starts, sizes, tree)
    for i in range(tree.size):
        require(not outside(index.at[i], sizes.at[tree.at[i]]))
    with nogil:
        for i in range(tree.size):
            node, count = nodes.at + starts.at[tree.at[i]], sizes.at[tree.at[i]]
            number = index.at[i] + 1
            while number <= count:
                node[number - 1] += amount.at[i]
                number += number & -number


def find_counts(forest, trees, fractions):
    cdef Ints nodes = ints(forest[0]), starts = ints(forest[1]), sizes = ints(forest[2])
    cdef Ints tree = ints(trees), places = empty_like(tree), rest = empty_like(tree)
    cdef np.ndarray given = converted(fractions, np.NPY_FLOAT64)
    cdef double* fraction = <double*>np.PyArray_DATA(given)
    cdef int64_t[BLOCK] halves
    cdef int64_t i, block = 0, more, count, widest, lower_half, passed
    cdef int64_t* place
    cdef int64_t* left
    if size(given) != tree.size:
        raise ValueError("the arrays differ in size")
    require_trees(nodes, starts, sizes, tree)
    with nogil:
        while block < tree.size:
            more, widest = min(tree.size - block, BLOCK), 0
            place, left = places.at + block, rest.at + block
            for i in range(more):
                place[i], count = starts.at[tree.at[block + i]], sizes.at[tree.at[block + i]]
                left[i] = <int64_t>(fraction[block + i] * nodes.at[place[i] + count - 1])
                halves[i] = count >> 1
                widest |= halves[i]
            while widest:
                for i in range(more):
                    if halves[i]:
                        lower_half = nodes.at[place[i] + halves[i] - 1]
                        passed = -<int64_t>(lower_half <= left[i])
                        left[i] -= lower_half & passed
                        place[i] += halves[i] & passed
                        halves[i] >>= 1
                widest >>= 1
            block += more
    return places.array, rest.array


def count_ahead(links, own, ahead, rows, int64_t limit):
    cdef Ints predecessors = ints(links[0]), successors = ints(links[1])
    cdef Ints ranges = ints(own[0]), firsts = ints(own[1]), stops = ints(own[2])
    cdef Ints next_ranges = changeable(ahead[0]), next_firsts = changeable(ahead[1])
    cdef Ints counts = changeable(ahead[2]), changed = ints(rows)
    cdef int64_t episodes = min(
        predecessors.size, successors.size, ranges.size, firsts.size, stops.size,
        next_ranges.size, next_firsts.size, counts.size,
    )
    cdef int64_t i, row, successor, length, next_range, next_first, count
    cdef bint is_changed_row
    # How many rows there will be is not known, so they go into a list, which needs the GIL.
    cdef list recounted = []
    require_inside(changed, episodes)
    for i in range(changed.size - 1, -1, -1):
        row, is_changed_row = changed.at[i], True
        while row != -1:
            require(not outside(row, episodes))
            successor, next_range, next_first, count = successors.at[row], -1, 0, 0
            if successor != -1:
                require(not outside(successor, episodes))
                length, count = stops.at[successor] - firsts.at[successor], counts.at[successor]
                if length > 0:
                    next_range, next_first = ranges.at[successor], firsts.at[successor]
                    count = min(length + count, limit)
                else:
                    next_range, next_first = next_ranges.at[successor], next_firsts.at[successor]
            if count != counts.at[row]:
                recounted.append(row)
            elif not (is_changed_row or next_range != next_ranges.at[row]
                      or next_first != next_firsts.at[row]):
                break
            next_ranges.at[row], next_firsts.at[row], counts.at[row] = next_range, next_first, count
            row, is_changed_row = predecessors.at[row], False
    return np.PyArray_FROM_OTF(recounted, np.NPY_INT64, np.NPY_ARRAY_IN_ARRAY)
