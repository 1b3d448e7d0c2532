"""Where the open episode of each stream stands."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Tail(NamedTuple):
    """The end of an open episode. `next_obs` is what its last step led to, if that was given."""

    episode_id: int
    length: int
    reward_sum: float
    next_obs: list[object] | None
    meta: str


class Tails(NamedTuple):
    """An unchanging map from streams to tails.

    Recent changes are kept apart, with None for an episode that has ended, so that a change does
    not copy the tails of all streams. An imported log can have a million open at once.
    """

    settled: Mapping[int, Tail] = {}
    recent: Mapping[int, Tail | None] = {}

    def get(self, stream: int) -> Tail | None:
        """The stream's tail, if it has an open episode."""
        return self.recent[stream] if stream in self.recent else self.settled.get(stream)

    def all(self) -> dict[int, Tail]:
        """The tail of each stream that has one."""
        return {s: tail for s, tail in {**self.settled, **self.recent}.items() if tail is not None}

    def with_changes(self, changes: Mapping[int, Tail | None]) -> "Tails":
        """With these tails in place of the streams' earlier ones."""
        changed = Tails(self.settled, {**self.recent, **changes})
        is_short = len(changed.recent) <= 16 + 4 * math.isqrt(len(self.settled))
        return changed if is_short else Tails(changed.all())
