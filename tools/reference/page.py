"""docs/api.md, from the docstrings."""

import re
import textwrap

import click

from reference import surface
from reference.surface import Entry

INTRODUCTION = """\
# API reference

What is named here is public, and later versions keep it working, with the keys that it returns.
Every other module and name is private. `diskreplay.rllib.ReplayActor` is in [On Ray](ray.md).
Stores, samplers and the RLlib buffers close at the end of a `with` block.

`python -m reference` writes this page from the docstrings.
"""


def module_section(name: str) -> str:
    """A heading for each function and class, and a list of each class's members."""
    parts = [f"\n## {name}\n"]
    entries = list(surface.entries(name))
    errors = [entry for entry in entries if entry.rest.startswith(":")]
    for entry in sorted(entries, key=lambda each: each.name[0].isupper()):
        owner, _, member = entry.name.partition(".")
        if entry in errors or member == "__enter__":
            continue
        if not member:
            parts.append(f"\n### {owner}\n\n`{owner}{entry.rest}`\n\n{_prose(entry.doc)}\n")
            if any(each.name.startswith(f"{owner}.") for each in entries):
                parts.append("Members:\n\n")
        elif not member.isupper():
            parts.append(_item(entry._replace(name=member)))
    parts += ["\n### Errors and warnings\n\n", *map(_item, errors)] if errors else []
    return re.sub(r"\n{3,}", "\n\n", "".join(parts)).rstrip() + "\n"


def command_section() -> str:
    """Each command with its flags."""
    parts = ["\n## Commands\n"]
    for name, command in surface.commands():
        flags = [each for each in command.params if isinstance(each, click.Option)]
        arguments = [surface.usage(each) for each in command.params if each not in flags]
        usage, about = " ".join(["diskreplay", name, *arguments]), click.unstyle(command.help or "")
        parts.append(f"\n### {name}\n\n`{usage}`\n\n{_prose(about)}\n")
        parts += [_item(Entry(surface.usage(flag), "", flag.help or "")) for flag in flags]
    return re.sub(r"\n{3,}", "\n\n", "".join(parts)).rstrip() + "\n"


def _prose(doc: str) -> str:
    text, listed = doc.partition("Args:\n")[0], _arguments(doc)
    paragraphs = [textwrap.fill(" ".join(each.split()), 100) for each in text.strip().split("\n\n")]
    return "\n\n".join([*paragraphs, *(["Arguments:", listed] if listed else [""])])


def _arguments(doc: str) -> str:
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", doc.partition("Args:\n")[2], re.MULTILINE)
    return "".join(_item(Entry(name, "", about)) for name, about in items)


def _item(entry: Entry) -> str:
    text = " ".join(entry.doc.partition("Args:\n")[0].split())
    about = textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")
    head, listed = f"- `{entry.name}{entry.rest}`", textwrap.indent(_arguments(entry.doc), "  ")
    if len(head) + len(about) <= 100:
        return f"{head}{about and ':'}{about[1:]}\n{listed}"
    return f"{head}:\n{about}\n{listed}" if about else f"{head}\n"
