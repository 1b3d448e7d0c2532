"""The commands that check and tidy a store."""

import sys
from typing import Any

import click

from diskreplay_cli import FINDING
from diskreplay_cli.commands.flags import dry_run_option, json_option, store_argument, table_option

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
@click.option("--apply", is_flag=True, help="Carry out the plan. Stop all writers first.")
@dry_run_option
@json_option
def repair(store: str, apply: bool, dry_run: bool, as_json: bool) -> None:
    """Plan how to rebuild a lost index, and to set damaged files aside."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    plan = dr.repair(store, apply=apply and not dry_run)
    output.report(plan, maintenance.show_repaired, as_json=as_json)
    sys.exit(FINDING if plan["needed"] and not plan["applied"] else 0)


@group.command()
@store_argument
@dry_run_option
@json_option
def compact(store: str, dry_run: bool, as_json: bool) -> None:
    """Merge small segments, and drop evicted and deleted steps from them."""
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
@dry_run_option
@json_option
def tag(store: str, name: str | None, delete: bool, dry_run: bool, as_json: bool) -> None:
    """Give the newest version a NAME, which keeps it; and list the tags."""
    from diskreplay_cli import maintenance, output

    if delete and name is None:
        raise click.UsageError("--delete needs the NAME of a tag.")
    found = maintenance.tag(store, name, delete=delete, dry_run=dry_run)
    output.report(found, maintenance.show_tags, as_json=as_json)


@group.command()
@store_argument
@click.argument("ids", nargs=-1, required=True, type=int)
@table_option
@dry_run_option
@json_option
def delete(store: str, ids: tuple[int, ...], table: str, dry_run: bool, as_json: bool) -> None:
    """Delete the episodes with these IDS: all, or none."""
    from diskreplay_cli import maintenance, output

    found = maintenance.delete(store, table, ids, dry_run=dry_run)
    output.report(found, maintenance.show_deleted, as_json=as_json)
