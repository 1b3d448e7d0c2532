# The compiled kernels of `tree.py`, which documents them.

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
    cdef double total = child[0]
    cdef uint64_t bits, least = <uint64_t>-1
    cdef int k
    for k in range(1, FAN_OUT):
        total += child[k]
    if level > 1:
        child = minima.nodes[level - 2] + node * FAN_OUT
    for k in range(FAN_OUT):
        memcpy(&bits, child + k, sizeof(double))
        least = min(least, bits - 1)
    least += 1
    sums.nodes[level][node] = total
    memcpy(minima.nodes[level - 1] + node, &least, sizeof(double))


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


def toggle_leaves(sums, minima, is_on, leaves, masses):
    cdef np.ndarray flags = exact(is_on, np.NPY_BOOL), given = converted(masses, np.NPY_FLOAT64)
    cdef Ints leaf = ints(leaves)
    cdef np.npy_intp count = leaf.size
    cdef np.ndarray new_masses = np.PyArray_EMPTY(1, &count, np.NPY_FLOAT64, 0)
    cdef char* flag = np.PyArray_BYTES(flags)
    cdef double* mass = <double*>np.PyArray_DATA(given)
    cdef double* new_mass = <double*>np.PyArray_DATA(new_masses)
    cdef int64_t i
    require(size(given) == count)
    require_inside(leaf, size(flags))
    for i in range(count):
        new_mass[i] = 0 if flag[leaf.at[i]] else mass[i]
    set_leaves(sums, minima, leaf.array, new_masses)
    for i in range(count):
        flag[leaf.at[i]] = not flag[leaf.at[i]]


def mass_ratios(masses, leaves, double least):
    cdef np.ndarray given = converted(masses, np.NPY_FLOAT64)
    cdef Ints leaf = ints(leaves)
    cdef np.npy_intp count = leaf.size
    cdef np.ndarray ratios = np.PyArray_EMPTY(1, &count, np.NPY_FLOAT64, 0)
    cdef double* mass = <double*>np.PyArray_DATA(given)
    cdef double* ratio = <double*>np.PyArray_DATA(ratios)
    cdef int64_t i
    require_inside(leaf, size(given))
    with nogil:
        for i in range(count):
            ratio[i] = least / mass[leaf.at[i]] if mass[leaf.at[i]] > least else 1
    return ratios


def descend(sums, shares, int64_t first_leaf):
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
    cdef double total = tree.nodes[tree.count - 1][0], skipped = 0, until_end
    require(not outside(first_leaf, tree.sizes[0]))
    for level in range(tree.count - 1):
        for i in range(first_leaf - first_leaf % FAN_OUT, first_leaf):
            skipped += tree.nodes[level][i]
        first_leaf //= FAN_OUT
    until_end = max(total - skipped, 0)
    with nogil:
        while left and is_sound:
            more = min(left, BLOCK)
            for i in range(more):
                node[i], rest[i] = 0, share[i] * total
                if skipped:
                    rest[i] += skipped if rest[i] < until_end else -until_end
            for level in range(tree.count - 2, -1, -1):
                for i in range(more):
                    if node[i] * FAN_OUT >= tree.sizes[level]:
                        is_sound = False
                        node[i] = 0
                    node[i] = child_at(tree.nodes[level], node[i] * FAN_OUT, &rest[i])
                    if level:  # A prefetch cannot fault, so the index needs no check yet.
                        prefetch(tree.nodes[level - 1] + node[i] * FAN_OUT)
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
