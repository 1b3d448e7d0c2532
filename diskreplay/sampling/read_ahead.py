"""Draws batches in a thread while the caller trains."""

import collections
import os
from collections.abc import Callable
from typing import Any

from diskreplay._runtime import threads
from diskreplay._runtime.locks import reentry_error
from diskreplay.read.store_reader import ReadPoint, StoreReader

Batch = dict[str, Any]
Undo = Callable[[], None]


class ReadAhead:
    """Timing changes no batch: each is drawn from the table as it was when `take` asked for it.

    The thread takes the source's gate before `take` returns, and keeps it until it is done, so the
    caller's next read or update comes after those draws. Adds need not wait, since they are not
    seen. `take` holds no lock, which a signal handler or a fork could find held.
    """

    def __init__(
        self, store_reader: StoreReader, checkpoint: Callable[[], Undo], draw: Callable[[], Batch]
    ) -> None:
        self._store_reader = store_reader
        self._lock = store_reader.lock
        self._checkpoint = checkpoint
        self._draw = draw
        self._process = os.getpid()
        # Each batch or error, after the way to undo its draw.
        self._ready: collections.deque[tuple[Undo, Batch | BaseException]] = collections.deque()
        # Counts of batches since the start. The thread draws until `_drawn` is `_wanted`.
        self._taken = self._wanted = self._drawn = 0
        # By count: the moment at which each batch was asked for, until it is drawn.
        self._moments: dict[int, ReadPoint] = {}
        self._is_working = self._is_recalled = False
        self._waiter = threads.Waiter()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, where the thread is gone and the batches are not ours."""
        return os.getpid() != self._process

    def take(self, depth: int) -> Batch | None:
        """The next batch, behind which `depth` more are drawn. None if the caller must draw it."""
        if self._lock.is_held_here():
            raise reentry_error()
        wanted = self._taken + depth + 1
        self._moments.update(
            dict.fromkeys(range(self._wanted, wanted), self._store_reader.latest_point())
        )
        self._wanted = wanted
        if not self._is_working and not threads.start(lambda: self._lock.read(self._work)):
            return None
        self._waiter.wait_until(
            lambda: (
                self._is_recalled
                or (self._ready and (self._is_working or self._drawn >= self._wanted))
            )
        )
        try:
            _, batch = self._ready.popleft()
        except IndexError:  # Another thread or a signal handler has recalled it.
            return None
        self._taken += 1
        if isinstance(batch, BaseException):
            raise batch
        return batch

    def recall(self) -> None:
        """Undo the draws that were not taken, and draw no more. The caller holds the gate."""
        self._is_recalled = True
        self._waiter.wake()
        undos = []
        try:
            while True:  # From the right, so that all of them come after any that `take` gets.
                undos.append(self._ready.pop()[0])
        except IndexError:
            pass
        finally:
            if undos:
                undos[-1]()

    def _work(self) -> None:
        while self._is_wanted():
            undo, moment = self._checkpoint(), self._moments.pop(self._drawn)
            try:
                batch: Batch | BaseException = self._store_reader.read_at(moment, self._draw)
            except BaseException as error:  # `take` raises it, in its turn.
                batch = error
            self._ready.append((undo, batch))
            self._drawn += 1

    def _is_wanted(self) -> bool:
        # Atomic (see _runtime/atomic.py). Otherwise `take` could ask for another batch just after
        # the comparison, still see `_is_working`, and rely on a thread that is about to stop.
        self._is_working = self._drawn < self._wanted and not self._is_recalled
        self._waiter.wake()
        return self._is_working
