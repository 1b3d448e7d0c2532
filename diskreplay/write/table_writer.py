"""The writing interface: checks what is added to a table, whole, before anything changes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util import validation
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import CapacityError, SchemaError, UsageError, WrongTypeError
from diskreplay.segment.column import lossy_column, to_json
from diskreplay.segment.frames.codec import FrameCodec
from diskreplay.segment.frames.options import Codecs
from diskreplay.segment.schema import (
    NEXT_OBS,
    Columns,
    Schema,
    refuse_items,
    row_count,
    stored_schema,
    with_schema,
)
from diskreplay.storage import restoring
from diskreplay.storage.commit import CommitConflict
from diskreplay.storage.index import Index, TableState
from diskreplay.write import input_checks
from diskreplay.write.appender import WHOLE, Appender, EpisodePart
from diskreplay.write.capacity import CapacityGuard, StepSize
from diskreplay.write.codec_advice import CodecAdvice
from diskreplay.write.pending import PendingWrites
from diskreplay.write.writer import Writer

__all__ = ["WHOLE", "EpisodePart", "TableWriter", "with_capacity"]

T = TypeVar("T")
_Form = Callable[[Schema, object], Columns]

# For the estimate of RAM, until a commit shows how long timeslices really are.
_GUESSED_SLICES_PER_STEP = 0.001


class TableWriter:
    """One table of a handle that writes: its schema, its capacity, and the ways to add to it."""

    def __init__(self, writer: Writer, name: str, guard: CapacityGuard) -> None:
        self.name = name
        self.writer = writer
        # What the table was opened with, and where advice on codecs goes.
        self.codecs: Codecs = {}
        self.advise: Callable[[str], object] = partial(log.warning, "%s")
        self._advice: CodecAdvice | None = None
        # By path: the lossy columns whose rows come as packets.
        self._encoded: Mapping[str, FrameCodec] = {}
        self._guard = guard
        self._schema: Schema | None = None
        # The index at which `follow_changes` last looked.
        self._followed_at = writer.log.index
        # The capacity that a new table was opened with, until the index has the table.
        self._asked_capacity: int | None = None
        self._opened_capacity: int | None = None
        # The index at which there was last seen to be room, and whether the estimate is final.
        self._checked_at: Index | None = None
        self._estimate_is_sound = False
        self._recorders = itertools.count()
        # By stream: the meta of its first episode, until there is an appender to keep it.
        self._first_metas: dict[int, str] = {}

    @property
    def state(self) -> TableState:
        """What the handle's newest index says of the table."""
        return self.writer.log.index.table(self.name)

    @property
    def schema(self) -> Schema | None:
        """The columns, once a first add has fixed them."""
        if self._schema is None and self.state.schema is not None:
            index, location = self.writer.log.index, self.writer.log.backend.location
            self._schema = stored_schema(location, index, self.name)
        return self._schema

    @property
    def capacity(self) -> int | None:
        """The most steps that may be live."""
        # In this order, since a flush may move it to the index at any moment.
        asked, state = self._asked_capacity, self.state
        return state.capacity if state.exists else asked

    def ask_capacity(self, capacity: int) -> None:
        """Give the table this capacity if it is new, at the next commit."""
        self._opened_capacity = capacity
        if not self.state.exists:
            self._asked_capacity = capacity
            self.writer.after_flush[self.name] = self._store_capacity
            self.writer.lock.run(self.writer.added)

    def take_packets(self, offered: Mapping[str, FrameCodec]) -> list[str]:
        """Before a draft's first add: take packets in place of these columns' frames.

        Returns the paths for which it does, which are those that the table stores alike. Of each
        add, the first packet and the last of `next_obs` must need no other.
        """
        if (schema := self.schema) is None:
            self._encoded = offered
            return list(offered)
        alike = [
            path for path, codec in schema.lossy.items() if codec.has_same_format(offered.get(path))
        ]
        self._schema = schema.with_columns({p: schema.columns[p].as_stored() for p in alike})
        return alike

    def forget_asked_capacity(self) -> int | None:
        """For when the index has the table. Returns what was asked for, if anything."""
        asked, self._asked_capacity = self._asked_capacity, None
        self.writer.after_flush.pop(self.name, None)
        return asked

    def add_episode(self, columns: object, meta: object, part: EpisodePart = WHOLE) -> int:
        """See `Store.add_episode`."""
        if not isinstance(meta, Mapping | None):
            raise SchemaError(f"meta must be a dict, got a {type(meta).__name__}.")
        may_jump = isinstance(columns, Mapping) and NEXT_OBS in columns
        arguments = to_json("meta", meta or {}), may_jump, part
        method = Appender.add_episode
        return cast(
            int, self.writer.add(self._add, columns, input_checks.episode, method, *arguments)
        )

    def add_episodes(self, columns: object, stops: Array, metas: Sequence[object]) -> None:
        """Many finished episodes in one call. Only a row before one of `stops` may have a flag."""
        texts = objects((to_json("meta", meta) for meta in metas), len(metas))
        self.writer.add(
            self._add, columns, input_checks.episodes, Appender.add_episodes, stops, texts
        )

    def add(self, columns: object, stream: object) -> None:
        """See `Store.add`."""
        number = _stream_number(stream)
        if not input_checks.has_no_rows(columns):
            self.writer.add(self._add, columns, input_checks.rows, Appender.add_rows, number)

    def add_step(self, row: object, stream: object) -> None:
        """See `Store.add_step`."""
        self.writer.add(
            self._add, row, input_checks.step, Appender.add_step, _stream_number(stream)
        )

    def add_vector_step(self, columns: object, skip: object, first_stream: int = 0) -> None:
        """See `Store.add_vector_step`."""
        skipped = None if skip is None else _skip_mask(skip)

        def form(schema: Schema, given: object) -> Columns:
            checked = input_checks.rows(schema, given)
            if skipped is not None and len(skipped) != row_count(checked):
                raise UsageError(
                    f"skip must have an entry for each of the {row_count(checked)} environments, "
                    f"got {len(skipped)}."
                )
            return checked

        def add(appender: Appender, checked: Columns) -> None:
            envs = np.arange(width := row_count(checked))
            if skipped is not None and skipped.any():
                envs = envs[~skipped]
                checked = {path: values[envs] for path, values in checked.items()}
            appender.add_vector_step(checked, first_stream, width, envs)

        if not input_checks.has_no_rows(columns):
            self.writer.add(self._add, columns, form, add)

    def end_episode(self, stream: object, next_meta: Mapping[str, object] | None = None) -> None:
        """Finish the stream's open episode, and give the next one this meta."""
        meta = None if next_meta is None else to_json("meta", next_meta)
        self.writer.add(self._end_episode, _stream_number(stream), meta)

    def regroup(self) -> None:
        """Put the steps of streams that took turns in the order in which they will be stored."""
        writer = self.writer
        stage = (appender := writer.pending.appenders.get(self.name)) and appender.stage
        if stage and stage.grid.lane_count > 1:
            writer.lock.run(writer.change, PendingWrites.append, self.name, Appender.close_stage)

    def new_streams(self) -> int:
        """The first of 2**32 streams that nobody else uses."""
        return validation.LARGEST_COUNT // 2 + (next(self._recorders) << 32)

    def unissued_episode_ids(self) -> range:
        """Those that this handle has reserved for items, and not given out."""
        appender = self.writer.pending.appenders.get(self.name)
        return range(appender.episode_ids.next, appender.episode_ids.stop) if appender else range(0)

    def is_check_due(self) -> bool:
        """Whether `check_fit` has yet to see this version."""
        return self.writer.log.index is not self._checked_at

    def check_fit(
        self, schema: Schema, capacity: int | None, measure: Callable[[], StepSize] | None
    ) -> None:
        """Warn or raise if the full table does not fit the machine. Hold the gate.

        `measure` is called if too little is stored to go by.
        """
        state = self.state
        self._guard.watch(state, capacity, self.writer.upkeep)
        if capacity is not None and not self._estimate_is_sound:
            size = StepSize.of_table(schema, state)
            if measure is not None and (size is None or size.rough):
                size = measure()
            if size is not None:
                prioritized = schema.holds_items and schema.priorities is not None
                self._guard.check(
                    schema, state, capacity, size, writes=True, prioritized=prioritized
                )
                self._estimate_is_sound = not size.rough
        self._checked_at = self.writer.log.index

    def estimate_again(self) -> None:
        """After a flush: improve on the rough estimate, if this handle has added to the table."""
        if self._checked_at is not None and self.schema is not None:
            self.writer.lock.run(self.check_fit, self.schema, self.capacity, None)

    def follow_changes(self) -> None:
        """Before an add: follow deletions, restores and changes of columns. Hold the gate."""
        writer = self.writer
        index = writer.log.index
        writer.rebase()
        stored, appender = index.table(self.name).schema, writer.pending.appenders.get(self.name)
        if self._schema is not None and self._schema.to_json() != stored:
            self._schema = self._advice = None
        if appender is not None and stored is not None:
            self._schema = appender.schema
        before = self._followed_at.table(self.name)
        before = before if before.exists or appender is None else appender.table_state
        mark = restoring.mark(index, self.name)
        is_restored = mark != restoring.mark(self._followed_at, self.name)
        is_removed = is_restored and not index.table(self.name).exists
        if is_removed and before.capacity == self._opened_capacity:
            self._asked_capacity = self._opened_capacity
        self._followed_at = index

    def open_appender(self, schema: Schema) -> None:
        """Before the first change of its rows. Hold the gate."""
        writer, metas = self.writer, self._first_metas
        if self.name not in writer.pending.appenders:
            _try_encoders(schema)
            index = writer.log.index
            appender = Appender(
                self.name,
                schema,
                index,
                writer.log,
                writer.commit_ids,
                metas,
                lambda: writer.is_repeatable,
                writer.new_appender_name(),
            )
            writer.change(PendingWrites.add_appender, self.name, appender)

    def _add(self, given: object, form: _Form, method: Callable[..., T], *arguments: Any) -> T:
        writer = self.writer
        if writer.log.index is not self._followed_at:
            self.follow_changes()
        schema = self._schema or self.schema or self._declare(given, form)
        if schema.holds_items:
            refuse_items(writer.log.backend.location, self.name)
        try:
            columns = self._checked(schema, given, form)
        except SchemaError:
            writer.refresh()  # The input may have a column that another handle has just added.
            if self.state.schema != self._followed_at.table(self.name).schema:
                raise CommitConflict from None
            raise
        if writer.log.index is not self._checked_at:
            if (asked := self.forget_asked_capacity()) is not None:
                with_capacity(writer.log.index, self.name, asked)  # Raises if it has another.
            is_first = self._checked_at is None
            measure = partial(_measure, schema, columns, form) if is_first else None
            self.check_fit(schema, self.capacity, measure)
        if self.name not in writer.pending.appenders:
            schema.check_codecs(self.name, self.codecs)
            self.open_appender(schema)
        if (advice := self._advice) is not None and not advice.see(columns, self.advise):
            self._advice = None
        append = PendingWrites.append_checked
        result: T = writer.change(append, schema, self.name, method, columns, *arguments)
        return result

    def _end_episode(self, stream: int, next_meta: str | None) -> None:
        self.follow_changes()
        if self.name in self.writer.pending.appenders:
            self.writer.change(
                PendingWrites.append, self.name, Appender.end_episode, stream, next_meta
            )
        elif next_meta is not None:
            self._first_metas[stream] = next_meta

    def _checked(self, schema: Schema, given: object, form: _Form) -> Columns:
        columns = form(schema, given)
        if form is input_checks.episode:
            count, capacity = row_count(columns), self.capacity
            if capacity is not None and count > capacity:
                raise CapacityError(
                    f"An episode of {count:,} steps cannot fit the capacity of {capacity:,}. Call "
                    "resize(), or use add() to keep only its newest steps."
                )
        return columns

    def _declare(self, given: object, form: _Form) -> Schema:
        """Fix the table's schema by its first input, unless another writer was quicker."""
        self.writer.refresh()
        if self.schema is not None:
            return self._declared()
        schema, name = Schema.infer(given, one_step=form is input_checks.step), self.name
        chosen = schema.codecs_by_path(self.codecs)
        lossy = {
            p: lossy_column(schema.columns[p].keys, c).as_stored() for p, c in self._encoded.items()
        }
        for path, options in chosen.items():
            if options is not None and path not in lossy:
                lossy[path] = schema.columns[path].with_codec(options)
        schema = schema.with_columns(lossy)
        _try_encoders(schema)
        try:
            columns = self._checked(schema, given, form)
            if self.capacity is not None:
                self.check_fit(schema, self.capacity, partial(_measure, schema, columns, form))
        except CapacityError:
            # Stored, it would make the next `open` refuse the capacity that the error suggests.
            self.writer.after_flush.pop(name, None)
            raise

        def change(index: Index) -> Index:
            if (asked := self._asked_capacity) is not None:
                index = with_capacity(index, name, asked)
            return with_schema(index, name, schema) if index.table(name).schema is None else index

        self.writer.commit(change)
        self._advice = CodecAdvice(self._declared(), chosen)
        return self._declared()

    def _declared(self) -> Schema:
        """The schema that the index now has, whichever writer gave it."""
        if (offered := self._encoded) and len(self.take_packets(offered)) < len(offered):
            raise SchemaError(f"Another writer has meanwhile made table {self.name!r}. Try again.")
        return cast(Schema, self.schema)

    def _store_capacity(self) -> None:
        if (asked := self._asked_capacity) is not None:
            try:
                self.writer.commit_unwrapped(
                    partial(with_capacity, table=self.name, capacity=asked)
                )
            except CapacityError:  # Another writer has made the table, so trying again is no use.
                self.forget_asked_capacity()
                raise
        self.forget_asked_capacity()


