"""Encodes and decodes the files of an index and of its pages.

They are *sealed JSON*, as label files are: the one line `{"crc32":"<checksum>","content":<JSON>}`.
A file is not trusted, so decoding checks each value, and raises `CorruptionError` for a bad one.

An index lists all tables, and a commit changes few. So each table's state keeps its JSON, and only
the changed tables are encoded or decoded again.
"""

import json
import re
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from diskreplay.errors import NewerFormatError, StorageError, corruption
from diskreplay.storage import ancestry, features, fields, names
from diskreplay.storage.fields import MALFORMED, count, signed, text
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, LabelFile, LastCommit, Page, Segment, TableState, Tag
from diskreplay.storage.json_objects import compact_json, object_json, parse_object, parse_value
from diskreplay.storage.readable_backend import PAUSES_IF_DAMAGED, ReadableBackend
from diskreplay.storage.segment_file import SegmentFile

FORMAT = 1

_SEALED_JSON = re.compile(rb'\{"crc32":"([0-9a-f]{8})","content":(.*)\}\n', re.DOTALL)
# The keys in `TableState.cached_forms`. The text that a state was read from is never written again,
# since a file may hold more than was made of it, such as the name of an empty page.
_AS_READ, _AS_WRITTEN = "as read", "as written"


class _NewTable(NamedTuple):
    """A table's entry in an index file, parsed but not checked, and as it was written."""

    content: Any
    document: str


def seal(content: object) -> bytes:
    """Return `content` as sealed JSON."""
    return seal_json(compact_json(content))


def seal_json(document: str) -> bytes:
    """Like `seal`, for content that is JSON already."""
    body = document.encode()
    return b'{"crc32":"%08x","content":%s}\n' % (zlib.crc32(body), body)


def unseal(data: bytes) -> Any:
    """Return the content of sealed JSON. Raises ValueError if it is damaged or too large."""
    return json.loads(_sealed_body(data))


def _sealed_body(data: bytes) -> bytes:
    """Return the JSON within the seal, after checking it."""
    if len(data) > fields.LARGEST_JSON:
        raise ValueError(f"it is larger than {fields.LARGEST_JSON:,} bytes")
    match = _SEALED_JSON.fullmatch(data)
    if match is None or zlib.crc32(match[2]) != int(match[1], 16):
        raise ValueError("it fails its checksum")
    return match[2]


def encode(index: Index) -> bytes:
    """Return the bytes of the file for `index`. The files of its pages are written separately."""
    tables = object_json((name, _encoded_table(table)) for name, table in index.tables.items())
    content = {
        "format": FORMAT,
        "read_features": index.read_features,
        "write_features": index.write_features,
        "store_id": index.store_id,
        "id": index.id,
        "version": index.version,
        "tables": tables,
        "tags": {name: tag._asdict() for name, tag in index.tags.items()},
        "writers": index.writers,
        "pruned": index.pruned,
        "sweep": index.gc_version,
        "horizon": index.horizon,
        "batches": index.batches,
        "attributes": index.attributes,
        "counters": index.counters,
    }
    members = (
        (key, tables if key == "tables" else compact_json(value)) for key, value in content.items()
    )
    data = seal_json(object_json(members))
    if len(data) > fields.LARGEST_JSON or index.version > names.LARGEST_NUMBER:
        raise StorageError(
            f"Version {index.version:,} of the index would have {len(data):,} bytes, which is past "
            "the limits of the format. Nothing was committed. Go on in another store."
        )
    return data


def encode_page(segments: Sequence[Segment]) -> bytes:
    """Return the bytes of the file for a page with these segments."""
    return seal(list(map(_segment_json, segments)))


def read(backend: ReadableBackend, name: str) -> bytes:
    """Return the bytes of a file of sealed JSON. Raises FileNotFoundError.

    A file that seems cut short is read again. Of a file that is too large, only enough is read for
    `unseal` to refuse it.
    """
    data = backend.read(name, fields.LARGEST_JSON + 1)
    for pause in PAUSES_IF_DAMAGED:
        if data.endswith(b"\n") or len(data) > fields.LARGEST_JSON:
            break
        time.sleep(pause)
        backend.list(name.rpartition("/")[0])  # A listing renews a size that NFS has cached.
        data = backend.read(name, fields.LARGEST_JSON + 1)
    return data


