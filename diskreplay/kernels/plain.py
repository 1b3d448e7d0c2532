"""Each kernel in NumPy: its specification, its oracle in the tests, and its stand-in.

Indexes are int64. One that lies outside its array raises IndexError, even if it is negative.
"""

import os
from collections.abc import Mapping, Sequence

import numpy as np
from zstandard import ZstdCompressor

from diskreplay._util.arrays import Array

# In a table of chunks: the slot of a chunk that is not cached.
ABSENT = 2**32 - 1
FAN_OUT = 8
# The sizes of content that `raw_frames` takes, which a frame's header says in two bytes.
RAW_FRAME_SIZES = range(256, 256 + 2**16)
_COLOURS_AT_ONCE = 1 << 13

# Arrays by path, whose rows have the addresses from a start up to a stop. The last member has the
# row for each address less the start, plus one; it is None if the rows are in that order.
Region = tuple[int, int, Mapping[str, Array], Array | None]


# Finding steps


def spread(starts: Array, counts: Array, step: int = 1) -> Array:
    """Join the ranges `start, start + step, ...` of `count` numbers each."""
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
    """Which of the ranges from `low` up to `high` holds each number, and the number's value there.

    Numbers count from `starts[low]`, and range i has the values from `firsts[i]` on. With the
    starts [10, 13, 13] and the firsts [2, 0, 5], the number 4 is the value 6 of range 2.
    """
    if not len(numbers):
        return numbers, numbers
    if not 0 <= low < high <= min(len(starts), len(firsts)):
        raise IndexError("there are no such ranges")
    numbers = numbers + starts[low]
    rows = low + starts[low + 1 : high].searchsorted(numbers, "right")
    return rows, numbers - starts.take(rows) + firsts.take(rows)


def map_runs(runs: Array, ids: Array) -> Array:
    """`id + shift` for each id that is in one of the sorted runs `(first, stop, shift)`, or -1."""
    first, stop, shift = runs.take(runs[1:, 0].searchsorted(ids, "right"), axis=0).T
    return np.where((first <= ids) & (ids < stop), ids + shift, -1)


def following(
    stops: Array, ends: Array, rows: Array, timesteps: Array, addresses: Array
) -> tuple[Array, Array]:
    """The address after each one, and the flat indexes of the steps that are their ranges' last.

    After the last step of range i, whose timestep is `stops[i] - 1`, comes the address `ends[i]`.
    """
    is_last = timesteps + 1 == _take(stops, rows)
    return np.where(is_last, ends.take(rows), addresses + 1), np.flatnonzero(is_last)


def walk(
    links: Sequence[Array], rows: Array, timesteps: Array, offsets: Array, low: Array, stop: Array
) -> tuple[Array, Array, Array]:
    """Go `offsets` from each timestep, but not below its `low`, and not up to its `stop`.

    `links` are the arrays `first`, `stop`, `previous` and `next` of linked ranges of timesteps.
    The results have a column for each offset: the ranges and the timesteps that were reached, and
    whether those are the wanted ones.
    """
    firsts, stops, earlier, later = links
    wanted = timesteps[:, None] + offsets
    reached = np.minimum(np.maximum(wanted, low[:, None]), stop[:, None] - 1)
    found = rows[:, None].repeat(len(offsets), axis=1)
    while (is_before := reached < _take(firsts, found)).any():
        _refuse_negative(found[is_before] - 1 - (ahead := earlier[found[is_before]]))
        found[is_before] = ahead
    while (is_after := reached >= _take(stops, found)).any():
        _refuse_negative((ahead := later[found[is_after]]) - 1 - found[is_after])
        found[is_after] = ahead
    return found, reached, reached == wanted


def draw_goals(
    ranges: Sequence[Array],
    episodes: Sequence[Array],
    order: Sequence[Array],
    steps: Sequence[Array],
    rules: Array,
    chances: Array,
    total: int,
) -> tuple[Array, Array, Array, Array]:
    """The addresses and the distances of goals, in a row for each rule and a column for each step.

    Random goals have the distance -1 and no address yet: their flat indexes come too, and for each
    a rank below `total`.

    Args:
        ranges: `walk`'s links; then each one's episode, and `add_at`'s and `following`'s tables.
            The address 0 stands for an observation that is not known.
        episodes: Where each stops, and its last range.
        order: Shortcuts to the earlier ranges. See `read.seeking`.
        steps: Their ranges and timesteps.
        rules: The chance from which a goal is final, current and random; and 1 / log(discount),
            which is NaN for uniform distances.
        chances: Two layers of numbers from 0 to 1: for the kind, and for the place.
        total: The number of steps that a random goal can be.
    """
    (*links, owners, address0, ends), (rows, timesteps), (kinds, places) = ranges, steps, chances
    (final, current, random, scales), owner = rules.T[:, :, None], _take(owners, rows)
    most = _take(episodes[0], owner) - timesteps - (_take(ends, _take(episodes[1], owner)) == 0)
    beyond_next = np.where(np.isnan(scales), places * most, np.log1p(-places) * scales)
    distances = np.where(kinds >= final, most, np.minimum(beyond_next + 1, most).astype(np.int64))
    distances *= kinds < current

    # A later observation is the one that the step before it led to.
    before = (timesteps + np.maximum(distances - 1, 0)).ravel()
    rows, owner, (keys, sorted_rows, bases, last_keys) = *np.tile([rows, owner], len(rules)), order
    (far,) = ((before >= links[1].take(rows)) & (owner < len(bases))).nonzero()
    wanted = np.minimum(bases.take(owner[far]) + before[far], last_keys.take(owner[far]))
    near = sorted_rows.take(keys[1:].searchsorted(wanted, "right"))
    rows[far] = np.where(_take(owners, near) == owner[far], near, rows[far])
    rows = walk(links, rows, before, np.zeros(1, np.int64), before, before + 1)[0].ravel()
    own = add_at(address0, rows, before)
    addresses = np.where(
        distances.ravel() > 0, following(links[1], ends, rows, before, own)[0], own
    )
    distances.flat[(indexes := np.flatnonzero(kinds >= random))] = -1
    ranks = (places.take(indexes) * total).astype(np.int64)
    return addresses.reshape(distances.shape), distances, indexes, ranks


