"""Reads the indexes that are still sound, in a store whose newest index is lost.

The newest sound index is the *base*, and the commits after it are the *lost commits*. A file that
the base does not list may have been added by a lost commit. But it may also have been dropped
before the base, or belong to a commit that never landed. `IndexHistory` tells these apart, as far
as the indexes and the files' ages allow.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.orphan_files import DescribedFile
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.segment.schema import stored_schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import fields, index_file, labels, log, names
from diskreplay.storage.commit import Commit
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.restoring import mark


class IndexHistory:
    """All that can be read of a store's indexes and of their spare copies.

    Args:
        backend: The store.
        distrusted: Names of files. An index among them is read without its lists of segments.

    Attributes:
        base: The newest sound index, if there is one. It also has the deleted episodes that only
            older indexes remember.
        unlisted_tables: The tables whose segments `base` lacks, because a page is lost or the index
            is distrusted. The value is the table's number of live steps, or `fields.LARGEST_ID` if
            that is distrusted too.
        last_version: The highest version for which there is an index file or a head marker.
        damage: The damaged index files from the newest down to the base.
        files: The size and the age of each file of the store, by name.
    """

    def __init__(self, backend: ReadableBackend, distrusted: Collection[str]) -> None:
        self.base: Index | None = None
        self.unlisted_tables: dict[str, int] = {}
        self.damage: list[DamagedFile] = []
        # This is one listing, so that all ages count from the same moment.
        self.files = backend.find("")
        self._backend = backend
        self._sound_indexes: dict[int, Index] = {}
        # The files that any sound index lists.
        self._ever_listed: set[str] = set()
        marked_versions = names.numbers_in(backend.list(names.HEAD))
        versions = sorted({*log.versions(backend), *marked_versions}, reverse=True)
        self.last_version = max(versions, default=0)
        for version in versions:
            self._read_index(version, names.index_file(version) in distrusted)
        # Every version from this one up to the base has a sound index.
        self._unbroken_from = self.base.version if self.base else 0
        while self._unbroken_from - 1 in self._sound_indexes:
            self._unbroken_from -= 1

    def may_be_new(self, name: str) -> bool:
        """Return whether a lost commit may have added this file, going by its name and its age."""
        if self.base is None:
            return True
        version = names.version_seen(name)
        # A commit cannot add a file that is named below the GC horizon.
        if name in self._ever_listed or version < self.base.horizon:
            return False
        if version >= self._unbroken_from:
            return True
        # An index that is gone may have listed the file. But a writer names files for the version
        # that it last saw, which can be long ago, so go by when the file was written.
        oldest_index = self.files.get(names.index_file(self._unbroken_from))
        return oldest_index is None or self.files[name].age <= oldest_index.age

    def predates_first_lost_commit(self, name: str) -> bool:
        """Return whether the file is known to be no younger than the first lost commit.

        A file that is younger than that commit's head marker cannot be part of the commit. It
        belongs to a later commit, or to an attempt that failed.
        """
        first_lost_version = self.base.version + 1 if self.base else 1
        marker = self.files.get(names.numbered(names.HEAD, first_lost_version))
        return marker is not None and self.files[name].age >= marker.age

    def could_commit_segment(self, file: DescribedFile) -> bool:
        """Return whether a commit after the base could have accepted this segment or patch."""
        base = self.base
        if base is None or file.version > base.version:
            return True
        state = base.table(file.table)
        if file.flush is not None:
            # If the flush had landed by the base, it did so with other files than this one.
            if Commit(file.flush.writer, file.flush.number).is_in(base):
                return False
            if state.deleted.contains(file.episode_ids).any():
                return False
        if file.restore_mark(base) != mark(base, file.table):  # A restore came in between.
            return False
        return file.is_patch or state.schema in (None, file.attributes["schema"])

    def could_commit_labels(self, content: labels.LabelFileContent) -> bool:
        """Return whether a commit after the base could have accepted this label file.

        An update that loses a race leaves its file behind, with the older labels that it took in.
        So a file from before the base counts only if the table's labels and generation were then
        the same as in the base.
        """
        base, table = self.base, content.table
        # Only a copy gives a new table labels at once. Release 1.1 gave those files the version 0.
        if base is None or content.version >= base.version or table not in base.tables:
            return True
        seen = self._sound_indexes.get(content.version)
        return (
            seen is not None
            and seen.table(table).labels == base.table(table).labels
            and generation_of(seen, table) == generation_of(base, table)
        )

    def _read_index(self, version: int, is_distrusted: bool) -> None:
        """Take in one version's index, or else its spare copy. Call this from newest to oldest."""
        name = names.index_file(version)
        for file in (name, names.spare_copy(name)):
            try:
                content = index_file.unseal(index_file.read(self._backend, file))
                index, unlisted_tables = self._decode(version, content, is_distrusted)
            except FileNotFoundError:
                continue
            except (*fields.MALFORMED, CorruptionError) as error:
                if self.base is None and file == name:
                    self.damage.append(DamagedFile(name, getattr(error, "problem", str(error))))
                continue
            if self.base is None:
                self.base, self.unlisted_tables = index, unlisted_tables
            if index.store_id == self.base.store_id:
                self._sound_indexes[version] = index
                self._ever_listed |= index.files()
                self.base = _with_forgotten_deletions(self.base, index)
            return

    def _decode(
        self, version: int, content: Mapping[str, Any], is_distrusted: bool
    ) -> tuple[Index, dict[str, int]]:
        """Decode an index's JSON, leaving empty each table whose list of segments is unusable.

        Returns the index, and those tables in the form of `unlisted_tables`.
        """

        def decode_with(tables: Mapping[str, Any]) -> Index:
            data = index_file.seal({**content, "tables": tables})
            return index_file.decode(self._backend, version, data, self.base)

        def can_decode(name: str, table: Any) -> bool:
            try:
                decode_with({name: table})
            except CorruptionError:
                return False
            return True

        tables, unlisted_tables = {}, {}
        for name, table in dict(content["tables"]).items():
            if not is_distrusted and can_decode(name, table):
                tables[name] = table
                continue
            live = fields.LARGEST_ID if is_distrusted else fields.count(table["live"])
            unlisted_tables[name] = live
            tables[name] = table | {"segments": [], "live": 0}
        index = decode_with(tables)
        for name, state in index.tables.items():
            if state.schema is not None:
                stored_schema(self._backend.location, index, name)  # Raises if it is malformed.
        return index, unlisted_tables


def _with_forgotten_deletions(base: Index, older: Index) -> Index:
    """Return `base` with the deleted episodes of an older index, unless a restore undid them.

    An index forgets a deleted episode once no listed segment has it. But the episode may still be
    in a dropped file, which a rebuild could pick up.
    """
    for name in older.tables.keys() & base.tables.keys():
        if mark(older, name) == mark(base, name):
            deleted = base.table(name).deleted.with_ranges(older.table(name).deleted)
            base = base.with_table(name, replace(base.table(name), deleted=deleted))
    return base
