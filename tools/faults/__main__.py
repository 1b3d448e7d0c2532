"""`python -m faults`: each run raises if it finds a fault, and otherwise prints its counts."""

import tempfile
from pathlib import Path

import click

from faults import changes, damage, hosts, injection, kills, rules

folder_option = click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=tempfile.gettempdir(),
    help="On the file system to test.",
)


@click.group()
def main() -> None:
    """Try to make a store lose, repeat or garble a step."""


@main.command("inject")
@folder_option
def inject_command(folder: Path) -> None:
    """A crash, a power loss and errors at every system call."""
    for scenario in (injection.SCENARIO, changes.SCENARIO):
        click.echo(injection.run(folder, scenario))


@main.command("kill")
@click.argument("paths", nargs=-1)
@click.option("--count", default=1000, show_default=True)
def kill_command(paths: tuple[str, ...], count: int) -> None:
    """SIGKILLs of 8 writers. PATHS are one new store, through each mount, or its URL."""
    with tempfile.TemporaryDirectory() as folder:
        click.echo(kills.run(paths or [folder], count))


@main.command("kill-changes")
@click.option("--count", default=500, show_default=True)
def kill_changes_command(count: int) -> None:
    """SIGKILLs of a process that adds columns, labels and restores."""
    with tempfile.TemporaryDirectory() as folder:
        click.echo(changes.run_kills(folder, count))


@main.command("damage")
@folder_option
@click.option("--count", default=10_000, show_default=True)
def damage_command(folder: Path, count: int) -> None:
    """Random flips, truncations and removals."""
    click.echo(damage.run(folder, count))


@main.command("hosts")
@click.argument("mounts", nargs=2, type=click.Path(exists=True, file_okay=False, path_type=Path))
def hosts_command(mounts: tuple[Path, Path]) -> None:
    """Stale listings and remembered misses. MOUNTS are one empty folder, through two mounts."""
    click.echo(hosts.run(*(mount.resolve() for mount in mounts)))


@main.command("rules")
def rules_command() -> None:
    """Remove each guard of the protocol, and see its test fail."""
    click.echo(rules.run())


main()
