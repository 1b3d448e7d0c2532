"""`DiskReplayBuffer`, which takes the place of SB3's own buffers.

The pickle of a buffer holds its attributes under their names, but for those that `__getstate__`
leaves out. So an attribute that is renamed must be translated in `__setstate__`.
"""

import copy
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from stable_baselines3.common import buffers, preprocessing
from stable_baselines3.common import off_policy_algorithm as off_policy

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError, SchemaError, UsageError
from diskreplay.integrations._action_scale import ActionScale
from diskreplay.integrations._buffer_place import OPEN_OPTIONS, Place, for_checkpoints
from diskreplay.integrations._buffer_store import BufferStore, Model, calling
from diskreplay.integrations._going_back import Saved
from diskreplay.integrations._joining import Joining
from diskreplay.integrations._notes import note_for
from diskreplay.integrations._spaces import has_axes_of
from diskreplay.integrations.sb3 import layout
from diskreplay.integrations.sb3.frame_stacks import FrameStacks
from diskreplay.integrations.sb3.priorities import BufferPriorities
from diskreplay.kernels.views import TO_LAST_TRANSITION
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.batch_limits import MOST_FRAMES
from diskreplay.sampling.batch_limits import batch_size as checked_batch_size
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized
from diskreplay.sampling.transitions import Transitions
from diskreplay.storage.locations import Location
from diskreplay.store.store import Store

# In the table's attrs: the `size` of the stacks, and their `fill`.
_STACKS = "frame_stack"
# SB3 rounds a size down to a multiple of the number of environments.
_ROUNDING = 0.01
# The attributes that a pickle leaves out, besides those that go with the store.
_OF_THIS_PROCESS = (
    "env", "_stacks", "_action_spec", "_place", "_saved", "_folder", "_owner",
    "_run_id", "_checked_index", "_is_writing", "_prioritized", "_held_priorities",
    "_priority_name",
)  # fmt: skip
# The model's attribute for `Model.note`. SB3 saves and loads all of a model's attributes.
_NOTE = "_diskreplay"
_CPU = torch.device("cpu")

# SB3 says so of any custom buffer, just before it makes one. These take n_steps from the model.
warnings.filterwarnings(
    "ignore", r"`n_steps=\d+` is ignored because a custom `\w+` \(`Disk(Her)?ReplayBuffer`\)"
)


class _Settings(NamedTuple):
    """What a model's buffer was made with, which one that is loaded into the model takes over."""

    place: Place
    n_steps: int


class _DrawOptions(NamedTuple):
    """What a sampler is made for. With `sums_itself`, the buffer adds up the n-step rewards."""

    n_steps: int
    gamma: float
    sums_itself: bool


class Drawn(NamedTuple):
    """SB3's `samples`, their importance `weights`, and the call that sets their priorities."""

    samples: Any
    weights: Array
    update_priorities: Callable[[Any], None]


_ONE_STEP = _DrawOptions(1, 1.0, sums_itself=False)
# The models that a buffer has seen. None is for one whose own buffer was of another class.
_models: weakref.WeakKeyDictionary[Any, _Settings | None] = weakref.WeakKeyDictionary()


