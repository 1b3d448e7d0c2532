"""Ray Data: a table as a dataset with a row for each episode, and such a dataset into a table."""

from collections.abc import Iterable
from typing import Any

from diskreplay._util import extras, validation
from diskreplay.integrations._ray_reading import EpisodeSource
from diskreplay.integrations._ray_writing import EpisodeSink
from diskreplay.read.column_selection import column_names
from diskreplay.segment.frames.options import Codecs
from diskreplay.storage.locations import Location, StorageOptions
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, handle_of

__all__ = ["read_episodes", "write_episodes"]

ray_data = extras.require("ray.data", "ray")


def read_episodes(
    path: Location,
    *,
    table: str = DEFAULT_TABLE,
    version: int | str | None = None,
    columns: Iterable[str] | None = None,
    override_num_blocks: int | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """A `ray.data.Dataset` of the episodes that are live now, or at `version`, whenever it runs.

    A row has `episode_id`, `meta` as JSON text, `finished`, `has_final_obs`, and an array for each
    of the `columns`. Nested ones have paths such as "obs/wrist", and `next_obs` goes with `obs`.
    `override_num_blocks` is the number of tasks, which get about equally many steps.
    """
    if override_num_blocks is not None:
        override_num_blocks = validation.whole("override_num_blocks", override_num_blocks, 1)
    with open_store(
        path, table=table, version=version, cache=0, storage_options=storage_options
    ) as store:
        source = EpisodeSource(store, column_names(columns), storage_options)
    return ray_data.read_datasource(source, override_num_blocks=override_num_blocks)


def write_episodes(
    dataset: Any,
    path: Location,
    *,
    table: str = DEFAULT_TABLE,
    storage_options: StorageOptions = None,
    codecs: Codecs | None = None,
) -> dict[str, int]:
    """Add each row of a dataset as an episode, with a new id: all in one commit, or none.

    Rows are as `read_episodes` gives them, or have just what `Store.add_episode` takes. Tasks only
    write files, so one that is retried adds nothing twice. `codecs` is as in
    `diskreplay.open`. Returns the `episodes` and `steps`.
    """
    validation.instance("dataset", dataset, ray_data.Dataset, "a ray.data.Dataset")
    with open_store(
        path, "a", table=table, storage_options=storage_options, codecs=codecs
    ) as store:
        handle_of(store).refuse_items()
        return EpisodeSink(store, storage_options).write_all(dataset, store)
