"""What the index files that are still sound tell about a store whose newest one is lost."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.orphan_files import Described
from diskreplay.maintenance.survey import Damage
from diskreplay.segment import patches
from diskreplay.segment.schema import stored_schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import fields, index_file, labels, log, names
from diskreplay.storage.commit import Commit
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.restoring import mark


class History:
    """`base` is the newest sound index, if there is one. Later commits are lost.

    `unlisted` has the tables whose segments `base` does not tell, because a page is lost or its
    file is among the `distrusted` ones. It gives the number of live steps of each.
    """

    def __init__(self, backend: ReadableBackend, distrusted: Collection[str]) -> None:
        self.base: Index | None = None
        self.unlisted: dict[str, int] = {}
        self.damage: list[Damage] = []
        # One listing, so that all ages count from the same moment.
        self.files = backend.find("")
        self._backend = backend
        self._indexes: dict[int, Index] = {}
        self._ever_listed: set[str] = set()
        marked = names.numbers_in(backend.list(names.HEAD))
        versions = sorted({*log.versions(backend), *marked}, reverse=True)
        self.last_version = max(versions, default=0)
        for version in versions:
            self._read(version, names.index_file(version) in distrusted)
        # Every version from this one up to the base is known.
        self._first_known = self.base.version if self.base else 0
        while self._first_known - 1 in self._indexes:
            self._first_known -= 1

    def may_be_new(self, name: str) -> bool:
        """Whether a lost commit may have added this file, by its name and its age."""
        if self.base is None:
            return True
        version = names.version_seen(name)
        if name in self._ever_listed or version < self.base.horizon:
            return False
        # A writer names files for the version that it last saw, which can be long ago.
        first = self.files.get(names.index_file(self._first_known))
        return version >= self._first_known or first is None or self.files[name].age <= first.age

    def explains_next_commit(self, name: str) -> bool:
        """Whether a file that was written at the base version came before the commit after it.

        A file that is younger than that commit's head marker belongs to an attempt that failed.
        """
        marker = self.files.get(
            names.numbered(names.HEAD, self.base.version + 1 if self.base else 1)
        )
        return marker is not None and self.files[name].age >= marker.age

    def fits(self, file: Described) -> bool:
        """Whether a segment or a patch that may be new could be committed after the base."""
        base, about = self.base, file.attributes
        if base is None or file.version > base.version:
            return True
        table = about["table"]
        if file.flush is not None and (
            Commit(file.flush.writer, file.flush.number).is_in(base)
            or base.table(table).deleted.contains(file.episode_ids).any()
        ):
            return False
        if mark(replace(base, attributes=about["seen"]["attributes"]), table) != mark(base, table):
            return False
        return patches.is_patch(about) or base.table(table).schema in (None, about["schema"])

    def fits_labels(self, content: labels.LabelFileContent) -> bool:
        """Whether labels that may be new could be committed after the base.

        An update that lost a race leaves its file, with the labels that it took in.
        """
        base, seen, table = self.base, self._indexes.get(content.version), content.table
        # Only a copy gives a new table labels at once. Version 1.1 numbered those from 0.
        if base is None or content.version >= base.version or table not in base.tables:
            return True
        return seen is not None and (seen.table(table).labels, generation_of(seen, table)) == (
            base.table(table).labels,
            generation_of(base, table),
        )

    def _read(self, version: int, is_distrusted: bool) -> None:
        name = names.index_file(version)
        for file in (name, names.spare_copy(name)):
            try:
                content = index_file.unseal(index_file.read(self._backend, file))
                index, unlisted = self._decoded(version, content, is_distrusted)
            except FileNotFoundError:
                continue
            except (*fields.MALFORMED, CorruptionError) as error:
                if self.base is None and file == name:
                    self.damage.append(Damage(name, getattr(error, "problem", str(error))))
                continue
            if self.base is None:
                self.base, self.unlisted = index, unlisted
            if index.store_id == self.base.store_id:
                self._indexes[version] = index
                self._ever_listed |= index.files()
                self.base = _with_forgotten_deletions(self.base, index)
            return

    def _decoded(
        self, version: int, content: Mapping[str, Any], is_distrusted: bool
    ) -> tuple[Index, dict[str, int]]:
        """The index, less the lists of segments that cannot be read; and those tables' steps."""

        def decoded(tables: Mapping[str, Any]) -> Index:
            data = index_file.seal({**content, "tables": tables})
            return index_file.decode(self._backend, version, data, self.base)

        tables, unlisted = dict(content["tables"]), {}
        for name, table in tables.items():
            if not is_distrusted:
                with contextlib.suppress(CorruptionError):
                    decoded({name: table})
                    continue
            unlisted[name] = fields.LARGEST_ID if is_distrusted else fields.count(table["live"])
            tables[name] = table | {"segments": [], "live": 0}
        index = decoded(tables)
        for name, state in index.tables.items():
            if state.schema is not None:
                stored_schema(self._backend.location, index, name)  # Raises if it is malformed.
        return index, unlisted


def _with_forgotten_deletions(base: Index, older: Index) -> Index:
    """An index forgets deleted ids, whose steps may still lie in files that were dropped."""
    for name in older.tables.keys() & base.tables.keys():
        if mark(older, name) == mark(base, name):
            deleted = base.table(name).deleted.with_ranges(older.table(name).deleted)
            base = base.with_table(name, replace(base.table(name), deleted=deleted))
    return base
