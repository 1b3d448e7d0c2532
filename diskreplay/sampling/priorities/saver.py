"""Keeps one run's priorities on disk.

The picker notes each change in its journal. A *save* writes the journal's entries as the next
numbered file of a `SaveFolder`, and then removes them from the journal. It happens about a second
after a change, in a background thread, and also on `flush`, on `close` and at exit. A second
background thread *tidies* the folder: it merges small files, and deletes the replaced ones.

- If files turn out to be lost or damaged, the next save is a complete one, made from memory.
- If a background save fails, the next update raises its error. The changes stay in the journal.
- If another run saves in the same folder, that run has *taken over*, and this saver stops for good.
  A shared folder is the exception: there, the runs add their saves to each other's.

Nothing here takes a handle's lock, and nothing logs while it holds a lock of its own. So `flush`
works in a signal handler, whatever the main thread was doing.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from diskreplay._runtime import lifecycle, threads
from diskreplay._util.arrays import NO_INDEXES
from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting, storage_error
from diskreplay.sampling.priorities import delta, journal
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.delta_file import SaveHeader
from diskreplay.sampling.priorities.journal import JournalEntry
from diskreplay.sampling.priorities.prioritized_picker import PrioritizedPicker
from diskreplay.sampling.priorities.save_folder import (
    SaveFile,
    SaveFolder,
    last_number_saved_by_a_run,
)
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.storage import ancestry, names
from diskreplay.storage.index import Reservation

# The seconds from a change to its background save, while saves succeed.
_SHORTEST_PAUSE = 1.0
# After a failed save, wait this many times as long as it took, so that retries cost little.
_PAUSE_PER_FAILING_SECOND = 20
# A merge that does not fit on the disk must not fill the disk again after every save.
_PAUSE_AFTER_FAILED_MERGE = 60.0

# All savers of this process, so that a new saver can flush an earlier one in the same folder.
_savers: weakref.WeakSet["PrioritySaver"] = weakref.WeakSet()


class PrioritySaver:
    """Saves one sampler's priorities. In a forked child, it does nothing.

    The sampler calls `start` once, `check_before_change` before each update, and `changed` after.

    Args:
        folder: Where the saves go.
        store_id: The store that the steps belong to. Another store's saves are refused.
        name: The name that the user gave to the priorities. Complete saves record it.
        with_room: Calls the function that it is given, and calls it again if the disk was full and
            space could be freed.
        reservations: Returns the table's reservations of ids, or () for a folder inside the store.
            Saves record them, so that a copy of the store that has diverged is refused.
        shared: Whether other runs may save in the same folder. A step's last update then counts.

    Attributes:
        location: The folder's full path or URL.
        is_taken_over: True once another run has saved in a folder that is not shared.
    """

    def __init__(
        self,
        folder: SaveFolder,
        store_id: str,
        name: str,
        with_room: Callable[[Callable[[], None]], None],
        reservations: Callable[[], tuple[Reservation, ...]],
        *,
        shared: bool,
    ) -> None:
        self.location = folder.location
        self.is_taken_over = False
        self._folder = folder
        self._store_id = store_id
        self._name = name
        self._with_room = with_room
        self._reservations = reservations
        self._is_shared = shared
        self._process = os.getpid()
        # None before `start` and after `close`.
        self._picker: PrioritizedPicker | None = None
        self._is_closed = False

        # Each attempt to save gets an id: this random prefix, and then the number of the attempt.
        self._id_prefix = names.unique()
        self._attempt_count = 0
        # The number of the newest save that this saver knows of, whoever made it.
        self._newest_number = 0
        # The journal's entries have rising numbers as *keys*. Those up to this key are on disk.
        self._saved_key = 0
        # Set by `changed`, and cleared when a save begins.
        self._needs_save = False
        # Set when a merge finds a damaged file, and cleared by the complete save that follows.
        self._needs_complete_save = False
        self._needs_tidying = False

        # `_round` rises after each background save. `_scheduled_round` is equal to it while the
        # next background save is scheduled or running. A flag would not do: the save could clear
        # it before `changed` has set it.
        self._round = 1
        self._scheduled_round = 0
        # The seconds that the next background save waits.
        self._pause = _SHORTEST_PAUSE
        # No background merge starts before this value of `time.monotonic()`.
        self._no_merge_before = 0.0
        # The error of the last failed background save, until the user is told or flushes.
        self._unreported_error: Exception | None = None
        self._has_reported_takeover = False

        # Saves and merges each have their own lock and thread, so a long merge delays no save.
        self._save_lock = threading.RLock()
        self._merge_lock = threading.RLock()
        self._background_saves = threads.Background()
        self._background_merges = threads.Background()

    def start(self, picker: PrioritizedPicker) -> None:
        """Check that saving will work, load the saved priorities into `picker`, and begin."""
        # A sampler that was dropped without `close`, or replaced, may still have unsaved changes.
        for earlier in list(_savers):
            if earlier.location == self.location and not earlier.is_taken_over:
                earlier.flush()
        _savers.add(self)
        remedy = "Pass Prioritized(path=...) with a folder that you can write to."
        with reporting(f"Priorities cannot be saved in {self.location}", remedy):
            self._folder.prepare()
            self._newest_number, saved = self._folder.load()
            files = self._folder.files()
        if saved is not None:
            has_diverged = bool(files) and not ancestry.reservations_agree(
                files[-1].header.reservations, self._reservations()
            )
            if saved.store_id != self._store_id or has_diverged:
                raise UsageError(
                    f"{self.location} holds the priorities of another store, or of a copy that has "
                    "had other steps added. Choose another name or path."
                )
            picker.load(saved)
        elif picker.count:
            # The journal records a step only when it arrives, so these must arrive again.
            picker.load(PrioritySnapshot("", NO_INDEXES, NO_INDEXES, np.zeros(0), picker.highest))
        picker.start_journal()
        self._picker = picker
        if saved is not None:
            # Tidy now, or files would pile up if every run is killed before it gets to merge.
            self._needs_tidying = True
            self._tidy()

    def check_before_change(self) -> None:
        """Raise if the saver is closed. Also raise, once, the error of a failed background save."""
        # A closed sampler refuses updates itself. So the saver can only be closed here if a `close`
        # was interrupted after it closed the saver, and before it closed the sampler.
        if self._is_closed:
            raise UsageError(
                f"A close() that was cut short has ended the saving in {self.location}. This call "
                "changed nothing. Call close() again."
            )
        if self._unreported_error is not None:
            error, self._unreported_error = self._unreported_error, None
            self._has_reported_takeover = self.is_taken_over
            raise storage_error(error, "A background save failed", "This call changed nothing.")

    def changed(self) -> None:
        """Make sure that a save will follow. Call this after each change to the priorities."""
        if self._active_picker() is None:
            return
        self._needs_save = True
        if lifecycle.has_exited():  # It is too late for a background save or an exit handler.
            self.flush()
            return
        this_round = self._round
        if this_round != self._scheduled_round and not self.is_taken_over:
            lifecycle.call_at_exit(self.finish)
            self._background_saves.schedule(self._save_in_background, self._pause)
            # This comes last, so that after an interrupt the next call schedules the save.
            self._scheduled_round = this_round

    def flush(self) -> None:
        """Save now, if a save is due. On return, every update so far survives a power loss."""
        if self._active_picker() is None:
            return
        try:
            threads.uninterrupted(self._save)
        finally:
            # The caller sees the outcome of this save, which supersedes an earlier error.
            self._unreported_error, self._has_reported_takeover = None, self.is_taken_over

    def make_loaded_state_due(self) -> None:
        """Make a save due if `load_state_dict` has loaded priorities that are not saved yet.

        Loading alone leaves the priorities on disk as they are, even at `close`. They are replaced
        at the next update, or when the user calls `Sampler.flush`, which calls this.
        """
        picker = self._active_picker()
        if picker is not None and picker.journal.loaded_key > self._saved_key:
            self._needs_save = True

    def finish(self) -> None:
        """Flush, and tidy the folder. A takeover that was already reported is not raised again."""
        if self._has_reported_takeover:
            return
        self.flush()
        self._tidy()
        if self._needs_complete_save:  # The tidying found damage.
            self.flush()
            self._tidy()

    def close(self) -> None:
        """Call `finish`, stop, and let go of the picker. If saving fails, the saver stays open."""
        picker = self._active_picker()
        if picker is not None:
            self.finish()
        self._picker, self._is_closed = None, True
        if picker is not None:
            picker.journal.stop()
            lifecycle.cancel_at_exit(self.finish)
            # `stop` waits for a running background save. That save may be logging, and need a lock
            # that our caller holds, so another thread does the waiting.
            threads.start(self._background_saves.stop)

    def _active_picker(self) -> PrioritizedPicker | None:
        """Return the picker; or None before `start`, after `close`, and in a forked child."""
        return self._picker if os.getpid() == self._process else None

    def _save_in_background(self) -> None:
        """Save, keep any error for the next update, and schedule another save if one is due."""
        started = time.monotonic()
        try:
            self._save()
            self._pause = _SHORTEST_PAUSE
        except Exception as error:  # `check_before_change` raises it.
            seconds = time.monotonic() - started
            self._unreported_error = error
            self._pause = max(_SHORTEST_PAUSE, _PAUSE_PER_FAILING_SECOND * seconds)
            lifecycle.log.warning("%s", error)
        self._round += 1
        if not self._owes_a_save():
            # The exit handler would keep this saver and its picker alive.
            lifecycle.cancel_at_exit(self.finish)
        # Ask again: an update may have come just before the exit handler was cancelled.
        if self._owes_a_save():
            lifecycle.call_at_exit(self.finish)
            self.changed()

    def _owes_a_save(self) -> bool:
        """Return whether a save is due, and this saver is still the one to make it."""
        picker = self._active_picker()
        return picker is not None and not self.is_taken_over and self._is_save_due(picker)

    def _is_save_due(self, picker: PrioritizedPicker) -> bool:
        """Return whether anything needs saving.

        Steps that were only added do not, since a reopened sampler gives them the same priorities.
        """
        # `due_key` is the key of the last update, even one that was interrupted before `changed`.
        has_unsaved_update = picker.journal.due_key > self._saved_key
        return self._needs_save or self._needs_complete_save or has_unsaved_update

    def _save(self) -> None:
        """Write a save if one is due, and then schedule a merge if the folder needs one."""
        if self._active_picker() is None:  # In a forked child, the lock may be held for ever.
            return
        remedy = "They are still in memory: mend the cause, then call flush()."
        with self._save_lock, reporting(f"Saving priorities in {self.location} failed", remedy):
            picker = self._active_picker()
            if picker is None or not self._is_save_due(picker):
                return
            try:
                # Clear the flag first, so that a change during the write sets it again.
                self._needs_save = False
                self._with_room(lambda: self._write(picker))
            except BaseException:
                self._needs_save = True
                raise
        if self._needs_tidying and time.monotonic() >= self._no_merge_before:
            self._background_merges.schedule(self._tidy, 0)

    def _write(self, picker: PrioritizedPicker) -> None:
        """Write the next save, and try again whenever another process takes its number."""
        while not self._try_to_write(picker):
            pass

    def _try_to_write(self, picker: PrioritizedPicker) -> bool:
        """Write the journal as the next save. Returns False if that save's number was taken."""
        replaces_damage = self._needs_complete_save
        files = self._files_to_build_on(picker)
        entries = picker.journal.entries.copy()
        changes = journal.as_delta(entries)
        are_files_lost = self._newest_number > 0 and not files
        if replaces_damage or are_files_lost:
            changes = _complete_delta(picker, entries)
        elif not files:
            # This is the folder's first save, so the journal still holds every priority.
            changes = changes._replace(is_complete=True)

        older_files = [] if changes.is_complete else files
        header = self._next_header(picker, older_files)
        if not self._folder.write(header.number, header, changes):
            return False
        # The name may have been free only because another run had saved under this number, and then
        # merged and deleted that file. Readers would ignore our file. In that case the folder has a
        # higher number, so any higher number counts as a loss.
        if self._folder.newest_number() > header.number:
            return False

        self._newest_number, self._saved_key = header.number, max([self._saved_key, *entries])
        if replaces_damage:  # Damage that was found during this write still needs its own save.
            self._needs_complete_save = False
        picker.journal.remove(entries)
        if not self._folder.is_tidy(older_files, picker.count):
            self._needs_tidying = True
        return True

    def _next_header(self, picker: PrioritizedPicker, older_files: list[SaveFile]) -> SaveHeader:
        """Return the header for a new attempt to save. A complete save has no `older_files`.

        A complete save begins a new *series*, whose random name the saves on top of it repeat.
        `highest` is the highest priority so far, in this run or in the older files.
        """
        self._attempt_count += 1
        highest, series = picker.highest, ""
        if older_files:
            previous = older_files[-1].header
            highest, series = max(highest, previous.highest), previous.series
        return SaveHeader(
            number=self._newest_number + 1,
            id=f"{self._id_prefix}{self._attempt_count:x}",
            series=series or names.unique(),
            highest=highest,
            store_id=self._store_id,
            name=self._name,
            reservations=self._reservations(),
        )

    def _files_to_build_on(self, picker: PrioritizedPicker) -> list[SaveFile]:
        """Return the files that add up to the newest save, or [] if any are lost or damaged.

        It also brings `_newest_number` up to date. It raises if another run has taken over, or if
        the folder is damaged and has saves that this saver has not seen.
        """
        try:
            files = [] if self.is_taken_over else self._folder.files()
            newest_on_disk = files[-1].span.last if files else 0
        except CorruptionError:
            files, newest_on_disk = [], self._folder.newest_number()
            if newest_on_disk > self._newest_number:
                raise
        if newest_on_disk < self._newest_number:  # The newest saves have been deleted.
            files = []
        elif files and not self._is_shared:
            header = files[-1].header
            # A save that `gc` made, to drop the priorities of dead steps, is no takeover.
            if last_number_saved_by_a_run(header) > self._newest_number:
                # The unknown save may be our own, if its write raised an error but took effect.
                self.is_taken_over = not header.id.startswith(self._id_prefix)
        if self.is_taken_over:
            picker.journal.stop()
            raise StorageError(
                f"Another run is saving priorities in {self.location}, so those of this sampler "
                "are no longer saved. Give each run its own name; state_dict() carries priorities "
                "over."
            )
        self._newest_number = max(self._newest_number, newest_on_disk)
        return files

    def _tidy(self) -> None:
        """Tidy the folder if it needs that. A failure loses nothing, so it is only logged."""
        try:
            threads.uninterrupted(self._tidy_under_lock)
        except (OSError, MemoryError) as error:  # A `CorruptionError` is an `OSError`.
            self._no_merge_before = time.monotonic() + _PAUSE_AFTER_FAILED_MERGE
            lifecycle.log.warning("Merging priorities in %s failed: %s", self.location, error)
            if self._needs_complete_save:
                self.changed()

    def _tidy_under_lock(self) -> None:
        """Do the work of `_tidy`. A damaged file makes the next save a complete one, and raises."""
        if self._active_picker() is None:  # In a forked child, the lock may be held for ever.
            return
        with self._merge_lock:
            picker = self._active_picker()
            if picker is None or not self._needs_tidying:
                return
            self._needs_tidying = False
            try:
                self._folder.tidy(picker.count)
            except CorruptionError:
                self._needs_complete_save = True
                raise


def _complete_delta(picker: PrioritizedPicker, earlier_entries: dict[int, JournalEntry]) -> Delta:
    """Return all priorities from memory, to replace files that are lost or damaged.

    `earlier_entries` is a copy of the journal from before this call.
    """
    complete = picker.complete_delta()
    # The sampler went on while the priorities were copied, so the copy may hold part of an update.
    # Apply the entries that came meanwhile on top, so that the save has all of each such update.
    entries = picker.journal.entries.copy()
    later_entries = {key: entry for key, entry in entries.items() if key not in earlier_entries}
    return delta.merged([complete, journal.as_delta(later_entries)])
