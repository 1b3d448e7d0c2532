"""A sampler's random streams, and how each copy of the sampler gets streams of its own."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._runtime import lifecycle
from diskreplay._util import validation
from diskreplay.storage import fields

# The purposes that have separate streams: the sampler's main generator, the epochs of `Shuffled`,
# and the calls of `Sampler.epoch`. Changing a number changes the batches that a seed gives.
_MAIN, SHUFFLED, EPOCH_CALLS = range(3)


class Randomness:
    """Random streams that depend only on the seed, and on which copy of the sampler this is.

    Each fork and each pickle makes a copy, and a parent numbers its copies from 1. So a loader's
    workers differ from each other and from the last epoch's workers, and a rerun repeats them all.

    Attributes:
        seed: The user's seed, or a random one.
        generator: The main stream, for drawing steps and goals.
        lineage: Which copy this is: () is the original, and (2, 1) is the first copy of its second.
        is_copy: Whether the sampler was made by a fork or by pickle.
        copies: How many copies have been made of this object.
        epoch_calls: How often `Sampler.epoch` has been called.
    """

    def __init__(self, seed: int, lineage: tuple[int, ...] = ()) -> None:
        self._reset(seed, lineage)
        lifecycle.call_before_fork(self, Randomness._count_copy)
        lifecycle.call_in_child(self, Randomness._become_copy)

    @classmethod
    def from_seed(cls, seed: int | None) -> "Randomness":
        """Check a user's `seed`, and return its streams. With None, the seed is random."""
        return cls(secrets.randbits(128) if seed is None else validation.seed(seed))

    def generator_for(self, purpose: int, number: int) -> np.random.Generator:
        """Return a new generator, at the start of the stream that these arguments identify."""
        seeds = np.random.SeedSequence(self.seed, spawn_key=(purpose, number, *self.lineage))
        return np.random.Generator(np.random.PCG64(seeds))

    def state(self) -> dict[str, Any]:
        """Return what `from_state` needs, as JSON. The 128-bit numbers are hexadecimal text."""
        return {
            "seed": hex(self.seed),
            "lineage": list(self.lineage),
            "copies": self.copies,
            "epoch_calls": self.epoch_calls,
            "position": hex(self.generator.bit_generator.state["state"]["state"]),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Randomness":
        """Invert `state()`. Raises one of `fields.MALFORMED` if `state` is malformed."""
        restored = cls(int(state["seed"], 16), tuple(map(fields.count, state["lineage"])))
        restored.copies = fields.count(state["copies"])
        restored.epoch_calls = fields.count(state["epoch_calls"])
        generator_state: Any = restored.generator.bit_generator.state
        generator_state["state"]["state"] = int(state["position"], 16) % 2**128
        restored.generator.bit_generator.state = generator_state
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        self._count_copy()
        return Randomness, (self.seed, (*self.lineage, self.copies))

    def _count_copy(self) -> None:
        self.copies += 1

    def _become_copy(self) -> None:
        """In a forked child, switch to the streams of the copy that the parent has just counted."""
        self._reset(self.seed, (*self.lineage, self.copies))

    def _reset(self, seed: int, lineage: tuple[int, ...]) -> None:
        self.seed = seed
        self.lineage = lineage
        self.is_copy = bool(lineage)
        self.copies = 0
        self.epoch_calls = 0
        self.generator = self.generator_for(_MAIN, 0)
