"""Each kernel in NumPy: its specification, its oracle in the tests, and its stand-in.

Indexes are int64. One that lies outside its array raises IndexError, even if it is negative.

Kernels know only arrays. Where they speak of *linked ranges*, the caller passes a catalog's
timeslices (`read/catalog_arrays.py`): a range is a timeslice, and `rows` are slice rows.
"""

import os
from collections.abc import Mapping, Sequence

import numpy as np
from zstandard import ZstdCompressor

from diskreplay._util.arrays import Array

# In a table of chunks: the slot of a chunk that is not cached.
ABSENT = 2**32 - 1
FAN_OUT = 8
# The chunk sizes that `raw_frames` takes: those that a zstd header can state in two bytes.
RAW_FRAME_SIZES = range(256, 256 + 2**16)
_COLOURS_AT_ONCE = 1 << 13

# Unflushed rows, as (start, stop, arrays by path, row numbers). They have the addresses from start
# up to stop. An address is in the arrays' row `row_numbers[address - start] - 1`, or simply in the
# row `address - start` if the row numbers are None.
Region = tuple[int, int, Mapping[str, Array], Array | None]


# Finding steps


def spread(starts: Array, counts: Array, step: int = 1) -> Array:
    """Concatenate the ranges `start, start + step, ...` of `count` numbers each.

    The starts [10, 20] with the counts [2, 3] give [10, 11, 20, 21, 22].
    """
    if counts.sum(dtype=np.float64) >= 2**63:  # `repeat` would crash.
        raise ValueError("a count is absurd")
    joined: Array = (starts - (counts.cumsum() - counts) * step).repeat(counts)
    joined += np.arange(len(joined)) * step
    return joined


def add_at(table: Array, rows: Array, values: Array) -> Array:
    """`table[rows] + values`, for `rows` and `values` of one shape."""
    sums: Array = _take(table, rows) + values
    return sums


def find_ranges(
    starts: Array, firsts: Array, low: int, high: int, numbers: Array
) -> tuple[Array, Array]:
    """Find the range that holds each number, and the number's value in that range.

    Only the ranges from `low` up to `high` are searched. Range i begins at the number
    `starts[i] - starts[low]`, and its values count up from `firsts[i]`. With the starts [10, 13,
    13] and the firsts [2, 0, 5], the number 4 is in range 2 and has the value 6.
    """
    if not len(numbers):
        return numbers, numbers
    if not 0 <= low < high <= min(len(starts), len(firsts)):
        raise IndexError("there are no such ranges")
    numbers = numbers + starts[low]
    rows = low + starts[low + 1 : high].searchsorted(numbers, "right")
    return rows, numbers - starts.take(rows) + firsts.take(rows)


def map_runs(runs: Array, ids: Array) -> Array:
    """Map each id to `id + shift` of the range that holds it, or to -1 if no range does.

    `runs` has a row `(first id, stop id, shift)` for each range, sorted by id.
    """
    first, stop, shift = runs.take(runs[1:, 0].searchsorted(ids, "right"), axis=0).T
    return np.where((first <= ids) & (ids < stop), ids + shift, -1)


def following(
    stops: Array, ends: Array, rows: Array, timesteps: Array, addresses: Array
) -> tuple[Array, Array]:
    """The address that follows each step's, and the flat indexes of the steps that end a range.

    It is `address + 1` inside a range. The last step of range i has the timestep `stops[i] - 1`,
    and is followed by the address `ends[i]`.
    """
    is_last = timesteps + 1 == _take(stops, rows)
    return np.where(is_last, ends.take(rows), addresses + 1), np.flatnonzero(is_last)


def walk(
    links: Sequence[Array], rows: Array, timesteps: Array, offsets: Array, low: Array, stop: Array
) -> tuple[Array, Array, Array]:
    """Find the steps at `offsets` from each timestep, clipped to its range of `low` and `stop`.

    `links` are the arrays `first`, `stop`, `previous` and `next` of linked ranges, and `rows` the
    ranges to start from. The results have a row for each step and a column for each offset: the
    ranges, the timesteps, and whether the timestep was reached without clipping.
    """
    firsts, stops, previous_rows, next_rows = links
    wanted = timesteps[:, None] + offsets
    reached = np.minimum(np.maximum(wanted, low[:, None]), stop[:, None] - 1)
    reached_rows = rows[:, None].repeat(len(offsets), axis=1)
    # Links must lead to lower rows backwards and to higher rows forwards, so both loops end.
    while (is_before := reached < _take(firsts, reached_rows)).any():
        _refuse_negative(
            reached_rows[is_before] - 1 - (neighbours := previous_rows[reached_rows[is_before]])
        )
        reached_rows[is_before] = neighbours
    while (is_after := reached >= _take(stops, reached_rows)).any():
        _refuse_negative(
            (neighbours := next_rows[reached_rows[is_after]]) - 1 - reached_rows[is_after]
        )
        reached_rows[is_after] = neighbours
    return reached_rows, reached, reached == wanted


