"""`Store`, the public class. Its methods check their arguments, and delegate the work.

The rest of the library calls `handle_of(store)`, and works with the `Handle` behind the store.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UnknownError, UsageError, WrongTypeError
from diskreplay.read.column_selection import column_names
from diskreplay.segment.frames.options import Codecs, Lossy, checked_codecs
from diskreplay.segment.paths import shown_path
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.store import attrs, edits, queries, update_meta
from diskreplay.store.add_column import add_column
from diskreplay.store.handle import DEFAULT_TABLE, Handle
from diskreplay.store.session import OpenOptions, Session

__all__ = [
    "DEFAULT_TABLE",
    "ENVIRONMENT",
    "Store",
    "handle_of",
    "open_table",
    "pinned_reader",
    "reader_at",
]

# The index attribute `ENVIRONMENT + table` describes the environment that the table recorded.
ENVIRONMENT = "environment/"


class Store:
    """One table of an opened store; `diskreplay.open` makes it.

    It is safe to share between threads, to fork and to pickle. A copy reads what was committed
    when it was made, and never commits this handle's buffer.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def add_episode(self, columns: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> int:
        """Add one whole, finished episode, and return its id.

        `obs` has T+1 rows, or T rows with or without `next_obs`; every other column has T.
        `meta` is a JSON dict. The episode is committed whole or not at all.
        """
        return self._handle.writer().add_episode(columns, meta)

    def add(self, columns: Mapping[str, Any], stream: int | str = 0) -> Array:
        """Add rows in time order, with `terminateds` or `truncateds`, and return their step ids.

        A flag finishes an episode. A `next_obs` that is not the next row's `obs` leaves it
        unfinished and starts another. This handle's next rows on `stream` continue an open tail.
        """
        return self._handle.writer().add(columns, stream)

    def add_step(self, row: Mapping[str, Any], stream: int | str = 0) -> int:
        """Like `add` for one step, without the leading axis. Returns the step's id."""
        return self._handle.writer().add_step(row, stream)

    def add_vector_step(self, columns: Mapping[str, Any], skip: Any = None) -> Array:
        """Add one step of N environments: row i continues stream i, unless `skip[i]`.

        Returns each row's step id, with -1 for a skipped row.
        """
        return self._handle.writer().add_vector_step(columns, skip)

    def end_episode(self, stream: int | str = 0) -> None:
        """Finish the stream's open episode, as after a manual reset. Its flags stay as given."""
        self._handle.writer().end_episode(stream)

    def begin_episode(self, meta: Mapping[str, Any], stream: int | str = 0) -> None:
        """Like `end_episode`, and the stream's next episode gets this JSON dict as its `meta`."""
        validation.instance("meta", meta, Mapping, 'a dict such as {"task": "push"}')
        self._handle.writer().end_episode(stream, meta)

    def flush(self) -> None:
        """On return, all that was added survives a power loss, and other processes can see it.

        It may be called from a signal handler, whatever call that interrupts.
        """
        handle = self._handle
        handle.require_open()
        if handle.session.writer is not None:
            table_writer = handle.writer()
            table_writer.writer.flush()
            table_writer.estimate_again()  # Repeats the capacity check, with the stored sizes.

    def close(self) -> None:
        """Flush, and close this handle's samplers and tables. If that fails, it stays open."""
        self._handle.close()

    def refresh(self) -> None:
        """Move to the newest version. A handle opened at a `version` stays there."""
        self._handle.require_open()
        self._handle.store_reader.lock.run(self._handle.store_reader.refresh)
        if (writer := self._handle.session.writer) is not None:
            writer.rebase()

    def table(
        self, name: str, *, capacity: int | None = None, codecs: Codecs | None = None
    ) -> "Store":
        """Another table of this store, sharing the writer and the cache.

        `capacity` and `codecs` are as in `open`. Closing the result leaves this handle open.
        """
        self._handle.require_open()
        other = self._handle.other(validation.label("table", name))
        if capacity is not None:
            capacity = validation.whole("capacity", capacity, 1)
        return open_table(other, capacity, checked_codecs(codecs))

    def episodes(self) -> dict[str, Array]:
        """A row for each live episode, oldest first.

        The keys are `id`, `length` (live steps), `return` (of all its steps, evicted ones too),
        `finished`, `meta`, and `evicted`: the steps that it has lost from its start. `return` is
        the sum of `rewards`, and NaN if the table has a column such as `reward` in their place.
        """
        return self._handle.read(queries.episodes)

    def episode(self, id: int, columns: Iterable[str] | None = None) -> dict[str, Any]:
        """An episode's live steps as they were given, with `next_obs` if all of it is known.

        `columns` may name parts, such as "obs/state".
        """
        episode_id, names = validation.whole("id", id, -(2**60)), column_names(columns)
        return self._handle.read(queries.episode, episode_id, names)

    def delete_episodes(self, ids: Any) -> None:
        """Flush, and delete these live episodes in one commit: all of them, or none."""
        self._handle.require_open()
        episode_ids = validation.id_array("ids", ids)
        edits.delete_episodes(self._handle, lambda _: episode_ids)

    def add_column(
        self,
        name: str,
        compute: Callable[[dict[str, Any]], Any],
        *,
        columns: Iterable[str] | None = None,
        replace: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        """Flush, and give every live step a value in one commit. No other column is written.

        It raises, and changes nothing, if another handle adds steps meanwhile. Later adds need the
        column too.

        Args:
            name: Such as "embedding", or a part such as "obs/embedding".
            compute: Gets each episode as `episode` gives it, and returns an array with a row for
                each step, or a dict of them. For a part of `obs`, one more row is for the final
                observation, if that is stored.
            columns: What to read of each episode. By default, all.
            replace: The column is there already. For `rewards`, returns change with it.
            progress: Called with the number of steps that were just computed. By default, a
                terminal shows a bar.
        """
        self._handle.require_open()
        if not callable(compute):
            raise WrongTypeError(f"compute must be a function of an episode, got {compute!r:.80}.")
        name, replace = validation.label("name", name), validation.flag("replace", replace)
        add_column(self._handle, name, compute, column_names(columns), progress, replace=replace)

    def update_meta(
        self, ids: Any, entries: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        """Flush, and merge a JSON dict into these live episodes' `meta`, in one commit.

        Its keys replace those there. A list has a dict for each id.
        """
        self._handle.require_open()
        episode_ids = validation.id_array("ids", [ids] if np.ndim(ids) == 0 else ids)
        update_meta.update_meta(self._handle, update_meta.checked_labels(episode_ids, entries))

    def update_attrs(self, entries: Mapping[str, Any]) -> None:
        """Flush, and merge a JSON dict into `attrs` in one commit. Its keys replace those there."""
        self._handle.require_open()
        edits.update_attrs(self._handle, attrs.checked(entries))

    def resize(self, capacity: int | None) -> None:
        """Flush, and change the capacity in one commit. None removes the limit."""
        self._handle.require_open()
        if capacity is not None:
            capacity = validation.whole("capacity", capacity, 1)
        edits.resize(self._handle, capacity)

    def tag(self, name: str, *, replace: bool = False, tables: Iterable[str] | None = None) -> int:
        """Flush, and name the newest version for `open(version=name)`. Returns its number.

        With `replace`, a tag of that name is moved. `tables` are those that `restore` will take
        back: by default this one, and any other that this handle has added steps to.
        """
        self._handle.require_open()
        name, replace = validation.label("tag", name), validation.flag("replace", replace)
        return edits.tag(self._handle, name, _table_names(tables), may_move=replace)

    def restore(self, tag: str, *, tables: Iterable[str] | None = None) -> int:
        """Flush, and make tables hold what they held at a tag. Returns the new version.

        By default those are the `tagged_tables`, this one, and any other that this handle has
        changed. So another run's table stays as it is. Columns, meta, attrs and capacities go back
        too. The version until now gets the tag "before-restore", and restoring that undoes this.
        """
        self._handle.require_open()
        return edits.restore(self._handle, validation.label("tag", tag), _table_names(tables))

    def tagged_tables(self, tag: str) -> list[str]:
        """The tables that a tag was made for. See `tag`."""
        self._handle.require_open()
        return edits.tagged_tables(self._handle, validation.label("tag", tag))

    def untag(self, name: str) -> None:
        """Remove a tag."""
        self._handle.require_open()
        edits.untag(self._handle.session, validation.label("tag", name))

    def stats(self) -> dict[str, Any]:
        """Counts, bytes raw and on disk, cache use and timings, as a JSON dict."""
        return self._handle.read(queries.stats, self._handle)

    @property
    def path(self) -> str:
        """Where the store is."""
        return self._handle.location

    @property
    def version(self) -> int:
        """The number of the newest commit that this handle has seen."""
        return self._handle.index.version

    @property
    def capacity(self) -> int | None:
        """The most steps that the table keeps."""
        state = self._handle.index.table(self._handle.name)
        return state.capacity if state.exists else self._handle.capacity

    @property
    def schema(self) -> dict[str, Any]:
        """Each column's `dtype` and `shape` a step, nested as given; empty before the first add."""
        return queries.column_specs(schema) if (schema := self._handle.schema) else {}

    @property
    def codecs(self) -> dict[str, Lossy]:
        """The codec of each lossy column, by its path; empty before the first add."""
        if (schema := self._handle.schema) is None:
            return {}
        return {
            shown_path(schema.columns[path].keys): codec.options
            for path, codec in schema.lossy.items()
        }

    @property
    def tables(self) -> list[str]:
        """The names of the store's tables."""
        return sorted(name for name, state in self._handle.index.tables.items() if state.exists)

    @property
    def tags(self) -> dict[str, int]:
        """Each tag's version."""
        return {name: tag.version for name, tag in self._handle.index.tags.items()}

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the table's own JSON, such as its licence, frame rate or reference scores."""
        return attrs.of(self._handle.index, self._handle.name)

    @property
    def environment(self) -> dict[str, Any]:
        """The `id`, `observation_space` and `action_space` that were recorded, as JSON; or {}."""
        recorded = self._handle.index.attributes.get(ENVIRONMENT + self._handle.name)
        return copy.deepcopy(recorded) if isinstance(recorded, dict) else {}

    def __len__(self) -> int:
        self._handle.require_open()
        if self._handle.index.table(self._handle.name).holds_items:
            # For items, `live_count` would give their total cost and not their steps.
            return int(self._handle.read(lambda steps: steps.count))
        return self._handle.reader.live_count()

    def __bool__(self) -> bool:
        """True even when empty, so that `if store:` does not skip the first add."""
        return True

    def __enter__(self) -> Self:
        self._handle.require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        handle = self._handle
        open_mode = "writing" if handle.session.writer else "reading"
        mode = "closed" if handle.is_closed else open_mode
        return f"<diskreplay.Store {self.path!r}, table {handle.name!r}, {mode}>"

    def __reduce__(self) -> tuple[Any, ...]:
        handle, log = self._handle, self._handle.log
        handle.require_open()
        return reader_at, (log.backend, log.index, handle.session.settings, handle.name)


def _table_names(tables: Iterable[str] | None) -> list[str] | None:
    """Check the `tables` argument of `tag` and `restore`."""
    if tables is None:
        return None
    names = validation.name_list("tables", tables)
    if not names:
        raise UsageError("tables is empty. Name at least one, or leave it out.")
    return [validation.label("table", name) for name in names]


def handle_of(store: object) -> Handle:
    """Return the `Handle` behind a user's `store` argument. Raises if that is no `Store`."""
    if not isinstance(store, Store):
        raise WrongTypeError(f"store must be what diskreplay.open returns, got {store!r:.80}.")
    return store._handle  # noqa: SLF001


def open_table(handle: Handle, capacity: int | None, codecs: Codecs) -> Store:
    """Return the `Store` for a new handle, after applying the requested capacity and codecs.

    If the handle only reads, this also checks that the table exists, and loads its catalog.
    """
    store, name = Store(handle), handle.name
    if codecs:
        handle.ask_codecs(codecs)
    if capacity is not None:
        handle.ask_capacity(capacity)
    if handle.session.writer is None:
        tables = store.tables
        if name not in tables and name != DEFAULT_TABLE and handle.store_reader.follow is None:
            raise UnknownError(
                f"{store.path} has no table {name!r}. Its tables are: {validation.listed(tables)}."
            )
        handle.read(lambda steps: None)
    return store


def reader_at(backend: Backend, index: Index, settings: OpenOptions, table: str) -> Store:
    """Return a read-only `Store` on `table` at `index`. Unpickling a `Store` calls this."""
    session = Session(Log(backend, index), settings)
    session.become_copy()
    return Store(Handle(session, table))


def pinned_reader(backend: Backend, index: Index, cache_bytes: int, table: str) -> Store:
    """Return a read-only `Store` on `table` that stays at `index`, as for a remote task."""
    options = OpenOptions(cache_bytes, capacity_check="off", follow=None, pinned=True)
    return reader_at(backend, index, options, table)
