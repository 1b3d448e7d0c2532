"""What users read from a table without a sampler: its columns, episodes and statistics."""

import contextlib
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError, UnknownError
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.read.cache.flag_slab import holds_flags
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import BLANK, LiveSteps, StepRanges
from diskreplay.segment.missing_rewards import misnamed_reward
from diskreplay.segment.paths import nest, shown_path
from diskreplay.segment.schema import NEXT_OBS, Schema
from diskreplay.store.handle import Handle
from diskreplay.write.writer import WriterStats

_EPISODES_AHEAD = 32
_MOST_CHUNKS_AHEAD = 256


class ColumnSpec(NamedTuple):
    """A column's dtype, and the shape of one step. Text and `infos` have the dtype `object`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def column_specs(schema: Schema) -> dict[str, Any]:
    """Return `Store.schema`: a `ColumnSpec` for each column, nested as the columns are."""
    layouts = {path: column.layout for path, column in schema.columns.items()}
    specs = {path: ColumnSpec(layout.dtype, layout.shape) for path, layout in layouts.items()}
    return {name: nest(node, specs.__getitem__) for name, node in schema.tree.items()}


def episodes(
    steps: LiveSteps, rows: Array | None = None, *, with_meta: bool = True
) -> dict[str, Array]:
    """Return `Store.episodes`, for all live episodes or only for the given episode `rows`.

    Only `meta` has to be read from the files, and takes nearly all of the time.
    """
    rows = steps.live_episodes() if rows is None else rows
    first, stop = steps.bounds(rows)
    are_returns_unknown = len(rows) and misnamed_reward(steps.schema)
    return {
        "id": steps.episode_ids(rows),
        "length": stop - first,
        "return": np.full(len(rows), np.nan) if are_returns_unknown else steps.returns(rows),
        "finished": steps.are_finished(rows),
        **({"meta": steps.metas(rows)} if with_meta else {}),
        "evicted": first,
    }


def episodes_with_extents(steps: LiveSteps, ids: Array | None = None) -> dict[str, Array]:
    """Like `episodes`, with the further key "has_final_obs", and optionally only for some `ids`."""
    rows = steps.live_episodes()
    if ids is not None:
        rows = rows[np.isin(rows, steps.require_episodes(ids))]
    return episodes(steps, rows) | {"has_final_obs": steps.has_final_obs(rows)}


def episode(steps: LiveSteps, episode_id: int, names: list[str] | None) -> dict[str, Any]:
    """Return `Store.episode`: the columns `names`, or all, of an episode's live steps.

    The result includes `next_obs` only if it is known for the last step.
    """
    addresses, next_obs_addresses = step_addresses(steps, episode_id)
    if names is None:
        selection = ColumnSelection(steps.schema, steps.schema.readable)
    else:
        selection = ColumnSelection.named(steps.schema, names)
    if next_obs_addresses[-1] == BLANK and selection.next_paths:
        selection = selection.without([NEXT_OBS])
    if episode_id % _EPISODES_AHEAD == 0:
        _cache_flags_ahead(steps, episode_id, selection.paths)
    return selection.read_each(
        steps,
        dict.fromkeys(selection.paths, addresses),
        dict.fromkeys(selection.next_paths, next_obs_addresses),
    )


def _cache_flags_ahead(steps: LiveSteps, episode_id: int, paths: list[str]) -> None:
    """Episodes are mostly read in order. Each would miss a chunk of flags, which are never mapped.

    A miss costs far more than its chunk, so those of the next episodes are fetched in one.
    """
    layouts = {path: steps.schema.columns[path].layout for path in paths}
    if flags := [path for path, layout in layouts.items() if holds_flags(layout)]:
        rows = steps.find_episodes(episode_id + np.arange(_EPISODES_AHEAD))
        slice_rows, first, counts = steps.step_ranges(rows[rows >= 0])
        stride = layouts[flags[0]].chunk_rows
        runs = steps.addresses(slice_rows, first), -(-counts // stride)
        # Damage is for the read of the damaged episode to report.
        with contextlib.suppress(CorruptionError):
            steps.gather(flags, next(spread_in_blocks(*runs, stride, _MOST_CHUNKS_AHEAD)))


def step_addresses(steps: LiveSteps, episode_id: int) -> tuple[Array, Array]:
    """Return the addresses of an episode's live steps, and the addresses of their `next_obs`.

    A `next_obs` that is not known has the address `BLANK`.
    """
    return _with_next_obs(steps, steps.step_ranges(steps.require_episodes(np.array([episode_id]))))


def span_addresses(steps: LiveSteps, ids: Array, first: Array, stop: Array) -> tuple[Array, Array]:
    """Like `step_addresses`, for the timesteps from `first` up to `stop` of distinct episodes."""
    rows = steps.require_episodes(ids)
    live_first, live_stop = steps.bounds(rows)
    if len(lost := ids[(first < live_first) | (first >= stop) | (stop > live_stop)]):
        raise UnknownError(f"Episode {lost[0]} has lost steps.")
    return _with_next_obs(steps, steps.step_ranges_between(rows, first, stop))


def _with_next_obs(steps: LiveSteps, ranges: StepRanges) -> tuple[Array, Array]:
    addresses = steps.range_addresses(ranges)
    # Within a timeslice, a step's `next_obs` is the next row. Only the last steps need a look-up.
    next_obs_addresses = addresses + 1
    lasts = ranges.counts.cumsum() - 1
    next_obs_addresses[lasts] = steps.next_obs_addresses(
        ranges.slice_rows, ranges.first + ranges.counts - 1, addresses[lasts]
    )
    return addresses, next_obs_addresses


def stats(steps: LiveSteps, handle: Handle) -> dict[str, Any]:
    """Return `Store.stats` for the table of `handle`, whose live steps are `steps`."""
    reader, cache, writer = handle.reader, handle.store_reader.cache, handle.session.writer
    point = handle.store_reader.latest_point()
    index, _ = point
    state = index.table(handle.name)
    return {
        "version": index.version,
        "steps": steps.count,
        "episodes": len(steps.live_episodes()),
        "capacity": handle.capacity,
        "buffered_steps": reader.unflushed(point).step_count,
        "segments": len(state.segments),
        "timeslices": sum(entry.slices for entry in state.segments),
        "raw_bytes": steps.schema.raw_bytes(state.segments),
        "disk_bytes": state.disk_bytes,
        "columns": _column_stats(steps, handle),
        "cache_bytes": cache.used_bytes,
        "cache_budget": cache.total_budget,
        "chunks_decoded": cache.decoded_chunks,
        "bytes_read": cache.bytes_read,
        **asdict(writer.stats if writer else WriterStats()),
    }


def _column_stats(steps: LiveSteps, handle: Handle) -> dict[str, dict[str, Any]]:
    """Return the dtype, shape, sizes and any lossy codec of each column, by its path."""
    by_path: dict[str, dict[str, Any]] = {}
    for path, column in steps.schema.columns.items():
        raw_bytes, disk_bytes = handle.reader.stored_sizes(path)
        by_path[shown_path(column.keys)] = {
            "dtype": column.layout.dtype.name if column.encoding == "raw" else column.encoding,
            "shape": list(column.layout.shape),
            "raw_bytes": raw_bytes,
            "disk_bytes": disk_bytes,
        } | ({"codec": repr(column.lossy.options)} if column.lossy else {})
    return by_path
