"""Caches the value that each episode has for one key of its meta.

An episode's meta is stored as JSON, which is too slow to parse at every draw. The extras
"meta/KEY" and the selector `Weighted("meta/KEY")` look values up here instead.

A value's *kind* is all that decides the dtype and the shape of an array that holds it. All floats
are of one kind, for example, and so are all lists of three floats.
"""

import itertools
import json
from collections.abc import Hashable
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, distinct, grown, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.storage.labels import Layers

PREFIX = "meta/"
NO_VALUE = -1

# Labels can bring new values without end. Beyond this many, and twice the episodes, all are
# forgotten and read again.
_FEWEST_FORGOTTEN = 4096
# Metas are parsed this many at a time, which bounds the memory that they take.
_METAS_AT_ONCE = 4096
# A float64 holds every integer up to this one exactly.
_EXACT_AS_FLOAT = 2**53


def canonical_json(value: Any) -> str:
    """Return JSON text that is the same for equal values, such as 1 and 1.0."""
    if type(value) in (int, str):
        return json.dumps(value)
    return json.dumps(json.loads(json.dumps(value), parse_float=_int_if_whole), sort_keys=True)


class MetaKey:
    """One meta key: its distinct values, and which of them each episode has.

    Values are numbered in the order in which they are first seen. An episode that lacks the key has
    the value None. An episode's meta is read once, and again when its labels change. All are read
    again when the catalog is rebuilt, but not when it is trimmed.

    Attributes:
        values: The distinct values, by number. It keeps those that no live episode has any more.
            It only grows, or else is replaced by a new list, with other numbers.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        # A key that no episode has may be a typo. One that was seen may leave with its episodes.
        self._has_seen_key = False
        self._clear()

    def _clear(self) -> None:
        self.values: list[Any] = []
        self._number_by_text: dict[str, int] = {}
        # For each episode row, the number of its value, or `NO_VALUE` if it is dead.
        self._number_by_episode = NO_INDEXES
        # The steps, labels and catalog revision that `_number_by_episode` is up to date with.
        self._read_from: tuple[LiveSteps | None, Layers, int] = None, (), 0

    def value_numbers(self, steps: LiveSteps) -> Array:
        """Return the number of each episode's value by episode row; `NO_VALUE` for a dead one."""
        last_steps, last_labels, last_revision = self._read_from
        labels, revision = steps.labels.layers(), steps.revision
        if (
            last_steps is steps
            and last_labels is labels
            and last_revision >= steps.episodes_revision
        ):
            # This keeps the revision so recent that the catalog can tell what has changed since.
            self._read_from = steps, labels, revision
            return self._number_by_episode
        # If an exception ends this update halfway, the next call starts from scratch.
        self._read_from = None, (), 0
        episode_count = steps.episode_count
        has_too_many = len(self.values) > max(2 * episode_count, _FEWEST_FORGOTTEN)
        if last_steps is None or last_steps.build is not steps.build or has_too_many:
            self._clear()
            last_steps, last_labels = None, labels
        elif last_steps is not steps:
            self._move_to(steps, last_steps)
        self._number_by_episode = grown(self._number_by_episode, episode_count, NO_VALUE)
        if last_steps is steps:
            rows = steps.episodes_changed_since(last_revision)
        else:
            rows = np.arange(episode_count)
        first, stop = steps.bounds(rows)
        is_live = first < stop
        is_outdated = is_live == (self._number_by_episode.take(rows) == NO_VALUE)
        if np.count_nonzero(is_outdated):
            self._read(steps, distinct(rows[is_outdated & is_live]))
            if len(dead_rows := rows[is_outdated & ~is_live]):
                self._forget(distinct(dead_rows))
        if last_labels is not labels:
            self._read(steps, steps.episodes_relabelled_since(last_labels))
        self._read_from = steps, labels, revision
        return self._number_by_episode

    def require(self, steps: LiveSteps) -> None:
        """Update the cache, and raise if no episode that it has seen has the key."""
        self.value_numbers(steps)
        if self.values and not self._has_seen_key:
            keys = {key: None for meta in steps.metas(steps.live_episodes()) for key in meta}
            raise SchemaError(
                f"No episode of table {steps.table!r} has {self._key!r} in its meta. The keys "
                f"are: {listed(list(keys))}."
            )

    def _move_to(self, steps: LiveSteps, untrimmed: LiveSteps) -> None:
        """Carry the values over, by episode id, to the episode rows of a trimmed catalog."""
        (old_rows,) = (self._number_by_episode != NO_VALUE).nonzero()
        rows = steps.find_episodes(untrimmed.episode_ids(old_rows))
        is_live = rows >= 0
        self._forget(old_rows[~is_live])
        numbers = np.full(steps.episode_count, NO_VALUE)
        numbers[rows[is_live]] = self._number_by_episode.take(old_rows[is_live])
        self._number_by_episode = numbers

    def _forget(self, episode_rows: Array) -> None:
        """Take the values from these distinct episodes, which have died."""
        self._assign(episode_rows, [NO_VALUE] * len(episode_rows))

    def _read(self, steps: LiveSteps, episode_rows: Array) -> None:
        """Read the values of these distinct, live episodes."""
        number_by_text, values = self._number_by_text, self.values
        for start in range(0, len(episode_rows), _METAS_AT_ONCE):
            rows, numbers = episode_rows[start : start + _METAS_AT_ONCE], []
            metas = steps.metas(rows)
            self._has_seen_key = self._has_seen_key or any(self._key in meta for meta in metas)
            for meta in metas:
                value = meta.get(self._key)
                numbers.append(number_by_text.setdefault(repr(value), len(values)))
                if numbers[-1] == len(values):
                    values.append(value)
            self._assign(rows, numbers)

    def _assign(self, episode_rows: Array, numbers: list[int]) -> None:
        """Give these distinct episodes these values."""
        self._number_by_episode[episode_rows] = numbers


