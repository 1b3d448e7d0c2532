"""Lets the ranks of `torch.distributed` compare what they see.

Only ranks that ask at the same time hear each other. So no answer outlives its question, and a rank
that asks alone, as to look at one batch, changes nothing for later ones.
"""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.selectors import Shuffled

_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.005
_NO_MEETING = json.dumps({"number": 0, "waiting": {}, "last_answers": []})


def group_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if it is in a process group."""
    group = torch.distributed
    is_member = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if is_member else None


def all_answers(batchers: Sequence[Batcher], question: object, own_answer: Any) -> list[Any]:
    """Each rank's JSON answer about samplers like these; or only its own, if some do not ask."""
    if (place := group_rank()) is None:
        return [own_answer]
    rank, world_size = str(place[0]), place[1]
    # The shared store can outlive an elastic restart, with the answers of killed ranks.
    topic = question, os.environ.get("TORCHELASTIC_RESTART_COUNT"), *map(_description, batchers)
    key = f"diskreplay/{hashlib.sha256(repr(topic).encode()).hexdigest()}"

    def join(meeting: dict[str, Any]) -> dict[str, Any]:
        waiting = meeting["waiting"] | {rank: own_answer}
        if len(waiting) < world_size:
            return meeting | {"waiting": waiting}
        return {"number": meeting["number"] + 1, "waiting": {}, "last_answers": [*waiting.values()]}

    def leave(meeting: dict[str, Any]) -> dict[str, Any]:
        return meeting | {"waiting": {r: a for r, a in meeting["waiting"].items() if r != rank}}

    number, deadline = _change(key, join)["number"], time.monotonic() + _PATIENCE_SECONDS
    try:
        while json.loads(_shared().get(key))["number"] == number and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    finally:
        meeting = _change(key, leave)
    return [own_answer] if meeting["number"] == number else list(meeting["last_answers"])


def _shared() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()  # noqa: SLF001


def _change(key: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """Change a meeting atomically, and return what it was before."""
    found = _shared().compare_set(key, "", _NO_MEETING).decode()
    while True:
        before = dict(json.loads(found))
        wanted = json.dumps(change(before))
        if (found := _shared().compare_set(key, found, wanted).decode()) == wanted:
            return before


def _description(batcher: Batcher) -> tuple[object, ...]:
    """All that decides which steps a sampler can draw at one version, apart from its rank."""
    selector, episode_ids = batcher.selector, batcher.episode_ids
    if isinstance(selector, Shuffled):
        selector = dataclasses.replace(selector, rank=0)
    table = batcher.handle.index.store_id, batcher.handle.name
    episodes = None if episode_ids is None else episode_ids.tobytes()
    options = batcher.view, selector, batcher.columns, batcher.extras, batcher.step_filter
    return table, *options, episodes
