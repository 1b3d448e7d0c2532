"""Withholds what may be a secret from an environment's arguments and from its reset options.

A key or a token can have any name, so values are kept only if they are known to be harmless.
Recorders apply this before they store. Exports and pages apply it again, because stores of earlier
releases hold everything.
"""

import re
from typing import Any

from diskreplay._arrays import Array, objects
from diskreplay._words import snake_case
from diskreplay.store.store import Store

# In place of a value. Left out, an argument would silently get its default.
WITHHELD = "<not recorded>"
SPEC_KEYS = ("env_spec", "eval_env_spec")

# Simulators that connect to nothing, so that their text arguments name maps, games and the like.
_OFFLINE_PACKAGES = ("gymnasium.", "ale_py.", "gymnasium_robotics.", "minigrid.")
_RENDER_MODES = re.compile(r"(human|ansi|rgb_array|depth_array|rgbd_tuple)(_list)?")
_SECRET_NAMES = re.compile(
    r".*(secret|passw|passphrase|passcode|credential|apikey).*"
    r"|(.*_)?(key|token|auth|authorization|pin|otp|pwd|pass|cookie)"
)
_PLAIN_NAMES = re.compile(r"[\w ./-]{1,40}")
# Sizes and counts have few. More digits, but for zeros at the end, may be a code or an account.
_MOST_DIGITS = 4


def options(given: Any) -> Any:
    """Reset options in JSON's types, with only their booleans, None and ordinary numbers."""
    return _redacted(given, keeps_text=False)


def spec(given: Any) -> Any:
    """The JSON of a Gymnasium `EnvSpec` or `WrapperSpec`, with only its harmless arguments."""
    if not isinstance(given, dict):
        return given
    redacted = dict(given)
    if "kwargs" in given:
        keeps_text = str(given.get("entry_point")).startswith(_OFFLINE_PACKAGES)
        redacted["kwargs"] = _redacted(given["kwargs"], keeps_text=keeps_text)
    if isinstance(wrappers := given.get("additional_wrappers"), list):
        redacted["additional_wrappers"] = list(map(spec, wrappers))
    return redacted


def table_attrs(store: Store) -> dict[str, Any]:
    """`store.attrs`, to be passed on."""
    return {key: spec(value) if key in SPEC_KEYS else value for key, value in store.attrs.items()}


def episodes(store: Store, listed: dict[str, Array]) -> dict[str, Array]:
    """What `store.episodes()` has `listed`, to be passed on."""
    if not store.environment:  # Then no recorder has written "options".
        return listed
    metas = (
        meta | {"options": options(meta["options"])}
        if isinstance(meta.get("options"), dict)
        else meta
        for meta in listed["meta"]
    )
    return listed | {"meta": objects(metas, len(listed["meta"]))}


def _redacted(value: Any, *, keeps_text: bool) -> Any:
    if isinstance(value, dict):
        return dict(_entry(key, item, keeps_text=keeps_text) for key, item in value.items())
    if isinstance(value, list):
        return [_redacted(item, keeps_text=keeps_text) for item in value]
    if keeps_text or value is None or isinstance(value, bool | float):
        return value
    is_ordinary = isinstance(value, int) and len(str(abs(value)).rstrip("0")) <= _MOST_DIGITS
    return value if is_ordinary else WITHHELD


def _entry(key: str, value: Any, *, keeps_text: bool) -> tuple[str, Any]:
    is_plain = _PLAIN_NAMES.fullmatch(key) and sum(map(str.isdigit, key)) <= _MOST_DIGITS
    if not (keeps_text or is_plain):
        return WITHHELD, WITHHELD
    if key == "render_mode" and _RENDER_MODES.fullmatch(str(value)):
        return key, value
    if _SECRET_NAMES.fullmatch(snake_case(key)) and not isinstance(value, bool | None):
        return key, WITHHELD
    return key, _redacted(value, keeps_text=keeps_text)
