"""All that a handle has added and not yet committed, as one immutable value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from diskreplay.memtable.buffer import Buffer
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.segment.schema import Schema
from diskreplay.segment.schema_changes import Generation, generation_of
from diskreplay.storage import names
from diskreplay.storage.commit import Commit, CommitConflict, Committer
from diskreplay.storage.index import Index, Segment, TableState
from diskreplay.write.appender import Appender

T = TypeVar("T")

# One batch of this size is being committed while the next one fills.
FULL_COMMIT_BYTES = 32 << 20
# With its suffix, the name of a table of steps that were set aside is still one that can be opened.
_LONGEST_STEM = 950


class TargetTable(NamedTuple):
    """Where a buffer's rows go, which holds only while the table has this `generation`.

    If the table has no columns, the commit makes it, `like` that one. A table for steps that were
    set aside has no basis, since nobody else knows of it; `cause` tells the user why it is there.
    """

    generation: Generation | None
    like: TableState
    cause: str = ""

    def set_aside(self, cause: str) -> "TargetTable":
        """A new table, which evicts nothing."""
        return TargetTable(None, replace(self.like, capacity=None), cause)


@dataclass
class PendingCommit:
    """Buffers that no longer grow, and that one commit will store, however often it is tried."""

    commit: Commit
    buffers: Mapping[str, Buffer]
    targets: Mapping[str, TargetTable]
    counts: Mapping[str, int]
    is_full: bool
    # These belong to whoever holds the commit gate.
    written: dict[str, Segment] = field(default_factory=dict)
    has_landed: bool = False

    def with_buffers(
        self, buffers: Mapping[str, Buffer], targets: Mapping[str, TargetTable]
    ) -> Self:
        """The same commit, of other buffers."""
        return type(self)(self.commit, buffers, targets, self.counts, self.is_full)


@dataclass(slots=True)
class PendingWrites:
    """The sealed batches, oldest first, and then an appender for each table.

    The one that a writer holds never changes. A change is made to a `draft`, which takes its place
    in one assignment. So whatever interrupts a change, it has happened whole or not at all, and
    readers need no lock.
    """

    sealed: tuple[PendingCommit, ...] = ()
    appenders: dict[str, Appender] = field(default_factory=dict)
    # To be added to the index's counters, in the commit of the next batch.
    counts: Mapping[str, int] = field(default_factory=dict)
    # The bytes that are not yet sealed, and how often sealing has happened.
    size: int = 0
    seals: int = 0
    revision: int = 0
    # How often unflushed rows have been moved to other episodes or tables.
    rewrites: int = 0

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
        """The table's rows that `index` does not have; none while they await a rebase."""
        appender = self.appenders.get(table)
        if appender is None or appender.generation != generation_of(index, table):
            return Unflushed()
        buffers = self.pending_buffers(table, index)
        if appender.buffer.slices.count:
            buffers.append(appender.buffer)
        return Unflushed(buffers, appender.stage)

    def pending_buffers(self, table: str, index: Index) -> list[Buffer]:
        """Those of the table that `index` does not have, oldest first."""
        return [batch.buffers[table] for batch in self._not_in(index) if table in batch.buffers]

    def draft(self, *, own_arrays: bool) -> "PendingWrites":
        """A copy for the methods below. Without `own_arrays`, one can be in use at a time."""
        draft = PendingWrites(
            self.sealed,
            self.appenders.copy(),
            self.counts,
            self.size,
            self.seals,
            self.revision + 1,
            self.rewrites,
        )
        if own_arrays:
            for table in self.appenders:
                draft.append(table, Appender.unshare)
        return draft

    def add_appender(self, table: str, appender: Appender) -> None:
        """Give a table its appender, unless it has one."""
        self.appenders.setdefault(table, appender)

    def rewrite(self, table: str, index: Index, rewritten: Callable[[Buffer], Buffer]) -> None:
        """Replace each of `pending_buffers`, in order, by one that fits the table in `index`."""

        def changed(batch: PendingCommit) -> PendingCommit:
            if table not in batch.buffers or batch.commit.is_in(index):
                return batch
            target = batch.targets[table]._replace(generation=generation_of(index, table))
            buffers = {**batch.buffers, table: rewritten(batch.buffers[table])}
            return batch.with_buffers(buffers, {**batch.targets, table: target})

        self.sealed, self.rewrites = tuple(map(changed, self.sealed)), self.rewrites + 1

    def set_aside(self, tables: Iterable[str], index: Index, cause: str) -> dict[str, list[Buffer]]:
        """Send these tables' `pending_buffers` to new tables, and return those buffers."""
        moved = {table: self.pending_buffers(table, index) for table in tables}
        suffix = f".set-aside-{names.unique()[:8]}"
        new_names = {table: table[:_LONGEST_STEM] + suffix for table in moved}

        def changed(batch: PendingCommit) -> PendingCommit:
            if batch.commit.is_in(index):
                return batch
            buffers, targets = dict(batch.buffers), dict(batch.targets)
            for table in moved.keys() & buffers.keys():
                buffer, target = buffers.pop(table), targets.pop(table).set_aside(cause)
                if any(each.steps.count for each in moved[table]):
                    buffers[new_names[table]], targets[new_names[table]] = buffer, target
            return batch.with_buffers(buffers, targets)

        self.sealed, self.rewrites = tuple(map(changed, self.sealed)), self.rewrites + 1
        return moved

    def append_checked(
        self, schema: Schema, table: str, method: Callable[..., T], *arguments: Any
    ) -> T:
        """`append`, of input that fits `schema`. Raises if a rebase has replaced that."""
        if self.appenders[table].schema is not schema:
            raise CommitConflict
        return self.append(table, method, *arguments)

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

    def seal(self, committer: Committer, keeps_stages: bool = False) -> None:
        """Make a batch of all that is not in one yet, or of all but the staged steps."""
        self.forget_landed()
        taken = {t: self.append(t, Appender.take_buffer, keeps_stages) for t in self.appenders}
        buffers = {table: buffer for table, buffer in taken.items() if buffer is not None}
        if buffers or self.counts:
            is_full = self.size >= FULL_COMMIT_BYTES
            appenders = {table: self.appenders[table] for table in buffers}
            targets = {
                table: TargetTable(a.generation, a.table_state) for table, a in appenders.items()
            }
            self.sealed += (
                PendingCommit(committer.begin(), buffers, targets, self.counts, is_full),
            )
        self.counts, self.size, self.seals = {}, 0, self.seals + 1

    def forget_landed(self) -> None:
        """Let go of the batches that are committed."""
        self.sealed = tuple(batch for batch in self.sealed if not batch.has_landed)

    def _not_in(self, index: Index) -> Sequence[PendingCommit]:
        # The index decides: a commit can land before, or without, its writer hearing of it.
        return self.sealed and [batch for batch in self.sealed if not batch.commit.is_in(index)]
