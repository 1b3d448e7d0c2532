"""The handle that users hold."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay._gate import at_safe_point, reading
from diskreplay.errors import UnknownError, UsageError
from diskreplay.read.selection import column_names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.store import changes, queries, signals
from diskreplay.store.intake import Intake
from diskreplay.store.schema import column_specs
from diskreplay.store.session import Saver, Session, Settings
from diskreplay.store.table import Table

T = TypeVar("T")

DEFAULT_TABLE = "default"
# With a table's name, the attribute that describes its environment.
ENVIRONMENT = "environment/"


class Store:
    """One table of an opened store; `diskreplay.open` makes it.

    It is safe to share between threads, to fork and to pickle. A copy reads what was committed
    when it was made, and never commits this handle's buffer.
    """

    def __init__(self, session: Session, name: str, parent: "Store | None" = None) -> None:
        self._session = session
        self._gate = session.gate
        self._parent = parent
        self._opened: dict[str, tuple[Table, Intake]] = parent._opened if parent else {}
        self._table, self._intake = self._parts(name)
        # These are closed with this handle.
        self._others: weakref.WeakSet[Store] = weakref.WeakSet()
        self._savers: weakref.WeakSet[Saver] = weakref.WeakSet() if parent else session.savers
        self._closed = False

    def add_episode(self, columns: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> int:
        """Add one whole, finished episode, and return its id.

        `obs` has T+1 rows, or T rows with or without `next_obs`; every other column has T.
        `meta` is a JSON dict. The episode is committed whole or not at all.
        """
        return self._writing().add_episode(columns, meta)

    def add(self, columns: Mapping[str, Any], stream: int | str = 0) -> None:
        """Add rows in time order, with `terminateds` or `truncateds`.

        A flag finishes an episode. A `next_obs` that is not the next row's `obs` leaves it
        unfinished and starts another. This handle's next rows on `stream` continue an open tail.
        """
        self._writing().add(columns, stream)

    def add_step(self, row: Mapping[str, Any], stream: int | str = 0) -> None:
        """Like `add` for one step, without the leading axis."""
        self._writing().add_step(row, stream)

    def add_vector_step(self, columns: Mapping[str, Any], skip: Any = None) -> None:
        """Add one step of N environments: row i continues stream i, unless `skip[i]`.

        To keep timeslices long, the newest tenth of these rows may reach samplers late.
        """
        self._writing().add_vector_step(columns, skip)

    def end_episode(self, stream: int | str = 0) -> None:
        """Finish the stream's open episode, as after a manual reset. Its flags stay as given."""
        self._writing().end_episode(stream)

    def flush(self) -> None:
        """On return, all that was added survives a power loss, and other processes can see it.

        It may be called from a signal handler, whatever call that interrupts.
        """
        self._require_open()
        if (writer := self._session.writer) is not None:
            writer.flush()
            self._gate.run(self._intake.estimate_again)

    def close(self) -> None:
        """Flush, and close this handle's samplers and tables. If that fails, it stays open."""
        if self._closed:
            return
        session, writer = self._session, self._session.writer
        if self._gate.is_held_here():  # The call that a signal handler interrupts must end first.
            session.save_all()
            at_safe_point(self.close)
            return
        if writer is not None:
            writer.flush()
        for saver in list(self._savers):  # All are saved before any is closed.
            saver.finish()
        self._gate.run(self._release)
        if self._parent is not None:
            return
        signals.forget(session)
        if writer is not None:
            writer.stop()
            session.writer = None

    def refresh(self) -> None:
        """Take up what others have committed. A handle opened at a `version` stays there."""
        self._require_open()
        self._gate.run(self._session.refresh)

    @reading
    def table(self, name: str, *, capacity: int | None = None) -> "Store":
        """Another table of this store, sharing the writer and the cache.

        `capacity` is as in `diskreplay.open`. Closing the result leaves this handle open.
        """
        self._require_open()
        root = self._parent or self
        other = Store(self._session, _options.label("table", name), root)
        other._start(None if capacity is None else _options.whole("capacity", capacity, 1))
        root._others.add(other)
        return other

    def episodes(self) -> dict[str, Array]:
        """A row for each live episode, oldest first.

        The keys are `id`, `length` (live steps), `return` (of all its steps, evicted ones too),
        `finished` and `meta`.
        """
        return self._read(queries.episodes)

    def episode(self, id: int, columns: Iterable[str] | None = None) -> dict[str, Any]:
        """An episode's live steps as they were given, with `next_obs` if all of it is known."""
        episode_id, names = _options.whole("id", id, -(2**60)), column_names(columns)
        return self._read(queries.episode, episode_id, names)

    def delete_episodes(self, ids: Any) -> None:
        """Flush, and delete these live episodes in one commit: all of them, or none."""
        self._require_open()
        chosen = _options.id_array("ids", ids)
        changes.delete_episodes(self._table, lambda _: chosen)

    def resize(self, capacity: int | None) -> None:
        """Flush, and change the capacity in one commit. None removes the limit."""
        self._require_open()
        steps = None if capacity is None else _options.whole("capacity", capacity, 1)
        changes.resize(self._table, steps)

    def tag(self, name: str) -> int:
        """Flush, and name the newest version for `open(version=name)`. Returns its number."""
        self._require_open()
        return changes.tag(self._session, _options.label("tag", name))

    def untag(self, name: str) -> None:
        """Remove a tag."""
        self._require_open()
        changes.untag(self._session, _options.label("tag", name))

    def stats(self) -> dict[str, Any]:
        """Counts, bytes raw and on disk, cache use and timings, as a JSON dict."""
        return self._read(queries.stats)

    @property
    def path(self) -> str:
        """Where the store is."""
        return self._session.backend.location

    @property
    def version(self) -> int:
        """The number of the newest commit that this handle has taken up."""
        return self._index().version

    @property
    def capacity(self) -> int | None:
        """The most steps that the table keeps."""
        self._index()
        return self._table.capacity

    @property
    def schema(self) -> dict[str, Any]:
        """Each column's `dtype` and `shape` a step, nested as given; empty before the first add."""
        self._index()
        return {} if self._table.schema is None else column_specs(self._table.schema)

    @property
    def tables(self) -> list[str]:
        """The names of the store's tables."""
        return sorted(name for name, state in self._index().tables.items() if state.exists)

    @property
    def tags(self) -> dict[str, int]:
        """Each tag's version."""
        return {name: tag.version for name, tag in self._index().tags.items()}

    @property
    def environment(self) -> dict[str, Any]:
        """The `id`, `observation_space` and `action_space` that were recorded, as JSON; or {}."""
        found = self._index().attributes.get(ENVIRONMENT + self._table.name)
        return copy.deepcopy(found) if isinstance(found, dict) else {}

    def __len__(self) -> int:
        self._require_open()
        if self._index().table(self._table.name).holds_items:
            return self._read(Table.sync).live
        return self._gate.run(self._table.live_steps)

    def __bool__(self) -> bool:
        """True even when empty, so that `if store:` does not skip the first add."""
        return True

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        mode = (
            "closed" if self._closed else "reading" if self._session.writer is None else "writing"
        )
        return f"<diskreplay.Store {self.path!r}, table {self._table.name!r}, {mode}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        session = self._session
        return reader_at, (session.backend, session.log.index, session.settings, self._table.name)

    def _parts(self, name: str) -> tuple[Table, Intake]:
        """A table and its way in, of which all handles of a session share one."""
        if name not in self._opened:
            table = Table(self._session, name)
            self._opened.setdefault(name, (table, Intake(table)))
        return self._opened[name]

    def _start(self, capacity: int | None) -> None:
        """Check what the table was opened with, and load a reader's catalog."""
        session, name = self._session, self._table.name
        if capacity is not None:
            self._table.ask_capacity(capacity)
        if session.writer is None:
            tables = self.tables
            if name not in tables and name != DEFAULT_TABLE and session.settings.follow is None:
                raise UnknownError(
                    f"{self.path} has no table {name!r}. Its tables are: {_options.listed(tables)}."
                )
            self._table.sync()

    def _index(self) -> Index:
        session = self._session
        return session.log.index if self._closed else self._gate.run(session.current_index)

    def _read(self, query: Callable[..., T], *arguments: Any) -> T:
        """Call `query` with the table, as a read."""
        self._require_open()
        return self._session.read(query, self._table, *arguments)

    def _keep_saved(self, saver: Saver) -> None:
        """Have these priorities saved on a signal, and closed with this handle."""
        self._session.savers.add(saver)
        self._savers.add(saver)

    def _release(self) -> None:
        session = self._session
        for saver in list(self._savers):
            saver.close()
        if self._parent is not None:
            self._closed = True
            return
        if (writer := session.writer) is not None:
            writer.flush()  # What other threads have added meanwhile.
        session.closed = True
        if writer is not None:
            writer.flush()  # What a signal handler has added during that flush.
        for handle in (*self._others, self):
            handle._closed = True
        session.files.close()
        for table, _ in self._opened.values():
            table.release()

    def _require_open(self) -> None:
        if self._closed or self._session.closed:
            raise UsageError(f"This handle on {self.path} is closed. Open the store again.")

    def _writing(self) -> Intake:
        if self._closed or self._session.writer is None:
            self._require_open()
            self._session.require_writer()
        return self._intake


def reader_at(backend: Backend, index: Index, settings: Settings, table: str) -> Store:
    """A copy of a handle that was at this index."""
    session = Session(backend, index, settings)
    session.become_copy()
    return Store(session, table)


def require_store(store: object) -> None:
    """Raise unless a user's `store` argument is a handle."""
    _options.instance("store", store, Store, "what diskreplay.open returns")
