"""The entry point for reading one table. Nothing is loaded until a read needs it.

`TableReader.read` takes the store reader's lock, brings the table's catalog up to date, and passes
a `LiveSteps` to the caller's action.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.read import relocation
from diskreplay.read.catalog_updater import CatalogUpdater
from diskreplay.read.drawable import DrawableSteps, DrawBounds, EpisodeFilter
from diskreplay.read.labels import LabelReader
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.matching_steps import MatchingSteps
from diskreplay.read.row_reader import RowReader
from diskreplay.read.step_codes import StepCodes
from diskreplay.read.store_reader import ReadPoint, StoreReader, VersionChanged
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import restoring
from diskreplay.storage.index import COPIED, Index, TableState

T = TypeVar("T")

_NO_COLUMNS = Schema({}, [], items=False)
_NO_UNFLUSHED_ROWS = Unflushed()


class TableReader:
    """One table as one handle sees it: the committed steps, and then those the handle has added."""

    def __init__(self, store_reader: StoreReader, name: str) -> None:
        self.store_reader = store_reader
        self.name = name
        # The schema that was parsed last: its JSON from the index, and the result.
        self._parsed_schema: tuple[object, Schema | None] = None, None
        self._labels = LabelReader(store_reader.log.backend)
        # It lasts as long as the schema does, so cached chunks survive a rebuild of the catalog.
        self._row_reader: RowReader | None = None
        self._updater: CatalogUpdater | None = None
        # What the catalog is up to date with: an index, and the `WriterSnapshot`'s `rows_of` this
        # table and its `rewrites`.
        self._index: Index | None = None
        self._added_rows: object = None
        self._rewrites = 0
        # A relocated catalog points into segments of a later version, and cannot be updated.
        self._is_relocated = False
        # See `_change`.
        self._is_half_changed = False
        store_reader.readers.add(self)

    @property
    def state(self) -> TableState:
        """What the handle's current index says of the table."""
        return self.store_reader.log.index.table(self.name)

    @property
    def schema(self) -> Schema | None:
        """The table's columns; None until a first add has fixed them."""
        return self._schema_at(self.store_reader.log.index)

    def unflushed(self, point: ReadPoint) -> Unflushed:
        """The handle's own rows of this table that are not committed at `point`."""
        index, added = point
        return _NO_UNFLUSHED_ROWS if added is None else added.unflushed(self.name, index)

    def live_count(self) -> int:
        """The number of live steps. It needs no lock, and reads no segment.

        For a table of items, it is their total cost: how much of the capacity they take.
        """
        point = self.store_reader.latest_point()
        state, unflushed = point[0].table(self.name), self.unflushed(point)
        kept = unflushed.kept_buffered(state.deleted) + unflushed.kept_staged(state.deleted)
        return state.live_after(kept)

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Take the lock, and call `action(steps, *arguments)` with the table's current `LiveSteps`.

        The action is called again if garbage collection has deleted a file that it needed. So it
        must change nothing until it has read all that it needs.
        """
        return self.store_reader.read(lambda: action(self.current(), *arguments))

    # The remaining methods are for a caller that holds the store reader's lock.

    def current(self) -> LiveSteps:
        """Bring the catalog up to date, and return the table's steps."""
        while True:
            try:
                return self._catch_up().steps
            except CorruptionError as error:
                self.store_reader.recover(error)

    def retry_at_this_version(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call an `action` that reads steps which were chosen before, and retry if files are gone.

        Raises `VersionChanged` if recovering has moved the handle to another version, because the
        steps must then be chosen again.
        """
        while True:
            try:
                return action(*arguments)
            except CorruptionError as error:
                self.store_reader.recover(error)
                if self.version != self.store_reader.log.index.version:
                    raise VersionChanged from None

    def drawable(
        self,
        bounds: DrawBounds,
        episode_filter: EpisodeFilter | None,
        newest: int | None,
        codes: StepCodes | None,
        older: MatchingSteps | None,
    ) -> DrawableSteps:
        """A new `DrawableSteps` over what `current` last returned. It is empty until `update`.

        With `codes`, it is a `MatchingSteps`, which explains those and `older`.
        """
        updater = self._updater or self._catch_up()
        if codes is None:
            return DrawableSteps(updater.catalog, updater.steps, bounds, episode_filter, newest)
        return MatchingSteps(updater, bounds, episode_filter, newest, codes, older)

    @property
    def version(self) -> int:
        """The version of the steps that `current` last returned; 0 before the first read."""
        return 0 if self._index is None else self._index.version

    @property
    def displaced_count(self) -> int:
        """How many of the steps that are live at `version` were evicted for unflushed ones.

        For a table of items, it counts their cost.
        """
        if self._index is None or self._updater is None:
            return 0
        state, unflushed = self._index.table(self.name), self._updater.unflushed
        kept = unflushed.kept_buffered(state.deleted) + unflushed.kept_staged(state.deleted)
        return min(state.live + kept - state.live_after(kept), state.live)

    def committed_state(self) -> TableState | None:
        """The state of the steps that `current` last returned; None if some were unflushed."""
        if self._index is None or self._updater is None or not self._updater.unflushed.is_empty:
            return None
        return self._index.table(self.name)

    def files_at(self, addresses: Array) -> list[str]:
        """The name of the segment that holds each of these committed addresses."""
        return self._current_row_reader().files_at(addresses)

    def stored_sizes(self, path: str) -> tuple[int, int]:
        """A column's committed bytes before compression, and on disk."""
        return self._current_row_reader().stored_sizes(path)

    def never_issued(self, ids: Array, seen_limit: int, reserved_limit: int) -> Array:
        """Those of the step or episode `ids` that surely never existed, unlike evicted ones.

        `seen_limit` is one more than the catalog's highest id, and `reserved_limit` one more than
        the highest id that any writer has reserved. The first is the stricter test. It cannot be
        used if the steps with the highest ids may be missing from the catalog: evicted, deleted,
        left out of a copy, or undone by a restore.
        """
        index = self.store_reader.log.index
        is_copied_or_restored = (
            COPIED in index.attributes or restoring.mark(index, self.name) is not None
        )
        state = self.state
        may_lack_highest = state.deleted or state.capacity is not None or is_copied_or_restored
        limit = reserved_limit if may_lack_highest else seen_limit
        unknown: Array = ids[(ids < 0) | (ids >= limit)]
        return unknown

    def relocate(self, file: str, newest: Index) -> bool:
        """If the table reads `file`, point its steps at the segments of `newest` that have them.

        Returns False if it does not read that file, or if `newest` lacks one of its columns.
        """
        updater, newest_state = self._updater, newest.table(self.name)
        if updater is None or not updater.row_reader.reads(file) or newest_state.schema is None:
            return False
        row_reader, schema = updater.row_reader, updater.row_reader.schema
        newest_schema = stored_schema(row_reader.location, newest, self.name)
        if not all(schema.has_same_column(newest_schema, path) for path in schema.columns):
            return False  # The values of a column that was replaced since are gone.
        self._labels.note_later_version(newest_state.labels)
        self._is_relocated = True
        self._change(relocation.relocate, updater.catalog, row_reader, newest_state)
        return True

    def release(self) -> None:
        """Free the memory, and close the files. The next read loads everything again."""
        if self._row_reader is not None:
            self._row_reader.close_files()
        self._row_reader = self._updater = self._index = self._added_rows = None
        self._labels = LabelReader(self.store_reader.log.backend)
        self._is_half_changed = False

    def _schema_at(self, index: Index) -> Schema | None:
        """The table's schema in `index`. It is parsed again only if its JSON has changed."""
        parsed_json, schema = self._parsed_schema
        stored_json = index.table(self.name).schema
        if stored_json is not parsed_json:
            if stored_json != parsed_json:
                location = self.store_reader.log.backend.location
                schema = None if stored_json is None else stored_schema(location, index, self.name)
            self._parsed_schema = stored_json, schema
        return schema

    def _current_row_reader(self) -> RowReader:
        """The row reader of the steps that `current` last returned."""
        return (self._updater or self._catch_up()).row_reader

    def _row_reader_for(self, index: Index) -> RowReader:
        """The row reader for the schema in `index`. A new schema gets a new one, with no cache."""
        schema, store_reader = self._schema_at(index) or _NO_COLUMNS, self.store_reader
        if self._row_reader is None or self._row_reader.schema.to_json() != schema.to_json():
            if self._row_reader is not None:
                self._row_reader.close_files()
            self._row_reader = RowReader(
                store_reader.log.backend.location, schema, store_reader.files, store_reader.cache
            )
        return self._row_reader

    def _catch_up(self) -> CatalogUpdater:
        """Update the catalog to what this read is to see, or else build a new catalog.

        A new one is built at the first read and after a `release`, for a new schema, when the old
        one is stale (see below), and when `CatalogUpdater.update` gives up.
        """
        if self._is_half_changed:
            self.release()
        point = self.store_reader.point_to_read()
        index, added = point
        added_rows = None if added is None else added.rows_of(self.name)
        updater, row_reader = self._updater, self._row_reader
        if updater and index is self._index and added_rows is self._added_rows:
            return updater
        if row_reader is None or index is not self._index:
            row_reader = self._row_reader_for(index)
        # A forked child has no writer, and must forget the rows that its parent had added.
        has_lost_writer = self._added_rows is not None and added is None
        rewrites = added.rewrites if added else 0
        is_stale = has_lost_writer or self._is_relocated or rewrites != self._rewrites
        if updater and (is_stale or updater.row_reader is not row_reader):
            updater = None
        # Any error below, even that of a damaged file, can leave the catalog half changed.
        self._updater = None
        self._rewrites = rewrites
        self._labels.use_files(index.table(self.name).labels)
        unflushed = self.unflushed(point)
        if updater is None or not self._change(updater.update, index, unflushed):
            updater = self._change(
                CatalogUpdater, self.name, row_reader, self._labels, index, unflushed
            )
        self._index, self._added_rows, self._is_relocated = index, added_rows, False
        self._updater = updater
        return updater

    def _change(self, change: Callable[..., T], *arguments: Any) -> T:
        """Call a function that changes the catalog and the row reader.

        If it is cut short, as by Ctrl-C, `_is_half_changed` stays set. The next read then drops
        both, and loads the table from scratch.
        """
        self._is_half_changed = True
        try:
            result = change(*arguments)
        except CorruptionError:  # A `RowReader` changes nothing until it has read all it needs.
            self._is_half_changed = False
            raise
        self._is_half_changed = False
        return result
