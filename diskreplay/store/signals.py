"""`flush_on`: a signal first flushes the open stores, and then does what it would have done.

Each signal gets one `_FlushHandler`, however many stores ask for it. The handler remembers the
signal's previous handler, and passes the signal on after the flush:

| The previous handler | After the flush |
|---|---|
| Ignores the signal | Nothing happens. |
| Is Python's own for Ctrl-C | It raises `KeyboardInterrupt` at once. |
| Is another function | It runs once the interrupted call of the store has ended. |
| Is the default action | We send the signal again under that action, which usually kills us. |

`watchdog.py` covers the case that the main thread is stuck in C code and cannot run the handler.
"""

import ctypes
import itertools
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FrameType

from diskreplay._runtime import lifecycle, threads
from diskreplay._runtime.locks import at_safe_point, call_each
from diskreplay.errors import DiskReplayError, SetAsideError, UsageError, WrongTypeError
from diskreplay.store.session import Session, flush_all
from diskreplay.store.watchdog import TERMINATION_SIGNALS, Watchdog
from diskreplay.write.writer import Writer

# No handler can be installed for the first two. After the others, Python cannot go on to run one.
_UNCATCHABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")

# The handlers that we installed and have not uninstalled. The program may have replaced some since.
_handlers: list["_FlushHandler"] = []


def checked(flush_on: object) -> list[int]:
    """Check the user's `flush_on` argument, and return its distinct signal numbers."""
    example = "flush_on must be a list of signals, such as [signal.SIGTERM]"
    if not isinstance(flush_on, Iterable) or isinstance(flush_on, str | bytes):
        raise WrongTypeError(f"{example}, got {flush_on!r:.80}.")
    numbers = list(itertools.islice(flush_on, signal.NSIG))
    for number in numbers:
        if isinstance(number, bool) or not isinstance(number, int):
            raise WrongTypeError(f"{example}, got {number!r:.80} in it.")
        if number not in signal.valid_signals():
            raise UsageError(f"{example}, and this system has no signal {number}.")
        for name in _UNCATCHABLE:
            if number == signal.Signals[name]:
                raise UsageError(f"{example}. Nothing can be flushed on {name}: leave it out.")
    if numbers and not threads.is_main():
        raise UsageError(
            "flush_on installs signal handlers, which only the main thread can do. Open the store "
            "there; other threads can then use it."
        )
    return list(dict.fromkeys(numbers))


def watch(session: Session, requested: Iterable[int] | None) -> None:
    """Flush `session` on the `requested` signals, until `forget` is called.

    With None, a session that writes gets the default signals, and one that only reads gets none.
    """
    writer = session.writer
    if requested is None and writer is None:
        return
    numbers = _default_signals() if requested is None else requested
    for number in numbers:
        handler = signal.getsignal(number)
        if not isinstance(handler, _FlushHandler):
            handler = _FlushHandler(number)
            _handlers.append(handler)
            signal.signal(number, handler)
        handler.is_requested |= requested is not None
        handler.add(session)
        handler.arm()
        if writer is not None:
            writer.before_first_add = _arm_all


def forget(session: Session) -> None:
    """Stop flushing `session` on signals, and uninstall the handlers that have nothing to flush."""
    for handler in list(_handlers):
        handler.remove(session)
        handler.uninstall_if_idle()


def _default_signals() -> list[int]:
    """Return those of SIGTERM and SIGHUP that we already handle, or that are free to handle.

    A signal is free if it has its default action and this thread may install handlers.
    """
    return [
        number
        for number in TERMINATION_SIGNALS
        if isinstance(signal.getsignal(number), _FlushHandler)
        or (threads.is_main() and _has_default_action(number))
    ]


def _has_default_action(number: int) -> bool:
    """Ask the system whether a signal has no handler. Python misses those that C code installs."""
    # Room for a `struct sigaction`, which begins with the handler.
    action = (ctypes.c_void_p * 64)()
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0] is None


def _arm_all() -> None:
    """Arm all handlers again.

    A framework may have installed a handler of its own for a while, and then put back either the
    default action, or our handler without the watchdog's relay.
    """
    if threads.is_main():
        for handler in list(_handlers):
            handler.arm()


class _WatchedSession:
    """Weak references to the parts of a session, so that a handler keeps no dropped handle alive.

    The parts are tracked separately because they can outlive the session: a writer and the savers
    keep themselves alive until they have flushed.
    """

    def __init__(self, session: Session) -> None:
        self.location = session.backend.location
        self.savers = session.savers  # This is a `WeakSet` already.
        self.store_reader = weakref.ref(session.store_reader)
        self._writer = None if session.writer is None else weakref.ref(session.writer)

    @property
    def writer(self) -> Writer | None:
        return self._writer() if self._writer else None

    def is_alive(self) -> bool:
        """Whether any part of the session still exists."""
        return bool(self.store_reader() or self.writer or self.savers)


