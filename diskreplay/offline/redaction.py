"""Withholds what may be a secret from an environment's arguments and from its reset options.

A key or a token can have any name, so values are kept only if they are known to be harmless.
Recorders apply this before they store, and know their environment's `choices` of text. Exports and
pages apply it to what no such recorder has screened, because stores of earlier releases hold
everything.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from diskreplay._util.arrays import Array, objects
from diskreplay._util.spelling import snake_case
from diskreplay.storage.index import Index
from diskreplay.store.store import ENVIRONMENT, Store, handle_of

# In place of a value. Left out, an argument would silently get its default.
WITHHELD = "<not recorded>"
SPEC_KEYS = ("env_spec", "eval_env_spec")
# Before a table's name: the attribute with the first episode whose options a recorder has screened,
# and the choices that it kept in the spec.
_SCREENED = "screened/"

# Simulators that connect to nothing, so that their text arguments name maps, games and the like.
_OFFLINE_PACKAGES = ("gymnasium.", "ale_py.", "gymnasium_robotics.", "minigrid.")
_RENDER_MODES = re.compile(r"(human|ansi|rgb_array|depth_array|rgbd_tuple)(_list)?")
_SECRET_NAMES = re.compile(
    r".*(secret|passw|passphrase|passcode|credential|apikey).*"
    r"|(?!(n|num|max|min)_)(.*_)?(key|token|auth|authorization|pin|otp|pwd|pass|cookie)"
)
_PLAIN_NAMES = re.compile(r"[\w ./-]{1,40}")
# Sizes, counts and seeds reach this. A larger integer may be an account, unless it is round.
_LARGEST_ORDINARY = 2**32
_MOST_DIGITS = 4
# A number below this is too short for a code, even under a name such as `key`.
_SMALLEST_CODE = 100


def options(given: Any, choices: Collection[str] = ()) -> Any:
    """Reset options in JSON's types, with only their harmless values."""
    return _redacted(given, choices)


def spec(given: Any, choices: Collection[str] = ()) -> Any:
    """The JSON of a Gymnasium `EnvSpec` or `WrapperSpec`, with only its harmless arguments."""
    if not isinstance(given, dict):
        return given
    redacted = dict(given)
    if "kwargs" in given:
        is_offline = str(given.get("entry_point")).startswith(_OFFLINE_PACKAGES)
        redacted["kwargs"] = _redacted(given["kwargs"], None if is_offline else choices)
    if isinstance(wrappers := given.get("additional_wrappers"), list):
        redacted["additional_wrappers"] = [spec(wrapper, choices) for wrapper in wrappers]
    return redacted


def lacks_settings(redacted: Any) -> bool:
    """Whether a value was withheld that, unlike a password, may change what an environment does."""
    if isinstance(redacted, dict):
        redacted = [v for k, v in redacted.items() if not _SECRET_NAMES.fullmatch(snake_case(k))]
    if isinstance(redacted, list):
        return any(map(lacks_settings, redacted))
    return bool(redacted == WITHHELD)


def with_screening(index: Index, table: str, attrs: Any, choices: Collection[str]) -> Index:
    """`index` with the note that a recorder screens these first `attrs`, and what it adds."""
    first, kept = _screening(index, table)
    if first is None:
        has_earlier_options = ENVIRONMENT + table in index.attributes
        first = index.table(table).next_episode_id if has_earlier_options else 0
    text = json.dumps(attrs)
    kept = sorted({*kept, *(choice for choice in choices if json.dumps(choice) in text)})
    noted = {"first_episode": first, "choices": kept}
    is_noted = index.attributes.get(_SCREENED + table) == noted
    return index if is_noted else index.with_attribute(_SCREENED + table, noted)


def without_screening(index: Index, table: str) -> Index:
    """`index` for a table that gets recorded episodes from elsewhere."""
    first, kept = _screening(index, table)
    noted = {"first_episode": None, "choices": kept}
    return index if first is None else index.with_attribute(_SCREENED + table, noted)


def table_attrs(store: Store) -> dict[str, Any]:
    """`store.attrs`, to be passed on."""
    handle = handle_of(store)
    _, choices = _screening(handle.index, handle.name)
    return {
        k: spec(value, choices) if k in SPEC_KEYS else value for k, value in store.attrs.items()
    }


def episodes(store: Store, listed: dict[str, Array]) -> dict[str, Array]:
    """What `store.episodes()` has `listed`, to be passed on."""
    if not store.environment:  # Then no recorder has written "options".
        return listed
    handle = handle_of(store)
    first, _ = _screening(handle.index, handle.name)
    metas = (
        meta | {"options": options(meta["options"])}
        if isinstance(meta.get("options"), dict) and (first is None or episode_id < first)
        else meta
        for episode_id, meta in zip(listed["id"], listed["meta"], strict=True)
    )
    return listed | {"meta": objects(metas, len(listed["meta"]))}


def _screening(index: Index, table: str) -> tuple[int | None, list[str]]:
    match index.attributes.get(_SCREENED + table):
        case {"first_episode": int() | None as first, "choices": list() as choices}:
            return first, list(map(str, choices))
    return None, []


def _redacted(value: Any, choices: Collection[str] | None) -> Any:
    """With None for `choices`, only a value's name can make it a secret."""
    if isinstance(value, dict):
        return dict(_entry(key, item, choices) for key, item in value.items())
    if isinstance(value, list):
        return [_redacted(item, choices) for item in value]
    if choices is None or value is None or isinstance(value, bool | float):
        return value
    is_harmless = _is_ordinary(value) if isinstance(value, int) else value in choices
    return value if is_harmless else WITHHELD


def _entry(key: str, value: Any, choices: Collection[str] | None) -> tuple[str, Any]:
    is_plain = _PLAIN_NAMES.fullmatch(key) and sum(map(str.isdigit, key)) <= _MOST_DIGITS
    if not (choices is None or is_plain):
        return WITHHELD, WITHHELD
    if key == "render_mode" and _RENDER_MODES.fullmatch(str(value)):
        return key, value
    if _SECRET_NAMES.fullmatch(snake_case(key)) and not _is_too_short_for_a_code(value):
        return key, WITHHELD
    return key, _redacted(value, choices)


def _is_ordinary(number: int) -> bool:
    size = abs(number)
    is_near_power_of_two = 1 in (size.bit_count(), (size + 1).bit_count())
    is_round = is_near_power_of_two or len(str(size).rstrip("0")) <= _MOST_DIGITS
    return size <= _LARGEST_ORDINARY or is_round


def _is_too_short_for_a_code(value: Any) -> bool:
    """Such as a flag, a count, or a place in a grid. A longer list may be a key's bytes."""
    items = value if isinstance(value, list) and len(value) <= 3 else [value]
    return all(
        item is None or (isinstance(item, int | float) and abs(item) < _SMALLEST_CODE)
        for item in items
    )
