"""The commands and their flags."""

import contextlib
import json
import sys
from typing import Any

import click

from diskreplay_cli import BAD_INPUT, FINDING

store_argument = click.argument("store")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would happen.")
table_option = click.option("--table", default="default", show_default=True, help="Its name.")
limit_option = click.option(
    "--limit", type=click.IntRange(0), default=20, show_default=True, help="Most rows; 0 is all."
)


def _pairs(_context: click.Context, _option: click.Parameter, given: list[str]) -> dict[str, str]:
    if bad := [each for each in given if "=" not in each]:
        raise click.BadParameter(f"expected NAME=VALUE, got {bad[0]!r}.")
    return dict(each.split("=", 1) for each in given)


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report the library's errors without a traceback."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            import diskreplay as dr
            from diskreplay_cli.output import printable

            # Click ends quietly on a closed pipe.
            if not isinstance(error, dr.DiskReplayError | OSError) or isinstance(
                error, BrokenPipeError
            ):
                raise
            click.echo(f"Error: {printable(error)}", err=True)
            sys.exit(FINDING if isinstance(error, dr.CorruptionError) else BAD_INPUT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="diskreplay")
def main() -> None:
    """An on-disk experience store for reinforcement learning.

    The exit status is 0 for success, 1 for a finding such as damage, and 2 for bad usage or input.
    """


@main.command()
@store_argument
@json_option
def info(store: str, as_json: bool) -> None:
    """Show a store's tables, columns and sizes."""
    from diskreplay_cli import info, output

    output.report(info.facts(store), info.show, as_json=as_json)


@main.command()
@store_argument
@table_option
@click.option("--sort", type=click.Choice(["id", "return", "length"]), default="id")
@click.option("--descending", is_flag=True, help="The largest first.")
@click.option("--min-return", type=float)
@click.option("--max-return", type=float)
@click.option("--min-length", type=int)
@click.option("--max-length", type=int)
@click.option("--meta", multiple=True, callback=_pairs, metavar="KEY=VALUE", help="JSON, or text.")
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


@main.command()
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
    from diskreplay_cli import browsing, output

    with dr.open(store, table=table, cache=0) as opened:
        columns = browsing.leaves(opened.episode(episode))
    if frames is not None:
        browsing.write_frames(columns, column, frames)
    found = browsing.steps(columns, limit) if as_json else {}
    output.report(found, lambda _: browsing.show_steps(columns, limit), as_json=as_json)


@main.command()
@store_argument
@click.option("-o", "--output", "file", default="report.html", show_default=True)
@table_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and write no page.")
def report(store: str, file: str, table: str, as_json: bool) -> None:
    """Write one HTML page with distributions, statistics, frames and warnings."""
    import diskreplay as dr
    from diskreplay_cli import output, report, report_page

    with dr.open(store, table=table, cache="256MB") as opened:
        found = report.facts(opened)
    output.report(found, lambda _: report_page.write(found, file), as_json=as_json)


@main.command()
@click.argument("store", required=False)
@click.option("--capacity", type=int, required=True, help="In steps.")
@click.option("--column", multiple=True, callback=_pairs, help="Such as obs=uint8:84x84.")
@click.option("--cache", help='Such as "2GB".')
@table_option
@json_option
def estimate(
    store: str | None,
    capacity: int,
    column: dict[str, str],
    cache: str | None,
    table: str,
    as_json: bool,
) -> None:
    """Work out disk and RAM for a capacity, from a STORE or from columns."""
    from diskreplay_cli import estimating, output

    if (store is None) == (not column):
        raise click.UsageError("Give either a STORE or --column.")
    if store is None:
        found = estimating.of_shapes(column, capacity, cache)
    else:
        found = estimating.of_store(store, table, capacity, cache)
    output.report(found, estimating.show, as_json=as_json)


@main.command("import")
@click.argument("source")
@store_argument
@click.option("--format", help="By default it is detected.")
@click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=_pairs,
    metavar="ROLE=COLUMN,...",
    help="For logs, such as obs=x,y or episode=run.",
)
@click.option("--again", is_flag=True, help="Even if it was imported before.")
@table_option
@json_option
def import_(
    source: str, store: str, mapping: dict[str, str], as_json: bool, **options: Any
) -> None:
    """Add a dataset or another store to a STORE: all of it, or nothing."""
    from diskreplay.formats import import_dataset
    from diskreplay_cli import converting, output

    roles = {role: text.split(",") if "," in text else text for role, text in mapping.items()}
    with converting.progress("Importing") as progress:
        found = import_dataset(source, store, mapping=roles, progress=progress, **options)
    output.report(found, converting.show_imported, as_json=as_json)


@main.command()
@store_argument
@click.argument("target")
@click.option("--format", help="minari, d4rl, zarr, npz or parquet. By default, by the suffix.")
@table_option
@json_option
def export(store: str, target: str, as_json: bool, **options: Any) -> None:
    """Write a table to a new file or folder."""
    from diskreplay.formats import export_dataset
    from diskreplay_cli import converting, output

    with converting.progress("Exporting") as progress:
        found = export_dataset(store, target, progress=progress, **options)
    output.report(found, converting.show_exported, as_json=as_json)


@main.command()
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


@main.command()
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


@main.command()
@store_argument
@dry_run_option
@json_option
def compact(store: str, dry_run: bool, as_json: bool) -> None:
    """Merge small segments, and drop evicted and deleted steps from them."""
    import diskreplay as dr
    from diskreplay_cli import maintenance, output

    found = dr.compact(store, dry_run=dry_run) | {"dry_run": dry_run}
    output.report(found, maintenance.show_compacted, as_json=as_json)


@main.command()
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


@main.command()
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


@main.command()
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


@main.command(context_settings={"allow_extra_args": True})
@click.option(
    "--yaml-dir",
    required=True,
    type=click.Path(exists=True),
    help="An experiment file, or a folder of them.",
)
@click.option(
    "--to-check",
    multiple=True,
    metavar="NAME...",
    help="Some of env, policy, model, rollout_worker and buffer. By default, all but model.",
)
@click.option(
    "--framework",
    type=click.Choice(["jax", "tf2", "tf", "tfe", "torch"]),
    help="Put this into each config.",
)
@click.option("--local-mode", is_flag=True, help="Run in this process, as for a debugger.")
@click.option("--repeats", type=click.IntRange(2), help="Runs in the first trial of each check.")
@click.pass_context
def leaks(
    context: click.Context,
    yaml_dir: str,
    to_check: tuple[str, ...],
    framework: str | None,
    local_mode: bool,
    repeats: int | None,
) -> None:
    """Check experiments for leaks, and stop at the first that has one.

    A file holds {name: {run, env, config}}. `run` is "module:factory", which is imported and called
    with the config, or one of the workloads "store" and "rllib".
    """
    from diskreplay_cli import leaks

    if context.args and not to_check:
        raise click.UsageError(f"Got unexpected extra argument ({context.args[0]})")
    options = leaks.Options([*to_check, *context.args], framework, local_mode, repeats)
    sys.exit(leaks.run(yaml_dir, options))


@main.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False))
def demo(folder: str | None) -> None:
    """Record CartPole, and sample from it in other processes.

    The store is temporary, unless you give a new FOLDER for it.
    """
    from diskreplay_cli import demo

    demo.run(folder)
