"""Runs code many times, and looks for whatever grows in step with the runs."""

import array
import collections
import contextlib
import gc
import os
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import psutil
from scipy.stats import linregress

from diskreplay._util import validation
from diskreplay.errors import WrongTypeError
from diskreplay.read.cache.chunk_cache import cached_bytes
from diskreplay.read.cache.mapper import resident_bytes

_FRAMES = 20
# Each frame that is traced adds about as much time as the code itself takes. Three are enough to
# tell apart the callers of a shared helper, but too few to show a user where a leak comes from.
_SCREENING_FRAMES = 3
_SCREENED_FROM_REPEATS = 100
# A helper's allocations of varying size can hide a leak's bytes, but not its blocks. So the
# screening also follows each group's number of blocks, at this many bytes each.
_BYTES_PER_BLOCK = 32
_IGNORED = ("tracemalloc", "pycharm", "thirdparty_files/psutil", os.path.dirname(psutil.__file__))
# A traceback as tracemalloc records it: files and line numbers, the innermost first.
_Frames = tuple[tuple[str, int], ...]
# These stand in for the tracebacks of what tracemalloc cannot see.
_NATIVE: _Frames = (("<resident memory outside Python>", 0),)
_DESCRIPTORS: _Frames = (("<open file descriptors>", 0),)
# The increase that a leak exceeds, and pairs of a slope and a correlation that it exceeds.
_Limits = tuple[int, list[tuple[float, float]]]
_PYTHON_LIMITS: _Limits = 1000, [(40, 0.85), (20, 0.9), (10, 0.95)]
_LIMITS: dict[_Frames, _Limits] = {
    _NATIVE: (256 << 10, [(512, 0.9)]),
    _DESCRIPTORS: (2, [(0.01, 0.9)]),
}
# The interpreter itself starts with some hundred frozen objects.
_FROZEN_BY_CALLER = 1000

# A description, the code, and its default number of repeats.
Check = tuple[str, Callable[[], object], int]
_Histories = dict[_Frames, "array.array[int]"]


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
    repeats = validation.whole("repeats", repeats, 2)
    trials, warmup = (
        validation.whole("max_num_trials", max_num_trials, 1),
        validation.whole("warmup", warmup),
    )
    if repeats >= _SCREENED_FROM_REPEATS and not tracemalloc.is_tracing():
        screening = {"screening": repeats}
        if not _run_trials(code, init, warmup, screening, _SCREENING_FRAMES):
            return []
    lengths = {f"trial {trial}": repeats * trial for trial in range(1, trials + 1)}
    suspects = _run_trials(code, init, warmup, lengths, _FRAMES)
    _print_ranking(suspects)
    return suspects


def _run_trials(
    code: Callable[[], object],
    init: Callable[[], object] | None,
    warmup: int,
    lengths: dict[str, int],
    frames: int,
) -> list[Suspect]:
    """What grows in each of the trials, whose names and numbers of runs are in `lengths`."""
    found: dict[_Frames, Suspect] = {}
    with _tracing(frames) as is_own_tracing:
        for name, runs in lengths.items():
            if init is not None:
                init()
            watched = set(found) or None
            forget_first = is_own_tracing and watched is None
            is_screening = frames == _SCREENING_FRAMES
            histories = _histories(
                code, warmup, runs, watched, forget_first=forget_first, count_blocks=is_screening
            )
            found = _suspects(histories)
            print(f" {name}: {len(found)} suspects")
            if not found:
                break
    return sorted(found.values(), key=lambda suspect: -suspect.memory_increase)


@contextlib.contextmanager
def _tracing(frames: int) -> Iterator[bool]:
    """Trace through all trials: after a restart, a full cache would seem to fill again."""
    was_tracing, may_freeze = tracemalloc.is_tracing(), gc.get_freeze_count() < _FROZEN_BY_CALLER
    gc.collect()
    if may_freeze:  # Then a collection after each run need not walk all that was imported.
        gc.freeze()
    if not was_tracing:
        tracemalloc.start(frames)
    try:
        yield not was_tracing
    finally:
        if not was_tracing:
            tracemalloc.stop()
        if may_freeze:
            gc.unfreeze()


