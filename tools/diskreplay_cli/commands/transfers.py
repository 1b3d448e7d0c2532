"""The commands that bring data in and take it out."""

from typing import Any

import click

from diskreplay_cli import stopping
from diskreplay_cli.commands.flags import (
    codecs_by_column,
    json_option,
    pairs,
    store_argument,
    table_option,
)

group = click.Group()


@group.command("import")
@click.argument("source")
@store_argument
@click.option("--format", help="By default it is detected.")
@click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=pairs,
    metavar="ROLE=COLUMN,...",
    help="Which of the source's names is what, such as obs=x,y or episode=run.",
)
@click.option(
    "--drop", multiple=True, metavar="NAME,...", help="Leave out these names or patterns."
)
@click.option("--axes", help='What the first axes count: "time", "episode,time" or "time,env".')
@click.option(
    "--max-episode-steps", type=int, help="For flat arrays: also cut after so many steps."
)
@click.option("--ignore-terminals", is_flag=True, help="For flat arrays: terminals cut no episode.")
@click.option("--keep-last-row", is_flag=True, help="For RLDS: the row with is_last is a step.")
@click.option(
    "--codec",
    "codecs",
    multiple=True,
    callback=codecs_by_column,
    metavar="COLUMN=video|jpeg|lossless",
    help="How to store a column of frames, such as obs/wrist=video.",
)
@click.option("--again", is_flag=True, help="Even if it was imported before.")
@table_option
@json_option
def import_(
    source: str, store: str, mapping: dict[str, str], drop: list[str], as_json: bool, **options: Any
) -> None:
    """Add a dataset or another store to a STORE: all of it, or nothing."""
    from diskreplay.formats import import_dataset
    from diskreplay_cli import converting, output

    options["drop"] = [name for names in drop for name in names.split(",")]
    with stopping.cleanly(), converting.progress("Importing") as progress:
        found = import_dataset(source, store, mapping=mapping, progress=progress, **options)
    output.report(found, converting.show_imported, as_json=as_json)


@group.command()
@store_argument
@click.argument("target")
@click.option("--format", help="minari, lerobot, d4rl, zarr, npz or parquet; or by the suffix.")
@table_option
@json_option
def export(store: str, target: str, as_json: bool, **options: Any) -> None:
    """Write a table to a new file or folder."""
    from diskreplay.formats import export_dataset
    from diskreplay_cli import converting, output

    with stopping.cleanly(), converting.progress("Exporting") as progress:
        found = export_dataset(store, target, progress=progress, **options)
    output.report(found, converting.show_exported, as_json=as_json)
