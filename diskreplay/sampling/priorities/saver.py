"""Keeps one run's priorities on disk, by saving what their journal holds.

Nothing here takes a handle's lock, and nothing logs while it holds a lock of its own. So `flush`
works in a signal handler, whatever the main thread was doing.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable

from diskreplay._runtime import lifecycle, threads
from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting, storage_error
from diskreplay.sampling.priorities import delta, journal
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.delta_file import SaveHeader
from diskreplay.sampling.priorities.journal import JournalEntry
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.priorities.save_folder import SaveFile, SaveFolder, last_run_number
from diskreplay.storage import ancestry, names
from diskreplay.storage.index import Reservation

_SHORTEST_PAUSE = 1.0
# Saves that fail take at most a twentieth of the time.
_PAUSE_PER_FAILING_SECOND = 20
# A merge that does not fit on the disk must not fill it again after every save.
_PAUSE_AFTER_FAILED_MERGE = 60.0

_savers: weakref.WeakSet["PrioritySaver"] = weakref.WeakSet()


class PrioritySaver:
    """Saves a sampler's priorities: in the background after a change, on `flush`, and at exit.

    With `shared`, other runs may save in the same folder, and the last update of a step counts.
    `with_room(write)` calls `write`, and again if the disk was full and it could free space.
    `reservations()` gives those that the files are to record, and to agree with.
    In a forked child, a saver does nothing.
    """

    def __init__(
        self,
        chain: SaveFolder,
        store_id: str,
        name: str,
        with_room: Callable[[Callable[[], None]], None],
        reservations: Callable[[], tuple[Reservation, ...]],
        *,
        shared: bool,
    ) -> None:
        self.where = chain.where
        # True once another run has saved in an unshared folder. This saver then saves no more.
        self.is_taken_over = False
        self._chain, self._with_room, self._reservations = chain, with_room, reservations
        self._store_id, self._name, self._is_shared = store_id, name, shared
        # None before `start` and after `close`.
        self._priorities: PrioritizedPicker | None = None
        self._process = os.getpid()
        # A save's id is this token and the count of attempts.
        self._token, self._attempts = names.unique(), 0
        # The newest save's number, and the last key of the journal that is saved.
        self._number = self._saved_key = 0
        self._is_changed = self._found_damage = self._needs_tidying = False
        # Background saves are counted. These two are equal while the next one is scheduled.
        self._turn, self._scheduled_turn = 1, 0
        self._pause, self._no_merge_before = _SHORTEST_PAUSE, 0.0
        self._failure: Exception | None = None
        self._has_reported_takeover = self._is_closed = False
        self._save_lock, self._merge_lock = threading.RLock(), threading.RLock()
        self._saves, self._merges = threads.Background(), threads.Background()

    def start(self, priorities: PrioritizedPicker) -> None:
        """Check that saving will work, and load into `priorities` what was saved before."""
        if not self._is_shared:
            # A sampler that was dropped without `close` may still owe its last save.
            for earlier in list(_savers):
                if earlier.where == self.where and not earlier.is_taken_over:
                    earlier.flush()
        _savers.add(self)
        remedy = "Pass Prioritized(path=...) with a folder that you can write to."
        with reporting(f"Priorities cannot be saved in {self.where}", remedy):
            self._chain.prepare()
            self._number, saved = self._chain.load()
            recorded = [file.header.reservations for file in self._chain.files()[-1:]]
        if saved is not None:
            has_diverged = not all(
                ancestry.reservations_agree(each, self._reservations()) for each in recorded
            )
            if saved.store_id != self._store_id or has_diverged:
                raise UsageError(
                    f"{self.where} holds the priorities of another store, or of a copy that has "
                    "had other steps added. Choose another name or path."
                )
            priorities.load(saved)
        priorities.start_journal()
        self._priorities = priorities
        if saved is not None:  # Runs that are always killed must not pile files up.
            self._needs_tidying = True
            self._tidy()

    def check_before_change(self) -> None:
        """Raise if a change would not be saved, or if a background save has failed."""
        if self._is_closed:
            raise UsageError(
                f"A close() that was cut short has ended the saving in {self.where}. This call "
                "changed nothing. Call close() again."
            )
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self._has_reported_takeover = self.is_taken_over
            raise storage_error(failure, "A background save failed", "This call changed nothing.")

    def changed(self) -> None:
        """After a change to the priorities: see to it that a save will follow."""
        if self._active() is None:
            return
        self._is_changed = True
        if lifecycle.has_exited():
            self.flush()
        elif (turn := self._turn) != self._scheduled_turn and not self.is_taken_over:
            lifecycle.call_at_exit(self.finish)
            self._saves.schedule(self._save_in_background, self._pause)
            self._scheduled_turn = turn  # Last, so that after an interrupt the next call does it.

    def flush(self) -> None:
        """On return, every change so far survives a power loss."""
        if self._active() is not None:
            try:
                threads.uninterrupted(self._save)
            finally:
                self._failure, self._has_reported_takeover = None, self.is_taken_over

    def keep_loaded(self) -> None:
        """Let the next save include a loaded state, though no update has followed it."""
        if (priorities := self._active()) is not None and (
            priorities.journal.loaded > self._saved_key
        ):
            self._is_changed = True

    def finish(self) -> None:
        """Flush, and leave the files tidy. A takeover that was reported is not raised again."""
        if self._has_reported_takeover:
            return
        self.flush()
        self._tidy()
        if self._found_damage:
            self.flush()
            self._tidy()

    def close(self) -> None:
        """Finish, stop, and let go of the priorities. After a failure it stays open."""
        if (priorities := self._active()) is not None:
            self.finish()
        self._priorities, self._is_closed = None, True
        if priorities is not None:
            priorities.journal.stop()
            lifecycle.cancel_at_exit(self.finish)
            # Not awaited: a background save that is logging may need a lock that the caller holds.
            threads.start(self._saves.stop)

    def _active(self) -> PrioritizedPicker | None:
        return self._priorities if os.getpid() == self._process else None

    def _save_in_background(self) -> None:
        started = time.monotonic()
        try:
            self._save()
            self._pause = _SHORTEST_PAUSE
        except Exception as error:  # The next update raises it.
            took = time.monotonic() - started
            self._failure = error
            self._pause = max(_SHORTEST_PAUSE, _PAUSE_PER_FAILING_SECOND * took)
            lifecycle.log.warning("%s", error)
        self._turn += 1
        if not self._owes_a_save():
            lifecycle.cancel_at_exit(self.finish)
        if self._owes_a_save():  # An update may also have come just now.
            lifecycle.call_at_exit(self.finish)
            self.changed()

    def _owes_a_save(self) -> bool:
        priorities = self._active()
        return priorities is not None and not self.is_taken_over and self._is_due(priorities)

    def _is_due(self, priorities: PrioritizedPicker) -> bool:
        return self._is_changed or self._found_damage or priorities.journal.due > self._saved_key

    def _save(self) -> None:
        if self._active() is None:  # In a forked child, the lock may be held for good.
            return
        remedy = "They are still in memory: mend the cause, then call flush()."
        with self._save_lock, reporting(f"Saving priorities in {self.where} failed", remedy):
            if (priorities := self._active()) is None or not self._is_due(priorities):
                return
            try:
                self._is_changed = False
                self._with_room(lambda: self._write(priorities))
            except BaseException:
                self._is_changed = True
                raise
        if self._needs_tidying and time.monotonic() >= self._no_merge_before:
            self._merges.schedule(self._tidy, 0)

    def _write(self, priorities: PrioritizedPicker) -> None:
        while not self._try_to_write(priorities):
            pass

    def _try_to_write(self, priorities: PrioritizedPicker) -> bool:
        """Write the next file. False if another has taken its number."""
        found_damage = self._found_damage
        files = self._files_to_build_on(priorities)
        entries = priorities.journal.entries.copy()
        changes = journal.as_delta(entries)
        if found_damage or (self._number and not files):
            changes = _complete_delta(priorities, entries)
        elif not files:
            changes = changes._replace(is_complete=True)
        self._attempts += 1
        number, highest, series = self._number + 1, priorities.highest, ""
        if not changes.is_complete:
            highest, series = max(highest, files[-1].header.highest), files[-1].header.series
        save_id, series = f"{self._token}{self._attempts:x}", series or names.unique()
        header = SaveHeader(number, save_id, series, highest, self._store_id, self._name)
        header = header._replace(reservations=self._reservations())
        if not self._chain.write(number, header, changes):
            return False
        # If others have merged and deleted this number, the write made it again, and is void.
        if self._chain.newest_number() > number:
            return False
        self._number, self._saved_key = number, max([self._saved_key, *entries])
        if found_damage:
            self._found_damage = False
        priorities.journal.remove(entries)
        if not self._chain.is_tidy([] if changes.is_complete else files, priorities.count):
            self._needs_tidying = True
        return True

    def _files_to_build_on(self, priorities: PrioritizedPicker) -> list[SaveFile]:
        """The saved files; none if some are lost. Raises if they have become another run's."""
        try:
            files = [] if self.is_taken_over else self._chain.files()
            newest = files[-1].span.last if files else 0
        except CorruptionError:
            files, newest = [], self._chain.newest_number()
            if newest > self._number:
                raise
        if newest < self._number:
            files = []
        elif files and last_run_number(files[-1].header) > self._number and not self._is_shared:
            # A save of ours that ended in an error may be there all the same.
            self.is_taken_over = not files[-1].header.id.startswith(self._token)
        if self.is_taken_over:
            priorities.journal.stop()
            raise StorageError(
                f"Another run is saving priorities in {self.where}, so those of this sampler are "
                "no longer saved. Give each run its own name; state_dict() carries priorities over."
            )
        self._number = max(self._number, newest)
        return files

    def _tidy(self) -> None:
        """Merge and delete files. A failure loses nothing, and a later save tries again."""
        try:
            threads.uninterrupted(self._merge)
        except (OSError, MemoryError) as error:
            self._no_merge_before = time.monotonic() + _PAUSE_AFTER_FAILED_MERGE
            lifecycle.log.warning("Merging priorities in %s failed: %s", self.where, error)
            if self._found_damage:
                self.changed()

    def _merge(self) -> None:
        if self._active() is None:
            return
        with self._merge_lock:
            if (priorities := self._active()) is None or not self._needs_tidying:
                return
            self._needs_tidying = False
            try:
                self._chain.tidy(priorities.count)
            except CorruptionError:
                self._found_damage = True
                raise


def _complete_delta(priorities: PrioritizedPicker, saved: dict[int, JournalEntry]) -> Delta:
    """All priorities from memory, to replace files that are lost or damaged."""
    whole = priorities.complete_delta()
    # The copy may hold a part of an update that came meanwhile, so add the whole of those.
    entries = priorities.journal.entries.copy()
    later = {key: entry for key, entry in entries.items() if key not in saved}
    return delta.merged([whole, journal.as_delta(later)])
