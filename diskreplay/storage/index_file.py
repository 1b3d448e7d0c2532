"""The index as JSON with a checksum."""

import itertools
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from diskreplay._options import listed
from diskreplay.errors import StorageError, corruption
from diskreplay.storage import names
from diskreplay.storage.fields import MALFORMED, count, signed, text
from diskreplay.storage.index import Index, LastCommit, Segment, TableState, Tag
from diskreplay.storage.ranges import IdRanges
from diskreplay.storage.segment import SegmentFile

FORMAT = 1

_ENVELOPE = re.compile(rb'\{"crc32":"([0-9a-f]{8})","content":(.*)\}\n', re.DOTALL)


def seal(content: object) -> bytes:
    """JSON that holds `content` and the checksum of its text."""
    body = json.dumps(content, separators=(",", ":")).encode()
    return b'{"crc32":"%08x","content":%s}\n' % (zlib.crc32(body), body)


def unseal(data: bytes) -> Any:
    """The content of sealed JSON. Raises ValueError on damage."""
    match = _ENVELOPE.fullmatch(data)
    if match is None or zlib.crc32(match[2]) != int(match[1], 16):
        raise ValueError("it fails its checksum")
    return json.loads(match[2])


def encode(index: Index) -> bytes:
    """The file for `index`."""
    return seal(
        {
            "format": FORMAT,
            "read_features": [],
            "write_features": index.write_features,
            "store_id": index.store_id,
            "id": index.id,
            "version": index.version,
            "tables": {name: _table_json(table) for name, table in index.tables.items()},
            "tags": {name: tag._asdict() for name, tag in index.tags.items()},
            "writers": index.writers,
            "pruned": index.pruned,
            "attributes": index.attributes,
            "counters": index.counters,
        }
    )


def decode(location: str, version: int, data: bytes) -> Index:
    """The index in the file for `version`."""
    try:
        content = unseal(data)
        _refuse_unknown_format(location, content)
        if content["version"] != version:
            raise ValueError(f"it says that it is version {content['version']!r:.40}")
        return Index(
            store_id=text(content["store_id"]),
            id=text(content["id"]),
            version=version,
            tables={name: _table(table) for name, table in content["tables"].items()},
            tags={
                name: Tag(count(tag["version"]), text(tag["index_id"]))
                for name, tag in content["tags"].items()
            },
            writers={
                writer: LastCommit(*map(count, last)) for writer, last in content["writers"].items()
            },
            pruned=count(content["pruned"]),
            write_features=tuple(map(text, content["write_features"])),
            attributes={**content["attributes"]},
            counters={name: signed(value) for name, value in content["counters"].items()},
        )
    except MALFORMED as error:
        problem = str(error) if type(error) is ValueError else f"it is malformed ({error!r})"
        raise corruption(location, names.index_file(version), problem) from error


def _refuse_unknown_format(location: str, content: Mapping[str, Any]) -> None:
    if count(content["format"]) != FORMAT:
        raise StorageError(
            f"{location} has format {content['format']}, and this diskreplay reads format "
            f"{FORMAT}. Upgrade diskreplay."
        )
    if features := list(map(text, content["read_features"])):
        raise StorageError(
            f"Reading {location} needs features that this diskreplay lacks: {listed(features)}. "
            "Upgrade diskreplay."
        )


def _table_json(table: TableState) -> dict[str, object]:
    bounds = table.deleted.bounds
    return {
        "schema": table.schema,
        "items": table.holds_items,
        "capacity": table.capacity,
        "live": table.live,
        "next_step_id": table.next_step_id,
        "next_episode_id": table.next_episode_id,
        "deleted": list(zip(bounds[::2], bounds[1::2], strict=True)),
        "segments": list(map(_segment_json, table.segments)),
    }


def _segment_json(segment: Segment) -> dict[str, object]:
    name, size, *header = segment.file
    return {
        "files": [{"name": name, "size": size, "header": header}],
        "steps": segment.steps,
        "slices": segment.slices,
        "raw_bytes": segment.raw_bytes,
        "data_bytes": segment.data_bytes,
        "cost": segment.cost,
        "dead": segment.dead,
    }


def _table(content: Mapping[str, Any]) -> TableState:
    bounds = tuple(count(bound) for start, stop in content["deleted"] for bound in (start, stop))
    table = TableState(
        schema=content["schema"],
        holds_items=content["items"] is True,
        capacity=None if content["capacity"] is None else count(content["capacity"]),
        live=count(content["live"]),
        next_step_id=count(content["next_step_id"]),
        next_episode_id=count(content["next_episode_id"]),
        deleted=IdRanges(bounds),
        segments=tuple(map(_segment, content["segments"])),
    )
    if any(low >= high for low, high in itertools.pairwise(bounds)):
        raise ValueError("its deleted episodes are out of order")
    if table.live > sum(s.kept for s in table.segments) or table.live != table.live_after(0):
        raise ValueError("it counts more live steps than there can be")
    if len({segment.file.name for segment in table.segments}) < len(table.segments):
        raise ValueError("it lists a segment twice")
    if table.segments and table.schema is None:
        raise ValueError("it lists segments for a table without a schema")
    return table


def _segment(content: Mapping[str, Any]) -> Segment:
    (entry,) = content["files"]
    if not names.is_segment(entry["name"]):
        raise ValueError(f"{entry['name']!r:.80} is not the name of a segment")
    file = SegmentFile(entry["name"], count(entry["size"]), *map(count, entry["header"]))
    if not file.header_start <= file.root_start < file.header_end <= file.size:
        raise ValueError(f"the header of {file.name} lies outside it")
    steps = count(content["steps"])
    return Segment(
        file,
        steps,
        count(content["slices"]),
        count(content["raw_bytes"]),
        count(content["data_bytes"]),
        count(content["cost"]),
        count(content["dead"], min(steps, content["cost"])),
    )
