"""What a store's files say of themselves, and which belong together, once its index is lost."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, NewerFormatError
from diskreplay.maintenance.survey import Damage
from diskreplay.segment import archive, encoding, patches
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema
from diskreplay.storage import features, fields, index_file, labels
from diskreplay.storage.index import LabelFile, Segment
from diskreplay.storage.readable_backend import ReadableBackend


class Flush(NamedTuple):
    """The commit that a flush wrote a segment for, and how many segments that commit has."""

    writer: str
    number: int
    segments: int


class Described(NamedTuple):
    """A segment or a patch, by its own account. `skipped` is as a patch's header has it."""

    entry: Segment
    header: SegmentHeader
    schema: Schema
    order: tuple[int, ...]
    episode_ids: Array
    highest_id: int
    skipped: Array
    flush: Flush | None = None

    @property
    def attributes(self) -> Mapping[str, Any]:
        """Those of its file."""
        return self.header.attributes

    @property
    def version(self) -> int:
        """The version that its writer knew."""
        return fields.count(self.attributes["seen"]["version"])


def described(backend: ReadableBackend, name: str) -> Described:
    """Raises one of `fields.MALFORMED`, or a `CorruptionError`, if the file is damaged."""
    data = backend.read(name, memory.memory_limit() // 2)
    file = archive.describe(name, data)
    data = data[file.header_start : file.header_end]
    header = archive.parse_header(backend.location, file, data)
    about = header.attributes
    if about["format"] != index_file.FORMAT:
        raise NewerFormatError(f"{backend.location}/{name} has a newer format. Upgrade diskreplay.")
    features.require_for_reading(backend.location, about["seen"].get("read_features", ()))
    features.require_for_writing(backend.location, about["seen"].get("write_features", ()))
    fields.text(about["store_id"])
    schema = Schema.from_json(about["schema"], items=about["items"] is True)
    count = fields.count(about["slices"])
    if patches.is_patch(about):
        fields.text(about["of"])
        skipped = archive.header_array(header, data, patches.SKIPPED, np.dtype(np.int64), count)
        entry = Segment(file, 0, count, 0, 0, 0, ())
        return Described(entry, header, schema, (), NO_INDEXES, 0, np.maximum(skipped, 0))
    records, flush = encoding.records_in(header, data, count), about.get("flush")
    return Described(
        encoding.entry_for(header, records, schema),
        header,
        schema,
        tuple(map(fields.count, about["order"])),
        records["episode_id"].copy(),
        int(max((records["first_id"] + records["length"]).max(), records["episode_id"].max())),
        np.zeros(count, np.int64),
        None if flush is None else Flush(fields.text(flush[0]), *map(fields.count, flush[1:])),
    )


def newest_schema(files: Sequence[Described]) -> Schema:
    """That of a table's newest file. Of a commit's patches, only the last shows that all exist."""
    whole = [each for each in files if each.attributes.get("last", True)] or files
    return max(whole, key=lambda each: (each.version, patches.is_patch(each.attributes))).schema


def with_patches(
    location: str, files: Sequence[Described], schema: Schema, damage: list[Damage]
) -> list[Described]:
    """A table's segments, each with the patches that it needs for `schema`, if they are there."""
    found, by_segment = [], dict[str, list[Described]]()
    for each in files:
        if patches.is_patch(each.attributes):
            by_segment.setdefault(each.attributes["of"], []).append(each)
    for each in (each for each in files if not patches.is_patch(each.attributes)):
        name, own, skipped = each.entry.file.name, {}, each.skipped
        for patch in by_segment.get(name, ()):
            if (held := patches.columns_in_file(patch.header, schema)) and len(
                patch.skipped
            ) == len(skipped):
                own[frozenset(held)], skipped = patch.header, np.maximum(skipped, patch.skipped)
        try:
            patches.apply_patches(location, [each.header, *own.values()], schema)
        except CorruptionError:
            problem = "it has other columns than the table had last; it may have been dropped"
            damage.append(Damage(name, problem, each.attributes["table"]))
            continue
        entry = each.entry._replace(patches=tuple(header.file for header in own.values()))
        found.append(each._replace(entry=entry, skipped=skipped))
    return found


def label_files(
    backend: ReadableBackend, files: Iterable[str], damage: list[Damage]
) -> list[tuple[LabelFile, labels.LabelFileContent]]:
    """Oldest first. One that took in others comes after them, and so hides them."""
    found = []
    for name in files:
        try:
            content = labels.decode(backend.location, name, data := labels.read(backend, name))
        except CorruptionError as error:
            damage.append(Damage(name, error.problem))
            continue
        found.append((LabelFile(name, len(data)), content))
    return sorted(found, key=lambda pair: (pair[1].version, pair[0]))
