"""The commands that bring data in and take it out."""

from typing import Any

import click

from diskreplay_cli import stopping
from diskreplay_cli.commands.flags import (
    codecs_by_column,
    filter_options,
    ids,
    json_option,
    names,
    pairs,
    store_argument,
    table_option,
    version_option,
)

group = click.Group()
ids_option = click.option(
    "--ids", multiple=True, callback=ids, metavar="ID,...", help="Only these episodes."
)
codec_option = click.option(
    "--codec",
    "codecs",
    multiple=True,
    callback=codecs_by_column,
    metavar="COLUMN=video|jpeg|lossless",
    help="How to store a column of frames, such as obs/wrist=video.",
)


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
    "--drop",
    multiple=True,
    callback=names,
    metavar="NAME,...",
    help="Leave out these names or patterns.",
)
@click.option("--encoding", help="Of CSV or JSON that is not UTF-8, such as cp1252.")
@click.option("--decimal", help='The decimal mark of CSV: "." or ",".')
@click.option("--axes", help='What the first axes count: "time", "episode,time" or "time,env".')
@click.option("--gaps", help='Where rows may not follow each other: "split" or "join".')
@click.option(
    "--max-episode-steps",
    type=int,
    help="The time limit: for arrays, and where one flag such as `done` marks every end.",
)
@click.option(
    "--ignore-terminals/--no-ignore-terminals",
    default=None,
    help="For flat arrays: whether rows that repeat a terminal are left out.",
)
@click.option(
    "--keep-last-row/--no-keep-last-row",
    default=None,
    help="For RLDS: whether the row with is_last is a step.",
)
@codec_option
@click.option("--again", is_flag=True, help="Even if it, or a part, was imported before.")
@click.option("--evict", is_flag=True, help="Let a full table drop its oldest steps.")
@click.option("--ignore-attrs", is_flag=True, help="Even if its attrs contradict the table's.")
@table_option
@json_option
def import_(
    source: str, store: str, mapping: dict[str, str], as_json: bool, **options: Any
) -> None:
    """Add a dataset or another store to a STORE: all of it, or nothing."""
    from diskreplay.formats import import_dataset
    from diskreplay_cli import converting, output

    with stopping.cleanly(), converting.progress("Importing") as progress:
        found = import_dataset(source, store, mapping=mapping, progress=progress, **options)
    output.report(found, converting.show_imported, as_json=as_json)


@group.command()
@store_argument
@click.argument("target")
@click.option("--format", help="minari, lerobot, d4rl, zarr, npz or parquet; or by the suffix.")
@table_option
@ids_option
@filter_options
@version_option
@click.option(
    "--repeat-final-obs",
    is_flag=True,
    help="For Minari: repeat the last observation where the final one is unknown.",
)
@json_option
def export(
    store: str,
    target: str,
    format: str | None,
    table: str,
    repeat_final_obs: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Write a table, or some of its episodes, to a new file or folder."""
    from diskreplay.formats import export_dataset
    from diskreplay_cli import converting, output

    with stopping.cleanly(), converting.progress("Exporting") as progress:
        options = converting.chosen(store, table, **choice)
        found = export_dataset(
            store,
            target,
            format=format,
            table=table,
            repeat_final_obs=repeat_final_obs,
            progress=progress,
            **options,
        )
    output.report(found, converting.show_exported, as_json=as_json)


@group.command()
@store_argument
@click.argument("target")
@click.option("--table", help='Copy only this one. Without it, the choices are for "default".')
@ids_option
@filter_options
@click.option(
    "--columns",
    multiple=True,
    callback=names,
    metavar="NAME,...",
    help="Copy only these, and terminateds.",
)
@codec_option
@version_option
@json_option
def copy(
    store: str,
    target: str,
    table: str | None,
    columns: list[str],
    codecs: dict[str, Any],
    as_json: bool,
    **choice: Any,
) -> None:
    """Write a new store with the same ids: all of a STORE, or some episodes and columns."""
    import diskreplay as dr
    from diskreplay_cli import converting, output

    with stopping.cleanly(), converting.progress("Copying") as progress:
        options = converting.chosen(store, table or "default", **choice)
        options |= {"table": table, "columns": columns or None, "codecs": codecs}
        found = dr.copy(store, target, progress=progress, **options)
    output.report(found, converting.show_copied, as_json=as_json)
