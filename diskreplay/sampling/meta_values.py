"""Caches the value that each episode has for one key of its meta.

An episode's meta is stored as JSON, which is too slow to parse at every draw. The extras
"meta/KEY" and the selector `Weighted("meta/KEY")` look values up here instead.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.storage.index import LabelFile

PREFIX = "meta/"

_UNREAD = -1


def canonical_json(value: Any) -> str:
    """Return JSON text that is the same for equal values, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_int_if_whole), sort_keys=True)


class MetaKey:
    """One meta key: its distinct values, and which of them each episode has.

    Values are numbered in the order in which they are first seen. An episode that lacks the key has
    the value None. Each episode's meta is read once. All is read again when the caller passes
    another `LiveSteps`, or when the table's label files (the results of `update_meta`) change.

    Attributes:
        values: The distinct values, by number. It keeps those of episodes that have since died.
        canonical_texts: The `canonical_json` of each value.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._clear()

    def _clear(self) -> None:
        self.values: list[Any] = []
        self.canonical_texts: list[str] = []
        self._number_by_text: dict[str, int] = {}
        # The distinct dtypes and shapes that the values have as arrays.
        self._layouts: set[tuple[np.dtype[Any], tuple[int, ...]]] = set()
        # A cache key, and `values` as one array.
        self._cached_array: tuple[object, Array] = None, NO_INDEXES
        # For each episode row, the number of its value, or `_UNREAD`.
        self._number_by_episode = NO_INDEXES
        # The steps, label files and catalog revision that `_number_by_episode` is up to date with.
        self._read_from: tuple[LiveSteps | None, Sequence[LabelFile], int] = None, (), 0

    def value_numbers(self, steps: LiveSteps) -> Array:
        """Return the number of each episode's value, by episode row. Dead episodes may have -1."""
        last_steps, last_label_files, last_revision = self._read_from
        is_cache_valid = last_steps is steps and last_label_files is steps.labels.files
        if not is_cache_valid or last_revision != steps.revision:
            # If an exception ends this update halfway, the next call starts from scratch.
            self._read_from = None, (), 0
            if is_cache_valid:
                self._read_metas(steps, steps.episodes_changed_since(last_revision))
            else:
                self._clear()
                self._read_metas(steps, None)
            self._read_from = steps, steps.labels.files, steps.revision
        return self._number_by_episode

    def require(self, steps: LiveSteps) -> None:
        """Update the cache, and raise if no episode that it has seen has the key."""
        self.value_numbers(steps)
        if self.values == [None]:  # The key may be there all the same, with the value None.
            keys = {key: None for meta in steps.metas(steps.live_episodes()) for key in meta}
            if self._key not in keys:
                raise SchemaError(
                    f"No episode of table {steps.table!r} has {self._key!r} in its meta. The keys "
                    f"are: {listed(list(keys))}."
                )

    def values_of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """Return these episodes' values, as an array for a batch.

        The array is numeric if the values of all live episodes are numbers of one shape. Otherwise
        it holds objects.
        """
        self.require(steps)
        # With several layouts, the dtype depends on which episodes are live, so on the revision.
        has_mixed_layouts = len(self._layouts) > 1
        cache_key = len(self.values), steps.revision if has_mixed_layouts else 0
        if self._cached_array[0] != cache_key:
            values = self._values_without_dead(steps) if has_mixed_layouts else self.values
            self._cached_array = cache_key, _as_array(values)
        numbers = self._number_by_episode.take(episode_rows)
        result: Array = self._cached_array[1].take(numbers, axis=0)
        if result.dtype.kind == "O" and any(isinstance(value, dict | list) for value in result):
            # Return deep copies, so that a user who changes a batch does not change the cache.
            return objects(json.loads(json.dumps(result.tolist())), len(result))
        return result

    def _values_without_dead(self, steps: LiveSteps) -> list[Any]:
        """Return `values`, with a live value in place of each that only dead episodes have.

        The numbering stays the same, and dead values no longer affect the dtype or the shape.
        """
        live_numbers = set(self._number_by_episode.take(steps.live_episodes()).tolist())
        stand_in = self.values[min(live_numbers, default=0)]
        return [
            value if number in live_numbers else stand_in
            for number, value in enumerate(self.values)
        ]

    def _read_metas(self, steps: LiveSteps, changed_rows: Array | None) -> None:
        """Read the values of the live, unread episodes among `changed_rows`; with None, of all."""
        self._number_by_episode = grown(self._number_by_episode, steps.episode_count, _UNREAD)
        if changed_rows is None:
            rows = steps.live_episodes()
        else:
            rows = changed_rows[self._number_by_episode[changed_rows] == _UNREAD]
        first, stop = steps.bounds(rows)
        rows = rows[first < stop]
        for row, meta in zip(rows.tolist(), steps.metas(rows), strict=True):
            value = meta.get(self._key)
            text = canonical_json(value)
            if text not in self._number_by_text:
                self._number_by_text[text] = len(self.values)
                self.values.append(value)
                self.canonical_texts.append(text)
                array = _as_array([value])
                self._layouts.add((array.dtype, array.shape))
            self._number_by_episode[row] = self._number_by_text[text]


def _int_if_whole(text: str) -> float:
    """Parse a JSON float, giving an int for such as "1.0"."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _as_array(values: list[Any]) -> Array:
    """Return a numeric array if one holds all `values` exactly, or else a 1-D array of objects."""
    if len({np.array(value, object).shape for value in values}) == 1:
        elements = np.array(values, object)
        if all(isinstance(element, int | float) for element in elements.flat):
            numbers = np.array(elements.tolist())
            is_nan = elements != elements
            is_exact = (numbers.astype(object) == elements) | is_nan
            if numbers.dtype.kind != "O" and is_exact.all():
                return numbers
    return objects(values, len(values))