def decode(
    backend: ReadableBackend, version: int, data: bytes, previous: Index | None = None
) -> Index:
    """Return the index in `data`, which was read from the index file of `version`.

    This reads the files of the index's pages, except for the pages that `previous` has too.
    """
    known_tables = previous.tables if previous else {}
    loaded_pages = {page.name: page for page in previous.pages() if page.name} if previous else {}
    page_names_seen: set[str] = set()

    def load_page(name: object) -> Page:
        if not isinstance(name, str) or not names.is_page(name) or name in page_names_seen:
            raise ValueError(f"{name!r:.80} is not the name of another page")
        page_names_seen.add(name)
        return loaded_pages.get(name) or _read_page(backend, name)

    def checked_table(table: TableState | _NewTable) -> TableState:
        if isinstance(table, TableState):
            for page in table.pages:
                if page.name:
                    load_page(page.name)
            return table
        state = _parse_table(table.content, load_page)
        state.cached_forms[_AS_READ] = table.document
        return state

    try:
        content = _parse_content(_sealed_body(data).decode(), known_tables)
        _refuse_unknown_format(backend.location, content)
        if content["version"] != version:
            raise ValueError(f"it says that it is version {content['version']!r:.40}")
        return Index(
            store_id=text(content["store_id"]),
            id=text(content["id"]),
            version=version,
            tables={name: checked_table(table) for name, table in content["tables"].items()},
            tags={
                name: Tag(
                    count(tag["version"], version),
                    text(tag["index_id"]),
                    tuple(map(text, tag.get("tables", ()))),
                )
                for name, tag in content["tags"].items()
            },
            writers={
                writer: LastCommit(*map(count, last_commit))
                for writer, last_commit in content["writers"].items()
            },
            pruned=count(content["pruned"], version),
            gc_version=count(content["sweep"], version),
            horizon=count(content["horizon"], version),
            batches=count(content["batches"], version),
            read_features=tuple(content["read_features"]),
            write_features=tuple(map(text, content["write_features"])),
            attributes={**content["attributes"]},
            counters={name: signed(value) for name, value in content["counters"].items()},
        )
    except MALFORMED as error:
        raise corruption(backend.location, names.index_file(version), problem_of(error)) from error


def load(backend: ReadableBackend, version: int, previous: Index | None = None) -> Index:
    """Read and decode the index file of `version`.

    The file may be a stalled writer's and not a commit. Only the floor tells; see log.py.
    """
    return decode(backend, version, read(backend, names.index_file(version)), previous)


def _read_page(backend: ReadableBackend, name: str) -> Page:
    try:
        return Page(tuple(map(_parse_segment, unseal(read(backend, name)))), name)
    except FileNotFoundError as error:
        raise corruption(backend.location, name, "the file is missing") from error
    except MALFORMED as error:
        raise corruption(backend.location, name, problem_of(error)) from error


def problem_of(error: Exception) -> str:
    """Return, for a message, what an exception in `MALFORMED` says is wrong with a file."""
    return str(error) if type(error) is ValueError else f"it is malformed ({error!r:.200})"


def _refuse_unknown_format(location: str, content: Mapping[str, Any]) -> None:
    """Raise `NewerFormatError` if this diskreplay cannot read the store."""
    if count(content["format"]) != FORMAT:
        raise NewerFormatError(
            f"{location} has format {content['format']}, and this diskreplay reads format "
            f"{FORMAT}. Upgrade diskreplay."
        )
    features.require_for_reading(location, map(text, content["read_features"]))


def _parse_content(body: str, known_tables: Mapping[str, TableState]) -> dict[str, Any]:
    """Parse an index's JSON. A table is the known state with the same JSON, or a `_NewTable`."""

    def parse_table(name: str, start: int) -> tuple[TableState | _NewTable, int]:
        if known := known_tables.get(name):
            for document in map(known.cached_forms.get, (_AS_WRITTEN, _AS_READ)):
                # A document is a whole JSON object, so no longer value begins with it.
                if document and body.startswith(document, start):
                    return known, start + len(document)
        table, stop = parse_value(body, start)
        return _NewTable(table, body[start:stop]), stop

    def parse_member(key: str, start: int) -> tuple[Any, int]:
        # Another format may have anything under this key, and is refused later.
        if key == "tables" and body.startswith("{", start):
            return parse_object(body, start, parse_table)
        return parse_value(body, start)

    content, stop = parse_object(body, 0, parse_member)
    if stop < len(body):
        raise ValueError("it goes on after its JSON")
    return content


