"""`flush_on`: a signal first flushes some stores, and then does what it would have done."""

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
from diskreplay.store.watchdog import SIGNALS, Watchdog
from diskreplay.write.writer import Writer

# No handler can be installed for the first two. After the others, Python cannot go on to run one.
_UNCATCHABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")

_handlers: list["_Handler"] = []


def checked(flush_on: object) -> list[int]:
    """The `flush_on` argument as signal numbers."""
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


def _by_default() -> list[int]:
    """Those of SIGTERM and SIGHUP that we handle already, or that nothing does and we can."""
    return [
        number
        for number in SIGNALS
        if isinstance(signal.getsignal(number), _Handler)
        or (threads.is_main() and _has_default_action(number))
    ]


def _has_default_action(number: int) -> bool:
    """Python does not see a handler that C code has installed, so the system is asked."""
    action = (ctypes.c_void_p * 64)()  # A `struct sigaction`, which begins with the handler.
    ctypes.CDLL(None).sigaction(number, None, action)
    return action[0] is None


def watch(session: Session, asked: Iterable[int] | None) -> None:
    """Flush `session` on these signals, or on the default ones, until `forget`."""
    writer = session.writer
    for number in (_by_default() if writer else []) if asked is None else asked:
        handler = signal.getsignal(number)
        if not isinstance(handler, _Handler):
            _handlers.append(handler := _Handler(number))
            signal.signal(number, handler)
        handler.is_asked_for |= asked is not None
        handler.add(session)
        handler.arm()
        if writer is not None:
            writer.before_first_add = _arm_all


def _arm_all() -> None:
    """A framework may have borrowed a signal, and put back our handler or the default action."""
    if threads.is_main():
        for handler in list(_handlers):
            handler.arm()


def forget(session: Session) -> None:
    """Undo `watch`."""
    for handler in list(_handlers):
        handler.remove(session)
        handler.uninstall_if_idle()


class _Watched:
    """What a session has to flush, without keeping a dropped handle alive.

    A writer and the savers keep themselves alive until they have flushed.
    """

    def __init__(self, session: Session) -> None:
        self.location, self.savers = session.backend.location, session.savers
        self.store_reader = weakref.ref(session.store_reader)
        self._writer = session.writer and weakref.ref(session.writer)

    @property
    def writer(self) -> Writer | None:
        return self._writer() if self._writer else None

    def exists(self) -> bool:
        return bool(self.store_reader() or self.writer or self.savers)


class _Handler:
    """The handler of one signal, which stands in front of the earlier one."""

    def __init__(self, number: int) -> None:
        # Any thread may change it, one key at a time. A `_Watched` keeps its savers' id in use.
        self._stores_by_savers: dict[int, _Watched] = {}
        self.number = number
        self._earlier = signal.getsignal(number)
        self.is_fatal = number in SIGNALS and self._earlier is signal.SIG_DFL
        self.is_asked_for = False
        lifecycle.call_in_child(self, _Handler._forget_all)

    @property
    def stores(self) -> list[_Watched]:
        return list(self._stores_by_savers.values())

    def add(self, session: Session) -> None:
        self.remove(session)
        self._stores_by_savers[id(session.savers)] = _Watched(session)

    def remove(self, session: Session) -> None:
        """Also those that were dropped without `close`."""
        for store in self.stores:
            if store.savers is session.savers or not store.exists():
                self._stores_by_savers.pop(id(store.savers), None)

    def arm(self) -> None:
        """Stand in for the default action, with the watchdog, unless another handler does."""
        if self.is_fatal and self.stores and threads.is_main():
            if _has_default_action(self.number):
                signal.signal(self.number, self)
            installed: object = signal.getsignal(self.number)
            if installed is self:
                _watchdog.watch(self.number, is_asked_for=self.is_asked_for)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier
        installed: object = signal.getsignal(number)
        is_called_by_later_handler = installed is not self
        if threads.is_in_uninterrupted():  # At exit, where a commit has no thread of its own.
            at_safe_point(partial(self, number, frame))
        elif earlier is signal.SIG_IGN:
            self._flush()
        elif is_called_by_later_handler and self.is_fatal and not self.is_asked_for:
            # The program handles the signal itself, and may need time to end, or may go on.
            self._flush()
        elif earlier is signal.default_int_handler:  # It does no harm in the middle of a call.
            call_each([self._flush, partial(earlier, number, frame)])
        elif callable(earlier):
            # The call that is interrupted may take long, and may still add a step.
            then = partial(call_each, [self._flush, partial(earlier, number, frame)])
            call_each([self._flush, partial(at_safe_point, then)])
        else:
            if self.is_fatal:
                _watchdog.flush_begins()
            # First without the gates, which a stalled read may hold.
            call_each([self._flush, partial(self._flush_and_die, self.stores)])

    def uninstall_if_idle(self) -> None:
        """Put the earlier handler back. Where that cannot be done, this one only passes on."""
        installed: object = signal.getsignal(self.number)
        if not self.stores and installed is self and threads.is_main():
            signal.signal(self.number, self._earlier or signal.SIG_DFL)
            _handlers.remove(self)
        if not any(each.is_fatal and signal.getsignal(each.number) == each for each in _handlers):
            _watchdog.stop()

    def _forget_all(self) -> None:
        """A child has nothing to flush, and must die of the signal even while it runs no Python."""
        self._stores_by_savers.clear()
        _watchdog.forget()
        self.uninstall_if_idle()

    def _flush(self) -> None:
        call_each([partial(_save, store) for store in self.stores])

    def _flush_and_die(self, stores: Sequence[_Watched]) -> None:
        """The gates stay held from the flush on, so no other thread's change returns unsaved."""
        if stores:
            first, *rest = stores
            steps: list[Callable[[], object]] = [
                partial(_save, first),
                partial(self._flush_and_die, rest),
            ]
            for part in (first.writer, first.store_reader()):
                if part is not None:
                    steps = [partial(part.lock.run, call_each, steps)]
            call_each(steps)
            return
        installed = signal.signal(self.number, signal.SIG_DFL)
        os.kill(os.getpid(), self.number)
        # Some signals only stop a process or do nothing, and none ends a container's first one.
        signal.signal(self.number, installed)


def _flush_for_stuck_main_thread(number: int) -> None:
    """Adds are refused, since holding the gates could deadlock with a main thread that wakes."""
    stores = [store for each in _handlers if each.number == number for store in each.stores]
    for writer in filter(None, (store.writer for store in stores)):
        writer.refuse_adds(f"The process is ending by {signal.Signals(number).name}.")
    call_each([partial(_save, store) for store in stores])


_watchdog = Watchdog(_flush_for_stuck_main_thread)


def _save(store: _Watched) -> None:
    try:
        _save_or_log(store)
    except BaseException:  # Another signal's handler has raised, and so cut the flush short.
        _save_or_log(store)
        raise


def _save_or_log(store: _Watched) -> None:
    try:
        flush_all(store.writer, store.savers)
    except SetAsideError as error:
        lifecycle.log.warning("%s", error)
    except DiskReplayError:  # It must not come out of whatever call the signal interrupts.
        lifecycle.log.exception("diskreplay could not flush %s", store.location)
