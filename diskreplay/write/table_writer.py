"""The interface for adding to one table. It checks all of the input before anything changes.

Every add of steps goes through `Writer.add` and then `TableWriter._check_and_append`:

1. Follow what other handles have done to the table: deletions, restores and new columns.
2. If this is the table's first add, infer the schema from the input, and commit it.
3. Check the input against the schema, and the full table's size against the machine.
4. Pass the checked columns to a method of the table's `Appender`.

RLlib's items take a path of their own, in `items.py`.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util import validation
from diskreplay._util.arrays import NO_INDEXES, Array, objects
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
from diskreplay.write.appender import WHOLE, Appender, EpisodePart
from diskreplay.write.capacity import CapacityGuard, StepSize
from diskreplay.write.codec_advice import CodecAdvice
from diskreplay.write.input_checks import (
    check_episode,
    check_episodes,
    check_step,
    check_stream_rows,
    has_no_rows,
)
from diskreplay.write.pending import PendingWrites
from diskreplay.write.writer import Writer

__all__ = ["WHOLE", "EpisodePart", "TableWriter", "with_capacity"]

T = TypeVar("T")
# Checks the user's input against a schema, and returns it as flat columns. See `input_checks`.
_InputCheck = Callable[[Schema, object], Columns]

# For the estimate of RAM, until a commit shows how long timeslices really are.
_GUESSED_SLICES_PER_STEP = 0.001


class TableWriter:
    """One table of a handle that writes: its schema, its capacity, and the ways to add to it.

    Attributes:
        writer: Holds and commits the added rows. All tables of an opened store share it.
        codecs: The codecs that the user asked for. A new table gets them, and a table that exists
            must have them already.
        advise: Receives the advice to use a lossy codec, if there is any.
    """

    def __init__(self, writer: Writer, name: str, guard: CapacityGuard) -> None:
        self.name = name
        self.writer = writer
        self.codecs: Codecs = {}
        self.advise: Callable[[str], object] = partial(log.warning, "%s")
        self._guard = guard
        self._cached_schema: Schema | None = None
        # Only set after this handle has created the table, and until the advice is settled.
        self._codec_advice: CodecAdvice | None = None
        # What `take_packets` was offered before the table had a schema: codecs, by column path.
        self._offered_codecs: Mapping[str, FrameCodec] = {}
        # The newest index that `follow_changes` has handled.
        self._followed_index = writer.log.index
        # The capacity that the handle was opened with; and the same value for only as long as it
        # still has to be committed, because the table does not exist yet.
        self._opened_capacity: int | None = None
        self._uncommitted_capacity: int | None = None
        # The index at which `check_fit` last passed, and whether it has had a reliable estimate.
        self._fit_checked_index: Index | None = None
        self._has_reliable_estimate = False
        self._stream_range_numbers = itertools.count()
        # By stream: the meta of its first episode, kept here until the table has an appender.
        self._first_metas: dict[int, str] = {}
        # The `newest` of each of the table's samplers that has one. The appender shares the list.
        self._newest_counts: list[int] = []

    @property
    def state(self) -> TableState:
        """The table's entry in the newest index that the handle has seen."""
        return self.writer.log.index.table(self.name)

    @property
    def schema(self) -> Schema | None:
        """The table's schema; None until some writer's first add has fixed it."""
        if self._cached_schema is None and self.state.schema is not None:
            index, location = self.writer.log.index, self.writer.log.backend.location
            self._cached_schema = stored_schema(location, index, self.name)
        return self._cached_schema

    # Adding

    def add_episode(self, columns: object, meta: object, part: EpisodePart = WHOLE) -> int:
        """Add an episode as `Store.add_episode` does, or one `part` of it. Returns its id."""
        if not isinstance(meta, Mapping | None):
            raise SchemaError(f"meta must be a dict, got a {type(meta).__name__}.")
        may_be_discontinuous = isinstance(columns, Mapping) and NEXT_OBS in columns
        arguments = to_json("meta", meta or {}), may_be_discontinuous, part
        episode_id = self.writer.add(
            self._check_and_append, columns, check_episode, Appender.add_episode, *arguments
        )
        return cast(int, episode_id)

    def add_episodes(self, columns: object, stops: Array, metas: Sequence[object]) -> None:
        """Add many finished episodes, of which episode i ends just before the row `stops[i]`.

        The caller makes sure that only an episode's last row has an end flag.
        """
        distinct = {id(meta): meta for meta in metas}
        encoded = {key: to_json("meta", meta) for key, meta in distinct.items()}
        json_metas = objects(map(encoded.__getitem__, map(id, metas)), len(metas))
        append = Appender.add_episodes
        self.writer.add(self._check_and_append, columns, check_episodes, append, stops, json_metas)

    def add(self, columns: object, stream: object) -> Array:
        """Add consecutive rows of one stream. See `Store.add`."""
        number = _stream_number(stream)
        if has_no_rows(columns):
            return NO_INDEXES.copy()
        ids: Array = self.writer.add(
            self._check_and_append, columns, check_stream_rows, Appender.add_rows, number
        )
        return ids

    def add_step(self, row: object, stream: object) -> int:
        """Add one step of a stream. See `Store.add_step`."""
        number = _stream_number(stream)
        step_id: int = self.writer.add(
            self._check_and_append, row, check_step, Appender.add_step, number
        )
        return step_id

    def add_vector_step(self, columns: object, skip: object, first_stream: int = 0) -> Array:
        """Add one step of each environment. See `Store.add_vector_step`.

        Row i goes to the stream `first_stream + i`.
        """
        is_skipped = None if skip is None else _skip_mask(skip)

        def check(schema: Schema, user_input: object) -> Columns:
            checked = check_stream_rows(schema, user_input)
            if is_skipped is not None and len(is_skipped) != row_count(checked):
                raise UsageError(
                    f"skip must have an entry for each of the {row_count(checked)} environments, "
                    f"got {len(is_skipped)}."
                )
            return checked

        if has_no_rows(columns):
            return NO_INDEXES.copy()
        append = Appender.add_vector_step
        ids: Array = self.writer.add(
            self._check_and_append, columns, check, append, first_stream, is_skipped
        )
        return ids

    def end_episode(self, stream: object, next_meta: Mapping[str, object] | None = None) -> None:
        """Finish the stream's open episode, if it has one, and give its next episode this meta."""
        self.end_episodes([_stream_number(stream)], next_meta)

    def end_episodes(self, streams: Sequence[int], next_meta: Mapping[str, object] | None) -> None:
        """Like `end_episode` for each of these streams, which are given by their numbers."""
        json_meta = None if next_meta is None else to_json("meta", next_meta)
        self.writer.add(self._end_episodes, streams, json_meta)

    def regroup(self) -> None:
        """Close the stage if it has several streams, which puts its steps in their stored order.

        A sampler that draws by priority calls this before it saves its state. Its draws depend on
        the order of the steps, and a resumed sampler will see the stored order.
        """
        writer = self.writer
        appender = writer.pending.appenders.get(self.name)
        stage = None if appender is None else appender.stage
        if stage is not None and stage.grid.lane_count > 1:
            writer.lock.run(
                writer.change, PendingWrites.update_appender, self.name, Appender.close_stage
            )

    def keep_order_of_newest(self, count: int) -> Callable[[], None]:
        """Store interleaved streams so that the `count` newest steps are about those added last.

        A sampler with `newest` calls this. Returns the function that takes the request back.
        """
        self._newest_counts.append(count)
        return partial(self._newest_counts.remove, count)

    def new_streams(self) -> int:
        """Set aside 2**32 consecutive stream numbers for one recorder, and return the first."""
        return validation.LARGEST_COUNT // 2 + (next(self._stream_range_numbers) << 32)

    def unissued_episode_ids(self) -> range:
        """Return the episode ids that this handle has reserved, and not handed out yet.

        Use it only for a table of items: the range includes the ids that an open stage is using.
        """
        appender = self.writer.pending.appenders.get(self.name)
        return range(appender.episode_ids.next, appender.episode_ids.stop) if appender else range(0)

    def follow_changes(self) -> None:
        """Catch up with the deletions, restores and schema changes that the handle has seen.

        Call it before an add, with the writer's lock.
        """
        writer = self.writer
        index = writer.log.index
        writer.rebase()
        state, appender = index.table(self.name), writer.pending.appenders.get(self.name)
        if self._cached_schema is not None and self._cached_schema.to_json() != state.schema:
            self._cached_schema = self._codec_advice = None
        if appender is not None and state.schema is not None:
            # `PendingWrites.add_checked_rows` compares schemas by identity.
            self._cached_schema = appender.schema

        # If a restore has removed the table, the next add creates it again. It then gets the
        # capacity that this handle was opened with, unless it had been resized since.
        old_state = self._followed_index.table(self.name)
        if not old_state.exists and appender is not None:
            # The last followed index may be from before the add that created the table.
            old_state = appender.table_state
        old_mark = restoring.mark(self._followed_index, self.name)
        was_restored = restoring.mark(index, self.name) != old_mark
        if was_restored and not state.exists and old_state.capacity == self._opened_capacity:
            self._uncommitted_capacity = self._opened_capacity
        self._followed_index = index

    def open_appender(self, schema: Schema) -> None:
        """Give the table an appender with this schema if it has none. Hold the writer's lock."""
        writer = self.writer
        if self.name not in writer.pending.appenders:
            _test_encoders(schema)
            appender = Appender(
                self.name,
                schema,
                writer.log.index,
                writer.log,
                writer.commit_ids,
                self._first_metas,
                self._newest_counts,
                lambda: writer.is_repeatable,
                writer.new_appender_name(),
            )
            writer.change(PendingWrites.add_appender, self.name, appender)

    def _check_and_append(
        self, user_input: object, check: _InputCheck, append: Callable[..., T], *arguments: Any
    ) -> T:
        """Check the input with `check`, and return `append(appender, columns, *arguments)`.

        It runs inside `Writer.add`, which calls it again if it raises `CommitConflict`.
        """
        writer = self.writer
        if writer.log.index is not self._followed_index:
            self.follow_changes()
        # The attribute comes first only to save the property's call.
        schema = self._cached_schema or self.schema or self._create_table(user_input, check)
        if schema.holds_items:
            refuse_items(writer.log.backend.location, self.name)
        try:
            columns = self._check_input(schema, user_input, check)
        except SchemaError:
            writer.refresh()  # The input may have a column that another handle has just added.
            if self.state.schema != self._followed_index.table(self.name).schema:
                raise CommitConflict from None
            raise
        if writer.log.index is not self._fit_checked_index:
            asked_capacity = self.forget_asked_capacity()
            if asked_capacity is not None:
                # Only a check: it raises if another writer created the table with another capacity.
                with_capacity(writer.log.index, self.name, asked_capacity)
            is_first_check = self._fit_checked_index is None
            measure = partial(_measure_input, schema, columns, check) if is_first_check else None
            self.check_fit(schema, self.capacity, measure)
        if self.name not in writer.pending.appenders:
            schema.check_codecs(self.name, self.codecs)
            self.open_appender(schema)
        advice = self._codec_advice
        if advice is not None and not advice.observe(columns, self.advise):
            self._codec_advice = None
        result: T = writer.change(
            PendingWrites.add_checked_rows, schema, self.name, append, columns, *arguments
        )
        return result

    def _check_input(self, schema: Schema, user_input: object, check: _InputCheck) -> Columns:
        """Return the checked columns. A whole episode must also fit the table's capacity."""
        columns = check(schema, user_input)
        if check is check_episode:
            count, capacity = row_count(columns), self.capacity
            if capacity is not None and count > capacity:
                raise CapacityError(
                    f"An episode of {count:,} steps cannot fit the capacity of {capacity:,}. Call "
                    "resize(), or use add() to keep only its newest steps."
                )
        return columns

    def _end_episodes(self, streams: Sequence[int], next_meta: str | None) -> None:
        if self.writer.log.index is not self._followed_index:
            self.follow_changes()
        if self.name in self.writer.pending.appenders:
            self.writer.change(
                PendingWrites.update_appender, self.name, Appender.end_episodes, streams, next_meta
            )
        elif next_meta is not None:
            self._first_metas |= dict.fromkeys(streams, next_meta)

    # Creating the table

    def take_packets(self, offered: Mapping[str, FrameCodec]) -> list[str]:
        """Agree to take encoded packets instead of frames, so that an import need not re-encode.

        Call it before a transaction's first add. `offered` has the codec of each column, by path,
        whose packets the caller can supply. Returns the paths whose rows must then be packets: all
        of them for a new table, and otherwise those that the table stores in the same format.

        In each add, the first packet of a column, and the last packet of its `next_obs`, must be
        decodable without any other packet.
        """
        schema = self.schema
        if schema is None:
            self._offered_codecs = offered
            return list(offered)
        accepted = [
            path for path, codec in schema.lossy.items() if codec.has_same_format(offered.get(path))
        ]
        packet_columns = {path: schema.columns[path].as_stored() for path in accepted}
        self._cached_schema = schema.with_columns(packet_columns)
        return accepted

    def _create_table(self, user_input: object, check: _InputCheck) -> Schema:
        """Infer a schema from the table's first input, commit it, and return the table's schema.

        If another writer commits a schema first, that one is returned. Input that would be refused
        commits nothing.
        """
        self.writer.refresh()
        if self.schema is not None:
            return self._committed_schema()
        name = self.name
        schema = Schema.infer(user_input, one_step=check is check_step)
        chosen_codecs = schema.codecs_by_path(self.codecs)
        lossy_columns = {
            path: lossy_column(schema.columns[path].keys, codec).as_stored()
            for path, codec in self._offered_codecs.items()
        }
        for path, options in chosen_codecs.items():
            if options is not None and path not in lossy_columns:
                lossy_columns[path] = schema.columns[path].with_codec(options)
        schema = schema.with_columns(lossy_columns)
        _test_encoders(schema)
        try:
            columns = self._check_input(schema, user_input, check)
            if self.capacity is not None:
                measure = partial(_measure_input, schema, columns, check)
                self.check_fit(schema, self.capacity, measure)
        except CapacityError:
            # Keep a flush from storing the capacity. Once stored, it would make the next `open`
            # refuse the other capacity that the error suggests.
            self.writer.after_flush.pop(name, None)
            raise

        def change(index: Index) -> Index:
            capacity = self._uncommitted_capacity
            if capacity is not None:
                index = with_capacity(index, name, capacity)
            return with_schema(index, name, schema) if index.table(name).schema is None else index

        self.writer.commit(change)
        self._codec_advice = CodecAdvice(self._committed_schema(), chosen_codecs)
        return self._committed_schema()

    def _committed_schema(self) -> Schema:
        """Return the schema that the table now has, whichever writer committed it.

        Raises if `take_packets` has agreed to packets that this schema cannot take.
        """
        offered = self._offered_codecs
        if offered and len(self.take_packets(offered)) < len(offered):
            raise SchemaError(f"Another writer has meanwhile made table {self.name!r}. Try again.")
        return cast(Schema, self.schema)

    # Capacity

    @property
    def capacity(self) -> int | None:
        """The most steps that may be live; for a table that does not exist yet, as asked for."""
        # Read them in this order: at any moment, a flush may commit the capacity and then clear it.
        uncommitted_capacity = self._uncommitted_capacity
        state = self.state
        return state.capacity if state.exists else uncommitted_capacity

    def ask_capacity(self, capacity: int) -> None:
        """Note the capacity that the handle was opened with.

        If the table does not exist, the first add or the next flush creates it with this capacity.
        """
        self._opened_capacity = capacity
        if not self.state.exists:
            self._uncommitted_capacity = capacity
            self.writer.after_flush[self.name] = self._commit_capacity
            self.writer.lock.run(self.writer.arrange_flush)

    def forget_asked_capacity(self) -> int | None:
        """Cancel the commit that `ask_capacity` arranged, once the table exists.

        Returns the capacity that was still waiting for that commit, if any.
        """
        capacity = self._uncommitted_capacity
        self._uncommitted_capacity = None
        self.writer.after_flush.pop(self.name, None)
        return capacity

    def is_fit_check_due(self) -> bool:
        """Whether the handle has moved to another version since `check_fit` last passed."""
        return self.writer.log.index is not self._fit_checked_index

    def check_fit(
        self, schema: Schema, capacity: int | None, measure: Callable[[], StepSize] | None
    ) -> None:
        """Warn or raise if the table, once full, will not fit the machine. Hold the writer's lock.

        The size of a step comes from the stored segments, or from `measure` if too little is
        stored. After one reliable estimate, later calls only warn about a disk that runs short.
        """
        state = self.state
        self._guard.warn_about_disk(state, capacity, self.writer.upkeep)
        if capacity is not None and not self._has_reliable_estimate:
            size = StepSize.of_table(schema, state)
            if measure is not None and (size is None or size.rough):
                size = measure()
            if size is not None:
                prioritized = schema.holds_items and schema.priorities is not None
                self._guard.check(
                    schema, state, capacity, size, writes=True, prioritized=prioritized
                )
                self._has_reliable_estimate = not size.rough
        self._fit_checked_index = self.writer.log.index

    def estimate_again(self) -> None:
        """Repeat `check_fit` on what a flush has stored, if this handle has added to the table."""
        if self._fit_checked_index is not None and self.schema is not None:
            self.writer.lock.run(self.check_fit, self.schema, self.capacity, None)

    def _commit_capacity(self) -> None:
        """Create the table with only its capacity, at a flush that comes before any add."""
        capacity = self._uncommitted_capacity
        if capacity is not None:
            change = partial(with_capacity, table=self.name, capacity=capacity)
            try:
                self.writer.commit_unwrapped(change)
            except CapacityError:  # Another writer has created the table, so a retry is no use.
                self.forget_asked_capacity()
                raise
        self.forget_asked_capacity()


