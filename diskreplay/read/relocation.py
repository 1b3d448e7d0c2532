"""Lets a handle that stays at an old version follow the rows that compaction has moved since.

Garbage collection deletes the segments that a merge has replaced. Their live steps are then in
newer segments, under the same ids. So the catalog keeps its steps, slice rows and positions, and
only its addresses change. Steps that were added after its version stay invisible.

A relocated catalog is only read from: the `TableReader` builds a new one in place of updating it.
So what only updates use, such as `SliceArrays.has_next_obs`, is left as it was.
"""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.read.row_reader import RowReader
from diskreplay.segment import timeslices
from diskreplay.storage.index import TableState


def relocate(catalog: Catalog, row_reader: RowReader, newest: TableState) -> None:
    """Point the live timeslices at the segments of `newest`, and detach the unused segments.

    A timeslice moves only if a new segment has all of its live steps. Any other keeps its
    addresses, so reading it fails if its old file is gone.
    """
    new_entries = [entry for entry in newest.segments if entry.file.name not in row_reader.segments]
    records = timeslices.joined(row_reader.attach(new_entries))
    records = records[records["length"] > 0]
    slices = catalog.slices
    first, live_counts = catalog.live_ranges(np.arange(slices.count))
    (live_rows,) = live_counts.nonzero()
    if len(records):
        first_live_ids = slices.id0[live_rows] + first[live_rows]
        new_records, steps_left = timeslices.locate_ids(records, first_live_ids)
        # How many steps each new record has after the timeslice's last; negative if it lacks some.
        steps_after = steps_left - live_counts[live_rows]
        moves = steps_after >= 0
        _move(catalog, live_rows[moves], new_records[moves], steps_after[moves] > 0, records)
    in_use = np.concatenate([slices.slice_address[live_rows], slices.next_obs_address[live_rows]])
    needed_files = set(row_reader.files_at(in_use[in_use > 0]))
    row_reader.detach(row_reader.segments.keys() - needed_files)


def _move(
    catalog: Catalog, rows: Array, new_records: Array, ends_inside: Array, all_records: Array
) -> None:
    """Give the timeslices at these slice rows their new addresses.

    Args:
        catalog: The catalog to change.
        rows: The slice rows.
        new_records: For each timeslice, the merged record that now holds its steps.
        ends_inside: For each timeslice, whether that record has further steps after it.
        all_records: All records of the new segments.
    """
    slices = catalog.slices
    address0 = new_records["address"] - new_records["first_step"]
    # The observation that a timeslice's last step led to is the `obs` of the record's next step.
    # At the record's end it is in the record's own row, or else begins another record.
    in_own_row = new_records["slice_address"] * new_records["has_next_obs"]
    next_obs = np.where(ends_inside, address0 + slices.stop[rows], in_own_row)
    old_next_obs = slices.next_obs_address[rows]
    elsewhere = np.flatnonzero((next_obs == 0) & (old_next_obs > 0))
    if len(elsewhere):
        next_obs[elsewhere] = _continuation_addresses(
            all_records, new_records["episode_id"][elsewhere], slices.stop[rows[elsewhere]]
        )
    slices.address0[rows] = address0
    slices.slice_address[rows] = new_records["slice_address"]
    # An observation that was unknown at the catalog's version stays unknown. One that the new
    # segments lack keeps its old address.
    is_replaced = (old_next_obs > 0) & (next_obs > 0)
    slices.next_obs_address[rows] = np.where(is_replaced, next_obs, old_next_obs)
    # The timeslice before a moved one reads its last next observation from the moved one.
    previous = slices.previous[rows]
    continues = (previous >= 0) & ~slices.is_discontinuous[rows]
    slices.next_obs_address[previous[continues]] = (address0 + slices.first[rows])[continues]


def _continuation_addresses(records: Array, episode_ids: Array, timesteps: Array) -> Array:
    """For each episode id and timestep, the address of the record that begins with that step.

    It is 0 if there is no such record, or if the record begins with a discontinuity.
    """
    keys = np.rec.fromarrays([records["episode_id"], records["first_step"]])
    wanted = np.rec.fromarrays([episode_ids, timesteps])
    order = keys.argsort()
    nearest = order[np.minimum(keys[order].searchsorted(wanted), len(order) - 1)]
    continues = (keys[nearest] == wanted) & ~records["jumps"][nearest]
    return np.where(continues, records["address"][nearest], 0)
