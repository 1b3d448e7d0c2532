"""A sampler's random streams, and how its copies get their own."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._runtime import lifecycle
from diskreplay._util import validation
from diskreplay.storage import fields

_DRAWS, SHUFFLED, EPOCH_CALLS = range(3)


class Randomness:
    """Random streams that depend only on the seed, and on which copy of the sampler this is.

    A parent numbers its forks and pickles: `lineage` (2, 1) is the first copy of the second copy.
    So workers differ from each other and from the last epoch's, and a rerun repeats them all.
    """

    def __init__(self, seed: int, lineage: tuple[int, ...] = ()) -> None:
        self._begin(seed, lineage)
        lifecycle.call_before_fork(self, Randomness._count_copy)
        lifecycle.call_in_child(self, Randomness._become_copy)

    @classmethod
    def from_seed(cls, seed: int | None) -> "Randomness":
        """For a user's `seed`, which it checks. With None, each call gives other streams."""
        return cls(secrets.randbits(128) if seed is None else validation.seed(seed))

    def generator_for(self, purpose: int, number: int) -> np.random.Generator:
        """The same stream for the same arguments, and another for any others."""
        seeds = np.random.SeedSequence(self.seed, spawn_key=(purpose, number, *self.lineage))
        return np.random.Generator(np.random.PCG64(seeds))

    def state(self) -> dict[str, Any]:
        """What `from_state` needs, as JSON."""
        return {
            "seed": hex(self.seed),
            "lineage": list(self.lineage),
            "copies": self.copies,
            "epoch_calls": self.epoch_calls,
            "position": hex(self.generator.bit_generator.state["state"]["state"]),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Randomness":
        """Raises one of `fields.MALFORMED` if `state` is not sound."""
        restored = cls(int(state["seed"], 16), tuple(map(fields.count, state["lineage"])))
        restored.copies = fields.count(state["copies"])
        restored.epoch_calls = fields.count(state["epoch_calls"])
        bits: Any = restored.generator.bit_generator.state
        bits["state"]["state"] = int(state["position"], 16) % 2**128
        restored.generator.bit_generator.state = bits
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        self._count_copy()
        return Randomness, (self.seed, (*self.lineage, self.copies))

    def _count_copy(self) -> None:
        self.copies += 1

    def _become_copy(self) -> None:
        self._begin(self.seed, (*self.lineage, self.copies))

    def _begin(self, seed: int, lineage: tuple[int, ...]) -> None:
        self.seed, self.lineage, self.is_copy = seed, lineage, bool(lineage)
        self.copies = self.epoch_calls = 0
        self.generator = self.generator_for(_DRAWS, 0)
