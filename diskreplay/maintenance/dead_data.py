"""Finds dead data: what a version's files hold, but no reader of that version can get at.

That is evicted and deleted steps, and the old values of replaced columns, meta and attrs.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError
from diskreplay.read.row_reader import uncached_reader
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.sampling.stored_steps import StoredSteps
from diskreplay.segment import patches, timeslices
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import fields, index_file, labels, log, names
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.store import attrs
from diskreplay.store.store import ENVIRONMENT
from diskreplay.write import compaction

# Prefixes of the index's attributes that hold what users gave. Segments' headers and old indexes
# have copies of these, which stay on disk after the user has replaced a value.
_USER_ATTRIBUTES = (attrs.PREFIX, ENVIRONMENT)


class TableWaste(NamedTuple):
    """The dead data of one table.

    Attributes:
        bytes_by_segment: An estimate of the dead bytes, for each segment that has any.
        live_records: The records of the table's live steps.
        labels: The table's labels, from all its label files.
    """

    bytes_by_segment: dict[str, int]
    live_records: Array
    labels: labels.Labels

    def are_episodes_live(self, ids: Array) -> Array:
        """Return, for each episode id, whether the episode is live."""
        return np.isin(ids, self.live_records["episode_id"])


class WasteInspector(StoredSteps):
    """Tells live data from dead in any versions of one store. It reads each header only once."""

    def waste(self, index: Index, table: str) -> TableWaste:
        """Estimate the dead bytes in each of the table's segments."""
        state = index.table(table)
        live_by_segment = self._live_records(index, table)
        table_labels = labels.load(self._backend, state.labels)
        bytes_by_segment = {}
        for entry, live in zip(state.segments, live_by_segment, strict=True):
            headers, records = self._headers_and_records[entry.files]
            size = 0
            if entry.patches:
                schema = stored_schema(self._backend.location, index, table)
                size += _replaced_column_bytes(headers, schema)
            for header in headers:
                size += _replaced_attribute_bytes(header.attributes.get("seen"), index)
            if not table_labels.keys().isdisjoint(live["episode_id"].tolist()):
                size += self._replaced_meta_bytes(index, table, entry, table_labels)
            dead_steps = entry.steps - int(live["length"].sum())
            if dead_steps or len(live) < len(records):
                size += max(entry.data_bytes * dead_steps // max(entry.steps, 1), 1)
            if size:
                bytes_by_segment[entry.file.name] = size
        return TableWaste(bytes_by_segment, timeslices.joined(live_by_segment), table_labels)

    def steps_in_use(self, newest: Index, table: str) -> RangeMap:
        """Return the ids of the steps that are live, that a tag holds, or that may yet be added."""
        state = newest.table(table)
        maybe_unflushed = [
            (reservation.stored, reservation.stop)
            for reservation in state.reservations
            if reservation.stored < reservation.stop
        ]
        unreserved = (state.next_step_id, fields.LARGEST_ID + 1)
        starts, stops = np.array([*maybe_unflushed, unreserved]).T
        return RangeMap.of(starts, stops - starts).union(self.in_any_version(newest, table))

    def _replaced_meta_bytes(
        self, index: Index, table: str, entry: Segment, table_labels: labels.Labels
    ) -> int:
        """Return the size of the values in a segment's meta that labels have replaced."""
        schema = stored_schema(self._backend.location, index, table)
        with uncached_reader(self._backend, schema) as reader:
            (records,) = reader.attach([entry])
            return compaction.metas_without_replaced(reader, records, table_labels)[1]


def last_outdated_index(backend: ReadableBackend, newest: Index) -> int:
    """Return the highest untagged version whose index has attrs that were replaced since, or 0."""
    tagged_versions = {tag.version for tag in newest.tags.values()}
    for version in reversed(log.versions(backend)):
        if version < newest.version and version not in tagged_versions:
            # Skip an index that is damaged, or that GC has just deleted. GC deletes indexes up to
            # a version, so a damaged index goes when a later one does.
            with contextlib.suppress(FileNotFoundError, CorruptionError, *fields.MALFORMED):
                content = index_file.unseal(index_file.read(backend, names.index_file(version)))
                if _replaced_attribute_bytes(content, newest):
                    return version
    return 0


def _replaced_attribute_bytes(old: Any, newest: Index) -> int:
    """Return the size of the user's values in `old["attributes"]` that `newest` no longer has.

    `old` is unchecked JSON: an old index, or the `seen` entry of a segment's header.
    """
    old_attributes = _as_dict(_as_dict(old).get("attributes"))
    total = 0
    for name, old_values in old_attributes.items():
        if not name.startswith(_USER_ATTRIBUTES):
            continue
        new_values = _as_dict(newest.attributes.get(name))
        for key, value in _as_dict(old_values).items():
            text = json.dumps(value)  # Values are compared as text, so that NaN equals NaN.
            if key not in new_values or text != json.dumps(new_values[key]):
                total += len(text)
    return total


def _as_dict(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _replaced_column_bytes(headers: Sequence[SegmentHeader], schema: Schema) -> int:
    """Return the size of the arrays of steps in these files that no column is read from."""
    total = 0
    for header in headers:
        used = {f"steps/{path}" for path in patches.columns_in_file(header, schema)}
        arrays = {name for name in header.shards if name.startswith("steps/")}
        total += sum(max(header.shards[name].size, 1) for name in arrays - used)
    return total
