"""Where each stream stands: at the end of an open episode, or between two episodes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._arrays import Array
from diskreplay.segment.timeslices import FIRST_ON_STREAM

NO_META = "{}"

# The leaves of an observation, as values that are equal only if every bit is.
ExactRow = tuple[bytes | str, ...]

# Streams may each be used once. One that is forgotten loses only the link to its last episode.
_IDLE_STREAMS_KEPT = 4096


class Tail(NamedTuple):
    """A stream's latest episode. `meta` is that episode's while it is open, and then the next's."""

    episode_id: int = FIRST_ON_STREAM
    meta: str = NO_META
    is_open: bool = False
    length: int = 0
    reward_sum: float = 0.0
    previous_episode: int = FIRST_ON_STREAM
    # What its last step led to; nothing if that is not known.
    next_obs: ExactRow = ()

    def leads_to(self, obs: ExactRow) -> bool:
        """Whether that can be the episode's next observation."""
        return not self.next_obs or self.next_obs == obs


NEW_STREAM = Tail()


class Tails(NamedTuple):
    """An immutable map from streams to tails.

    Recent changes are kept apart, so that a change does not copy the tails of all streams. An
    imported log can have a million open at once.
    """

    older: Mapping[int, Tail] = {}
    recent: Mapping[int, Tail] = {}

    def get(self, stream: int) -> Tail:
        """The stream's tail."""
        return self.recent.get(stream) or self.older.get(stream, NEW_STREAM)

    def open_ones(self) -> dict[int, Tail]:
        """The tails of the streams that have an open episode."""
        return {s: tail for s, tail in {**self.older, **self.recent}.items() if tail.is_open}

    def with_changes(self, changes: Mapping[int, Tail]) -> "Tails":
        """With these tails in place of the streams' earlier ones."""
        recent = {**self.recent, **changes}
        if len(recent) <= 16 + 4 * math.isqrt(len(self.older)):
            return Tails(self.older, recent)
        older = {stream: tail for stream, tail in self.older.items() if stream not in recent}
        idle = [s for s, tail in older.items() if not tail.is_open and tail.meta == NO_META]
        for stream in idle[:-_IDLE_STREAMS_KEPT]:
            del older[stream]
        return Tails(older | {s: tail for s, tail in recent.items() if tail is not NEW_STREAM})


def exact_rows(leaves: Sequence[Array], rows: Array) -> list[ExactRow]:
    """These rows of the leaves of an observation."""
    columns = []
    for leaf in leaves:
        values = leaf[rows]
        if values.dtype.kind != "O":
            values = np.frombuffer(values.tobytes(), f"V{leaf[0].nbytes}")
        columns.append(values.tolist())
    return list(zip(*columns, strict=True)) if leaves else [()] * len(rows)