def with_capacity(index: Index, table: str, capacity: int) -> Index:
    """`index` with a new table of this capacity. A table that is there must have it already."""
    if not index.table(table).exists:
        return index.with_table(table, index.table(table).with_capacity(capacity))
    stored = index.table(table).capacity
    if stored != capacity:
        has = "no capacity" if stored is None else f"capacity {stored:,}"
        raise CapacityError(
            f"Table {table!r} has {has}, got capacity={capacity:,}. Leave capacity out to use "
            "what is stored, and call resize() to change it."
        )
    return index


def _try_encoders(schema: Schema) -> None:
    """Or steps could be taken that no flush can store."""
    for column in schema.columns.values():
        if column.frame_codec is not None:
            column.frame_codec.try_encoding()


def _stream_number(stream: object) -> int:
    if type(stream) is int and 0 <= stream <= validation.LARGEST_COUNT:
        return stream
    if isinstance(stream, str):
        # Hashed, so that no name is kept, and negative, so that it equals no numbered stream.
        # Among a million open streams, two collide with a chance of 1e-7.
        return ~(str.__hash__(stream) % (1 << 63))
    return validation.whole("stream", stream)


def _skip_mask(skip: object) -> Array:
    mask = validation.vector("skip", skip)
    if mask.dtype != bool:
        raise WrongTypeError(f"skip must hold booleans, one an environment, got {mask.dtype}.")
    return mask


def _measure(schema: Schema, columns: Columns, form: _Form) -> StepSize:
    if form is input_checks.step:
        dtypes = {path: column.layout.dtype for path, column in schema.columns.items()}
        columns = {path: np.array([columns[path]], dtype) for path, dtype in dtypes.items()}
    slices = 1 / row_count(columns) if form is input_checks.episode else _GUESSED_SLICES_PER_STEP
    return StepSize.of_rows(schema, columns, slices)