def chase(
    ranges: Sequence[Array], chains: Sequence[Array], rows: Array, timesteps: Array, length: int
) -> tuple[Array, Array, Array]:
    """The `length` steps from each timestep on, through linked ranges and then into other chains.

    `ranges` are the arrays `chain`, `stop` and `next`. `chains` are the timestep at which each
    stops, and the range and the timestep that come then. The results have a column for each step:
    the ranges, the timesteps, and whether another chain begins there.
    """
    (owners, stops, later), (ends, next_rows, next_timesteps) = ranges, chains
    found, reached = np.empty((2, len(rows), length), np.int64)
    begins = np.zeros(found.shape, bool)
    places = np.arange(len(rows)) * length
    limits = places + length
    while len(rows):
        owner = _take(owners, rows)
        stop = np.minimum(stops[rows], _take(ends, owner))
        if ((timesteps < 0) | (timesteps >= stop)).any():
            raise IndexError("a timestep is outside its range")
        counts = np.minimum(stop - timesteps, limits - places)
        own = spread(places, counts)
        found.flat[own], reached.flat[own] = rows.repeat(counts), spread(timesteps, counts)
        more = places + counts < limits
        rows, stop, owner, limits = rows[more], stop[more], owner[more], limits[more]
        places, is_end = (places + counts)[more], stop == ends[owner]
        begins.flat[places[is_end]] = True
        rows = np.where(is_end, next_rows[owner], later[rows])
        timesteps = np.where(is_end, next_timesteps[owner], stop)
    return found, reached, begins


# Intervals, as the arrays `first` and `stop`. They count in strides: u stands for `u * stride`.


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
    may fall. Returns two runs of positions for each row, as starts and counts of strides: what its
    interval has lost, and what it has gained.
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
    """After the rising rows `changed`, let `sums[i + 1] - sums[i]` be the size of interval i again.

    That holds from `front`, before which all are empty, up to `count`. The sums of the longest
    unchanged stretch stay, and the others count outwards from it. Returns the new front.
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
    """The rows at `addresses`, in their shape; and the flat indexes of any that are left to fill.

    A chunk has `1 << shift` rows. `chunks` has a uint32 row for each: its slot in `cached`, and
    when it was last used, which becomes `now` if it is found. Other rows may be in `regions`.
    """
    flat = addresses.reshape(-1)
    numbers = flat >> shift
    slots = _take(chunks, np.minimum(numbers, len(chunks) - 1))[:, 0].astype(np.int64)
    is_cached = (slots != ABSENT) & (numbers < len(chunks))
    chunks[numbers[is_cached], 1] = now
    out = cached.take(((slots << shift) + flat - (numbers << shift)) * is_cached, axis=0)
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
    """Sort `places`, stably, by the number `keys[place] >> shift`.

    Returns the distinct numbers; where each one's places begin, and the last one's stop; the
    places; and their keys, with each number replaced by its index among the distinct ones.
    """
    keys = _take(keys.reshape(-1), places)
    _refuse_negative(keys)
    order = (keys >> shift).argsort(kind="stable")
    numbers, counts = np.unique(keys >> shift, return_counts=True)
    packed = keys[order] + ((np.arange(len(numbers)) - numbers) << shift).repeat(counts)
    return numbers, np.append(0, counts.cumsum()), places[order], packed


# The tree of priorities. A node is the sum of `FAN_OUT` neighbours in the level below, added from
# left to right. `sums` begins with the leaves. `minima` has no level for them, and holds the least
# mass above 0 under each node, or infinity.


def set_leaves(
    sums: Sequence[Array], minima: Sequence[Array], leaves: Array, masses: Array
) -> None:
    """Give leaves their masses, and compute the nodes above them anew."""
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
    """The leaves at which the leaves' prefix sum passes these shares of the total.

    However sums were rounded, it finds no leaf without mass.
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
    """Read each range into the bytes `out`, from its start on. Raises OSError.

    Returns how many bytes each had, which is fewer where its file ends.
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
    """For each row of bytes, a zstd frame with a checksum that holds it as it is (RFC 8878)."""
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
    _refuse_negative(rows)
    return array.take(rows, axis=0)


def _refuse_negative(indexes: Array) -> None:
    if indexes.size and indexes.item(indexes.argmin()) < 0:
        raise IndexError("an index is negative")
