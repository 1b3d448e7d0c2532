"""`SegmentationBuffer` and `MultiAgentSegmentationBuffer`, for Decision Transformers.

Checkpoints of 1.0 and 1.1 import `_SavedEpisodes` from this module, so that name must stay here.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from diskreplay._runtime.locks import SignalSafeLock, at_safe_point, reading
from diskreplay._util import validation
from diskreplay.errors import WrongTypeError
from diskreplay.rllib import packing
from diskreplay.rllib.arguments import marked_default
from diskreplay.rllib.disk_sequence import DiskSequence
from diskreplay.rllib.episode_table import EpisodeTable, read_episode
from diskreplay.rllib.fragments import UNFINISHED
from diskreplay.rllib.rllib_store import RllibStore, StoreBackedBuffer
from diskreplay.rllib.sample_batch import MultiAgentBatch, SampleBatch, as_batch, as_multi_agent
from diskreplay.rllib.saved_episodes import SavedEpisodes
from diskreplay.rllib.state_loading import (
    refuse_other_capacity,
    replacing_tables,
    required_count,
    required_entry,
)
from diskreplay.sampling import batch_limits
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.store import DEFAULT_TABLE

Weighting = Literal["length", "uniform"]

_DEFAULT_CAPACITY = marked_default(20)
_DEFAULT_MAX_EP_LEN = marked_default(1000)
# The keys in stats and states of a table's counters, which the index holds as "<table>/<key>".
_COUNTERS = ("added_count", "sampled_count")
_EMPTY_STATE = {"_storage": (), "_unfinished": (), **dict.fromkeys(_COUNTERS, 0)}


class _SegmentationBase(StoreBackedBuffer):
    """What both buffers share: the arguments, and adding to, saving and loading several tables."""

    # The name that the store records. A user's subclass inherits it, and so opens the same stores.
    _class_name: str

    def __init__(
        self,
        capacity: int = _DEFAULT_CAPACITY,
        max_seq_len: int = 20,
        max_ep_len: int = _DEFAULT_MAX_EP_LEN,
        *,
        episode_weighting: Weighting = "length",
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        self.max_seq_len = validation.whole(
            "max_seq_len", max_seq_len, 1, batch_limits.LONGEST_WINDOW - 1
        )
        self._weighting = validation.choice(
            "episode_weighting", episode_weighting, ("length", "uniform")
        )
        arguments = {
            "capacity": (capacity, validation.whole("capacity", capacity, 1)),
            "max_ep_len": (max_ep_len, validation.whole("max_ep_len", max_ep_len, 1)),
        }
        self._rllib_store = RllibStore(path, seed, self._class_name, arguments, open_options)
        self.capacity: int = self._rllib_store.arguments["capacity"]
        self.max_ep_len: int = self._rllib_store.arguments["max_ep_len"]
        self._init_tables()

    @property
    def _lock(self) -> SignalSafeLock:
        """The lock that `@reading` methods hold."""
        return self._rllib_store.episodes_lock

    def _init_tables(self) -> None:
        """Set up the subclass's tables, at the end of `__init__`."""
        raise NotImplementedError

    def _open_table(self, name: str) -> EpisodeTable:
        """Open a table, and have every flush commit its postponed deletions."""
        rllib_store = self._rllib_store
        table = EpisodeTable(rllib_store.store, name, self.capacity, rllib_store.randomness)
        rllib_store.before_flush[name] = partial(self._lock.read, table.delete_replaced)
        return table

    def _add(self, batches: Sequence[tuple[EpisodeTable, SampleBatch]]) -> None:
        """Check all batches, and only then add each to its table. The caller holds the lock."""
        batches = [(table, batch) for table, batch in batches if batch.count]
        # The tables share one random generator, so their order decides which episodes they replace.
        batches.sort(key=lambda table_and_batch: table_and_batch[0].name)
        checked = [table.check_and_split(batch, self.max_ep_len) for table, batch in batches]
        for (table, batch), fragments in zip(batches, checked, strict=True):
            self._rllib_store.before_add()
            table.add(fragments)
            self._rllib_store.handle.add_to_counters({f"{table.name}/added_count": batch.count})
            self._rllib_store.flush_at_exit()

    @reading
    def _states_of(self, tables: Sequence[EpisodeTable]) -> list[dict[str, Any]]:
        """After a flush: return each table's state, all from one snapshot of the store."""
        for table in tables:
            table.delete_replaced()  # Other threads may have added episodes since the flush.
        frozen = FrozenStore(self._rllib_store.store, self._rllib_store.folder)
        return [self._state_of(table, frozen) for table in tables]

    def _state_of(self, table: EpisodeTable, frozen: FrozenStore) -> dict[str, Any]:
        fragment_ids = table.unfinished.ids_for_state()
        return {
            "_storage": SavedEpisodes(frozen, table.name, None),
            "_unfinished": SavedEpisodes(frozen, table.name + UNFINISHED, fragment_ids),
            "capacity": self.capacity,
            **{name: frozen.counter(f"{table.name}/{name}") for name in _COUNTERS},
        }

    def _load_states(self, states: Sequence[tuple[EpisodeTable, Any]]) -> None:
        """Replace the content of each table by its state, all in one commit."""
        rllib_store = self._rllib_store
        counters: dict[str, int] = {}
        for table, state in states:
            refuse_other_capacity(state, self.capacity, len(required_entry(state, "_storage")))
            counters |= {f"{table.name}/{name}": required_count(state, name) for name in _COUNTERS}
        in_progress_by_table = {}
        with replacing_tables(rllib_store, [table.name for table, _ in states], counters) as draft:
            for table, state in states:
                draft_table = EpisodeTable(draft, table.name, self.capacity, rllib_store.randomness)
                for key in ("_storage", "_unfinished"):
                    for episode in required_entry(state, key):
                        batch = _as_plain_batch(episode)
                        draft_table.add(draft_table.check_and_split(batch, self.max_ep_len))
                in_progress_by_table[table.name] = draft_table.unfinished.in_progress
        for table, _ in states:
            table.reload()
            # The loaded fragments count as this handle's own, so new rows always continue them.
            table.unfinished.in_progress = in_progress_by_table[table.name]


