"""`LocalReplayBuffer`: cuts multi-agent batches into items, and keeps them in one store.

In "independent" mode each policy has a table of its own, and an item is one step or one padded
sequence. In "lockstep" mode there is one table, "__all__", and an item has the rows of all policies
for a range of environment steps.
"""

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
from diskreplay.rllib.arguments import DEFAULT_CAPACITY, capacity_or_deprecated, marked_default
from diskreplay.rllib.item_table import ADDED_ITEMS, ItemTable, add_items
from diskreplay.rllib.packing import DividedBatch
from diskreplay.rllib.prioritized import PrioritizedReplayBuffer
from diskreplay.rllib.recent_stats import CallTimer
from diskreplay.rllib.rllib_store import RllibStore, StoreBackedBuffer
from diskreplay.rllib.sample_batch import MultiAgentBatch, SampleBatch, as_multi_agent, wrap_columns
from diskreplay.rllib.state_loading import required_count, required_entry
from diskreplay.storage.locations import Location
from diskreplay.store.frozen import FrozenStore
from diskreplay.write.items import Items

_ALL_POLICIES = "__all__"
# The store's counter of environment steps.
_NUM_ADDED = "num_added"
# The arguments that decide how batches are cut into items. A state must have the same.
_ITEM_LAYOUT = ("replay_mode", "replay_sequence_length", "replay_burn_in")
_DEFAULT_ALPHA = marked_default(0.6)
_DEFAULT_MODE = marked_default("independent")
_DEFAULT_LENGTH = marked_default(1)
_DEFAULT_BURN_IN = marked_default(0)
_DEFAULT_ZERO_STATES = marked_default(True)


