"""Ties a buffer to its algorithm's iterations and checkpoints, which RLlib leaves it out of."""

import weakref
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from diskreplay.integrations._buffer_place import for_checkpoints
from diskreplay.integrations._buffer_store import BufferStore

# The key of the buffer's note in the algorithm's state.
_NOTE = "diskreplay"
_ITERATION = "training_iteration"


class _Callback(RLlibCallback):
    def on_algorithm_init(self, *, algorithm: Any, **others: Any) -> None:
        """Refuse now what would otherwise fail at the first update."""
        if (buffer := _buffer_of(algorithm)) is not None:
            buffer._refuse_unsupported(algorithm)  # noqa: SLF001

    def on_train_result(self, *, algorithm: Any, **others: Any) -> None:
        """Flush, so that no checkpoint is ahead of the buffer, and since Tune kills its trials."""
        if (buffer := _buffer_of(algorithm)) is not None:
            buffer.flush()


def install(algorithm: Any) -> None:
    """Once for each algorithm. The hooks serve whichever buffer it has when they are called.

    Every way to save or restore an algorithm goes through its `get_state` and `set_state`, and no
    callback sees those.
    """
    if any(isinstance(callback, _Callback) for callback in algorithm.callbacks):
        return
    algorithm.callbacks.append(_Callback())
    config = vars(algorithm.config)  # The config itself is frozen by now.
    config["replay_buffer_config"] = for_checkpoints(config.get("replay_buffer_config") or {})
    kind, reference = type(algorithm), weakref.ref(algorithm)

    def get_state(*arguments: Any, **options: Any) -> Any:
        state = kind.get_state(reference(), *arguments, **options)
        if (buffer := _buffer_of(reference())) is not None:
            state[_NOTE] = buffer._note_to_save(reference())  # noqa: SLF001
        return state

    def set_state(state: Any) -> None:
        kind.set_state(reference(), state)
        if _ITERATION in state and (buffer := _buffer_of(reference())) is not None:
            buffer._restore_note(reference(), state.get(_NOTE))  # noqa: SLF001

    algorithm.get_state, algorithm.set_state = get_state, set_state


def is_being_built(algorithm: Any) -> bool:
    """Whether the algorithm's constructor is still running, which also runs `on_algorithm_init`."""
    return not hasattr(algorithm, "_monitor")  # The last thing that `Trainable.__init__` sets.


def is_recurrent(algorithm: Any) -> bool:
    """Whether the algorithm's module has a state. Its environment runners must exist."""
    runners = algorithm.env_runner_group
    return any(runners.foreach_env_runner(lambda runner: runner.module.is_stateful()))


def _buffer_of(algorithm: Any) -> Any:
    buffer = algorithm.local_replay_buffer
    return buffer if isinstance(buffer, BufferStore) else None
