"""The base class of read-only sequences whose entries are read from disk on demand."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from diskreplay.errors import DiskReplayError

T = TypeVar("T")


class OutOfRangeError(DiskReplayError, IndexError):
    """An index outside the sequence."""


class DiskSequence(Sequence[T]):
    """List-style indexing and slicing, for subclasses that define `__len__` and `_read_entry`."""

    def __getitem__(self, key: Any) -> Any:
        count = len(self)
        if isinstance(key, slice):
            return [self._read_entry(index) for index in range(count)[key]]
        if not -count <= operator.index(key) < count:
            raise OutOfRangeError(f"There are {count:,} entries, so there is none at {key}.")
        return self._read_entry(operator.index(key) % count)

    @abstractmethod
    def _read_entry(self, index: int) -> T:
        """Read the entry at an index that has been checked, and is not negative."""