def draw_goals(
    ranges: Sequence[Array],
    episodes: Sequence[Array],
    order: Sequence[Array],
    steps: Sequence[Array],
    rules: Array,
    chances: Array,
    total: int,
) -> tuple[Array, Array, Array, Array]:
    """Choose a goal for each rule and each step, for goal-conditioned learning.

    A goal is the observation some distance ahead in the step's episode: a future one, the final
    one, or the current one at the distance 0. Or else it is a random step of the whole table.

    Args:
        ranges: The four `links` of `walk`; then each range's episode, the address of its timestep
            0, and the address of the observation after its last step, which is 0 if unknown.
        episodes: Each episode's stop timestep, and its last range.
        order: The sorted index of ranges. See `read/timestep_index.py`.
        steps: The steps' ranges and timesteps.
        rules: A row for each rule. It has the three thresholds from which a goal is final, current
            and random, and then 1 / log(discount), or NaN if future goals are uniform.
        chances: Random numbers from 0 to 1, of the shape (2, rules, steps). The first of each pair
            is compared with the thresholds, and the second chooses the distance or the rank.
        total: The number of steps that a random goal can be.

    Returns:
        The goals' addresses and distances, both of the shape (rules, steps); then the flat indexes
        of the random goals, and a rank below `total` for each. A random goal has the distance -1,
        and the caller must set its address from its rank.
    """
    *links, episode_of_range, address0, next_obs_addresses = ranges
    rows, timesteps = steps
    kinds, fractions = chances
    final, current, random, scales = rules.T[:, :, None]
    episode_rows = _take(episode_of_range, rows)
    # The distance to the episode's last known observation.
    max_distances = (
        _take(episodes[0], episode_rows)
        - timesteps
        - (_take(next_obs_addresses, _take(episodes[1], episode_rows)) == 0)
    )
    beyond_next = np.where(
        np.isnan(scales), fractions * max_distances, np.log1p(-fractions) * scales
    )
    distances = np.where(
        kinds >= final, max_distances, np.minimum(beyond_next + 1, max_distances).astype(np.int64)
    )
    distances *= kinds < current

    # A later observation is the one that the step before it led to.
    goal_steps = (timesteps + np.maximum(distances - 1, 0)).ravel()
    rows, episode_rows = np.tile([rows, episode_rows], len(rules))
    # Where that step is beyond the current range, the index gives a range near it to walk from.
    keys, sorted_rows, bases, last_keys = order
    (far,) = ((goal_steps >= links[1].take(rows)) & (episode_rows < len(bases))).nonzero()
    wanted = np.minimum(
        bases.take(episode_rows[far]) + goal_steps[far], last_keys.take(episode_rows[far])
    )
    near_rows = sorted_rows.take(keys[1:].searchsorted(wanted, "right"))
    rows[far] = np.where(
        _take(episode_of_range, near_rows) == episode_rows[far], near_rows, rows[far]
    )
    rows = walk(links, rows, goal_steps, np.zeros(1, np.int64), goal_steps, goal_steps + 1)[
        0
    ].ravel()
    step_addresses = add_at(address0, rows, goal_steps)
    addresses = np.where(
        distances.ravel() > 0,
        following(links[1], next_obs_addresses, rows, goal_steps, step_addresses)[0],
        step_addresses,
    )
    distances.flat[(indexes := np.flatnonzero(kinds >= random))] = -1
    ranks = (fractions.take(indexes) * total).astype(np.int64)
    return addresses.reshape(distances.shape), distances, indexes, ranks


