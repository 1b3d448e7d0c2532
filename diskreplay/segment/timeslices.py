"""Timeslices, and the records that describe them.

A *timeslice* is consecutive steps of one episode that have consecutive ids and are stored together.
An episode that spans several flushes has several timeslices. A timeslice's *record* says which
steps it has and how it ends, but holds no column's values. Records are kept in NumPy arrays of the
dtype `RECORD`, and the functions here work on such arrays.

A *discontinuity* is a step whose `obs` is not the `next_obs` of the step before. Within a timeslice
a step's `next_obs` is read from the following row, so a discontinuity always begins a timeslice.
On a stream it also begins a new episode. Within an episode that was added as one, such as by
`add_episode`, the episode goes on, and the timeslice's record has `jumps` set.

An *item* is a timeslice that is never split, and counts against the capacity by a cost of its own.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.storage.id_ranges import IdRanges

# The values of a record's `end`. OPEN: the episode has not ended with this timeslice. FINISHED: it
# was truncated, or ended by a call. TERMINATED: it reached a terminal state.
OPEN, FINISHED, TERMINATED = 0, 1, 2
# The values of a record's `previous_episode` that are no ids: the episode is its stream's first, or
# it was not added through a stream.
FIRST_ON_STREAM, NOT_STREAMED = -1, -2

# The fields that every segment stores, each as an array in its header.
STORED = np.dtype(
    [
        ("first_id", "<i8"),  # The id of the first step. The other steps have the following ids.
        ("episode_id", "<i8"),
        ("first_step", "<i8"),  # The timestep of the first step within the episode.
        ("length", "<i8"),  # The number of steps. A record without steps only finishes its episode.
        ("reward_sum", "<f8"),  # The episode's rewards, from its start to this timeslice's end.
        ("end", "u1"),
        ("has_next_obs", "?"),  # Whether the observation after the last step is kept with it.
        ("jumps", "?"),  # Whether the first step is a discontinuity within the episode.
    ]
)
# A record in memory. The meaning of its two addresses depends on where the record is:
#
#                        address                       slice_address
#   new input            the first step's input row    the last step's input row
#   `CutTimeslices`      the first step's cell         the last step's row in the stage
#   a segment's header   the first step's row there    the timeslice's own row there
#   a buffer or reader   the first step's address      the address of the timeslice's own row
#
# A timeslice's own row is its row in the arrays of `Schema.slice_columns`.
RECORD = np.dtype(
    [
        *STORED.descr,
        ("address", "<i8"),
        ("slice_address", "<i8"),
        ("cost", "<i8"),  # What an item counts against the capacity; 0 in all other records.
        ("previous_episode", "<i8"),  # The episode that came before on the same stream.
    ],
    align=True,
)
_OPAQUE_RECORD = np.dtype((np.void, RECORD.itemsize))


def blank(count: int) -> Array:
    """Return `count` records to fill in. All fields are 0, but `previous_episode`."""
    records = np.zeros(count, RECORD)
    records["previous_episode"] = NOT_STREAMED
    return records


def as_bytes(records: Array) -> Array:
    """View each record as one opaque value, which NumPy copies far faster than field by field."""
    return records.view(_OPAQUE_RECORD)


def joined(record_arrays: Sequence[Array]) -> Array:
    """Concatenate arrays of records. A single array is returned itself, not as a copy."""
    if len(record_arrays) == 1:
        return record_arrays[0]
    return np.concatenate(list(map(as_bytes, [blank(0), *record_arrays]))).view(RECORD)


def merged(records: Array) -> Array:
    """Return records for the same steps, with neighbours joined where one continues the other.

    A record continues the one before it if its steps follow on in the episode, in their ids and in
    their addresses, without a discontinuity. Records without steps are never joined.
    """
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
    # A merged record is the last of its records, but for the fields that describe its start.
    firsts = np.flatnonzero(np.append(True, ~continues))
    merged_records: Array = records[np.flatnonzero(np.append(~continues, True))]
    for name in ("first_id", "first_step", "jumps", "address"):
        merged_records[name] = records[name][firsts]
    merged_records["length"] = np.add.reduceat(records["length"], firsts)
    return merged_records


def locate_ids(records: Array, ids: Array) -> tuple[Array, Array]:
    """For each step id, return the record that has it, and that record's steps from the id on.

    The count is 0 or less for an id that no record has. There must be at least one record, and
    every record must have steps.
    """
    by_id = records[records["first_id"].argsort()]
    holders = by_id[np.maximum(by_id["first_id"].searchsorted(ids, "right") - 1, 0)]
    steps_left = holders["first_id"] + holders["length"] - ids
    return holders, np.where(holders["first_id"] <= ids, steps_left, 0)


def without_first(records: Array, counts: Array) -> Array:
    """Return the records without the first `counts[i]` steps of record i.

    A record that loses all its steps is dropped. A record that had none is kept.
    """
    is_kept = (counts < records["length"]) | (counts == 0)
    rest: Array = records[is_kept]
    counts = counts[is_kept]
    for name in ("first_id", "first_step", "address"):
        rest[name] += counts
    rest["length"] -= counts
    rest["jumps"] &= counts == 0
    return rest


def live_part(records: Array, deleted: IdRanges, most_steps: int) -> Array:
    """Return records for the newest `most_steps` steps that are not in deleted episodes.

    Items count by their costs, and are never split or deleted. An item that is only partly within
    the limit is kept. A catalog that gets these records then exceeds the limit, and evicts that
    item and all older ones. Without that item, a small older item could seem to fit.
    """
    if len(records) and records["cost"][0]:  # Only items have a cost.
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
    """Count the steps of `records` that are in deleted episodes."""
    return int(records["length"][deleted.contains(records["episode_id"])].sum()) if deleted else 0
