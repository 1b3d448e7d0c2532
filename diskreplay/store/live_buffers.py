"""Which buffers are adding to a table, found without a lock that a kill could leave behind.

| The other buffer's process | It counts as adding |
|---|---|
| Is this one | While it is open. But between its calls, one model gives way to another. |
| Is on this host | While that process runs, and has not closed the buffer |
| Is elsewhere | If it commits again within twice the usual time between commits |

The last row can miss a run that pauses. That run is then fenced off: its commits go to another
table, and its buffer refuses to go on. So no step's safety rests on a clock.
"""

import gc
import hashlib
import os
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial

from diskreplay._runtime import lifecycle, processes, threads
from diskreplay.errors import SetAsideError, StoreNotFoundError, reading_index
from diskreplay.storage import garbage_collection, state_tags, training_runs
from diskreplay.storage.commit import commit_cleanup
from diskreplay.storage.index import Index
from diskreplay.storage.training_runs import RunMember, TrainingRun
from diskreplay.store.handle import Handle

_SILENT_SECONDS = 10.0
_POLL_SECONDS = 0.2
# Every commit repeats the list, and members that are killed on other hosts never leave it.
_MOST_MEMBERS = 64

# This process's members, by their writers' ids.
_members_here: dict[str, "Membership"] = {}