class LocalReplayBuffer(StoreBackedBuffer):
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
        capacity: int = DEFAULT_CAPACITY,
        replay_batch_size: int = 1,
        prioritized_replay_alpha: float = _DEFAULT_ALPHA,
        prioritized_replay_beta: float = 0.4,
        prioritized_replay_eps: float = 1e-6,
        replay_mode: str = _DEFAULT_MODE,
        replay_sequence_length: int = _DEFAULT_LENGTH,
        replay_burn_in: int = _DEFAULT_BURN_IN,
        replay_zero_init_states: bool = _DEFAULT_ZERO_STATES,
        buffer_size: int | None = None,
        *,
        path: Location | None = None,
        seed: int | None = None,
        **open_options: Any,
    ) -> None:
        shards = validation.whole("num_shards", num_shards, 1)
        capacity = capacity_or_deprecated("buffer_size", buffer_size, capacity)
        shard_capacity = validation.whole("capacity", capacity, 1) // shards
        mode = validation.choice("replay_mode", replay_mode, ("independent", "lockstep"))
        length = validation.whole("replay_sequence_length", replay_sequence_length, 1)
        burn_in = validation.whole("replay_burn_in", replay_burn_in)
        if not shard_capacity:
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
            "capacity": (capacity, shard_capacity),
            "alpha": (prioritized_replay_alpha, alpha),
            "replay_mode": (replay_mode, str(mode)),
            "replay_sequence_length": (replay_sequence_length, length),
            "replay_burn_in": (replay_burn_in, burn_in),
            "replay_zero_init_states": (replay_zero_init_states, bool(replay_zero_init_states)),
        }
        self._rllib_store = RllibStore(path, seed, "LocalReplayBuffer", arguments, open_options)
        # Arguments that were left out take the values that the store was created with.
        stored = self._rllib_store.arguments
        self.capacity: int = stored["capacity"]
        self.replay_mode: str = stored["replay_mode"]
        self.replay_sequence_length: int = stored["replay_sequence_length"]
        self.replay_burn_in: int = stored["replay_burn_in"]
        self.replay_zero_init_states: bool = stored["replay_zero_init_states"]
        # The argument counts steps, but this attribute counts items, as in RLlib.
        self.replay_batch_size = max(1, batch_size // self.replay_sequence_length)
        # Both by policy. `_table` fills them.
        self._tables: dict[str, ItemTable] = {}
        self._buffers: dict[str, PrioritizedReplayBuffer] = {}
        self._timers = {name: CallTimer() for name in ("add_batch", "replay", "update_priorities")}
        LocalReplayBuffer._newest = weakref.ref(self)

    @property
    def num_added(self) -> int:
        """The environment steps ever added."""
        handle = self._rllib_store.handle
        handle.latest_index()  # Looks for new commits, if that is due.
        return handle.counter(_NUM_ADDED)

    @num_added.setter
    def num_added(self, steps: int) -> None:
        steps = validation.whole("num_added", steps)
        handle = self._rllib_store.handle
        self._lock.run(lambda: handle.add_to_counters({_NUM_ADDED: steps - self.num_added}))

    @property
    def replay_buffers(self) -> dict[str, PrioritizedReplayBuffer]:
        """The buffer of each policy that has items; in lockstep mode, one under "__all__"."""
        return {policy: self._buffers[policy] for policy in self._lock.read(self._used_tables)}

    def add_batch(self, batch: Any) -> None:
        """Cut a copy of a batch into items, and add those of all policies in one commit."""
        with self._timers["add_batch"].running():
            batch = as_multi_agent(batch)
            if self.replay_mode == "lockstep":
                by_policy = {_ALL_POLICIES: self._lockstep_items(batch)}
            else:
                by_policy = {
                    policy: self._independent_items(policy_batch)
                    for policy, policy_batch in batch.policy_batches.items()
                    if policy_batch.count
                }
            self._add_items(by_policy, batch.count)

    @reading
    def replay(self) -> MultiAgentBatch | None:
        """Draw a batch; None before `learning_starts`, and while nothing is stored."""
        if self._fake_batch is not None:
            return as_multi_agent(self._fake_batch)
        if self.num_added < self.replay_starts:
            return None
        tables = self._used_tables()
        if not tables:
            return None
        with self._timers["replay"].running():
            count = validation.whole("replay_batch_size", self.replay_batch_size)
            beta = validation.real("prioritized_replay_beta", self.prioritized_replay_beta)
            drawn = {policy: table.sample(count, beta) for policy, table in tables.items()}
            lockstep_batch = drawn.get(_ALL_POLICIES)
            if isinstance(lockstep_batch, MultiAgentBatch):
                return lockstep_batch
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
                    policies = validation.listed(list(tables))
                    raise UnknownError(
                        f"There is no policy {policy!r}. The policies are: {policies}."
                    )
                priorities = abs(validation.real_array("td_errors", errors))
                priorities += self.prioritized_replay_eps
                indexes = validation.id_array("batch_indexes", indexes)
                tables[policy].check_update(indexes, priorities)
                updates.append((tables[policy], indexes, priorities))
            for table, indexes, priorities in updates:
                table.update_priorities(indexes, priorities)

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """The mean times of the last ten calls, and each buffer's stats under `policy_<id>`."""
        stats: dict[str, Any] = {
            f"{name}_time_ms": timer.milliseconds for name, timer in self._timers.items()
        }
        for policy, buffer in self.replay_buffers.items():
            stats[f"policy_{policy}"] = buffer.stats(debug)
        return stats

    def get_state(self) -> dict[str, Any]:
        """Flush, and take an unchanging snapshot of all policies, whose items stay on disk."""
        frozen = self._rllib_store.freeze()
        states = self._states_of_policies(frozen)
        layout = {name: self._rllib_store.arguments[name] for name in _ITEM_LAYOUT}
        return {"num_added": frozen.counter(_NUM_ADDED), "replay_buffers": states, **layout}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace everything with a state, in one commit. Policies that it lacks are dropped."""
        num_added = required_count(state, "num_added")
        states = required_entry(state, "replay_buffers")
        validation.instance("state['replay_buffers']", states, Mapping, "a dict of states")
        for name in _ITEM_LAYOUT:
            value = self._rllib_store.arguments[name]
            if state.get(name, value) != value:
                raise UsageError(
                    f"This state has {name}={state[name]!r}, and this buffer {value!r}."
                )
        is_lockstep_state = list(states) == [_ALL_POLICIES]
        if states and is_lockstep_state != (self.replay_mode == "lockstep"):
            raise UsageError(f"This state is not of replay_mode {self.replay_mode!r}.")
        states = dict.fromkeys(self.replay_buffers, item_state.EMPTY_STATE) | dict(states)
        tables = [(self._lock.read(self._table, policy), states[policy]) for policy in states]
        item_state.load_states(self._rllib_store, tables, {_NUM_ADDED: num_added})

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
        """Return the table of each policy that has had items, also through other handles."""
        handle = self._rllib_store.handle
        # Names with a slash are the side tables of items. Unflushed items show only in the counter.
        names = [
            name
            for name, state in handle.latest_index().tables.items()
            if "/" not in name and (state.live or handle.counter(f"{name}/{ADDED_ITEMS}"))
        ]
        return {policy: self._table(policy) for policy in map(packing.policy_of, names)}

    @reading
    def _add_items(
        self, by_policy: Mapping[str, tuple[Items, Array | None]], env_steps: int
    ) -> None:
        """Add each policy's items with their priorities, and count the environment steps.

        Adds take the read lock too, since they use the tables' readers and priorities.
        """
        handle = self._rllib_store.handle
        handle.require_writer()
        additions = [(self._table(policy), *by_policy[policy]) for policy in by_policy]
        if additions:
            add_items(self._rllib_store, additions, {_NUM_ADDED: env_steps})
        else:
            handle.add_to_counters({_NUM_ADDED: env_steps})

    @reading
    def _states_of_policies(self, frozen: FrozenStore) -> dict[str, Any]:
        tables = self._used_tables()
        return {policy: item_state.state_of(table, frozen) for policy, table in tables.items()}

    def _table(self, policy: str) -> ItemTable:
        """Return a policy's table, which is opened at its first use. Hold the read lock."""
        if policy not in self._tables:
            alpha = self._rllib_store.arguments["alpha"]
            table = ItemTable(self._rllib_store, packing.table_for(policy), alpha)
            self._buffers[policy] = PrioritizedReplayBuffer._for_policy(table)  # noqa: SLF001
            self._tables[policy] = table
        return self._tables[policy]

    def _lockstep_items(self, batch: MultiAgentBatch) -> tuple[Items, Array | None]:
        """Cut all policies' rows at the same environment steps. The items get no priorities."""
        env_steps, by_policy = lockstep.cut(batch.policy_batches, self.replay_sequence_length)
        # Lockstep batches have no `seq_lens`, so their sequences per item are never used.
        divided = {
            policy: DividedBatch(wrap_columns(sorted_columns), rows_per_item, rows_per_item)
            for policy, (sorted_columns, rows_per_item) in by_policy.items()
        }
        return packing.multi_agent_items(env_steps, divided), None

    def _independent_items(self, batch: SampleBatch) -> tuple[Items, Array | None]:
        """Cut one policy's batch into single steps or padded sequences.

        Returns the items and their first priorities, which are None unless the batch has `weights`.
        An item's priority is the mean weight of its real steps.
        """
        if self.replay_sequence_length == 1:
            batch = _as_single_steps(batch)
            costs = rows_per_item = real_steps_per_item = np.ones(batch.count, np.int64)
        else:
            batch, rows_per_item, is_real_step = sequences.cut(
                batch,
                batch.get("seq_lens"),
                self.replay_sequence_length,
                self.replay_burn_in,
                zero_states=self.replay_zero_init_states,
            )
            costs = batch["seq_lens"].astype(np.int64)
            real_steps_per_item = is_real_step.reshape(len(rows_per_item), -1).sum(axis=1)
        priorities = None
        if "weights" in batch:
            # The other rows are zeros, so they add nothing to the sums.
            weights = validation.real_array("weights", batch["weights"])
            priorities = weights.reshape(len(rows_per_item), -1).sum(axis=1) / real_steps_per_item
        divided = DividedBatch(batch, rows_per_item, np.ones_like(rows_per_item))
        return packing.plain_items(costs, divided), priorities


def _as_single_steps(batch: SampleBatch) -> SampleBatch:
    """Return the batch without padding. If it has `seq_lens`, each step becomes a sequence."""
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
