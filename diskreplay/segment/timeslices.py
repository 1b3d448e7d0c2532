"""A *timeslice* is consecutive steps of one episode, and its *record* says which."""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.storage.id_ranges import IdRanges

# A record's `end`: not ended; truncated, or ended by a call; ended in a terminal state.
OPEN, FINISHED, TERMINATED = 0, 1, 2
# A record's `previous_episode`, where that is no id.
FIRST_ON_STREAM, NOT_STREAMED = -1, -2

# What every segment stores, one array a field. A record of length 0 only finishes its episode.
STORED = np.dtype(
    [
        ("first_id", "<i8"),
        ("episode_id", "<i8"),
        ("first_step", "<i8"),
        ("length", "<i8"),
        ("reward_sum", "<f8"),  # Of the episode, up to the end of this timeslice.
        ("end", "u1"),
        ("has_next_obs", "?"),
        ("jumps", "?"),  # Its first observation is not the one that the step before led to.
    ]
)
# What `address` and `slice_address` count depends on where a record comes from:
#   checked input        its first row, and its last row
#   a `CutTimeslices`              its first cell, and its last row in the stage
#   a segment's header   the row of its first step, and its own row
#   a buffer or reader   the addresses of those two rows
RECORD = np.dtype(
    [
        *STORED.descr,
        ("address", "<i8"),  # Of its first step.
        ("slice_address", "<i8"),  # Of its row in the arrays of `Schema.slice_columns`.
        ("cost", "<i8"),  # What an item counts against the capacity; 0 in all other records.
        ("previous_episode", "<i8"),  # The episode that came before on the same stream.
    ],
    align=True,
)


def blank(count: int) -> Array:
    """Records to fill in."""
    records = np.zeros(count, RECORD)
    records["previous_episode"] = NOT_STREAMED
    return records


def as_bytes(records: Array) -> Array:
    """A view that NumPy copies whole, which is far quicker than field by field."""
    return records.view(f"V{RECORD.itemsize}")


def joined(parts: Sequence[Array]) -> Array:
    """One array of all records in `parts`."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(list(map(as_bytes, [blank(0), *parts]))).view(RECORD)


def merged(records: Array) -> Array:
    """The same steps, with neighbours joined where one continues the other."""
    if len(records) < 2:
        return records
    before, after = records[:-1], records[1:]
    continues = (
        (after["episode_id"] == before["episode_id"])
        & (after["first_id"] == before["first_id"] + before["length"])
        & (after["address"] == before["address"] + before["length"])
        & (after["length"] > 0)
        & (before["length"] > 0)
        & ~after["jumps"]
    )
    if not continues.any():
        return records
    firsts = np.flatnonzero(np.append(True, ~continues))
    result: Array = records[np.flatnonzero(np.append(~continues, True))]
    for name in ("first_id", "first_step", "jumps", "address"):
        result[name] = records[name][firsts]
    result["length"] = np.add.reduceat(records["length"], firsts)
    return result


def locate_ids(records: Array, ids: Array) -> tuple[Array, Array]:
    """For each step id, the one of `records` that has it, and how many steps it has from there on.

    That count is 0 or less where none has the id. `records` is not empty, and each has steps.
    """
    by_id = records[records["first_id"].argsort()]
    homes = by_id[np.maximum(by_id["first_id"].searchsorted(ids, "right") - 1, 0)]
    return homes, np.where(homes["first_id"] <= ids, homes["first_id"] + homes["length"] - ids, 0)


def without_first(records: Array, counts: Array) -> Array:
    """The records less their first `counts` steps. One that loses all its steps is dropped."""
    kept = (counts < records["length"]) | (counts == 0)
    rest: Array = records[kept]
    counts = counts[kept]
    for name in ("first_id", "first_step", "address"):
        rest[name] += counts
    rest["length"] -= counts
    rest["jumps"] &= counts == 0
    return rest


def live_part(records: Array, deleted: IdRanges, most_steps: int) -> Array:
    """The newest `most_steps` steps of `records` that are not in deleted episodes.

    Items count by their costs. One that is only partly within the limit is kept, so that evicting
    it takes all older ones along.
    """
    if len(records) and records["cost"][0]:
        costs: Array = records["cost"]
        return records[int(costs.cumsum().searchsorted(costs.sum() - most_steps, "right")) :]
    if deleted:
        records = records[~deleted.contains(records["episode_id"])]
    lengths = records["length"]
    excess = int(lengths.sum()) - most_steps
    if excess <= 0:
        return records
    return without_first(records, np.clip(excess - (lengths.cumsum() - lengths), 0, lengths))


def dead_steps(records: Array, deleted: IdRanges) -> int:
    """How many of the steps are in deleted episodes."""
    return int(records["length"][deleted.contains(records["episode_id"])].sum()) if deleted else 0
