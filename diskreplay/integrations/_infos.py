"""Environments' infos as the JSON that a table stores, whatever they hold."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment.column import EncodedJson, to_json

_LABEL = "'infos'"
_NO_INFO = to_json(_LABEL, {})
# Of a vector environment in same-step mode: what an episode's last step gave, before the reset.
_FINAL_OBS, _FINAL_INFO = "final_obs", "final_info"


def encoded_info(info: Any) -> EncodedJson:
    """One environment's info. What JSON cannot hold becomes its repr, so that recording goes on."""
    return EncodedJson(to_json(_LABEL, info, lenient=True))


def encoded_vector_infos(infos: Mapping[Any, Any], was_reset: Array) -> EncodedJson:
    """The info of each environment of a vector. For those that `was_reset` marks, the final one.

    Only an environment whose info is not empty costs any Python.
    """
    documents = np.empty(len(was_reset), object)
    documents.fill(_NO_INFO)
    for vector_info, is_used in ((infos, ~was_reset), (infos.get(_FINAL_INFO, {}), was_reset)):
        if len(envs := is_used.nonzero()[0]):
            for env, info in _split(vector_info, envs).items():
                documents[env] = to_json(_LABEL, info, lenient=True)
    return EncodedJson(documents)


def _split(vector_info: Mapping[Any, Any], envs: Array) -> dict[int, dict[Any, Any]]:
    """By environment, its part of a vector info, in which `_key` says who has `key`.

    Those of `envs` that have no key are left out.
    """
    left_out = {_FINAL_OBS, _FINAL_INFO, *(f"_{key}" for key in vector_info)}
    infos: dict[int, dict[Any, Any]] = collections.defaultdict(dict)
    for key, values in vector_info.items():
        if key in left_out:
            continue
        owners = envs
        if f"_{key}" in vector_info:
            owners = envs[np.array(_values_of(vector_info[f"_{key}"], envs), bool)]
        for env, value in zip(owners.tolist(), _values_of(values, owners), strict=True):
            infos[env][key] = value
    return infos


def _values_of(values: Any, envs: Array) -> Any:
    """The value of each of `envs`, out of one entry of a vector info. All share a scalar."""
    if isinstance(values, Mapping):
        infos = _split(values, envs)
        return [infos.get(env, {}) for env in envs.tolist()]
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
        return values[envs].tolist()
    if len(envs) and np.ndim(values):
        return [values[env] for env in envs.tolist()]
    return [values] * len(envs)
