"""The changes to a sampler's priorities that are not saved yet."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import RangeMap

# A row is an id and a priority, 16 bytes. An entry's Python objects take about this many rows.
_OVERHEAD_ROWS_PER_ENTRY = 32
_SPARE_ROWS = 1 << 20


class UpdatedSteps(NamedTuple):
    """One call's new priorities."""

    ids: Array
    values: Array


class AddedSteps(NamedTuple):
    """Runs of new steps, which all got `value`."""

    first_ids: Array | Sequence[int]
    lengths: Array | Sequence[int]
    value: float


JournalEntry = UpdatedSteps | AddedSteps | Delta


class Journal:
    """Unsaved changes by rising key. The sampler adds and the saver removes them, without a lock.

    The sampler gets a key from `next_key`. Then one atomic statement (_runtime/atomic.py)
    first changes the priorities and then sets `entries[key]`.
    """

    def __init__(self, *, is_recording: bool = False) -> None:
        self.entries: dict[int, JournalEntry] = {}
        self.is_recording = is_recording
        # The key of the last entry that needs a save. Entries that only add steps need none,
        # because a reopened sampler would give those steps the same priorities.
        self.due = 0
        # The key of the last loaded state. It needs a save only once the run goes on from it.
        self.loaded = 0
        # A key counts the rows of all entries so far. Those up to `_start` are saved or merged.
        self._start = self._end = 0

    def next_key(self, rows: int, steps: int) -> int:
        """The key for an entry of this many rows, in a table of `steps`.

        If saves fall behind, this merges the entries, so that they hold each step once.
        """
        if not self.is_recording:
            return 0  # Each entry replaces the one before.
        if self._end - self._start > steps + _SPARE_ROWS and (entries := self.entries.copy()):
            last, total = max(entries), as_delta(entries)
            blocks = list(total.updates())
            self.entries[last] = total._replace(updates=lambda: blocks)
            self.remove(entries.keys() - {last})
            self._start = last
        self._end += rows + _OVERHEAD_ROWS_PER_ENTRY
        return self._end

    def remove(self, keys: Iterable[int]) -> None:
        """Forget these entries, oldest first: what is left is always safe to apply again."""
        for key in sorted(keys):
            self.entries.pop(key, None)
            self._start = max(self._start, key)

    def stop(self) -> None:
        """Forget all, and record no more."""
        self.is_recording, self.entries = False, {}


def as_delta(entries: Mapping[int, JournalEntry]) -> Delta:
    """What these entries of a journal add up to."""
    deltas: list[Delta] = []
    in_order = (entries[key] for key in sorted(entries))
    for are_deltas, group in itertools.groupby(in_order, lambda entry: isinstance(entry, Delta)):
        members = list(group)
        if are_deltas:
            deltas += [entry for entry in members if isinstance(entry, Delta)]
        else:
            deltas.append(_joined(members))
    return delta.merged(deltas)


def _joined(entries: Sequence[JournalEntry]) -> Delta:
    """One delta for consecutive entries of updated and added steps, which add no step twice."""
    updates = [entry for entry in entries if isinstance(entry, UpdatedSteps)]
    joined = Delta(updates=lambda: delta.in_blocks(updates))
    if not (added := [entry for entry in entries if isinstance(entry, AddedSteps)]):
        return joined
    first_ids, lengths, values = zip(*added, strict=True)
    run_values = np.repeat(values, list(map(len, lengths)))
    runs = RangeMap.of(np.concatenate(first_ids), np.concatenate(lengths), run_values)
    return joined._replace(added=runs)
