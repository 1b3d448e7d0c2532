"""Reads segments, patches and label files without an index, from what each says about itself.

A file's header has its table and its schema; and under `seen`, the version, the attributes, the
counters and the deleted episodes that its writer knew. docs/format.md has the keys. A *patch* is a
further file of a segment, with columns that were added or replaced later.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, NewerFormatError
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.segment import archive, encoding, patches
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema
from diskreplay.storage import features, fields, index_file, labels
from diskreplay.storage.index import Index, LabelFile, Segment
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.restoring import mark


class FlushId(NamedTuple):
    """The commit that a flush wrote a segment for, and how many segments that commit has."""

    writer: str
    number: int
    segment_count: int


class DescribedFile(NamedTuple):
    """A segment or a patch, as its own header describes it.

    Attributes:
        entry: What an index would list for a segment. For a patch, only `entry.file` has a use.
        header: The file's header.
        schema: The table's schema that the file was written for.
        order: A key that sorts a segment among the table's others. Empty for a patch.
        episode_ids: The episode of each of a segment's timeslices. Empty for a patch.
        highest_id: No step id or episode id in a segment is higher than this. 0 for a patch.
        skipped: For each timeslice, how many of its first steps have no values in a patch, because
            they were dead when the patch was written.
        flush: None unless a flush wrote the file.
    """

    entry: Segment
    header: SegmentHeader
    schema: Schema
    order: tuple[int, ...]
    episode_ids: Array
    highest_id: int
    skipped: Array
    flush: FlushId | None = None

    @property
    def name(self) -> str:
        """The file's name in the store."""
        return self.entry.file.name

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The JSON in the file's header."""
        return self.header.attributes

    @property
    def table(self) -> str:
        """The name of the file's table."""
        return fields.text(self.attributes["table"])

    @property
    def is_patch(self) -> bool:
        """Whether the file is a patch, and not a segment."""
        return patches.is_patch(self.attributes)

    @property
    def version(self) -> int:
        """The version of the store that the file's writer knew."""
        return fields.count(self.attributes["seen"]["version"])

    def restore_mark(self, any_index: Index) -> object:
        """Return what `restoring.mark` gave for the table when the file was written."""
        as_seen = replace(any_index, attributes=self.attributes["seen"]["attributes"])
        return mark(as_seen, self.table)


def describe_file(backend: ReadableBackend, name: str) -> DescribedFile:
    """Read a segment or a patch. Damage raises CorruptionError or one of `fields.MALFORMED`."""
    data = backend.read(name, memory.memory_limit() // 2)
    file = archive.describe(name, data)
    data = data[file.header_start : file.header_end]
    header = archive.parse_header(backend.location, file, data)
    attributes = header.attributes
    if attributes["format"] != index_file.FORMAT:
        raise NewerFormatError(f"{backend.location}/{name} has a newer format. Upgrade diskreplay.")
    features.require_for_reading(backend.location, attributes["seen"].get("read_features", ()))
    features.require_for_writing(backend.location, attributes["seen"].get("write_features", ()))
    fields.text(attributes["store_id"])  # Raises if it is malformed.
    schema = Schema.from_json(attributes["schema"], items=attributes["items"] is True)
    slice_count = fields.count(attributes["slices"])
    if patches.is_patch(attributes):
        fields.text(attributes["of"])  # Raises if it is malformed.
        int64 = np.dtype(np.int64)
        skipped = archive.header_array(header, data, patches.SKIPPED, int64, slice_count)
        entry = Segment(file, 0, slice_count, 0, 0, 0, ())
        return DescribedFile(entry, header, schema, (), NO_INDEXES, 0, np.maximum(skipped, 0))
    records = encoding.records_in(header, data, slice_count)
    step_id_limit = (records["first_id"] + records["length"]).max()
    flush = attributes.get("flush")
    if flush is not None:
        flush = FlushId(fields.text(flush[0]), *map(fields.count, flush[1:]))
    return DescribedFile(
        entry=encoding.entry_for(header, records, schema),
        header=header,
        schema=schema,
        order=tuple(map(fields.count, attributes["order"])),
        episode_ids=records["episode_id"].copy(),
        highest_id=int(max(step_id_limit, records["episode_id"].max())),
        skipped=np.zeros(slice_count, np.int64),
        flush=flush,
    )


def newest_schema(files: Sequence[DescribedFile]) -> Schema:
    """Return the schema of the newest of one table's files. At one version, a patch is the newer.

    Of the patches of one commit, only the one that is marked `last` counts, since only that one
    shows that all were written.
    """
    candidates = [file for file in files if file.attributes.get("last", True)] or files
    return max(candidates, key=lambda file: (file.version, file.is_patch)).schema


def segments_with_patches(
    location: str, files: Sequence[DescribedFile], schema: Schema, damage: list[DamagedFile]
) -> list[DescribedFile]:
    """Return the segments among one table's files, each with the patches that `schema` needs.

    A segment that lacks a column of `schema` even then is left out, and appended to `damage`.
    """
    patches_by_segment: dict[str, list[DescribedFile]] = {}
    for file in files:
        if file.is_patch:
            patches_by_segment.setdefault(file.attributes["of"], []).append(file)
    segments = []
    for segment in files:
        if segment.is_patch:
            continue
        # Of several patches with the same columns, the last is used.
        header_by_columns = {}
        skipped = segment.skipped
        for patch in patches_by_segment.get(segment.name, ()):
            columns = patches.columns_in_file(patch.header, schema)
            if columns and len(patch.skipped) == len(skipped):
                header_by_columns[frozenset(columns)] = patch.header
                skipped = np.maximum(skipped, patch.skipped)
        patch_headers = header_by_columns.values()
        try:
            patches.apply_patches(location, [segment.header, *patch_headers], schema)
        except CorruptionError:
            problem = "it has other columns than the table had last; it may have been dropped"
            damage.append(DamagedFile(segment.name, problem, segment.table))
            continue
        entry = segment.entry._replace(patches=tuple(header.file for header in patch_headers))
        segments.append(segment._replace(entry=entry, skipped=skipped))
    return segments


def read_label_files(
    backend: ReadableBackend, files: Iterable[str], damage: list[DamagedFile]
) -> list[tuple[LabelFile, labels.LabelFileContent]]:
    """Return the sound label files, oldest first, and append the others to `damage`.

    A file that took in older files sorts after them, so it does no harm to list those too.
    """
    sound = []
    for name in files:
        try:
            data = labels.read(backend, name)
            content = labels.decode(backend.location, name, data)
        except CorruptionError as error:
            damage.append(DamagedFile(name, error.problem))
            continue
        sound.append((LabelFile(name, len(data)), content))
    return sorted(sound, key=lambda pair: (pair[1].version, pair[0]))
