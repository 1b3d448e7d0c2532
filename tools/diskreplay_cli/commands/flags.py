"""What several commands take."""

import functools
from collections.abc import Callable
from typing import Any

import click

from diskreplay_cli import typed_values

store_argument = click.argument("store")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would happen.")
table_option = click.option("--table", default="default", show_default=True, help="Its name.")
version_option = click.option("--version", metavar="TAG|NUMBER", help="Read the store as it was.")
limit_option = click.option(
    "--limit", type=click.IntRange(0), default=20, show_default=True, help="Most rows; 0 is all."
)


def pairs(_context: click.Context, _option: click.Parameter, given: list[str]) -> dict[str, str]:
    """The callback of a flag that takes NAME=VALUE, any number of times."""
    if bad := [each for each in given if "=" not in each]:
        raise click.BadParameter(f"expected NAME=VALUE, got {bad[0]!r}.")
    return dict(each.split("=", 1) for each in given)


def json_pairs(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, Any]:
    """Like `pairs`, where a value is JSON, or else text."""
    return {name: typed_values.parsed(text) for name, text in pairs(context, option, given).items()}


def unambiguous_pairs(
    context: click.Context, option: click.Parameter, given: list[str]
) -> dict[str, Any]:
    """Like `json_pairs`, for values that will be stored: none may be either text or a number."""
    found = json_pairs(context, option, given)
    for name, value in found.items():
        if isinstance(value, typed_values.NumberLikeText):
            raise value.refusal(f"{name}=")
    return found


def names(_context: click.Context, _option: click.Parameter, given: list[str]) -> list[str]:
    """The callback of a flag that takes names with commas between them, any number of times."""
    return [name for each in given for name in each.split(",")]


def ids(context: click.Context, option: click.Parameter, given: list[str]) -> list[int]:
    """Like `names`, for whole numbers."""
    found = names(context, option, given)
    if bad := [each for each in found if not each.strip().isdecimal()]:
        raise click.BadParameter(f"expected episodes' ids, got {bad[0]!r}.")
    return list(map(int, found))


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that choose episodes. The command gets those that are given as `conditions`."""
    bounds = {"min_return": float, "max_return": float, "min_length": int, "max_length": int}

    @functools.wraps(command)
    def with_conditions(*, meta: dict[str, Any], **options: Any) -> None:
        given = {name: options.pop(name) for name in bounds} | {"meta": meta or None}
        command(conditions={k: v for k, v in given.items() if v is not None}, **options)

    about = {
        "multiple": True,
        "callback": json_pairs,
        "metavar": "KEY=VALUE",
        "help": "JSON, or text.",
    }
    wrapped = click.option("--meta", **about)(with_conditions)  # type: ignore[arg-type]
    for name, kind in reversed(bounds.items()):
        wrapped = click.option(f"--{name.replace('_', '-')}", type=kind)(wrapped)
    return wrapped


def codecs_by_column(
    context: click.Context, option: click.Parameter, given: list[str]
) -> dict[str, Any]:
    """The callback of `--codec`."""
    import diskreplay as dr

    known = {"video": dr.Video(), "jpeg": dr.Jpeg(), "lossless": None}
    chosen = pairs(context, option, given)
    if bad := [name for name in chosen.values() if name.lower() not in known]:
        raise click.BadParameter(f"expected video, jpeg or lossless, got {bad[0]!r}.")
    return {column: known[name.lower()] for column, name in chosen.items()}
