"""The way in: checks what users add to a table, whole, before the appender gets it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array
from diskreplay.errors import CapacityError, SchemaError, UsageError, WrongTypeError
from diskreplay.segment import column as values
from diskreplay.segment.schema import NEXT_OBS, Schema, Steps
from diskreplay.storage.index import Index
from diskreplay.store.table import Table
from diskreplay.write import forms
from diskreplay.write.appender import WHOLE, Appender, Part
from diskreplay.write.capacity import StepSize
from diskreplay.write.pending import Pending
from diskreplay.write.writer import Writer, with_capacity

P = ParamSpec("P")
T = TypeVar("T")
_Form = Callable[[Schema, object], Steps]

# For the estimate of RAM, until a commit shows how long timeslices really are.
_GUESSED_SLICES_PER_STEP = 0.001


def _adding(method: Callable[Concatenate["Intake", P], T]) -> Callable[Concatenate["Intake", P], T]:
    """Wait for room, during which other threads can draw, and then call with the gate."""

    @functools.wraps(method)
    def call(self: "Intake", /, *arguments: P.args, **options: P.kwargs) -> T:
        session = self._table.session
        session.require_writer().make_room()
        action = functools.partial(method, **options) if options else method
        return session.gate.run(action, self, *arguments)

    return call


class Intake:
    """The adding methods of `Store`, for one table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._checked_at: Index | None = None
        self._estimate_is_sound = False
        self._recorders = itertools.count()
        # By stream: the meta of its first episode, until there is an appender to keep it.
        self._first_metas: dict[int, str] = {}

    @_adding
    def add_episode(self, columns: object, meta: object, part: Part = WHOLE) -> int:
        """See `Store.add_episode`."""
        if not isinstance(meta, Mapping | None):
            raise SchemaError(f"meta must be a dict, got a {type(meta).__name__}.")
        meta_json = values.to_json("meta", meta or {})
        writer, steps = self._admit(columns, forms.episode)
        may_jump = isinstance(columns, Mapping) and NEXT_OBS in columns
        return self._append(writer, Appender.add_episode, steps, meta_json, may_jump, part)

    @_adding
    def add(self, columns: object, stream: object) -> None:
        """See `Store.add`."""
        number = _stream_number(stream)
        if not forms.has_no_rows(columns):
            writer, steps = self._admit(columns, forms.rows)
            self._append(writer, Appender.add_rows, steps, number)

    @_adding
    def add_step(self, row: object, stream: object) -> None:
        """See `Store.add_step`."""
        number = _stream_number(stream)
        writer, step = self._admit(row, forms.step)
        self._append(writer, Appender.add_step, step, number)

    @_adding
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

        writer, steps = self._admit(columns, form)
        streams = np.arange(len(steps.columns[0]))
        if skipped is not None and skipped.any():
            streams = streams[~skipped]
            next_obs = steps.next_obs and [leaf[streams] for leaf in steps.next_obs]
            steps = Steps([column[streams] for column in steps.columns], next_obs)
        self._append(writer, Appender.add_vector_step, steps, streams + first_stream)

    @_adding
    def end_episode(self, stream: object) -> None:
        """See `Store.end_episode`."""
        number, writer = _stream_number(stream), self._table.session.require_writer()
        if self._table.name in writer.pending.appenders:
            self._append(writer, Appender.end_episode, number)

    def new_streams(self) -> int:
        """The first of 2**32 streams that nobody else uses."""
        return _options.LARGEST_COUNT // 2 + (next(self._recorders) << 32)

    @_adding
    def begin_episode(self, stream: int, meta: Mapping[str, object]) -> None:
        """Finish the stream's open episode, and give the next one this meta."""
        meta_json, writer = values.to_json("meta", meta), self._table.session.require_writer()
        if self._table.name in writer.pending.appenders:
            self._append(writer, Appender.begin_episode, stream, meta_json)
        else:
            self._first_metas[stream] = meta_json

    def estimate_again(self) -> None:
        """After a flush, improve on the rough estimate of a table that this handle adds to."""
        if self._checked_at is not None and (schema := self._table.schema) is not None:
            self._check_room(schema, StepSize.of_table(schema, self._table.state))

    def _append(self, writer: Writer, method: Callable[..., T], *arguments: Any) -> T:
        result: T = writer.change(Pending.append, self._table.name, method, *arguments)
        writer.added()
        return result

    def _admit(self, given: object, form: _Form) -> tuple[Writer, Steps]:
        table = self._table
        writer = table.session.require_writer()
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
        if table.name not in writer.pending.appenders:
            writer.open_table(table.name, schema, self._first_metas)
        return writer, steps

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
        writer = table.session.writer
        table.guard.watch(table.state, table.capacity, writer.upkeep if writer else None)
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
            if (asked := writer.new_capacities.get(name)) is not None:
                index = with_capacity(index, name, asked)
            if index.table(name).schema is not None:
                return index
            return index.with_table(name, replace(index.table(name), schema=schema.to_json()))

        writer.commit(change)
        return table.schema or schema


def _stream_number(stream: object) -> int:
    if type(stream) is int and 0 <= stream <= _options.LARGEST_COUNT:
        return stream
    if isinstance(stream, str):
        # No name has to be kept. Among a million open at once, two agree with a chance of 1e-7.
        return ~(str.__hash__(stream) % (1 << 63))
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
