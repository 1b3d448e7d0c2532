"""Finds the texts that an environment's own code, or its registration, offers as settings.

Code can hold a key too, so only texts that read as plain words count.
"""

import enum
import inspect
import re
import sys
import typing
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from diskreplay._util import extras

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = extras.require("gymnasium", "gymnasium")

_WORD = r"([a-z]{1,16}|[A-Z][a-z]{2,15}(?:[A-Z][a-z]{2,15}){0,3}|[A-Z]{1,3})"
# Such as "3", "v2", "8x8" and "2d", but not "hunter2".
_NUMBER = r"([a-z]?[0-9]{1,2}|[0-9]{1,3}x[0-9]{1,3}|[0-9]d)"
_IN_CODE = re.compile(rf"({_WORD}|{_NUMBER})([ _-]({_WORD}|{_NUMBER})){{0,11}}")
# A registration is a likelier place for a password than code is.
_REGISTERED = re.compile(rf"{_WORD}([_-]{_WORD}){{0,2}}")
_SUGGESTS_SECRET = re.compile(r"secret|passw|token|credential|api.?key|^[a-z]k[-_]", re.IGNORECASE)
_MOST_CHOICES = 1000
_DEEPEST = 4


def of(env: Any) -> frozenset[str]:
    """Those of an environment or a vector environment, and of its wrappers."""
    spec = gymnasium.registry.get(getattr(env.unwrapped.spec, "id", ""))
    in_code = {text for maker in {*_classes(env), _maker(spec)} for text in _in_code_of(maker)}
    registered = _texts(list(spec.kwargs.values()), dict_values=True) if spec else ()
    plain = {*filter(_IN_CODE.fullmatch, in_code), *filter(_REGISTERED.fullmatch, registered)}
    return frozenset(text for text in plain if not _SUGGESTS_SECRET.search(text))


def _classes(env: Any) -> list[type]:
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return [type(env), *_classes(env.env)]
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return [kind for member in env.envs for kind in _classes(member)]
    return [type(env)]


def _maker(spec: Any) -> Any:
    """The class or function that a spec names, if its module is imported."""
    if isinstance(maker := getattr(spec, "entry_point", None), str):
        module, _, name = maker.partition(":")
        maker = getattr(sys.modules.get(module), name, None)
    return maker if inspect.isclass(maker) or inspect.isfunction(maker) else None


def _in_code_of(maker: Any) -> Iterator[str]:
    """Constants, defaults, `Literal`s, and the collections that the code names."""
    kinds = maker.__mro__ if inspect.isclass(maker) else ()
    for member in [maker, *(each for kind in kinds for each in vars(kind).values())]:
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not isinstance(function, FunctionType):
            yield from _in_collection(member)
            continue
        defaults = [function.__defaults__, list((function.__kwdefaults__ or {}).values())]
        literals = list(map(typing.get_args, function.__annotations__.values()))
        yield from _texts([*defaults, *literals])
        for code in _with_inner_code(function.__code__):
            yield from _texts(code.co_consts)
            for name in code.co_names:
                yield from _in_collection(function.__globals__.get(name))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _in_collection(value: Any) -> Iterator[str]:
    """A variable that holds a single text may have been read from anywhere, and is no choice."""
    return iter(()) if isinstance(value, str) else _texts(value)


def _texts(value: Any, depth: int = 0, *, dict_values: bool = False) -> Iterator[str]:
    """A dict's keys are choices. Its texts are settings, and count only with `dict_values`."""
    if isinstance(value, enum.EnumMeta):
        members: Any = value.__members__
        value = [*members, *(member.value for member in members.values())]
    if type(value) is dict:
        value = [*value, *(v for v in value.values() if dict_values or not isinstance(v, str))]
    if isinstance(value, str):
        yield value
    elif type(value) in (list, tuple, set, frozenset) and len(value) <= _MOST_CHOICES:
        for item in value if depth < _DEEPEST else ():
            yield from _texts(item, depth + 1, dict_values=dict_values)
