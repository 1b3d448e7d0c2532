"""A rate limiter's settings and counts, as the index holds them, and what they allow."""

import math
from typing import Any, NamedTuple, Self

from diskreplay.errors import corruption
from diskreplay.storage import fields, names, step_count
from diskreplay.storage.index import Index

_PREFIX = "limiter/"


class LimiterSettings(NamedTuple):
    """The checked arguments of a `RateLimiter`."""

    samples_per_step: float
    min_steps: int
    slack: float


class LimiterLedger(NamedTuple):
    """One limiter at one version."""

    settings: LimiterSettings
    # The steps that were added since its name was first used, and the samples that were leased.
    new_steps: int
    samples: int
    # The steps from before then that count too. Once it `has_collector`, they are `min_steps` or
    # those drawn on, so a prefilled table neither holds collectors up nor frees learners.
    earlier_steps: int
    has_collector: bool
    # Up to this many steps collectors never wait, because a learner cannot draw yet.
    needed_steps: int
    live_steps: int

    @property
    def steps(self) -> int:
        """All steps that count."""
        return self.earlier_steps + self.new_steps

    @property
    def samples_left(self) -> int:
        """How many more samples may be leased."""
        ratio, min_steps, slack = self.settings
        if self.steps < min_steps or not self.live_steps:
            return 0
        return math.floor(ratio * (self.steps - min_steps) + slack) - self.samples

    def allows_step(self, unflushed: int) -> bool:
        """Whether a collector that holds so many steps back may add one more."""
        (ratio, min_steps, slack), steps = self.settings, self.steps + unflushed + 1
        # Nothing is drawn from an empty table, so waiting for samples would never end.
        is_empty = not self.live_steps + unflushed
        is_due = ratio * (steps - min_steps) <= self.samples + slack
        return is_due or is_empty or steps <= self.needed_steps

    @property
    def earlier_steps_drawn_on(self) -> int:
        """How many of the earlier steps the samples so far are worth; at least `min_steps`."""
        ratio, min_steps, _ = self.settings
        worth = math.ceil(min_steps + self.samples / ratio) if self.samples else 0
        return min(max(worth - self.new_steps, min_steps), self.earlier_steps)


class LimiterAccount(NamedTuple):
    """Names one limiter of one table. `key` is that of its attribute in the index."""

    location: str
    table: str
    key: str

    @classmethod
    def named(cls, location: str, table: str, name: str) -> Self:
        """That of the limiter which users call `name`."""
        return cls(location, table, f"{_PREFIX}{names.escaped(name)}/{table}")

    @classmethod
    def all_in(cls, index: Index, location: str, table: str) -> list[Self]:
        """Those of all limiters that a table has."""
        keys = (key for key in index.attributes if key.startswith(_PREFIX))
        return [cls(location, table, key) for key in keys if key.split("/", 2)[2:] == [table]]

    def opened(self, index: Index, settings: LimiterSettings) -> Index:
        """`index` with this limiter, which begins to count unless it is there."""
        index = step_count.with_counting(index, self.table)
        if self.key in index.attributes:
            return index
        start, live = step_count.steps_added(index, self.table), index.table(self.table).live
        counts = {"start": start, "samples": 0, "earlier_steps": live}
        return index.with_attribute(self.key, settings._asdict() | counts)

    def ledger(self, index: Index) -> LimiterLedger:
        """What `index` says of it."""
        try:
            entry = index.attributes[self.key]
            ratio, slack = float(entry["samples_per_step"]), float(entry["slack"])
            if not 0 < ratio <= slack < math.inf:
                raise ValueError("its ratio or its slack is out of range")
            return LimiterLedger(
                LimiterSettings(ratio, fields.count(entry["min_steps"]), slack),
                new_steps=step_count.steps_added(index, self.table) - fields.count(entry["start"]),
                samples=fields.count(entry["samples"]),
                earlier_steps=fields.count(entry.get("earlier_steps", 0)),
                has_collector=bool(entry.get("has_collector")),
                needed_steps=fields.count(entry.get("needed_steps", 0)),
                live_steps=index.table(self.table).live,
            )
        except fields.MALFORMED as error:
            file, problem = names.index_file(index.version), f"{self.key!r} is malformed"
            raise corruption(self.location, file, problem) from error

    def updated(self, index: Index, **counts: Any) -> Index:
        """`index` with other values for some of its counts."""
        return index.with_attribute(self.key, index.attributes[self.key] | counts)