def _encoded_table(table: TableState) -> str:
    if _AS_WRITTEN not in table.cached_forms:
        table.cached_forms[_AS_WRITTEN] = compact_json(_table_json(table))
    return table.cached_forms[_AS_WRITTEN]


def _table_json(table: TableState) -> dict[str, object]:
    entries: list[dict[str, object]] = []
    for page in table.pages:
        if page.name:
            entries.append({"page": page.name})
        else:
            entries.extend(map(_segment_json, page.segments))
    return {
        "schema": table.schema,
        "items": table.holds_items,
        "capacity": table.capacity,
        "live": table.live,
        "next_step_id": table.next_step_id,
        "next_episode_id": table.next_episode_id,
        "deleted": table.deleted.pairs(),
        "segments": entries,
        **({"labels": table.labels} if table.labels else {}),
        "reservations": table.reservations,
    }


def _segment_json(segment: Segment) -> dict[str, object]:
    return {
        "files": [
            {"name": name, "size": size, "crc32": crc, "header": header}
            for name, size, crc, *header in segment.files
        ],
        "steps": segment.steps,
        "slices": segment.slices,
        "raw_bytes": segment.raw_bytes,
        "data_bytes": segment.data_bytes,
        "cost": segment.cost,
        "episodes": IdRanges(segment.episodes).pairs(),
        "dead": segment.dead,
    }


def _parse_table(content: Mapping[str, Any], load_page: Callable[[object], Page]) -> TableState:
    pages: list[Page] = []
    inline: list[Segment] = []
    for entry in content["segments"]:
        if "page" in entry:
            pages += [Page(tuple(inline)), load_page(entry["page"])]
            inline.clear()
        else:
            inline.append(_parse_segment(entry))
    pages = [page for page in (*pages, Page(tuple(inline))) if page.segments]
    table = TableState(
        schema=content["schema"],
        holds_items=content["items"] is True,
        capacity=None if content["capacity"] is None else count(content["capacity"]),
        live=count(content["live"]),
        next_step_id=count(content["next_step_id"], fields.LARGEST_ID),
        next_episode_id=count(content["next_episode_id"], fields.LARGEST_ID),
        deleted=IdRanges.from_pairs(content["deleted"]),
        pages=tuple(pages),
        labels=tuple(LabelFile(name, count(size)) for name, size in content.get("labels", ())),
        reservations=ancestry.reservations_from_json(content.get("reservations", ())),
    )
    if not all(names.is_labels(file.name) for file in table.labels):
        raise ValueError("it lists labels under a name that they cannot have")
    if table.live > sum(page.kept for page in pages) or table.live != table.live_after(0):
        raise ValueError("it counts more live steps than there can be")
    for page in pages:
        if len(page.files) < sum(1 + len(segment.patches) for segment in page.segments):
            raise ValueError("it lists a segment twice")
    if pages and table.schema is None:
        raise ValueError("it lists segments for a table without a schema")
    return table


def _parse_segment_file(entry: Mapping[str, Any]) -> SegmentFile:
    if not names.is_segment(entry["name"]):
        raise ValueError(f"{entry['name']!r:.80} is not the name of a segment")
    file = SegmentFile(
        entry["name"], *map(count, (entry["size"], entry["crc32"], *entry["header"]))
    )
    if not file.header_start <= file.root_start < file.header_end <= file.size:
        raise ValueError(f"the header of {file.name} lies outside it")
    return file


def _parse_segment(content: Mapping[str, Any]) -> Segment:
    file, *patches = map(_parse_segment_file, content["files"])
    steps, cost = count(content["steps"], fields.MOST_STEPS), count(content["cost"])
    return Segment(
        file=file,
        steps=steps,
        slices=count(content["slices"]),
        raw_bytes=count(content["raw_bytes"]),
        data_bytes=count(content["data_bytes"]),
        cost=cost,
        episodes=IdRanges.from_pairs(content["episodes"]).bounds,
        dead=count(content["dead"], min(steps, cost)),
        patches=tuple(patches),
    )