class DiskReplayBuffer(BufferPriorities, buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, with these `replay_buffer_kwargs`.

    Args:
        path: The store's folder or URL. None is a temporary folder.
        cache: As in `diskreplay.open`.
        resume: Let the model go on with the steps of another model's run, which has ended.
        shared: Let several live runs add to the store, and train on each other's steps.
        handle_timeout_termination: Tell time limits from terminal states.
        n_steps: The most steps that a transition spans, if the model's `n_steps` is 1.
        gamma: The discount within them, for a buffer without a model.
        frame_stack: That of `VecFrameStack`, to store each frame once.
        **open_options: The others of `diskreplay.open`, such as `table`, `codecs` or `flush_on`.
    """

    __module__ = "diskreplay.integrations.sb3"
    _DERIVED = (*BufferStore._DERIVED, "pos", "full", "_samplers", "_fill", "_layout")  # noqa: SLF001

    _owner: Model | None = None
    # Only then is it known that its actions are between -1 and 1. A pickle keeps this.
    _has_served_model = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: Location | None = None,
        cache: int | str | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int = 1,
        resume: bool = False,
        shared: bool = False,
        **open_options: Any,
    ) -> None:
        # Not the parent's, which would allocate the arrays. Observations are stored once anyway.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        del self.pos, self.full
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._n_steps = validation.whole("n_steps", n_steps, 1)
        self._gamma = None if gamma is None else validation.real("gamma", gamma, 1)
        self._frame_stack = validation.whole("frame_stack", frame_stack, 1, MOST_FRAMES)
        if self._frame_stack > 1:
            self._stacks.check_shapes(self.obs_shape)
        self._place = Place.checked(path, resume, shared, {"cache": cache, **open_options})
        self._seed = np.random.randint(2**31)  # The model's `seed` has set that generator.
        model = calling(off_policy.OffPolicyAlgorithm)
        # A checkpoint must load anywhere, if only to predict. One of 1.0 or 1.1 has no note.
        if model is None or not (hasattr(model, _NOTE) or model.num_timesteps):
            self._place.check_options()
            self._place.check_path()
        if model is not None and model.replay_buffer is None:
            self._register_with(model)
        elif model is None and gamma is None and n_steps != 1:
            raise UsageError("Without a model, n_steps needs the discount. Pass gamma too.")

    @cached_property
    def pos(self) -> int:
        """Where SB3's own buffer would put the next step."""
        return int(self._stored_steps() // self.n_envs % self.buffer_size)

    @cached_property
    def full(self) -> bool:
        """Whether it holds all that it can."""
        return bool(self._stored_steps() // self.n_envs >= self.buffer_size)

    @cached_property
    def dones(self) -> dict[int, bool]:
        """SB3 marks a reset here. That changes nothing, since the next observation shows it."""
        return {}

    def size(self) -> int:
        """The steps of each environment that it draws from."""
        return min(self._stored_steps() // self.n_envs, int(self.buffer_size))

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of each environment."""
        ended = np.asarray(done, bool)
        timed_out = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            for env in ended.nonzero()[0].tolist():
                timed_out[env] = infos[env].get("TimeLimit.truncated", False)
        obs, next_obs = self._shaped(obs, self.n_envs), self._shaped(next_obs, self.n_envs)
        if self._frame_stack > 1:
            fill = self._fill or self._stacks.fill_of(obs)
            obs, next_obs, restarted = self._stacks.add(obs, next_obs, ended, fill)
        action_dtype, action_shape = self._action_spec
        columns = {
            "obs": obs,
            "next_obs": next_obs,
            "actions": np.asarray(action, action_dtype).reshape(self.n_envs, *action_shape),
            "rewards": np.asarray(reward, np.float32),
            "terminateds": ended ^ timed_out,
            "truncateds": timed_out,
            **self._kept_of(infos),
        }
        self._before_add()
        if self._frame_stack > 1:
            self._begin_stacks(fill, restarted)
        if self._scale is not None and (scale := self._models_scale()) is not None:
            columns["actions"] = scale.to_table(columns["actions"])
        if self._layout is not None:
            columns = layout.as_recorded(columns, infos, self._layout)
        pos, full = (self.pos + 1) % self.buffer_size, self.full
        if self.n_envs == 1:
            self.store.add_step(nested.rows_of_dicts(columns, 0))
        else:
            self.store.add_vector_step(columns)
        self.pos, self.full = pos, full or pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions uniformly. A `VecNormalize` normalises them with its present figures."""
        options = self._draw_options(env)
        if options not in self._samplers:
            self._samplers.clear()
            self._samplers[options] = self._new_sampler(options)
        batch = self._draw(self._samplers[options], batch_size, env, None)
        return self._as_samples(batch, options, env)

    def _sample_by_priority(self, batch_size: int, env: Any, alpha: float, beta: float) -> Drawn:
        """For `PrioritizedDQN`. Its rows are those that `sample` gives for the same steps."""
        options = self._draw_options(env)

        def new_sampler() -> Sampler:
            selector = Prioritized(alpha=alpha)
            return self._new_sampler(options, selector=selector, newest=self._step_capacity())

        sampler = self._prioritized_sampler((options, alpha), new_sampler)
        batch = self._draw(sampler, batch_size, env, beta)
        update = partial(sampler.update_priorities, batch["ids"])
        return Drawn(self._as_samples(batch, options, env), batch["weights"], update)

    def _as_samples(self, batch: dict[str, Any], options: _DrawOptions, env: Any) -> Any:
        if self._frame_stack > 1:
            batch |= {name: self._stacks.joined(batch[name]) for name in ("obs", "next_obs")}
        if self._scale is not None and (scale := self._models_scale()) is not None:
            batch["actions"] = scale.to_model(batch["actions"])
        arrays = {
            "observations": self._normalize_obs(batch["obs"], env),
            "actions": batch["actions"],
            "next_observations": self._normalize_obs(batch["next_obs"], env),
            "dones": batch["terminateds"][:, None].astype(np.float32),
            "rewards": batch["rewards"][:, None],
        }
        if "spans" not in batch:
            arrays["rewards"] = self._normalize_reward(arrays["rewards"], env)
        if options.n_steps > 1:
            arrays["discounts"] = batch["discounts"][:, None]
        is_dict = isinstance(self.obs_shape, dict)
        kind = buffers.DictReplayBufferSamples if is_dict else buffers.ReplayBufferSamples
        return kind(**self._tensors(arrays))

    def close(self) -> None:
        """Flush, close the store, and let other runs have it. The next add begins new episodes."""
        super().close()
        self.__dict__.pop("_stacks", None)

    def reset(self) -> None:
        """Delete every step. Restoring the store's tag "before-restore" brings them back."""
        self._delete_steps()
        self.__dict__.pop("_stacks", None)
        buffers.BaseBuffer.reset(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A buffer of its own, which goes on in a temporary folder or at its model's path."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)
        state["place"]["path"] = None
        twin.__setstate__(state)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """For `save_replay_buffer`: the options, priorities and compressed files of this moment."""
        saved = self._save()
        n_steps, gamma = self._n_steps_and_gamma()
        left_out = (*self._DERIVED, *_OF_THIS_PROCESS)
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        options = {**self._place.open_options, "table": saved.table}
        place = replace(self._place, location=saved.origin, open_options=options)
        if priorities := self._priority_state():
            state["priorities"] = priorities
        return state | {
            "_n_steps": n_steps,
            "_gamma": gamma,
            "place": place.plain_values(),
            "saved": (saved.origin, saved.frozen),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It draws from the saved steps, and changes no store until its first add."""
        if "place" not in state:
            state = _upgraded(state)
        self._place = Place.checked(**state.pop("place"))
        origin, frozen = state.pop("saved")
        self._saved = Saved(origin, frozen, self._place.table)
        self._held_priorities = state.pop("priorities", "")
        self.__dict__.update(state)
        self._seed = np.random.randint(2**31)
        # This may be `load_replay_buffer`, or a callback that only looks. `_model` tells later.
        if (model := calling(off_policy.OffPolicyAlgorithm)) is not None:
            if isinstance(replaced := model.replay_buffer, DiskReplayBuffer):
                replaced._model()  # noqa: SLF001
            _models.setdefault(model, None)

    def _register_with(self, model: Any) -> None:
        """For the buffer that a model is making."""
        earlier_note, has_taken_steps = getattr(model, _NOTE, None), model.num_timesteps > 0
        if earlier_note is None and not has_taken_steps:
            # A checkpoint must go on loading, and there the model's own values count.
            self._refuse_other_values(model)
        setattr(model, _NOTE, note_for(self._place, earlier_note, has_taken_steps=has_taken_steps))
        model.replay_buffer_kwargs = for_checkpoints(model.replay_buffer_kwargs)
        settings = _Settings(self._place, self._n_steps)
        _models[model] = settings
        self._serve(model, settings)

    def _refuse_other_values(self, model: Any) -> None:
        """A default of one step, the model's or the buffer's, gives way to the other's."""
        pairs: dict[str, tuple[Any, Any]] = {}
        if min(self._n_steps, model.n_steps) > 1:
            pairs["n_steps"] = self._n_steps, model.n_steps
        if max(self._n_steps, model.n_steps) > 1:
            pairs["gamma"] = self._gamma, model.gamma
        for name, (own, models) in pairs.items():
            if own not in (None, models):
                raise UsageError(
                    f"replay_buffer_kwargs has {name}={own}, and the model has {name}={models}. "
                    "Leave it out of replay_buffer_kwargs: the buffer takes the model's."
                )

    def _model(self) -> Model | None:
        """The model whose `replay_buffer` this is."""
        has_left = self._owner is not None and self._owner.reference() is None
        if has_left or (self._owner is None and not self._is_writing):
            self._find_model()
        return self._owner

    def _find_model(self) -> None:
        caller = calling(off_policy.OffPolicyAlgorithm)
        candidates = [*_models] if caller is None else [caller, *_models]
        model = next((other for other in candidates if other.replay_buffer is self), None)
        if model is not None:
            self._serve(model, self._settings_in(model))

    def _models_scale(self) -> ActionScale | None:
        """Without a model, actions go in and come out as they are, since their scale is unknown."""
        if not self._has_served_model:
            self._find_model()
        return self._scale if self._has_served_model else None

    def _settings_in(self, model: Any) -> _Settings:
        """For a buffer that was put into a model: by `load_replay_buffer`, or by the user."""
        if self._saved is not None and (known := _models.get(model)) is not None:
            return known
        # A loaded buffer changes only the store at its model's own path.
        place = self._place if self._saved is None else _place_in_arguments(model)
        has_taken_steps = model.num_timesteps > self.n_envs  # It counts a step before its add.
        earlier_note = getattr(model, _NOTE, None)
        setattr(model, _NOTE, note_for(place, earlier_note, has_taken_steps=has_taken_steps))
        settings = _Settings(place, self._n_steps)
        _models[model] = settings
        return settings

    def _serve(self, model: Any, settings: _Settings) -> None:
        model_reference, own_reference = weakref.ref(model), weakref.ref(self)

        def reference() -> Any:
            owner = model_reference()
            return owner if owner is not None and owner.replay_buffer is own_reference() else None

        self._place, self._n_steps = settings.place, settings.n_steps
        if model.n_steps > 1:
            self._n_steps = model.n_steps
        self._gamma = model.gamma
        self._owner, self._has_served_model = Model(reference, getattr(model, _NOTE)), True
        self.__dict__.pop("_scale", None)
        if self._is_writing and self._place.location is not None:
            self._note_location(self._owner.note)

    def _owning_model(self) -> Any:
        """The SB3 model itself, or None."""
        if self._owner is not None and (model := self._owner.reference()) is not None:
            return model
        return None if (owner := self._model()) is None else owner.reference()

    def _n_steps_and_gamma(self) -> tuple[int, float]:
        """The model's as they are now, since a callback may change them."""
        if (model := self._owning_model()) is not None:
            return model.n_steps if model.n_steps > 1 else self._n_steps, model.gamma
        return self._n_steps, 1.0 if self._gamma is None else self._gamma

    def _step_capacity(self) -> int:
        return int(self.buffer_size * self.n_envs)

    def _joining(self, store: Store) -> Joining:
        capacity = self._step_capacity()
        slack = max(_ROUNDING * capacity, self.n_envs)
        rights = self._place.shared, self._place.resume, self._lineages()
        return Joining(*rights, capacity, slack, draws_newest=True)

    def _first_attrs(self) -> dict[str, Any]:
        return super()._first_attrs() if self._has_served_model else {}

    def _model_actions(self) -> tuple[Any, bool]:
        return self.action_space, True

    def _must_repeat(self) -> bool:
        model = self._owning_model()
        return bool(self.n_envs > 1) and (model is None or model.seed is not None)

    @cached_property
    def _samplers(self) -> dict[_DrawOptions, Sampler]:
        """The uniform one in use, under the options that it was made for."""
        return {}

    def _draw_options(self, env: Any) -> _DrawOptions:
        n_steps, gamma = self._n_steps_and_gamma()
        if n_steps == 1:
            return _ONE_STEP
        # Such an environment clips each reward, so the store's sum of them is of no use.
        return _DrawOptions(n_steps, gamma, sums_itself=env is not None and env.norm_reward)

    def _new_sampler(self, options: _DrawOptions, **arguments: Any) -> Sampler:
        if self._fill is None and self._frame_stack > 1:
            raise EmptyError(f"{self.store.path} is empty. Add steps first.")
        view = Transitions(
            n_step=options.n_steps,
            gamma=options.gamma,
            frame_stack=self._frame_stack,
            fill=self._fill or "edge",
        )
        columns, extras = self._drawn_columns(), ["spans"] * options.sums_itself
        sampler = Sampler(
            self.store, view, columns=columns, extras=extras, seed=self._seed, **arguments
        )
        self._seed += 1
        return sampler

    def _drawn_columns(self) -> list[str] | None:
        """Only what SB3 uses, since a recorder's table has more. None is all, of a new table."""
        stored = self.store.schema.keys()
        if "obs" not in stored:
            return None
        used = "obs", "actions", "rewards", "terminateds", *self._kept_of([])
        return ["next_obs", *(name for name in used if name in stored)]

    @cached_property
    def _layout(self) -> dict[str, Any] | None:
        """The columns of a table that a recorder or an import has made, if ours differ."""
        schema, has_infos = self.store.schema, bool(self._kept_of([]))
        shape = self.obs_shape if self._frame_stack == 1 else None
        is_ours = layout.is_sb3s(schema, shape, self._action_spec, has_infos=has_infos)
        return None if is_ours else schema

    @cached_property
    def _action_spec(self) -> tuple[Any, tuple[int]]:
        return self._maybe_cast_dtype(self.action_space.dtype), (self.action_dim,)

    @cached_property
    def _fill(self) -> Any:
        """How the table's stacks are padded, if that is known."""
        stored = self.store.attrs.get(_STACKS, {"size": 1} if len(self.store) else {})
        if (size := stored.get("size", self._frame_stack)) != self._frame_stack:
            raise SchemaError(
                f"{self.store.path} was recorded with frame_stack={size}, got {self._frame_stack}."
            )
        return stored.get("fill")

    @cached_property
    def _stacks(self) -> FrameStacks:
        def axis(space: Any) -> int:
            is_image = preprocessing.is_image_space(space)
            return 0 if is_image and preprocessing.is_image_space_channels_first(space) else -1

        spaces = getattr(self.observation_space, "spaces", self.observation_space)
        return FrameStacks(self._frame_stack, nested.mapped(axis, spaces))

    def _begin_stacks(self, fill: str, restarted: list[int]) -> None:
        for env in restarted:
            self.store.end_episode(env)
        if self._fill is None:
            self.store.update_attrs({_STACKS: {"size": self._frame_stack, "fill": fill}})
            self._fill = fill

    def _kept_of(self, infos: Any) -> dict[str, Any]:
        return {}

    def _draw(self, sampler: Sampler, count: int, env: Any, beta: float | None) -> dict[str, Any]:
        count = checked_batch_size("batch_size", count)
        batch: dict[str, Any] = batcher_of(sampler).read(self._read, sampler, count, env, beta)
        self._require_run()
        if self._layout is not None:
            batch = layout.as_sb3s(batch, self._action_spec)
            if self._frame_stack == 1:
                batch |= {name: self._shaped(batch[name], count) for name in ("obs", "next_obs")}
        return batch

    def _read(
        self, drawable: DrawableSteps, sampler: Sampler, count: int, env: Any, beta: float | None
    ) -> dict[str, Any]:
        """All that a batch needs of the store, at one version."""
        batcher, size = batcher_of(sampler), self.buffer_size * self.n_envs
        if drawable.total <= size:
            batch = batcher.sample(drawable, count, beta)
        else:  # A table may keep more steps than `buffer_size`, as a collector's does.
            generator = batcher.generator
            batch = batcher.at_ranks(drawable, generator.integers(-size, 0, count))
        if "spans" in batch:
            batch["rewards"] = self._normalized_sums(drawable, batch["ids"], batch["spans"], env)
        return batch

    def _normalized_sums(
        self, drawable: DrawableSteps, ids: Array, spans: Array, env: Any
    ) -> Array:
        """The discounted sums of these transitions' rewards, each of which is normalised first."""
        steps, (slice_rows, first, _) = drawable.steps, drawable.find(ids)
        ahead, gamma = np.arange(spans.max()), self._n_steps_and_gamma()[1]
        addresses, _, _, is_own, _ = steps.windows(
            slice_rows, first, ahead, TO_LAST_TRANSITION, False
        )
        (rewards,) = steps.gather([steps.schema.rewards or ""], addresses)
        terms = self._normalize_reward(rewards.reshape(is_own.shape), env) * gamma**ahead
        sums: Array = np.where(is_own, terms, 0).sum(axis=1).astype(np.float32)
        return sums

    def _tensors(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """`nested.mapped` without its checks, since this runs in every training step."""
        # SB3's `to_torch` takes three times as long as `from_numpy` to share an array's memory.
        is_plain = self.device == _CPU and type(self).to_torch is buffers.BaseBuffer.to_torch
        convert = torch.from_numpy if is_plain else partial(self.to_torch, copy=False)
        return {
            name: self._tensors(part) if isinstance(part, dict) else convert(part)
            for name, part in arrays.items()
        }

    def _shaped(self, obs: Any, count: int) -> Any:
        spaces, shapes = self.observation_space, self.obs_shape
        if isinstance(shapes, dict):
            return {
                name: self._shaped_leaf(obs[name], spaces[name], (count, *shape))
                for name, shape in shapes.items()
            }
        return self._shaped_leaf(obs, spaces, (count, *shapes))

    def _shaped_leaf(self, value: Any, space: Any, shape: tuple[int, ...]) -> Array:
        array = np.asarray(value, space.dtype)
        if array.shape == shape:
            return array
        if not has_axes_of(array, shape):
            raise SchemaError(
                f"Observations of the space {space} need the shape {shape}, got {array.shape}. "
                f"This buffer is for n_envs={self.n_envs}. "
                "For images, put VecTransposeImage inside VecNormalize."
            )
        return array.reshape(shape)


def _place_in_arguments(model: Any) -> Place:
    """For a model that has made none of our buffers, as one that was saved with its buffer."""
    kind, arguments = model.replay_buffer_class, model.replay_buffer_kwargs
    if kind is None or not issubclass(kind, DiskReplayBuffer):
        return Place(None, None)
    options = {name: arguments[name] for name in OPEN_OPTIONS if name in arguments}
    flags = arguments.get("resume", False), arguments.get("shared", False)
    return Place.checked(arguments.get("path"), *flags, options)


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Translate the state in a pickle of version 1.0 or 1.1, whose `_view` is a `Transitions`."""
    view, origin, options = state["_view"], state["saved"][0], {"cache": state["_cache"]}
    left_out = ("_view", "_path", "_cache", "pos", "full")
    return {
        "_frame_stack": 1,
        **{name: value for name, value in state.items() if name not in left_out},
        "_n_steps": view.n_step,
        "_gamma": view.gamma,
        "place": {"path": origin, "resume": False, "shared": False, "open_options": options},
    }
