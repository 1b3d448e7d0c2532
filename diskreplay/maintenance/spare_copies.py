"""Finds the spare copies of damaged index files and pages, with which a repair loses nothing.

A commit leaves a second copy of its index under `head/`, and each page has one there too. A *page*
is a file that holds part of an index's long list of segments.
"""

from collections.abc import Mapping
from typing import Any, cast

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.storage import fields, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.readable_backend import ReadableBackend


def find(backend: ReadableBackend) -> tuple[dict[str, bytes], list[DamagedFile]]:
    """Look for damage in the newest index, in the tagged indexes, and in the pages of those.

    For the damaged files that have a sound spare copy, it returns the copy's bytes by the file's
    name, and a list of what is wrong with the files.
    """
    copies: dict[str, bytes] = {}
    damage: list[DamagedFile] = []

    def read_or_find_copy(name: str) -> Any:
        """Return a file's JSON. If that takes its spare copy, note the copy and the damage."""
        try:
            return index_file.unseal(copies.get(name) or index_file.read(backend, name))
        except FileNotFoundError:
            problem = "the file is missing"
        except fields.MALFORMED as error:
            problem = index_file.problem_of(error)
        data = index_file.read(backend, names.spare_copy(name))
        content = index_file.unseal(data)
        copies[name] = data
        damage.append(DamagedFile(name, problem))
        return content

    newest = max([log.read_head(backend), *log.versions(backend)])
    versions = [newest]
    for version in versions:  # The first round appends the tagged versions.
        try:
            content = read_or_find_copy(names.index_file(version))
            if version == newest:
                tags = content["tags"].values()
                versions += {fields.count(tag["version"], newest - 1) for tag in tags}
            entries = (entry for table in content["tables"].values() for entry in table["segments"])
            for page in filter(names.is_page, (entry.get("page", "") for entry in entries)):
                read_or_find_copy(page)
        except (FileNotFoundError, CorruptionError, *fields.MALFORMED):
            continue  # The copy is lost too. The repair's next check reports that.
    return copies, damage


def as_if_put_back(backend: ReadableBackend, copies: Mapping[str, bytes]) -> Backend:
    """Return a backend that reads the store as it will be once the copies are put back."""
    return cast(Backend, _BackendWithCopies(backend, copies))


class _BackendWithCopies:
    """Overrides `read` and `list`. Every other call, writes included, goes to the real backend."""

    def __init__(self, backend: ReadableBackend, copies: Mapping[str, bytes]) -> None:
        self._backend = backend
        self._copies = copies

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def read(self, name: str, most: int) -> bytes:
        return self._copies[name][:most] if name in self._copies else self._backend.read(name, most)

    def list(self, folder: str) -> list[str]:
        paths = (name.partition("/") for name in self._copies)
        put_back = (file for parent, _, file in paths if parent == folder)
        return sorted({*self._backend.list(folder), *put_back})