class MetaColumn(MetaKey):
    """A meta key whose values go into batches."""

    def _clear(self) -> None:
        super()._clear()
        # By value number: the number of its kind.
        self._kinds: list[int] = []
        self._number_by_kind: dict[Hashable, int] = {}
        # By kind: one value, and the number of live episodes.
        self._examples: list[Any] = []
        self._episode_counts: list[int] = []
        # Whether a kind has gained its first live episode, or lost its last, since the last batch.
        self._have_kinds_changed = False
        self._has_containers = False
        # By value number: the value as a batch holds it, and whether that has been filled in. Only
        # drawn values are, since those of dead episodes may not fit.
        self._array: Array = np.zeros(0, object)
        self._is_filled: Array = np.zeros(0, bool)

    def values_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return these live episodes' values, as an array for a batch.

        The array is numeric if the values of all live episodes are numbers of one shape, or all
        bools of one shape. Otherwise it holds objects.
        """
        self.require(steps)
        if self._have_kinds_changed:
            self._choose_dtype()
        if len(self.values) > min(len(self._array), len(self._is_filled)):
            self._array = grown(self._array, len(self.values))
            self._is_filled = grown(self._is_filled, len(self.values))
        numbers = self._number_by_episode.take(episode_rows)
        is_filled = self._is_filled.take(numbers)
        if np.count_nonzero(is_filled) < len(numbers):
            missing = numbers[~is_filled]
            values = list(map(self.values.__getitem__, missing.tolist()))
            is_numeric = self._array.dtype.kind != "O"
            self._array[missing] = values if is_numeric else objects(values, len(values))
            self._is_filled[missing] = True
        result: Array = self._array.take(numbers, axis=0)
        if self._has_containers:
            # Return deep copies, so that a user who changes a batch does not change the cache.
            return objects(json.loads(json.dumps(result.tolist())), len(result))
        return result

    def _choose_dtype(self) -> None:
        """Give `_array` the dtype and the shape that hold the values of all live episodes."""
        live_examples = list(itertools.compress(self._examples, self._episode_counts))
        examples = live_examples or self._examples[:1]
        array = _as_array(examples)
        self._has_containers = array.dtype.kind == "O" and any(
            isinstance(value, dict | list) for value in examples
        )
        if (array.dtype, array.shape[1:]) != (self._array.dtype, self._array.shape[1:]):
            self._array, self._is_filled = array[:0], self._is_filled[:0]
        self._have_kinds_changed = False

    def _assign(self, episode_rows: Array, numbers: list[int]) -> None:
        kinds, counts = self._kinds, self._episode_counts
        for value in self.values[len(kinds) :]:
            kinds.append(self._number_by_kind.setdefault(_kind_of(value), len(counts)))
            if kinds[-1] == len(counts):
                self._examples.append(value)
                counts.append(0)
        old_numbers = self._number_by_episode.take(episode_rows).tolist()
        super()._assign(episode_rows, numbers)
        for number in numbers:
            if number != NO_VALUE:
                self._have_kinds_changed |= not counts[kinds[number]]
                counts[kinds[number]] += 1
        for number in old_numbers:
            if number != NO_VALUE:
                counts[kinds[number]] -= 1
                self._have_kinds_changed |= not counts[kinds[number]]


def _kind_of(value: Any) -> Hashable:
    """Return a key that is equal for values of one kind."""
    if type(value) is list:
        return len(value), frozenset(map(_kind_of, value))
    if type(value) is int and not -_EXACT_AS_FLOAT <= value <= _EXACT_AS_FLOAT:
        dtype = np.array(value).dtype
        return dtype, dtype.kind != "O" and float(value) == value
    return type(value).__name__


def _int_if_whole(text: str) -> float:
    """Parse a JSON float, giving an int for such as "1.0"."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _as_array(values: list[Any]) -> Array:
    """Return a numeric array if one holds all `values` exactly, or else a 1-D array of objects."""
    if len({np.array(value, object).shape for value in values}) == 1:
        elements = np.array(values, object)
        types = set(map(type, elements.flat))
        # Among numbers, True would become 1.
        if types <= {int, float} or types == {bool}:
            numbers = np.array(elements.tolist())
            is_nan = elements != elements
            is_exact = (numbers.astype(object) == elements) | is_nan
            if numbers.dtype.kind != "O" and is_exact.all():
                return numbers
    return objects(values, len(values))