def _histories(
    code: Callable[[], object],
    warmup: int,
    runs: int,
    watched: set[_Frames] | None,
    *,
    forget_first: bool,
    count_blocks: bool,
) -> _Histories:
    """The size of each group of allocations after each run; 0 while it is absent."""
    histories: _Histories = {}
    for run in range(-warmup, runs):
        code()
        if forget_first and run == -warmup:
            tracemalloc.clear_traces()  # A first run's imports would make every snapshot slow.
        if run < 0:
            continue
        _free_garbage()
        _record(histories, run, runs, watched, count_blocks)
        # This empties the free lists. A snapshot fills them with untraced tuples, which would hide
        # the next tuples that `code` makes.
        gc.collect()
        if (run + 1) % 10 == 0:
            print(run + 1 if (run + 1) % 100 == 0 else ".", end="", flush=True)
    return histories


def _free_garbage() -> None:
    # The interpreter's cache of attribute lookups keeps up to 4,096 names that C code has made.
    # It fills so slowly that it would pass for a leak through two trials.
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()  # noqa: SLF001
    else:
        sys._clear_type_cache()  # noqa: SLF001
    gc.collect()


def _record(
    histories: _Histories, run: int, runs: int, watched: set[_Frames] | None, count_blocks: bool
) -> None:
    process = psutil.Process()
    traced = tracemalloc.get_traced_memory()[0] + tracemalloc.get_tracemalloc_memory()
    # A diskreplay cache is allocated at once, and becomes resident as it fills.
    sizes = {_NATIVE: process.memory_info().rss - traced - cached_bytes() - resident_bytes()}
    sizes[_DESCRIPTORS] = process.num_fds()
    if watched is None or watched - sizes.keys():
        for frames, blocks in _blocks_by_traceback(tracemalloc.take_snapshot()).items():
            sizes[frames] = sum(blocks)
            if count_blocks:
                sizes[(*frames, ("<blocks>", 0))] = len(blocks) * _BYTES_PER_BLOCK
    for frames, size in sizes.items():
        if watched is None or frames in watched:
            if frames not in histories:
                histories[frames] = array.array("q", bytes(8 * runs))
            histories[frames][run] = size


def _blocks_by_traceback(snapshot: tracemalloc.Snapshot) -> dict[_Frames, list[int]]:
    """The sizes that `snapshot.statistics("traceback")` sums, without its slow objects.

    Whatever this allocates is traced too, so it allocates nothing for each block.
    """
    blocks = collections.defaultdict(list)
    for _, size, frames, _ in snapshot.traces._traces:  # type: ignore[attr-defined]  # noqa: SLF001
        blocks[frames].append(size)
    return blocks


def _is_of_interest(frames: _Frames) -> bool:
    file = frames[0][0]
    if file == __file__ or any(part in file for part in _IGNORED):
        return False
    # What a measurement allocates through other modules is told by this module's innermost frame.
    own_lines = [line for name, line in frames if name == __file__]
    return not own_lines or own_lines[0] < _record.__code__.co_firstlineno


def _suspects(histories: _Histories) -> dict[_Frames, Suspect]:
    found = {}
    for frames, history in histories.items():
        least_increase, limits = _LIMITS.get(frames, _PYTHON_LIMITS)
        increase = history[-1] - history[0]
        late_increase = history[-1] - history[-1 - max(len(history) // 3, 1)]
        if increase > least_increase and late_increase > increase / 12 and _is_of_interest(frames):
            line = linregress(np.arange(len(history)), history)
            if any(line.slope > slope and line.rvalue > r for slope, r in limits):
                figures = increase, float(line.slope), float(line.rvalue), history.tolist()
                found[frames] = Suspect(tracemalloc.Traceback(frames), *figures)
    return found


def _print_ranking(suspects: list[Suspect]) -> None:
    if suspects:
        print("The worst suspect was allocated here:", *suspects[0].traceback.format(), sep="\n")
    for place, suspect in enumerate(suspects[:10], 1):
        print(
            f"{place}. {suspect.traceback[-1]}: grew by {suspect.memory_increase:,}, "
            f"{suspect.slope:,.1f} a run (r = {suspect.rvalue:.3f})"
        )
