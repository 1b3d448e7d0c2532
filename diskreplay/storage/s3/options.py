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

# In the order in which botocore's `set_credentials` takes them.
_KEY_OPTIONS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_KEY_OPTIONS, "endpoint_url", "region_name", "profile_name"), str),
    "anonymous": bool,
    "cache_dir": str | os.PathLike,
    "cache_size": str | int | float,
}

_keys_by_lookup_id: weakref.WeakValueDictionary[str, "PassedKeys"] = weakref.WeakValueDictionary()


class PassedKeys:
    """The credentials in a user's `storage_options`, which are kept out of pickles.

    A pickle may be saved to a file, so it holds only a random `lookup_id`. Unpickling finds the
    credentials by that id in this process and its forks, while the original object lives. Only a
    child that `multiprocessing` is spawning is sent the credentials themselves, through its pipe.
    Anywhere else `values` is empty after unpickling, and the usual AWS settings apply.
    """

    def __init__(self, values: Mapping[str, str], lookup_id: str) -> None:
        self.values = values
        self._lookup_id = lookup_id
        _keys_by_lookup_id[lookup_id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return _unpickle_keys, (self.values if is_spawning else {}, self._lookup_id)


def _unpickle_keys(values: Mapping[str, str], lookup_id: str) -> PassedKeys:
    """Return the original object if this process has it, and otherwise a new one with `values`."""
    return _keys_by_lookup_id.get(lookup_id) or PassedKeys(values, lookup_id)


def without_keys(storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a user's `storage_options` without the credentials."""
    return {name: value for name, value in storage_options.items() if name not in _KEY_OPTIONS}


@dataclass(frozen=True)
class S3Options:
    """A user's `storage_options`, after checking.

    An option that is None is taken from the environment of the process that makes the request.
    """

    keys: PassedKeys
    endpoint_url: str | None = None
    region_name: str | None = None
    profile_name: str | None = None
    anonymous: bool = False
    cache_dir: str | None = None
    cache_size: int | None = None

    @classmethod
    def checked(cls, storage_options: Mapping[str, Any]) -> "S3Options":
        """Check a user's dict, and return its options."""
        if unknown := [name for name in storage_options if name not in _OPTION_TYPES]:
            raise UsageError(
                f"storage_options has no {validation.listed(unknown)}. Choose from "
                f"{validation.listed(list(_OPTION_TYPES))}."
            )
        options = {name: value for name, value in storage_options.items() if value is not None}
        for name, value in options.items():
            if not isinstance(value, _OPTION_TYPES[name]):
                expected = getattr(_OPTION_TYPES[name], "__name__", _OPTION_TYPES[name])
                raise WrongTypeError(
                    f"storage_options[{name!r}] must be {expected}, got a {type(value).__name__}."
                )
        keys = {name: options.pop(name) for name in _KEY_OPTIONS if name in options}
        id_option, secret_option, _ = _KEY_OPTIONS
        if keys and not (keys.get(id_option) and keys.get(secret_option)):
            raise UsageError(
                f"storage_options needs both {id_option!r} and {secret_option!r}, or none."
            )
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
        return cls(PassedKeys(keys, names.unique()), **options)
