"""diskreplay's own add, sample and update loops, as targets for the leak checker."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay._util import extras
from diskreplay.errors import UsageError
from diskreplay.rllib import LocalReplayBuffer

_STEPS_A_RUN = 500
# A full table holds some 16,000 evicted steps before it tidies up, so that much growth is bounded.
_WARMUP_STEPS = 40_000


class _Workload:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._capacity = config.get("capacity", 5000)
        self._folder = tempfile.TemporaryDirectory(prefix="diskreplay-")
        self._random = np.random.default_rng(0)
        self._start()
        for _ in range((self._capacity + _WARMUP_STEPS) // _STEPS_A_RUN):
            self.buffer()

    def buffer(self) -> None:
        """Add, flush, sample and update."""
        obs = self._random.random((_STEPS_A_RUN, 8), np.float32)
        ends = self._random.random(_STEPS_A_RUN) < 0.02
        self._run({"obs": obs, "rewards": obs[:, 0], "terminateds": ends})

    def _start(self) -> None:
        raise NotImplementedError

    def _run(self, rows: dict[str, Any]) -> None:
        raise NotImplementedError


class _StoreWorkload(_Workload):
    def close(self) -> None:
        self._store.close()
        self._folder.cleanup()

    def _start(self) -> None:
        self._store = dr.open(self._folder.name, "a", capacity=self._capacity)
        selector = dr.Prioritized(name="leaks")
        self._transitions = dr.Sampler(self._store, dr.Transitions(n_step=3), selector)
        self._windows = dr.Sampler(self._store, dr.Windows(8, returns_to_go=True), dr.Shuffled())

    def _run(self, rows: dict[str, Any]) -> None:
        self._store.add(rows)
        self._store.add_step({name: column[0] for name, column in rows.items()})
        self._store.flush()
        batch = self._transitions.sample(32)
        self._transitions.update_priorities(batch["ids"], batch["rewards"])
        # Saves that came by the clock would make the list of their files seem to grow by the run.
        self._transitions.flush()
        self._windows.sample(8)


class _RllibWorkload(_Workload):
    def close(self) -> None:
        self._buffer.close()
        self._folder.cleanup()

    def _start(self) -> None:
        self._buffer = LocalReplayBuffer(1, 0, self._capacity, 32, path=self._folder.name)

    def _run(self, rows: dict[str, Any]) -> None:
        self._buffer.add_batch(rows)
        self._buffer.flush()
        replayed: Any = self._buffer.replay()
        batches = replayed.policy_batches.items()
        self._buffer.update_priorities({p: (b["batch_indexes"], b["rewards"]) for p, b in batches})


def rllib_algorithm(name: str, config: Mapping[str, Any]) -> Any:
    """One of RLlib's own. By default all of it is in this process, where leaks can be seen."""
    known = extras.require("ray.rllib.algorithms.registry", "rllib").ALGORITHMS
    if name not in known:
        raise UsageError(f"RLlib has no algorithm {name!r}. It has {', '.join(known)}.")
    return known[name]()[1].update_from_dict({"num_env_runners": 0, **config}).build_algo()


WORKLOADS: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "store": _StoreWorkload,
    "rllib": _RllibWorkload,
}
