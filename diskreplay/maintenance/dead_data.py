"""Finds what a version's files hold, but no reader of that version can get at any more."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError
from diskreplay.read.row_reader import uncached_reader
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.segment import encoding, patches, timeslices
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import fields, index_file, labels, log, names
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.store import attrs
from diskreplay.store.store import ENVIRONMENT
from diskreplay.write import compaction

# The attributes that hold what users gave. Segments and old indexes have copies of them.
_USERS_ATTRIBUTES = (attrs.PREFIX, ENVIRONMENT)


class TableWaste(NamedTuple):
    """About the needless bytes of each segment that has some; the live records; the labels."""

    by_segment: dict[str, int]
    live: Array
    labels: labels.Labels

    def has_episodes(self, ids: Array) -> Array:
        """For each episode id, whether it is live."""
        return np.isin(ids, self.live["episode_id"])


class Inspector:
    """Reads each segment's header only once, for any number of versions of one store."""

    def __init__(self, backend: ReadableBackend) -> None:
        self._backend = backend
        self._headers: dict[object, tuple[list[SegmentHeader], Array]] = {}

    def waste(self, index: Index, table: str) -> TableWaste:
        """Dropped steps, and the old values of replaced columns, meta and attrs."""
        state, by_segment, parts = index.table(table), {}, self._live_records(index, table)
        given = labels.load(self._backend, state.labels)
        for entry, live in zip(state.segments, parts, strict=True):
            headers, records = self._headers[entry.files]
            schema = stored_schema(self._backend.location, index, table) if entry.patches else None
            size = _replaced_bytes(headers, schema) if schema else 0
            size += sum(_outdated_bytes(each.attributes.get("seen"), index) for each in headers)
            if not given.keys().isdisjoint(live["episode_id"].tolist()):
                size += self._replaced_meta_bytes(index, table, entry, given)
            if (dropped := entry.steps - int(live["length"].sum())) or len(live) < len(records):
                size += max(entry.data_bytes * dropped // max(entry.steps, 1), 1)
            if size:
                by_segment[entry.file.name] = size
        return TableWaste(by_segment, timeslices.joined(parts), given)

    def steps_in_use(self, newest: Index, table: str) -> RangeMap:
        """The ids of the steps that are live, that a tag holds, or that a writer may yet commit."""
        state = newest.table(table)
        pending = [
            (each.stored, each.stop) for each in state.reservations if each.stored < each.stop
        ]
        starts, stops = np.array([*pending, (state.next_step_id, fields.LARGEST_ID + 1)]).T
        in_use = RangeMap.of(starts, stops - starts)
        tagged = (log.load_tagged(self._backend, tag, newest) for tag in newest.tags.values())
        for index in (newest, *tagged):
            in_use = in_use.union(self.live_steps(index, table))
        return in_use

    def live_steps(self, index: Index, table: str) -> RangeMap:
        """The ids of the steps that are live at one version."""
        live = timeslices.joined(self._live_records(index, table))
        live = live[live["length"] > 0]
        return RangeMap.of(live["first_id"], live["length"])

    def _replaced_meta_bytes(
        self, index: Index, table: str, entry: Segment, given: labels.Labels
    ) -> int:
        schema = stored_schema(self._backend.location, index, table)
        with uncached_reader(self._backend, schema) as reader:
            (records,) = reader.attach([entry])
            return compaction.metas_without_replaced(reader, records, given)[1]

    def _live_records(self, index: Index, table: str) -> list[Array]:
        state = index.table(table)
        self._read([entry for entry in state.segments if entry.files not in self._headers])
        budgets = state.budgets()
        return [
            timeslices.live_part(
                self._headers[each.files][1], state.deleted, budgets[each.file.name]
            )
            for each in state.segments
        ]

    def _read(self, entries: Sequence[Segment]) -> None:
        with contextlib.closing(self._backend.range_reader()) as files:
            found = encoding.read_records(files, self._backend.location, entries)
        self._headers |= dict(zip((entry.files for entry in entries), found, strict=True))


def last_outdated_index(backend: ReadableBackend, newest: Index) -> int:
    """The highest untagged version whose index has attrs that were replaced since, or 0."""
    tagged = {tag.version for tag in newest.tags.values()}
    for version in reversed(log.versions(backend)):
        if version < newest.version and version not in tagged:
            # One that is collected meanwhile, or damaged, goes with the later ones.
            with contextlib.suppress(FileNotFoundError, CorruptionError, *fields.MALFORMED):
                content = index_file.unseal(index_file.read(backend, names.index_file(version)))
                if _outdated_bytes(content, newest):
                    return version
    return 0


def _outdated_bytes(seen: Any, newest: Index) -> int:
    """The size of the users' entries among `seen["attributes"]` that `newest` no longer has."""
    total, attributes = 0, _as_dict(_as_dict(seen).get("attributes"))
    for name in filter(lambda name: name.startswith(_USERS_ATTRIBUTES), attributes):
        now = _as_dict(newest.attributes.get(name))
        for key, value in _as_dict(attributes[name]).items():
            # As text, so that NaN equals NaN.
            if (text := json.dumps(value)) != (key in now and json.dumps(now[key])):
                total += len(text)
    return total


def _as_dict(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _replaced_bytes(headers: Sequence[SegmentHeader], schema: Schema) -> int:
    """The size of the arrays of steps that the table's columns are no longer read from."""
    total = 0
    for header in headers:
        used = {f"steps/{path}" for path in patches.columns_in_file(header, schema)}
        arrays = {name for name in header.shards if name.startswith("steps/")}
        total += sum(max(header.shards[name].size, 1) for name in arrays - used)
    return total
