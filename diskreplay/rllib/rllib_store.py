"""The store behind a buffer: its folder, the arguments that it was made with, and its counters."""

import multiprocessing.util
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from diskreplay._runtime import lifecycle
from diskreplay._runtime.locks import SignalSafeLock, at_safe_point
from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay._util import validation
from diskreplay.errors import OtherRunError, WrongTypeError
from diskreplay.rllib.arguments import ATTRIBUTE, Arguments, with_arguments
from diskreplay.sampling.randomness import Randomness
from diskreplay.storage import names, state_tags, training_runs
from diskreplay.storage.index import Index
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.live_buffers import Membership
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, handle_of

_FOLLOW_SECONDS = 1.0
_OPEN_OPTIONS = (
    "cache",
    "capacity_check",
    "flush_every",
    "flush_on",
    "follow",
    "grace",
    "storage_options",
)
_homes: weakref.WeakSet["RllibStore"] = weakref.WeakSet()


class RllibStore:
    """An open store, which all the policies of a buffer share."""

    def __init__(
        self,
        path: Location | None,
        seed: int | None,
        kind: str,
        arguments: Arguments,
        open_options: Mapping[str, Any],
    ) -> None:
        if unknown := [name for name in open_options if name not in _OPEN_OPTIONS]:
            raise WrongTypeError(
                f"{kind} has no argument {validation.listed(unknown)}. Of diskreplay.open's, it "
                f"takes {validation.listed(_OPEN_OPTIONS)}."
            )
        self.randomness = Randomness.from_seed(seed)
        self.folder = TemporaryFolder() if path is None else None
        self.before_flush: dict[str, Callable[[], None]] = {}
        # For buffers of episodes, whose calls each make several calls of the store. It comes first.
        self.episodes_gate = SignalSafeLock()
        if self.folder is None:
            self.store = open_store(path or "", "a", **{"follow": _FOLLOW_SECONDS, **open_options})
            # A buffer that was dropped without `close` may still hold steps.
            for earlier in list(_homes):
                if earlier.store.path == self.store.path and earlier.is_writing:
                    earlier.flush()
            _homes.add(self)
        else:
            unsaved: dict[str, Any] = {"flush_every": None, "flush_on": ()}
            self.store = open_store(self.folder.path, "a", **{**unsaved, **open_options})
        self.handle = handle_of(self.store)
        self.session, self.store_reader = self.handle.session, self.handle.store_reader
        self._writer = self.session.require_writer()
        # It joins at its first add. Naming one path is how handles say that they share.
        self._membership = Membership(self.handle)
        self._has_to_join = self.folder is None
        if self.folder is not None:
            multiprocessing.util.Finalize(self, self._writer.abandon, exitpriority=200)
            if self._writer.upkeep is not None:
                self._writer.upkeep.grace = 0  # Nobody else reads this store.
        try:
            index = self._writer.commit(
                lambda index: state_tags.without_orphans(
                    with_arguments(index, self.store.path, kind, arguments)
                )
            )
        except BaseException:
            self.store.close()
            raise
        self.options: Mapping[str, Any] = index.attributes[ATTRIBUTE]

    @property
    def is_writing(self) -> bool:
        """False once it is closed, and in a forked child."""
        return self.session.writer is not None

    def counter(self, name: str) -> int:
        """A counter over all handles and runs."""
        writer = self.session.writer
        # Atomic (see _runtime/atomic.py), so that no flush comes between the two.
        pending, index = writer and writer.pending, self.store_reader.log.index
        return pending.counter(name, index) if pending else index.counters.get(name, 0)

    def count(self, more: Mapping[str, int]) -> None:
        """Add to counters, in the commit of the steps so far."""
        if (writer := self.session.writer) is not None:
            writer.count(more)

    def before_add(self) -> None:
        """Make this handle known to those that might otherwise replace its items by a state."""
        if self._has_to_join:
            self.session.require_writer()
            self._membership.join(_with_shared_run)
            self._membership.leave_when_dropped(self)
            self._has_to_join = False

    def before_replacing(self) -> Callable[[Index], None]:
        """Flush this process's handles. Returns a check that no other one is adding."""
        self.flush()
        self._membership.find_active_members(should_wait=lambda _: True)

        def check(index: Index) -> None:
            if live := self._membership.live_processes(index):
                raise OtherRunError(
                    f"Another buffer ({live[0]}) is adding to {self.store.path}, and set_state "
                    "would cut its items. Nothing was changed. Load the state into a buffer with "
                    "a path of its own, or close the other buffer first."
                )

        check(self.store_reader.log.index)
        return check

    def flush_at_exit(self) -> None:
        """After an add: a store that outlives the process needs more than its writer's flush."""
        if self.folder is None:
            lifecycle.call_at_exit(self.flush)

    def flush(self) -> None:
        """Commit, save, and see what other handles have committed."""
        if self._is_in_a_call():  # The tidying must wait for another flush.
            self.session.save_all()
            return
        self.store.refresh()
        if self.session.writer is None:
            return
        for action in list(self.before_flush.values()):
            action()
        self.store_reader.lock.run(self._flush_and_give_back_ids)
        self.session.save_all()

    def frozen(self) -> FrozenStore:
        """Flush, and keep the store as it is now."""
        self.flush()
        return FrozenStore(self.store, self.folder)

    def close(self) -> None:
        """Flush and close; or give up a temporary store."""
        if self._is_in_a_call():
            self.flush()
            at_safe_point(self.close)
            return
        if self.is_writing:
            if self.folder is None:
                self.flush()
            else:
                self._writer.abandon()
        self.store.close()
        self.folder = None

    def _flush_and_give_back_ids(self) -> None:
        """With the gate, which a buffer's adds hold too."""
        self._writer.flush()
        for table in self._writer.pending.appenders:
            self._writer.give_back_episode_ids(table)
        lifecycle.cancel_at_exit(self.flush)

    def _is_in_a_call(self) -> bool:
        """Whether a signal handler has interrupted a call of the buffer."""
        return self.session.is_in_a_call() or self.episodes_gate.is_held_here()


def _with_shared_run(index: Index) -> tuple[Index, training_runs.TrainingRun]:
    return index, training_runs.run_of(index, DEFAULT_TABLE) or training_runs.TrainingRun(
        names.unique(), True, {}
    )


class OnDisk:
    """What every buffer has because it lives in a store."""

    _home: RllibStore
    # The buffer of one policy leaves the store to the buffer of all.
    _owns_home = True

    @property
    def _lock(self) -> SignalSafeLock:
        return self._home.store_reader.lock

    @property
    def path(self) -> str:
        """The store's folder."""
        return self._home.store.path

    def flush(self) -> None:
        """On return, all that was added survives a power loss, and other handles can see it."""
        self._home.flush()

    def close(self) -> None:
        """Flush and close. A temporary folder is removed."""
        if self._owns_home:
            self._home.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise WrongTypeError(
            f"A {type(self).__name__} cannot be pickled. Pickle its get_state(), or open its path."
        )
