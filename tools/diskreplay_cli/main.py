"""The commands and their flags."""

import sys
from typing import Any

import click

BAD_INPUT = 2
FINDING = 1

store_argument = click.argument("store")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report the library's errors without a traceback."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            import diskreplay as dr
            from diskreplay_cli.output import printable

            if not isinstance(error, dr.DiskReplayError):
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
@click.argument("folder", required=False, type=click.Path(file_okay=False))
def demo(folder: str | None) -> None:
    """Record CartPole, and sample from it in other processes.

    The store is temporary, unless you give a new FOLDER for it.
    """
    from diskreplay_cli import demo

    demo.run(folder)
