"""A table as the writers get it: in pieces of episodes, or in blocks of a bounded size."""

import base64
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import HAS_NEXT_OBS
from diskreplay.formats.flattening import flat_episode, flat_path, top_of
from diskreplay.offline import redaction, scanning
from diskreplay.offline.scanning import Spans
from diskreplay.segment.paths import shown_path
from diskreplay.store.store import Store

BLOCK_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
# Each sample fills the window of deflate once.
_SAMPLES, _SAMPLE_BYTES = 4, 1 << 15
_MOST_DEFLATED_SHARE = 0.8
_BLANKS = {"f": np.nan, "O": ""}
# What Python takes for an array or a text, besides its values.
_OBJECT_BYTES = 200

Leaves = dict[str, Array]


class EpisodePiece(NamedTuple):
    """Some `rows` of an episode of `length` steps. `own` is what formats have no place for.

    Without a final observation, the one before it repeats.
    """

    episode_id: int
    length: int
    rows: slice
    leaves: Leaves
    own: dict[str, Any]


class Export:
    """The episodes with these ids, or all, of a table that has some.

    `listed` has the keys of `Store.episodes()`. It and `attrs` lack what may be a secret.
    """

    def __init__(
        self,
        store: Store,
        ids: Array | None,
        target: Path,
        progress: Callable[[int], object],
        *,
        repeat_final_obs: bool,
    ) -> None:
        self.store = store
        self.repeat_final_obs = repeat_final_obs
        # Where it will be. A writer is given another path, which then takes this one's place.
        self.target = target
        self._listing = scanning.Listing(store, ids=ids)
        self.listed = redaction.episodes(store, self._listing.facts)
        # For each episode, whether some `next_obs` is not the next step's `obs`.
        self.has_discontinuity = self._listing.has_discontinuity()
        self.attrs = redaction.table_attrs(store)
        self.schema = scanning.schema_of(store)
        self.all_have_final_obs = bool(self.listed["has_final_obs"].all())
        # What formats have no place for, of the table as a whole.
        described = {"environment": store.environment, "attrs": self.attrs}
        self.own = {key: value for key, value in described.items() if value}
        self.notes: dict[str, None] = {}
        self._progress = progress

    def note(self, text: str) -> None:
        """Tell the user, once, of something that the format cannot keep."""
        self.notes[text] = None

    def pieces(
        self, as_packets: Sequence[str] = (), *, with_next_obs: bool
    ) -> Iterator[EpisodePiece]:
        """All steps. The lossy columns in `as_packets` are not decoded."""
        for spans, leaves, _ in self._read(as_packets, with_next_obs=with_next_obs):
            row = 0
            for number, start, stop in zip(*(column.tolist() for column in spans), strict=True):
                rows = slice(row, row := row + stop - start)
                episode_id, length = (self.listed[key].item(number) for key in ("id", "length"))
                own_leaves = {path: leaf[rows] for path, leaf in leaves.items()}
                yield EpisodePiece(
                    episode_id, length, slice(start, stop), own_leaves, self.about(number)
                )

    def about(self, number: int) -> dict[str, Any]:
        """What formats have no place for, of the episode with this place in `listed`."""
        return {
            "meta": self.listed["meta"][number],
            "finished": self.listed["finished"].item(number),
            "has_final_obs": bool(self.schema.obs) and self.listed["has_final_obs"].item(number),
            **({"has_discontinuity": True} if self.has_discontinuity[number] else {}),
        }

    def blocks(self) -> Iterator[tuple[int, Leaves]]:
        """For a flat format: blocks, each with the number of its first row.

        They have next observations, unless those only repeat the observations.
        """
        if not self.listed["finished"].all():
            self.note("This format does not mark unfinished episodes.")
        has_next_obs = bool((self.listed["has_final_obs"] | self.has_discontinuity).any())
        start = 0
        for spans, leaves in self.marked_blocks(with_next_obs=has_next_obs):
            yield start, leaves
            start += int((spans.stops - spans.starts).sum())

    def marked_blocks(self, *, with_next_obs: bool) -> Iterator[tuple[Spans, Leaves]]:
        """If the table lacks a final observation, one more leaf marks the real next observations.

        An unknown one is blank, so that no reader takes it for real. After a terminal step the one
        before it stays, since learners multiply its value by 0, which would not cancel a NaN.
        """
        for spans, leaves, is_known in self._read((), with_next_obs=with_next_obs):
            next_leaves = [leaf for path, leaf in leaves.items() if top_of(path) == "next_obs"]
            if with_next_obs:
                refuse_names(leaves, HAS_NEXT_OBS)
            if next_leaves and not self.all_have_final_obs:
                self.note(f"Where a final observation is unknown, {HAS_NEXT_OBS!r} is false.")
                is_blank = ~is_known & (np.ravel(leaves.get("terminateds", False)) == 0)
                for leaf in next_leaves:
                    leaf[is_blank] = _BLANKS.get(leaf.dtype.kind, 0)
                leaves[HAS_NEXT_OBS] = is_known
            yield spans, leaves

    def with_rewards_and_flags(self, leaves: Leaves) -> Leaves:
        """For a format that needs them."""
        length = len(next(iter(leaves.values())))
        if "rewards" not in leaves:
            self.note("The table has no rewards, so they were written as zeros.")
        flags = {name: leaves.get(name, np.zeros(length)).reshape(-1) != 0 for name in FLAGS}
        return {"rewards": np.zeros(length, np.float32)} | leaves | flags

    def _read(
        self, as_packets: Sequence[str], *, with_next_obs: bool
    ) -> Iterator[tuple[Spans, Leaves, Array]]:
        """The blocks of `Listing.blocks`, flat."""
        columns = [c for path, c in self.schema.columns.items() if path not in as_packets]
        binary = [c for c in columns if c.encoding == "bytes"]
        for note, own in {
            "The frames of {} were decoded, and are written without further loss.": [
                c for c in columns if c.lossy
            ],
            "The bytes of {} are written as text, in base64.": binary,
        }.items():
            if own:
                self.note(note.format(validation.listed([shown_path(c.keys) for c in own])))
        paths, names = {flat_path(c.keys) for c in binary}, list(self.schema.tree)
        if with_next_obs and self.schema.obs:
            paths |= {f"next_{path}" for path in paths if top_of(path) == "obs"}
            names.append("next_obs")
        for spans, block, has_next_obs in self._listing.blocks(names, as_packets):
            leaves = flat_episode(block, self.schema)
            yield spans, leaves | {path: _in_base64(leaves[path]) for path in paths}, has_next_obs
            self._progress(len(has_next_obs))


