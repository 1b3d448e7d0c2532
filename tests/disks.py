"""A small disk and a fast clock, both imitated, for one store."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

from diskreplay.storage import posix
from diskreplay.storage.posix import PosixBackend

_BLOCK = 4096


def bytes_under(folder):
    """What the files under `folder` take, in whole blocks."""
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            try:
                total += -(-os.stat(f"{parent}/{file}").st_size // _BLOCK) * _BLOCK
            except FileNotFoundError:
                continue
    return total


class SmallDisk:
    """Refuses to write past `size`. Under a quota, the file system still reports much room."""

    def __init__(self, monkeypatch, folder, size, *, quota=False):
        self.folder, self.size, self.refusals = folder, size, 0
        real = posix._write_synced

        def write(path, pieces):
            data = b"".join(pieces)
            if len(data) > self.free():
                self.refusals += 1
                number = errno.EDQUOT if quota else errno.ENOSPC
                raise OSError(number, os.strerror(number))
            real(path, [data])

        monkeypatch.setattr(posix, "_write_synced", write)
        monkeypatch.setattr(PosixBackend, "free_bytes", lambda _: 10**12 if quota else self.free())

    def free(self):
        return max(self.size - bytes_under(self.folder), 0)

    def fill(self):
        """As if another program took all that is free."""
        self.size = bytes_under(self.folder)


class Clock:
    """Time passes only in `sleep`, for upkeep and for the ages of files."""

    def __init__(self, monkeypatch, folder):
        self._folder, self._now, self._written = Path(folder), 0.0, {}
        real = PosixBackend.find

        def find(backend, folder):
            return {
                name: found._replace(age=self._now - self._written.get(name, self._now))
                for name, found in real(backend, folder).items()
            }

        monkeypatch.setattr(PosixBackend, "find", find)
        time = SimpleNamespace(monotonic=lambda: self._now)
        monkeypatch.setattr("diskreplay.write.upkeep.time", time)
        # So that a flush returns only when the upkeep that it began is done.
        background = SimpleNamespace(schedule=lambda action, _: action(), stop=lambda: None)
        threads = SimpleNamespace(Background=lambda: background, uninterrupted=lambda call: call())
        monkeypatch.setattr("diskreplay.write.upkeep.threads", threads)

    def sleep(self, seconds):
        for folder in ("index", "segments", "staging"):
            for parent, _, files in os.walk(self._folder / folder):
                prefix = os.path.relpath(parent, self._folder)
                for file in files:
                    self._written.setdefault(f"{prefix}/{file}", self._now)
        self._now += seconds
