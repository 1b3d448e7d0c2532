"""All that a handle has added and not yet committed."""

from dataclasses import dataclass, field

from diskreplay.storage.commit import Commit
from diskreplay.storage.index import Index, Segment
from diskreplay.store.buffer import Buffer


@dataclass
class Batch:
    """Buffers that no longer grow, and that one commit will store, however often it is tried."""

    commit: Commit
    buffers: dict[str, Buffer]
    counts: dict[str, int]
    is_full: bool
    written: dict[str, Segment] = field(default_factory=dict)


@dataclass
class Pending:
    """At most one sealed batch, and an open buffer a table. `size` is the bytes not yet sealed."""

    sealed: Batch | None = None
    open: dict[str, Buffer] = field(default_factory=dict)
    size: int = 0
    # By table and stream: the meta, as JSON, of the episode that the stream begins next.
    next_metas: dict[str, dict[int, str]] = field(default_factory=dict)
    # To be added to the index's counters, in the commit of the open buffers.
    counts: dict[str, int] = field(default_factory=dict)

    def count(self, name: str, more: int) -> None:
        """Add to a counter."""
        self.counts[name] = self.counts.get(name, 0) + more

    def counter(self, name: str, index: Index) -> int:
        """A counter's value, with what `index` does not have yet."""
        value = index.counters.get(name, 0) + self.counts.get(name, 0)
        if self.sealed is not None and not self.sealed.commit.is_in(index):
            value += self.sealed.counts.get(name, 0)
        return value

    def buffers(self, table: str, index: Index) -> list[Buffer]:
        """The table's buffers whose rows `index` does not have, oldest first."""
        found = []
        sealed = self.sealed
        # The index decides: a commit can land before, or without, its writer hearing of it.
        if sealed is not None and table in sealed.buffers and not sealed.commit.is_in(index):
            found.append(sealed.buffers[table])
        if (buffer := self.open.get(table)) is not None and buffer.slots.count:
            found.append(buffer)
        return found
