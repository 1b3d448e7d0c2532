"""The open store behind one RLlib-style buffer, and the base class of all those buffers."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from diskreplay._runtime import lifecycle
from diskreplay._runtime.locks import SignalSafeLock, at_safe_point
from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay.errors import OtherRunError, WrongTypeError
from diskreplay.rllib.arguments import ATTRIBUTE, Arguments, with_arguments
from diskreplay.sampling.randomness import Randomness
from diskreplay.storage import names, state_tags, training_runs
from diskreplay.storage.index import Index
from diskreplay.storage.locations import Location
from diskreplay.store import backing_store
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.handle import Handle
from diskreplay.store.live_buffers import Membership
from diskreplay.store.store import DEFAULT_TABLE, handle_of

# The options of `diskreplay.open` that these buffers pass on.
_OPEN_OPTIONS = (
    "cache",
    "capacity_check",
    "flush_every",
    "flush_on",
    "follow",
    "grace",
    "storage_options",
)
# This process's stores that have a user's path.
_lasting_stores: weakref.WeakSet["RllibStore"] = weakref.WeakSet()


class RllibStore:
    """The store of one buffer. A multi-agent buffer keeps the tables of all its policies in it.

    Attributes:
        store: The open store, and `handle` is its `Handle`.
        folder: The store's temporary folder, or None if the user gave a path.
        arguments: The buffer's arguments, such as `capacity`, as the store recorded them when it
            was created.
        randomness: The one random generator of all the buffer's policies.
        before_flush: By table name, a call that commits the table's postponed deletions.
        episodes_lock: Held while a segmentation buffer adds, reads or deletes, since each of those
            makes several calls of the store. `set_state` loads without it. Lock order: take it
            before the store's locks.
    """

    def __init__(
        self,
        path: Location | None,
        seed: int | None,
        class_name: str,
        arguments: Arguments,
        open_options: Mapping[str, Any],
    ) -> None:
        """Open or create the store. Raises if it was made for another class or other arguments."""
        backing_store.refuse_unknown_options(class_name, open_options, _OPEN_OPTIONS)
        self.randomness = Randomness.from_seed(seed)
        self.folder: TemporaryFolder | None = None
        self.before_flush: dict[str, Callable[[], None]] = {}
        self.episodes_lock = SignalSafeLock()
        if path is None:
            self.folder = TemporaryFolder()
            # No other handle reads this store, so neither timed flushes nor a grace period help.
            self.store = backing_store.open_temporary(
                self.folder, self, {"flush_every": None, **open_options}, has_grace_period=False
            )
        else:
            # Opening the same path is how these buffers say that they share a store.
            self.store = backing_store.open_at(path, open_options, is_shared=True)
            # An earlier buffer that was dropped without `close` may still hold unflushed steps.
            for earlier in list(_lasting_stores):
                if earlier.store.path == self.store.path and earlier.handle.is_writing:
                    earlier.flush()
            _lasting_stores.add(self)
        self.handle: Handle = handle_of(self.store)
        self._writer = self.handle.require_writer()
        self._membership = Membership(self.handle)
        # Whether `before_add` has yet to list this buffer in the store's training run. No other
        # buffer uses a temporary store, so that needs no run.
        self._must_join_run = self.folder is None
        try:
            # The same commit drops the tags of snapshots whose process was killed.
            index = self._writer.commit(
                lambda index: state_tags.without_orphans(
                    with_arguments(index, self.store.path, class_name, arguments)
                )
            )
        except BaseException:
            self.store.close()
            raise
        self.arguments: Mapping[str, Any] = index.attributes[ATTRIBUTE]

    def before_add(self) -> None:
        """At the first add, record in the index that this buffer is adding to the store.

        Other buffers then refuse `set_state`, which would remove this buffer's items.
        """
        if self._must_join_run:
            self.handle.require_writer()
            self._membership.join(_with_shared_run)
            self._membership.leave_when_dropped(self)
            self._must_join_run = False

    def before_set_state(self) -> Callable[[Index], None]:
        """Flush, and raise if another buffer is adding to the store.

        Returns that check, for the caller to repeat on the index that its commit builds on.
        """
        self.flush()
        # If a buffer's process cannot be seen, as on another host, wait to see whether it commits.
        self._membership.find_active_members(should_wait=lambda _: True)

        def refuse_other_adders(index: Index) -> None:
            processes = self._membership.live_processes(index)
            if processes:
                raise OtherRunError(
                    f"Another buffer ({processes[0]}) is adding to {self.store.path}, and "
                    "set_state would cut its items. Nothing was changed. Load the state into a "
                    "buffer with a path of its own, or close the other buffer first."
                )

        refuse_other_adders(self.handle.log.index)
        return refuse_other_adders

    def flush_at_exit(self) -> None:
        """After an add: have `flush` run at exit, since it does more than the writer's own."""
        if self.folder is None:
            lifecycle.call_at_exit(self.flush)

    def flush(self) -> None:
        """See other handles' commits, commit all that is pending, and save the priorities."""
        if self._is_in_a_call():
            # A signal handler can only save. Deletions and unused ids wait for a later flush.
            self.handle.save_all()
            return
        self.store.refresh()
        if not self.handle.is_writing:
            return
        for commit_deletions in list(self.before_flush.values()):
            commit_deletions()
        self.handle.read_lock.run(self._flush_and_give_back_ids)
        self.handle.save_all()

    def freeze(self) -> FrozenStore:
        """Flush, and return a snapshot of the store."""
        self.flush()
        return FrozenStore(self.store, self.folder)

    def close(self) -> None:
        """Flush and close. A temporary store is not flushed, and goes with its last snapshot."""
        if self._is_in_a_call():  # The call that a signal handler interrupted must end first.
            self.flush()
            at_safe_point(self.close)
            return
        if self.handle.is_writing:
            if self.folder is None:
                self.flush()
            else:
                self._writer.abandon()
        self.store.close()
        self.folder = None

    def _flush_and_give_back_ids(self) -> None:
        """Flush, and return the unused episode ids, so that the next item's index leaves no gap.

        The caller holds the read lock. That keeps adds out, because these buffers' adds take it.
        """
        self._writer.flush()
        for table in self._writer.pending.appenders:
            self._writer.give_back_episode_ids(table)
        lifecycle.cancel_at_exit(self.flush)

    def _is_in_a_call(self) -> bool:
        """Return whether this is a signal handler that interrupted a call of the buffer."""
        return self.handle.is_in_a_call() or self.episodes_lock.is_entered_here()


def _with_shared_run(index: Index) -> tuple[Index, training_runs.TrainingRun]:
    """Return the index and the run to join: the store's own, or else a new one that is shared."""
    run = training_runs.run_of(index, DEFAULT_TABLE)
    return index, run or training_runs.TrainingRun(names.unique(), is_shared=True, members={})


class StoreBackedBuffer:
    """The base of all buffers here, with what RLlib's lack: a path, `flush` and `close`."""

    _rllib_store: RllibStore
    # False in one policy's buffer: only the multi-agent buffer around it closes the store.
    _owns_store = True

    @property
    def _lock(self) -> SignalSafeLock:
        """The lock that `@reading` methods hold."""
        return self._rllib_store.handle.read_lock

    @property
    def path(self) -> str:
        """The store's folder."""
        return self._rllib_store.store.path

    def flush(self) -> None:
        """On return, all that was added survives a power loss, and other handles can see it."""
        self._rllib_store.flush()

    def close(self) -> None:
        """Flush and close. A temporary folder is removed."""
        if self._owns_store:
            self._rllib_store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise WrongTypeError(
            f"A {type(self).__name__} cannot be pickled. Pickle its get_state(), or open its path."
        )
