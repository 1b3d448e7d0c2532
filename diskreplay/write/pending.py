"""All that a handle has added and not yet committed, as one immutable value.

Rows are first added to their table's `Appender`. A flush then *seals* them: it takes the buffers of
all tables out of their appenders, and puts them into one `PendingCommit`. That commit is kept, and
tried again if need be, until it has *landed*, which means that an index contains it.

    add ──► appenders ──seal──► commits ──write and commit──► the store
"""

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

# Once this many bytes were added, they are committed in the background while adding goes on.
FULL_COMMIT_BYTES = 32 << 20
# A table for set-aside steps is named after at most this many characters of the original table's
# name, so that with its suffix the name is still short enough to be opened.
_LONGEST_NAME_STEM = 950


class TargetTable(NamedTuple):
    """What a pending commit knows about the table that one of its buffers goes to.

    Rows that no longer fit the table they were added to are *set aside*: they go to a new table.

    Attributes:
        generation: The generation that the table must still have for the rows to fit it. None for
            a table of set-aside steps, which nobody else knows of and so cannot have changed.
        template: If the table does not exist, the commit creates it with this state's capacity.
        set_aside_cause: Why the rows were set aside, for the message to the user; else empty.
    """

    generation: Generation | None
    template: TableState
    set_aside_cause: str = ""

    def for_set_aside(self, cause: str) -> "TargetTable":
        """Return the target for setting the rows aside. It has no capacity, and so no eviction."""
        return TargetTable(None, replace(self.template, capacity=None), cause)


@dataclass
class PendingCommit:
    """Buffers that take no more rows, and that one commit will store, however often it is tried.

    Only the thread that holds the commit lock changes `written_segments` and `has_landed`.

    Attributes:
        commit: The commit's identity, by which an index tells whether it contains the commit.
        buffers: The rows, by table.
        targets: The table that each buffer goes to, under the same keys.
        counts: What the commit adds to the index's counters.
        is_full: Whether it has `FULL_COMMIT_BYTES`, which is a sign of a busy writer.
        written_segments: By table, the segment files that are written, so that a retry reuses them.
        has_landed: Whether the writer has seen the commit succeed.
    """

    commit: Commit
    buffers: Mapping[str, Buffer]
    targets: Mapping[str, TargetTable]
    counts: Mapping[str, int]
    is_full: bool
    written_segments: dict[str, Segment] = field(default_factory=dict)
    has_landed: bool = False

    def with_buffers(
        self, buffers: Mapping[str, Buffer], targets: Mapping[str, TargetTable]
    ) -> Self:
        """Return a commit with the same identity and other buffers, none of them written yet."""
        return type(self)(self.commit, buffers, targets, self.counts, self.is_full)


