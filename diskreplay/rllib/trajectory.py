"""`Trajectory`: collects one agent's steps in memory, and turns them into batches."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array, from_tensor, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UnknownError, UsageError
from diskreplay.rllib import columns
from diskreplay.rllib.lockstep import next_unroll_id
from diskreplay.rllib.sample_batch import SampleBatch
from diskreplay.segment import precision

_REQUIRED_COLUMNS = ("actions", "rewards", "new_obs")


class _CollectedStep(NamedTuple):
    """One row, and what came before it, from which a batch gets `obs` and `_initial_inputs`."""

    values: dict[str, Any]
    # The previous row's values, or {"new_obs": the initial observation} at an episode's start.
    previous: dict[str, Any]
    # False if the episode began without a call of `add_init_obs`.
    is_previous_known: bool


class Trajectory:
    """Collects the steps of one agent in memory, and hands them out as batches.

    `buffer_size` is no limit: when it is reached, rows that are no longer needed are dropped.
    """

    def __init__(self, buffer_size: int | None = None) -> None:
        self.buffer_size = validation.whole("buffer_size", buffer_size or 1000, 1)
        self.env_id: Any = None
        self.agent_id: Any = None
        self.policy_id: Any = None
        self.initial_obs: Any = None
        # Indexes in `_rows`: the current episode's first row, and the first not yet returned.
        self.trajectory_offset = self.sample_batch_offset = 0
        self._rows: list[_CollectedStep] = []
        # By column: the shapes in the first row, which all later rows must have.
        self._shapes: dict[str, Any] | None = None
        # Whether `add_init_obs` was ever called, and whether it was called since the last row.
        self._has_begun = self._has_fresh_initial_obs = False
        # Whether the last row ended its episode, but `trajectory_offset` has not moved past it yet.
        self._has_ended = False

    @property
    def cursor(self) -> int:
        """The index of the next row."""
        return len(self._rows)

    @property
    def timestep(self) -> int:
        """The number of rows in the current episode."""
        return self.cursor - self.trajectory_offset

    def add_init_obs(self, env_id: Any, agent_id: Any, policy_id: Any, init_obs: Any) -> None:
        """Record who acts, and the observation with which the next episode begins."""
        self.initial_obs = _copied(init_obs)
        self.env_id, self.agent_id, self.policy_id = env_id, agent_id, policy_id
        self._has_begun = self._has_fresh_initial_obs = True

    def add_action_reward_next_obs(
        self, env_id: Any, agent_id: Any, policy_id: Any, values: Mapping[str, Any]
    ) -> None:
        """Add a copy of one row: `actions`, `rewards`, `new_obs`, an end flag, and any others."""
        if not self._has_begun:
            raise UsageError("A trajectory needs add_init_obs() before its first row.")
        expected_ids = self.env_id, self.agent_id, self.policy_id
        passed_ids = env_id, agent_id, policy_id
        if passed_ids != expected_ids:
            raise UsageError(
                f"This trajectory is of the environment, agent and policy {expected_ids}, got "
                f"{passed_ids}. Use one Trajectory for each agent."
            )
        row = self._checked_copy(values)
        self._close_ended_episode()
        if self.timestep and not self._has_fresh_initial_obs:
            self._rows.append(_CollectedStep(row, self._rows[-1].values, True))
        else:
            # After an `add_init_obs` in mid-episode, `timestep` goes on: only end flags reset it.
            previous = {"new_obs": self.initial_obs}
            self._rows.append(_CollectedStep(row, previous, self._has_fresh_initial_obs))
            self._has_fresh_initial_obs = False
        self._has_ended = any(np.any(row[flag]) for flag in columns.END_FLAGS if flag in row)
        if self.cursor >= self.buffer_size:
            self._drop_old_rows()

    def get_sample_batch_and_reset(self, *, with_obs: bool = False) -> SampleBatch:
        """The rows since the last call, with an `unroll_id`.

        Float64 observations, actions and rewards become float32, unless they are time stamps.
        `with_obs` adds `obs`, the observation before each row, which buffers and stores need.
        """
        rows = self._rows[self.sample_batch_offset :]
        if not rows:
            return SampleBatch()
        stacked = {
            name: _stacked(name, [row.values[name] for row in rows]) for name in rows[0].values
        }
        if with_obs:
            if not all(row.is_previous_known for row in rows):
                raise UsageError("An episode began without add_init_obs(), so its obs is unknown.")
            stacked["obs"] = _stacked("obs", [row.previous["new_obs"] for row in rows])
        unroll_id = next_unroll_id()
        stacked["unroll_id"] = np.full(len(rows), unroll_id, np.int64)
        batch = SampleBatch(stacked, _initial_inputs={unroll_id: copy.deepcopy(rows[0].previous)})
        self.sample_batch_offset = self.cursor
        self._close_ended_episode()
        return batch

    def _checked_copy(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a new row. Raises unless it has the first row's columns and shapes."""
        validation.instance("values", values, Mapping, "a dict")
        if "unroll_id" in values:
            raise SchemaError("A trajectory adds 'unroll_id' itself. Rename your column.")
        if self._shapes is not None and values.keys() != self._shapes.keys():
            raise UnknownError(
                f"Every row needs the columns of the first, {listed(list(self._shapes))}; "
                f"got {listed(list(values))}."
            )
        has_end_flag = bool(values.keys() & set(columns.END_FLAGS))
        if not (values.keys() >= set(_REQUIRED_COLUMNS) and has_end_flag):
            raise SchemaError(
                f"A row needs {listed(_REQUIRED_COLUMNS)}, and 'dones' or 'terminateds'; got "
                f"{listed(list(values))}."
            )
        row = {name: _copied(value) for name, value in values.items()}
        shapes = {
            name: None if name == "infos" else nested.mapped(np.shape, value)
            for name, value in row.items()
        }
        for name, shape in (self._shapes or {}).items():
            if shapes[name] != shape and name != "infos":
                raise SchemaError(
                    f"{name!r} had shape {shape} in the first row, got {shapes[name]}."
                )
        self._shapes = shapes
        return row

    def _close_ended_episode(self) -> None:
        """If the last row ended its episode, let the next row begin a new one."""
        if self._has_ended:
            self.trajectory_offset = self.cursor
            self._has_ended = False

    def _drop_old_rows(self) -> None:
        """Drop the rows of earlier episodes that a batch has already returned.

        If that frees less than half of `buffer_size`, double it, so that this stays rare.
        """
        dropped = min(self.trajectory_offset, self.sample_batch_offset)
        if dropped < self.buffer_size / 2:
            self.buffer_size *= 2
        del self._rows[:dropped]
        self.trajectory_offset -= dropped
        self.sample_batch_offset -= dropped


def _copied(value: Any) -> Any:
    """Return a deep copy in which tensors have become arrays."""
    return nested.mapped(lambda leaf: copy.deepcopy(from_tensor(leaf)), value)


def _stacked(name: str, values: list[Any]) -> Any:
    """Stack the rows' values into a column. Some columns are narrowed from float64 to float32."""

    def stack(*leaves: Any) -> Array:
        array = np.array(leaves)
        precision.refuse_rounded_integers(repr(name), leaves, array)
        is_narrowed = name in precision.FLOAT32_NAMES and array.dtype == np.float64
        if is_narrowed and not precision.needs_float64(array):
            return array.astype(np.float32)
        return array

    return objects(values, len(values)) if name == "infos" else nested.mapped(stack, *values)
