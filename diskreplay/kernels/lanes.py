"""Kernels that make timeslices of a stage's rows. `memtable/cutting.py` explains the terms.

Records have the dtype `timeslices.RECORD`. `latest` has the last record that was cut from each
lane, `lanes` has the lane of each new row, and `first_row` is the first new row's number in the
stage.
"""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take, refuse_negative
from diskreplay.kernels.rows import rows_differ
from diskreplay.kernels.steps import spread


def lane_discontinuities(
    latest: Array, lanes: Array, first_row: int, leaves: list[tuple[Array, Array]]
) -> Array:
    """For each new row, whether its `obs` is not the `next_obs` of the row before it in its lane.

    `leaves` has the stage's arrays of `next_obs` and of `obs`, for each leaf of the observation. A
    difference in any bit counts. A lane's very first row is no discontinuity.
    """
    previous_rows = checked_take(latest, lanes)["slice_address"]
    order, is_head = _sorted_by_lane(lanes)
    (places,) = (~is_head).nonzero()
    previous_rows[order[places]] = first_row + order[places - 1]
    (compared,) = (previous_rows >= 0).nonzero()
    differs = np.zeros(len(lanes), bool)
    for next_obs, obs in leaves:
        differs[compared] |= rows_differ(
            next_obs, previous_rows[compared], obs, first_row + compared
        )
    return differs


def cut_lanes(
    latest: Array,
    lanes: Array,
    first_row: int,
    ends: Array,
    is_discontinuity: Array,
    first_episode_id: int,
) -> tuple[Array, Array, Array | None, Array]:
    """Cut the new rows, of which `ends` has each one's `end` as uint8.

    A timeslice begins at each lane's first new row, and at each row that begins an episode: after
    an end, or at a discontinuity. Returns:

    - The records, in the order of their first rows. Their `reward_sum` lacks the new rows.
    - The lane of each record.
    - The rows of the first record, then of the second, and so on; None if that is their own order.
    - For each episode that begins, the `slice_address` of the record before it in its lane. These
      episodes have the ids from `first_episode_id` on.
    """
    if not len(lanes) == len(ends) == len(is_discontinuity):
        raise ValueError("the arrays differ in size")
    # A *place* is an index into `order`.
    order, is_head = _sorted_by_lane(lanes)
    (heads,) = is_head.nonzero()
    before_heads = checked_take(latest, lanes[order[heads]])
    begins_episode = is_discontinuity[order]
    begins_episode[1:] |= ends[order[:-1]] != 0
    begins_episode[heads] = (before_heads["end"] != 0) | is_discontinuity[order[heads]]

    # Make each record as if it continued its lane's episode. They are sorted by lane for now.
    (first_places,) = (begins_episode | is_head).nonzero()
    lengths = np.diff(first_places, append=len(lanes))
    first_rows, last_rows = order[first_places], order[first_places + lengths - 1]
    head_numbers = heads.searchsorted(first_places, "right") - 1
    records = before_heads.take(head_numbers)
    for name in ("first_id", "first_step", "address"):
        records[name] += records["length"] + first_places - heads[head_numbers]
    records["length"] = lengths
    records["end"] = ends[last_rows]
    records["slice_address"] = first_row + last_rows

    # Correct the records that begin an episode.
    oldest_first = first_rows.argsort()
    beginning = oldest_first[begins_episode[first_places[oldest_first]]]
    records["episode_id"][beginning] = first_episode_id + np.arange(len(beginning))
    records["first_step"][beginning] = records["reward_sum"][beginning] = 0
    predecessors = np.where(
        is_head[first_places[beginning]],
        before_heads.take(head_numbers[beginning]),
        records.take(beginning - 1),
    )
    records["previous_episode"][beginning] = predecessors["episode_id"]

    rows = order[spread(first_places[oldest_first], lengths[oldest_first])]
    return (
        records.take(oldest_first),
        lanes[first_rows[oldest_first]],
        None if np.array_equal(rows, np.arange(len(rows))) else first_row + rows,
        predecessors["slice_address"],
    )


def add_reward_sums(records: Array, sums: Array) -> None:
    """Add one real number to each record's `reward_sum`. Infinities and NaN give no warning."""
    if records.shape != sums.shape:
        raise ValueError("the arrays differ in size")
    with np.errstate(all="ignore"):
        records["reward_sum"] += sums


def extend_slices(
    records: Array,
    episode_rows: Array,
    first_slice: int,
    slices: tuple[Array, ...],
    episodes: tuple[Array, ...],
) -> tuple[Array, Array, int]:
    """Add each record's steps to its episode's last timeslice, unless that is before `first_slice`.

    The `episode_rows` are distinct, or negative for an episode that the catalog lacks. Of
    `read/catalog_arrays.py`, `slices` has `stop`, `slice_address` and `next_obs_address`, and
    `episodes` has `last_slice`, `stop`, `end` and `reward_sum`.

    Returns each record's slice row or else -1; those rows without the -1; and the steps added.
    """
    if records.shape != episode_rows.shape:
        raise ValueError("the arrays differ in size")
    slice_stops, slice_addresses, next_obs_addresses = slices
    last_slices, episode_stops, ends, reward_sums = episodes
    slice_rows = np.full(len(records), -1)
    slice_rows[episode_rows >= 0] = last_slices[episode_rows[episode_rows >= 0]]
    slice_rows[slice_rows < first_slice] = -1
    (extending,) = (slice_rows >= 0).nonzero()
    records, rows, episode_rows = records[extending], slice_rows[extending], episode_rows[extending]
    episode_stops[episode_rows] = slice_stops[rows] = slice_stops[rows] + records["length"]
    slice_addresses[rows] = records["slice_address"]
    next_obs_addresses[rows] = records["slice_address"] * records["has_next_obs"]
    ends[episode_rows], reward_sums[episode_rows] = records["end"], records["reward_sum"]
    return slice_rows, rows, int(records["length"].sum())


def enter_steps(
    records: Array, slice_rows: Array, stage_rows: Array, first_id: int, tables: tuple[Array, ...]
) -> int:
    """Enter the records' steps in the tables, and return one more than their highest id, or 0.

    Of `read/lane_positions.py`, `tables` has `row_numbers`, `cells`, `slice_rows` and `timesteps`.
    `stage_rows` has the rows of the first record's steps, then of the second's, and so on.
    """
    row_numbers, cell_table, slice_row_table, timestep_table = tables
    lengths = records["length"]
    if len(records) != len(slice_rows) or lengths.sum() != len(stage_rows):
        raise ValueError("the arrays differ in size")
    cells = spread(records["first_id"] - first_id, lengths)
    refuse_negative(cells)
    refuse_negative(stage_rows)
    cell_table[stage_rows] = cells
    slice_row_table[stage_rows] = slice_rows.repeat(lengths)
    timestep_table[stage_rows] = spread(records["first_step"], lengths)
    row_numbers[cells] = stage_rows + 1
    return int((cells + first_id + 1).max(initial=0))


def _sorted_by_lane(lanes: Array) -> tuple[Array, Array]:
    """The order that sorts rows stably by lane, and whether each row there is its lane's first."""
    order = lanes.argsort(kind="stable")
    is_head = np.ones(len(lanes), bool)
    is_head[1:] = lanes[order[1:]] != lanes[order[:-1]]
    return order, is_head
