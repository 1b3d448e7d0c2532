"""What users read from a table without a sampler: episodes and statistics."""

from dataclasses import asdict
from typing import Any

import numpy as np

from diskreplay._arrays import Array, objects, spread
from diskreplay.errors import UnknownError
from diskreplay.read.catalog import Catalog
from diskreplay.read.selection import Selection, refuse_unknown_columns
from diskreplay.segment import encoding as segments
from diskreplay.segment import timeslices as slices
from diskreplay.segment.schema import NEXT_OBS, OBS
from diskreplay.store.changes import find_episodes
from diskreplay.store.table import Table
from diskreplay.write.writer import WriterStats

_SEARCHED_PER_LINK = 256


def episodes(table: Table) -> dict[str, Array]:
    """See `Store.episodes`."""
    catalog = table.sync()
    rows, all_episodes = catalog.live_episodes(), catalog.episodes
    meta = objects([], 0)
    if len(rows):
        slots = catalog.slices.slot[all_episodes.last_slice[rows]]
        (meta,) = table.reader.read([table.reader.meta], slots)
    return {
        "id": all_episodes.id[rows],
        "length": all_episodes.stop[rows] - all_episodes.first[rows],
        "return": all_episodes.reward_sum[rows],
        "finished": all_episodes.end[rows] != slices.OPEN,
        "meta": meta,
    }


def extents(table: Table, rows: Array | None = None) -> dict[str, Array]:
    """Each episode's `first` live timestep, and whether it `has_final_obs`.

    That is for each of `episodes`, or for these `rows` of the catalog.
    """
    catalog = table.sync()
    rows = catalog.live_episodes() if rows is None else rows
    return {
        "first": catalog.episodes.first[rows],
        "has_final_obs": catalog.slices.after[catalog.episodes.last_slice[rows]] > 0,
    }


def episode(
    table: Table, episode_id: int, names: list[str] | None, timesteps: range | None = None
) -> dict[str, Any]:
    """See `Store.episode`. With `timesteps`, only those, which must all be live.

    `next_obs` comes if it is known for the last of the steps that are read.
    """
    catalog = table.sync()
    row = int(find_episodes(table, catalog, np.array([episode_id]))[0])
    live = range(catalog.episodes.first[row], catalog.episodes.stop[row])
    timesteps = live if timesteps is None else timesteps
    if not live.start <= timesteps.start < timesteps.stop <= live.stop:
        raise UnknownError(f"Episode {episode_id} has lost steps.")
    schema = table.reader.schema
    if names is None:
        names = [*schema.tree, *([NEXT_OBS] if schema.obs else [])]
    refuse_unknown_columns(names, schema)
    which = _timeslices(catalog, row, timesteps)
    first = np.maximum(catalog.slices.first[which], timesteps.start)
    stop = np.minimum(catalog.slices.stop[which], timesteps.stop)
    addresses = spread(catalog.slices.address0[which] + first, stop - first)
    stored = Selection(schema, [name for name in names if name != NEXT_OBS])
    found = stored.read(table.reader, addresses)
    if NEXT_OBS in names:
        following, lasts = addresses + 1, stop - 1 - timesteps.start
        following[lasts] = catalog.next_addresses(which, stop - 1, addresses[lasts])
        if following[-1]:
            found[NEXT_OBS] = Selection(schema, [OBS]).read(table.reader, following)[OBS]
    return found


def _timeslices(catalog: Catalog, episode_row: int, timesteps: range) -> Array:
    """The timeslices that hold these live timesteps of an episode, in the order of time."""
    slices = catalog.slices
    own: Array
    walked = [catalog.episodes.last_slice.item(episode_row)]
    # Follow the episode's links back, until that has cost as much as a search of all timeslices.
    for _ in range(16 + slices.count // _SEARCHED_PER_LINK):
        if slices.first.item(walked[-1]) <= timesteps.start:
            own = np.array(walked[::-1])
            return own[: slices.first[own].searchsorted(timesteps.stop)]
        walked.append(slices.previous.item(walked[-1]))
    rows = slice(slices.count)
    own = np.flatnonzero(
        (slices.episode[rows] == episode_row)
        & (slices.first[rows] < timesteps.stop)
        & (slices.stop[rows] > timesteps.start)
    )
    return own.take(slices.first[own].argsort())


def stats(table: Table) -> dict[str, Any]:
    """See `Store.stats`."""
    catalog, session, state = table.sync(), table.session, table.state
    writer = session.writer
    buffers = writer.pending.buffers(table.name, session.log.index) if writer else []
    return {
        "version": session.log.index.version,
        "steps": catalog.live,
        "episodes": len(catalog.live_episodes()),
        "capacity": table.capacity,
        "buffered_steps": sum(buffer.steps.count for buffer in buffers),
        "segments": len(state.segments),
        "timeslices": sum(entry.slices for entry in state.segments),
        "raw_bytes": sum(entry.raw_bytes for entry in state.segments),
        "disk_bytes": state.disk_bytes,
        "columns": _column_stats(table),
        "cache_bytes": session.cache.used_bytes,
        "cache_budget": session.cache.budget,
        "chunks_decoded": session.cache.decoded_chunks,
        "bytes_read": session.cache.bytes_read,
        **asdict(writer.stats if writer else WriterStats()),
    }


def _column_stats(table: Table) -> dict[str, dict[str, Any]]:
    if (schema := table.schema) is None:
        return {}
    headers = [placed.header for placed in table.reader.segments.values()]
    slot_columns = segments.slot_columns(schema)
    found: dict[str, dict[str, Any]] = {}
    for number, column in enumerate(schema.columns):
        shards = [header.shards[segments.steps_path(column)] for header in headers]
        raw_bytes = sum(place.raw_size for place in shards)
        if number in slot_columns:
            shards += [h.shards[segments.slots_path(slot_columns[number])] for h in headers]
        name = "/".join(map(str, column.keys))
        # A key with a slash in it could look like nested columns; the escaped path cannot.
        is_plain = not any("/" in str(key) or "%" in str(key) for key in column.keys)
        found[name if is_plain else column.path] = {
            "dtype": column.layout.dtype.name if column.encoding == "raw" else column.encoding,
            "shape": list(column.layout.shape),
            "raw_bytes": raw_bytes,
            "disk_bytes": sum(place.size for place in shards),
        }
    return found
