"""`ReplayActor`: a `LocalReplayBuffer` as a Ray actor. Importing this module needs Ray."""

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
        # True only while the actor has a temporary folder and has not had a SIGTERM.
        self._close_at_shutdown = False
        if path is None:
            path = self._temp_folder = _make_actor_folder()
            self._watch_for_sigterm()
        super().__init__(*arguments, path=path, **options)

    def close(self) -> None:
        """Flush and close. A temporary folder is removed."""
        super().close()
        if self._temp_folder is not None:
            shutil.rmtree(self._temp_folder, ignore_errors=True)

    def __ray_shutdown__(self) -> None:
        """Remove the temporary folder, unless Ray is going to restart the actor.

        Ray calls this when the actor's last handle is dropped, but also after a SIGTERM.
        """
        if self._close_at_shutdown:
            self.close()

    def _watch_for_sigterm(self) -> None:
        """Keep the temporary folder after a SIGTERM, since the restarted actor needs it."""
        ray_handler = signal.getsignal(signal.SIGTERM)

        def on_sigterm(*arguments: Any) -> None:
            self._close_at_shutdown = False
            if callable(ray_handler):
                ray_handler(*arguments)

        # Only the main thread can set a handler. A threaded actor keeps its data at shutdown.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, on_sigterm)
            self._close_at_shutdown = True


def _make_actor_folder() -> Path:
    """Create the actor's temporary folder, or find it again after a restart.

    The folder must outlive the actor's process, so it is named for the actor's id and for the
    node's raylet process. An actor cannot remove its folder after `ray.kill`. So each new actor
    removes the folders of its node's dead actors. Once the raylet has ended, the next process that
    makes a temporary folder removes them all.
    """
    parents = psutil.Process().parents()
    raylet = next((process for process in parents if process.name() == "raylet"), parents[0])
    raylet_name = processes.name_of(raylet.pid)
    temporary_folders.remove_orphans()
    pattern = temporary_folders.folder_named("actor-*", raylet_name)
    for folder in pattern.parent.glob(pattern.name):
        actor_id = folder.stem.rpartition("-")[2]  # The name ends in "actor-<id>.<raylet>".
        if _is_dead(actor_id):
            shutil.rmtree(folder, ignore_errors=True)
    folder = temporary_folders.folder_named(
        f"actor-{ray.get_runtime_context().get_actor_id()}", raylet_name
    )
    folder.mkdir(0o700, exist_ok=True)
    return folder


def _is_dead(actor_id: str) -> bool:
    """Return whether Ray will never restart the actor.

    This uses a private call of Ray's, because the public one needs the dashboard.
    """
    actor = extras.require("ray._private.state", "ray").actors(actor_id)
    return not actor or actor["State"] == "DEAD"


# Calls are not retried: an `add_batch` that died after its commit would be stored twice.
ACTOR_CLASS = ray.remote(num_cpus=0, max_restarts=-1)(ReplayActor)
