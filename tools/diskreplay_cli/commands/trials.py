"""The commands that run workloads of their own."""

import sys

import click

group = click.Group()


@group.command(context_settings={"allow_extra_args": True})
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


@group.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False))
def demo(folder: str | None) -> None:
    """Record CartPole, and sample from it in other processes.

    The store is temporary, unless you give a new FOLDER for it.
    """
    from diskreplay_cli import demo

    demo.run(folder)
