"""Environments' infos as the JSON that a table stores, whatever they hold."""

import collections
import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array, from_tensor, objects
from diskreplay.segment import json_values
from diskreplay.segment.column import EncodedJson, to_json
from diskreplay.storage import fields

_LABEL = "'infos'"
_NO_INFO = to_json(_LABEL, {})
# Of a vector environment in same-step mode: what an episode's last step gave, before the reset.
_FINAL_OBS, _FINAL_INFO = "final_obs", "final_info"
# The dtypes whose values are JSON's booleans and numbers.
_NUMBER_TYPES = np.typecodes["AllInteger"] + "?efd"


def encoded_info(info: Any) -> EncodedJson:
    """One environment's info. What JSON cannot hold becomes its repr, so that recording goes on."""
    return EncodedJson(to_json(_LABEL, info, lenient=True))


def encoded_vector_infos(infos: Mapping[Any, Any], was_reset: Array) -> EncodedJson:
    """The info of each environment of a vector. For those that `was_reset` marks, the final one."""
    documents = _encoded_dicts(infos, ~was_reset, 0)
    if np.count_nonzero(was_reset):
        final_documents = _encoded_dicts(infos.get(_FINAL_INFO, {}), was_reset, 0)
        documents[was_reset] = final_documents[was_reset]
    return EncodedJson(documents)


def _encoded_dicts(vector_info: Mapping[Any, Any], is_wanted: Array, depth: int) -> Array:
    """Each environment's part of a vector info, in which `_key` says who has `key`.

    The work goes key by key, so an environment without keys costs nothing. One that is not wanted
    gets an empty info. `depth` counts the dicts around `vector_info`.
    """
    if depth > json_values.DEEPEST:
        raise json_values.too_deep(_LABEL)
    left_out = {_FINAL_OBS, _FINAL_INFO, *(f"_{key}" for key in vector_info)}
    members: dict[int, list[str]] = collections.defaultdict(list)
    for key, values in vector_info.items():
        if key in left_out:
            continue
        mask = np.asarray(from_tensor(vector_info.get(f"_{key}", True)), bool)
        has_key = is_wanted & mask.reshape(-1)
        if envs := has_key.nonzero()[0].tolist():
            name = to_json(_LABEL, key if isinstance(key, str) else str(key))
            for env, text in zip(envs, _encoded_values(values, has_key, depth + 1), strict=True):
                members[env].append(f"{name}:{text}")
    texts = ["{" + ",".join(env_members) + "}" for env_members in members.values()]
    if max(map(len, texts), default=0) > fields.LARGEST_TEXT:
        raise json_values.too_large(_LABEL)
    documents = np.empty(len(is_wanted), object)
    documents.fill(_NO_INFO)
    documents[list(members)] = objects(texts, len(texts))
    return documents


def _encoded_values(values: Any, is_wanted: Array, depth: int) -> Iterable[str]:
    """The value of each wanted environment, out of one entry of a vector info."""
    (envs,) = is_wanted.nonzero()
    if isinstance(values, Mapping):
        return list(_encoded_dicts(values, is_wanted, depth)[envs])
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.char in _NUMBER_TYPES:
        return json.dumps(values[envs].tolist())[1:-1].split(", ")
    encode = partial(to_json, _LABEL, lenient=True, depth=depth)
    if np.ndim(values):
        return [encode(values[env]) for env in envs.tolist()]
    return [encode(values)] * len(envs)
