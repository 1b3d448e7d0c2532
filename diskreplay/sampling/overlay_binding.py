"""Binds a sampler's options to its table's schema as its overlay extends it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UsageError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.batch_reader import View, added_keys
from diskreplay.sampling.overlay.columns import extended
from diskreplay.sampling.overlay.overlaid_steps import overlaid
from diskreplay.sampling.overlay.values import OverlayValues
from diskreplay.sampling.selectors import Prioritized, Selector, Weighted
from diskreplay.sampling.step_filter import StepFilter
from diskreplay.sampling.windows import Windows
from diskreplay.segment.paths import keys_by_name, leaves, part_at
from diskreplay.segment.schema import PRIORITIES, REWARDS, Schema
from diskreplay.store.handle import Handle


class _Schemas(NamedTuple):
    """The table's schema, and that schema as extended by this many columns of the overlay."""

    stored: Schema
    overlay_column_count: int
    extended: Schema


class OverlayBinding:
    """What one sampler knows of its overlay. The caller holds the store reader's lock.

    An overlay gains columns while its samplers live. `is_outdated` tells when the view must be
    bound again, to the result of `schema_for`.
    """

    def __init__(
        self,
        overlay: OverlayValues,
        handle: Handle,
        view: View,
        selector: Selector,
        extras: Sequence[str],
        step_filter: StepFilter,
    ) -> None:
        self._overlay = overlay
        self._handle = handle
        self._view = view
        self._added_keys = added_keys(view, extras, has_weights=isinstance(selector, Prioritized))
        self._cached_columns = _cached_columns(selector, step_filter, self._added_keys)
        self._schemas: _Schemas | None = None
        # A table's steps, the schema of both, and the steps with the overlay's columns.
        self._overlaid: tuple[LiveSteps, Schema, LiveSteps] | None = None

    def is_outdated(self) -> bool:
        """Whether the overlay has gained columns since `schema_for`. Raises if it is closed."""
        self._overlay.require_open()
        column_count = len(self._overlay.file.refresh().columns)
        return self._schemas is None or self._schemas.overlay_column_count != column_count

    def schema_for(self, stored: Schema) -> Schema:
        """Return the table's schema with the overlay's columns. Raises if they do not suit."""
        columns, last = self._overlay.columns, self._schemas
        if last is None or last.stored is not stored or last.overlay_column_count != len(columns):
            schema = extended(stored, columns.values())
            known_keys = keys_by_name(schema.tree)
            for name, option in self._cached_columns.items():
                paths = leaves(part_at(schema.tree, known_keys[name])) if name in known_keys else []
                if not columns.keys().isdisjoint(paths):
                    raise UsageError(
                        f"{option} goes by the table's own {name!r}, and would miss the overlay's "
                        "updates of it. Update another name, or change the table with add_column."
                    )
            self._schemas = last = _Schemas(stored, len(columns), schema)
        return last.extended

    def options_for(self, schema: Schema, names: list[str] | None) -> tuple[View, list[str] | None]:
        """Return the view and the `columns` to bind to the result of `schema_for`.

        A learner draws before its first update. Until then, names that the table lacks are left
        out. Afterwards they are errors, as they are without an overlay.
        """
        view, known = self._view, {*keys_by_name(schema.readable), *self._added_keys}
        offsets = (view.offsets or {}) if isinstance(view, Windows) else {}
        unknown = [name for name in [*(names or ()), *offsets] if name not in known]
        if unknown and self._overlay.columns:
            raise SchemaError(
                f"Neither the table nor the overlay has a column {listed(unknown)}. Choose from "
                f"{listed(list(schema.readable))}, or update all names before the next draw."
            )
        if unknown and isinstance(view, Windows):
            known_offsets = {name: offsets[name] for name in offsets if name in known}
            view = dataclasses.replace(view, offsets=known_offsets or None)
        return view, names and [name for name in names if name in known]

    def steps_for(self, schema: Schema, steps: LiveSteps) -> LiveSteps:
        """Return the steps with the overlay's columns. Views cache by them, so they are kept."""
        if self._overlaid is None or self._overlaid[:2] != (steps, schema):
            handle = self._handle
            result = overlaid(steps, schema, self._overlay.file, lambda: handle.catalog_version)
            self._overlaid = steps, schema, result
        return self._overlaid[2]


def _cached_columns(
    selector: Selector, step_filter: StepFilter, added: Sequence[str]
) -> dict[str, str]:
    """Return the columns that a sampler reads once and remembers, with the option for each."""
    options = dict.fromkeys(dict(step_filter.where or ()), "where")
    if isinstance(selector, Weighted) and selector.by != "episode":
        options[selector.by] = "Weighted"
    if isinstance(selector, Prioritized):
        options[PRIORITIES] = "Prioritized"
    if "returns_to_go" in added:
        options[REWARDS] = "returns_to_go"
    return options
