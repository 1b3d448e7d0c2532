"""Lets a reader that stays at its version follow the rows that compaction has moved since."""

import numpy as np

from diskreplay._arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.read.rows import Reader
from diskreplay.segment import timeslices as records_of
from diskreplay.storage.index import TableState


def relocate(catalog: Catalog, reader: Reader, newest: TableState) -> None:
    """Point timeslices at the newest segments. One that has lost a step stays where it was."""
    records = records_of.joined(
        reader.attach(
            [entry for entry in newest.segments if entry.file.name not in reader.segments]
        )
    )
    records = records[records["length"] > 0]
    records = records[records["first_id"].argsort()]
    slices = catalog.slices
    first, counts = catalog.live_steps(np.arange(slices.count))
    (live,) = counts.nonzero()
    if len(records):
        first_ids = slices.id0[live] + first[live]
        homes = records[np.maximum(records["first_id"].searchsorted(first_ids, "right") - 1, 0)]
        spare = homes["first_id"] + homes["length"] - first_ids - counts[live]
        is_whole = (homes["first_id"] <= first_ids) & (spare >= 0)
        _move(catalog, live[is_whole], homes[is_whole], spare[is_whole] > 0, records)
    in_use = np.concatenate([slices.slot[live], slices.after[live]])
    needed = set(reader.files_at(in_use[in_use > 0]))
    reader.detach(reader.segments.keys() - needed)


def _move(catalog: Catalog, which: Array, homes: Array, is_inside: Array, records: Array) -> None:
    slices = catalog.slices
    address0 = homes["address"] - homes["first_step"]
    # A next observation that the episode has since gone on from is now only that later step's.
    after = np.where(
        is_inside, address0 + slices.stop[which], homes["slot"] * homes["has_next_obs"]
    )
    if len(open_ends := np.flatnonzero((after == 0) & (slices.after[which] > 0))):
        after[open_ends] = _addresses_of(
            records, homes["episode_id"][open_ends], slices.stop[which[open_ends]]
        )
    slices.address0[which], slices.slot[which] = address0, homes["slot"]
    slices.after[which] = np.where(
        (slices.after[which] > 0) & (after > 0), after, slices.after[which]
    )
    previous = slices.previous[which]
    linked = (previous >= 0) & ~slices.jumps[which]
    slices.after[previous[linked]] = (address0 + slices.first[which])[linked]


def _addresses_of(records: Array, episode_ids: Array, timesteps: Array) -> Array:
    """The addresses of the records that begin at these steps; 0 where there is none."""
    keys = np.rec.fromarrays([records["episode_id"], records["first_step"]])
    wanted = np.rec.fromarrays([episode_ids, timesteps])
    order = keys.argsort()
    found = order[np.minimum(keys[order].searchsorted(wanted), len(order) - 1)]
    return np.where(
        (keys[found] == wanted) & ~records["jumps"][found], records["address"][found], 0
    )
