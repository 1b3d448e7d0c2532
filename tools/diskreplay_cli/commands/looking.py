"""The commands that only read a store."""

import contextlib
import json
from typing import Any

import click

from diskreplay_cli import stopping
from diskreplay_cli.commands.flags import (
    json_option,
    limit_option,
    pairs,
    store_argument,
    table_option,
)

group = click.Group()


@group.command()
@store_argument
@json_option
def info(store: str, as_json: bool) -> None:
    """Show a store's tables, columns and sizes."""
    from diskreplay_cli import info, output

    output.report(info.facts(store), info.show, as_json=as_json)


@group.command()
@store_argument
@table_option
@click.option("--sort", type=click.Choice(["id", "return", "length"]), default="id")
@click.option("--descending", is_flag=True, help="The largest first.")
@click.option("--min-return", type=float)
@click.option("--max-return", type=float)
@click.option("--min-length", type=int)
@click.option("--max-length", type=int)
@click.option("--meta", multiple=True, callback=pairs, metavar="KEY=VALUE", help="JSON, or text.")
@limit_option
@json_option
def episodes(
    store: str, table: str, sort: str, descending: bool, limit: int, as_json: bool, **given: Any
) -> None:
    """List episodes."""
    import diskreplay as dr
    from diskreplay_cli import browsing, output

    given["meta"] = {key: _json_or_text(text) for key, text in given["meta"].items()} or None
    conditions = {name: value for name, value in given.items() if value is not None}
    with dr.open(store, table=table, cache=0) as opened:
        found = browsing.episodes(opened, conditions, sort=sort, descending=descending, limit=limit)
    output.report(found, browsing.show_episodes, as_json=as_json)


@group.command()
@store_argument
@click.argument("episode", type=int)
@table_option
@limit_option
@click.option("--frames", type=click.Path(dir_okay=False), help="Write this .gif or .png.")
@click.option("--column", help="The image column for --frames. By default, the first.")
@json_option
def show(
    store: str,
    episode: int,
    table: str,
    limit: int,
    frames: str | None,
    column: str | None,
    as_json: bool,
) -> None:
    """Show the steps of the EPISODE with this id."""
    import diskreplay as dr
    from diskreplay.offline.scanning import find_episode
    from diskreplay_cli import steps

    with stopping.cleanly(), dr.open(store, table=table, cache=0) as opened:
        found = find_episode(opened, episode)
        if frames is not None:
            steps.write_frames(found, column, frames)
        (steps.print_json if as_json else steps.print_table)(found, limit)


@group.command()
@store_argument
@click.option("-o", "--output", "file", default="report.html", show_default=True)
@table_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write no page.")
def report(store: str, file: str, table: str, as_json: bool) -> None:
    """Write one HTML page with distributions, statistics, frames and warnings."""
    import diskreplay as dr
    from diskreplay_cli import output, report, report_page

    with stopping.cleanly(), dr.open(store, table=table, cache=0) as opened:
        found = report.facts(opened)
        output.report(found, lambda _: report_page.write(found, file), as_json=as_json)


@group.command()
@click.argument("store", required=False)
@click.option("--capacity", type=int, required=True, help="In steps.")
@click.option("--column", multiple=True, callback=pairs, help="Such as obs=uint8:84x84.")
@click.option("--cache", help='Such as "2GB".')
@click.option("--steps-per-second", type=float, help="By default, the STORE's measured rate.")
@click.option("--grace", type=float, metavar="SECONDS", help="As in open().  [default: 300]")
@table_option
@json_option
def estimate(
    store: str | None,
    capacity: int,
    column: dict[str, str],
    cache: str | None,
    table: str,
    as_json: bool,
    **writing: float | None,
) -> None:
    """Work out disk and RAM for a capacity, from a STORE or from columns."""
    from diskreplay_cli import estimating, output

    if (store is None) == (not column):
        raise click.UsageError("Give either a STORE or --column.")
    if store is None:
        found = estimating.of_shapes(column, capacity, cache, **writing)
    else:
        found = estimating.of_store(store, table, capacity, cache, **writing)
    output.report(found, estimating.show, as_json=as_json)


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text
