"""Selectors: the options that say which steps a sampler draws.

They are immutable, so samplers can share them. What changes from draw to draw is in each sampler's
`Picker`. As they are frozen dataclasses, they store their checked arguments through `vars(self)`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.sampling import meta_values
from diskreplay.sampling.batch_limits import MOST_RANKS
from diskreplay.segment.column import to_json
from diskreplay.storage.locations import Location, backend_for


@dataclass(frozen=True)
class Uniform:
    """Every drawable step is equally likely, with replacement."""


@dataclass(frozen=True, kw_only=True)
class Prioritized:
    """A step's chance is in proportion to `(priority + eps) ** alpha`.

    Batches get float32 `weights`, scaled so that the least likely step that can be drawn has 1.
    A new step gets its `priorities` column if it has one, else the highest priority so far (at
    first 1).

    Args:
        alpha: How much priorities count; 0 is uniform.
        beta: How much of the bias `weights` correct. `sample(n, beta=...)` overrides it.
        eps: Added to each priority. With 0, a step of priority 0 is never drawn.
        name: Save the priorities under this name, in the background, and begin with those that
            were saved.
        path: The folder for saved priorities. By default they go under the store, even in
            mode "r".
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    name: str | None = None
    path: Location | None = None

    def __post_init__(self) -> None:
        if self.path is not None and self.name is None:
            raise UsageError("path is where named priorities are saved. Pass a name too.")
        vars(self).update(
            alpha=validation.real("alpha", self.alpha),
            beta=validation.real("beta", self.beta),
            eps=validation.real("eps", self.eps),
            name=None if self.name is None else validation.label("name", self.name),
            path=None if self.path is None else backend_for(self.path).location,
        )


@dataclass(frozen=True, kw_only=True)
class Shuffled:
    """Without replacement, running on into the next epoch.

    An epoch's steps are fixed when it begins; one that is evicted before its turn is skipped.

    Args:
        rank: Which of the `world_size` disjoint shares of the steps to draw. A step's id and the
            seed decide its share, so ranks need not see the same version of the store.
        world_size: The number of samplers, which need a common seed.
    """

    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        vars(self).update(
            rank=validation.whole("rank", self.rank),
            world_size=validation.whole("world_size", self.world_size, 1, MOST_RANKS),
        )
        if self.rank >= self.world_size:
            raise UsageError(
                f"rank must be below world_size, got rank {self.rank} of {self.world_size}."
            )


@dataclass(frozen=True)
class Weighted:
    """Each group of steps is equally likely, or has its share; and within it, each step is.

    Each group with a share needs a drawable step at the first draw; one that loses its steps later
    no longer counts. It has no state, so workers can use it.

    Args:
        by: "episode"; "meta/KEY", where the episodes without that key are the group None; or else
            a column with one integer, boolean or text per step.
        shares: Relative sizes, by an episode's id or by the value. No other step can be drawn.
    """

    by: str
    shares: Mapping[Any, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        vars(self).update(by=validation.label("by", self.by))
        if self.shares is None:
            return
        validation.instance("shares", self.shares, Mapping, 'a dict such as {"push": 2, "lift": 1}')
        shares = {
            group: validation.real(f"shares[{group!r}]", share)
            for group, share in self.shares.items()
        }
        if self.by == "episode":
            shares = {
                validation.whole("An episode's id", group): share for group, share in shares.items()
            }
        vars(self).update(shares=shares)
        if not any(share for _, share in named_shares(self)):
            raise UsageError(f"At least one of the shares must be above 0, got {shares}.")


def named_shares(selector: Weighted) -> list[tuple[Any, float]]:
    """Return the selector's `shares` as (group, share) pairs, in JSON's types and a fixed order."""
    pairs = json.loads(to_json("shares", list((selector.shares or {}).items())))
    return sorted(map(tuple, pairs), key=json.dumps)


Selector = Uniform | Prioritized | Shuffled | Weighted


def grouping_column(selector: Selector) -> str | None:
    """Return the name of the column whose values are the selector's groups, if there is one."""
    if not isinstance(selector, Weighted) or selector.by == "episode":
        return None
    return None if selector.by.startswith(meta_values.PREFIX) else selector.by
