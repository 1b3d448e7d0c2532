"""`LocalReplayBuffer`."""

import platform
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from diskreplay._runtime.locks import reading
from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UnknownError, UsageError
from diskreplay.rllib import columns, item_state, lockstep, packing, sequences
from diskreplay.rllib.arguments import CAPACITY, default, renamed
from diskreplay.rllib.item_table import ITEMS, ItemTable, add_items
from diskreplay.rllib.packing import Cut
from diskreplay.rllib.prioritized import PrioritizedReplayBuffer
from diskreplay.rllib.recent_stats import Timer
from diskreplay.rllib.rllib_store import OnDisk, RllibStore
from diskreplay.rllib.sample_batch import MultiAgentBatch, SampleBatch, as_multi_agent, wrap_columns
from diskreplay.rllib.state_loading import entry, whole_entry
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import FrozenStore
from diskreplay.write.items import Items

_ALL_POLICIES = "__all__"
_NUM_ADDED = "num_added"
_ITEM_LAYOUT = ("replay_mode", "replay_sequence_length", "replay_burn_in")
_ALPHA, _MODE, _LENGTH, _BURN_IN, _ZERO_STATES = map(default, (0.6, "independent", 1, 0, True))


class LocalReplayBuffer(OnDisk):
    """One shard of a multi-agent buffer, with a `PrioritizedReplayBuffer` for each policy.

    Args:
        num_shards: `capacity` and `learning_starts` are divided by it.
        learning_starts: The environment steps to add before `replay` returns batches.
        capacity: The most timesteps for each policy, burn-in included.
        replay_batch_size: The steps to replay; sequences count with their full length.
        prioritized_replay_alpha: How much priorities count; 0 is uniform.
        prioritized_replay_beta: How much of the bias `weights` correct.
        prioritized_replay_eps: Added to the size of each TD error.
        replay_mode: "independent" draws for each policy. "lockstep" keeps the rows of all
            policies at the same environment steps together, and draws uniformly.
        replay_sequence_length: The rows of an item, burn-in included.
        replay_burn_in: The rows before each sequence.
        replay_zero_init_states: Store zeros rather than the recurrent states.
        buffer_size: A deprecated name for `capacity`.
        path: The store's folder. With None it is a temporary one, removed on `close`.
        seed: Makes the draws repeatable.
        **open_options: Those of `diskreplay.open`, but for `table` and `codecs`.
    """

    _newest: ClassVar[weakref.ref["LocalReplayBuffer"] | None] = None
    # For tests: `replay` returns this batch while it is set.
    _fake_batch: Any = None

    def __init__(
        self,
        num_shards: int = 1,
        learning_starts: int = 1000,
        capacity: int = CAPACITY,
        replay_batch_size: int = 1,
        prioritized_replay_alpha: float = _ALPHA,
        prioritized_replay_beta: float = 0.4,
        prioritized_replay_eps: float = 1e-6,
        replay_mode: str = _MODE,
        replay_sequence_length: int = _LENGTH,
        replay_burn_in: int = _BURN_IN,
        replay_zero_init_states: bool = _ZERO_STATES,
        buffer_size: int | None = None,
        *,
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        shards = validation.whole("num_shards", num_shards, 1)
        capacity = renamed("buffer_size", buffer_size, capacity)
        own_capacity = validation.whole("capacity", capacity, 1) // shards
        mode = validation.choice("replay_mode", replay_mode, ("independent", "lockstep"))
        length = validation.whole("replay_sequence_length", replay_sequence_length, 1)
        burn_in = validation.whole("replay_burn_in", replay_burn_in)
        if not own_capacity:
            raise UsageError(
                f"A capacity of {capacity} leaves nothing for each of {shards} shards."
            )
        if mode == "independent" and 1 < length <= burn_in:
            raise UsageError(
                f"replay_burn_in ({burn_in}) must be below replay_sequence_length ({length}), "
                "which includes it."
            )
        self.replay_starts = validation.whole("learning_starts", learning_starts) // shards
        batch_size = validation.whole("replay_batch_size", replay_batch_size, 1)
        self.prioritized_replay_beta = validation.real(
            "prioritized_replay_beta", prioritized_replay_beta
        )
        self.prioritized_replay_eps = validation.real(
            "prioritized_replay_eps", prioritized_replay_eps
        )
        alpha = validation.real("prioritized_replay_alpha", prioritized_replay_alpha)
        arguments = {
            "capacity": (capacity, own_capacity),
            "alpha": (prioritized_replay_alpha, alpha),
            "replay_mode": (replay_mode, str(mode)),
            "replay_sequence_length": (replay_sequence_length, length),
            "replay_burn_in": (replay_burn_in, burn_in),
            "replay_zero_init_states": (replay_zero_init_states, bool(replay_zero_init_states)),
        }
        self._home = RllibStore(path, seed, "LocalReplayBuffer", arguments, open_options)
        options = self._home.options
        self.capacity: int = options["capacity"]
        self.replay_mode: str = options["replay_mode"]
        self.replay_sequence_length: int = options["replay_sequence_length"]
        self.replay_burn_in: int = options["replay_burn_in"]
        self.replay_zero_init_states: bool = options["replay_zero_init_states"]
        self.replay_batch_size = max(1, batch_size // self.replay_sequence_length)
        self._tables: dict[str, ItemTable] = {}
        self._buffers: dict[str, PrioritizedReplayBuffer] = {}
        self._timers = {name: Timer() for name in ("add_batch", "replay", "update_priorities")}
        LocalReplayBuffer._newest = weakref.ref(self)

    @property
    def num_added(self) -> int:
        """The environment steps ever added."""
        self._home.store_reader.latest_point()  # Looks for new commits, if that is due.
        return self._home.counter(_NUM_ADDED)

    @num_added.setter
    def num_added(self, steps: int) -> None:
        steps = validation.whole("num_added", steps)
        self._lock.run(lambda: self._home.count({_NUM_ADDED: steps - self.num_added}))

    @property
    def replay_buffers(self) -> dict[str, PrioritizedReplayBuffer]:
        """The buffer of each policy that has items; in lockstep mode, one under "__all__"."""
        return {policy: self._buffers[policy] for policy in self._lock.read(self._used_tables)}

    def add_batch(self, batch: Any) -> None:
        """Cut a copy of a batch into items, and add those of all policies in one commit."""
        with self._timers["add_batch"].running():
            batch = as_multi_agent(batch)
            if self.replay_mode == "lockstep":
                cut = {_ALL_POLICIES: self._lockstep_items(batch)}
            else:
                cut = {
                    p: self._items(rows) for p, rows in batch.policy_batches.items() if rows.count
                }
            self._add_items(cut, batch.count)

    @reading
    def replay(self) -> MultiAgentBatch | None:
        """Draw a batch; None before `learning_starts`, and while nothing is stored."""
        if self._fake_batch is not None:
            return as_multi_agent(self._fake_batch)
        if self.num_added < self.replay_starts or not (tables := self._used_tables()):
            return None
        with self._timers["replay"].running():
            count = validation.whole("replay_batch_size", self.replay_batch_size)
            beta = validation.real("prioritized_replay_beta", self.prioritized_replay_beta)
            drawn = {policy: each.sample(count, beta) for policy, each in tables.items()}
            if isinstance(together := drawn.get(_ALL_POLICIES), MultiAgentBatch):
                return together
            return MultiAgentBatch(drawn, max(batch.count for batch in drawn.values()))

    @reading
    def update_priorities(self, prio_dict: Mapping[str, tuple[Any, Any]]) -> None:
        """Set priorities from `{policy: (batch_indexes, td_errors)}`: all, or none."""
        with self._timers["update_priorities"].running():
            tables = self._used_tables()
            updates: list[tuple[ItemTable, Array, Array]] = []
            validation.instance("prio_dict", prio_dict, Mapping, "a dict with an entry a policy")
            for policy, pair in prio_dict.items():
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise UsageError(f"Expected (batch_indexes, td_errors), got {pair!r:.60}.")
                indexes, errors = pair
                if policy not in tables:
                    known = validation.listed(list(tables))
                    raise UnknownError(f"There is no policy {policy!r}. The policies are: {known}.")
                priorities = abs(validation.real_array("td_errors", errors))
                priorities += self.prioritized_replay_eps
                indexes = validation.id_array("batch_indexes", indexes)
                tables[policy].check_update(indexes, priorities)
                updates.append((tables[policy], indexes, priorities))
            for table, indexes, priorities in updates:
                table.update(indexes, priorities)

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """The mean times of the last ten calls, and each buffer's stats under `policy_<id>`."""
        times = {f"{name}_time_ms": timer.milliseconds for name, timer in self._timers.items()}
        return times | {f"policy_{p}": each.stats(debug) for p, each in self.replay_buffers.items()}

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot of all policies, whose items stay on disk."""
        frozen = self._home.frozen()
        states = self._states_of_policies(frozen)
        layout = {name: self._home.options[name] for name in _ITEM_LAYOUT}
        return {"num_added": frozen.counter(_NUM_ADDED), "replay_buffers": states, **layout}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit. Policies that it lacks are dropped."""
        num_added, states = whole_entry(state, "num_added"), entry(state, "replay_buffers")
        validation.instance("state['replay_buffers']", states, Mapping, "a dict of states")
        for name in _ITEM_LAYOUT:
            if state.get(name, own := self._home.options[name]) != own:
                raise UsageError(f"This state has {name}={state[name]!r}, and this buffer {own!r}.")
        if states and (list(states) == [_ALL_POLICIES]) != (self.replay_mode == "lockstep"):
            raise UsageError(f"This state is not of replay_mode {self.replay_mode!r}.")
        states = dict.fromkeys(self.replay_buffers, item_state.EMPTY) | dict(states)
        tables = [(self._lock.read(self._table, p), states[p]) for p in states]
        item_state.restore(self._home, tables, {_NUM_ADDED: num_added})

    def get_host(self) -> str:
        """The name of this machine."""
        return platform.node()

    @staticmethod
    def get_instance_for_testing() -> "LocalReplayBuffer | None":
        """The newest instance, while something else keeps it alive."""
        return None if LocalReplayBuffer._newest is None else LocalReplayBuffer._newest()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MultiAgentBatch | None:
        return self.replay()

    def _used_tables(self) -> dict[str, ItemTable]:
        tables = self._home.store_reader.latest_point()[0].tables
        used = [
            n
            for n in tables
            if "/" not in n and (tables[n].live or self._home.counter(f"{n}/{ITEMS}"))
        ]
        return {policy: self._table(policy) for policy in map(packing.policy_of, used)}

    @reading
    def _add_items(self, cut: Mapping[str, tuple[Items, Array | None]], env_steps: int) -> None:
        self._home.session.require_writer()
        additions = [(self._table(policy), *cut[policy]) for policy in cut]
        if additions:
            add_items(self._home, additions, {_NUM_ADDED: env_steps})
        else:
            self._home.count({_NUM_ADDED: env_steps})

    @reading
    def _states_of_policies(self, frozen: FrozenStore) -> dict[str, Any]:
        tables = self._used_tables()
        return {p: item_state.state_of(each, frozen) for p, each in tables.items()}

    def _table(self, policy: str) -> ItemTable:
        if policy not in self._tables:
            table = ItemTable(self._home, packing.table_for(policy), self._home.options["alpha"])
            self._buffers[policy] = PrioritizedReplayBuffer._of_policy(table)  # noqa: SLF001
            self._tables[policy] = table
        return self._tables[policy]

    def _lockstep_items(self, batch: MultiAgentBatch) -> tuple[Items, Array | None]:
        env_steps, rows = lockstep.cut(batch.policy_batches, self.replay_sequence_length)
        cuts = {policy: Cut(wrap_columns(each), n, n) for policy, (each, n) in rows.items()}
        return packing.multi_agent_items(env_steps, cuts), None

    def _items(self, batch: SampleBatch) -> tuple[Items, Array | None]:
        """One policy's items, and their first priorities if the batch has `weights`."""
        if self.replay_sequence_length == 1:
            batch = _as_single_steps(batch)
            costs = rows = real_rows = np.ones(batch.count, np.int64)
        else:
            batch, rows, is_real = sequences.cut(
                batch,
                batch.get("seq_lens"),
                self.replay_sequence_length,
                self.replay_burn_in,
                zero_states=self.replay_zero_init_states,
            )
            costs = batch["seq_lens"].astype(np.int64)
            real_rows = is_real.reshape(len(rows), -1).sum(axis=1)
        priorities = None
        if "weights" in batch:
            weights = validation.real_array("weights", batch["weights"])
            priorities = weights.reshape(len(rows), -1).sum(axis=1) / real_rows
        return packing.plain_items(costs, Cut(batch, rows, np.ones_like(rows))), priorities


def _as_single_steps(batch: SampleBatch) -> SampleBatch:
    steps = batch.slice(0, batch.count)
    if "seq_lens" not in steps or len(steps["seq_lens"]) == steps.count:
        return steps
    if any(columns.is_per_sequence(name, steps) for name in steps if name != "seq_lens"):
        raise SchemaError(
            "This batch has sequences of several steps with one state each, which single steps "
            "cannot keep. Raise replay_sequence_length, or leave out the state_in columns."
        )
    steps["seq_lens"] = np.ones(steps.count, np.int32)
    return steps
