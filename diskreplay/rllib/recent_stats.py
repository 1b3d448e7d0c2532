"""Statistics over recent values and timings, for the buffers' `stats()`."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array

_VALUES_KEPT = 1000
_TIMES_KEPT = 10


class RecentValues:
    """Counts all values pushed, and keeps the last 1,000 for statistics."""

    def __init__(self, name: str) -> None:
        self.count = 0
        self._name = name
        self._values: Array = np.zeros(0)

    def push(self, values: Array) -> None:
        """Add values, oldest first."""
        self.count += len(values)
        self._values = np.concatenate([self._values, values[-_VALUES_KEPT:]])[-_VALUES_KEPT:]

    def stats(self) -> dict[str, Any]:
        """Return `<name>_count`, `<name>_mean`, `<name>_std` and `<name>_quantiles`."""
        values = self._values
        stats = {"count": self.count, "mean": np.nan, "std": np.nan, "quantiles": []}
        if len(values):
            stats["mean"] = float(values.mean())
            stats["std"] = float(values.std())
            stats["quantiles"] = np.percentile(values, [0, 10, 50, 90, 100]).tolist()
        return {f"{self._name}_{key}": value for key, value in stats.items()}


class CallTimer:
    """Measures the mean duration of the last ten calls of a method."""

    def __init__(self) -> None:
        self._seconds: collections.deque[float] = collections.deque(maxlen=_TIMES_KEPT)

    @property
    def milliseconds(self) -> float:
        """The mean duration, or 0.0 before the first call."""
        return round(1000 * sum(self._seconds) / max(len(self._seconds), 1), 3)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Time one call. A call that raises is not counted."""
        started = time.perf_counter()
        yield
        self._seconds.append(time.perf_counter() - started)
