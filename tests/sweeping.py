"""Makes something happen at one point in the middle of a call, as a signal handler could."""

import itertools
import sys
from unittest import mock


class Sweep:
    """Calls `event` at the `point`-th Python call that `run`'s action makes.

    With `lines`, the points are the library's lines instead, each the first time that it is reached
    from a line of its caller.
    """

    def __init__(self, point, event, *, lines=False):
        self.has_fired = False
        # Python drops what a finalizer raises, whoever raised it.
        self.was_dropped = False
        self._points, self._point = itertools.count(), point
        self._event, self._lines, self._seen = event, lines, set()

    def run(self, action):
        with mock.patch.object(sys, "unraisablehook", self._drop):
            return traced(self._trace, action)

    def _trace(self, frame, kind, _):
        if self.has_fired:
            return None
        if self._is_point(frame, kind) and next(self._points) == self._point:
            self.has_fired = True
            self._event()
        code = frame.f_code
        # No signal can keep a `with` from releasing its lock, but a trace function can.
        is_ours = "/diskreplay/" in code.co_filename and code.co_name != "_hold"
        return self._trace if self._lines and is_ours else None

    def _is_point(self, frame, kind):
        if not self._lines or kind != "line":
            return kind == "call" and not self._lines
        place = frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno
        is_new = place not in self._seen
        self._seen.add(place)
        return is_new

    def _drop(self, unraisable):
        if not isinstance(unraisable.exc_value, KeyboardInterrupt | TimeoutError):
            sys.__unraisablehook__(unraisable)
            return
        self.was_dropped = True


def traced(trace, action):
    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt
