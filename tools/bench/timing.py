"""Times contenders in interleaved rounds, so that a busy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

_ROUNDS = 7
_ROUND_SECONDS = 0.15

Work = Callable[[], object]


class Result(NamedTuple):
    """Our time beside a peer's, in seconds."""

    work: str
    peer: str
    ours: float
    theirs: float

    def __str__(self) -> str:
        ratio = f"{self.ours / self.theirs:.{2 + (self.ours > self.theirs)}g}"
        return f"| {self.work} | {told(self.ours)} | {self.peer} | {told(self.theirs)} | {ratio} |"


def race(contenders: Mapping[str, Work]) -> dict[str, float]:
    """Each contender's median seconds a call, after a round to warm up."""
    timers = {name: lambda work=work: _seconds_a_call(work) for name, work in contenders.items()}
    return medians(timers, _ROUNDS + 1, skipped=1)


def medians(
    timers: Mapping[str, Callable[..., float]], rounds: int, skipped: int = 0
) -> dict[str, float]:
    """The median of what each timer returns, over interleaved rounds."""
    found = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)][skipped:]
    return {name: statistics.median(each[name] for each in found) for name in timers}


def seconds(work: Work) -> float:
    """The time of one call."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def against(work: str, times: Mapping[str, float]) -> list[Result]:
    """A result for each contender but "ours"."""
    peers = [peer for peer in times if peer != "ours"]
    return [Result(work, peer, times["ours"], times[peer]) for peer in peers]


def told(time_taken: float) -> str:
    """Seconds, in a fitting unit."""
    scale, unit = (1e6, "µs") if time_taken < 1e-3 else (1e3, "ms") if time_taken < 1 else (1, "s")
    return f"{time_taken * scale:.3g} {unit}"


def _seconds_a_call(work: Work) -> float:
    started, calls = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < _ROUND_SECONDS:
        work()
        calls += 1
    return passed / calls
