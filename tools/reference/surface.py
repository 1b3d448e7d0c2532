"""Finds every public name, with its signature and its docstring."""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from diskreplay_cli.main import main

LIGHT = [
    "diskreplay",
    *(f"diskreplay.{name}" for name in ("offline", "formats", "rllib", "diagnostics")),
    *(f"diskreplay.integrations.{name}" for name in ("gymnasium", "pettingzoo")),
]
HEAVY = [
    f"diskreplay.integrations.{name}"
    for name in ("torch", "sb3", "torchrl", "ray", "rllib", "d3rlpy")
]
# Last, so that its old Gymnasium does not take the place of ours.
sys.path.append(str(Path(__file__).parents[2] / ".cache/d3rlpy"))

_PROTOCOLS = ("__len__", "__getitem__", "__iter__", "__next__", "__contains__", "__enter__")
# Only `diskreplay.open` makes one.
_NOT_CALLED = ("Store",)


class Entry(NamedTuple):
    """`name` is within its module, and `rest` is a signature or a value."""

    name: str
    rest: str
    doc: str


def entries(module_name: str) -> Iterator[Entry]:
    """What a module exports, each class followed by its members."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        thing = getattr(module, name)
        if not callable(thing):
            yield Entry(name, f" = {thing!r}", "")
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            bases = [b.__name__ for b in thing.__mro__[1:] if b not in Exception.__mro__]
            yield Entry(name, f": {', '.join(bases) or 'Exception'}", _doc(thing))
        else:
            yield Entry(name, "" if name in _NOT_CALLED else _signature(thing), _doc(thing))
            yield from _members(name, thing) if inspect.isclass(thing) else ()


def commands() -> Iterator[tuple[str, click.Command]]:
    """Each command, by its name."""
    context = click.Context(main)
    for name in main.list_commands(context):
        if (command := main.get_command(context, name)) is not None:
            yield name, command


def usage(parameter: click.Parameter) -> str:
    """An argument or a flag, with its kind and its default."""
    about = parameter.to_info_dict()
    if isinstance(parameter, click.Argument):
        text = parameter.human_readable_name + "..." * (parameter.nargs < 0)
        return text if parameter.required else f"[{text}]"
    text = ", ".join(parameter.opts)
    if about["is_flag"]:
        return text
    kind = "|".join(about["type"].get("choices", ())) or parameter.type.name.split()[0].upper()
    default = f" = {about['default']}" if isinstance(about["default"], str | int) else ""
    return f"{text} {kind}{'...' * parameter.multiple}{default}{' (required)' * parameter.required}"


def _members(owner: str, kind: type) -> Iterator[Entry]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("diskreplay")]
    fields = getattr(kind, "__dataclass_fields__", None) or getattr(kind, "_fields", ())
    for name in dict.fromkeys(name for base in own for name in vars(base)):
        if name in fields or (name.startswith("_") and name not in _PROTOCOLS):
            continue
        member, label = getattr(kind, name), f"{owner}.{name}"
        if isinstance(member, property | functools.cached_property):
            yield Entry(label, "", _doc(member))
        elif callable(member):
            yield Entry(label, _signature(member), _doc(member))
        else:
            yield Entry(label, f" = {member!r}", "")


def _signature(function: Any) -> str:
    if isinstance(function, type) and type(function).__call__ is not type.__call__:
        function = vars(function)["__init__"]  # TorchRL's metaclass would show its own arguments.
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")
