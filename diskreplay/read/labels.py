"""The entries that `update_meta` has put on top of a table's stored meta."""

import copy
from collections.abc import Sequence

from diskreplay._arrays import Array
from diskreplay.errors import GoneError, reporting
from diskreplay.storage import labels
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import LabelFile


class LabelReader:
    """Fetches files at once, since they may be collected later, and parses them when needed."""

    def __init__(self, backend: Backend) -> None:
        self.files: Sequence[LabelFile] = ()
        # The rows come from a later version, whose labels may have had values in them set to null.
        self.is_behind_rows = False
        self._backend = backend
        self._contents: dict[str, bytes | labels.Content] = {}

    def follow(self, files: Sequence[LabelFile]) -> None:
        """Go by these files from now on. If one cannot be read, nothing changes."""
        if files != self.files:
            with reporting(f"Reading from {self._backend.location} failed", "Try again."):
                known = self._contents
                contents = {n: known.get(n) or labels.read(self._backend, n) for n, _ in files}
            self.files, self._contents, self.is_behind_rows = files, contents, False

    def layers(self, start: int = 0) -> list[labels.Content]:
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
        erased = [[k for k in meta if meta[k] is None] for meta in metas if self.is_behind_rows]
        for episode_id, keys in zip(ids, erased, strict=False):
            known = {key for layer in self.layers() for key in layer.labels.get(episode_id, ())}
            if not known.issuperset(keys):
                raise GoneError(
                    f"The meta of episode {episode_id} in {self._backend.location} may have been "
                    "replaced and collected since this version. Call refresh(), or tag the version "
                    "that you need."
                )
        for layer in self.layers():
            for meta, entries in zip(metas, map(layer.labels.get, ids), strict=True):
                for key, value in entries.items() if entries else ():
                    meta[key] = copy.deepcopy(value) if isinstance(value, dict | list) else value
