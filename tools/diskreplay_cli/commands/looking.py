"""The commands that only read a store."""

from typing import Any

import click

from diskreplay_cli import stopping
from diskreplay_cli.commands.flags import (
    filter_options,
    json_option,
    limit_option,
    pairs,
    store_argument,
    table_option,
    version_option,
)

group = click.Group()


@group.command()
@store_argument
@version_option
@json_option
def info(store: str, version: str | None, as_json: bool) -> None:
    """Show a store's tables, columns and sizes."""
    from diskreplay_cli import browsing, info, output

    with browsing.opened(store, "default", version) as opened:
        output.report(info.facts(opened), info.show, as_json=as_json)


@group.command()
@store_argument
@table_option
@click.option("--sort", type=click.Choice(["id", "return", "length"]), default="id")
@click.option("--descending", is_flag=True, help="The largest first.")
@filter_options
@limit_option
@version_option
@json_option
def episodes(store: str, table: str, version: str | None, as_json: bool, **options: Any) -> None:
    """List episodes."""
    from diskreplay_cli import browsing, output

    with browsing.opened(store, table, version) as opened:
        found = browsing.episodes(opened, **options)
    output.report(found, browsing.show_episodes, as_json=as_json)


@group.command()
@store_argument
@click.argument("episode", type=int)
@table_option
@limit_option
@click.option("--frames", type=click.Path(dir_okay=False), help="Write this .gif or .png.")
@click.option("--column", help="The image column for --frames. By default, the first.")
@click.option("-o", "--output", "file", help="Write an HTML page that plays it, and print no step.")
@version_option
@json_option
def show(
    store: str,
    episode: int,
    table: str,
    limit: int,
    frames: str | None,
    column: str | None,
    file: str | None,
    version: str | None,
    as_json: bool,
) -> None:
    """Show the steps of the EPISODE with this id."""
    from diskreplay.offline.scanning import find_episode
    from diskreplay_cli import browsing, output_files, steps
    from diskreplay_cli.pages import episode as page

    if file is not None and as_json:
        raise click.UsageError("Give either --output or --json.")
    for target in filter(None, (file, frames)):
        output_files.check_target(target)
    if frames is not None and frames == file:
        raise click.UsageError("--frames and --output need two different files.")
    with stopping.cleanly(), browsing.opened(store, table, version) as opened:
        found = find_episode(opened, episode)
        if frames is not None:
            steps.write_frames(found, column, frames)
        if file is not None:
            page.write(found, file)
        else:
            (steps.print_json if as_json else steps.print_table)(found, limit)


@group.command()
@store_argument
@click.option("-o", "--output", "file", default="report.html", show_default=True)
@table_option
@version_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write no page.")
def report(store: str, file: str, table: str, version: str | None, as_json: bool) -> None:
    """Write one HTML page with distributions, statistics, episodes, frames and warnings."""
    from diskreplay_cli import browsing, output, output_files, report
    from diskreplay_cli.pages import report as page

    if not as_json:
        output_files.check_target(file)
    with stopping.cleanly(), browsing.opened(store, table, version) as opened:
        found = report.facts(opened)
        output.report(found, lambda _: page.write(found, file), as_json=as_json)


@group.command()
@click.argument("store", required=False)
@click.option("--capacity", type=int, required=True, help="In steps.")
@click.option("--column", multiple=True, callback=pairs, help="Such as obs=uint8:84x84.")
@click.option("--cache", help='Such as "2GB".')
@click.option("--steps-per-second", type=float, help="By default, the STORE's measured rate.")
@click.option("--grace", type=float, metavar="SECONDS", help="As in open().  [default: 300]")
@table_option
@version_option
@json_option
def estimate(
    store: str | None,
    capacity: int,
    column: dict[str, str],
    cache: str | None,
    table: str,
    version: str | None,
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
        found = estimating.of_store(store, table, version, capacity, cache, **writing)
    output.report(found, estimating.show, as_json=as_json)
