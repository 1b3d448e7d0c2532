"""`export_dataset`."""

import base64
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from diskreplay import _nested, _options
from diskreplay._arrays import Array, objects
from diskreplay.errors import EmptyError, FormatError, GoneError, UsageError, reporting
from diskreplay.formats import staging, writers
from diskreplay.formats.flattening import flat_episode
from diskreplay.formats.writers import Export, Piece
from diskreplay.offline import scanning
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Schema
from diskreplay.storage.locations import Location, StorageOptions, is_url
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of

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
    """Write one table's live episodes to a new file or folder, in bounded memory.

    `format` is "minari", "d4rl", "zarr", "npz" or "parquet"; by default the target's suffix tells.
    Returns the `format`, the `steps`, the `episodes`, and `notes` on what the format cannot keep.
    """
    if is_url(target):
        raise UsageError("An export needs a local target, got a URL. Upload it afterwards.")
    path = Path(target).expanduser().absolute()
    kind = _options.choice("format", format or _BY_SUFFIX.get(path.suffix), list(_WRITERS)) or ""
    staging.refuse_existing(path)
    with (
        open_store(
            store, table=table, cache=scanning.CACHE_BYTES, storage_options=storage_options
        ) as source,
        reporting(f"Writing {path} failed", "Nothing was left."),
    ):
        handle_of(source).refuse_items()
        listing = scanning.Listing(source)
        if not len(source):
            raise EmptyError(
                f"Table {table!r} is empty. The tables are: {_options.listed(source.tables)}."
            )
        notes = [f"Only table {table!r} was exported."] if len(source.tables) > 1 else []
        notes += _notes_on_columns(scanning.schema_of(source))
        export = Export(
            _pieces(source, listing, progress or (lambda _: None)),
            listing.facts,
            all_have_final_obs=bool(listing.facts["has_final_obs"].all()),
            notes=notes,
        )
        try:
            with staging.staged(path) as partial:
                _WRITERS[kind](export, partial)
        except UnicodeEncodeError as error:
            raise FormatError(
                f"A name or a text cannot be written as {kind} ({error}). If it is valid Unicode, "
                "use a UTF-8 locale."
            ) from error
        except GoneError as error:
            raise GoneError(
                f"A writer of {source.path} dropped steps, and collected their files, before they "
                "were exported. Nothing was left. Give the writer a longer grace, or pause it."
            ) from error
    counts = {"steps": int(listing.facts["length"].sum()), "episodes": len(listing.facts["id"])}
    return {"format": kind, **counts, "notes": notes}


def _notes_on_columns(schema: Schema) -> list[str]:
    lossy = [shown_path(c.keys) for c in schema.columns.values() if c.lossy]
    binary = [shown_path(c.keys) for c in schema.columns.values() if c.encoding == "bytes"]
    notes = {
        "The frames of {} were decoded, and are written without further loss.": lossy,
        "The bytes of {} are written as text, in base64.": binary,
    }
    return [note.format(_options.listed(names)) for note, names in notes.items() if names]


def _without_bytes(leaf: Array) -> Array:
    if leaf.dtype.kind != "O" or not isinstance(leaf[0], bytes):
        return leaf
    return objects((base64.b64encode(value).decode() for value in leaf), len(leaf))


def _pieces(
    store: Store, listing: scanning.Listing, progress: Callable[[int], object]
) -> Iterator[Piece]:
    schema, facts = scanning.schema_of(store), listing.facts
    for episode, finished, meta in zip(listing, facts["finished"], facts["meta"], strict=True):
        own = {"meta": meta, "finished": bool(finished), "has_final_obs": episode.has_final_obs}
        for start, stop in episode.block_bounds():
            # Without stored next observations, the last row's is the `obs` of one more row.
            columns = episode.read(start, stop + (not episode.has_final_obs))
            leaves = _nested.rows_of(flat_episode(columns, schema), slice(stop - start))
            leaves = {path: _without_bytes(leaf) for path, leaf in leaves.items()}
            yield Piece(episode.id, len(episode), slice(start, stop), leaves, own)
            progress(stop - start)
