"""What the ranks of `torch.distributed` agree on, without one ever waiting for another."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from diskreplay import _extras
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.selectors import Shuffled

if TYPE_CHECKING:
    import torch
else:
    torch = _extras.require("torch", "torch")

# How often this process has asked each question. Ranks ask in the same order.
_asked: collections.Counter[str] = collections.Counter()


def group_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if it is in a process group."""
    group = torch.distributed
    is_member = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if is_member else None


def first_answer(batchers: Sequence[Batcher], question: object, own_answer: Any) -> Any:
    """The JSON answer of the first rank to ask `question` about samplers like these."""
    if group_rank() is None:
        return own_answer
    topic = hashlib.sha256(repr((question, *map(_description, batchers))).encode()).hexdigest()
    _asked[topic] += 1
    shared = torch.distributed.distributed_c10d._get_default_store()  # noqa: SLF001
    key = f"diskreplay/{topic}/{_asked[topic]}"
    return json.loads(shared.compare_set(key, "", json.dumps(own_answer)))


def _description(batcher: Batcher) -> tuple[object, ...]:
    """All that decides which steps a sampler can draw at one version, apart from its rank."""
    selector, episode_ids = batcher.selector, batcher.episode_ids
    if isinstance(selector, Shuffled):
        selector = dataclasses.replace(selector, rank=0)
    table = batcher.handle.index.store_id, batcher.handle.name
    episodes = None if episode_ids is None else episode_ids.tobytes()
    return table, batcher.view, selector, batcher.columns, batcher.extras, episodes
