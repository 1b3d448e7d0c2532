"""Prefetches batches in a thread while the caller trains, for `Sampler.batches`.

Two promises shape it:

- Timing changes no batch. Each is drawn from the table as it was when `take` requested it.
- No batch is skipped. If the user turns to another call, `cancel` undoes the draws of the batches
  that were not taken, so the sampler goes on as if they had never been read.

Handing a batch over from a thread takes longer than a quick draw. So while draws are quick, `take`
makes them itself, just as far ahead, which by the first promise changes no batch.
"""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from diskreplay._runtime import threads
from diskreplay._runtime.locks import reentry_error
from diskreplay.errors import DiskReplayError
from diskreplay.read.store_reader import ReadPoint, StoreReader

Batch = dict[str, Any]
Undo = Callable[[], None]

# About what a thread costs the caller for each batch, in starting it and in waiting for the GIL.
_QUICK_SECONDS = 150e-6


class ReadAhead:
    """A queue of batches, which a short-lived thread fills whenever `take` requests more.

    The thread has the store reader's lock before `take` returns, and keeps it until it has drawn
    all requested batches. So the caller's next read or priority update comes after those draws.
    Adds need not wait, because the thread does not see them. `take` holds no lock while it
    waits, so a signal handler or a fork cannot find one held.

    Args:
        store_reader: Supplies the lock, and the table as it was at each request.
        prepare_undo: Returns a function that undoes the draws which follow.
        draw: Draws the next batch. It is called with the lock.
    """

    def __init__(
        self, store_reader: StoreReader, prepare_undo: Callable[[], Undo], draw: Callable[[], Batch]
    ) -> None:
        self._store_reader = store_reader
        self._lock = store_reader.lock
        self._prepare_undo = prepare_undo
        self._draw = draw
        self._process_id = os.getpid()
        # For each finished draw, oldest first: how to undo it, and its batch or its error.
        self._ready: collections.deque[tuple[Undo, Batch | BaseException]] = collections.deque()
        # Counts of batches since the start. The thread draws until `_drawn` is `_requested`.
        self._taken = self._drawn = self._requested = 0
        # By the number of each batch that is yet to be drawn: the store when it was requested.
        self._read_points: dict[int, ReadPoint] = {}
        # Whether a thread has the lock, and will check for further requests before it stops.
        self._is_working = False
        self._is_cancelled = False
        # Whether the last draw was quick, and needed no chunk that the cache lacked.
        self._was_quick = False
        self._waiter = threads.Waiter()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which lacks the thread and must draw its own batches."""
        return os.getpid() != self._process_id

    def take(self, depth: int) -> Batch | None:
        """Return the next batch, or raise its error, and have `depth` further batches drawn.

        Returns None if no thread can be started, or after `cancel`. The caller then draws itself.
        """
        if self._lock.is_held_here():  # The thread could never get the lock.
            raise reentry_error()
        requested = self._taken + depth + 1
        read_point = self._store_reader.latest_point()
        for number in range(self._requested, requested):
            self._read_points[number] = read_point
        self._requested = requested
        if self._was_quick and not self._is_working:
            self._lock.read(self._work_here)
        elif not self._wait_for_thread():
            return None
        try:
            _, batch = self._ready.popleft()
        except IndexError:  # Another thread or a signal handler has called `cancel`.
            return None
        self._taken += 1
        if isinstance(batch, BaseException):
            raise batch
        return batch

    def cancel(self) -> None:
        """Undo the draws that were not taken, and draw no more. The caller holds the lock."""
        self._is_cancelled = True
        self._waiter.wake()
        undos = []
        try:
            # Another thread's `take` may be popping from the left. Popping from the right ensures
            # that every batch which is undone was drawn after every batch that `take` gets.
            while True:
                undos.append(self._ready.pop()[0])
        except IndexError:  # The queue is empty.
            pass
        finally:
            if undos:
                undos[-1]()  # Undoing the oldest draw undoes the later ones too.

    def _wait_for_thread(self) -> bool:
        """Have a thread draw what is requested, and wait for a batch. False if none can start."""
        if not self._is_working and not threads.start(lambda: self._lock.read(self._work)):
            return False
        # A ready batch is not enough. The thread must also have the lock or have finished, or the
        # caller's next update could overtake the draws that were just requested.
        self._waiter.wait_until(
            lambda: (
                self._is_cancelled
                or (self._ready and (self._is_working or self._drawn >= self._requested))
            )
        )
        return True

    def _work(self) -> None:
        """Draw the requested batches. This runs in the thread, with the lock."""
        while self._keep_working():
            self._draw_next()

    def _work_here(self) -> None:
        """Draw the requested batches in the caller's thread, with the lock."""
        while self._drawn < self._requested and not self._is_cancelled:
            self._draw_next()

    def _draw_next(self) -> None:
        """Queue the next batch, or its error.

        What a signal handler raises belongs to no batch, and must not wait for one's turn. A
        handler's calls can raise the same errors as a draw, but only the draw's come again.
        """
        cache, undo = self._store_reader.cache, self._prepare_undo()
        read_point = self._read_points.pop(self._drawn)
        decoded_chunks, started = cache.decoded_chunks, time.perf_counter()
        try:
            batch: Batch | BaseException = self._store_reader.read_at(read_point, self._draw)
        except BaseException as error:
            is_in_caller = not self._is_working
            if is_in_caller and not self._is_repeated(error, read_point, undo):
                raise
            batch = error  # `take` raises it when this batch's turn comes.
        self._ready.append((undo, batch))
        self._drawn += 1
        is_in_time = time.perf_counter() - started < _QUICK_SECONDS
        self._was_quick = is_in_time and cache.decoded_chunks == decoded_chunks

    def _is_repeated(self, error: BaseException, read_point: ReadPoint, undo: Undo) -> bool:
        """Whether the draw that `undo` undoes fails with that kind of `error` when made again."""
        if not isinstance(error, DiskReplayError):
            return False
        undo()
        try:
            self._store_reader.read_at(read_point, self._draw)
        except type(error):
            return True
        undo()
        return False

    def _keep_working(self) -> bool:
        """Decide whether the thread draws another batch, and wake a `take` that is waiting."""
        # Atomic (see _runtime/atomic.py). Otherwise `take` could ask for another batch just after
        # the comparison, still see `_is_working`, and rely on a thread that is about to stop.
        self._is_working = self._drawn < self._requested and not self._is_cancelled
        self._waiter.wake()
        return self._is_working
