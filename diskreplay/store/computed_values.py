"""For `add_column`: where the column goes, and its values, which wait in temporary files."""

import array
import contextlib
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from diskreplay._util.arrays import Array, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.segment.column import Column, label_of
from diskreplay.segment.paths import Keys, keys_by_name, leaves, part_at
from diskreplay.segment.schema import NEXT_OBS, OBS, PRIORITIES, TERMINATEDS, TRUNCATEDS, Schema
from diskreplay.store import queries

Compute = Callable[[dict[str, Any]], Any]

_FIXED = {
    **dict.fromkeys(
        [TERMINATEDS, TRUNCATEDS], "says where episodes end. Give other flags another name"
    ),
    NEXT_OBS: "is stored as 'obs'. Change that",
    PRIORITIES: "holds the priorities that steps began with. Use update_priorities",
}


def keys_for(schema: Schema, name: str, *, replace: bool) -> Keys:
    """Where the column of this name goes. Raises if it cannot be added, or replaced."""
    known, parts = keys_by_name(schema.tree), name.split("/")
    if (top := name if name in known else parts[0]) in _FIXED:
        raise SchemaError(f"The column {top!r} {_FIXED[top]}.")
    if (name in known) != replace:
        raise SchemaError(
            f"The table has no column {name!r} to replace. It has {listed(list(known))}."
            if replace
            else f"The table has a column {name!r} already. Pass replace=True, or another name."
        )
    if name in known:
        return known[name]
    depth = max(n for n in range(len(parts)) if not n or "/".join(parts[:n]) in known)
    parent = known["/".join(parts[:depth])] if depth else ()
    if not isinstance(part_at(schema.tree, parent), dict):
        raise SchemaError(
            f"{label_of(parent)} is no dict of columns, so it cannot get the part {name!r}. "
            "Choose another name, or replace it by a dict."
        )
    if not all(parts):
        raise SchemaError(f"The name {name!r} has an empty part.")
    return *parent, *parts[depth:]


class Computed:
    """The values of the part at `keys`, for the live steps of some episodes. Close it at the end.

    `schema` is the table's with that part, from the first episode on. A part of `obs` has one more
    row for an episode whose final observation is known.
    """

    def __init__(self, schema: Schema, keys: Keys, ids: Array, first: Array, stop: Array) -> None:
        self.schema, self.paths = schema, list[str]()
        self._keys = keys
        self._order = ids.argsort()
        self._ids, self._first, self._stop = ids, first, stop
        # For each episode: where its rows begin, and where they end.
        self._starts = [0]
        # For the rewards: each episode's sum before each of its steps, and after the last.
        self._sums: list[Array] = []
        self._spools: dict[str, _Spool] = {}
        self._files = contextlib.ExitStack()
        self.close = self._files.close

    def read_next(self, steps: LiveSteps, names: list[str] | None) -> tuple[dict[str, Any], bool]:
        """The next episode, and whether its values need a row for the final observation."""
        episode_id = self._ids.item(len(self._starts) - 1)
        addresses, following = queries.step_addresses(steps, episode_id, None)
        if self._keys[0] == OBS and (following[:-1] != addresses[1:]).any():
            raise SchemaError(
                f"In episode {episode_id}, a next_obs is not the next step's obs, so a part of "
                "'obs' cannot be computed for it. Add a column beside 'obs'."
            )
        has_final_row = self._keys[0] == OBS and following[-1] != BLANK
        return queries.episode(steps, episode_id, names), bool(has_final_row)

    def append(self, values: object, *, has_final_row: bool) -> int:
        """Take the next episode's values, and return its number of steps."""
        place = len(self._starts) - 1
        count = int(self._stop[place] - self._first[place])
        where = f"For episode {self._ids[place]}"
        if values is None:
            raise SchemaError(f"{where}, compute returned None. Return a row for each step.")
        try:
            if not place:
                self._begin(values)
            checked = self.schema.check_part(self._keys, values)
        except SchemaError as error:
            raise SchemaError(f"{where}: {error}") from error
        for path, rows in checked.items():
            if len(rows) != count + has_final_row:
                more = " and one for its final observation" * has_final_row
                raise SchemaError(
                    f"{where}, {self.schema.columns[path].label} needs a row for each of its "
                    f"{count:,} steps{more}, got {len(rows):,}."
                )
            self._spools[path].append(rows)
        if (rewards := checked.get(self.schema.rewards or "")) is not None:
            with np.errstate(all="ignore"):
                each = rewards.reshape(count, -1).sum(axis=1, dtype=np.float64)
                self._sums.append(np.append(0, each.cumsum()))
        self._starts.append(self._starts[-1] + count + has_final_row)
        return count

    def places(self, records: Array) -> tuple[Array, Array]:
        """Each timeslice's episode, and how many of its first steps have no value.

        That is all of them if the episode is not among these, or did not have all these steps.
        """
        found = self._ids.searchsorted(records["episode_id"], sorter=self._order)
        places = self._order.take(found, mode="clip")
        is_known = self._ids[places] == records["episode_id"]
        is_known &= records["first_step"] + records["length"] <= self._stop[places]
        skipped = np.clip(self._first[places] - records["first_step"], 0, records["length"])
        return places, np.where(is_known, skipped, records["length"])

    def rows(self, path: str, place: int, start: int, stop: int) -> Array:
        """The values of an episode from timestep `start` up to `stop`, or as far as it has any."""
        shift = self._starts[place] - self._first.item(place)
        return self._spools[path].read(start + shift, min(stop + shift, self._starts[place + 1]))

    def reward_sums(self, places: Array, timesteps: Array) -> Array:
        """The sum of each of these episodes' values before a timestep, if they are the rewards."""
        counts = np.clip(timesteps - self._first[places], 0, (self._stop - self._first)[places])
        pairs = zip(places.tolist(), counts.tolist(), strict=True)
        return np.array([self._sums[place][count] for place, count in pairs])

    def _begin(self, values: object) -> None:
        self.schema = self.schema.with_part(self._keys, values)
        self.paths = leaves(part_at(self.schema.tree, self._keys))
        for path in self.paths:
            file = self._files.enter_context(tempfile.TemporaryFile(prefix="diskreplay-"))  # noqa: SIM115
            self._spools[path] = _Spool(self.schema.columns[path], file)


class _Spool:
    """One column's rows in a file."""

    def __init__(self, column: Column, file: IO[bytes]) -> None:
        self._layout, self._file, self._is_text = column.layout, file, column.encoding != "bytes"
        # Where each row begins, if their sizes vary.
        self._starts = array.array("q", [0])

    def append(self, rows: Array) -> None:
        if not self._layout.is_variable:
            self._file.write(rows.tobytes())
            return
        for row in rows:
            size = self._file.write(row.encode() if self._is_text else row)
            self._starts.append(self._starts[-1] + size)

    def read(self, start: int, stop: int) -> Array:
        layout, bounds = self._layout, self._starts[start : stop + 1]
        self._file.seek(bounds[0] if layout.is_variable else start * layout.row_bytes)
        if not layout.is_variable:
            data = self._file.read((stop - start) * layout.row_bytes)
            return np.frombuffer(data, layout.dtype).reshape(-1, *layout.shape)
        rows = map(self._file.read, np.diff(bounds).tolist())
        return objects(map(bytes.decode, rows) if self._is_text else rows, stop - start)


def bounds_of(steps: LiveSteps) -> Mapping[str, Array]:
    """The arguments of `Computed` for all live episodes."""
    rows = steps.live_episodes()
    first, stop = steps.bounds(rows)
    return {"ids": steps.episode_ids(rows), "first": first, "stop": stop}
