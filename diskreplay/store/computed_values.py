"""The values that `add_column` has computed, which wait in temporary files until they are stored.

Values are appended episode by episode, and read back by episode and timestep. The new "column" may
be a dict of columns. Its *keys* say where it goes among the table's nested columns, such as
`("obs", "embedding")`.
"""

import array
import contextlib
import tempfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.segment.column import Column, label_of
from diskreplay.segment.paths import Keys, keys_by_name, leaves, part_at
from diskreplay.segment.schema import NEXT_OBS, OBS, PRIORITIES, TERMINATEDS, TRUNCATEDS, Schema
from diskreplay.store import queries

# The user's function, from an episode to its values.
Compute = Callable[[dict[str, Any]], Any]

# The columns that cannot be added or replaced, each with the reason for the error message.
_RESERVED_COLUMNS = {
    **dict.fromkeys(
        [TERMINATEDS, TRUNCATEDS], "says where episodes end. Give other flags another name"
    ),
    NEXT_OBS: "is stored as 'obs'. Change that",
    PRIORITIES: "holds the priorities that steps began with. Use update_priorities",
}


def target_keys(schema: Schema, name: str, *, replace: bool) -> Keys:
    """Return the keys for a name such as "obs/embedding". Raises if no column can go there."""
    existing = keys_by_name(schema.tree)
    parts = name.split("/")
    top_name = name if name in existing else parts[0]
    if top_name in _RESERVED_COLUMNS:
        raise SchemaError(f"The column {top_name!r} {_RESERVED_COLUMNS[top_name]}.")
    if name in existing:
        if not replace:
            raise SchemaError(
                f"The table has a column {name!r} already. Pass replace=True, or another name."
            )
        return existing[name]
    if replace:
        raise SchemaError(
            f"The table has no column {name!r} to replace. It has {listed(list(existing))}."
        )
    # The parent is the longest prefix of the name that exists, or else the top level.
    depth = max((n for n in range(1, len(parts)) if "/".join(parts[:n]) in existing), default=0)
    parent = existing["/".join(parts[:depth])] if depth else ()
    if not isinstance(part_at(schema.tree, parent), dict):
        raise SchemaError(
            f"{label_of(parent)} is no dict of columns, so it cannot get the part {name!r}. "
            "Choose another name, or replace it by a dict."
        )
    if not all(parts):
        raise SchemaError(f"The name {name!r} has an empty part.")
    return *parent, *parts[depth:]


class EpisodeBounds(NamedTuple):
    """Episodes' ids, and for each the range of its live timesteps, from `first` up to `stop`."""

    ids: Array
    first: Array
    stop: Array


def live_episode_bounds(steps: LiveSteps) -> EpisodeBounds:
    """Return the ids and bounds of all live episodes."""
    rows = steps.live_episodes()
    first, stop = steps.bounds(rows)
    return EpisodeBounds(steps.episode_ids(rows), first, stop)


