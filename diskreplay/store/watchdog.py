"""Makes sure that SIGTERM and SIGHUP still kill the process, although we handle them to flush.

Python runs a handler only when the main thread returns from C code, which may be never. So:

1. A C handler, the *relay*, writes the signal's number to a pipe, and then notifies Python.
2. The watchdog's thread reads the pipe. If the Python handler has not started after half a second,
   this thread flushes in its place, and kills the process.
3. A countdown in C kills the process if that thread cannot get the GIL, or if a flush hangs.

The C code is in `signal_relay.pyx`. If it was not compiled, the watchdog does nothing.
"""

import os
import signal
import time
from collections.abc import Callable

from diskreplay._runtime import threads
from diskreplay.errors import ignoring_os_errors

try:
    from diskreplay.store import signal_relay
except ImportError:  # Installed without a C compiler.
    signal_relay = None  # type: ignore[assignment]

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# How long the main thread gets to start the handler, and the watchdog to get the GIL.
_SECONDS_FOR_THE_HANDLER = 0.5
_SECONDS_FOR_THE_GIL = 10
# What Slurm and Kubernetes allow by default before they kill.
_SECONDS_FOR_A_FLUSH = 30


class Watchdog:
    """Owns one thread and one pipe, from the first `watch` until `stop`.

    If the main thread is stuck, the watchdog's thread calls `flush` with the signal's number.
    """

    def __init__(self, flush: Callable[[int], None]) -> None:
        self._flush = flush
        # The descriptors for reading and for writing, while the thread runs.
        self._pipe: tuple[int, int] | None = None
        self._is_flushing = False

    def watch(self, number: int, *, is_requested: bool) -> None:
        """Start relaying a termination signal, whose default action our handler has replaced.

        `is_requested` says that the program named the signal in `flush_on`. The countdown then
        waits longer for the GIL.
        """
        # A container's first process does not die of a signal that it leaves unhandled.
        if signal_relay is None or os.getpid() == 1 or self._is_flushing:
            return
        if self._pipe is None:
            with ignoring_os_errors():  # Without descriptors, there is no watchdog.
                self._pipe = pipe = os.pipe()
                os.set_blocking(pipe[1], False)
                if not threads.start(lambda: self._serve(pipe)):
                    self.discard_pipe()
        if self._pipe is not None:
            seconds = _SECONDS_FOR_A_FLUSH if is_requested else _SECONDS_FOR_THE_GIL
            signal_relay.relay(number, self._pipe[1], seconds)

    def begin_flush(self) -> None:
        """Note that the caller will flush and then end the process, and give it time for that."""
        self._is_flushing = True
        if signal_relay is not None:
            signal_relay.set_seconds_left(_SECONDS_FOR_A_FLUSH)

    def stop(self) -> None:
        """Make the thread close the pipe and end. Call this once no handler needs a watchdog."""
        pipe, self._pipe = self._pipe, None  # Atomic (see _runtime/atomic.py).
        if pipe is not None:
            os.write(pipe[1], b"\0")

    def discard_pipe(self) -> None:
        """Close the pipe when no thread reads it, as in a forked child."""
        pipe, self._pipe = self._pipe, None  # Atomic (see _runtime/atomic.py).
        _close(pipe or ())

    def _serve(self, pipe: tuple[int, int]) -> None:
        """Wait for a signal, and flush and die unless the main thread has begun to do that."""
        number = signal_relay.wait(pipe[0])
        if number == 0:  # `stop` wrote this.
            _close(pipe)
            return
        time.sleep(_SECONDS_FOR_THE_HANDLER)
        if not self._is_flushing:
            self.begin_flush()
            try:
                self._flush(number)
            finally:
                signal_relay.die(number)


def _close(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
