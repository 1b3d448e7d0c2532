"""The commands and their flags."""

import sys
from typing import Any

import click

from diskreplay_cli import BAD_INPUT, FINDING

store_argument = click.argument("store")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would happen.")
table_option = click.option("--table", default="default", show_default=True, help="Its name.")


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
