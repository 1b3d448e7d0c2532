"""The entry point, which joins the commands and reports their errors."""

import io
import sys
from typing import Any

import click

from diskreplay_cli import BAD_INPUT, FINDING
from diskreplay_cli.commands import looking, transfers, trials, upkeep


class _Commands(click.CommandCollection):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """Spell out the characters that the locale lacks, as standard error does."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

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


@click.group(
    cls=_Commands,
    sources=[looking.group, transfers.group, upkeep.group, trials.group],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="diskreplay")
def main() -> None:
    """An on-disk experience store for reinforcement learning.

    The exit status is 0 for success, 1 for a finding such as damage, and 2 for bad usage or input.
    """
