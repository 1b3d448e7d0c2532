"""One key of the episodes' meta, read once for each episode."""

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


def identity_of(value: Any) -> str:
    """The same for JSON values that are equal, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_whole_if_so), sort_keys=True)


class MetaKey:
    """Its distinct `values`, of which each episode has one. Without the key, that is None.

    It starts anew when it is shown another `LiveSteps`, or one with other labels.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._forget()

    def _forget(self) -> None:
        self.values: list[Any] = []
        self.identities: list[str] = []
        self._numbers: dict[str, int] = {}
        self._forms: set[tuple[np.dtype[Any], tuple[int, ...]]] = set()
        self._array: tuple[object, Array] = None, NO_INDEXES
        # By episode row: the number of its value. And what that was last brought up to.
        self._of_episodes = NO_INDEXES
        self._seen: tuple[LiveSteps | None, Sequence[LabelFile], int] = None, (), 0

    def numbers(self, steps: LiveSteps) -> Array:
        """For each live episode's row, the index of its value. Other rows may have -1."""
        seen, labels, revision = self._seen
        is_same = seen is steps and labels is steps.labels.files
        if not is_same or revision != steps.revision:
            self._seen = None, (), 0
            if not is_same:
                self._forget()
            self._read(steps, steps.episodes_changed_since(revision) if is_same else None)
            self._seen = steps, steps.labels.files, steps.revision
        return self._of_episodes

    def require(self, steps: LiveSteps) -> None:
        """Raise if no episode has had the key."""
        self.numbers(steps)
        if self.values == [None]:
            keys = {key: None for meta in steps.metas(steps.live_episodes()) for key in meta}
            if self._key not in keys:
                raise SchemaError(
                    f"No episode of table {steps.table!r} has {self._key!r} in its meta. The keys "
                    f"are: {listed(list(keys))}."
                )

    def of(self, steps: LiveSteps, episode_rows: Array) -> Array:
        """These episodes' values: numbers if all live ones have such in one shape, or objects."""
        self.require(steps)
        # Values of several forms may come to have one, when episodes go.
        now = len(self.values), steps.revision if len(self._forms) > 1 else 0
        if self._array[0] != now:
            values = self.values
            if len(self._forms) > 1:
                live = set(self._of_episodes.take(steps.live_episodes()).tolist())
                other = values[min(live, default=0)]
                values = [each if n in live else other for n, each in enumerate(values)]
            self._array = now, _as_array(values)
        found: Array = self._array[1].take(self._of_episodes.take(episode_rows), axis=0)
        if found.dtype.kind == "O" and any(isinstance(v, dict | list) for v in found):
            return objects(json.loads(json.dumps(found.tolist())), len(found))
        return found

    def _read(self, steps: LiveSteps, rows: Array | None) -> None:
        self._of_episodes = grown(self._of_episodes, steps.episode_count, _UNREAD)
        rows = steps.live_episodes() if rows is None else rows[self._of_episodes[rows] == _UNREAD]
        first, stop = steps.bounds(rows)
        rows = rows[first < stop]
        for row, meta in zip(rows.tolist(), steps.metas(rows), strict=True):
            identity = identity_of(value := meta.get(self._key))
            if (number := self._numbers.setdefault(identity, len(self.values))) == len(self.values):
                self.values.append(value)
                self.identities.append(identity)
                self._forms.add(((own := _as_array([value])).dtype, own.shape))
            self._of_episodes[row] = number


def _whole_if_so(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _as_array(values: list[Any]) -> Array:
    if len({np.array(value, object).shape for value in values}) == 1:
        flat = np.array(values, object)
        if all(isinstance(each, int | float) for each in flat.flat):
            numbers = np.array(flat.tolist())
            is_exact = (numbers.astype(object) == flat) | (flat != flat)
            if numbers.dtype.kind != "O" and is_exact.all():
                return numbers
    return objects(values, len(values))