class ComputedValues:
    """The values for the columns at `keys`, for the live steps of `episodes`.

    Call `read_next_episode` and `append` for each episode in turn, and `close` at the end. An
    *episode index* is a position in `episodes`. If the columns are part of `obs`, an episode whose
    final observation is known has one more row, for that observation.

    Attributes:
        schema: The table's schema. It includes the new columns after the first `append`.
        paths: The paths of the new columns, after the first `append`.
    """

    def __init__(self, schema: Schema, keys: Keys, episodes: EpisodeBounds) -> None:
        self.schema = schema
        self.paths: list[str] = []
        self._keys = keys
        self._ids, self._first, self._stop = episodes
        self._order_by_id = self._ids.argsort()
        # Episode `n` has the rows from `_row_offsets[n]` up to `_row_offsets[n + 1]` in each file.
        self._row_offsets = [0]
        # Only if the rewards are computed: for each episode, the sums of its first 0, 1, 2, ...
        # live rewards.
        self._cumulative_rewards: list[Array] = []
        self._files_by_path: dict[str, _ColumnFile] = {}
        self._open_files = contextlib.ExitStack()

    def close(self) -> None:
        """Close the temporary files, which deletes them."""
        self._open_files.close()

    def read_next_episode(
        self, steps: LiveSteps, names: list[str] | None
    ) -> tuple[dict[str, Any], bool]:
        """Read the columns `names` of the first episode that has no values yet.

        Also returns whether the episode's values need a row for the final observation.
        """
        episode_id = self._ids.item(len(self._row_offsets) - 1)
        addresses, next_obs_addresses = queries.step_addresses(steps, episode_id)
        is_obs = self._keys[0] == OBS
        if is_obs and (next_obs_addresses[:-1] != addresses[1:]).any():
            raise SchemaError(
                f"In episode {episode_id}, a next_obs is not the next step's obs, so a part of "
                "'obs' cannot be computed for it. Add a column beside 'obs'."
            )
        has_final_row = is_obs and next_obs_addresses[-1] != BLANK
        return queries.episode(steps, episode_id, names), bool(has_final_row)

    def append(self, values: object, *, has_final_row: bool) -> int:
        """Check and keep the next episode's values, and return its number of live steps."""
        episode_index = len(self._row_offsets) - 1
        step_count = int(self._stop[episode_index] - self._first[episode_index])
        row_count = step_count + 1 if has_final_row else step_count
        where = f"For episode {self._ids[episode_index]}"
        if values is None:
            raise SchemaError(f"{where}, compute returned None. Return a row for each step.")
        try:
            if episode_index == 0:
                self._create_columns(values)
            rows_by_path = self.schema.check_part(self._keys, values)
        except SchemaError as error:
            raise SchemaError(f"{where}: {error}") from error
        for path, rows in rows_by_path.items():
            if len(rows) != row_count:
                final_row = " and one for its final observation" if has_final_row else ""
                raise SchemaError(
                    f"{where}, {self.schema.columns[path].label} needs a row for each of its "
                    f"{step_count:,} steps{final_row}, got {len(rows):,}."
                )
            self._files_by_path[path].append(rows)
        rewards = rows_by_path.get(self.schema.rewards or "")
        if rewards is not None:
            with np.errstate(all="ignore"):
                step_rewards = rewards.reshape(step_count, -1).sum(axis=1, dtype=np.float64)
                self._cumulative_rewards.append(np.append(0, step_rewards.cumsum()))
        self._row_offsets.append(self._row_offsets[-1] + row_count)
        return step_count

    def locate(self, records: Array) -> tuple[Array, Array]:
        """Return each timeslice's episode index, and how many of its first steps have no value.

        If the episode is not among ours, or the timeslice reaches beyond the episode's `stop`, all
        of its steps count as having no value, and the episode index may be another episode's.
        """
        sorted_positions = self._ids.searchsorted(records["episode_id"], sorter=self._order_by_id)
        indexes = self._order_by_id.take(sorted_positions, mode="clip")
        is_covered = self._ids[indexes] == records["episode_id"]
        is_covered &= records["first_step"] + records["length"] <= self._stop[indexes]
        skipped = np.clip(self._first[indexes] - records["first_step"], 0, records["length"])
        return indexes, np.where(is_covered, skipped, records["length"])

    def rows(self, path: str, episode_index: int, start: int, stop: int) -> Array:
        """Return an episode's values from timestep `start` up to `stop`, or to where they end."""
        timestep_to_row = self._row_offsets[episode_index] - self._first.item(episode_index)
        stop_row = min(stop + timestep_to_row, self._row_offsets[episode_index + 1])
        return self._files_by_path[path].read(start + timestep_to_row, stop_row)

    def reward_sums(self, episode_indexes: Array, timesteps: Array) -> Array:
        """Return, for each episode, the sum of its computed rewards before the given timestep."""
        lengths = (self._stop - self._first)[episode_indexes]
        counts = np.clip(timesteps - self._first[episode_indexes], 0, lengths)
        pairs = zip(episode_indexes.tolist(), counts.tolist(), strict=True)
        return np.array([self._cumulative_rewards[episode][count] for episode, count in pairs])

    def _create_columns(self, values: object) -> None:
        """Infer the new columns from the first episode's values, and open a file for each."""
        self.schema = self.schema.with_part(self._keys, values)
        self.paths = leaves(part_at(self.schema.tree, self._keys))
        for path in self.paths:
            file = self._open_files.enter_context(tempfile.TemporaryFile(prefix="diskreplay-"))  # noqa: SIM115
            self._files_by_path[path] = _ColumnFile(self.schema.columns[path], file)


class _ColumnFile:
    """One column's rows, back to back in a file. All rows are appended before any is read."""

    def __init__(self, column: Column, file: IO[bytes]) -> None:
        self._layout = column.layout
        self._file = file
        # Only for rows of variable size: whether they are `str`, and where each begins in the file.
        self._is_text = column.encoding != "bytes"
        self._byte_offsets = array.array("q", [0])

    def append(self, rows: Array) -> None:
        if not self._layout.is_variable:
            self._file.write(rows.tobytes())
            return
        for row in rows:
            size = self._file.write(row.encode() if self._is_text else row)
            self._byte_offsets.append(self._byte_offsets[-1] + size)

    def read(self, start: int, stop: int) -> Array:
        layout = self._layout
        if not layout.is_variable:
            self._file.seek(start * layout.row_bytes)
            data = self._file.read((stop - start) * layout.row_bytes)
            return np.frombuffer(data, layout.dtype).reshape(-1, *layout.shape)
        offsets = self._byte_offsets[start : stop + 1]
        self._file.seek(offsets[0])
        rows = map(self._file.read, np.diff(offsets).tolist())
        return objects(map(bytes.decode, rows) if self._is_text else rows, stop - start)
