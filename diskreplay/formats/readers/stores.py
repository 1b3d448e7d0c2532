"""Another store as the source of an import. Lossy frames come as they are, not encoded again."""

import itertools

from diskreplay.formats.assembler import Assembler
from diskreplay.offline import scanning
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Schema
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of


def read(root: Store, assembler: Assembler) -> None:
    """Copy the live episodes of all tables."""
    for name in root.tables:
        table, own = root.table(name), None if name == DEFAULT_TABLE else name
        handle_of(table).refuse_items()
        assembler.describe(table.environment, own)
        assembler.keep_attrs(table.attrs, own)
        schema = handle_of(table).schema
        listing = scanning.Listing(table, _as_packets(schema, assembler, own) if schema else [])
        for episode, finished, meta in zip(
            listing, listing.facts["finished"], listing.facts["meta"], strict=True
        ):
            blocks = itertools.starmap(episode.read, episode.block_bounds())
            assembler.copy(blocks, meta, table=own, finished=finished)
    assembler.note("Episodes and steps have new ids. Tags and saved priorities were not copied.")


def _as_packets(schema: Schema, assembler: Assembler, table: str | None) -> list[str]:
    """The lossy columns that the target stores alike."""
    writer = assembler.writer(table)
    chosen = schema.codecs_by_path(writer.codecs)
    offered = {p: c for p, c in schema.lossy.items() if chosen.get(p, c.options) == c.options}
    taken = writer.take_packets(offered)
    for path in schema.lossy.keys() - set(taken):
        name = shown_path(schema.columns[path].keys)
        assembler.note(f"The frames of {name!r} were decoded, since the target has another codec.")
    return taken
