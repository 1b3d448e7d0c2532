"""A sampler's random streams, and how its copies get their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay import _lifecycle
from diskreplay.storage import fields

_DRAWS, SHUFFLED, EPOCH_CALLS = range(3)


class Randomness:
    """Streams that depend only on the seed, and on which copy of the sampler this is.

    The parent numbers its forks and pickles, so workers differ from each other and from those of
    the last epoch, and a second run of the program repeats them all.
    """

    def __init__(self, seed: int, lineage: tuple[int, ...] = ()) -> None:
        self.is_copy = bool(lineage)
        self._begin(seed, lineage)
        _lifecycle.call_before_fork(self, Randomness._count_copy)
        _lifecycle.call_in_child(self, Randomness._become_copy)

    def generator_for(self, purpose: int, number: int) -> np.random.Generator:
        """The same stream for the same arguments, and another for any others."""
        key = (purpose, number, *self.lineage)
        return np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key))
        )

    def state(self) -> dict[str, Any]:
        """What `from_state` needs, as JSON."""
        return {
            "seed": hex(self.seed),
            "lineage": list(self.lineage),
            "copies": self._copies,
            "epoch_calls": self.epoch_calls,
            "position": hex(self.generator.bit_generator.state["state"]["state"]),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Randomness":
        """Raises one of `fields.MALFORMED` if `state` is not sound."""
        restored = cls(int(state["seed"], 16), tuple(map(fields.count, state["lineage"])))
        restored._copies = fields.count(state["copies"])
        restored.epoch_calls = fields.count(state["epoch_calls"])
        bits: Any = restored.generator.bit_generator.state
        bits["state"]["state"] = int(state["position"], 16) % 2**128
        restored.generator.bit_generator.state = bits
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        self._count_copy()
        return Randomness, (self.seed, (*self.lineage, self._copies))

    def _count_copy(self) -> None:
        self._copies += 1

    def _become_copy(self) -> None:
        self.is_copy = True
        self._begin(self.seed, (*self.lineage, self._copies))

    def _begin(self, seed: int, lineage: tuple[int, ...]) -> None:
        self.seed, self.lineage = seed, lineage
        self._copies = self.epoch_calls = 0
        self.generator = self.generator_for(_DRAWS, 0)
