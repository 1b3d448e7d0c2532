"""Joins the fragments that RLlib's environment runners give, by their episodes' ids."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.core import Columns
from ray.rllib.utils.spaces.space_utils import batch as stacked

from diskreplay._util import nested
from diskreplay.errors import SchemaError
from diskreplay.integrations._action_scale import ActionScale
from diskreplay.integrations._recording import as_json
from diskreplay.integrations.rllib.drawing import OUTPUTS, TIMESTEP
from diskreplay.store.store import Store


class _FragmentEnd(NamedTuple):
    stream: int
    # The episode's next timestep, and how many steps had been added of all episodes.
    timestep: int
    added: int


class Joiner:
    """Gives each running episode a stream of the store."""

    def __init__(self, store: Store, scale: ActionScale | None) -> None:
        self._store, self._scale, self._added = store, scale, 0
        self._tails: OrderedDict[str, _FragmentEnd] = OrderedDict()
        self._free: list[int] = []
        self._columns = set(store.schema)

    def add(self, fragment: Any) -> bool:
        """Add its steps, of which it has some. True if they begin an episode of the store."""
        tail, columns = self._tails.get(fragment.id_), self._columns_of(fragment)
        is_new = tail is None or tail.timestep != fragment.t_started
        self._free = self._free or [len(self._tails)]
        stream = self._free[-1] if tail is None else tail.stream
        if is_new:
            self._store.end_episode(stream)
        if len(fragment) == 1:
            self._store.add_step(nested.rows_of(columns, 0), stream)
        else:
            self._store.add(columns, stream)
        self._columns, self._added = set(columns), self._added + len(fragment)
        if self._tails.pop(fragment.id_, None) is None:
            self._free.pop()
        if fragment.is_done:
            self._free.append(stream)
        else:
            self._tails[fragment.id_] = _FragmentEnd(stream, fragment.t, self._added)
        # An episode whose runner has died never ends. It is forgotten once all of it is evicted.
        horizon = self._added - (self._store.capacity or self._added)
        while self._tails and next(iter(self._tails.values())).added < horizon:
            self._free.append(self._tails.popitem(last=False)[1].stream)
        return is_new

    def _columns_of(self, fragment: Any) -> dict[str, Any]:
        """Those that a table which was recorded otherwise has, or else all but `infos`."""
        obs, is_last = _arrays(fragment.get_observations()), np.arange(len(fragment))[::-1] == 0
        columns = {
            "obs": nested.rows_of(obs, slice(-1)),
            "next_obs": nested.rows_of(obs, slice(1, None)),
            "actions": _arrays(fragment.get_actions()),
            "rewards": np.asarray(fragment.get_rewards(), np.float32),
            "terminateds": is_last & bool(fragment.is_terminated),
            "truncateds": is_last & bool(fragment.is_truncated),
        }
        if self._scale is not None:
            columns["actions"] = self._scale.to_table(columns["actions"])
        wanted = self._columns or {TIMESTEP, OUTPUTS}
        if Columns.STATE_OUT in fragment.extra_model_outputs and OUTPUTS not in wanted:
            raise SchemaError(
                f"{self._store.path} was recorded without a module's states, which a recurrent "
                "one needs. Use a new path."
            )
        if TIMESTEP in wanted:
            columns[TIMESTEP] = np.arange(fragment.t_started, fragment.t)
        if OUTPUTS in wanted and (names := fragment.extra_model_outputs):
            columns[OUTPUTS] = {n: _arrays(fragment.get_extra_model_outputs(n)) for n in names}
        if "infos" in wanted:
            columns["infos"] = list(map(as_json, fragment.get_infos()[1:]))
        return columns


def _arrays(column: Any) -> Any:
    return stacked(column) if isinstance(column, list) else column
