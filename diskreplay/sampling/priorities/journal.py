"""The changes to a sampler's priorities that are not saved yet."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap

# The journal's size is counted in rows. A row is an id and a priority, 16 bytes. An entry's Python
# objects take about as much memory as this many rows.
_OVERHEAD_ROWS_PER_ENTRY = 32
# Entries are merged once they have this many more rows than the table has steps.
_SPARE_ROWS = 1 << 20


class UpdatedSteps(NamedTuple):
    """The priorities that one update has set."""

    ids: Array
    values: Array


class AddedSteps(NamedTuple):
    """Ranges of new steps, which all got the priority `value`."""

    first_ids: Array | Sequence[int]
    lengths: Array | Sequence[int]
    value: float


JournalEntry = UpdatedSteps | AddedSteps | Delta


class Journal:
    """Unsaved changes, under rising keys. The sampler adds entries and the saver removes them.

    They share no lock. The sampler gets a key from `next_key`. Then one atomic statement
    (_runtime/atomic.py) first changes the priorities and then sets `entries[key]`. The saver works
    on a copy of `entries`.

    Attributes:
        entries: The changes, by key.
        is_recording: False if nobody saves the priorities. The journal then does not grow.
        due_key: The key of the last entry that needs a save. Entries that only add steps need
            none, because a reopened sampler would give those steps the same priorities.
        loaded_key: The key of the last loaded state. A loaded state needs a save only once the run
            goes on from it.
    """

    def __init__(self, *, is_recording: bool = False) -> None:
        self.entries: dict[int, JournalEntry] = {}
        self.is_recording = is_recording
        self.due_key = 0
        self.loaded_key = 0
        # A key is the number of rows in all entries so far, so a difference of keys is a size.
        self._newest_key = 0
        # The entries up to this key have been saved or merged.
        self._settled_key = 0

    def next_key(self, rows: int, steps: int) -> int:
        """Return the key for a new entry with this many rows. The table has `steps` steps.

        If saves have fallen far behind, this first merges the entries, to bound their memory.
        """
        if not self.is_recording:
            return 0  # With the same key, each entry replaces the one before.
        if self._newest_key - self._settled_key > steps + _SPARE_ROWS:
            self._merge_entries()
        self._newest_key += rows + _OVERHEAD_ROWS_PER_ENTRY
        return self._newest_key

    def remove(self, keys: Iterable[int]) -> None:
        """Forget these entries. The oldest go first, so the rest is always safe to apply again."""
        for key in sorted(keys):
            self.entries.pop(key, None)
            self._settled_key = max(self._settled_key, key)

    def stop(self) -> None:
        """Forget all entries, and record no more."""
        self.is_recording, self.entries = False, {}

    def _merge_entries(self) -> None:
        """Replace all entries by one under the last key, which holds each step at most once."""
        entries = self.entries.copy()
        if not entries:
            return
        last_key, total = max(entries), as_delta(entries)
        blocks = list(total.updates())  # Merge them now, so that the old entries can be freed.
        self.entries[last_key] = total._replace(updates=lambda: blocks)
        self.remove(entries.keys() - {last_key})
        self._settled_key = last_key


def as_delta(entries: Mapping[int, JournalEntry]) -> Delta:
    """Return one delta that does what these entries do, in the order of their keys."""
    deltas: list[Delta] = []
    in_order = (entries[key] for key in sorted(entries))
    for are_deltas, group in itertools.groupby(in_order, lambda entry: isinstance(entry, Delta)):
        neighbours = list(group)
        if are_deltas:
            deltas += [entry for entry in neighbours if isinstance(entry, Delta)]
        else:
            deltas.append(_adds_and_updates_as_delta(neighbours))
    return delta.merged(deltas)


def _adds_and_updates_as_delta(entries: Sequence[JournalEntry]) -> Delta:
    """Join consecutive `UpdatedSteps` and `AddedSteps` entries. They never add a step twice.

    The order between adds and updates does not matter, because an add never replaces a priority.
    """
    updates = [entry for entry in entries if isinstance(entry, UpdatedSteps)]
    adds = [entry for entry in entries if isinstance(entry, AddedSteps)]
    added = NO_RANGES
    if adds:
        first_ids, lengths, values = zip(*adds, strict=True)
        range_values = np.repeat(values, list(map(len, lengths)))
        added = RangeMap.of(np.concatenate(first_ids), np.concatenate(lengths), range_values)
    return Delta(added=added, updates=lambda: delta.in_blocks(updates))
