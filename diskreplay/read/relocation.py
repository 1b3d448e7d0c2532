"""Lets a reader that stays at its version follow the rows that compaction has moved since."""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.read.row_reader import RowReader
from diskreplay.segment import timeslices
from diskreplay.storage.index import TableState


def relocate(catalog: Catalog, reader: RowReader, newest: TableState) -> None:
    """Point timeslices at the newest segments. One that has lost a step stays where it was."""
    records = timeslices.joined(
        reader.attach(
            [entry for entry in newest.segments if entry.file.name not in reader.segments]
        )
    )
    records = records[records["length"] > 0]
    slices = catalog.slices
    first, counts = catalog.live_ranges(np.arange(slices.count))
    (live,) = counts.nonzero()
    if len(records):
        homes, steps_left = timeslices.locate_ids(records, slices.id0[live] + first[live])
        spare = steps_left - counts[live]
        is_whole = spare >= 0
        _move(catalog, live[is_whole], homes[is_whole], spare[is_whole] > 0, records)
    in_use = np.concatenate([slices.slice_address[live], slices.next_obs_address[live]])
    needed = set(reader.files_at(in_use[in_use > 0]))
    reader.detach(reader.segments.keys() - needed)


def _move(catalog: Catalog, rows: Array, homes: Array, is_inside: Array, records: Array) -> None:
    """Point timeslices at their `homes`: those of the merged `records` that now hold them.

    `is_inside` marks the timeslices that end before their home does.
    """
    slices = catalog.slices
    address0 = homes["address"] - homes["first_step"]
    # Inside a merged record, the next observation is the following step's `obs`.
    next_obs = np.where(
        is_inside, address0 + slices.stop[rows], homes["slice_address"] * homes["has_next_obs"]
    )
    if len(open_ends := np.flatnonzero((next_obs == 0) & (slices.next_obs_address[rows] > 0))):
        next_obs[open_ends] = _addresses_of(
            records, homes["episode_id"][open_ends], slices.stop[rows[open_ends]]
        )
    slices.address0[rows], slices.slice_address[rows] = address0, homes["slice_address"]
    slices.next_obs_address[rows] = np.where(
        (slices.next_obs_address[rows] > 0) & (next_obs > 0),
        next_obs,
        slices.next_obs_address[rows],
    )
    previous = slices.previous[rows]
    linked = (previous >= 0) & ~slices.jumps[rows]
    slices.next_obs_address[previous[linked]] = (address0 + slices.first[rows])[linked]


def _addresses_of(records: Array, episode_ids: Array, timesteps: Array) -> Array:
    """The addresses of the records that begin at these steps; 0 where there is none."""
    keys = np.rec.fromarrays([records["episode_id"], records["first_step"]])
    wanted = np.rec.fromarrays([episode_ids, timesteps])
    order = keys.argsort()
    found = order[np.minimum(keys[order].searchsorted(wanted), len(order) - 1)]
    return np.where(
        (keys[found] == wanted) & ~records["jumps"][found], records["address"][found], 0
    )