class SegmentationBuffer(_SegmentationBase, DiskSequence[SampleBatch]):
    """Whole episodes, drawn as left-padded windows. `buffer[i]` is the i-th oldest episode.

    Args:
        capacity: The most episodes. When it is full, each newcomer replaces a random one.
        max_seq_len: The steps in a window.
        max_ep_len: Longer episodes are refused.
        episode_weighting: "length" makes all windows equally likely. "uniform" makes all episodes
            equally likely, as RLlib does.
        path: The store's folder. With None it is a temporary one, removed on `close`.
        seed: Makes the draws repeatable.
        **open_options: Those of `diskreplay.open`, but for `table` and `codecs`.
    """

    _class_name = "SegmentationBuffer"
    _table: EpisodeTable

    def add(self, batch: Any) -> None:
        """Add a copy of rows with `obs`, `actions`, `rewards`, and `terminateds` or `dones`.

        Fragments are joined by `eps_id`, and an episode is drawn only once it has ended.
        """
        self._lock.read(self._add, [(self._table, _as_plain_batch(batch))])

    @reading
    def sample(self, batch_size: int) -> SampleBatch:
        """Draw windows of `obs`, `actions`, `t`, `attention_masks` and `returns_to_go`.

        `returns_to_go` has one more entry: the return after the window's last step.
        """
        count = batch_limits.batch_size("batch_size", batch_size, 0)
        batch = self._table.sample(count, self.max_seq_len, self._weighting == "length")
        self._rllib_store.handle.add_to_counters({f"{self._table.name}/sampled_count": count})
        return batch

    @reading
    def stats(self) -> dict[str, Any]:
        """Counts of the steps ever added, the windows ever drawn, and what is stored."""
        ids, lengths = self._table.live_episodes()
        handle = self._rllib_store.handle
        return {
            **{name: handle.counter(f"{self._table.name}/{name}") for name in _COUNTERS},
            "num_entries": len(ids),
            "num_steps": int(lengths.sum()),
            "num_unfinished": len(self._table.unfinished),
        }

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot, whose episodes stay on disk."""
        self._rllib_store.flush()
        return self._states_of([self._table])[0]

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit."""
        self._load_states([(self._table, state)])

    def close(self) -> None:
        """Flush and close. An unfinished episode is kept only if it has an `eps_id`."""
        if self._lock.is_entered_here():
            # The call that a signal handler interrupted must end first.
            self.flush()
            at_safe_point(self.close)
            return
        self._lock.read(self._table.unfinished.release)
        super().close()

    @reading
    def __len__(self) -> int:
        return len(self._table.live_episodes()[0])

    @reading
    def _read_entry(self, index: int) -> SampleBatch:
        return read_episode(self._table.store, int(self._table.live_episodes()[0][index]))

    def _init_tables(self) -> None:
        self._table = self._open_table(DEFAULT_TABLE)

    @classmethod
    def _for_policy(cls, parent: _SegmentationBase, table: EpisodeTable) -> Self:
        """Return a buffer over one policy's table in the store of a multi-agent buffer."""
        buffer = cls.__new__(cls)
        for name in ("_rllib_store", "_weighting", "capacity", "max_seq_len", "max_ep_len"):
            setattr(buffer, name, getattr(parent, name))
        buffer._table = table  # noqa: SLF001
        buffer._owns_store = False  # noqa: SLF001
        return buffer


