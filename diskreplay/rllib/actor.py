"""`ReplayActor`. Importing this module needs Ray."""

import contextlib
import os
import shutil
import signal
import tempfile
from typing import Any

from diskreplay import _extras
from diskreplay.rllib.local import LocalReplayBuffer
from diskreplay.storage.locations import Location

ray = _extras.require("ray", "ray")


class ReplayActor(LocalReplayBuffer):
    """One shard as a Ray actor: `ReplayActor.remote(...)` takes `LocalReplayBuffer`'s arguments.

    Ray restarts it if it dies, with all that it had flushed. Give each shard a `path` of its own
    that every node can reach. Without one, its data is in a temporary folder of its node.
    """

    def __init__(self, *arguments: Any, path: Location | None = None, **options: Any) -> None:
        self._temp_folder, self._close_at_shutdown = None, False
        if path is None:
            # The actor id survives restarts, so a restarted actor finds its folder.
            name = f"diskreplay-actor-{ray.get_runtime_context().get_actor_id()}"
            path = self._temp_folder = os.path.join(tempfile.gettempdir(), name)
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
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


# Calls are not retried: an `add_batch` that died after its commit would be stored twice.
ACTOR_CLASS = ray.remote(num_cpus=0, max_restarts=-1)(ReplayActor)
