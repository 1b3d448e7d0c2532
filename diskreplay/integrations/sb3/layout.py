"""Fits SB3's arrays to a table that a recorder or an import has made, and the other way round."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.integrations._recording import as_json
from diskreplay.integrations._spaces import has_axes_of


def is_sb3s(
    schema: Mapping[str, Any], obs_shape: Any, action_spec: Any, *, has_infos: bool
) -> bool:
    """Whether the buffer would make these columns. An `obs_shape` of None fits any."""
    if not {"obs", "actions", "rewards"} <= schema.keys():
        return True  # The table is new, or the store refuses the buffer's columns itself.
    return (
        (obs_shape is None or _shapes_in(schema["obs"]) == obs_shape)
        and schema["actions"] == action_spec
        and schema["rewards"] == (np.float32, ())
        and {"terminateds", "truncateds"} <= schema.keys()
        and ("infos" in schema) == has_infos
    )


def as_recorded(columns: dict[str, Any], infos: Any, schema: Mapping[str, Any]) -> dict[str, Any]:
    """One step of each environment, with the table's axes of size 1, and infos if it has them."""

    def shaped(value: Any, spec: Any) -> Any:
        if isinstance(value, dict) and isinstance(spec, dict):
            return {name: shaped(part, spec.get(name)) for name, part in value.items()}
        shape = (len(columns["rewards"]), *getattr(spec, "shape", ()))
        is_alike = isinstance(value, np.ndarray) and has_axes_of(value, shape)
        return value.reshape(shape) if is_alike else value

    columns = shaped(columns, {**schema, "next_obs": schema["obs"]})
    if "truncateds" not in schema:  # The next observation's jump still ends the episode.
        del columns["truncateds"]
    return {**columns, "infos": stored_infos(infos)} if "infos" in schema else columns


def as_sb3s(batch: dict[str, Any], action_spec: tuple[Any, tuple[int]]) -> dict[str, Any]:
    """A batch's actions, rewards and flags in SB3's dtypes and shapes."""
    count, (dtype, shape) = len(batch["ids"]), action_spec
    return batch | {
        "actions": batch["actions"].astype(dtype).reshape(count, *shape),
        "rewards": batch["rewards"].astype(np.float32).reshape(count),
        "terminateds": batch.get("terminateds", np.zeros(count, bool)).reshape(count),
    }


def stored_infos(infos: Any) -> list[Any]:
    """Each environment's info as JSON. The final observation is in `next_obs` already."""
    kept = ({k: v for k, v in info.items() if k != "terminal_observation"} for info in infos)
    return list(map(as_json, kept))


def _shapes_in(spec: Any) -> Any:
    if isinstance(spec, dict):
        return {name: _shapes_in(part) for name, part in spec.items()}
    return getattr(spec, "shape", None)
