"""The `storage_options` of an S3 store. No message here repeats a value, which may be a secret."""

import multiprocessing.context
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.storage import names

_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_KEYS, "endpoint_url", "region_name", "profile_name"), str),
    "anonymous": bool,
    "cache_dir": str | os.PathLike,
    "cache_size": str | int | float,
}

_known_keys: weakref.WeakValueDictionary[str, "Keys"] = weakref.WeakValueDictionary()


class Keys:
    """Credentials that were passed. A pickle, which may be saved, holds only a random handle.

    The handle finds them again in this process and its forks. Only a child that is being spawned
    is sent the keys themselves, through its pipe. Elsewhere, the usual AWS settings apply.
    """

    def __init__(self, values: Mapping[str, str], handle: str) -> None:
        self.values = values
        self._handle = handle
        _known_keys[handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return _found_keys, (self.values if is_spawning else {}, self._handle)


# Pickles name this function.
def _found_keys(values: Mapping[str, str], handle: str) -> Keys:
    return _known_keys.get(handle) or Keys(values, handle)


def without_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """A user's `storage_options` without the credentials."""
    return {name: value for name, value in given.items() if name not in _KEYS}


@dataclass(frozen=True)
class S3Options:
    """Checked `storage_options`. None leaves one to the environment of the requesting process."""

    keys: Keys
    endpoint_url: str | None = None
    region_name: str | None = None
    profile_name: str | None = None
    anonymous: bool = False
    cache_dir: str | None = None
    cache_size: int | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "S3Options":
        """From a user's dict."""
        if unknown := [name for name in given if name not in _TYPES]:
            raise UsageError(
                f"storage_options has no {validation.listed(unknown)}. Choose from "
                f"{validation.listed(list(_TYPES))}."
            )
        options = {name: value for name, value in given.items() if value is not None}
        for name, value in options.items():
            if not isinstance(value, _TYPES[name]):
                expected = getattr(_TYPES[name], "__name__", _TYPES[name])
                raise WrongTypeError(
                    f"storage_options[{name!r}] must be {expected}, got a {type(value).__name__}."
                )
        keys = {name: options.pop(name) for name in _KEYS if name in options}
        if keys and not (keys.get(_KEYS[0]) and keys.get(_KEYS[1])):
            raise UsageError(f"storage_options needs both {_KEYS[0]!r} and {_KEYS[1]!r}, or none.")
        endpoint = options.get("endpoint_url", "https://")
        if "@" in endpoint or not endpoint.startswith(("http://", "https://")):
            raise UsageError(
                "storage_options['endpoint_url'] must be like https://host:port, without a user or "
                "a password."
            )
        if "cache_dir" in options:
            options["cache_dir"] = os.path.abspath(os.path.expanduser(options["cache_dir"]))
        if "cache_size" in options:
            options["cache_size"] = validation.byte_count("cache_size", options["cache_size"])
        return cls(Keys(keys, names.unique()), **options)
