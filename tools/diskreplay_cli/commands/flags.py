"""What several commands take."""

from typing import Any

import click

store_argument = click.argument("store")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would happen.")
table_option = click.option("--table", default="default", show_default=True, help="Its name.")
limit_option = click.option(
    "--limit", type=click.IntRange(0), default=20, show_default=True, help="Most rows; 0 is all."
)


def pairs(_context: click.Context, _option: click.Parameter, given: list[str]) -> dict[str, str]:
    """The callback of a flag that takes NAME=VALUE, any number of times."""
    if bad := [each for each in given if "=" not in each]:
        raise click.BadParameter(f"expected NAME=VALUE, got {bad[0]!r}.")
    return dict(each.split("=", 1) for each in given)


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
