"""Builds and loads a sampler's `state_dict()`: all that its stream of batches depends on, as JSON.

| Key | Holds |
|---|---|
| format | The version of this layout |
| options | The view's, the selector's and the filter's, which the loading sampler must match |
| table | The store's id and the table's name |
| reservations | Which writer reserved which step ids. It tells diverged copies of a store apart. |
| random | The `Randomness` |
| selector | The picker's state: a shuffled epoch, the priorities, or None |
| loader | The `LoaderProgress` |

States of earlier releases may lack "reservations", "loader", and some of the options.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from diskreplay._util.validation import listed
from diskreplay.errors import UsageError
from diskreplay.sampling.batch_reader import View
from diskreplay.sampling.goals import Goals
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Shuffled, Weighted, named_shares
from diskreplay.storage import ancestry, fields
from diskreplay.store.handle import Handle

_FORMAT = 1
# A state has these options only if they are set.
_UNSET_OPTIONS: dict[str, Any] = {"where": None, "newest": None}


def identity_of(selector_state: SelectorState, view: View) -> dict[str, Any]:
    """Return the part of a state that says which samplers it fits."""
    return {
        "format": _FORMAT,
        "options": _options_of(view, selector_state),
        "table": _table_identity(selector_state.handle),
        "reservations": ancestry.owners_as_json(selector_state.handle.reader.state.reservations),
    }


def state_of(selector_state: SelectorState, view: View) -> dict[str, Any]:
    """Return the state dict. The caller holds the store reader's lock."""
    return {
        **identity_of(selector_state, view),
        "random": selector_state.randomness.state(),
        "selector": selector_state.picker.state(selector_state.randomness),
        "loader": selector_state.loaders.progress().to_json(),
    }


def restore(selector_state: SelectorState, view: View, state: Mapping[str, Any]) -> None:
    """Load all of a state dict, or raise `UsageError` and change nothing."""
    try:
        refuse_other_options(view, selector_state, state)
        loader_has_ids = "loader" in state and state["loader"]["runs"] is not None
        if state["selector"] is not None or loader_has_ids:
            refuse_other_table(selector_state.handle, state)
        randomness = Randomness.from_state(state["random"])
        progress = LoaderProgress.from_json(state["loader"]) if "loader" in state else None
        # This is the first change, and the last thing that can fail.
        selector_state.picker.restore(state["selector"], randomness)
    except UsageError:
        raise
    except fields.MALFORMED as error:
        raise UsageError(
            f"This is not what state_dict() returned ({error!r}). Nothing was changed."
        ) from error
    # Whether this sampler is a copy does not depend on which sampler saved the state.
    randomness.is_copy = selector_state.randomness.is_copy
    selector_state.randomness = randomness
    if progress is not None:
        selector_state.loaders.load(progress)


def _options_of(view: View, selector_state: SelectorState) -> dict[str, Any]:
    """Return the options that must match on loading. Those of `Prioritized` may differ."""
    selector = selector_state.selector
    options = {"view": type(view).__name__, **dataclasses.asdict(view)}
    options["selector"] = type(selector).__name__
    if isinstance(selector, Shuffled):
        options |= dataclasses.asdict(selector)
    elif isinstance(selector, Weighted):
        options |= {"by": selector.by, "shares": named_shares(selector)}
    return _as_json(options | selector_state.step_filter.options())


def _default_options(options_class: Any) -> dict[str, Any]:
    """Return a dataclass's defaults, which stand in for options that are newer than a state."""
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(options_class)
        if field.default is not dataclasses.MISSING
    }
    return _as_json(defaults)


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to JSON's types, so that a tuple equals the list that it is saved as."""
    return dict(json.loads(json.dumps(options)))


def _table_identity(handle: Handle) -> list[str]:
    return [handle.store_reader.log.index.store_id, handle.name]


def refuse_other_options(
    view: View, selector_state: SelectorState, state: Mapping[str, Any]
) -> None:
    """Raise unless the state has this format, and was saved by a sampler with these options."""
    if state["format"] != _FORMAT:
        raise UsageError(f"This state has format {state['format']!r}. Upgrade diskreplay.")
    options = _UNSET_OPTIONS | _options_of(view, selector_state)
    saved_options = _UNSET_OPTIONS | _default_options(type(view)) | state["options"]
    if saved_goals := saved_options.get("goals"):
        saved_options["goals"] = {
            name: _default_options(Goals) | goal for name, goal in dict(saved_goals).items()
        }
    for name, value in options.items():
        saved_value = saved_options[name]
        if saved_value != value:
            raise UsageError(
                f"This state is of a sampler with {name}={saved_value!r}, and this one has "
                f"{value!r}. Make the sampler with the same options."
            )
    if unknown := [name for name in saved_options if name not in options]:
        raise UsageError(f"This state has the option {listed(unknown)}. Upgrade diskreplay.")


def refuse_other_table(handle: Handle, state: Mapping[str, Any]) -> None:
    """Raise if the state's step ids mean other steps in this handle's table."""
    if list(state["table"]) != _table_identity(handle):
        raise UsageError(
            "This state is of another store or table, where its step ids mean other steps. "
            "Open the store that it was taken from, or a copy of that."
        )
    saved_reservations = ancestry.reservations_from_json(state.get("reservations", ()))
    if not ancestry.reservations_agree(saved_reservations, handle.reader.state.reservations):
        raise UsageError(
            "This state is of a copy of this store, and each has had other steps added since, so "
            "its step ids mean other steps here. Open the store that it was taken from."
        )
