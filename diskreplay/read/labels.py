"""Applies labels: the entries that `update_meta` has put on top of episodes' stored meta.

A table has a list of label files, and the entries of later files win.

A merge never copies labels into a segment, but it does set the stored values that they replace to
null, to save space. That matters only to a handle that stays at an old version and reads the merged
segments (see `relocation.py`): it may find a null in place of a value that it should still show.
"""

import copy
import itertools
from collections.abc import Sequence

from diskreplay._util.arrays import Array
from diskreplay.errors import GoneError, reporting
from diskreplay.storage import labels
from diskreplay.storage.index import LabelFile
from diskreplay.storage.readable_backend import ReadableBackend


class LabelReader:
    """The label files of one table at one version.

    It fetches files at once, since garbage collection may delete them later, but parses them only
    when they are needed.

    Attributes:
        files: The label files, oldest first. It stays the same object until the list changes.
    """

    def __init__(self, backend: ReadableBackend) -> None:
        self.files: Sequence[LabelFile] = ()
        # After a relocation: the labels of the later version whose segments are now read. In those
        # segments, a stored value that one of these labels replaces may have been set to null.
        self._later_labels = labels.Labels()
        self._backend = backend
        # By file name: the file's bytes, or its content once it has been parsed.
        self._contents: dict[str, bytes | labels.LabelFileContent] = {}
        # The contents of `files`, once all have been parsed.
        self._layers: labels.Layers | None = None

    def use_files(self, files: Sequence[LabelFile]) -> None:
        """Switch to these label files. If one cannot be read, nothing changes."""
        if files != self.files:
            with reporting(f"Reading from {self._backend.location} failed", "Try again."):
                fetched = self._contents
                contents = {
                    name: fetched.get(name) or labels.read(self._backend, name) for name, _ in files
                }
            self.files, self._contents, self._layers, self._later_labels = files, contents, None, {}

    def note_later_version(self, files: Sequence[LabelFile]) -> None:
        """Load the label files of a later version, before rows are read from its segments."""
        if files != self.files:
            with reporting(f"Reading from {self._backend.location} failed", "Try again."):
                self._later_labels = labels.combined(
                    [self._later_labels, labels.load(self._backend, files)]
                )

    def layers(self) -> labels.Layers:
        """The content of each file, oldest first. It stays the same object until `files` change."""
        if self._layers is None:
            self._layers = self.layers_from(0)
        return self._layers

    def layers_from(self, start: int) -> labels.Layers:
        """The content of each file in `files[start:]`. The earlier files are not parsed."""
        contents = []
        for name, _ in self.files[start:]:
            if isinstance(content := self._contents[name], bytes):
                content = labels.decode(self._backend.location, name, content)
                self._contents[name] = content
            contents.append(content)
        return contents

    def apply(self, episode_ids: Array, metas: Array) -> None:
        """Merge each episode's labels into its dict in `metas`, in place."""
        if not self.files and not self._later_labels:
            return
        ids, meta_list = episode_ids.tolist(), metas.tolist()
        if self._later_labels:
            self._require_no_erased_values(ids, metas)
        for layer in self.layers():
            entries_by_row = list(map(layer.labels.get, ids))
            labelled_metas = itertools.compress(meta_list, entries_by_row)
            for meta, entries in zip(labelled_metas, filter(None, entries_by_row), strict=True):
                for key, value in entries.items():
                    meta[key] = copy.deepcopy(value) if isinstance(value, dict | list) else value

    def _require_no_erased_values(self, ids: list[int], metas: Array) -> None:
        """Raise `GoneError` if a later version may have erased a value that this version shows.

        That is a stored null whose key a later label has, and no label of this version.
        """
        for episode_id, meta in zip(ids, metas, strict=True):
            later_keys = self._later_labels.get(episode_id, ())
            erased = {key for key in later_keys if key in meta and meta[key] is None}
            if erased.difference(*(layer.labels.get(episode_id, ()) for layer in self.layers())):
                raise GoneError(
                    f"The meta of episode {episode_id} in {self._backend.location} may have been "
                    "replaced and collected since this version. Call refresh(), or tag the version "
                    "that you need."
                )
