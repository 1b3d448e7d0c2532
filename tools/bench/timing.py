"""Times contenders in interleaved rounds, so that a busy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 9
_ROUND_SECONDS = 0.2


def race(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each contender's median seconds a call, after a round to warm up."""
    rounds = [
        {name: _seconds_a_call(work) for name, work in contenders.items()}
        for _ in range(_ROUNDS + 1)
    ]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in contenders}


def _seconds_a_call(work: Callable[[], object]) -> float:
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _ROUND_SECONDS:
        work()
        calls += 1
    return seconds / calls
