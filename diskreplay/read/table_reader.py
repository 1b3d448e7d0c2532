"""The way in to reading a table. Nothing is loaded until a read needs it."""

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
from diskreplay.read.row_reader import RowReader
from diskreplay.read.store_reader import ReadPoint, StoreReader, VersionChanged
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import restoring
from diskreplay.storage.index import COPIED, Index, TableState

T = TypeVar("T")

_NO_COLUMNS = Schema({}, [], items=False)
_NOTHING = Unflushed()


class TableReader:
    """One table, as one handle sees it: what is committed, and then what the handle has added."""

    def __init__(self, store_reader: StoreReader, name: str) -> None:
        self.store_reader = store_reader
        self.name = name
        # As an index has it, and parsed.
        self._schema: tuple[object, Schema | None] = None, None
        self._labels = LabelReader(store_reader.log.backend)
        self._rows: RowReader | None = None
        self._follower: CatalogUpdater | None = None
        # What the follower has seen: an index, and `WriterSnapshot.rows_of` the table.
        self._index: Index | None = None
        self._added: object = None
        self._rewrites = 0
        self._is_relocated = self._is_half_changed = False
        store_reader.readers.add(self)

    @property
    def state(self) -> TableState:
        """What the handle's newest index says of the table."""
        return self.store_reader.log.index.table(self.name)

    @property
    def schema(self) -> Schema | None:
        """The columns, once a first add has fixed them."""
        return self._schema_at(self.store_reader.log.index)

    def unflushed(self, moment: ReadPoint) -> Unflushed:
        """The handle's own rows that are not committed at that moment."""
        index, additions = moment
        return _NOTHING if additions is None else additions.unflushed(self.name, index)

    def live_count(self) -> int:
        """How many steps are live, or what the items cost. It needs no gate, and no segment."""
        moment = self.store_reader.latest_point()
        state, unflushed = moment[0].table(self.name), self.unflushed(moment)
        kept = unflushed.kept_buffered(state.deleted) + unflushed.kept_staged(state.deleted)
        return state.live_after(kept)

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action(steps, *arguments)` with the gate and the table's current `LiveSteps`.

        It is called again if files were collected under it, so it must change nothing until it has
        read all that it needs.
        """
        return self.store_reader.read(lambda: action(self.current(), *arguments))

    # The rest is for a caller that has the gate.

    def current(self) -> LiveSteps:
        """The table, up to date."""
        while True:
            try:
                return self._catch_up().steps
            except CorruptionError as error:
                self.store_reader.recover(error)

    def retry_at_this_version(self, action: Callable[..., T], *arguments: Any) -> T:
        """Read steps that are already chosen. Raises `VersionChanged` if they must be chosen
        again."""
        while True:
            try:
                return action(*arguments)
            except CorruptionError as error:
                self.store_reader.recover(error)
                if self.version != self.store_reader.log.index.version:
                    raise VersionChanged from None

    def drawable(self, bounds: DrawBounds, among: EpisodeFilter | None) -> DrawableSteps:
        """A new set of the steps that `current` last returned, within these bounds."""
        follower = self._follower or self._catch_up()
        return DrawableSteps(follower.catalog, follower.steps, bounds, among)

    @property
    def version(self) -> int:
        """The version that `current` last returned."""
        return 0 if self._index is None else self._index.version

    def committed_state(self) -> TableState | None:
        """The state that `current` last returned; None if that had unflushed rows too."""
        if self._index is None or self._follower is None or not self._follower.unflushed.is_empty:
            return None
        return self._index.table(self.name)

    def files_at(self, addresses: Array) -> list[str]:
        """The segment that holds each of these committed addresses."""
        return self._current_rows().files_at(addresses)

    def stored_sizes(self, path: str) -> tuple[int, int]:
        """A column's committed bytes before compression, and on disk."""
        return self._current_rows().stored_sizes(path)

    def never_issued(self, ids: Array, seen_limit: int, reserved_limit: int) -> Array:
        """Those of `ids` that were never given out, unlike those of evicted or deleted steps."""
        index = self.store_reader.log.index
        is_cut = COPIED in index.attributes or restoring.mark(index, self.name) is not None
        may_have_lost_newest = self.state.deleted or self.state.capacity is not None or is_cut
        limit = reserved_limit if may_have_lost_newest else seen_limit
        unknown: Array = ids[(ids < 0) | (ids >= limit)]
        return unknown

    def relocate(self, file: str, newest: Index) -> bool:
        """If it reads `file`, follow the rows that have moved. False if it does not."""
        if self._follower is None or not (rows := self._follower.row_reader).reads(file):
            return False
        if newest.table(self.name).schema is None:
            return False
        later = stored_schema(rows.location, newest, self.name)
        if not all(rows.schema.has_same_column(later, path) for path in rows.schema.columns):
            return False  # The values of a column that was replaced since are gone.
        self._labels.note_later(newest.table(self.name).labels)
        self._is_relocated = True
        self._change(relocation.relocate, self._follower.catalog, rows, newest.table(self.name))
        return True

    def release(self) -> None:
        """Free the memory, and close the files."""
        if self._rows is not None:
            self._rows.close_files()
        self._rows = self._follower = self._index = self._added = None
        self._labels, self._is_half_changed = LabelReader(self.store_reader.log.backend), False

    def _schema_at(self, index: Index) -> Schema | None:
        (known, schema), stored = self._schema, index.table(self.name).schema
        if stored is not known:
            if stored != known:
                location = self.store_reader.log.backend.location
                schema = None if stored is None else stored_schema(location, index, self.name)
            self._schema = stored, schema
        return schema

    def _current_rows(self) -> RowReader:
        return (self._follower or self._catch_up()).row_reader

    def _row_reader(self, index: Index) -> RowReader:
        schema, store_reader = self._schema_at(index) or _NO_COLUMNS, self.store_reader
        if self._rows is None or self._rows.schema.to_json() != schema.to_json():
            if self._rows is not None:
                self._rows.close_files()
            self._rows = RowReader(
                store_reader.log.backend.location, schema, store_reader.files, store_reader.cache
            )
        return self._rows

    def _catch_up(self) -> CatalogUpdater:
        if self._is_half_changed:
            self.release()
        index, additions = moment = self.store_reader.point_to_read()
        follower, added = self._follower, additions and additions.rows_of(self.name)
        if follower and index is self._index and added is self._added:
            return follower
        rows = self._rows if self._rows and index is self._index else self._row_reader(index)
        # A forked child has to forget what its parent had added.
        is_forked = self._added and not additions
        rewrites = additions.rewrites if additions else 0
        is_stale = is_forked or self._is_relocated or rewrites != self._rewrites
        if follower and (is_stale or follower.row_reader is not rows):
            follower = None
        self._follower = None  # Even a damaged file can leave it half changed.
        self._rewrites = rewrites
        self._labels.follow(index.table(self.name).labels)
        arguments = index, self.unflushed(moment)
        if follower is None or not self._change(follower.update, *arguments):
            follower = self._change(CatalogUpdater, self.name, rows, self._labels, *arguments)
        self._index, self._added, self._is_relocated, self._follower = index, added, False, follower
        return follower

    def _change(self, change: Callable[..., T], *arguments: Any) -> T:
        """Call `change`. If it is cut short, the next read begins with nothing."""
        self._is_half_changed = True
        try:
            result = change(*arguments)
        except CorruptionError:  # A `RowReader` changes nothing until it has read all it needs.
            self._is_half_changed = False
            raise
        self._is_half_changed = False
        return result
