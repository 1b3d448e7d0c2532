"""A dataset for d3rlpy's `fit`, which stays on disk."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from diskreplay._util import extras, nested, validation
from diskreplay._util.arrays import Array, from_tensor
from diskreplay.errors import (
    EmptyError,
    GoneError,
    ReadOnlyError,
    SchemaError,
    UsageError,
    WrongTypeError,
)
from diskreplay.offline.statistics import column_stats
from diskreplay.read.column_selection import column_names
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import misnamed_columns
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.windows import Windows
from diskreplay.segment.paths import Keys, shown_path
from diskreplay.store.store import Store, handle_of

if TYPE_CHECKING:
    import d3rlpy
else:
    d3rlpy = extras.require("d3rlpy", "d3rlpy")

__all__ = ["DiskReplayBuffer"]

# The rewards to go of several transitions are read together, up to about this many.
_REWARDS_AT_ONCE = 1 << 20
# d3rlpy's encoder of pixels takes no shorter side. A smaller array, such as a grid world's, goes to
# an encoder of the user's, which may rely on the stored order of the axes.
_SHORTEST_SIDE = 36

_Transform = Callable[[Array], Any]


class _Lazy(Sequence[Any]):
    """Makes each member when it is asked for."""

    def __init__(self, make: Callable[[int], Any], places: range) -> None:
        self._make, self._places = make, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        found = self._places[index]
        return _Lazy(self._make, found) if isinstance(found, range) else self._make(found)


class DiskReplayBuffer(d3rlpy.dataset.ReplayBufferBase):
    """The episodes that a table has now, drawn as d3rlpy's own `ReplayBuffer` draws them.

    Args:
        store: The table. It needs `obs` and `actions`; without `rewards`, those are 0.
        episodes: Use only the episodes with these ids.
        obs: The observation, or parts of it such as "obs/state". Several arrays make a tuple,
            in the order of these names, and within one name in that of `store.schema`.
        obs_transform: Gets each array of the observation, with a leading axis of steps, and returns
            what d3rlpy is to see. A dict has a function for some of the names in `obs`. By default,
            frames of at least 36x36 get their channels first.
    """

    def __init__(
        self,
        store: Store,
        *,
        episodes: Any = None,
        obs: Sequence[str] = ("obs",),
        obs_transform: _Transform | Mapping[str, _Transform] | None = None,
    ) -> None:
        self._store, self._handle = store, handle_of(store)
        chosen = None if episodes is None else validation.id_array("episodes", episodes)
        self._ids, self._first, lengths, self._is_terminal, is_finished = self._handle.read(
            _extents, chosen
        )
        # As in d3rlpy, the last step of an episode that did not terminate begins no transition.
        self._counts = lengths - ~self._is_terminal
        if not self._counts.any():
            raise EmptyError(f"{store!r} has no transition among those episodes. Add some.")
        self._stops, self._finished_stops = (
            self._counts.cumsum(),
            (self._counts * is_finished).cumsum(),
        )
        self._rows_at_once = max(_REWARDS_AT_ONCE // int(lengths.max()), 1)
        obs = column_names(obs, "obs") or []
        self._columns = [*obs, "actions", *{"rewards"} & store.schema.keys()]
        self._sampler = Sampler(
            store, Transitions(), columns=self._columns, extras=["next_actions"]
        )
        self._obs_keys = self._handle.read(lambda steps: steps.schema.keys_of(obs))
        self._transforms = _transform_of_each(obs, obs_transform)
        _refuse_unsupported(store, self._obs_keys)
        self._windows: dict[int, Sampler] = {}
        self._info = self._described()

    @property
    def episodes(self) -> Sequence[Any]:
        """For scalers and evaluators. Each is read when it is used, also those of a slice."""
        return _Lazy(self._episode, range(len(self._ids)))

    @property
    def transition_count(self) -> int:
        """How many transitions there are."""
        return int(self._stops[-1])

    @property
    def transition_picker(self) -> Any:
        """What gives the same transitions from `episodes`."""
        return d3rlpy.dataset.BasicTransitionPicker()

    @property
    def trajectory_slicer(self) -> Any:
        """What gives the same trajectories from `episodes`."""
        return d3rlpy.dataset.BasicTrajectorySlicer()

    @property
    def dataset_info(self) -> Any:
        """Shapes, and the kind and number of actions."""
        return self._info

    @property
    def buffer(self) -> Any:
        """Itself, for the algorithms that look for `episodes` there."""
        return self

    def size(self) -> int:
        """How many episodes there are."""
        return len(self._ids)

    def sample_transition_batch(self, batch_size: int) -> Any:
        """Transitions, drawn with NumPy's global generator, which `d3rlpy.seed` sets."""
        places, indexes, ids = self._draw(batch_size, self._stops)
        batch, is_terminal = self._sampler.get(ids), self._are_terminal(places, indexes)
        found = {
            "observations": self._observations(batch["obs"], np.float32),
            "actions": _floats(batch["actions"], 1),
            "rewards": _floats(batch.get("rewards", np.zeros(batch_size)), 1),
            "next_observations": self._observations(batch["next_obs"], np.float32, is_terminal),
            "next_actions": _floats(batch["next_actions"], 1),
            "terminals": _floats(is_terminal, 1),
        }
        return d3rlpy.dataset.TransitionMiniBatch(
            **found,
            intervals=np.ones((batch_size, 1), np.float32),
            transitions=self._transitions(found, places, indexes),
        )

    def sample_trajectory_batch(self, batch_size: int, length: int) -> Any:
        """Windows for a Decision Transformer, from finished episodes."""
        if length not in self._windows:
            view = Windows(length, returns_to_go="rewards" in self._columns)
            self._windows[length] = Sampler(self._store, view, columns=self._columns)
        places, indexes, ids = self._draw(batch_size, self._finished_stops)
        batch, zeros = self._windows[length].get(ids), np.zeros((batch_size, length), np.float32)
        terminals = zeros.copy()
        terminals[:, -1] = self._are_terminal(places, indexes)
        return d3rlpy.dataset.TrajectoryMiniBatch(
            observations=self._observations(batch["obs"], np.float32, ~batch["mask"]),
            actions=_floats(batch["actions"], 2),
            rewards=_floats(batch.get("rewards", zeros), 2),
            returns_to_go=_floats(batch.get("returns_to_go", zeros), 2),
            terminals=terminals[..., None],
            timesteps=((batch["timesteps"] + 1) * batch["mask"]).astype(np.float32),
            masks=batch["mask"].astype(np.float32),
            length=length,
        )

    def sample_transition(self) -> Any:
        """One transition."""
        return self.sample_transition_batch(1).transitions[0]

    def sample_trajectory(self, length: int) -> Any:
        """One window."""
        (place,), (index,), _ = self._draw(1, self._finished_stops)
        return self.trajectory_slicer(self._episode(place), int(index), length)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ReadOnlyError(
            "This dataset only reads. Use the store to add, import or export steps, and then make "
            "a new one."
        )

    append = append_episode = clip_episode = dump = load = from_episode_generator = _refuse

    def _draw(self, count: int, stops: Array) -> tuple[Array, Array, Array]:
        """Episodes, by their places here; a transition's index in each; and the steps' ids."""
        if not stops[-1]:
            raise EmptyError(f"{self._store!r} has no finished episode, so no returns-to-go.")
        ranks = np.random.randint(stops[-1], size=count)
        places = stops.searchsorted(ranks, "right")
        indexes = ranks - stops[places] + self._counts[places]
        ids = self._handle.read(_step_ids, self._ids[places], self._first[places] + indexes)
        return places, indexes, ids

    def _observations(self, tree: Any, dtype: Any, is_blank: Array | None = None) -> Any:
        """In the order in which they were named. `is_blank` has the axes that count steps."""
        arrays = [
            _converted(leaf, transform, dtype, is_blank)
            for keys, transform in zip(self._obs_keys, self._transforms, strict=True)
            for leaf in nested.leaves(reduce(getitem, keys[1:], tree))
            if leaf is not None
        ]
        return arrays if len(arrays) > 1 else arrays[0]

    def _described(self) -> Any:
        """d3rlpy's `DatasetInfo`. It reads one observation, as an episode of frames is large."""
        (places,) = self._counts.nonzero()
        ids = self._handle.read(_step_ids, self._ids[places[:1]], self._first[places[:1]])
        first = self._as_episode(self._sampler.get(ids), is_terminal=False)
        signatures = first.observation_signature, first.action_signature, first.reward_signature
        actions = _with_axis(self._store.episode(self._ids[0], ["actions"])["actions"], 1)
        return d3rlpy.dataset.DatasetInfo(*signatures, *self._action_space(actions))

    def _are_terminal(self, places: Array, indexes: Array) -> Array:
        found: Array = self._is_terminal[places] & (indexes == self._counts[places] - 1)
        return found

    def _episode(self, place: int) -> Any:
        steps = self._store.episode(self._ids[place], self._columns)
        return self._as_episode(steps, is_terminal=bool(self._is_terminal[place]))

    def _as_episode(self, steps: dict[str, Any], *, is_terminal: bool) -> Any:
        actions = _with_axis(steps["actions"], 1)
        rewards = _floats(steps.get("rewards", np.zeros(len(actions))), 1)
        obs = self._observations(steps["obs"], None)
        return d3rlpy.dataset.Episode(obs, actions, rewards, is_terminal)

    def _transitions(self, batch: dict[str, Any], places: Array, indexes: Array) -> _Lazy:
        """Cal-QL asks for these, for the rest of each episode's rewards."""

        @lru_cache(1)
        def rewards_from(first_row: int) -> list[Array]:
            rows = slice(first_row, first_row + self._rows_at_once)
            return self._rewards_to_go(places[rows], indexes[rows])

        def transition(row: int) -> Any:
            offset = row % self._rows_at_once
            return d3rlpy.dataset.Transition(
                observation=_row(batch["observations"], row),
                action=batch["actions"][row],
                reward=batch["rewards"][row],
                next_observation=_row(batch["next_observations"], row),
                next_action=batch["next_actions"][row],
                terminal=batch["terminals"].item(row),
                interval=1,
                rewards_to_go=rewards_from(row - offset)[offset],
            )

        return _Lazy(transition, range(len(places)))

    def _rewards_to_go(self, places: Array, indexes: Array) -> list[Array]:
        """For each transition, its reward and those that follow in its episode."""
        if "rewards" not in self._columns:
            return [np.zeros((n, 1), np.float32) for n in self._counts[places] + 1 - indexes]
        timesteps = self._first[places] + indexes
        rewards, starts, stops = self._handle.read(_rewards_from, self._ids[places], timesteps)
        rewards = _floats(rewards, 1)
        return [rewards[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def _action_space(self, first_actions: Array) -> tuple[Any, int]:
        """By the recorded space, or else as d3rlpy guesses: whole numbers are discrete."""
        kinds, space = d3rlpy.ActionSpace, self._store.environment.get("action_space", {})
        is_whole = first_actions.shape[1:] == (1,) and (first_actions % 1 == 0).all()
        if space.get("type") == "Box" or not is_whole:
            return kinds.CONTINUOUS, first_actions.shape[1]
        stats = column_stats(self._store, ["actions"], quantiles=[])["actions"]
        if (least := stats.min.item()) < 0:
            raise SchemaError(f"d3rlpy needs discrete actions from 0 on, got {least:g}.")
        return kinds.DISCRETE, max(int(stats.max.item()) + 1, space.get("n", 0))


def _refuse_unsupported(store: Store, obs_keys: Sequence[Keys]) -> None:
    """Raise for a table that d3rlpy cannot take, or would silently train on wrongly."""
    schema, space = store.schema, store.environment.get("action_space", {})
    misnamed_columns.refuse_for_zero_rewards(schema)
    if others := [shown_path(keys) for keys in obs_keys if keys[0] != "obs"]:
        raise SchemaError(f"obs must name 'obs' or parts of it, got {validation.listed(others)}.")
    if "rewards" in schema and math.prod(schema["rewards"].shape) != 1:
        raise SchemaError(
            f"d3rlpy needs one reward a step, and {store!r} has {schema['rewards'].shape}. Keep "
            "them under another name with add_column, and put their sum in their place with "
            "add_column('rewards', ..., replace=True)."
        )
    kind = space.get("type")
    if kind in ("MultiDiscrete", "MultiBinary") and math.prod(schema["actions"].shape) > 1:
        raise SchemaError(
            f"d3rlpy needs one discrete action a step, and {store!r} has a {kind} space. "
            "Number the combinations, and store those as the actions of another table."
        )


def _extents(steps: LiveSteps, ids: Array | None) -> tuple[Array, ...]:
    """Each episode's id, first timestep and length, and whether it is terminal, and finished."""
    rows = steps.live_episodes()
    if ids is not None:
        rows = rows[np.isin(rows, steps.require_episodes(ids))]
    first, stop = steps.bounds(rows)
    ends = steps.are_terminated(rows), steps.are_finished(rows)
    return steps.episode_ids(rows), first, stop - first, *ends


def _live_rows(steps: LiveSteps, episode_ids: Array, timesteps: Array) -> Array:
    """The episode rows of these steps. Raises unless all of the steps are live."""
    rows = steps.require_episodes(episode_ids)
    first, stop = steps.bounds(rows)
    if ((timesteps < first) | (timesteps >= stop)).any():
        raise GoneError("Some of this dataset's steps have been evicted. Make a new one.")
    return rows


def _rewards_from(
    steps: LiveSteps, episode_ids: Array, timesteps: Array
) -> tuple[Array, list[int], list[int]]:
    """The rewards of these steps' episodes, and each step's range in them, to its episode's end."""
    rows, owners = np.unique(_live_rows(steps, episode_ids, timesteps), return_inverse=True)
    (rewards,) = steps.gather(["rewards"], steps.range_addresses(steps.step_ranges(rows)))
    first, stop = steps.bounds(rows)
    stops = (stop - first).cumsum()[owners]
    return rewards, (stops - stop[owners] + timesteps).tolist(), stops.tolist()


def _step_ids(steps: LiveSteps, episode_ids: Array, timesteps: Array) -> Array:
    rows = _live_rows(steps, episode_ids, timesteps)
    return steps.step_ids(steps.locate(steps.last_slices(rows), timesteps), timesteps)


def _transform_of_each(names: Sequence[str], given: Any) -> list[_Transform]:
    """The function for each name in `obs`, from the argument `obs_transform`."""
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in by_name if name not in names]:
        raise UsageError(f"obs_transform has {validation.listed(unknown)}. Name it in `obs` too.")
    if not all(function is None or callable(function) for function in by_name.values()):
        raise WrongTypeError(
            f"obs_transform must be a function or a dict of them, got {given!r:.80}."
        )
    return [by_name.get(name) or _with_channels_first for name in names]


def _converted(column: Array, transform: _Transform, dtype: Any, is_blank: Array | None) -> Array:
    """One array of the observation. As in d3rlpy, blanks are zeros of the transformed array."""
    axes = 1 if is_blank is None else is_blank.ndim
    column = _with_axis(column, axes)
    rows = column.reshape(-1, *column.shape[axes:])
    values = np.asarray(from_tensor(transform(rows)))
    if values.shape[:1] != rows.shape[:1]:
        raise UsageError(
            f"obs_transform must keep the {len(rows):,} rows of an array of shape "
            f"{rows.shape}, but gave the shape {values.shape}."
        )
    values = _with_axis(values, 1)
    values = np.require(values, dtype, ["C", "W"]).reshape(*column.shape[:axes], *values.shape[1:])
    if is_blank is not None:
        values[is_blank] = 0
    return values


def _with_channels_first(rows: Array) -> Array:
    """Turn camera frames `(n, height, width, channels)`, or grey ones without the last axis."""
    if rows.ndim not in (3, 4) or min(rows.shape[1:3]) < _SHORTEST_SIDE:
        return rows
    if rows.ndim == 3:
        return rows[:, None] if rows.dtype.kind == "u" else rows
    return np.moveaxis(rows, 3, 1) if rows.shape[3] < _SHORTEST_SIDE else rows


def _with_axis(column: Array, axes: int) -> Array:
    """With an axis for the value, if it has only the `axes` that count steps."""
    if not isinstance(column, np.ndarray) or column.dtype.kind == "O":
        raise SchemaError(
            "d3rlpy needs arrays of numbers, and one array of actions. Choose parts with `obs`."
        )
    return column[..., None] if column.ndim == axes else column


def _floats(column: Array, axes: int) -> Array:
    return _with_axis(column, axes).astype(np.float32, copy=False)


def _row(column: Any, row: int) -> Any:
    return [each[row] for each in column] if isinstance(column, list) else column[row]
