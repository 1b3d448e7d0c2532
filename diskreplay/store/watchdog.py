"""Sees to it that a process which handles SIGTERM for us still dies of it.

Python runs a handler only when the main thread returns from C code, which may be never. So a
thread waits for the signal too, and flushes in the handler's place. If even that cannot run, or a
flush hangs, a deadline ends the process. All this needs the compiled `signal_relay`.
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

SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_SECONDS_FOR_THE_HANDLER = 0.5
_SECONDS_FOR_THE_GIL = 10
# What Slurm and Kubernetes allow by default before they kill.
_SECONDS_FOR_A_FLUSH = 30


class Watchdog:
    """One thread and one pipe, from `watch` until `stop`. `flush(number)` runs on that thread."""

    def __init__(self, flush: Callable[[int], None]) -> None:
        self._flush = flush
        self._pipe: tuple[int, int] | None = None
        self._is_flushing = False

    def watch(self, number: int, *, is_asked_for: bool) -> None:
        """While our handler has the place of the default action of one of `SIGNALS`.

        A program that has asked for the flush waits longer for the GIL.
        """
        # A container's first process does not die of a signal that it leaves unhandled.
        if signal_relay is None or os.getpid() == 1 or self._is_flushing:
            return
        if self._pipe is None:
            with ignoring_os_errors():  # Out of descriptors, the handler has to do alone.
                self._pipe = pipe = os.pipe()
                os.set_blocking(pipe[1], False)
                if not threads.start(lambda: self._serve(pipe)):
                    self.forget()
        if self._pipe is not None:
            seconds = _SECONDS_FOR_A_FLUSH if is_asked_for else _SECONDS_FOR_THE_GIL
            signal_relay.relay(number, self._pipe[1], seconds)

    def flush_begins(self) -> None:
        """For the handler, which then ends the process itself."""
        self._is_flushing = True
        if signal_relay is not None:
            signal_relay.set_seconds_left(_SECONDS_FOR_A_FLUSH)

    def stop(self) -> None:
        """Once none of the handlers is installed any more."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.write(pipe[1], b"\0")

    def forget(self) -> None:
        """Where there is no thread, as in a forked child."""
        pipe, self._pipe = self._pipe, None
        _close(pipe or ())

    def _serve(self, pipe: tuple[int, int]) -> None:
        if not (number := signal_relay.wait(pipe[0])):
            _close(pipe)
            return
        time.sleep(_SECONDS_FOR_THE_HANDLER)
        if not self._is_flushing:
            self.flush_begins()
            try:
                self._flush(number)
            finally:
                signal_relay.die(number)


def _close(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
