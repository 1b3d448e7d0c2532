"""The replay buffer for DQN and SAC.

An algorithm's checkpoint imports `DiskEpisodeReplayBuffer` from this module, so it must stay here.
"""

import weakref
from abc import ABCMeta
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from ray.rllib.algorithms import Algorithm
from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from diskreplay._util import validation
from diskreplay._util.arrays import from_tensor
from diskreplay.errors import OtherRunError, UsageError
from diskreplay.integrations._action_scale import ActionScale
from diskreplay.integrations._buffer_place import Place
from diskreplay.integrations._buffer_store import BufferStore, Model, calling
from diskreplay.integrations._going_back import Saved
from diskreplay.integrations._joining import Joining
from diskreplay.integrations._notes import Note, note_for
from diskreplay.integrations.rllib import hooks, trials
from diskreplay.integrations.rllib.drawing import Drawn, EpisodeDraws
from diskreplay.integrations.rllib.fragments import Joiner
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized, Uniform
from diskreplay.storage.locations import Location
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of

_PRIORITIES = "rllib"
_COUNTS = ("_num_timesteps_added", "_num_episodes_evicted", "sampled_timesteps")
# As in R2D2, a sequence's priority is mostly its largest error, and for the rest its mean one.
_SHARE_OF_LARGEST = 0.9


class _SearchableByName(ABCMeta):
    """RLlib searches `type` as a string, though Tune and dict configs have made it a class."""

    def __contains__(cls, text: str) -> bool:
        return text in cls.__name__