def joined(pieces: Iterator[Leaves]) -> Iterator[tuple[int, Leaves]]:
    """Blocks of them, each with the number of its first row."""
    start = 0
    while True:
        parts, size = [], 0
        while size < BLOCK_BYTES and (leaves := next(pieces, None)) is not None:
            parts.append(leaves)
            size += sum(_size(leaf) + _OBJECT_BYTES for leaf in leaves.values())
        if not parts:
            return
        yield start, (block := nested.joined(parts, "The columns"))
        start += len(next(iter(block.values())))


def shrinks(leaf: Array) -> bool:
    """Whether deflating such rows saves enough to be worth its time. Measured floats seldom do."""
    if leaf.dtype.kind == "O":
        return True
    data = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    return shrinks_at(len(data), lambda start, size: data[start : start + size].tobytes())


def shrinks_at(total: int, read: Callable[[int, int], bytes]) -> bool:
    """Like `shrinks`, for `total` bytes, of which `read(start, size)` gives some."""
    stride = max(-(-total // _SAMPLES), _SAMPLE_BYTES)
    samples = [read(start, _SAMPLE_BYTES) for start in range(0, total, stride)]
    deflated = sum(len(zlib.compress(sample, 1)) for sample in samples)
    return deflated < _MOST_DEFLATED_SHARE * sum(map(len, samples))


def chunk_shape(leaf: Array, total_rows: int) -> tuple[int, ...]:
    """Whole rows, so that a block of steps touches few chunks."""
    return int(np.clip(_CHUNK_BYTES * len(leaf) // _size(leaf), 1, total_rows)), *leaf.shape[1:]


def refuse_names(leaves: Collection[str], *names: str) -> None:
    """Raise if the table has a column of one of these names."""
    if taken := set(names) & set(map(top_of, leaves)):
        raise FormatError(f"This format needs the column name {taken.pop()!r} itself.")


def renamed(leaves: Leaves, names: Mapping[str, str]) -> Leaves:
    """Under the format's top-level names, which `names` maps to ours."""
    refuse_names(leaves, *names)
    theirs = {ours: name for name, ours in names.items()}
    return {
        theirs.get(top_of(path), top_of(path)) + path[len(top_of(path)) :]: leaf
        for path, leaf in leaves.items()
    }


def _size(leaf: Array) -> int:
    """The bytes in memory."""
    if leaf.dtype.kind == "O":
        return sum(map(len, leaf)) + _OBJECT_BYTES * len(leaf)
    return leaf.nbytes


def _in_base64(leaf: Array) -> Array:
    return objects((base64.b64encode(value).decode() for value in leaf), len(leaf))
