"""Runs code many times, and looks for whatever grows in step with the runs."""

import array
import contextlib
import functools
import gc
import os
import tracemalloc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import psutil
from scipy.stats import linregress

from diskreplay import _options
from diskreplay.errors import WrongTypeError
from diskreplay.store.cache import cached_bytes

_FRAMES = 20
_IGNORED = ("tracemalloc", "pycharm", "thirdparty_files/psutil", os.path.dirname(psutil.__file__))
# These stand in for the tracebacks of what tracemalloc cannot see.
_NATIVE = tracemalloc.Traceback((("<resident memory outside Python>", 0),))
_DESCRIPTORS = tracemalloc.Traceback((("<open file descriptors>", 0),))
# The increase that a leak exceeds, and pairs of a slope and a correlation that it exceeds.
_Limits = tuple[int, list[tuple[float, float]]]
_PYTHON_LIMITS: _Limits = 1000, [(40, 0.85), (20, 0.9), (10, 0.95)]
_LIMITS: dict[tracemalloc.Traceback, _Limits] = {
    _NATIVE: (256 << 10, [(512, 0.9)]),
    _DESCRIPTORS: (2, [(0.01, 0.9)]),
}
# The interpreter itself starts with some hundred frozen objects.
_FROZEN_BY_CALLER = 1000

_Histories = dict[tracemalloc.Traceback, "array.array[int]"]


class Suspect(NamedTuple):
    """Something that grew steadily: by `slope` a run, with the correlation `rvalue`.

    `hist` has its size after each run. Sizes are bytes, except for file descriptors.
    """

    traceback: tracemalloc.Traceback
    memory_increase: int
    slope: float
    rvalue: float
    hist: list[int]


def find_leaks(
    code: Callable[[], object],
    repeats: int,
    max_num_trials: int = 3,
    init: Callable[[], object] | None = None,
    *,
    warmup: int = 0,
) -> list[Suspect]:
    """The suspects that grow in every trial, largest first. Prints its progress.

    Trial j, from 1, calls `init`, runs `code` `warmup` times, and then `repeats * j` times while
    it measures. What stops growing before the last third of a trial is a cache, not a leak.
    """
    if not callable(code):
        raise WrongTypeError(f"code must be a function, got {code!r:.60}.")
    repeats = _options.whole("repeats", repeats, 2)
    trials, warmup = (
        _options.whole("max_num_trials", max_num_trials, 1),
        _options.whole("warmup", warmup),
    )
    suspects: list[Suspect] = []
    with _tracing() as is_own_tracing:
        for trial in range(1, trials + 1):
            watched = {suspect.traceback for suspect in suspects} if suspects else None
            if init is not None:
                init()
            histories = _histories(
                code, warmup, repeats * trial, watched, forget_first=is_own_tracing and trial == 1
            )
            suspects = _suspects(histories)
            print(f" trial {trial}: {len(suspects)} suspects")
            if not suspects:
                break
    _print_ranking(suspects)
    return suspects


@contextlib.contextmanager
def _tracing() -> Iterator[bool]:
    """Trace through all trials: after a restart, a full cache would seem to fill again."""
    was_tracing, may_freeze = tracemalloc.is_tracing(), gc.get_freeze_count() < _FROZEN_BY_CALLER
    gc.collect()
    if may_freeze:  # Then a collection after each run need not walk all that was imported.
        gc.freeze()
    if not was_tracing:
        tracemalloc.start(_FRAMES)
    try:
        yield not was_tracing
    finally:
        if not was_tracing:
            tracemalloc.stop()
        _is_of_interest.cache_clear()
        if may_freeze:
            gc.unfreeze()


def _histories(
    code: Callable[[], object],
    warmup: int,
    runs: int,
    watched: set[tracemalloc.Traceback] | None,
    *,
    forget_first: bool,
) -> _Histories:
    """The size of each group of allocations after each run; 0 while it is absent."""
    histories: _Histories = {}
    for run in range(-warmup, runs):
        code()
        if forget_first and run == -warmup:
            tracemalloc.clear_traces()  # A first run's imports would make every snapshot slow.
        if run < 0:
            continue
        gc.collect()
        _record(histories, run, runs, watched)
        if (run + 1) % 10 == 0:
            print(run + 1 if (run + 1) % 100 == 0 else ".", end="", flush=True)
    return histories


def _record(
    histories: _Histories,
    run: int,
    runs: int,
    watched: set[tracemalloc.Traceback] | None,
) -> None:
    process = psutil.Process()
    traced = tracemalloc.get_traced_memory()[0] + tracemalloc.get_tracemalloc_memory()
    # A diskreplay cache is allocated at once, and becomes resident as it fills.
    sizes = {_NATIVE: process.memory_info().rss - traced - cached_bytes()}
    sizes[_DESCRIPTORS] = process.num_fds()
    if watched is None or watched - sizes.keys():
        groups = tracemalloc.take_snapshot().statistics("traceback")
        sizes |= {
            group.traceback: group.size for group in groups if _is_of_interest(group.traceback)
        }
    for traceback, size in sizes.items():
        if watched is None or traceback in watched:
            if traceback not in histories:
                histories[traceback] = array.array("q", bytes(8 * runs))
            histories[traceback][run] = size


@functools.cache
def _is_of_interest(traceback: tracemalloc.Traceback) -> bool:
    file = traceback[-1].filename
    if file == __file__ or any(part in file for part in _IGNORED):
        return False
    # What a measurement allocates through other modules is told by this module's last frame.
    own_lines = [frame.lineno for frame in traceback if frame.filename == __file__]
    return not own_lines or own_lines[-1] < _record.__code__.co_firstlineno


def _suspects(histories: _Histories) -> list[Suspect]:
    found = []
    for traceback, history in histories.items():
        least_increase, limits = _LIMITS.get(traceback, _PYTHON_LIMITS)
        increase = history[-1] - history[0]
        late_increase = history[-1] - history[-1 - max(len(history) // 3, 1)]
        if increase > least_increase and late_increase > increase / 12:
            line = linregress(np.arange(len(history)), history)
            if any(line.slope > slope and line.rvalue > r for slope, r in limits):
                figures = increase, float(line.slope), float(line.rvalue), history.tolist()
                found.append(Suspect(traceback, *figures))
    return sorted(found, key=lambda suspect: -suspect.memory_increase)


def _print_ranking(suspects: list[Suspect]) -> None:
    if suspects:
        print("The worst suspect was allocated here:", *suspects[0].traceback.format(), sep="\n")
    for place, suspect in enumerate(suspects[:10], 1):
        print(
            f"{place}. {suspect.traceback[-1]}: grew by {suspect.memory_increase:,}, "
            f"{suspect.slope:,.1f} a run (r = {suspect.rvalue:.3f})"
        )
