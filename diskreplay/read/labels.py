"""The entries that `update_meta` has put on top of a table's stored meta."""

import copy
from collections.abc import Sequence

from diskreplay._util.arrays import Array
from diskreplay.errors import GoneError, reporting
from diskreplay.storage import labels
from diskreplay.storage.index import LabelFile
from diskreplay.storage.readable_backend import ReadableBackend


class LabelReader:
    """Fetches files at once, since they may be collected later, and parses them when needed."""

    def __init__(self, backend: ReadableBackend) -> None:
        self.files: Sequence[LabelFile] = ()
        # Those of a later version whose rows are read: the values that they hide may be null there.
        self._later = labels.Labels()
        self._backend = backend
        self._contents: dict[str, bytes | labels.LabelFileContent] = {}

    def follow(self, files: Sequence[LabelFile]) -> None:
        """Go by these files from now on. If one cannot be read, nothing changes."""
        if files != self.files:
            with reporting(f"Reading from {self._backend.location} failed", "Try again."):
                known = self._contents
                contents = {n: known.get(n) or labels.read(self._backend, n) for n, _ in files}
            self.files, self._contents, self._later = files, contents, {}

    def note_later(self, files: Sequence[LabelFile]) -> None:
        """Before rows are read from a later version, which has these files."""
        if files != self.files:
            with reporting(f"Reading from {self._backend.location} failed", "Try again."):
                self._later = labels.combined([self._later, labels.load(self._backend, files)])

    def layers(self, start: int = 0) -> list[labels.LabelFileContent]:
        """What each file holds from this one on, oldest first."""
        found = []
        for name, _ in self.files[start:]:
            if isinstance(content := self._contents[name], bytes):
                content = labels.decode(self._backend.location, name, content)
                self._contents[name] = content
            found.append(content)
        return found

    def apply(self, episode_ids: Array, metas: Array) -> None:
        """Merge their entries into these episodes' fresh dicts."""
        ids = episode_ids.tolist()
        for episode_id, meta in zip(ids, metas, strict=True) if self._later else ():
            erased = {key for key in self._later.get(episode_id, ()) if meta.get(key, 0) is None}
            if erased.difference(*(layer.labels.get(episode_id, ()) for layer in self.layers())):
                raise GoneError(
                    f"The meta of episode {episode_id} in {self._backend.location} may have been "
                    "replaced and collected since this version. Call refresh(), or tag the version "
                    "that you need."
                )
        for layer in self.layers():
            for meta, entries in zip(metas, map(layer.labels.get, ids), strict=True):
                for key, value in entries.items() if entries else ():
                    meta[key] = copy.deepcopy(value) if isinstance(value, dict | list) else value