class DiskEpisodeReplayBuffer(
    BufferStore, PrioritizedEpisodeReplayBuffer, metaclass=_SearchableByName
):
    """Name it as the `type` in `replay_buffer_config`, whose other entries are these arguments.

    Args:
        capacity: The most steps that it keeps.
        path: The store's folder or URL. None is a temporary folder. Under Tune, the first trial
            has it, and each further one `trials/<its name>` within it.
        resume: Let the algorithm go on with the steps and priorities of a run that has ended.
        shared: Let several live runs add to the store, and train on each other's steps.
        alpha: How much priorities count. 0 is uniform, as RLlib's `EpisodeReplayBuffer`.
        beta: How much of the bias the weights correct, unless `sample` is told.
        cache: As in `diskreplay.open`.
        batch_size_B: The default of `sample`.
        metrics_num_episodes_for_smoothing: The window of the metrics that are means.
        **open_options: The others of `diskreplay.open`, such as `table`, `codecs` or `flush_on`.
    """

    _DERIVED = (*BufferStore._DERIVED, "_joiner", "_draws", "_episode_count")  # noqa: SLF001

    def __init__(
        self,
        capacity: int = 10_000,
        *,
        path: Location | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        cache: int | str | None = None,
        batch_size_B: int = 16,  # noqa: N803
        metrics_num_episodes_for_smoothing: int = 100,
        resume: bool = False,
        shared: bool = False,
        **open_options: Any,
    ) -> None:
        # Not the parent's, which would allocate two trees.
        EpisodeReplayBuffer.__init__(
            self,
            validation.whole("capacity", capacity, 1),
            batch_size_B=batch_size_B,
            metrics_num_episodes_for_smoothing=metrics_num_episodes_for_smoothing,
        )
        self._selector = Prioritized(alpha=alpha, beta=beta)
        self._seed = np.random.randint(2**31)  # The algorithm's `seed` has set that generator.
        self._last: Drawn | None = None
        self._spaces: dict[str, Any] = {}
        algorithm = calling(Algorithm)
        self._trial: trials.Trial | None = None
        trial = None if algorithm is None else trials.trial_of(algorithm)
        working_directory = "" if trial is None else trial.working_directory
        options = {"cache": cache, **open_options}
        self._place = Place.checked(path, resume, shared, options, working_directory)
        self._maker = weakref.ref(algorithm) if algorithm is not None else lambda: None
        self._owner: Model | None = None
        if algorithm is not None:
            if hooks.is_being_built(algorithm):
                self._refuse_unsupported(algorithm)
            hooks.install(algorithm)  # Now, since a restore may come before the buffer's first use.

    def add(self, episodes: Any) -> None:
        """Add fragments of episodes. Each continues the one with its `id_`, if its `t` goes on."""
        fragments = force_list(episodes)
        for fragment in fragments:
            validation.instance("episodes", fragment, SingleAgentEpisode, "SingleAgentEpisodes")
        fragments = list(filter(len, fragments))
        for fragment in fragments[-1:]:
            self._spaces = {n: getattr(fragment, n) for n in ("observation_space", "action_space")}
            self._before_add()
        steps, before = sum(map(len, fragments)), (len(self), self._episode_count)
        begun = sum(map(self._joiner.add, fragments))
        evicted = max(before[0] + steps - len(self), 0)
        self._episode_count = self._count_episodes() if evicted else before[1] + begun
        evicted_episodes = max(before[1] + begun - self._episode_count, 0)
        self._num_timesteps_added += steps
        self._num_episodes_evicted += evicted_episodes
        self._update_add_metrics(
            **_for_all_owners(
                num_episodes_added=begun,
                num_env_steps_added=steps,
                num_episodes_evicted=evicted_episodes,
                num_env_steps_evicted=evicted,
            )
        )

    def sample(
        self,
        num_items: int | None = None,
        *,
        batch_size_B: int | None = None,  # noqa: N803
        batch_length_T: int | None = None,  # noqa: N803
        n_step: int | tuple[int, int] | None = None,
        beta: float | None = None,
        gamma: float = 0.99,
        include_extra_model_outputs: bool = False,
        sample_episodes: bool = True,
        to_numpy: bool = False,
        lookback: int = 0,
        min_batch_length_T: int = 0,  # noqa: N803
    ) -> list[Any]:
        """Episodes with `num_items` steps in all, whose extra outputs have `weights` and `n_step`.

        They have one step each, or with `batch_length_T` up to that many.
        """
        count = validation.whole("num_items", num_items or batch_size_B or self.batch_size_B, 1)
        if not sample_episodes:
            raise UsageError("This buffer gives only episodes. For arrays, use a Sampler.")
        draws, length = self._draws, batch_length_T or 1
        draws.spaces = self._spaces
        if length == 1 and not lookback:
            outputs = include_extra_model_outputs
            drawn = draws.transitions(count, n_step or 1, gamma, beta, with_outputs=outputs)
        elif n_step in (None, 1):
            draws.set_burn_in(validation.whole("min_batch_length_T", min_batch_length_T))
            drawn = draws.sequences(count, length, lookback, beta, with_outputs=True)
        else:
            raise _several_steps_in_sequence(n_step)
        self._require_run()
        # Lengths, since a learner's connectors change the episodes.
        self._last = drawn._replace(episodes=list(map(len, drawn.episodes)))
        self.sampled_timesteps += (steps := sum(self._last.episodes))
        spans = [each.extra_model_outputs["n_step"].data[-1] for each in drawn.episodes]
        self._update_sample_metrics(
            **_for_all_owners(
                num_env_steps_sampled=steps,
                num_episodes_per_sample=len(np.unique(drawn.episode_ids)),
                num_env_steps_per_sample=len(np.unique(drawn.ids)),
                sampled_n_step=float(np.mean(spans)),
                num_resamples=0,
            )
        )
        return [each.to_numpy() for each in drawn.episodes] if to_numpy else drawn.episodes

    def update_priorities(self, priorities: Any, module_id: str | None = None) -> None:
        """For the last sample: an error for each of its episodes, or a padded row of them."""
        if not self._selector.alpha:
            return
        errors = np.abs(np.asarray(from_tensor(priorities), float))
        if self._last is None or len(errors) != len(self._last.ids):
            raise UsageError(
                f"Got {len(errors)} priorities, but the last sample that has had none has "
                f"{len(self._last.ids) if self._last else 0} episodes. Pass one for each, once."
            )
        if errors.ndim == 2 and errors.shape[1] > 1:
            places = np.arange(errors.shape[1])
            counts = (places >= self._draws.burn_in) & (places < np.c_[self._last.episodes])
            errors = np.where(counts, errors, 0)
            mean = errors.sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
            errors = _SHARE_OF_LARGEST * errors.max(axis=1) + (1 - _SHARE_OF_LARGEST) * mean
        if self._saved is None:  # They are saved in the store, which is then this run's.
            self._before_add()
        self._draws.chooser.update_priorities(self._last.ids, errors)
        self._last = None

    def get_num_timesteps(self, module_id: str | None = None) -> int:
        """How many steps it holds."""
        return self._stored_steps()

    def get_num_episodes(self, module_id: str | None = None) -> int:
        """How many episodes it holds."""
        return self._episode_count

    def get_state(self) -> dict[str, Any]:
        """Its counts, priorities and steps. A pickle of that holds the compressed files."""
        saved = self._save()
        return {name: getattr(self, name) for name in _COUNTS} | {
            "saved": (saved.origin, saved.frozen),
            "table": saved.table,
            "burn_in": self._draws.burn_in,
            "sampler": self._draws.chooser.state_dict() if self._selector.alpha else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Draw from a state's steps. The store at its path goes back to them at the next add."""
        if "saved" not in state:
            raise UsageError("This is not the state of a DiskEpisodeReplayBuffer.")
        super().close()
        self._last = None
        origin, frozen = state["saved"]
        self._saved = Saved(origin, frozen, state.get("table", DEFAULT_TABLE))
        for name in _COUNTS:
            setattr(self, name, state[name])
        if state["sampler"] is not None and self._selector.alpha:
            self._draws.set_burn_in(state["burn_in"])
            self._draws.load(state["sampler"])

    def flush(self) -> None:
        """On return, its steps and priorities survive a power loss."""
        super().flush()
        if "_draws" in vars(self):
            self._draws.chooser.flush()

    def close(self) -> None:
        """Flush, close the store, and let other runs have it. The next use opens it again."""
        if self._saved is None:  # Otherwise it holds nothing open, and has priorities to keep.
            super().close()
        self._last = None

    @cached_property
    def _joiner(self) -> Joiner:
        return Joiner(self.store, self._scale)

    @cached_property
    def _draws(self) -> EpisodeDraws:
        selector = self._selector if self._selector.alpha else Uniform()
        adapt = partial(_with_models_actions, self._scale)
        prepare = _save_priorities if self._is_writing else _load_priorities
        return EpisodeDraws(self.store, selector, self._seed, adapt, prepare)

    @cached_property
    def _episode_count(self) -> int:
        return self._count_episodes()

    def _count_episodes(self) -> int:
        return handle_of(self.store).read(lambda steps: len(steps.live_episodes()))

    def _model(self) -> Model | None:
        """The algorithm whose `local_replay_buffer` this is. Another may only look at it."""
        if self._owner is None and not self._is_writing:
            self._serve(self._maker() or calling(Algorithm))
        return self._owner

    def _algorithm(self) -> Any:
        return None if (model := self._model()) is None else model.reference()

    def _serve(self, algorithm: Any) -> None:
        if self._owner is not None or algorithm is None:
            return
        if algorithm.local_replay_buffer is not self:
            return
        self._refuse_unsupported(algorithm)
        hooks.install(algorithm)
        self._trial = trials.trial_of(algorithm)
        note = note_for(self._place, None, has_taken_steps=algorithm.iteration > 0)
        self._owner = Model(weakref.ref(algorithm), note)

    def _refuse_unsupported(self, algorithm: Any) -> None:
        config = algorithm.config
        # The old stack tries a buffer out before the algorithm has its config.
        if config is None or not config.enable_env_runner_and_connector_v2:
            raise UsageError(
                "DiskEpisodeReplayBuffer needs RLlib's new API stack. Leave api_stack() out of the "
                "config."
            )
        if config.is_multi_agent:
            raise UsageError(
                "DiskEpisodeReplayBuffer stores the episodes of one agent, and this algorithm is "
                "multi-agent. Use RLlib's MultiAgentPrioritizedEpisodeReplayBuffer, or record the "
                "environment with diskreplay's ParallelRecorder."
            )
        if self._selector.alpha and config.num_learners > 1:
            raise UsageError(
                "With several learners, RLlib returns errors in another order than the sample's, "
                "so priorities would go to the wrong steps. Set alpha to 0."
            )
        # RLlib makes its buffer before its modules. The hooks ask again once those exist.
        has_modules = algorithm.env_runner_group is not None
        if config.get("n_step", 1) != 1 and has_modules and hooks.is_recurrent(algorithm):
            raise _several_steps_in_sequence(config.n_step)

    def _note_to_save(self, algorithm: Any) -> Note:
        self._serve(algorithm)
        trial_id = None if self._trial is None else self._trial.id
        return (self._owner.note if self._owner else {}) | {"trial": trial_id}

    def _restore_note(self, algorithm: Any, earlier: Note | None) -> None:
        """A buffer that has added keeps its steps through a restore, as RLlib's own do."""
        self._serve(algorithm)
        if self._owner is None or self._is_writing:
            return
        self.close()
        note = note_for(self._place, earlier, has_taken_steps=algorithm.iteration > 0)
        if self._trial is not None and note.get("trial") != self._trial.id:
            note.pop("location", None)  # Tune may give a trial another one's checkpoint.
        self._owner.note = note

    def _model_actions(self) -> tuple[Any, bool | None]:
        if (algorithm := self._algorithm()) is None:
            return None, None
        return algorithm.spaces[DEFAULT_MODULE_ID][1], algorithm.config.normalize_actions

    def _must_repeat(self) -> bool:
        if (algorithm := self._algorithm()) is None or (config := algorithm.config).seed is None:
            return False
        return bool(max(config.num_env_runners, config.num_envs_per_env_runner) > 1)

    def _own_trial(self) -> trials.Trial | None:
        """None unless it needs a store apart from those of a sweep's other trials."""
        is_apart = not self._place.shared and self._place.location is not None
        return None if self._model() is None or not is_apart else self._trial

    def _locate(self) -> str:
        if (trial := self._own_trial()) is None:
            return super()._locate()
        return trial.locate(self._place, self._lineages(), is_loaded=self._saved is not None)

    def _step_capacity(self) -> int:
        return int(self.capacity)

    def _joining(self, store: Store) -> Joining:
        terms = Joining(self._place.shared, self._place.resume, self._lineages(), self.capacity, 0)
        if (trial := self._own_trial()) is None:
            return terms
        return replace(
            terms,
            trial=trial.id,
            sweep=trial.sweep,
            replaces=trial.is_first and trial.owns(store, self._place),
        )

    def _begin_writing(self) -> None:
        draws = vars(self).get("_draws")
        keeps_priorities = draws is not None and self._saved is not None and self._selector.alpha
        state = draws.chooser.state_dict() if draws is not None and keeps_priorities else None
        if self._own_trial() is None:
            super()._begin_writing()
        else:
            self._begin_as_trial()
        if draws is not None:
            self._draws.set_burn_in(draws.burn_in)
        if state is not None:
            self._draws.load(state)

    def _begin_as_trial(self) -> None:
        """Trials that start together all find `path` free. Those that lose it locate anew."""
        try:
            super()._begin_writing()
        except OtherRunError:
            if self._saved is None:
                super().close()
            super()._begin_writing()


def _several_steps_in_sequence(n_step: object) -> UsageError:
    return UsageError(f"Sequences for a recurrent module need n_step=1, got {n_step}.")


def _with_models_actions(scale: ActionScale | None, batch: dict[str, Any]) -> dict[str, Any]:
    return batch if scale is None else batch | {"actions": scale.to_model(batch["actions"])}


def _load_priorities(chooser: Sampler) -> None:
    batcher_of(chooser).load_saved_priorities(_PRIORITIES)


def _save_priorities(chooser: Sampler) -> None:
    """As shared ones, so that the last save of a run that was replaced does not end the saving."""
    batcher_of(chooser).start_saving_priorities(_PRIORITIES, shared=True)


def _for_all_owners(**figures: float) -> dict[str, Any]:
    """RLlib takes each metric for the environment, and again for its one agent and module."""
    found: dict[str, Any] = dict(figures)
    for owner, owner_id in (("agent", DEFAULT_AGENT_ID), ("module", DEFAULT_MODULE_ID)):
        for name, figure in figures.items():
            found[f"{owner}_to_{name.replace('env_', '')}"] = {owner_id: figure}
    return found
