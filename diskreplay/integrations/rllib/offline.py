"""A store as the input of BC and MARWIL. It needs no Ray Data.

An algorithm's checkpoint imports `DiskOfflineData` from this module, so it must stay here.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
from gymnasium import spaces
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import flatten_dict, force_list
from ray.rllib.utils.minibatch_utils import MiniBatchRayDataIterator

from diskreplay._util import validation
from diskreplay.errors import SchemaError, UsageError
from diskreplay.integrations._action_scale import NORMALIZED, conversion
from diskreplay.integrations._spaces import has_axes_of
from diskreplay.integrations.rllib.drawing import EpisodeDraws
from diskreplay.sampling.selectors import Uniform
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store


class DiskOfflineData(OfflineData):
    """Pass it as `offline_data_class`, and the store's path as `input_`.

    `input_read_method_kwargs` go to `diskreplay.open`, but for `episodes`, which are the ids of
    those to train on.
    """

    def __init__(self, config: Any) -> None:
        # Not the parent's, which would read the path with Ray Data.
        if len(paths := force_list(config.input_)) != 1 or config.is_multi_agent:
            raise UsageError(f"DiskOfflineData serves one agent from one store, got {paths}.")
        self.config, self.path = config, paths[0]
        self.iter_batches_kwargs: dict[str, Any] = {}
        self._feed: _Feed | None = None
        self._are_learners_fed = False

    def sample(
        self,
        num_samples: int,
        return_iterator: bool = False,
        num_shards: int = 1,
        module_state: Any = None,
    ) -> Any:
        """A batch; or placeholders for iterators, since each learner draws for itself."""
        learners = self.learner_handles
        if not return_iterator:
            self._feed = self._feed or self._recipe()(learners[0])
            found = self._feed.batch(num_samples)
            columns = {module: SampleBatch(batch) for module, batch in found.items()}
            return MultiAgentBatch(columns, num_samples)
        if not self._are_learners_fed:
            for learner in learners:
                feed = partial(_give_iterator, self._recipe(), num_samples)
                ray.get(learner.apply.remote(feed)) if self.config.num_learners else feed(learner)
            self._are_learners_fed = True
        return [None] * len(learners)

    def _recipe(self) -> "partial[_Feed]":
        """With a seed of its own. Only a draw opens the store, so loading a checkpoint does not."""
        options = dict(self.config.input_read_method_kwargs)
        episodes = options.pop("episodes", None)
        store, seed = open_store(self.path, **options), np.random.randint(2**31)
        # If the config has an environment, INPUT_ENV_SPACES are those of the vector environment.
        env_spaces = self.spaces.get(INPUT_ENV_SINGLE_SPACES, self.spaces[INPUT_ENV_SPACES])
        return partial(_Feed, store, episodes, seed, *env_spaces)


class _Feed:
    """Draws in a learner's process, so that value targets come from its module as it is now."""

    def __init__(
        self,
        store: Store,
        episodes: Any,
        seed: int,
        observation_space: Any,
        action_space: Any,
        learner: Any,
    ) -> None:
        self._learner, config = learner, learner.config
        self._connector = config.build_learner_connector(
            observation_space, action_space, learner.device
        )
        is_normalized = config.actions_in_input_normalized or store.attrs.get(NORMALIZED)
        is_raw = config.normalize_actions and not is_normalized
        scale = None
        if store.attrs.get(NORMALIZED) and not config.normalize_actions:
            scale = conversion(store, action_space, normalizes=False, resumes=True)
        if config.get("beta", 1) and "rewards" not in store.schema:  # BC is MARWIL with beta 0.
            raise SchemaError(
                f"This algorithm needs the column 'rewards', but {store.path} has only "
                f"{validation.listed(list(store.schema))}. Add it with add_column, or use BC."
            )

        def adapt(batch: dict[str, Any]) -> dict[str, Any]:
            shape = batch["rewards"].shape
            for name in ("obs", "next_obs"):
                batch[name] = _in_space(name, batch[name], observation_space, shape, scale=False)
            actions = _in_space("actions", batch["actions"], action_space, shape, scale=is_raw)
            return batch | {"actions": actions if scale is None else scale.to_model(actions)}

        self._draws = EpisodeDraws(store, Uniform(), seed, adapt, episodes=episodes)
        self._draws.spaces = {"observation_space": observation_space, "action_space": action_space}

    def batch(self, steps: int) -> dict[str, Any]:
        """Each module's columns."""
        config, module = self._learner.config, self._learner.module
        if module.is_stateful():
            self._draws.set_burn_in(config.get("burnin_len", 0))
            length = module[DEFAULT_MODULE_ID].unwrapped().model_config["max_seq_len"]
            has_states = config.prelearner_use_recorded_module_states
            lookback = config.episode_lookback_horizon
            drawn = self._draws.sequences(steps, length, lookback, None, with_outputs=has_states)
        else:
            n_step = config.get("n_step", 1)
            drawn = self._draws.transitions(steps, n_step, config.gamma, None, with_outputs=False)
        return dict(
            self._connector(
                rl_module=module, batch={}, episodes=drawn.episodes, shared_data={}, metrics=None
            )
        )

    def iter_torch_batches(self, batch_size: int, device: Any) -> Iterator[dict[str, Any]]:
        """What RLlib calls on an iterator of Ray Data."""
        while True:
            yield flatten_dict(self.batch(batch_size))


def _give_iterator(recipe: "partial[_Feed]", steps: int, learner: Any) -> None:
    learner.iterator = MiniBatchRayDataIterator(
        iterator=recipe(learner),
        device=learner.device,
        minibatch_size=steps,
        num_iters=learner.config.dataset_num_iters_per_learner,
    )


def _in_space(name: str, column: Any, space: Any, steps: tuple[int, ...], *, scale: bool) -> Any:
    """The parts that the space has, in its shapes and dtypes. `scale` maps its bounds to ±1."""
    kind = type(column)
    if kind is dict and isinstance(space, spaces.Dict) and space.keys() <= column.keys():
        return {
            key: _in_space(f"{name}/{key}", column[key], each, steps, scale=scale)
            for key, each in space.items()
        }
    if kind is tuple and isinstance(space, spaces.Tuple) and len(space) == len(column):
        parts = zip(column, space, strict=True)
        return tuple(_in_space(name, part, each, steps, scale=scale) for part, each in parts)
    shape = (*steps, *(space.shape or ()))
    if kind is np.ndarray and space.shape is not None and has_axes_of(column, shape):
        values = column.reshape(shape).astype(space.dtype, copy=False)
        if values.dtype.kind == "f":
            return _scaled(values, space) if scale else values
        if np.array_equal(values.ravel(), column.ravel()):
            return values
    found = (
        f"{column.dtype} of shape {column.shape[len(steps) :]}"
        if isinstance(column, np.ndarray)
        else f"the parts {list(column) if isinstance(column, dict) else len(column)}"
    )
    raise SchemaError(
        f"The store's {name!r} has {found}, which does not fit the space {space}. Give the config "
        "the spaces of the data."
    )


def _scaled(actions: Any, space: Any) -> Any:
    """RLlib's runners undo this, where a space has bounds."""
    return (
        (actions - space.low) / (space.high - space.low) * 2 - 1 if space.is_bounded() else actions
    )
