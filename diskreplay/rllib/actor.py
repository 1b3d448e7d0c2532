"""`ReplayActor`. Importing this module needs Ray."""

import contextlib
import shutil
import signal
from pathlib import Path
from typing import Any

import psutil

from diskreplay._runtime import processes, temporary_folders
from diskreplay._util import extras
from diskreplay.rllib.local import LocalReplayBuffer
from diskreplay.storage.locations import Location

ray = extras.require("ray", "ray")


class ReplayActor(LocalReplayBuffer):
    """One shard as a Ray actor: `ReplayActor.remote(...)` takes `LocalReplayBuffer`'s arguments.

    Ray restarts it if it dies, with all that it had flushed. Give each shard a `path` of its own
    that every node can reach. Without one, its data is in a temporary folder of its node.
    """

    def __init__(self, *arguments: Any, path: Location | None = None, **options: Any) -> None:
        self._temp_folder: Path | None = None
        self._close_at_shutdown = False
        if path is None:
            path = self._temp_folder = _own_folder()
            self._watch_for_sigterm()
        super().__init__(*arguments, path=path, **options)

    def close(self) -> None:
        """Flush and close. A temporary folder is removed."""
        super().close()
        if self._temp_folder is not None:
            shutil.rmtree(self._temp_folder, ignore_errors=True)

    def __ray_shutdown__(self) -> None:
        """Ray calls this when the last handle goes, but also after a SIGTERM, before a restart."""
        if self._close_at_shutdown:
            self.close()

    def _watch_for_sigterm(self) -> None:
        """Keep the temporary folder after a SIGTERM, since the restarted actor needs it."""
        ray_handler = signal.getsignal(signal.SIGTERM)

        def handle(*arguments: Any) -> None:
            self._close_at_shutdown = False
            if callable(ray_handler):
                ray_handler(*arguments)

        with contextlib.suppress(ValueError):  # In a threaded actor, only `close` removes the data.
            signal.signal(signal.SIGTERM, handle)
            self._close_at_shutdown = True


def _own_folder() -> Path:
    """The actor's temporary folder, which outlives its process, since Ray may restart it.

    An actor cannot clear up after `ray.kill`. So the next one on the node does, and once the node
    has stopped, whoever next makes a temporary folder.
    """
    parents = psutil.Process().parents()
    raylet = next((process for process in parents if process.name() == "raylet"), parents[0])
    node = processes.name_of(raylet.pid)
    temporary_folders.remove_orphans()
    pattern = temporary_folders.folder_named("actor-*", node)
    for folder in pattern.parent.glob(pattern.name):
        if _is_dead(folder.stem.rpartition("-")[2]):
            shutil.rmtree(folder, ignore_errors=True)
    folder = temporary_folders.folder_named(
        f"actor-{ray.get_runtime_context().get_actor_id()}", node
    )
    folder.mkdir(0o700, exist_ok=True)
    return folder


def _is_dead(actor_id: str) -> bool:
    """Whether Ray will never restart it. Ray's public call for this needs the dashboard."""
    actor = extras.require("ray._private.state", "ray").actors(actor_id)
    return not actor or actor["State"] == "DEAD"


# Calls are not retried: an `add_batch` that died after its commit would be stored twice.
ACTOR_CLASS = ray.remote(num_cpus=0, max_restarts=-1)(ReplayActor)
