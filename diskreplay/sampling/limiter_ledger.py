"""A rate limiter's settings and counts as the index stores them, and what those allow.

Each limiter has one entry among the index's attributes. A `LimiterAccount` reads and writes that
entry, and a `LimiterLedger` is its parsed content. With `target` for
`samples_per_step * (steps - min_steps)`, the two rules are:

    a learner may lease samples while    samples <= target + slack
    a collector may add steps while      samples >= target - slack
"""

import math
from typing import Any, NamedTuple, Self

from diskreplay.errors import corruption
from diskreplay.storage import fields, names, step_count
from diskreplay.storage.index import Index

_PREFIX = "limiter/"


class LimiterSettings(NamedTuple):
    """The checked arguments of a `RateLimiter`. Their names are also keys of its entry."""

    samples_per_step: float
    min_steps: int
    slack: float


class LimiterLedger(NamedTuple):
    """One limiter's counts at one version of the store.

    Attributes:
        settings: The arguments with which the limiter's name was first used.
        new_steps: The steps that have been committed since then.
        samples: The samples that learners have leased, whether or not they have drawn them yet.
        earlier_steps: How many of the steps from before then count too. At first all that were live
            do. The first collector cuts this to `earlier_steps_to_keep`, so that a prefilled table
            neither makes collectors wait nor lets learners run far ahead.
        has_collector: Whether any process has called `wait_to_add`.
        needed_steps: Collectors never wait until `steps` has reached this, because a learner is in
            `Sampler.wait` and cannot draw yet.
        live_steps: The table's live steps.
    """

    settings: LimiterSettings
    new_steps: int
    samples: int
    earlier_steps: int
    has_collector: bool
    needed_steps: int
    live_steps: int

    @property
    def steps(self) -> int:
        """All steps that count towards the ratio."""
        return self.earlier_steps + self.new_steps

    @property
    def samples_left(self) -> int:
        """How many more samples may be leased. It is 0 or less if none may."""
        ratio, min_steps, slack = self.settings
        if self.steps < min_steps or not self.live_steps:
            return 0
        return math.floor(ratio * (self.steps - min_steps) + slack) - self.samples

    def allows_step(self, unflushed: int) -> bool:
        """Whether a collector that has `unflushed` steps not yet committed may add one more."""
        ratio, min_steps, slack = self.settings
        steps_after = self.steps + unflushed + 1
        is_within_slack = ratio * (steps_after - min_steps) <= self.samples + slack
        # Nothing is drawn from an empty table, so waiting for samples would never end.
        is_empty = self.live_steps + unflushed == 0
        return is_within_slack or is_empty or steps_after <= self.needed_steps

    @property
    def earlier_steps_to_keep(self) -> int:
        """How many of the earlier steps go on counting when the first collector arrives.

        That is as many as it takes to justify the samples so far, but at least `min_steps`, and
        never more than there are.
        """
        ratio, min_steps, _ = self.settings
        steps_for_samples = math.ceil(min_steps + self.samples / ratio) if self.samples else 0
        return min(max(steps_for_samples - self.new_steps, min_steps), self.earlier_steps)


class LimiterAccount(NamedTuple):
    """Identifies one limiter of one table, and reads and writes its entry in an index.

    Attributes:
        location: The store's location, for error messages.
        table: The table's name.
        key: The entry's key among the index's attributes: "limiter/NAME/TABLE".
    """

    location: str
    table: str
    key: str

    @classmethod
    def named(cls, location: str, table: str, name: str) -> Self:
        """Return the account of the limiter that the user calls `name`."""
        return cls(location, table, f"{_PREFIX}{names.escaped(name)}/{table}")

    @classmethod
    def all_in(cls, index: Index, location: str, table: str) -> list[Self]:
        """Return the accounts of all limiters that the table has in `index`."""
        keys = (key for key in index.attributes if key.startswith(_PREFIX))
        return [cls(location, table, key) for key in keys if key.split("/", 2)[2:] == [table]]

    def with_entry(self, index: Index, settings: LimiterSettings) -> Index:
        """Return `index` with an entry for this limiter. An existing entry stays as it is."""
        index = step_count.with_counting(index, self.table)
        if self.key in index.attributes:
            return index
        counts = {
            # The table's count of added steps now. `new_steps` is how far it has risen since.
            "start": step_count.steps_added(index, self.table),
            "samples": 0,
            "earlier_steps": index.table(self.table).live,
        }
        return index.with_attribute(self.key, settings._asdict() | counts)

    def ledger(self, index: Index) -> LimiterLedger:
        """Parse the entry in `index`. Raises `CorruptionError` if it is missing or malformed."""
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
            file = names.index_file(index.version)
            raise corruption(self.location, file, f"{self.key!r} is malformed") from error

    def with_counts(self, index: Index, **counts: Any) -> Index:
        """Return `index` with new values for these keys of the entry."""
        return index.with_attribute(self.key, index.attributes[self.key] | counts)
