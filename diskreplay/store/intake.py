"""The way in: checks what users add to a table, whole, before the appender gets it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import CapacityError, SchemaError, UsageError, WrongTypeError
from diskreplay.storage.index import Index
from diskreplay.store import forms, values
from diskreplay.store.appender import WHOLE, Appender, Part
from diskreplay.store.capacity import StepSize
from diskreplay.store.schema import NEXT_OBS, Schema, Steps
from diskreplay.store.table import Table
from diskreplay.store.writer import Writer, with_capacity

_Form = Callable[[Schema, object], Steps]

_NOTHING_ADDED = "Nothing was added."
# For the estimate of RAM, until a commit shows how long timeslices really are.
_GUESSED_SLICES_PER_STEP = 0.001


class Intake:
    """The adding methods of `Store`, for one table. The caller holds the session's lock."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._checked_at: Index | None = None
        self._estimate_is_sound = False
        self._named_streams: dict[str, int] = {}
        self._next_stream = _options.LARGEST_COUNT // 2

    def add_episode(self, columns: object, meta: object, part: Part = WHOLE) -> int:
        """See `Store.add_episode`."""
        if not isinstance(meta, Mapping | None):
            raise SchemaError(f"meta must be a dict, got a {type(meta).__name__}.")
        meta_json = values.to_json("meta", meta or {})
        writer, appender, steps = self._admit(columns, forms.episode)
        may_jump = isinstance(columns, Mapping) and NEXT_OBS in columns
        with writer.reporting(_NOTHING_ADDED):
            episode_id = appender.add_episode(steps, meta_json, may_jump=may_jump, part=part)
        writer.added()
        return episode_id

    def add(self, columns: object, stream: object) -> None:
        """See `Store.add`."""
        number = self._stream_number(stream)
        if forms.has_no_rows(columns):
            return
        writer, appender, steps = self._admit(columns, forms.rows)
        with writer.reporting(_NOTHING_ADDED):
            appender.add_rows(steps, number)
        writer.added()

    def add_step(self, row: object, stream: object) -> None:
        """See `Store.add_step`."""
        number = self._stream_number(stream)
        writer, appender, step = self._admit(row, forms.step)
        try:
            appender.add_step(step, number)
        except OSError:  # A `with` on every step would cost a tenth of this method's time.
            with writer.reporting(_NOTHING_ADDED):
                raise
        writer.added()

    def add_vector_step(self, columns: object, skip: object, first_stream: int = 0) -> None:
        """See `Store.add_vector_step`."""
        skipped = None if skip is None else _skip_mask(skip)
        if forms.has_no_rows(columns):
            return

        def form(schema: Schema, given: object) -> Steps:
            steps = forms.rows(schema, given)
            if skipped is not None and len(skipped) != len(steps.columns[0]):
                raise UsageError(
                    f"skip must have an entry for each of the {len(steps.columns[0])} "
                    f"environments, got {len(skipped)}."
                )
            return steps

        writer, appender, steps = self._admit(columns, form)
        streams = np.arange(len(steps.columns[0]))
        if skipped is not None and skipped.any():
            streams = streams[~skipped]
            next_obs = steps.next_obs and [leaf[streams] for leaf in steps.next_obs]
            steps = Steps([column[streams] for column in steps.columns], next_obs)
        with writer.reporting(_NOTHING_ADDED):
            appender.add_vector_step(steps, streams + first_stream)
        writer.added()

    def end_episode(self, stream: object) -> None:
        """See `Store.end_episode`."""
        number = self._stream_number(stream)
        writer = self._table.session.require_writer()
        writer.wait_for_room()
        if (appender := writer.appenders.get(self._table.name)) is not None:
            appender.end_episode(number)
            writer.added()

    def new_streams(self, count: int) -> int:
        """The first of `count` streams that nobody else uses."""
        self._next_stream += count
        return self._next_stream - count

    def begin_episode(self, stream: int, meta: Mapping[str, object]) -> None:
        """Finish the stream's open episode, and give the next one this meta."""
        meta_json = values.to_json("meta", meta)
        self.end_episode(stream)
        writer = self._table.session.require_writer()
        metas = writer.pending.next_metas.setdefault(self._table.name, {})
        if meta or stream in metas:
            if (appender := writer.appenders.get(self._table.name)) is not None:
                with writer.reporting(_NOTHING_ADDED):
                    appender.publish()
            metas[stream] = meta_json

    def estimate_again(self) -> None:
        """After a flush, improve on the rough estimate of a table that this handle adds to."""
        if self._checked_at is not None and (schema := self._table.schema) is not None:
            self._check_room(schema, StepSize.of_table(schema, self._table.state))

    def _admit(self, given: object, form: _Form) -> tuple[Writer, Appender, Steps]:
        table = self._table
        writer = table.session.require_writer()
        writer.wait_for_room()
        schema = table.schema or self._declare(writer, given, form)
        if schema.holds_items:
            table.refuse_items()
        steps = self._checked(schema, given, form)
        if table.session.log.index is not self._checked_at:
            table.settle_capacity()
            size = None if self._estimate_is_sound else StepSize.of_table(schema, table.state)
            if self._checked_at is None and table.capacity and (size is None or size.rough):
                size = _measure(schema, steps, form)
            self._check_room(schema, size)
        return writer, writer.appender(table.name, schema), steps

    def _checked(self, schema: Schema, given: object, form: _Form) -> Steps:
        steps = form(schema, given)
        if form is forms.episode:
            count, capacity = len(steps.columns[0]), self._table.capacity
            if capacity is not None and count > capacity:
                raise CapacityError(
                    f"An episode of {count:,} steps cannot fit the capacity of {capacity:,}. Call "
                    "resize(), or use add() to keep only its newest steps."
                )
        return steps

    def _check_room(self, schema: Schema, size: StepSize | None) -> None:
        table = self._table
        table.guard.watch(table.state, table.capacity, table.session.require_writer().upkeep)
        if table.capacity is not None and size is not None and not self._estimate_is_sound:
            table.guard.check(schema, table.state, table.capacity, size, writes=True)
            self._estimate_is_sound = not size.rough
        self._checked_at = table.session.log.index

    def _declare(self, writer: Writer, given: object, form: _Form) -> Schema:
        """Fix the table's schema by its first input, unless another writer was quicker."""
        table, name = self._table, self._table.name
        table.session.refresh()
        if table.schema is not None:
            return table.schema
        schema = Schema.infer(given, one_step=form is forms.step)
        try:
            steps = self._checked(schema, given, form)
            if table.capacity is not None:
                self._check_room(schema, _measure(schema, steps, form))
        except CapacityError:
            # Stored, it would make the next `open` refuse the capacity that the error suggests.
            writer.refused_capacities.add(name)
            raise

        def change(index: Index) -> Index:
            if name in writer.new_capacities:
                index = with_capacity(index, name, writer.new_capacities[name])
            if index.table(name).schema is not None:
                return index
            return index.with_table(name, replace(index.table(name), schema=schema.to_json()))

        writer.commit(change)
        return table.schema or schema

    def _stream_number(self, stream: object) -> int:
        if type(stream) is int and 0 <= stream <= _options.LARGEST_COUNT:
            return stream
        if isinstance(stream, str):
            return self._named_streams.setdefault(stream, -1 - len(self._named_streams))
        return _options.whole("stream", stream)


def _skip_mask(skip: object) -> Array:
    mask = _options.vector("skip", skip)
    if mask.dtype != bool:
        raise WrongTypeError(f"skip must hold booleans, one an environment, got {mask.dtype}.")
    return mask


def _measure(schema: Schema, steps: Steps, form: _Form) -> StepSize:
    rows = steps.columns
    if form is forms.step:
        dtypes = [column.layout.dtype for column in schema.columns]
        rows = [np.array([row], dtype) for row, dtype in zip(rows, dtypes, strict=True)]
    slices = 1 / len(rows[0]) if form is forms.episode else _GUESSED_SLICES_PER_STEP
    return StepSize.of_rows(schema, rows, slices)
