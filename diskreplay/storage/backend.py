"""The writing side of a backend, which extends the reading side in readable_backend.py."""

from collections.abc import Iterable
from typing import Protocol

from diskreplay.storage.readable_backend import Bytes, ReadableBackend


class Backend(ReadableBackend, Protocol):
    """A place whose files can also be created, renamed and deleted.

    A change that raises an `OSError` may still have happened. "Durably" means that the change
    survives a power loss once the method has returned.
    """

    def under(self, folder: str) -> "Backend":
        """Return a backend whose root is `folder`."""

    def check_writable(self) -> None:
        """Raise unless this place supports the atomic `create`. Leaves no file behind."""

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        """Durably write a file whose name nobody else uses, and that nothing refers to yet.

        Raises FileNotFoundError if garbage collection deletes the file while it is being written.
        """

    def create(self, name: str, pieces: Iterable[Bytes]) -> bool:
        """Durably and atomically create a file, unless its name is taken. Return whether it did.

        Of several writers that create the same name, only one succeeds. Commits rest on this.
        """

    def create_folder(self, folder: str, marker: str) -> None:
        """Create `folder` together with an empty file `marker`, unless it holds files already."""

    def touch(self, name: str, data: bytes = b"") -> None:
        """Write a file without waiting for the disk. A failure may leave the file incomplete.

        If the name is taken, a backend may keep the old file or replace it.
        """

    def copy(self, old: str, new: str) -> None:
        """Durably copy or link a file to a name that nobody else uses. Raises if it is missing."""

    def move(self, old: str, new: str) -> None:
        """Durably rename a file, which has at least one name throughout. Raises if it is absent."""

    def sync(self, folder: str) -> None:
        """Make the names that are now in `folder` durable, whichever process created them."""

    def delete(self, name: str) -> None:
        """Delete a file. A missing file is not an error."""

    def free_bytes(self) -> int | None:
        """Return an upper bound on the bytes that can still be written; None if there is none."""