def with_capacity(index: Index, table: str, capacity: int) -> Index:
    """Return `index` with a new table of this capacity. Raises if it exists with another one."""
    state = index.table(table)
    if not state.exists:
        return index.with_table(table, state.with_capacity(capacity))
    if state.capacity != capacity:
        stored = "no capacity" if state.capacity is None else f"capacity {state.capacity:,}"
        raise CapacityError(
            f"Table {table!r} has {stored}, got capacity={capacity:,}. Leave capacity out to use "
            "what is stored, and call resize() to change it."
        )
    return index


def _test_encoders(schema: Schema) -> None:
    """Try each lossy column's encoder now, so that we never accept steps that we cannot flush."""
    for column in schema.columns.values():
        if column.frame_codec is not None:
            column.frame_codec.try_encoding()


def _stream_number(stream: object) -> int:
    """Return the number for a stream that the user has named by a whole number or a string."""
    if type(stream) is int and 0 <= stream <= validation.LARGEST_COUNT:
        return stream
    if isinstance(stream, str):
        # A hash, so that no name is kept; and negative, so that it equals no numbered stream.
        # Among a million open streams, two collide with a chance of 1e-7.
        return ~(str.__hash__(stream) % (1 << 63))
    return validation.whole("stream", stream)


def _skip_mask(skip: object) -> Array:
    """Return the `skip` argument of `add_vector_step` as an array of booleans, or raise."""
    mask = validation.vector("skip", skip)
    if mask.dtype != bool:
        raise WrongTypeError(f"skip must hold booleans, one an environment, got {mask.dtype}.")
    return mask


def _measure_input(schema: Schema, columns: Columns, check: _InputCheck) -> StepSize:
    """Estimate the size of a step from one add's input, whose form is told by its `check`."""
    if check is check_step:  # Give the values a leading axis of one row.
        dtypes = {path: column.layout.dtype for path, column in schema.columns.items()}
        columns = {path: np.array([columns[path]], dtype) for path, dtype in dtypes.items()}
    slices_per_step = 1 / row_count(columns) if check is check_episode else _GUESSED_SLICES_PER_STEP
    return StepSize.of_rows(schema, columns, slices_per_step)