class Membership:
    """One handle's part in the run of a table, from `join` until the handle is closed.

    If it `may_replace` members in this process, that is only those whose `is_busy` says no.
    """

    def __init__(
        self,
        handle: Handle,
        is_busy: Callable[[], bool] = lambda: True,
        *,
        may_replace: bool = False,
    ) -> None:
        self.is_busy, self._may_replace = is_busy, may_replace
        self._handle, self._writer = handle, handle.session.require_writer()
        self._process, self._pid = processes.own_name(), os.getpid()
        self._path_digest = hashlib.sha256(ascii(handle.location).encode()).hexdigest()[:12]
        # The members on other hosts that `look` has seen commit.
        self._heard: set[str] = set()

    def find_active_members(self, *, should_wait: Callable[[Index], bool]) -> None:
        """Flush this process's other buffers on the table, and move to the newest version.

        If it `listens` at that version, wait until a member on another host commits, or all have
        been silent for long enough. That takes no time once they have been dead for some seconds.
        """
        flush_members_at(self._handle.location)
        self._writer.refresh()
        self._heard = set()
        others = self._others(self._writer.log.index)
        if any(w in _members_here and self._is_adding(w, m) for w, m in others.items()):
            gc.collect()  # A buffer that was dropped leaves only when it is collected.
        index = self._writer.log.index
        if (unseen := self.unseen_members(index)) and should_wait(index):
            with reading_index(self._handle.location):
                self._heard = self._listen_to(unseen)

    def live_processes(self, index: Index) -> list[str]:
        """For a message: the processes in which other buffers are known to be adding."""
        return [
            f"process {member.process.split('-')[1]}"
            if self._is_running(member)
            else "a process on another host"
            for writer, member in self._others(index).items()
            if self._is_adding(writer, member)
        ]

    def unseen_members(self, index: Index) -> dict[str, RunMember]:
        """Those whose processes cannot be seen from here."""
        return {w: m for w, m in self._others(index).items() if self._is_running(m) is None}

    def join(self, change: Callable[[Index], tuple[Index, TrainingRun]]) -> Index:
        """Commit `change`, which may refuse, and become a member of the run that it returns."""
        table, own_id = self._handle.name, self._writer.id

        def joined(index: Index) -> Index:
            index, run = change(index)
            kept = [(w, m) for w, m in run.members.items() if self._is_running(m) is not False]
            own = own_id, RunMember(self._process, self._path_digest, index.version + 1)
            members = dict([*kept, own][-_MOST_MEMBERS:])
            replaced = [
                m.process for w, m in self.unseen_members(index).items() if w not in run.members
            ]
            index = state_tags.without_orphans(index, replaced)
            return training_runs.with_run(index, table, run._replace(members=members))

        index = self._writer.commit(joined)
        _members_here[own_id] = self
        self._handle.keep_saved(self)
        lifecycle.call_at_exit(self.leave)
        return index

    def refresh_other_buffers(self) -> None:
        """Move this process's other buffers on the store to the newest version, and so its run."""
        store_id = self._handle.index.store_id
        for other in list(_members_here.values()):
            if other is not self and other.is_at(self._handle.location, store_id):
                other.flush_steps()

    def leave_when_dropped(self, buffer: object) -> None:
        """Leave once nothing refers to `buffer` any more."""

        def leave() -> None:
            # A flush is safe anywhere on the main thread. Another may be one that it waits for.
            if threads.is_main():
                self.leave()
            else:
                threads.start(self.leave)

        weakref.finalize(buffer, leave).atexit = False

    def leave(self) -> None:
        """Flush, and let other runs have the table."""
        if self.flush_steps():
            self.close()

    def flush_steps(self) -> bool:
        """Flush for a buffer that may have no caller left. False if the writer must retry."""
        try:
            self._writer.refresh()  # Or a flush would write into a folder that the user removed.
            self._handle.session.save_all()
        except StoreNotFoundError:
            return True
        except (SetAsideError, OSError) as error:
            lifecycle.log.warning("%s", error)
            return isinstance(error, SetAsideError)
        return True

    def is_at(self, location: str, store_id: str | None = None) -> bool:
        """Whether this is its store. The id tells it from a later one at that path."""
        own_id = self._writer.log.index.store_id
        return self._handle.location == location and store_id in (None, own_id)

    # The handle calls the next three, as it does for a sampler's priorities.

    def flush(self) -> None:
        """It has nothing to save."""

    def finish(self) -> None:
        """It has nothing to tidy."""

    def close(self) -> None:
        """Leave the run."""
        is_own = self._pid == os.getpid()  # A forked child is no member.
        if _members_here.pop(self._writer.id, None) is not None and is_own:
            lifecycle.cancel_at_exit(self.leave)
            change = partial(
                training_runs.without_member, table=self._handle.name, writer=self._writer.id
            )
            backend = self._writer.log.backend
            threads.uninterrupted(partial(commit_cleanup, backend, change, "The note of a buffer"))

    def _others(self, index: Index) -> dict[str, RunMember]:
        run = training_runs.run_of(index, self._handle.name)
        return {w: m for w, m in run.members.items() if w != self._writer.id} if run else {}

    def _is_running(self, member: RunMember) -> bool | None:
        is_running = processes.is_running(member.process)
        # Under another path, it may add to this store, or to the folder that this was copied from.
        return None if is_running and member.path_digest != self._path_digest else is_running

    def _is_adding(self, writer: str, member: RunMember) -> bool:
        is_running = self._is_running(member)
        if is_running and member.process == self._process:
            other = _members_here.get(writer)
            return other is not None and (not self._may_replace or other.is_busy())
        return writer in self._heard if is_running is None else is_running

    def _listen_to(self, members: Mapping[str, RunMember]) -> set[str]:
        """Those that commit again. Ages are by the storage's clock."""
        log = self._writer.log

        def last_commits() -> dict[str, int]:
            writers = log.refresh().writers
            return {
                w: writers[w].version if w in writers else m.version for w, m in members.items()
            }

        before = last_commits()
        age = garbage_collection.index_ages(log.backend).get(max(before.values()), _SILENT_SECONDS)
        deadline = time.monotonic() + _SILENT_SECONDS - max(age, 0)
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if heard := {w for w, version in last_commits().items() if version > before[w]}:
                return heard
        return set()


def flush_members_at(location: str) -> None:
    """Commit what this process's buffers have added there, as one that is being replaced has."""
    for member in list(_members_here.values()):
        if member.is_at(location):
            member.flush_steps()
