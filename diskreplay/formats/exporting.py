"""`export_dataset`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import EmptyError, UsageError, reporting
from diskreplay.formats import writers
from diskreplay.formats.flattening import flat_episode
from diskreplay.formats.writers import Episode, Export
from diskreplay.storage.locations import Location, StorageOptions, is_url
from diskreplay.store import queries
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store

_WRITERS = {
    "minari": writers.write_minari,
    "d4rl": writers.write_d4rl,
    "zarr": writers.write_zarr,
    "npz": writers.write_npz,
    "parquet": writers.write_parquet,
}
_BY_SUFFIX = {".h5": "d4rl", ".hdf5": "d4rl", ".zarr": "zarr", ".npz": "npz", ".parquet": "parquet"}


def export_dataset(
    store: Location,
    target: Location,
    *,
    format: str | None = None,
    table: str = DEFAULT_TABLE,
    progress: Callable[[int], object] | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write one table's live episodes to a new file or folder, a few at a time.

    `format` is "minari", "d4rl", "zarr", "npz" or "parquet"; by default the target's suffix tells.
    Returns the `format`, the `steps`, the `episodes`, and `notes` on what the format cannot keep.
    """
    if is_url(target):
        raise UsageError("An export needs a local target, got a URL. Upload it afterwards.")
    path = Path(target).expanduser().absolute()
    kind = _options.choice("format", format or _BY_SUFFIX.get(path.suffix), list(_WRITERS)) or ""
    if os.path.lexists(path):
        raise UsageError(f"{path} is there already. Remove it, or choose another name.")
    with (
        open_store(store, table=table, cache="64MB", storage_options=storage_options) as source,
        reporting(f"Writing {path} failed", "Nothing was left."),
    ):
        source._table.refuse_items()
        listed = source.episodes()
        if not len(source):
            raise EmptyError(
                f"Table {table!r} is empty. The tables are: {_options.listed(source.tables)}."
            )
        notes = [f"Only table {table!r} was exported."] if len(source.tables) > 1 else []
        export = Export(
            lambda: _episodes(source, listed, progress or (lambda _: None)),
            listed,
            all_have_final_obs=bool(queries.extents(source._table)["has_final_obs"].all()),
            notes=notes,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".diskreplay-", dir=path.parent) as folder:
            _WRITERS[kind](export, Path(folder) / path.name)
            os.rename(Path(folder) / path.name, path)
    counts = {"steps": int(listed["length"].sum()), "episodes": len(listed["id"])}
    return {"format": kind, **counts, "notes": notes}


def _episodes(
    store: Store, listed: dict[str, Array], progress: Callable[[int], object]
) -> Iterator[Episode]:
    schema = store._table.reader.schema
    for number, length, finished, meta in zip(
        *map(listed.__getitem__, ("id", "length", "finished", "meta")), strict=True
    ):
        columns = store.episode(number)
        yield Episode(
            int(number),
            int(length),
            flat_episode(columns, schema),
            {"meta": meta, "finished": bool(finished), "has_final_obs": "next_obs" in columns},
        )
        progress(int(length))
