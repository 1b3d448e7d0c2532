"""Draws batches in a thread while the caller trains."""

import collections
import threading
from collections.abc import Callable
from typing import Any

from diskreplay.sampling.engine import Engine
from diskreplay.store.session import Session

Batch = dict[str, Any]


class ReadAhead:
    """The thread takes the session's lock before `take` returns, and keeps it until it is done.

    So whatever the caller does next comes after those draws, and timing changes no batch.
    """

    def __init__(self, session: Session, engine: Engine, draw: Callable[[], Batch]) -> None:
        self._session = session
        self._engine = engine
        self._draw = draw
        self._changed = threading.Condition()
        # Each batch or error, after the way to undo its draw.
        self._ready: collections.deque[tuple[Callable[[], None], Batch | Exception]] = (
            collections.deque()
        )
        self._wanted = 0
        self._is_working = False

    def take(self, depth: int) -> Batch:
        """The next batch. `depth` more are drawn behind it."""
        with self._changed:
            while True:
                self._wanted = depth + 1 - len(self._ready)
                if not self._is_working:
                    threading.Thread(
                        target=self._work, name="diskreplay-prefetch", daemon=True
                    ).start()
                    self._changed.wait_for(lambda: self._is_working or not self._wanted)
                self._changed.wait_for(lambda: self._ready or not self._is_working)
                if self._ready:  # Unless another thread has recalled them.
                    _, batch = self._ready.popleft()
                    break
        if isinstance(batch, Exception):
            raise batch
        return batch

    def recall(self) -> None:
        """Undo the draws that were not taken. The caller holds the session's lock."""
        with self._changed:
            if self._ready:
                self._ready[0][0]()
                self._ready.clear()

    def _work(self) -> None:
        with self._session.lock:
            while self._is_wanted():
                undo = self._engine.checkpoint()
                try:
                    batch: Batch | Exception = self._draw()
                except Exception as error:  # `take` raises it, in its turn.
                    batch = error
                with self._changed:
                    self._ready.append((undo, batch))
                    self._wanted -= 1

    def _is_wanted(self) -> bool:
        with self._changed:
            self._is_working = self._wanted > 0
            self._changed.notify_all()
            return self._is_working
