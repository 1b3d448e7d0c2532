"""Another store as the source of an import. Lossy frames come as they are, not encoded again."""

import numpy as np

from diskreplay._util import nested
from diskreplay.formats import blocks
from diskreplay.formats.assembler import Assembler
from diskreplay.offline import scanning
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import NEXT_OBS, Schema
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of


def read(root: Store, assembler: Assembler) -> None:
    """Copy the live episodes of all tables."""
    for name in root.tables:
        table, own = root.table(name), None if name == DEFAULT_TABLE else name
        handle_of(table).refuse_items()
        assembler.describe(table.environment, own)
        assembler.keep_attrs(table.attrs, own)
        if (schema := handle_of(table).schema) is not None:
            _copy(table, schema, own, assembler)
    assembler.note("Episodes and steps have new ids. Tags and saved priorities were not copied.")


def _copy(source: Store, schema: Schema, table: str | None, assembler: Assembler) -> None:
    listing, packets = scanning.Listing(source), _as_packets(schema, assembler, table)
    needs_next_obs = listing.facts["has_final_obs"] | listing.has_discontinuity()
    names = [*schema.tree, NEXT_OBS] if schema.obs and needs_next_obs.any() else list(schema.tree)
    for spans, block, is_next_obs_known in listing.blocks(names, packets):
        facts = {key: column[spans.numbers] for key, column in listing.facts.items()}
        is_last = facts["finished"] & (spans.stops == facts["length"])
        # Packets are taken an episode at a time.
        is_alone = ~is_last | (spans.starts > 0) | bool(packets)
        edges = np.append(0, (spans.stops - spans.starts).cumsum())
        for first, last in blocks.pieces(is_alone | np.roll(is_alone, -1)):
            rows, run = nested.rows_of(block, slice(edges[first], edges[last])), slice(first, last)
            if not is_alone[first]:
                stops = edges[1:][run] - edges[first]
                metas = facts["meta"][run].tolist()
                assembler.copy_many(table, rows, stops, metas, facts["has_final_obs"][run])
                continue
            if not needs_next_obs[spans.numbers[first]]:
                rows.pop(NEXT_OBS, None)
            key, meta = facts["id"].item(first), facts["meta"][first]
            is_known = is_next_obs_known.item(edges[last] - 1)
            assembler.copy(
                table, key, rows, meta, is_last=is_last.item(first), is_last_next_obs_known=is_known
            )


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
