"""Makes a buffer's table hold the steps that were saved with a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from diskreplay._runtime import lifecycle
from diskreplay.errors import OtherRunError, UsageError
from diskreplay.integrations._buffer_place import Place
from diskreplay.maintenance.copying import copy
from diskreplay.storage import ancestry, restoring, segment_file
from diskreplay.storage.index import COPIED, Index, Page
from diskreplay.storage.locations import is_url
from diskreplay.storage.segment_file import SegmentFile
from diskreplay.store import attrs, uncommitted_files
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.handle import Handle
from diskreplay.store.store import Store, handle_of
from diskreplay.write import writer_names


@dataclass(frozen=True)
class Saved:
    """A buffer's steps as they were. `origin` is the store's path, unless that was temporary."""

    origin: str | None
    frozen: FrozenStore
    table: str
    # Whether the store that is to hold them has just been made from them.
    is_copied: bool = False

    @property
    def index(self) -> Index:
        """The version that was saved."""
        return handle_of(self.frozen.store).index

    def open(self) -> Store:
        """A handle that reads the saved steps."""
        return Store(handle_of(self.frozen.store).other(self.table))

    def is_held_by(self, location: str, index: Index) -> bool:
        """Whether the table there has just the saved steps."""
        now, then = index.table(self.table), self.index.table(self.table)
        if self.is_copied or not (now.live or then.live):
            return True
        is_origin = (location, index.store_id) == (self.origin, self.index.store_id)
        if not is_origin or index.attributes.get(COPIED) != self.index.attributes.get(COPIED):
            return False
        # Merges change the files but no step, and other tables' commits change only `batches`.
        is_same = index.batches == self.index.batches or now.segments == then.segments
        return is_same and now.live == then.live


def branch(saved: Saved, place: Place, location: str) -> Saved:
    """Copy the saved steps to `location` if no store is there. Raises if they cannot go there."""
    if place.table != saved.table:
        raise UsageError(
            f"The loaded buffer was saved from table {saved.table!r}, and cannot go on in table "
            f"{place.table!r} of {location}. Nothing was changed. Give the buffer "
            f"table={saved.table!r}; to branch, also a new path."
        )
    if saved.table not in saved.frozen.store.tables:
        return saved
    index, source = place.index_at(location), saved.frozen.store.path
    if index is None or not index.tables:
        options = place.storage_options if is_url(source) or is_url(location) else None
        copy(source, location, version=saved.frozen.tag, table=saved.table, storage_options=options)
        return replace(saved, is_copied=True)
    return saved


def refuse_cutting_collectors(saved: Saved, location: str, index: Index) -> None:
    """Raise if a writer that is no buffer has added since the save, and may not have ended."""
    writers = ancestry.writers_since(saved.index, index, saved.table)
    if index.attributes.get(COPIED) != saved.index.attributes.get(COPIED):  # They add to another.
        writers -= {each.writer for each in saved.index.table(saved.table).reservations}
    if process := next(filter(None, map(writer_names.live_collector, sorted(writers))), None):
        raise OtherRunError(
            f"Another writer ({process}) has added to table {saved.table!r} of {location} since "
            "the buffer was saved, and going back would cut its steps. Nothing was changed. End "
            "that process first, or do not load a buffer, or give this run a path of its own, to "
            "which the loaded steps are copied."
        )


def go_back(handle: Handle, saved: Saved, check: Callable[[Index], None]) -> None:
    """Replace the table's steps by the saved ones in one commit, unless `check` refuses it.

    The version until then gets the tag "before-restore".
    """
    writer, name, folder = handle.writer().writer, handle.name, uncommitted_files.new_folder()
    backend, source = writer.log.backend, handle_of(saved.frozen.store).backend
    then = saved.index.table(name)
    files = {f"{folder}/{file.name}": file for entry in then.segments for file in entry.files}

    def change(copies: Mapping[str, str], index: Index) -> Index:
        def moved(file: SegmentFile) -> SegmentFile:
            return file._replace(name=copies[f"{folder}/{file.name}"])

        check(index)
        refuse_cutting_collectors(saved, handle.location, index)
        entries = tuple(
            entry._replace(file=moved(entry.file), patches=tuple(map(moved, entry.patches)))
            for entry in then.segments
        )
        table = replace(
            then.with_pages([Page(entries)], then.live), labels=index.table(name).labels
        )
        old = attrs.updated(index.with_table(name, table), name, attrs.of(saved.index, name))
        return restoring.with_restored_tables(index, old, [name])

    try:
        with writer.reporting("Nothing was changed."):
            for staged, file in files.items():
                backend.write(staged, list(segment_file.whole_file(source, file)))
        uncommitted_files.commit(writer, list(files), change)
    finally:
        uncommitted_files.discard(backend, folder)
    message = "%s went back to a saved buffer. Its later steps are under the tag %r."
    lifecycle.log.warning(message, handle.location, restoring.UNDO_TAG)
