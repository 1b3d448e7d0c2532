"""Stands between the POSIX backend and the system, to fail calls and to know what is synced."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from diskreplay.kernels import plain

_WATCHED = (
    "open",
    "write",
    "fsync",
    "close",
    "link",
    "rename",
    "unlink",
    "mkdir",
    "listdir",
    "pread",
)

# Called with a call's name, and a function that makes the call.
Hook = Callable[[str, Callable[[], Any]], Any]


class Disk:
    """A file's bytes last once it is synced, and a name once its folder is."""

    def __init__(self, root: Path, hook: Hook) -> None:
        self.root = root
        self._hook = hook
        self._synced_bytes: dict[int, bytes] = {}
        self._synced_names: dict[int, dict[str, tuple[int, bool]]] = {}
        self._paths: dict[int, str] = {}
        # Open descriptors keep inode numbers from being used again.
        self._held: list[int] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Route the backend's calls through this object."""
        try:
            with (
                mock.patch("diskreplay.storage.posix.os", self),
                mock.patch("diskreplay.storage.posix_reading.os", self),
                mock.patch("diskreplay.storage.descriptors.os", self),
                mock.patch("diskreplay.storage.pread.os", self),
                mock.patch("diskreplay.kernels.files.os", self),
                mock.patch("diskreplay.kernels.read_ranges", plain.read_ranges),
            ):
                yield
        finally:
            for descriptor in self._held:
                os.close(descriptor)

    def images(self) -> list[dict[str, bytes]]:
        """What the root may hold after a crash now, and after three kinds of power loss."""
        files = [file for file in self.root.rglob("*") if file.is_file()]
        now = {str(file.relative_to(self.root)): file for file in files}
        synced = dict(self._synced(self.root.stat().st_ino, ""))
        names_only = {n: self._synced_bytes.get(f.stat().st_ino, b"") for n, f in now.items()}
        # A rename is atomic, so the floor's marker is never lost with its old name.
        deletions_only = {n: data for n, data in synced.items() if n in now or "floor/" in n}
        return [{n: f.read_bytes() for n, f in now.items()}, synced, names_only, deletions_only]

    def __getattr__(self, name: str) -> Any:
        real = getattr(os, name)
        if name not in _WATCHED:
            return real

        def call(*arguments: Any) -> Any:
            result = real(*arguments)
            if name == "open":
                self._paths[result] = arguments[0]
            elif name == "fsync":
                self._note_sync(arguments[0])
            return result

        return lambda *arguments: self._hook(name, lambda: call(*arguments))

    def _note_sync(self, descriptor: int) -> None:
        status, path = os.fstat(descriptor), Path(self._paths[descriptor])
        self._held.append(os.dup(descriptor))
        if stat.S_ISDIR(status.st_mode):
            entries = {each.name: (each.stat().st_ino, each.is_dir()) for each in path.iterdir()}
            self._synced_names[status.st_ino] = entries
        else:
            self._synced_bytes[status.st_ino] = path.read_bytes()

    def _synced(self, folder: int, prefix: str) -> Iterator[tuple[str, bytes]]:
        for name, (inode, is_folder) in self._synced_names.get(folder, {}).items():
            if is_folder:
                yield from self._synced(inode, f"{prefix}{name}/")
            else:
                yield prefix + name, self._synced_bytes.get(inode, b"")
