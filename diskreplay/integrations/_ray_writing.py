"""The tasks that write a dataset of Ray Data into a table."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diskreplay._util import extras, nested
from diskreplay.errors import SchemaError
from diskreplay.formats import arrow
from diskreplay.formats.blocks import without_last_next_obs
from diskreplay.formats.flattening import unflattened, with_infos
from diskreplay.integrations._ray_reading import ABOUT, HAS_DISCONTINUITY, in_object_store
from diskreplay.segment.schema import NEXT_OBS
from diskreplay.storage import names
from diskreplay.storage.locations import StorageOptions
from diskreplay.store import transaction, uncommitted_files
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store, handle_of
from diskreplay.store.transaction import PreparedDraft
from diskreplay.write.table_writer import WHOLE, EpisodePart

if TYPE_CHECKING:
    import ray.data as ray_data
else:
    ray_data = extras.require("ray.data", "ray")


class _Written(NamedTuple):
    task: int
    episodes: int
    steps: int
    prepared: PreparedDraft


class EpisodeSink(ray_data.Datasink):
    """Each attempt of a task has its own folder, and only those that Ray reports are committed."""

    def __init__(self, store: Store, options: StorageOptions) -> None:
        path, table, codecs = store.path, handle_of(store).name, handle_of(store).writer().codecs
        fetched = in_object_store(options)
        self._open: Callable[[], Store] = lambda: open_store(
            path, "a", table=table, storage_options=fetched(), codecs=codecs
        )
        self._folder = uncommitted_files.new_folder()
        self._written: list[_Written] = []

    def write_all(self, dataset: Any, store: Store) -> dict[str, int]:
        """On the driver: run the tasks, and commit."""
        try:
            dataset.write_datasink(self)
            written = sorted(self._written, key=lambda each: each.task)
            store.refresh()
            transaction.commit(store, [each.prepared for each in written])
        finally:
            uncommitted_files.discard(handle_of(store).backend, self._folder)
        return {
            "episodes": sum(each.episodes for each in written),
            "steps": sum(each.steps for each in written),
        }

    def get_name(self) -> str:
        """For Ray's progress bars."""
        return "Episodes"

    def write(self, blocks: Iterable[Any], ctx: Any) -> _Written:
        """In a task."""
        folder = f"{self._folder}/{names.unique()}"
        with self._open() as store, transaction.drafting(store, folder) as draft:
            rows = (row for block in blocks for row in _rows(block))
            lengths = [_add(draft, row, stream) for stream, row in enumerate(rows)]
            prepared = transaction.prepared(draft, folder)
        return _Written(ctx.task_idx, len(lengths), sum(lengths), prepared)

    def on_write_complete(self, write_result: Any) -> None:
        """On the driver."""
        self._written = list(write_result.write_returns)


def _rows(block: Any) -> Iterator[dict[str, Any]]:
    accessor = extras.require("ray.data.block", "ray").BlockAccessor.for_block
    table = accessor(block).to_arrow()
    # Ray gives Arrow's lists as Python's, in which a float64 would pass for a float32.
    lists = [field.name for field in table.schema if arrow.is_list(field.type)]
    for place, row in enumerate(accessor(table).iter_rows(public_row_format=True)):
        typed = arrow.as_columns(table.select(lists).slice(place, 1)) if lists else {}
        yield dict(row) | {name: column[0] for name, column in typed.items()}


def _add(draft: Store, row: dict[str, Any], stream: int) -> int:
    """Returns the number of steps."""
    # Arrow fills in None where only other rows of the block have a value.
    about = {
        name: value
        for name in (*ABOUT, HAS_DISCONTINUITY)
        if (value := row.pop(name, None)) is not None
    }
    for name, value in about.items():
        if np.ndim(value):
            raise SchemaError(f"{name!r} must be one value an episode. Rename this column.")
    columns = with_infos(unflattened(row))
    if about.get("has_final_obs", True):
        parts = [columns]
    elif about.get(HAS_DISCONTINUITY):
        parts = without_last_next_obs(columns)
    else:  # It only repeats `obs`, which the user may have mapped since.
        columns.pop(NEXT_OBS, None)
        parts = [columns]
    writer, meta = handle_of(draft).writer(), _meta(about.get("meta"))
    try:
        for number, rows in enumerate(parts, 1):
            is_last = number == len(parts) and bool(about.get("finished", True))
            is_whole = is_last and number == 1
            writer.add_episode(rows, meta, WHOLE if is_whole else EpisodePart(stream, is_last))
    except SchemaError as error:
        raise SchemaError(f"Each row must be one whole episode, and one is not: {error}") from error
    return min(map(len, nested.leaves(columns)))


def _meta(given: object) -> object:
    if not isinstance(given, str):
        return _without_none(given)
    try:
        return json.loads(given)
    except ValueError as error:
        raise SchemaError(f"'meta' must be a dict, or its JSON, got {given!r:.60}.") from error


def _without_none(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_none(each) for key, each in value.items() if each is not None}
