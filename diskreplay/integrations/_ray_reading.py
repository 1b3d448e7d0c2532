"""The tasks that read a table for Ray Data."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay._util import extras, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import GoneError, SchemaError, UnknownError
from diskreplay.formats.flattening import flat_episode
from diskreplay.offline import scanning
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage.locations import StorageOptions, backend_for
from diskreplay.store import queries
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store, handle_of, pinned_reader

if TYPE_CHECKING:
    import ray.data as ray_data
else:
    ray_data = extras.require("ray.data", "ray")

# What a row says of its episode as a whole.
ABOUT = ("episode_id", "meta", "finished", "has_final_obs")
# Rows have this key only if an episode without a final observation still needs its `next_obs`.
HAS_DISCONTINUITY = "has_discontinuity"

_BLOCK_BYTES = 32 << 20
_CACHE_BYTES = 16 << 20

_Listed = dict[str, Array]


class EpisodeSource(ray_data.Datasource):
    """The episodes of a handle's version. Which steps they have is settled here, on the driver."""

    def __init__(self, store: Store, columns: list[str] | None, options: StorageOptions) -> None:
        super().__init__()
        handle, path = handle_of(store), store.path
        handle.refuse_items()
        name, index, names, self._step_bytes = handle.name, handle.index, list[str](), 0
        if (schema := handle.schema) is not None:
            names = _with_both_observations(schema, schema.tree if columns is None else columns)
            chosen = ColumnSelection.named(schema, names)
            if taken := [name for name in chosen.trees if name in (*ABOUT, HAS_DISCONTINUITY)]:
                raise SchemaError(
                    f"Rows have their own {validation.listed(taken)}. Leave that out of `columns`."
                )
            self._step_bytes = schema.row_bytes([*chosen.paths, *chosen.next_paths])
        self._listed = handle.read(_episodes_to_read)
        fetched = in_object_store(options)
        self._read = partial(
            _blocks,
            lambda: pinned_reader(backend_for(path, fetched()), index, _CACHE_BYTES, name),
            lambda: open_store(path, table=name, cache=_CACHE_BYTES, storage_options=fetched()),
            names,
        )

    def get_name(self) -> str:
        """For Ray's progress bars."""
        return "Episodes"

    def estimate_inmemory_data_size(self) -> int:
        """Text is not counted."""
        return int(self._listed["length"].sum()) * self._step_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        """Runs of whole episodes, with about equally many steps."""
        metadata = extras.require("ray.data.block", "ray").BlockMetadata
        lengths, tasks = self._listed["length"], []
        shares = (lengths.cumsum() - lengths) * parallelism // max(lengths.sum(), 1)
        for rows in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(shares)) + 1):
            if len(rows := rows[:per_task_row_limit]):
                listed = {key: column[rows] for key, column in self._listed.items()}
                size = int(listed["length"].sum()) * self._step_bytes
                about = metadata(
                    num_rows=len(rows), size_bytes=size, exec_stats=None, input_files=None
                )
                read = update_wrapper(partial(self._read, listed), _blocks)  # Ray needs a name.
                tasks.append(ray_data.ReadTask(read, about))
        return tasks


def _episodes_to_read(steps: LiveSteps) -> _Listed:
    listed = queries.episodes_with_extents(steps)
    has_discontinuity = steps.has_discontinuity(steps.live_episodes())
    if (has_discontinuity & ~listed["has_final_obs"]).any():
        listed[HAS_DISCONTINUITY] = has_discontinuity
    return listed


def in_object_store(options: StorageOptions) -> Callable[[], StorageOptions]:
    """A way for tasks to get the options. A dataset's plan, which can be saved, has no keys."""
    if options is None:
        return lambda: None
    reference = extras.require("ray", "ray").put(dict(options))
    return lambda: extras.require("ray", "ray").get(reference)


def _with_both_observations(schema: Schema, names: Collection[str]) -> list[str]:
    """Each part of `obs` or `next_obs` as one of `obs`, and then a bare `next_obs`."""
    tops = [keys[0] for keys in schema.keys_of(names)]
    found = [
        OBS + name.removeprefix(NEXT_OBS) if top == NEXT_OBS else name
        for name, top in zip(names, tops, strict=True)
        if name != NEXT_OBS or OBS not in tops
    ]
    return [*found, NEXT_OBS] if schema.obs and {OBS, NEXT_OBS}.intersection(tops) else found


def _blocks(
    pinned: Callable[[], Store], newest: Callable[[], Store], names: list[str], listed: _Listed
) -> Iterator[Any]:
    start, episodes, size = 0, [], 0
    for stop, leaves in enumerate(_episodes(pinned, newest, names, listed), 1):
        episodes.append(leaves)
        size += sum(leaf.nbytes + 200 for leaf in leaves.values())
        if size >= _BLOCK_BYTES or stop == len(listed["id"]):
            yield _block({key: column[start:stop] for key, column in listed.items()}, episodes)
            start, episodes, size = stop, [], 0


def _episodes(
    pinned: Callable[[], Store], newest: Callable[[], Store], names: list[str], listed: _Listed
) -> Iterator[dict[str, Array]]:
    """After a merge, any version will do that still has a step, under the same columns."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(pinned())
        version, origin = store.version, _origin(store)
        spans = np.stack([listed["id"], listed["evicted"], listed["evicted"] + listed["length"]])
        for place, number in enumerate(listed["id"].tolist()):
            span = spans[:, [place]]
            while True:
                try:
                    columns, _ = handle_of(store).read(scanning.read_spans, *span, names)
                    break
                except GoneError:
                    stack.close()
                    store = stack.enter_context(newest())
                    if _origin(store) != origin:
                        raise GoneError(
                            f"{store.path} now holds another store, or other columns, or has been "
                            "restored. Call read_episodes again."
                        ) from None
                except UnknownError as error:
                    raise GoneError(
                        f"Episode {number} of version {version} of {store.path} has been evicted "
                        "or deleted, and collected. Tag the version, and pass that as `version`."
                    ) from error
            yield flat_episode(columns, scanning.schema_of(store))


def _origin(store: Store) -> object:
    """While this stays, a step's values do."""
    handle = handle_of(store)
    return handle.index.store_id, generation_of(handle.index, handle.name)


def _block(listed: _Listed, episodes: list[dict[str, Array]]) -> Any:
    pyarrow = extras.require("pyarrow", "ray")
    tensors = extras.require("ray.data.extensions", "ray").ArrowVariableShapedTensorArray
    about = listed["id"], list(map(json.dumps, listed["meta"])), *map(listed.get, ABOUT[2:])
    columns = dict(zip(ABOUT, about, strict=True))
    if HAS_DISCONTINUITY in listed:
        columns[HAS_DISCONTINUITY] = listed[HAS_DISCONTINUITY]
    for path, leaf in episodes[0].items():
        arrays = [leaves[path] for leaves in episodes]
        # Arrow's own lists would reach a user's function as Python's, without their dtype.
        is_text = leaf.dtype.kind == "O"
        columns[path] = (
            [each.tolist() for each in arrays] if is_text else tensors.from_numpy(arrays)
        )
    return pyarrow.table(columns)
