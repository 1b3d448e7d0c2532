"""A sampler's `state_dict`: all that its stream of batches depends on, as JSON."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from diskreplay._util.validation import listed
from diskreplay.errors import UsageError
from diskreplay.sampling.batch_reader import View
from diskreplay.sampling.loader_progress import LoaderProgress
from diskreplay.sampling.randomness import Randomness
from diskreplay.sampling.selector_state import SelectorState
from diskreplay.sampling.selectors import Selector, Shuffled, Weighted, named_shares
from diskreplay.storage import ancestry, fields

_FORMAT = 1


def state_of(selector_state: SelectorState, view: View) -> dict[str, Any]:
    """The caller holds the source's gate."""
    return {
        "format": _FORMAT,
        "options": _options_of(view, selector_state.selector),
        "table": _table_of(selector_state),
        "reservations": ancestry.owners_as_json(selector_state.handle.reader.state.reservations),
        "random": selector_state.randomness.state(),
        "selector": selector_state.picker.state(selector_state.randomness),
        "loader": selector_state.loaders.progress().to_json(),
    }


def restore(selector_state: SelectorState, view: View, state: Mapping[str, Any]) -> None:
    """Load all of a state, or raise and change nothing."""
    try:
        _refuse_foreign(selector_state, view, state)
        randomness = Randomness.from_state(state["random"])
        progress = LoaderProgress.from_json(state["loader"]) if "loader" in state else None
        selector_state.picker.restore(state["selector"], randomness)
    except UsageError:
        raise
    except fields.MALFORMED as error:
        raise UsageError(
            f"This is not what state_dict() returned ({error!r}). Nothing was changed."
        ) from error
    randomness.is_copy = selector_state.randomness.is_copy
    selector_state.randomness = randomness
    if progress is not None:
        selector_state.loaders.loaded = selector_state.loaders.last = progress


def _options_of(view: View, selector: Selector) -> dict[str, Any]:
    share = dataclasses.asdict(selector) if isinstance(selector, Shuffled) else {}
    if isinstance(selector, Weighted):
        share = {"by": selector.by, "shares": named_shares(selector)}
    options = {"view": type(view).__name__, **dataclasses.asdict(view)}
    options |= {"selector": type(selector).__name__, **share}
    return _as_json(options)


def _default_options(view: View) -> dict[str, Any]:
    """What a state means by the options that did not exist when it was saved."""
    defaults = {field.name: field.default for field in dataclasses.fields(view)}
    return _as_json({n: value for n, value in defaults.items() if value is not dataclasses.MISSING})


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(options)))


def _table_of(selector_state: SelectorState) -> list[str]:
    return [selector_state.handle.store_reader.log.index.store_id, selector_state.handle.name]


def _refuse_foreign(selector_state: SelectorState, view: View, state: Mapping[str, Any]) -> None:
    if state["format"] != _FORMAT:
        raise UsageError(f"This state has format {state['format']!r}. Upgrade diskreplay.")
    own_options = _options_of(view, selector_state.selector)
    saved_options = _default_options(view) | state["options"]
    for name, own in own_options.items():
        if (saved := saved_options[name]) != own:
            raise UsageError(
                f"This state is of a sampler with {name}={saved!r}, and this one has {own!r}. "
                "Make the sampler with the same options."
            )
    if unknown := [name for name in saved_options if name not in own_options]:
        raise UsageError(f"This state has the option {listed(unknown)}. Upgrade diskreplay.")
    loader_runs = state["loader"]["runs"] if "loader" in state else None
    has_ids = state["selector"] is not None or loader_runs is not None
    if has_ids and list(state["table"]) != _table_of(selector_state):
        raise UsageError(
            "This state is of another store or table, where its step ids mean other steps. "
            "Open the store that it was taken from, or a copy of that."
        )
    saved_ids = ancestry.reservations_from_json(state.get("reservations", ()))
    own_ids = selector_state.handle.reader.state.reservations
    if has_ids and not ancestry.reservations_agree(saved_ids, own_ids):
        raise UsageError(
            "This state is of a copy of this store, and each has had other steps added since, so "
            "its step ids mean other steps here. Open the store that it was taken from."
        )
