"""Finds out which replay buffers (for SB3 or RLlib) are still adding to a table.

Two training runs must not fill one table by accident. A lock file cannot ensure that, since a
killed run would leave it behind. Instead, the index lists the *members* of a table's run: the
handles that add for it, each with the name of its process. A killed member stays listed, so a new
buffer has to judge which members are still active:

| The member's process | The member counts as active |
|---|---|
| Is this one | While its buffer is open. But a model that is not busy gives way to another model. |
| Is on this host | While that process runs, and has not closed the buffer |
| Cannot be seen | If it commits again within `_SILENT_SECONDS` of its last commit |

The last row can miss a run that pauses. That run is then *fenced off*: its commits go to another
table, and its buffer refuses to go on. So the safety of steps never depends on a clock.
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

# A member whose process cannot be seen counts as dead after this long without a commit.
_SILENT_SECONDS = 10.0
_POLL_SECONDS = 0.2
# The list of members is limited, since every commit writes it again, and members that are killed
# on other hosts never leave it.
_MAX_MEMBERS = 64

# The members in this process, by the id of their writer.
_members_here: dict[str, "Membership"] = {}


class Membership:
    """One handle's membership in a table's run, from `join` until it leaves or the handle closes.

    Args:
        handle: The buffer's handle, which must have a writer.
        is_busy: Tells other members of this process whether this buffer's model is in use.
        may_replace: Members of this process that are not busy do not count as active.
    """

    def __init__(
        self,
        handle: Handle,
        is_busy: Callable[[], bool] = lambda: True,
        *,
        may_replace: bool = False,
    ) -> None:
        self.is_busy = is_busy
        self._may_replace = may_replace
        self._handle = handle
        self._writer = handle.session.require_writer()
        self._process = processes.own_name()
        self._pid = os.getpid()
        self._path_digest = hashlib.sha256(ascii(handle.location).encode()).hexdigest()[:12]
        # The writer ids of the unseen members that committed during `find_active_members`.
        self._seen_committing: set[str] = set()

    def find_active_members(self, *, should_wait: Callable[[Index], bool]) -> None:
        """Gather the facts from which `live_processes` tells which other members are active.

        This flushes this process's buffers on the store, and moves to the newest index. If there
        are unseen members and `should_wait(index)` is true, it then waits until one of them
        commits, or all have been silent for long enough. There is no wait if they died a while ago.
        """
        flush_members_at(self._handle.location)
        self._writer.refresh()
        self._seen_committing = set()
        others = self._other_members(self._writer.log.index)
        if any(
            writer_id in _members_here and self._is_active(writer_id, member)
            for writer_id, member in others.items()
        ):
            gc.collect()  # A buffer that the program dropped leaves only when Python frees it.
        index = self._writer.log.index
        unseen = self.unseen_members(index)
        if unseen and should_wait(index):
            with reading_index(self._handle.location):
                self._seen_committing = self._wait_for_commits(unseen)

    def live_processes(self, index: Index) -> list[str]:
        """Describe the process of each other member that is known to be active, for a message."""
        return [
            f"process {member.process.split('-')[1]}"
            if self._is_running(member)
            else "a process on another host"
            for writer_id, member in self._other_members(index).items()
            if self._is_active(writer_id, member)
        ]

    def unseen_members(self, index: Index) -> dict[str, RunMember]:
        """Return the other members of which we cannot see whether they run, by writer id."""
        return {
            writer_id: member
            for writer_id, member in self._other_members(index).items()
            if self._is_running(member) is None
        }

    def join(self, change: Callable[[Index], tuple[Index, TrainingRun]]) -> Index:
        """Become a member in one commit, and return the new index.

        `change` gets the newest index. It returns a changed index and the run to join, or raises
        to refuse. The same commit drops the members that are known to be dead.
        """
        table, own_id = self._handle.name, self._writer.id

        def with_membership(index: Index) -> Index:
            index, run = change(index)
            kept = [
                (writer_id, member)
                for writer_id, member in run.members.items()
                if self._is_running(member) is not False
            ]
            new_member = RunMember(self._process, self._path_digest, index.version + 1)
            members = dict([*kept, (own_id, new_member)][-_MAX_MEMBERS:])
            # Unseen members that `change` has dropped from the run count as killed.
            replaced = [
                member.process
                for writer_id, member in self.unseen_members(index).items()
                if writer_id not in run.members
            ]
            index = state_tags.without_orphans(index, replaced)
            return training_runs.with_run(index, table, run._replace(members=members))

        index = self._writer.commit(with_membership)
        _members_here[own_id] = self
        self._handle.keep_saved(self)
        lifecycle.call_at_exit(self.leave)
        return index

    def refresh_other_buffers(self) -> None:
        """Refresh and flush this process's other buffers on the store, so they see a takeover."""
        store_id = self._handle.index.store_id
        for other in list(_members_here.values()):
            if other is not self and other.is_at(self._handle.location, store_id):
                other.flush_steps()

    def leave_when_dropped(self, buffer: object) -> None:
        """Leave the run once nothing refers to `buffer` any more."""

        def leave() -> None:
            # A finalizer can run on any thread. The main thread may flush at any point, but another
            # thread may be the very one that the flush has to wait for.
            if threads.is_main():
                self.leave()
            else:
                threads.start(self.leave)

        weakref.finalize(buffer, leave).atexit = False

    def leave(self) -> None:
        """Flush, and leave the run so that others can have the table. Stay if the flush fails."""
        if self._writer.id in _members_here and self.flush_steps():
            self.close()

    def flush_steps(self) -> bool:
        """Flush the session, and log storage errors, since the buffer may have no caller left.

        Returns False if the steps are still unflushed, so that the writer must try again.
        """
        try:
            self._writer.refresh()  # So that we do not write into a store that the user removed.
            self._handle.session.save_all()
        except StoreNotFoundError:
            return True
        except (SetAsideError, OSError) as error:
            lifecycle.log.warning("%s", error)
            return isinstance(error, SetAsideError)
        return True

    def is_at(self, location: str, store_id: str | None = None) -> bool:
        """Whether this member's store is at `location`, and has `store_id` if that is given.

        The id tells the store from a later one at the same path.
        """
        own_id = self._writer.log.index.store_id
        return self._handle.location == location and store_id in (None, own_id)

    # The next three methods make this a `Saver`, so that closing the handle leaves the run.

    def flush(self) -> None:
        """Do nothing: a membership has no state to save."""

    def finish(self) -> None:
        """Do nothing: a membership has no files to tidy."""

    def close(self) -> None:
        """Commit the removal of this member from the run, if it has joined."""
        is_same_process = self._pid == os.getpid()  # A forked child is no member.
        if _members_here.pop(self._writer.id, None) is not None and is_same_process:
            lifecycle.cancel_at_exit(self.leave)
            change = partial(
                training_runs.without_member, table=self._handle.name, writer=self._writer.id
            )
            backend = self._writer.log.backend
            threads.uninterrupted(partial(commit_cleanup, backend, change, "The note of a buffer"))

    def _other_members(self, index: Index) -> dict[str, RunMember]:
        run = training_runs.run_of(index, self._handle.name)
        members = run.members if run else {}
        return {
            writer_id: member
            for writer_id, member in members.items()
            if writer_id != self._writer.id
        }

    def _is_running(self, member: RunMember) -> bool | None:
        """Return whether the member's process runs, or None if that does not tell us enough."""
        is_running = processes.is_running(member.process)
        # A running member that opened another path may be adding to this store under another name,
        # or to the folder that this store was copied from. Only its commits can tell.
        return None if is_running and member.path_digest != self._path_digest else is_running

    def _is_active(self, writer_id: str, member: RunMember) -> bool:
        """Return whether another member counts as active, by the table at the top of this file."""
        is_running = self._is_running(member)
        if is_running and member.process == self._process:
            other = _members_here.get(writer_id)
            return other is not None and (not self._may_replace or other.is_busy())
        if is_running is None:
            return writer_id in self._seen_committing
        return is_running

    def _wait_for_commits(self, members: Mapping[str, RunMember]) -> set[str]:
        """Wait until some of `members` commit again, and return their writer ids.

        Returns none once their newest commit is `_SILENT_SECONDS` old, by the storage's clock.
        """
        log = self._writer.log

        def last_commit_versions() -> dict[str, int]:
            writers = log.refresh().writers
            return {
                writer_id: writers[writer_id].version if writer_id in writers else member.version
                for writer_id, member in members.items()
            }

        before = last_commit_versions()
        age = garbage_collection.index_ages(log.backend).get(max(before.values()), _SILENT_SECONDS)
        deadline = time.monotonic() + _SILENT_SECONDS - max(age, 0)
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            now = last_commit_versions()
            committers = {writer_id for writer_id in now if now[writer_id] > before[writer_id]}
            if committers:
                return committers
        return set()


def flush_members_at(location: str) -> None:
    """Flush this process's buffers on the store at `location`, such as one being replaced."""
    for member in list(_members_here.values()):
        if member.is_at(location):
            member.flush_steps()
