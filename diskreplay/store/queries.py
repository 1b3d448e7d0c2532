"""What users read from a table without a sampler: episodes and statistics."""

from dataclasses import asdict
from typing import Any

import numpy as np

from diskreplay._arrays import Array, objects
from diskreplay.errors import UnknownError
from diskreplay.store import segments, slices
from diskreplay.store.changes import find_episodes
from diskreplay.store.schema import NEXT_OBS, OBS
from diskreplay.store.selection import Selection, refuse_unknown_columns
from diskreplay.store.table import Table
from diskreplay.store.writer import WriterStats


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


def extents(table: Table) -> dict[str, Array]:
    """For each row of `episodes`: its `first` live timestep, and whether it `has_final_obs`."""
    catalog = table.sync()
    rows = catalog.live_episodes()
    return {
        "first": catalog.episodes.first[rows],
        "has_final_obs": catalog.slices.after[catalog.episodes.last_slice[rows]] > 0,
    }


def episode(
    table: Table, episode_id: int, names: list[str] | None, timesteps: range | None = None
) -> dict[str, Any]:
    """See `Store.episode`. With `timesteps`, only those, which must begin at its first live one."""
    catalog = table.sync()
    rows = find_episodes(table, catalog, np.array([episode_id]))
    first, stop = catalog.episodes.first[rows[0]], catalog.episodes.stop[rows[0]]
    if timesteps is not None and (first != timesteps.start or stop < timesteps.stop):
        raise UnknownError(f"Episode {episode_id} has lost steps.")
    which, schema = catalog.live_slices_of(rows), table.reader.schema
    if names is None:
        names = [*schema.tree, *([NEXT_OBS] if schema.obs else [])]
    refuse_unknown_columns(names, schema)
    addresses, wanted = catalog.live_addresses(which), slice(len(timesteps) if timesteps else None)
    stored = Selection(schema, [name for name in names if name != NEXT_OBS])
    found = stored.read(table.reader, addresses[wanted])
    if NEXT_OBS in names:
        following = addresses + 1
        following[catalog.live_steps(which)[1].cumsum() - 1] = catalog.slices.after[which]
        if following[wanted][-1]:
            found[NEXT_OBS] = Selection(schema, [OBS]).read(table.reader, following[wanted])[OBS]
    return found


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