class _FlushHandler:
    """Our handler for one signal. It flushes its sessions, and then acts as the previous handler.

    Attributes:
        number: The signal.
        is_fatal: The signal is SIGTERM or SIGHUP, and would have killed the process without us.
        is_requested: The program named the signal in `flush_on`, rather than getting it by default.
    """

    def __init__(self, number: int) -> None:
        # The key is `id(session.savers)`, which stays unique since the value refers to that set.
        # Any thread may change this dict without a lock, but only by one key at a time.
        self._sessions_by_id: dict[int, _WatchedSession] = {}
        self._previous = signal.getsignal(number)
        self.number = number
        self.is_fatal = number in TERMINATION_SIGNALS and self._previous is signal.SIG_DFL
        self.is_requested = False
        lifecycle.call_in_child(self, _FlushHandler._reset_in_child)

    @property
    def sessions(self) -> list[_WatchedSession]:
        return list(self._sessions_by_id.values())

    @property
    def is_installed(self) -> bool:
        """Whether Python has this object as the signal's handler now."""
        installed: object = signal.getsignal(self.number)
        return installed is self

    def add(self, session: Session) -> None:
        self.remove(session)
        self._sessions_by_id[id(session.savers)] = _WatchedSession(session)

    def remove(self, session: Session) -> None:
        """Forget `session`, and also all sessions that were dropped without `close`."""
        for watched in self.sessions:
            if watched.savers is session.savers or not watched.is_alive():
                self._sessions_by_id.pop(id(watched.savers), None)

    def arm(self) -> None:
        """For a fatal signal, reinstall this handler if need be, and have the watchdog back it up.

        A handler that the program has installed since is left alone.
        """
        if self.is_fatal and self.sessions and threads.is_main():
            if _has_default_action(self.number):
                signal.signal(self.number, self)
            if self.is_installed:
                _watchdog.watch(self.number, is_requested=self.is_requested)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous
        installed: object = signal.getsignal(number)
        is_called_by_later_handler = installed is not self
        if threads.is_in_uninterrupted():
            # We have interrupted a commit that could get no thread, as at exit. Let it end first.
            at_safe_point(partial(self, number, frame))
        elif previous is signal.SIG_IGN:
            self._flush()
        elif is_called_by_later_handler and self.is_fatal and not self.is_requested:
            # The program handles the signal itself. It may need time to end, or may go on running.
            self._flush()
        elif previous is signal.default_int_handler:
            # A `KeyboardInterrupt` does no harm in the middle of a call, so it need not wait.
            call_each([self._flush, partial(previous, number, frame)])
        elif callable(previous):
            # Flush now, because the interrupted call may take long. Flush again when that call has
            # ended, because it may still add a step.
            flush_and_pass_on = partial(call_each, [self._flush, partial(previous, number, frame)])
            call_each([self._flush, partial(at_safe_point, flush_and_pass_on)])
        else:
            if self.is_fatal:
                _watchdog.begin_flush()
            # Flush once without the locks first, because a stalled read may hold them for long.
            call_each([self._flush, partial(self._flush_and_take_default_action, self.sessions)])

    def uninstall_if_idle(self) -> None:
        """Put the previous handler back, if there is no session left to flush.

        That is not possible off the main thread, or once the program has installed another handler.
        This handler then stays, and only passes the signal on.
        """
        if not self.sessions and self.is_installed and threads.is_main():
            signal.signal(self.number, self._previous or signal.SIG_DFL)
            _handlers.remove(self)
        if not any(handler.is_fatal and handler.is_installed for handler in _handlers):
            _watchdog.stop()

    def _reset_in_child(self) -> None:
        """A child has nothing to flush, and must die of the signal even while it runs no Python."""
        self._sessions_by_id.clear()
        _watchdog.discard_pipe()
        self.uninstall_if_idle()

    def _flush(self) -> None:
        call_each([partial(_flush_session, watched) for watched in self.sessions])

    def _flush_and_take_default_action(self, sessions: Sequence[_WatchedSession]) -> None:
        """Lock and flush each session, and then let the signal have its default action.

        The locks stay held to the end, so that no other thread can complete a change that the flush
        has missed. A lock is held only during a call, so this recurses once for each session.
        """
        if not sessions:
            installed = signal.signal(self.number, signal.SIG_DFL)
            os.kill(os.getpid(), self.number)
            # We may still be alive: some signals only stop a process or do nothing, and none kills
            # a container's first process.
            signal.signal(self.number, installed)
            return
        first, *rest = sessions
        actions: list[Callable[[], object]] = [
            partial(_flush_session, first),
            partial(self._flush_and_take_default_action, rest),
        ]
        # Wrap the actions in each lock. The reader's becomes the outer one, as the lock order asks.
        for owner in (first.writer, first.store_reader()):
            if owner is not None:
                actions = [partial(owner.lock.run, call_each, actions)]
        call_each(actions)


def _flush_for_stuck_main_thread(number: int) -> None:
    """Flush on the watchdog's thread, in place of the handler of the signal `number`.

    Holding the locks could deadlock with a main thread that wakes up, so further adds are refused
    instead.
    """
    sessions = [
        watched for handler in _handlers if handler.number == number for watched in handler.sessions
    ]
    for watched in sessions:
        if (writer := watched.writer) is not None:
            writer.refuse_adds(f"The process is ending by {signal.Signals(number).name}.")
    call_each([partial(_flush_session, watched) for watched in sessions])


_watchdog = Watchdog(_flush_for_stuck_main_thread)


def _flush_session(watched: _WatchedSession) -> None:
    """Flush a session. If another signal's handler raises meanwhile, flush again and re-raise."""
    try:
        _flush_or_log(watched)
    except BaseException:
        _flush_or_log(watched)
        raise


def _flush_or_log(watched: _WatchedSession) -> None:
    """Flush a session, and log a failure, which must not come out of the interrupted code."""
    try:
        flush_all(watched.writer, watched.savers)
    except SetAsideError as error:
        lifecycle.log.warning("%s", error)
    except DiskReplayError:
        lifecycle.log.exception("diskreplay could not flush %s", watched.location)