def chase(
    ranges: Sequence[Array], chains: Sequence[Array], rows: Array, timesteps: Array, length: int
) -> tuple[Array, Array, Array]:
    """Find the `length` steps from each timestep on, going on into the next episode where one ends.

    A *chain* is an episode: a list of linked ranges. `ranges` are three arrays: each range's chain,
    its stop timestep and its next range. `chains` are three too: each chain's stop timestep, and
    the range and the timestep at which to go on after it. The results have the shape (steps,
    length): the ranges, the timesteps, and whether another chain begins at that step.
    """
    chain_of_range, stops, next_range = ranges
    chain_stops, next_rows, next_timesteps = chains
    out_rows, out_timesteps = np.empty((2, len(rows), length), np.int64)
    begins = np.zeros(out_rows.shape, bool)
    places = np.arange(len(rows)) * length
    limits = places + length
    # Each round fills one range into every window that is not full yet, at its flat `places`.
    while len(rows):
        chain = _take(chain_of_range, rows)
        stop = np.minimum(stops[rows], _take(chain_stops, chain))
        if ((timesteps < 0) | (timesteps >= stop)).any():
            raise IndexError("a timestep is outside its range")
        counts = np.minimum(stop - timesteps, limits - places)
        filled = spread(places, counts)
        out_rows.flat[filled], out_timesteps.flat[filled] = (
            rows.repeat(counts),
            spread(timesteps, counts),
        )
        is_unfilled = places + counts < limits
        rows, stop, chain, limits = (
            rows[is_unfilled],
            stop[is_unfilled],
            chain[is_unfilled],
            limits[is_unfilled],
        )
        places, is_end = (places + counts)[is_unfilled], stop == chain_stops[chain]
        begins.flat[places[is_end]] = True
        rows = np.where(is_end, next_rows[chain], next_range[rows])
        timesteps = np.where(is_end, next_timesteps[chain], stop)
    return out_rows, out_timesteps, begins


# The intervals of drawable steps (`read/drawable.py`), as the arrays `first` and `stop`. They count
# in strides: u stands for the timestep `u * stride`.