class MultiAgentSegmentationBuffer(_SegmentationBase):
    """A `SegmentationBuffer` for each policy, with the same arguments, in one store."""

    _class_name = "MultiAgentSegmentationBuffer"

    @property
    def buffers(self) -> dict[str, SegmentationBuffer]:
        """The buffer of each policy that has had steps."""
        handle = self._rllib_store.handle
        index = handle.index
        # A policy without a finished episode has only its table of fragments, "<name>/unfinished".
        names = dict.fromkeys(name.partition("/")[0] for name in index.tables)
        policies = [
            packing.policy_of(name)
            for name in names
            if index.table(name).live or handle.counter(f"{name}/added_count")
        ]
        for policy in policies:
            self._table(policy)  # This also makes the policy's buffer.
        return {policy: self._buffers[policy] for policy in policies}

    def add(self, batch: Any) -> None:
        """Add a copy of each policy's rows, after checking those of all."""
        batches = as_multi_agent(batch).policy_batches
        self._lock.read(
            self._add, [(self._table(policy), rows) for policy, rows in batches.items()]
        )

    def sample(self, batch_size: int) -> MultiAgentBatch:
        """Draw `batch_size` windows for each policy that has a finished episode."""
        drawn = {
            policy: buffer.sample(batch_size)
            for policy, buffer in self.buffers.items()
            if len(buffer)
        }
        return MultiAgentBatch(drawn, batch_size)

    def stats(self) -> dict[str, Any]:
        """Each buffer's stats, under `policy_<id>`."""
        return {f"policy_{policy}": buffer.stats() for policy, buffer in self.buffers.items()}

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot of all policies, whose episodes stay on disk."""
        policies = list(self.buffers)
        self._rllib_store.flush()
        states = self._states_of([self._tables[policy] for policy in policies])
        return {"buffers": dict(zip(policies, states, strict=True))}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit. Policies that it lacks are dropped."""
        validation.instance(
            "state['buffers']", required_entry(state, "buffers"), Mapping, "a dict of states"
        )
        states = dict.fromkeys(self.buffers, _EMPTY_STATE) | dict(state["buffers"])
        self._load_states([(self._table(policy), states[policy]) for policy in states])

    def close(self) -> None:
        """Flush and close. An unfinished episode is kept only if it has an `eps_id`."""
        for buffer in self._buffers.values():
            buffer.close()
        super().close()

    def _init_tables(self) -> None:
        self._tables: dict[str, EpisodeTable] = {}
        self._buffers: dict[str, SegmentationBuffer] = {}

    @reading
    def _table(self, policy: str) -> EpisodeTable:
        """Return a policy's table, which is opened at its first use."""
        if policy not in self._tables:
            table = self._open_table(packing.table_for(policy))
            self._buffers[policy] = SegmentationBuffer._for_policy(self, table)  # noqa: SLF001
            self._tables[policy] = table
        return self._tables[policy]


class _SavedEpisodes(SavedEpisodes):
    """`SavedEpisodes` as checkpoints of 1.0 and 1.1 hold it: by this name, with its attributes."""

    def __setstate__(self, attributes: Mapping[str, Any]) -> None:
        super().__init__(attributes["_frozen"], attributes["_table"], attributes["_ids"])


def _as_plain_batch(batch_like: Any) -> SampleBatch:
    """Convert the user's batch, which must be one policy's."""
    batch = as_batch(batch_like)
    if not isinstance(batch, SampleBatch):
        raise WrongTypeError("A multi-agent batch needs a MultiAgentSegmentationBuffer.")
    return batch
