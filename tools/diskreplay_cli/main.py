"""The entry point, which joins the commands and reports their errors."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import click

from diskreplay_cli import BAD_INPUT, FINDING, INTERNAL_ERROR, INTERRUPTED, PIPE_CLOSED
from diskreplay_cli.commands import looking, transfers, trials, upkeep


class _Commands(click.CommandCollection):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """Spell out the characters that the locale lacks, as standard error does."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        """Parse the command line, which Ctrl-C may cut short too."""
        with _exit_statuses():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command."""
        with _exit_statuses():
            return super().invoke(ctx)


@contextlib.contextmanager
def _exit_statuses() -> Iterator[None]:
    """Click and Python would exit with 1 for all of these, and that is the status for damage."""
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # Or else Python fails again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(PIPE_CLOSED)
    except Exception as error:
        import diskreplay as dr
        from diskreplay_cli.output import printable

        if not isinstance(error, dr.DiskReplayError | OSError | MemoryError):
            traceback.print_exc()
            sys.exit(INTERNAL_ERROR)
        click.echo(f"Error: {printable(error) or 'Out of memory.'}", err=True)
        sys.exit(FINDING if isinstance(error, dr.CorruptionError) else BAD_INPUT)


@click.group(
    cls=_Commands,
    sources=[looking.group, transfers.group, upkeep.group, trials.group],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="diskreplay")
def main() -> None:
    """An on-disk experience store for reinforcement learning.

    The exit status is 0 for success, 1 for a finding such as damage, 2 for bad usage or input, and
    130 after Ctrl-C.
    """
