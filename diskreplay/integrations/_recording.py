"""What the recorders of environments share."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError
from diskreplay.integrations import _spaces
from diskreplay.integrations._action_scale import NORMALIZED, has_own_scale
from diskreplay.offline import redaction
from diskreplay.segment.json_values import in_json_types
from diskreplay.storage.index import Index
from diskreplay.store import attrs
from diskreplay.store.store import ENVIRONMENT, Store, handle_of

_PYTHON_NUMBERS = (float, int)
# Float32 holds every integer below this, and no float below this overflows it.
_EXACT_IN_FLOAT32 = 2**24


class Recording:
    """Streams of one table that only one recorder adds to."""

    def __init__(
        self,
        store: Store,
        env_id: str | None,
        observation_space: Any,
        action_space: Any,
        first_attrs: Mapping[str, Any] = {},
        choices: Collection[str] = (),
    ) -> None:
        self.handle = handle = handle_of(store)
        self.store, self._choices = store, choices
        # Copies, which stay as they are described even if the program changes a space's dtype.
        self.stored_obs = _spaces.converter(("obs",), copy.deepcopy(observation_space))
        self.stored_actions = _spaces.converter(("actions",), copy.deepcopy(action_space))
        spaces = {"observation_space": observation_space, "action_space": action_space}
        described = {name: _spaces.to_json(space) for name, space in spaces.items()}
        attribute = ENVIRONMENT + handle.name

        def change(index: Index) -> Index:
            index = redaction.with_screening(index, handle.name, first_attrs, choices)
            if attribute not in index.attributes:
                if has_own_scale(action_space) and attrs.of(index, handle.name).get(NORMALIZED):
                    raise SchemaError(
                        f"Table {handle.name!r} has a model's actions, which go from -1 to 1, and "
                        f"this environment's are of {action_space}. Record into another table, "
                        "or record before the model adds its first step."
                    )
                if first_attrs and attrs.fit(
                    merged := {**first_attrs, **attrs.of(index, handle.name)}
                ):
                    index = attrs.updated(index, handle.name, merged)
                return index.with_attribute(attribute, {"id": env_id, **described})
            for name, space in described.items():
                if index.attributes[attribute].get(name, space) != space:
                    raise SchemaError(
                        f"Table {handle.name!r} was recorded with another {name} than "
                        f"{spaces[name]}. Record into another table."
                    )
            return index

        self.first_stream = handle.writer().new_streams()
        index = handle.require_writer().commit(change)
        specs = attrs.of(index, handle.name).get("env_spec"), first_attrs.get("env_spec")
        tables, ours = (_settings(redaction.spec(spec, choices)) for spec in specs)
        is_same = index.attributes[attribute].get("id") == env_id and tables in (None, ours)
        # Where a table mixes environments, the episodes of the later ones say so themselves.
        self.own_meta = {} if is_same else {"env_id": env_id}

    def begin(self, streams: Iterable[int], users: Mapping[str, Any], **more: object) -> None:
        """Finish the streams' open episodes. The next ones have this meta, less what is None."""
        given = {name: value for name, value in more.items() if value is not None}
        meta = {**given, **self.own_meta, **users}
        numbers = [self.first_stream + stream for stream in streams]
        self.handle.writer().end_episodes(numbers, meta and as_json(meta, "meta"))

    def add(
        self, stream: int, obs: Any, action: Any, result: tuple[Any, ...], more: Mapping[str, Any]
    ) -> None:
        """Add a step. Its `result` is the next observation, if any, the reward and both flags."""
        next_obs, reward, terminated, truncated = result
        row = {
            "obs": obs,
            "actions": action,
            "rewards": stored_rewards(reward),
            "terminateds": bool(terminated),
            "truncateds": bool(truncated),
            **more,
        }
        if next_obs is not None:
            row["next_obs"] = next_obs
        self.store.add_step(row, self.first_stream + stream)

    def redacted(self, options: Mapping[str, Any] | None) -> Any:
        """The options of a reset, as an episode's meta may hold them."""
        if options is None:
            return None
        return redaction.options(as_json(options, "options"), self._choices)

    def flush(self) -> None:
        """Flush, unless the store was closed, which flushed it."""
        if not self.handle.is_closed:
            self.store.flush()


def checked_meta(meta: Mapping[str, Any] | None) -> dict[str, Any]:
    """A recorder's own copy of its argument."""
    validation.instance("meta", meta, Mapping | None, 'a dict such as {"task": "push"}')
    return dict(meta or {})


def as_json(value: Any, label: str = "'infos'") -> Any:
    """A value in JSON's types. What has none becomes its repr, so that recording goes on."""
    return in_json_types(label, value, lenient=True)


def stored_rewards(rewards: Any) -> Any:
    """One reward or several, as float32."""
    if isinstance(rewards, _PYTHON_NUMBERS) and abs(rewards) < _EXACT_IN_FLOAT32:
        return np.float32(rewards)
    return _spaces.converted(np.asarray(from_tensor(rewards)), np.dtype(np.float32))


def _settings(spec: Any) -> Any:
    """What decides an environment's steps, of the JSON of its spec."""
    if not isinstance(spec, dict):
        return None
    arguments = {**(spec.get("kwargs") or {}), "render_mode": None}
    return arguments, spec.get("max_episode_steps"), spec.get("additional_wrappers")