def set_intervals(
    intervals: Sequence[Array],
    ranges: Sequence[Array],
    rows: Array,
    low: Array,
    high: Array,
    stride: int,
) -> tuple[Array, Array]:
    """Set the intervals of distinct `rows` to the part of each range from `low` up to `high`.

    `ranges` are the arrays `first`, `stop`, and the `position` of each first. No end of an interval
    may fall. Returns two ranges of positions for each row, as starts and counts of strides: what
    its interval has lost, and what it has gained.
    """
    lowest, limit, position = (_take(array, rows) for array in ranges)
    old_first, old_stop = (array.take(rows) for array in intervals)
    first = np.minimum(np.maximum(low, lowest), limit)
    stop = np.maximum(np.minimum(high, limit), first)
    intervals[0][rows], intervals[1][rows] = first, stop = -(-first // stride), -(-stop // stride)
    starts = np.array([old_first, np.maximum(old_stop, first)])
    counts = np.array([np.minimum(first, old_stop), stop]) - starts
    return (starts * stride + position - lowest).T.ravel(), counts.T.ravel()


def renew_prefix_sums(
    sums: Array, intervals: Sequence[Array], front: int, count: int, changed: Array
) -> int:
    """Update `sums` after the intervals at the sorted rows `changed`, and return the new `front`.

    Afterwards `sums[i + 1] - sums[i]` is the size of interval i, from `front` up to `count`. The
    intervals before `front` are empty. The sums of the longest stretch without a change stay as
    they are, and the others are counted outwards from it, so changes at the two ends are cheap.
    """
    (first, stop), edges = intervals, np.concatenate([[front - 1], changed, [count]])
    _take(sums, edges[1:])
    gap = (edges[1:] - edges[:-1]).argmax()
    head, tail = int(edges[gap]) + 1, int(edges[gap + 1])
    if edges[1] < front:
        front = head = tail = int(edges[1])
    sums[front:head] = sums[head] - (stop[front:head] - first[front:head])[::-1].cumsum()[::-1]
    sums[tail + 1 : count + 1] = sums[tail] + (stop[tail:count] - first[tail:count]).cumsum()
    return front + int(sums[front + 1 : count].searchsorted(sums[front], "right"))


# Moving rows


def gather(
    cached: Array,
    chunks: Array,
    shift: int,
    now: int,
    regions: Sequence[Region],
    path: str,
    addresses: Array,
) -> tuple[Array, Array | None]:
    """Read one column's rows at `addresses` from its slab, `cached`, and from unflushed `regions`.

    A chunk has `1 << shift` rows. `chunks` has a uint32 row for each chunk: its slot in `cached`,
    and the time of its last use, which a hit sets to `now`. Returns the rows, in the shape of
    `addresses`; and the flat indexes of the misses, which the caller must fill, or None if there
    are none.
    """
    flat = addresses.reshape(-1)
    chunk_numbers = flat >> shift
    slots = _take(chunks, np.minimum(chunk_numbers, len(chunks) - 1))[:, 0].astype(np.int64)
    is_cached = (slots != ABSENT) & (chunk_numbers < len(chunks))
    chunks[chunk_numbers[is_cached], 1] = now
    out = cached.take(((slots << shift) + flat - (chunk_numbers << shift)) * is_cached, axis=0)
    (missing,) = (~is_cached).nonzero()
    for start, stop, arrays, row_numbers in regions if len(missing) else ():
        if (is_inside := (start <= flat[missing]) & (flat[missing] < stop)).any():
            places, missing = missing[is_inside], missing[~is_inside]
            rows = flat[places] - start
            rows = rows if row_numbers is None else row_numbers.take(rows) - 1
            out[places] = _take(arrays[path], rows)
    return out.reshape(addresses.shape + out.shape[1:]), missing if len(missing) else None


def copy_rows(source: Array, rows: Array, out: Array, places: Array) -> None:
    """`out[places] = source[rows]`, for arrays with rows of one dtype and shape."""
    _refuse_negative(places)
    out[places] = _take(source, rows)


def rows_differ(left: Array, left_rows: Array, right: Array, right_rows: Array) -> Array:
    """For each pair of rows, whether any bit differs. So NaN equals itself."""
    one, other = _take(left, left_rows), _take(right, right_rows)
    if one.dtype.kind == "O" or not len(one):
        return np.asarray(one != other, bool).reshape(len(one))
    row = f"V{one[0].nbytes}"
    return np.asarray(one.reshape(-1).view(row) != other.reshape(-1).view(row))


def group(keys: Array, places: Array, shift: int) -> tuple[Array, Array, Array, Array]:
    """Group the flat indexes `places` by chunk, where a place's chunk is `keys[place] >> shift`.

    Returns four arrays: the distinct chunks, sorted; the edges, so that chunk i has the places from
    `edges[i]` up to `edges[i + 1]`; the places, sorted stably by chunk; and for each of those, its
    row when only the distinct chunks are laid end to end. The keys [21, 6, 20] with a shift of 2
    give the chunks [1, 5], the edges [0, 1, 3], the places [1, 0, 2] and the rows [2, 5, 4].
    """
    keys = _take(keys.reshape(-1), places)
    _refuse_negative(keys)
    order = (keys >> shift).argsort(kind="stable")
    chunks, counts = np.unique(keys >> shift, return_counts=True)
    packed_rows = keys[order] + ((np.arange(len(chunks)) - chunks) << shift).repeat(counts)
    return chunks, np.append(0, counts.cumsum()), places[order], packed_rows


# The tree of priorities. A node is the sum of `FAN_OUT` neighbours in the level below, added from
# left to right. `sums` begins with the leaves. `minima` has no level for them, and holds the least
# mass above 0 under each node, or infinity.


def set_leaves(
    sums: Sequence[Array], minima: Sequence[Array], leaves: Array, masses: Array
) -> None:
    """Set the masses of these leaves, and recompute the sums and the minima above them."""
    _refuse_negative(leaves)
    sums[0][leaves], nodes = masses, leaves
    for level in range(1, len(sums)):
        nodes = nodes // FAN_OUT
        if len(nodes) > len(sums[level]):
            nodes = np.flatnonzero(np.bincount(nodes))
        children = sums[level - 1].reshape(-1, FAN_OUT).take(nodes, axis=0)
        sums[level][nodes] = children.cumsum(axis=1)[:, -1]
        if level == 1:
            children[children == 0] = np.inf
        else:
            children = minima[level - 2].reshape(-1, FAN_OUT).take(nodes, axis=0)
        minima[level - 1][nodes] = children.min(axis=1)


def descend(sums: Sequence[Array], shares: Array) -> Array:
    """For each share from 0 to 1, the leaf at which the prefix sum passes that share of the total.

    It never returns a leaf without mass, however the sums were rounded.
    """
    nodes, rest = np.zeros(len(shares), np.int64), shares * sums[-1][0]
    for level in sums[-2::-1]:
        prefix = level.reshape(-1, FAN_OUT).take(nodes, axis=0).cumsum(axis=1)
        rest = np.minimum(rest, np.nextafter(prefix[:, -1], 0))
        children = (prefix[:, :-1] <= rest[:, None]).sum(axis=1)
        rest = rest - prefix[np.arange(len(rest)), children - 1] * (children > 0)
        nodes = nodes * FAN_OUT + children
    return nodes


# Files


def read_ranges(
    descriptors: Array, offsets: Array, sizes: Array, out: Array, starts: Array
) -> Array:
    """Read `sizes[i]` bytes at `offsets[i]` of the file `descriptors[i]` into `out[starts[i]:]`.

    Returns the number of bytes read for each range, which is lower where its file ends. Raises
    OSError.
    """
    _refuse_negative(np.concatenate([offsets, sizes, starts, len(out) - starts - sizes]))
    counts, target = [], out.data
    for descriptor, offset, size, start in np.array(
        [descriptors, offsets, sizes, starts]
    ).T.tolist():
        done = 0
        while done < size and (
            piece := os.pread(descriptor, min(size - done, 1 << 30), offset + done)
        ):
            target[start + done : start + done + len(piece)] = piece
            done += len(piece)
        counts.append(done)
    return np.array(counts, np.int64)


def raw_frames(chunks: Array) -> Array:
    """Encode each row of bytes as an uncompressed zstd frame with a checksum (RFC 8878)."""
    count, size = chunks.shape
    # The magic number; flags for a size of 2 bytes, a single segment and a checksum; the size;
    # and the header of a block that is raw and the last.
    header = bytes.fromhex("28b52ffd64") + (size - 256).to_bytes(2, "little")
    header += (size << 3 | 1).to_bytes(3, "little")
    encode = ZstdCompressor(-100, write_checksum=True).compress
    joined = b"".join(header + chunk.tobytes() + encode(chunk.data)[-4:] for chunk in chunks)
    return np.frombuffer(joined, np.uint8).reshape(count, len(header) + size + 4)


def yuv_to_rgb(luma: Array, blue: Array, red: Array, height: int, width: int) -> Array:
    """An RGB frame from the top left of the uint8 planes of 4:2:0 video, in BT.601's TV range.

    Each sum has 5 bits of fraction and is rounded to the nearest level. FFmpeg's fast conversion
    rounds down, which darkens frames by a level.
    """
    rows, columns = (height + 1) // 2, (width + 1) // 2
    sizes = [(luma, 2 * rows, 2 * columns), (blue, rows, columns), (red, rows, columns)]
    if min(height, width) < 0 or any(
        plane.ndim != 2 or plane.shape[0] < down or plane.shape[1] < across
        for plane, down, across in sizes
    ):
        raise ValueError("a plane is smaller than the frame")
    frame = np.empty((2 * rows, 2 * columns, 3), np.uint8)
    # In strips, so that the temporary arrays stay in the processor's cache.
    strip = max(_COLOURS_AT_ONCE // max(columns, 1), 1)
    for start in range(0, rows, strip):
        stop = min(start + strip, rows)
        u, v = (plane[start:stop, :columns].astype(np.int32) - 128 for plane in (blue, red))
        # The coefficients have 13 bits of fraction.
        light = (luma[2 * start : 2 * stop, : 2 * columns] * np.int32(9539) >> 8).astype(np.int16)
        for channel, colour in enumerate([13075 * v, -3209 * u - 6660 * v, 16525 * u]):
            # The offset takes off the luma of black, and rounds. The product repeats each int16.
            pairs = ((colour - 148272) >> 8 & 0xFFFF) * 0x10001
            sums = light.reshape(len(u), 2, 2 * columns) + pairs.view(np.int16)[:, None]
            sums >>= 5
            sums.clip(np.int16(0), np.int16(255), out=sums)
            frame[2 * start : 2 * stop, :, channel] = sums.reshape(light.shape)
    return frame[:height, :width]


def _take(array: Array, rows: Array) -> Array:
    """`array[rows]`, but a negative index raises IndexError, as it does in the compiled kernels."""
    _refuse_negative(rows)
    return array.take(rows, axis=0)


def _refuse_negative(indexes: Array) -> None:
    if indexes.size and indexes.item(indexes.argmin()) < 0:
        raise IndexError("an index is negative")
