"""`export_dataset`."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _nested, _options
from diskreplay._arrays import Array, objects
from diskreplay.errors import EmptyError, FormatError, UsageError, reporting
from diskreplay.formats import writers
from diskreplay.formats.assembler import INFOS_AS_TEXT
from diskreplay.formats.writers import Episode, Export
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store
from diskreplay.store.values import to_json

_WRITERS = {
    "minari": writers.write_minari,
    "d4rl": writers.write_d4rl,
    "zarr": writers.write_zarr,
    "npz": writers.write_npz,
    "parquet": writers.write_parquet,
}
_BY_SUFFIX = {".h5": "d4rl", ".hdf5": "d4rl", ".zarr": "zarr", ".npz": "npz", ".parquet": "parquet"}
_UNSAFE_NAME = re.compile(r"^$|^\.|^__|^zarr\.json$|[/\\\0]")


def export_dataset(
    store: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    format: str | None = None,
    table: str = DEFAULT_TABLE,
    progress: Callable[[int], object] | None = None,
) -> dict[str, Any]:
    """Write one table's live episodes to a new file or folder, a few at a time.

    `format` is "minari", "d4rl", "zarr", "npz" or "parquet"; by default the target's suffix tells.
    Returns the `format`, the `steps`, the `episodes`, and `notes` on what the format cannot keep.
    """
    path = Path(target).expanduser().absolute()
    kind = _options.choice("format", format or _BY_SUFFIX.get(path.suffix), list(_WRITERS)) or ""
    if os.path.lexists(path):
        raise UsageError(f"{path} is there already. Remove it, or choose another name.")
    with (
        open_store(store, table=table, cache="64MB") as source,
        reporting(f"Writing {path} failed", "Nothing was left."),
    ):
        source._table.refuse_items()
        listed = source.episodes()
        if not len(source):
            raise EmptyError(
                f"Table {table!r} is empty. The tables are: {_options.listed(source.tables)}."
            )
        notes = [f"Only table {table!r} was exported."] if len(source.tables) > 1 else []
        catalog = source._table.sync()
        last_slices = catalog.episodes.last_slice[catalog.find_episodes(listed["id"])]
        export = Export(
            lambda: _episodes(source, listed, progress or (lambda _: None)),
            listed,
            all_have_final_obs=bool(catalog.slices.after[last_slices].all()),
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
    has_infos = any(column.encoding == "json" for column in schema.columns)
    for number, length, finished, meta in zip(
        *map(listed.__getitem__, ("id", "length", "finished", "meta")), strict=True
    ):
        columns = store.episode(number)
        if INFOS_AS_TEXT in columns:
            raise FormatError(f"Exports need the column name {INFOS_AS_TEXT!r} themselves.")
        if has_infos:
            columns[INFOS_AS_TEXT] = objects(
                (to_json("infos", each) for each in columns.pop("infos")), length
            )
        has_final_obs = "next_obs" in columns
        if "obs" in columns and not has_final_obs:
            columns["next_obs"] = _nested.mapped(
                lambda obs: np.concatenate([obs[1:], obs[-1:]]), columns["obs"]
            )
        yield Episode(
            int(number),
            int(length),
            _flattened(columns),
            {"meta": meta, "finished": bool(finished), "has_final_obs": has_final_obs},
        )
        progress(int(length))


def _flattened(node: Any, prefix: str = "") -> dict[str, Array]:
    if not isinstance(node, dict | tuple):
        return {prefix[:-1]: node}
    children = (
        node if isinstance(node, dict) else {f"_index_{i}": child for i, child in enumerate(node)}
    )
    for name in filter(_UNSAFE_NAME.search, children):
        raise FormatError(f"The column name {name!r} cannot be a path in another format's file.")
    return {
        p: leaf
        for name, child in children.items()
        for p, leaf in _flattened(child, f"{prefix}{name}/").items()
    }