@dataclass(slots=True)
class PendingWrites:
    """The pending commits, oldest first, followed by the newer rows in each table's appender.

    The instance that a writer holds never changes. `Writer.change` makes a `draft` of it, calls one
    of the changing methods on the draft, and swaps the draft in with one assignment. So whatever
    interrupts a change, it has happened whole or not at all, and readers need no lock.

    Attributes:
        commits: The sealed rows. A commit that has landed stays here until `forget_landed`.
        appenders: By table, the rows that are not sealed yet.
        counts: What the next pending commit will add to the index's counters.
        unsealed_bytes: About how many bytes were added since the last sealing.
        seal_count: How often `seal` has been called. The writer arranges a flush for each value.
        revision: Rises with every change, so that a reader can tell which of two values is newer.
        rewrites: Rises when unflushed rows are moved to other episodes or tables. A reader then
            builds its catalog again.
    """

    commits: tuple[PendingCommit, ...] = ()
    appenders: dict[str, Appender] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    unsealed_bytes: int = 0
    seal_count: int = 0
    revision: int = 0
    rewrites: int = 0

    # Reading. These methods may be called on any instance, from any thread.

    def counter(self, name: str, index: Index) -> int:
        """Return a counter's value in `index`, plus what this handle has added and it lacks."""
        total = index.counters.get(name, 0) + self.counts.get(name, 0)
        for pending_commit in self._commits_not_in(index):
            total += pending_commit.counts.get(name, 0)
        return total

    def rows_of(self, table: str) -> Appender | None:
        """Return the table's appender, as a token for readers: new rows make it another object."""
        return self.appenders.get(table)

    def unflushed(self, table: str, index: Index) -> Unflushed:
        """Return the table's rows that `index` does not have.

        Returns no rows if the table has another generation in `index`, until they are rebased.
        """
        appender = self.appenders.get(table)
        if appender is None or not appender.is_of_generation_in(index):
            return Unflushed()
        buffers = self.pending_buffers(table, index)
        if appender.buffer.slices.count:
            buffers.append(appender.buffer)
        return Unflushed(buffers, appender.stage)

    def pending_buffers(self, table: str, index: Index) -> list[Buffer]:
        """Return the table's sealed buffers that `index` does not have, oldest first."""
        commits = self._commits_not_in(index)
        return [commit.buffers[table] for commit in commits if table in commit.buffers]

    def _commits_not_in(self, index: Index) -> Sequence[PendingCommit]:
        # Ask the index, and not `has_landed`: a commit can land before its writer hears of it, and
        # the writer may never hear. The `and` saves making a list in the usual, empty case.
        return self.commits and [
            pending for pending in self.commits if not pending.commit.is_in(index)
        ]

    def draft(self, *, own_arrays: bool) -> "PendingWrites":
        """Return a copy to make a change on.

        A draft writes its new rows into spare room of the arrays that it shares with the original.
        So if another draft of the same original is still in use, ask for `own_arrays`.
        """
        draft = PendingWrites(
            self.commits,
            self.appenders.copy(),
            self.counts,
            self.unsealed_bytes,
            self.seal_count,
            self.revision + 1,
            self.rewrites,
        )
        if own_arrays:
            for table in self.appenders:
                draft.update_appender(table, Appender.unshare)
        return draft

    # Changing. These methods may only be called on a draft.

    def add_appender(self, table: str, appender: Appender) -> None:
        """Give a table its appender, unless it already has one."""
        self.appenders.setdefault(table, appender)

    def update_appender(self, table: str, method: Callable[..., T], *arguments: Any) -> T:
        """Call an `Appender` method on a draft of the table's appender, and keep that draft."""
        original = self.appenders[table]
        draft = self.appenders[table] = original.draft()
        result = method(draft, *arguments)
        self.unsealed_bytes += draft.added_bytes - original.added_bytes
        return result

    def add_checked_rows(
        self, schema: Schema, table: str, method: Callable[..., T], *arguments: Any
    ) -> T:
        """Like `update_appender`, for a method that adds rows which were checked against `schema`.

        Raises `CommitConflict` if a rebase has given the appender another schema since that check.
        `Writer.add` then begins the add again.
        """
        if self.appenders[table].schema is not schema:
            raise CommitConflict
        return self.update_appender(table, method, *arguments)

    def add_counts(self, increments: Mapping[str, int]) -> None:
        """Add to counters, in the same commit as the rows that are not sealed yet."""
        totals = {name: self.counts.get(name, 0) + increments[name] for name in increments}
        self.counts = {**self.counts, **totals}

    def seal(self, committer: Committer, keeps_stages: bool = False) -> None:
        """Move the unsealed rows and counts of all tables, if any, into a new pending commit.

        With `keeps_stages`, the staged steps stay in their appenders. Closing a stage decides the
        order of its steps, and some writers must not leave that to the timing of a flush.
        """
        self.forget_landed()
        buffers, targets = {}, {}
        for table in self.appenders:
            buffer = self.update_appender(table, Appender.take_buffer, keeps_stages)
            if buffer is not None:
                appender = self.appenders[table]
                buffers[table] = buffer
                targets[table] = TargetTable(appender.generation, appender.table_state)
        if buffers or self.counts:
            is_full = self.unsealed_bytes >= FULL_COMMIT_BYTES
            new_commit = PendingCommit(committer.begin(), buffers, targets, self.counts, is_full)
            self.commits += (new_commit,)
        self.counts = {}
        self.unsealed_bytes = 0
        self.seal_count += 1

    def forget_landed(self) -> None:
        """Drop the commits that have landed, which frees their buffers."""
        self.commits = tuple(commit for commit in self.commits if not commit.has_landed)

    def rewrite_buffers(
        self, table: str, index: Index, rewrite: Callable[[Buffer], Buffer]
    ) -> None:
        """Pass each of the table's `pending_buffers` through `rewrite`, oldest first.

        The results are taken to fit the generation that the table has in `index`.
        """

        def rewritten(pending: PendingCommit) -> PendingCommit:
            if table not in pending.buffers or pending.commit.is_in(index):
                return pending
            target = pending.targets[table]._replace(generation=generation_of(index, table))
            buffers = {**pending.buffers, table: rewrite(pending.buffers[table])}
            return pending.with_buffers(buffers, {**pending.targets, table: target})

        self.commits = tuple(map(rewritten, self.commits))
        self.rewrites += 1

    def set_aside(self, tables: Iterable[str], index: Index, cause: str) -> dict[str, list[Buffer]]:
        """Redirect each table's `pending_buffers` to a new table, and return them by old table.

        If a table's buffers have no steps, and only finish episodes, they get no new table and are
        just taken out of their commits.
        """
        moved = {table: self.pending_buffers(table, index) for table in tables}
        suffix = f".set-aside-{names.unique()[:8]}"

        def redirected(pending: PendingCommit) -> PendingCommit:
            if pending.commit.is_in(index):
                return pending
            buffers, targets = dict(pending.buffers), dict(pending.targets)
            for table in moved.keys() & buffers.keys():
                buffer, target = buffers.pop(table), targets.pop(table)
                if any(moved_buffer.steps.count for moved_buffer in moved[table]):
                    new_name = table[:_LONGEST_NAME_STEM] + suffix
                    buffers[new_name] = buffer
                    targets[new_name] = target.for_set_aside(cause)
            return pending.with_buffers(buffers, targets)

        self.commits = tuple(map(redirected, self.commits))
        self.rewrites += 1
        return moved
