"""A buffer's priorities: where they come from, and where they are saved.

They are in a prioritized sampler while there is one. It saves them in the store, but only from the
buffer's first add on, and not in a temporary store. Without a sampler, the buffer *holds* those
that the store does not have, such as a pickle's.
"""

from collections.abc import Callable, Hashable
from functools import cached_property

from diskreplay.integrations._buffer_store import BufferStore
from diskreplay.sampling.sampler import Sampler, batcher_of
from diskreplay.sampling.selectors import Prioritized
from diskreplay.storage import names
from diskreplay.store.store import handle_of

# The name of the priorities, unless the run is shared.
_NAME = "sb3"
# The key for a name: in a model's note its own, and in the table's attrs the latest run's.
_NOTE_KEY, _ATTRS_KEY = "priorities", "sb3_priorities"


class BufferPriorities(BufferStore):
    """The part of `DiskReplayBuffer` that keeps priorities, whichever model it serves."""

    # The sampler in use, after the options that it was made for.
    _prioritized: tuple[Hashable, Sampler] | None = None
    # A `Batcher.priority_state`, which is "" for a pickle without priorities. With None, the
    # store's count.
    _held_priorities: str | None = None

    def flush(self) -> None:
        """On return, all that was added survives a power loss, and so do the priorities."""
        super().flush()
        if self._prioritized is not None:
            self._prioritized[1].flush()

    def close(self) -> None:
        """Save the priorities, and close the store."""
        self._close_prioritized()
        super().close()

    def _prioritized_sampler(self, options: Hashable, make: Callable[[], Sampler]) -> Sampler:
        """The one for these options. A new one, from `make`, takes the priorities over."""
        if self._prioritized is None or self._prioritized[0] != options:
            self._require_run()
            self._close_prioritized()
            self._give_priorities_to(sampler := make())
            self._prioritized, self._held_priorities = (options, sampler), None
        return self._prioritized[1]

    def _priority_state(self) -> str:
        """The priorities for a pickle, or "" if there are none."""
        if self._prioritized is not None:
            return batcher_of(self._prioritized[1]).priority_state()
        if self._held_priorities is not None or not self._has_saved_priorities():
            return self._held_priorities or ""
        with self._plain_sampler() as sampler:
            batcher_of(sampler).load_saved_priorities(self._saved_name(sampler))
            return batcher_of(sampler).priority_state()

    def _begin_writing(self) -> None:
        """The store gets loaded priorities together with their steps, in case of an early kill."""
        self._close_prioritized()
        super()._begin_writing()
        if self._place.shared and (model := self._model()) is not None:
            # A checkpoint from before the first draw must lead to the priorities that follow.
            model.note.setdefault(_NOTE_KEY, self._priority_name)
        held = self._held_priorities
        if held is not None and self._saves_priorities():
            if held or self._has_saved_priorities():
                with self._plain_sampler() as sampler:
                    self._give_priorities_to(sampler)
            self._held_priorities = None

    def _give_priorities_to(self, sampler: Sampler) -> None:
        batcher, saves = batcher_of(sampler), self._saves_priorities()
        source = self._saved_name(sampler)
        if saves:
            # As shared ones, so that the last save of a replaced run does not end the saving.
            batcher.start_saving_priorities(self._priority_name, shared=True)
        if self._held_priorities is not None:
            batcher.load_priority_state(self._held_priorities)
        elif not saves or source != self._priority_name:
            batcher.load_saved_priorities(source)
        if saves:
            sampler.flush()  # First, so that the latest run's name never lacks the priorities.
            if (model := self._model()) is not None:
                model.note[_NOTE_KEY] = self._priority_name
            if self.store.attrs.get(_ATTRS_KEY, _NAME) != self._priority_name:
                self.store.update_attrs({_ATTRS_KEY: self._priority_name})

    def _close_prioritized(self) -> None:
        if self._prioritized is not None:
            sampler = self._prioritized[1]
            if not self._saves_priorities():
                self._held_priorities = batcher_of(sampler).priority_state()
            sampler.close()
            self._prioritized = None

    def _plain_sampler(self) -> Sampler:
        """One that only moves priorities, which depend on neither the view nor alpha."""
        return Sampler(self.store, selector=Prioritized(), columns=[])

    def _saves_priorities(self) -> bool:
        return self._is_writing and self._folder is None

    def _has_saved_priorities(self) -> bool:
        return bool(handle_of(self.store).backend.list(names.PRIORITIES))

    def _saved_name(self, sampler: Sampler) -> str:
        """That of the priorities to go on with: its checkpoint's, or else the latest run's."""
        if (noted := self._noted_name()) and batcher_of(sampler).has_saved_priorities(noted):
            return noted
        return str(self.store.attrs.get(_ATTRS_KEY, _NAME))

    def _noted_name(self) -> str | None:
        return None if (model := self._model()) is None else model.note.get(_NOTE_KEY)

    @cached_property
    def _priority_name(self) -> str:
        """A shared model gets one of its own, and keeps it through restarts."""
        if not self._place.shared:
            return _NAME
        noted = self._noted_name() or _NAME
        return f"{_NAME}-{names.unique()}" if noted == _NAME else noted
