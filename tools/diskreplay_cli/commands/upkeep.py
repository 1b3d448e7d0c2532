"""The commands that check, tidy and change a store."""

import sys
from typing import Any

import click

from diskreplay_cli import FINDING
from diskreplay_cli.commands.flags import (
    dry_run_option,
    filter_options,
    json_option,
    store_argument,
    table_option,
    unambiguous_pairs,
)

group = click.Group()


@group.command()
@store_argument
@click.option("--quick", is_flag=True, help="Only that the files are there, at their sizes.")
@click.option("--deep", is_flag=True, help="Also against stock zarr.")
@json_option
def verify(store: str, quick: bool, deep: bool, as_json: bool) -> None:
    """Check every chunk, and name each damaged file and the episodes that it costs."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    found = dr.verify(store, quick=quick, deep=deep)
    output.report(found, maintenance.show_verified, as_json=as_json)
    sys.exit(0 if found["ok"] else FINDING)


@group.command()
@store_argument
@click.option("--apply", is_flag=True, help="Carry out the plan.")
@click.option("--guess", is_flag=True, help="Even if what was deleted or undone may come back.")
@dry_run_option
@json_option
def repair(store: str, apply: bool, guess: bool, dry_run: bool, as_json: bool) -> None:
    """Plan how to rebuild a lost index, and to set damaged files aside."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    plan = dr.repair(store, apply=apply and not dry_run, guess=guess)
    output.report(plan, maintenance.show_repaired, as_json=as_json)
    sys.exit(FINDING if plan["needed"] and not plan["applied"] else 0)


@group.command()
@store_argument
@dry_run_option
@json_option
def compact(store: str, dry_run: bool, as_json: bool) -> None:
    """Merge small segments, and drop all that was evicted, deleted or replaced."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    found = dr.compact(store, dry_run=dry_run) | {"dry_run": dry_run}
    output.report(found, maintenance.show_compacted, as_json=as_json)


@group.command()
@store_argument
@click.option(
    "--grace",
    type=float,
    metavar="SECONDS",
    help="Keep what was needed this recently.  [default: 300]",
)
@dry_run_option
@json_option
def gc(store: str, grace: float | None, dry_run: bool, as_json: bool) -> None:
    """Delete the files that neither the newest version nor a tag needs."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    options: Any = {} if grace is None else {"grace": grace}
    found = dr.gc(store, dry_run=dry_run, **options) | {"dry_run": dry_run}
    output.report(found, maintenance.show_collected, as_json=as_json)


@group.command()
@store_argument
@click.argument("name", required=False)
@click.option("--delete", is_flag=True, help="Remove the tag, so that its files can be collected.")
@click.option("--replace", is_flag=True, help="Move the tag, if it is there.")
@dry_run_option
@json_option
def tag(
    store: str, name: str | None, delete: bool, replace: bool, dry_run: bool, as_json: bool
) -> None:
    """Give the newest version a NAME, which keeps it; and list the tags."""
    from diskreplay_cli import curating, output

    if delete and name is None:
        raise click.UsageError("--delete needs the NAME of a tag.")
    found = curating.tag(store, name, delete=delete, replace=replace, dry_run=dry_run)
    output.report(found, curating.show_tags, as_json=as_json)


@group.command()
@store_argument
@click.argument("ids", nargs=-1, required=True, type=int)
@table_option
@dry_run_option
@json_option
def delete(store: str, ids: tuple[int, ...], table: str, dry_run: bool, as_json: bool) -> None:
    """Delete the episodes with these IDS: all, or none."""
    from diskreplay_cli import curating, output

    found = curating.delete(store, table, ids, dry_run=dry_run)
    output.report(found, curating.show_deleted, as_json=as_json)


@group.command()
@store_argument
@click.argument("ids", nargs=-1, type=int)
@click.option(
    "--set",
    "entries",
    multiple=True,
    required=True,
    callback=unambiguous_pairs,
    metavar="KEY=VALUE",
    help="JSON, or text.",
)
@filter_options
@click.option("--all", "is_for_all", is_flag=True, help="Every episode.")
@table_option
@dry_run_option
@json_option
def label(store: str, table: str, is_for_all: bool, as_json: bool, **options: Any) -> None:
    """Merge entries into the meta of episodes, chosen by their IDS or by conditions."""
    from diskreplay_cli import curating, output

    if is_for_all == bool(options["ids"] or options["conditions"]):
        raise click.UsageError("Choose episodes by IDS or by conditions; or else give --all.")
    output.report(curating.label(store, table, **options), curating.show_labelled, as_json=as_json)


@group.command()
@store_argument
@click.argument("tag")
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="NAME",
    help="Take this table back.  [default: those that the tag was made for]",
)
@dry_run_option
@json_option
def restore(store: str, tag: str, tables: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Make tables hold what they held at a TAG. The tag before-restore undoes it."""
    from diskreplay_cli import curating, output

    found = curating.restore(store, tag, tables, dry_run=dry_run)
    output.report(found, curating.show_restored, as_json=as_json)
