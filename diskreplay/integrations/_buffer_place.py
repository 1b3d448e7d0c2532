"""Where a training library's replay buffer keeps its steps, and with which options."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay._util import validation
from diskreplay.errors import StoreNotFoundError, reading_index
from diskreplay.storage.index import Index
from diskreplay.storage.locations import Location, backend_for, is_url
from diskreplay.storage.log import load_newest, refuse_foreign, versions
from diskreplay.storage.s3.options import without_keys
from diskreplay.store import backing_store
from diskreplay.store.opening import checked_options
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of

# The buffer sets the others itself.
OPEN_OPTIONS = sorted(
    inspect.signature(open_store).parameters.keys() - {"path", "mode", "capacity", "version"}
)


@dataclass(frozen=True)
class Place:
    """A buffer's checked arguments. `path` is as it was given, and `location` absolute."""

    path: str | None
    location: str | None
    resume: bool = False
    shared: bool = False
    open_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(
        cls,
        path: Location | None,
        resume: object,
        shared: object,
        open_options: Mapping[str, Any],
        working_directory: str = "",
    ) -> Self:
        """From a user's arguments. A relative path is resolved now, so `chdir` is harmless."""
        backing_store.refuse_unknown_options("The buffer", open_options, OPEN_OPTIONS)
        validation.label("table", open_options.get("table", DEFAULT_TABLE))
        flags = validation.flag("resume", resume), validation.flag("shared", shared)
        if path is None:
            return cls(None, None, *flags, open_options)
        location = backend_for(path, open_options.get("storage_options")).location
        if _is_relative(text := os.fsdecode(path)) and working_directory:
            location = backend_for(os.path.join(working_directory, text)).location
        return cls(text, location, *flags, open_options)

    @property
    def table(self) -> str:
        """The table's name."""
        return str(self.open_options.get("table", DEFAULT_TABLE))

    @property
    def is_relative(self) -> bool:
        """Whether the path names another folder in another working directory."""
        return self.path is not None and _is_relative(self.path)

    @property
    def storage_options(self) -> Any:
        """As in `diskreplay.open`."""
        return self.open_options.get("storage_options")

    def check_options(self) -> None:
        """Raise for values that `open` would refuse."""
        others = self.open_options.keys() - {"table", "storage_options"}  # `checked` saw those.
        checked_options(**{name: self.open_options[name] for name in others})

    def check_path(self) -> None:
        """Raise if a local path is a file, or a folder with other things. It writes nothing."""
        if self.location is not None and not is_url(self.location):
            backend = backend_for(self.location)
            with reading_index(self.location):
                if not versions(backend):
                    refuse_foreign(backend)

    def open(self, location: str) -> Store:
        """Open the table for writing at `location`, which is the buffer's own or one within it."""
        store = backing_store.open_at(location, self.open_options, is_shared=self.shared)
        handle_of(store).serve_replay_buffer()
        return store

    def open_temporary(self, folder: TemporaryFolder, buffer: object) -> Store:
        """Open the table for writing in `folder`, for a `buffer` that has no path."""
        store = backing_store.open_temporary(folder, buffer, self.open_options)
        handle_of(store).serve_replay_buffer()
        return store

    def index_at(self, location: str) -> Index | None:
        """The newest version of the store there, if there is one. It writes nothing."""
        try:
            with reading_index(location):
                return load_newest(backend_for(location, self.storage_options))
        except StoreNotFoundError:
            return None

    def plain_values(self) -> dict[str, Any]:
        """The arguments of `checked`, for a pickle. The table itself has its codecs."""
        options = for_checkpoints(self.open_options)
        options.pop("codecs", None)
        if options.get("flush_on") is not None:
            options["flush_on"] = list(map(int, options["flush_on"]))
        flags = {"resume": self.resume, "shared": self.shared}
        return {"path": self.location, **flags, "open_options": options}


def for_checkpoints(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A buffer's arguments without credentials, since checkpoints hold them and get passed on."""
    if not (storage_options := arguments.get("storage_options")):
        return dict(arguments)
    return {**arguments, "storage_options": without_keys(storage_options)}


def _is_relative(path: str) -> bool:
    return not is_url(path) and not os.path.isabs(os.path.expanduser(path))
