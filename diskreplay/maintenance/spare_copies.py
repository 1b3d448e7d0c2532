"""Finds the second copies of damaged index files and pages, with which a repair loses nothing."""

from collections.abc import Mapping
from typing import Any, cast

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.survey import Damage
from diskreplay.storage import fields, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.readable_backend import ReadableBackend


def find(backend: ReadableBackend) -> tuple[dict[str, bytes], list[Damage]]:
    """The sound bytes of the files that have a copy, by name; and what is wrong with each file.

    It looks at the newest index, at the tagged ones, and at the pages of all those.
    """
    copies, damage = dict[str, bytes](), list[Damage]()

    def content_of(name: str) -> Any:
        try:
            return index_file.unseal(copies.get(name) or index_file.read(backend, name))
        except FileNotFoundError:
            problem = "the file is missing"
        except fields.MALFORMED as error:
            problem = index_file.problem_of(error)
        content = index_file.unseal(data := index_file.read(backend, names.spare_copy(name)))
        copies[name] = data
        damage.append(Damage(name, problem))
        return content

    newest = max([log.read_head(backend), *log.versions(backend)])
    versions = [newest]
    for version in versions:
        try:
            content = content_of(names.index_file(version))
            if version == newest:
                versions += {
                    fields.count(t["version"], newest - 1) for t in content["tags"].values()
                }
            entries = (entry for table in content["tables"].values() for entry in table["segments"])
            for page in filter(names.is_page, (entry.get("page", "") for entry in entries)):
                content_of(page)
        except (FileNotFoundError, CorruptionError, *fields.MALFORMED):
            continue  # The copy is lost too, which the check that follows reports.
    return copies, damage


def previewing(backend: ReadableBackend, copies: Mapping[str, bytes]) -> Backend:
    """The store as it will read once the copies are put back."""
    return cast(Backend, _Preview(backend, copies))


class _Preview:
    def __init__(self, backend: ReadableBackend, copies: Mapping[str, bytes]) -> None:
        self._backend, self._copies = backend, copies

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def read(self, name: str, most: int) -> bytes:
        return self._copies[name][:most] if name in self._copies else self._backend.read(name, most)

    def list(self, folder: str) -> list[str]:
        paths = (name.partition("/") for name in self._copies)
        restored = (file for parent, _, file in paths if parent == folder)
        return sorted({*self._backend.list(folder), *restored})
