"""The part of a dataset's `state_dict()` that says which samplers and tables it fits."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.offline.mixture import Mixture, shares_of
from diskreplay.sampling import sampler_state
from diskreplay.sampling.batcher import Batcher
from diskreplay.sampling.sampler import Sampler
from diskreplay.storage import fields


def identity_of(batcher: Batcher) -> dict[str, Any]:
    """Return what `checking` compares, as JSON."""
    ids = batcher.episode_ids
    episodes = None if ids is None else hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()
    identity = batcher.read(
        lambda _: sampler_state.identity_of(batcher.selector_state, batcher.view)
    )
    return identity | {"episodes": episodes}


def refuse_other_shares(source: Sampler | Mixture, saved: Sequence[float]) -> None:
    """Raise unless these are the source's `shares_of`, apart from rounding."""
    own = shares_of(source)
    if not all(math.isclose(*pair) for pair in zip(saved, own, strict=True)):
        raise UsageError(
            f"This state is of a mixture with shares={list(saved)}, and this one has {own}. Make "
            "it with the same shares, or go on without the state, with set_epoch()."
        )


@contextlib.contextmanager
def checking(batchers: Sequence[Batcher], state: Mapping[str, Any]) -> Iterator[None]:
    """Raise unless `state["samplers"]` fits. The block reads the rest, which may be malformed."""
    try:
        if len(state["samplers"]) != len(batchers):
            raise UsageError(
                f"This state is of {len(state['samplers'])} samplers, and this dataset has "
                f"{len(batchers)}. Make the dataset with the same samplers."
            )
        for batcher, saved in zip(batchers, state["samplers"], strict=True):
            own = identity_of(batcher)
            # Any rank may load the state of any other.
            place = {
                name: own["options"][name] for name in {"rank", "world_size"} & {*own["options"]}
            }
            in_place = {**saved, "options": saved["options"] | place}
            sampler_state.refuse_other_options(batcher.view, batcher.selector_state, in_place)
            sampler_state.refuse_other_table(batcher.handle, saved)
            if saved["episodes"] != own["episodes"]:
                raise UsageError(
                    "This state is of a sampler with other `episodes`. Make it with the same ones."
                )
        yield
    except UsageError:
        raise
    except fields.MALFORMED as error:
        raise UsageError(
            f"This is not the state_dict() of such a dataset ({error!r}). Nothing was changed."
        ) from error
