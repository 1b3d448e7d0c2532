"""`SegmentationBuffer` and `MultiAgentSegmentationBuffer`, for Decision Transformers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from diskreplay._runtime.locks import SignalSafeLock, at_safe_point, reading
from diskreplay._util import validation
from diskreplay.errors import WrongTypeError
from diskreplay.rllib import packing
from diskreplay.rllib.arguments import default
from diskreplay.rllib.disk_sequence import Indexed
from diskreplay.rllib.episode_table import EpisodeTable, read_episode
from diskreplay.rllib.fragments import UNFINISHED
from diskreplay.rllib.rllib_store import OnDisk, RllibStore
from diskreplay.rllib.sample_batch import MultiAgentBatch, SampleBatch, as_batch, as_multi_agent
from diskreplay.rllib.state_loading import entry, refuse_other_capacity, replacing, whole_entry
from diskreplay.sampling import batch_limits
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.store import DEFAULT_TABLE

Weighting = Literal["length", "uniform"]

_CAPACITY, _LONGEST = default(20), default(1000)
_COUNTERS = ("added_count", "sampled_count")
_EMPTY = {"_storage": (), "_unfinished": (), **dict.fromkeys(_COUNTERS, 0)}


class _Segmentation(OnDisk):
    _kind: str

    def __init__(
        self,
        capacity: int = _CAPACITY,
        max_seq_len: int = 20,
        max_ep_len: int = _LONGEST,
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
        self._home = RllibStore(path, seed, self._kind, arguments, open_options)
        self.capacity: int = self._home.options["capacity"]
        self.max_ep_len: int = self._home.options["max_ep_len"]
        self._start()

    @property
    def _lock(self) -> SignalSafeLock:
        return self._home.episodes_gate

    def _start(self) -> None:
        raise NotImplementedError

    def _open_table(self, name: str) -> EpisodeTable:
        table = EpisodeTable(self._home.store, name, self.capacity, self._home.randomness)
        self._home.before_flush[name] = partial(self._lock.read, table.delete_replaced)
        return table

    def _add(self, batches: Sequence[tuple[EpisodeTable, SampleBatch]]) -> None:
        batches = sorted((each for each in batches if each[1].count), key=lambda each: each[0].name)
        checked = [table.cut(batch, self.max_ep_len) for table, batch in batches]
        for (table, batch), pieces in zip(batches, checked, strict=True):
            self._home.before_add()
            table.add(pieces)
            self._home.count({f"{table.name}/added_count": batch.count})
            self._home.flush_at_exit()

    @reading
    def _states_of(self, tables: Sequence[EpisodeTable]) -> list[dict[str, Any]]:
        for table in tables:
            table.delete_replaced()  # Other threads may have added more since the flush.
        frozen = FrozenStore(self._home.store, self._home.folder)
        return [self._state_of(table, frozen) for table in tables]

    def _state_of(self, table: EpisodeTable, frozen: FrozenStore) -> dict[str, Any]:
        return {
            "_storage": _SavedEpisodes(frozen, table.name, None),
            "_unfinished": _SavedEpisodes(frozen, table.name + UNFINISHED, table.fragments.ids()),
            "capacity": self.capacity,
            **{name: frozen.counter(f"{table.name}/{name}") for name in _COUNTERS},
        }

    def _restore(self, states: Sequence[tuple[EpisodeTable, Any]]) -> None:
        home, counters, waiting = self._home, dict[str, int](), []
        for table, state in states:
            refuse_other_capacity(state, self.capacity, len(entry(state, "_storage")))
            counters |= {f"{table.name}/{name}": whole_entry(state, name) for name in _COUNTERS}
        with replacing(home, [table.name for table, _ in states], counters) as draft:
            for table, state in states:
                new = EpisodeTable(draft, table.name, self.capacity, home.randomness)
                for key in ("_storage", "_unfinished"):
                    for episode in entry(state, key):
                        new.add(new.cut(_plain(episode), self.max_ep_len))
                waiting.append(new.fragments.waiting)
        for (table, _), fragments in zip(states, waiting, strict=True):
            table.reload()
            table.fragments.waiting = fragments


class SegmentationBuffer(_Segmentation, Indexed[SampleBatch]):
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

    _kind = "SegmentationBuffer"
    _table: EpisodeTable

    def add(self, batch: Any) -> None:
        """Add a copy of rows with `obs`, `actions`, `rewards`, and `terminateds` or `dones`.

        Fragments are joined by `eps_id`, and an episode is drawn only once it has ended.
        """
        self._lock.read(self._add, [(self._table, _plain(batch))])

    @reading
    def sample(self, batch_size: int) -> SampleBatch:
        """Draw windows of `obs`, `actions`, `t`, `attention_masks` and `returns_to_go`.

        `returns_to_go` has one more entry: the return after the window's last step.
        """
        count = batch_limits.batch_size("batch_size", batch_size, 0)
        batch = self._table.sample(count, self.max_seq_len, self._weighting == "length")
        self._home.count({f"{self._table.name}/sampled_count": count})
        return batch

    @reading
    def stats(self) -> dict[str, Any]:
        """Counts of the steps ever added, the windows ever drawn, and what is stored."""
        ids, lengths = self._table.live()
        return {
            **{name: self._home.counter(f"{self._table.name}/{name}") for name in _COUNTERS},
            "num_entries": len(ids),
            "num_steps": int(lengths.sum()),
            "num_unfinished": len(self._table.fragments),
        }

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot, whose episodes stay on disk."""
        self._home.flush()
        return self._states_of([self._table])[0]

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit."""
        self._restore([(self._table, state)])

    def close(self) -> None:
        """Flush and close. An unfinished episode is kept only if it has an `eps_id`."""
        if self._lock.is_held_here():  # The call that a signal handler interrupts must end first.
            self.flush()
            at_safe_point(self.close)
            return
        self._lock.read(self._table.fragments.hand_over)
        super().close()

    @reading
    def __len__(self) -> int:
        return len(self._table.live()[0])

    @reading
    def _entry(self, place: int) -> SampleBatch:
        return read_episode(self._table.store, int(self._table.live()[0][place]))

    def _start(self) -> None:
        self._table = self._open_table(DEFAULT_TABLE)

    @classmethod
    def _of_policy(cls, parent: _Segmentation, table: EpisodeTable) -> Self:
        buffer = cls.__new__(cls)
        for name in ("_home", "_weighting", "capacity", "max_seq_len", "max_ep_len"):
            setattr(buffer, name, getattr(parent, name))
        buffer._table, buffer._owns_home = table, False  # noqa: SLF001
        return buffer


class MultiAgentSegmentationBuffer(_Segmentation):
    """A `SegmentationBuffer` for each policy, with the same arguments, in one store."""

    _kind = "MultiAgentSegmentationBuffer"

    @property
    def buffers(self) -> dict[str, SegmentationBuffer]:
        """The buffer of each policy that has had steps."""
        index = self._home.handle.index
        tables = dict.fromkeys(name.partition("/")[0] for name in index.tables)
        used = [n for n in tables if index.table(n).live or self._home.counter(f"{n}/added_count")]
        opened = {policy: self._table(policy) for policy in map(packing.policy_of, used)}
        return {policy: self._buffers[policy] for policy in opened}

    def add(self, batch: Any) -> None:
        """Add a copy of each policy's rows, after checking those of all."""
        batches = as_multi_agent(batch).policy_batches
        self._lock.read(
            self._add, [(self._table(policy), rows) for policy, rows in batches.items()]
        )

    def sample(self, batch_size: int) -> MultiAgentBatch:
        """Draw `batch_size` windows for each policy that has a finished episode."""
        drawn = {policy: each.sample(batch_size) for policy, each in self.buffers.items() if each}
        return MultiAgentBatch(drawn, batch_size)

    def stats(self) -> dict[str, Any]:
        """Each buffer's stats, under `policy_<id>`."""
        return {f"policy_{policy}": each.stats() for policy, each in self.buffers.items()}

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot of all policies, whose episodes stay on disk."""
        policies = list(self.buffers)
        self._home.flush()
        states = self._states_of([self._tables[policy] for policy in policies])
        return {"buffers": dict(zip(policies, states, strict=True))}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit. Policies that it lacks are dropped."""
        validation.instance(
            "state['buffers']", entry(state, "buffers"), Mapping, "a dict of states"
        )
        states = dict.fromkeys(self.buffers, _EMPTY) | dict(state["buffers"])
        self._restore([(self._table(policy), states[policy]) for policy in states])

    def close(self) -> None:
        """Flush and close. An unfinished episode is kept only if it has an `eps_id`."""
        for buffer in self._buffers.values():
            buffer.close()
        super().close()

    def _start(self) -> None:
        self._tables: dict[str, EpisodeTable] = {}
        self._buffers: dict[str, SegmentationBuffer] = {}

    @reading
    def _table(self, policy: str) -> EpisodeTable:
        if policy not in self._tables:
            table = self._open_table(packing.table_for(policy))
            self._buffers[policy] = SegmentationBuffer._of_policy(self, table)  # noqa: SLF001
            self._tables[policy] = table
        return self._tables[policy]


class _SavedEpisodes(Indexed[SampleBatch]):
    """The episodes of a state, read from disk on demand."""

    def __init__(self, frozen: FrozenStore, table: str, ids: list[int] | None) -> None:
        self._frozen, self._table = frozen, table
        if ids is None:
            exists = table in frozen.store.tables
            ids = frozen.store.table(table).episodes()["id"].tolist() if exists else []
        self._ids: list[int] = ids or []

    def __len__(self) -> int:
        return len(self._ids)

    def _entry(self, place: int) -> SampleBatch:
        return read_episode(self._frozen.store.table(self._table), self._ids[place])


def _plain(given: Any) -> SampleBatch:
    if not isinstance(batch := as_batch(given), SampleBatch):
        raise WrongTypeError("A multi-agent batch needs a MultiAgentSegmentationBuffer.")
    return batch
