"""The changes to a sampler's priorities that are not saved yet."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import RangeMap

# The journal's size is counted in rows. A row is an id and a priority, 16 bytes. An entry's Python
# objects take about as much memory as this many rows.
_OVERHEAD_ROWS_PER_ENTRY = 32
# Entries are merged once they have this many more rows than the table has steps.
_SPARE_ROWS = 1 << 20
_NUMBER_BYTES = 8

# An online loop makes thousands of entries a second. As plain tuples of bytes they are not tracked
# by Python's garbage collector, whose full passes they would otherwise keep setting off.
# The int64 ids of the steps that one update has set, and their float64 priorities.
UpdatedSteps = tuple[bytes, bytes]
# Ranges of new steps, as int64 first ids and lengths, and the priority that all of them got.
AddedSteps = tuple[bytes, bytes, float]
JournalEntry = UpdatedSteps | AddedSteps | Delta


def updated_steps(ids: Array, priorities: Array) -> UpdatedSteps:
    """Return the entry for an update."""
    return np.asarray(ids, np.int64).tobytes(), np.asarray(priorities, np.float64).tobytes()


def added_steps(
    first_ids: Array | Sequence[int], lengths: Array | Sequence[int], priority: float
) -> AddedSteps:
    """Return the entry for ranges of new steps."""
    first_ids, lengths = np.asarray(first_ids, np.int64), np.asarray(lengths, np.int64)
    return first_ids.tobytes(), lengths.tobytes(), priority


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
    updates = [entry for entry in entries if len(entry) == 2]
    adds = [entry for entry in entries if len(entry) == 3]
    range_counts = [len(lengths) // _NUMBER_BYTES for _, lengths, _ in adds]
    values = np.repeat([priority for _, _, priority in adds], np.array(range_counts, np.int64))
    added = RangeMap.of(_joined(adds, 0, np.int64), _joined(adds, 1, np.int64), values)
    return Delta(
        added=added,
        updates=lambda: delta.in_blocks(
            [(_joined(updates, 0, np.int64), _joined(updates, 1, np.float64))] if updates else []
        ),
    )


def _joined(entries: Sequence[Any], field: int, dtype: type) -> Array:
    """Return the numbers in one field of all entries."""
    # Unlike `np.concatenate` of many small arrays, this lets the sampler's thread run meanwhile.
    return np.frombuffer(b"".join([entry[field] for entry in entries]), dtype)
