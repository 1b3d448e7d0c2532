"""Drawn steps as the short episodes that RLlib's learners take."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError, UsageError
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.selectors import Prioritized, Uniform
from diskreplay.sampling.transitions import Transitions
from diskreplay.sampling.windows import Windows
from diskreplay.store.store import Store

# The columns for RLlib's own timestep, and for the module's extra outputs.
TIMESTEP, OUTPUTS = "t", "model_outputs"
_STEP = ("obs", "actions", "rewards", "terminateds", "truncateds")
_MOST_ROUNDS = 100


class Drawn(NamedTuple):
    """RLlib's episodes, and the ids of the step with which each begins and of its episode."""

    episodes: list[Any]
    ids: Array
    episode_ids: Array


class EpisodeDraws:
    """One sampler chooses the steps and has their priorities. Others read around them.

    `adapt` changes each batch that is read. `sampler_options` go to the one that chooses, and
    `prepare` is called with it before its first draw.
    """

    def __init__(
        self,
        store: Store,
        selector: Uniform | Prioritized,
        seed: int,
        adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
        prepare: Callable[[Sampler], object] = bool,
        **sampler_options: Any,
    ) -> None:
        self.burn_in = 0
        self.spaces: dict[str, Any] = {}
        self._store, self._adapt, self._random = store, adapt, np.random.default_rng([seed, 1])
        self._is_prioritized = isinstance(selector, Prioritized)
        self._make_chooser = partial(
            Sampler, store, selector=selector, columns=["episode_ids"], seed=seed, **sampler_options
        )
        self._prepare = prepare
        self.chooser = self._make_chooser()
        prepare(self.chooser)
        self._readers: dict[tuple[Transitions | Windows, bool], Sampler] = {}

    def set_burn_in(self, steps: int) -> None:
        """Choose only steps that have so many more after them."""
        if steps != self.burn_in:
            state = self.chooser.state_dict()
            self.chooser.close()
            view = Windows(steps + 1, pad=None) if steps else Transitions()
            self.chooser, self.burn_in = self._make_chooser(view=view), steps
            self._prepare(self.chooser)
            self.load(state)

    def load(self, state: Mapping[str, Any]) -> None:
        """Take the priorities and the generator of a chooser whose step ids mean the same steps."""
        taken = {name: state[name] for name in ("random", "selector")}
        self.chooser.load_state_dict(self.chooser.state_dict() | taken)

    def transitions(
        self, count: int, n_step: Any, gamma: float, beta: float | None, *, with_outputs: bool
    ) -> Drawn:
        """One-step episodes. A pair as `n_step` is a range, which leaves out its end."""
        self.set_burn_in(0)
        low, high = n_step if isinstance(n_step, Sequence) else (n_step, n_step)
        low, high = validation.whole("n_step", low, 1), validation.whole("n_step", high, low)
        chosen, wanted = (
            self._choose(count, beta),
            self._random.integers(low, max(high, low + 1), count),
        )
        episodes: list[Any] = [None] * count
        for steps in np.unique(wanted).tolist():
            (rows,) = (wanted == steps).nonzero()
            view = Transitions(n_step=steps, gamma=gamma)
            batch = self._read(view, chosen["ids"][rows], with_outputs=with_outputs)
            batch[OUTPUTS] |= {"weights": chosen["weights"][rows], "n_step": batch["spans"]}
            for place, row in enumerate(rows.tolist()):
                episodes[row] = self._episode(batch, [place], 0)
        return Drawn(episodes, chosen["ids"], chosen["episode_ids"])

    def sequences(
        self, steps: int, length: int, lookback: int, beta: float | None, *, with_outputs: bool
    ) -> Drawn:
        """Episodes of up to `length` steps, which together have at least `steps`."""
        view = Windows(length, pad="right", burn_in=lookback)
        if self.burn_in >= length:
            raise UsageError(f"Sequences of {length} steps leave none after the burn-in.")
        found = []
        for _ in range(_MOST_ROUNDS):
            chosen = self._choose(-(-2 * steps // length), beta)
            batch = self._read(view, chosen["ids"], with_outputs=with_outputs)
            ones, mask = np.ones_like(batch["rewards"]), batch["mask"]
            batch[OUTPUTS] |= {"weights": ones * chosen["weights"][:, None], "n_step": ones}
            # A state that was evicted, or never added, would pass for the initial one.
            behind = mask[:, :lookback].sum(axis=1)
            is_cut = behind < np.minimum(batch[TIMESTEP][:, lookback], lookback)
            if self._is_prioritized and is_cut.any():
                self.chooser.update_priorities(chosen["ids"][is_cut], np.zeros(is_cut.sum()))
            for row in (~is_cut).nonzero()[0]:
                places = [(row, place) for place in mask[row].nonzero()[0]]
                episode = self._episode(batch, places, int(behind[row]))
                found.append((episode, chosen["ids"][row], chosen["episode_ids"][row]))
                if (steps := steps - len(episode)) <= 0:
                    episodes, ids, episode_ids = zip(*found, strict=True)
                    return Drawn(list(episodes), np.array(ids), np.array(episode_ids))
        raise EmptyError(
            f"{self._store.path} has too few steps whose {lookback} earlier ones are stored too. "
            "Add more, or raise the capacity."
        )

    def _choose(self, count: int, beta: float | None) -> dict[str, Any]:
        chosen = self.chooser.sample(count, beta=beta if self._is_prioritized else None)
        return {"weights": np.ones(count, np.float32)} | chosen

    def _read(self, view: Transitions | Windows, ids: Array, *, with_outputs: bool) -> Any:
        """With every column that `_episode` needs, whichever the table lacks."""
        if (view, with_outputs) not in self._readers:
            optional = {*_STEP[2:], TIMESTEP, *[OUTPUTS] * with_outputs} & self._store.schema.keys()
            extras = ["spans", "timesteps"] if isinstance(view, Transitions) else []
            columns = [*_STEP[:2], "next_obs", *sorted(optional)]
            self._readers[view, with_outputs] = Sampler(
                self._store, view, columns=columns, extras=extras
            )
        batch = self._readers[view, with_outputs].get(ids)
        timesteps = batch["timesteps"]
        for name, dtype in zip(_STEP[2:], (np.float32, bool, bool), strict=True):
            batch[name] = batch.get(name, 0 * timesteps).astype(dtype).reshape(timesteps.shape)
        return self._adapt({TIMESTEP: timesteps, OUTPUTS: {}} | batch)

    def _episode(self, batch: dict[str, Any], places: Sequence[Any], lookback: int) -> Any:
        """Of the steps at these indexes of the batch. The first `lookback` only precede it."""

        def listed(column: Any, indexes: Sequence[Any] = places) -> list[Any]:
            if isinstance(column, np.ndarray):
                return [column[index] for index in indexes]
            return [nested.rows_of(column, index) for index in indexes]

        return SingleAgentEpisode(
            observations=listed(batch["obs"]) + listed(batch["next_obs"], places[-1:]),
            actions=listed(batch["actions"]),
            rewards=listed(batch["rewards"]),
            terminated=bool(batch["terminateds"][places[-1]]),
            truncated=bool(batch["truncateds"][places[-1]]),
            extra_model_outputs={name: listed(each) for name, each in batch[OUTPUTS].items()},
            t_started=int(batch[TIMESTEP][places[lookback]]),
            len_lookback_buffer=lookback,
            **self.spaces,
        )
