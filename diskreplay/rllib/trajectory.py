"""`Trajectory`."""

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

_REQUIRED = ("actions", "rewards", "new_obs")


class _Row(NamedTuple):
    values: dict[str, Any]
    # The previous row's values, or {"new_obs": the initial observation} at an episode's start.
    before: dict[str, Any]
    # False if the episode began without a call of `add_init_obs`.
    is_before_known: bool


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
        self._rows: list[_Row] = []
        self._shapes: dict[str, Any] | None = None
        self._has_begun = self._has_fresh_initial_obs = self._has_ended = False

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
        own, given = (self.env_id, self.agent_id, self.policy_id), (env_id, agent_id, policy_id)
        if given != own:
            raise UsageError(
                f"This trajectory is of the environment, agent and policy {own}, got {given}. "
                "Use one Trajectory for each agent."
            )
        row = self._checked_copy(values)
        self._close_ended_episode()
        if self.timestep and not self._has_fresh_initial_obs:
            self._rows.append(_Row(row, self._rows[-1].values, True))
        else:
            self._rows.append(_Row(row, {"new_obs": self.initial_obs}, self._has_fresh_initial_obs))
            self._has_fresh_initial_obs = False
        self._has_ended = any(np.any(row[flag]) for flag in columns.FLAGS if flag in row)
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
        found = {
            name: _stacked(name, [row.values[name] for row in rows]) for name in rows[0].values
        }
        if with_obs:
            if not all(row.is_before_known for row in rows):
                raise UsageError("An episode began without add_init_obs(), so its obs is unknown.")
            found["obs"] = _stacked("obs", [row.before["new_obs"] for row in rows])
        unroll_id = next_unroll_id()
        found["unroll_id"] = np.full(len(rows), unroll_id, np.int64)
        batch = SampleBatch(found, _initial_inputs={unroll_id: copy.deepcopy(rows[0].before)})
        self.sample_batch_offset = self.cursor
        self._close_ended_episode()
        return batch

    def _checked_copy(self, values: Mapping[str, Any]) -> dict[str, Any]:
        validation.instance("values", values, Mapping, "a dict")
        if "unroll_id" in values:
            raise SchemaError("A trajectory adds 'unroll_id' itself. Rename your column.")
        if self._shapes is not None and values.keys() != self._shapes.keys():
            raise UnknownError(
                f"Every row needs the columns of the first, {listed(list(self._shapes))}; "
                f"got {listed(list(values))}."
            )
        if not (values.keys() >= set(_REQUIRED) and values.keys() & set(columns.FLAGS)):
            raise SchemaError(
                f"A row needs {listed(_REQUIRED)}, and 'dones' or 'terminateds'; got "
                f"{listed(list(values))}."
            )
        row = {name: _copied(value) for name, value in values.items()}
        shapes = {n: None if n == "infos" else nested.mapped(np.shape, v) for n, v in row.items()}
        for name, shape in (self._shapes or {}).items():
            if shapes[name] != shape and name != "infos":
                raise SchemaError(
                    f"{name!r} had shape {shape} in the first row, got {shapes[name]}."
                )
        self._shapes = shapes
        return row

    def _close_ended_episode(self) -> None:
        if self._has_ended:
            self.trajectory_offset, self._has_ended = self.cursor, False

    def _drop_old_rows(self) -> None:
        dropped = min(self.trajectory_offset, self.sample_batch_offset)
        if dropped < self.buffer_size / 2:
            self.buffer_size *= 2
        del self._rows[:dropped]
        self.trajectory_offset -= dropped
        self.sample_batch_offset -= dropped


def _copied(value: Any) -> Any:
    return nested.mapped(lambda leaf: copy.deepcopy(from_tensor(leaf)), value)


def _stacked(name: str, values: list[Any]) -> Any:
    def stack(*leaves: Any) -> Array:
        array = np.array(leaves)
        precision.refuse_rounded_integers(repr(name), leaves, array)
        is_narrowed = name in precision.FLOAT32_NAMES and array.dtype == np.float64
        if is_narrowed and not precision.needs_float64(array):
            return array.astype(np.float32)
        return array

    return objects(values, len(values)) if name == "infos" else nested.mapped(stack, *values)
