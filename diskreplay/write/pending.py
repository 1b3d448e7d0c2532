"""All that a handle has added and not yet committed, as one immutable value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from diskreplay.segment.basis import Basis, basis_of
from diskreplay.segment.buffer import Buffer
from diskreplay.segment.tails import Tails
from diskreplay.segment.unflushed import Unflushed
from diskreplay.storage.commit import Commit, Committer
from diskreplay.storage.index import Index, Segment
from diskreplay.write.appender import Appender

T = TypeVar("T")

# One batch of this size is being committed while the next one fills.
BATCH_BYTES = 32 << 20


@dataclass
class SealedBatch:
    """Buffers that no longer grow, and that one commit will store, however often it is tried."""

    commit: Commit
    buffers: Mapping[str, Buffer]
    bases: Mapping[str, Basis]
    counts: Mapping[str, int]
    is_full: bool
    # These belong to whoever holds the commit gate. `refusals` says why a table was left out.
    refusals: dict[str, str] = field(default_factory=dict)
    written: dict[str, Segment] = field(default_factory=dict)
    has_landed: bool = False


@dataclass(slots=True)
class Pending:
    """The sealed batches, oldest first, and then an appender for each table.

    The one that a writer holds never changes. A change is made to a `draft`, which takes its place
    in one assignment. So whatever interrupts a change, it has happened whole or not at all, and
    readers need no lock.
    """

    sealed: tuple[SealedBatch, ...] = ()
    appenders: dict[str, Appender] = field(default_factory=dict)
    # To be added to the index's counters, in the commit of the next batch.
    counts: Mapping[str, int] = field(default_factory=dict)
    # The bytes that are not yet sealed, and how often sealing has happened.
    size: int = 0
    seals: int = 0
    revision: int = 0

    def counter(self, name: str, index: Index) -> int:
        """A counter's value, with what `index` does not have yet."""
        total = index.counters.get(name, 0) + self.counts.get(name, 0)
        for batch in self._not_in(index):
            total += batch.counts.get(name, 0)
        return total

    def rows_of(self, table: str) -> Appender | None:
        """What has the table's rows. A change of them makes another."""
        return self.appenders.get(table)

    def unflushed(self, table: str, index: Index) -> Unflushed:
        """The table's rows that `index` does not have; none if it has changed under them."""
        appender = self.appenders.get(table)
        if appender is None or appender.basis != basis_of(index, table):
            return Unflushed()
        buffers = [batch.buffers[table] for batch in self._not_in(index) if table in batch.buffers]
        if appender.buffer.slices.count:
            buffers.append(appender.buffer)
        return Unflushed(buffers, appender.stage)

    def draft(self, *, own_arrays: bool) -> "Pending":
        """A copy for the methods below. Without `own_arrays`, one can be in use at a time."""
        draft = Pending(
            self.sealed,
            self.appenders.copy(),
            self.counts,
            self.size,
            self.seals,
            self.revision + 1,
        )
        if own_arrays:
            for table in self.appenders:
                draft.append(table, Appender.unshare)
        return draft

    def add_appender(self, table: str, appender: Appender) -> None:
        """Give a table its appender, unless it has one."""
        self.appenders.setdefault(table, appender)

    def remove_appender(self, table: str) -> Tails | None:
        """Drop it, and return its streams' tails; None while some of its rows are not committed."""
        self.forget_landed()
        if self.sealed or not self.appenders[table].is_empty:
            return None
        return self.appenders.pop(table).stream_tails()

    def append(self, table: str, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of the table's appender."""
        before = self.appenders[table]
        after = self.appenders[table] = before.draft()
        result = method(after, *arguments)
        self.size += after.added_bytes - before.added_bytes
        return result

    def count(self, more: Mapping[str, int]) -> None:
        """Add to counters."""
        self.counts = {**self.counts, **{n: self.counts.get(n, 0) + more[n] for n in more}}

    def seal(self, committer: Committer) -> None:
        """Make a batch of all that is not in one yet."""
        self.forget_landed()
        taken = {table: self.append(table, Appender.take_buffer) for table in self.appenders}
        buffers = {table: buffer for table, buffer in taken.items() if buffer is not None}
        if buffers or self.counts:
            is_full = self.size >= BATCH_BYTES
            bases = {table: self.appenders[table].basis for table in buffers}
            self.sealed += (SealedBatch(committer.begin(), buffers, bases, self.counts, is_full),)
        self.counts, self.size, self.seals = {}, 0, self.seals + 1

    def forget_landed(self) -> None:
        """Let go of the batches that are committed."""
        self.sealed = tuple(batch for batch in self.sealed if not batch.has_landed)

    def _not_in(self, index: Index) -> Sequence[SealedBatch]:
        # The index decides: a commit can land before, or without, its writer hearing of it.
        return self.sealed and [batch for batch in self.sealed if not batch.commit.is_in(index)]
