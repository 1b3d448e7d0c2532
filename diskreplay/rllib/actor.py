"""`ReplayActor`. Importing this module needs Ray."""

import contextlib
import multiprocessing.util
import os
import shutil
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
        self._own_folder = None
        if path is None:
            # The id stays the same over restarts.
            name = f"diskreplay-actor-{ray.get_runtime_context().get_actor_id()}"
            path = self._own_folder = os.path.join(tempfile.gettempdir(), name)
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            multiprocessing.util.Finalize(None, shutil.rmtree, (path, True), exitpriority=50)
        super().__init__(*arguments, path=path, **options)

    def close(self) -> None:
        """Flush and close. A temporary folder is removed."""
        super().close()
        if self._own_folder is not None:
            shutil.rmtree(self._own_folder, ignore_errors=True)


# Calls are not retried: an `add_batch` that died after its commit would be stored twice.
ACTOR_CLASS = ray.remote(num_cpus=0, max_restarts=-1)(ReplayActor)
