"""What `gc`, `copy` and `verify` do with the named overlays under a store."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from diskreplay.errors import CorruptionError, UsageError
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.sampling.overlay import places
from diskreplay.sampling.overlay.file import OverlayFile
from diskreplay.sampling.stored_steps import StoredSteps
from diskreplay.storage import names
from diskreplay.storage.early_deletion import is_disk_full
from diskreplay.storage.index import Index
from diskreplay.storage.locations import is_url
from diskreplay.storage.log import load_newest
from diskreplay.storage.posix import sync_file
from diskreplay.storage.readable_backend import ReadableBackend

_BYTES_AT_ONCE = 32 << 20
_MOST_IDS_AT_ONCE = 1 << 16


def free_dead_rows(backend: ReadableBackend, index: Index, *, dry_run: bool) -> int:
    """Free the rows of the steps that neither the newest version nor a tag has. Returns the bytes.

    An overlay that a live run has open is left to that run, whose handle may see further steps.
    """
    stored_steps, total = StoredSteps(backend), 0

    def free(file: OverlayFile, path: str, table: str) -> int:
        if places.is_claimed(path):
            return 0
        # The last run flushed its steps before it closed the overlay, so this version has them.
        newest = load_newest(backend, index)
        if file.refresh().other_owner(newest, table):
            return 0
        kept = stored_steps.in_any_version(newest, table)
        return file.freeable_bytes(kept) if dry_run else file.keep_only(kept, newest.version)

    open_file: Callable[[str], OverlayFile] = (
        places.open_to_read if dry_run else places.open_to_write
    )
    for table in index.tables:
        for path in places.paths_in_store(backend, table):
            try:
                with contextlib.closing(open_file(path)) as file:
                    total += file.locked(free, file, path, table)
            except OSError as error:
                # Skip another user's file, and one whose new header has no room. So too if the file
                # is damaged, or a tag, which may hold any step: `verify` reports those.
                if not (
                    isinstance(error, CorruptionError | PermissionError) or is_disk_full(error)
                ):
                    raise
    return total


def paths_to_copy(
    source: ReadableBackend, source_index: Index, table: str, target: ReadableBackend
) -> list[str]:
    """Return the paths of a table's overlays. Raises unless a copy can take all of them along."""
    paths = list(places.paths_in_store(source, table))
    if paths and is_url(target.location):
        raise UsageError(
            f"The overlay {paths[0]} is changed in place, so {target.location} cannot hold it. "
            f"Copy to a folder. Or move the folder {names.OVERLAYS!r} out of the store first, and "
            "pass its new place to Overlay as path=. Nothing was copied."
        )
    for path in paths:
        with contextlib.closing(places.open_to_read(path)) as file:
            if owner := file.header.other_owner(load_newest(source, source_index), table):
                raise UsageError(
                    f"The overlay {path} holds values for {owner}, so it cannot be copied with "
                    f"{source.location}. Move it out of the store. Nothing was copied."
                )
    return paths


def copy_overlays(
    paths: Iterable[str],
    target: ReadableBackend,
    draft: Index,
    table: str,
    dropped_paths: Collection[str],
) -> None:
    """Copy each overlay's rows of the steps that `draft` has, but for the dropped columns."""
    state, folder = draft.table(table), os.path.join(target.location, names.OVERLAYS)
    for path in paths:
        copied_ids = StoredSteps(target).live_steps(draft, table)
        with contextlib.closing(places.open_to_read(path)) as old:
            columns = {
                column_path: placed
                for column_path, placed in old.header.columns.items()
                if column_path not in dropped_paths
            }
            header = replace(
                old.header,
                id=names.unique(),
                location=target.location,
                next_step_id=state.next_step_id,
                reservations=state.reservations,
                columns={key: replace(placed, extents={}) for key, placed in columns.items()},
            )
            new_path = places.named_path(folder, header.name, table)
            with contextlib.closing(places.open_to_write(new_path, header)) as new:
                for column_path, placed in columns.items():
                    ranges = copied_ids.intersection(placed.ids())
                    count = min(_BYTES_AT_ONCE // placed.record_bytes + 1, _MOST_IDS_AT_ONCE)
                    for ids in spread_in_blocks(ranges.starts, ranges.lengths, 1, count):
                        rows, is_found = old.read(column_path, ids)
                        arrays = {column_path: rows[is_found]}
                        new.locked(new.write, new.header, ids[is_found], arrays)
                sync_file(new.descriptor)


def damaged_overlays(backend: ReadableBackend) -> Iterator[tuple[str, str]]:
    """Yield the name within the store, and the problem, of each file that cannot be opened."""
    for path in places.paths_in_store(backend):
        try:
            places.open_to_read(path).close()
        except PermissionError:  # Another user's private overlay is not ours to check.
            continue
        except CorruptionError as error:
            yield os.path.relpath(path, backend.location), error.problem
