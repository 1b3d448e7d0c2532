"""`export_dataset`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import EmptyError, FormatError, GoneError, UsageError, reporting
from diskreplay.formats import staging
from diskreplay.formats.writers import d4rl, lerobot, minari, npz, parquet, zarr
from diskreplay.formats.writers.pieces import Export
from diskreplay.offline import scanning
from diskreplay.storage.locations import Location, StorageOptions, is_url
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, handle_of

_WRITERS = {
    "minari": minari.write,
    "lerobot": lerobot.write,
    "d4rl": d4rl.write,
    "zarr": zarr.write,
    "npz": npz.write,
    "parquet": parquet.write,
}
_BY_SUFFIX = {".h5": "d4rl", ".hdf5": "d4rl", ".zarr": "zarr", ".npz": "npz", ".parquet": "parquet"}


def export_dataset(
    store: Location,
    target: Location,
    *,
    format: str | None = None,
    table: str = DEFAULT_TABLE,
    episodes: Any = None,
    version: int | str | None = None,
    repeat_final_obs: bool = False,
    progress: Callable[[int], object] | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write one table's live episodes to a new file or folder, in bounded memory.

    `format` is "minari", "lerobot", "d4rl", "zarr", "npz" or "parquet"; by default the target's
    suffix tells. `episodes` limits it to some ids, and `version` is as in `diskreplay.open`.
    Minari needs every final observation, so a non-terminal episode that lacks its own is refused,
    unless `repeat_final_obs` lets the observation before it stand in.
    Returns the `format`, the `steps`, the `episodes`, and `notes` on what the format cannot keep.
    """
    if is_url(target):
        raise UsageError("An export needs a local target, got a URL. Upload it afterwards.")
    path = Path(target).expanduser().absolute()
    kind = validation.choice("format", format or _BY_SUFFIX.get(path.suffix), list(_WRITERS)) or ""
    validation.flag("repeat_final_obs", repeat_final_obs)
    staging.refuse_existing(path)
    with (
        open_store(
            store,
            table=table,
            version=version,
            cache=scanning.CACHE_BYTES,
            storage_options=storage_options,
        ) as source,
        reporting(f"Writing {path} failed", "Nothing was left."),
    ):
        handle_of(source).refuse_items()
        if not len(source):
            raise EmptyError(
                f"Table {table!r} is empty. The tables are: {validation.listed(source.tables)}."
            )
        ids = None if episodes is None else validation.id_array("episodes", episodes)
        if ids is not None and not len(ids):
            raise EmptyError("`episodes` is empty, so there is nothing to export.")
        export = Export(
            source, ids, path, progress or (lambda _: None), repeat_final_obs=repeat_final_obs
        )
        if len(source.tables) > 1:
            export.note(f"Only table {table!r} was exported.")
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
    counts = {"steps": int(export.listed["length"].sum()), "episodes": len(export.listed["id"])}
    return {"format": kind, **counts, "notes": list(export.notes)}
