"""A table as the writers get it: in pieces of episodes, or in blocks of a bounded size."""

import base64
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
from diskreplay.segment.paths import shown_path
from diskreplay.store.store import Store

BLOCK_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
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
        self.listed = redaction.episodes(store, scanning.Listing(store, ids=ids).facts)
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

    def pieces(self, as_packets: Sequence[str] = ()) -> Iterator[EpisodePiece]:
        """All steps. The lossy columns in `as_packets` are not decoded."""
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
        paths = {flat_path(c.keys) for c in binary}
        paths |= {f"next_{path}" for path in paths if top_of(path) == "obs"}
        listing = scanning.Listing(self.store, as_packets, self.listed["id"])
        facts = redaction.episodes(self.store, listing.facts)
        for episode, finished, meta in zip(listing, facts["finished"], facts["meta"], strict=True):
            about = {
                "meta": meta,
                "finished": bool(finished),
                "has_final_obs": episode.has_final_obs,
            }
            for start, stop in episode.block_bounds():
                # Without stored next observations, the last row's is the `obs` of one more row.
                read = episode.read(start, stop + (not episode.has_final_obs))
                leaves = nested.rows_of(flat_episode(read, self.schema), slice(stop - start))
                leaves |= {path: _in_base64(leaves[path]) for path in paths}
                yield EpisodePiece(episode.id, len(episode), slice(start, stop), leaves, about)
                self._progress(stop - start)

    def blocks(self) -> Iterator[tuple[int, Leaves]]:
        """For a flat format. It has next observations unless no episode has a final one."""
        if not self.listed["finished"].all():
            self.note("This format does not mark unfinished episodes.")
        if self.listed["has_final_obs"].any():
            return joined(map(self.with_known_next_obs, self.pieces()))
        return joined(without(piece.leaves, ["next_obs"]) for piece in self.pieces())

    def with_known_next_obs(self, piece: EpisodePiece) -> Leaves:
        """Its leaves. If the table lacks a final observation, one more leaf marks the real ones.

        An unknown one is blank, so that no reader takes it for real. After a terminal step the one
        before it stays, since learners multiply its value by 0, which would not cancel a NaN.
        """
        refuse_names(piece.leaves, HAS_NEXT_OBS)
        if self.all_have_final_obs or "next_obs" not in map(top_of, piece.leaves):
            return piece.leaves
        self.note(f"Where a final observation is unknown, {HAS_NEXT_OBS!r} is false.")
        is_last = np.arange(piece.rows.start, piece.rows.stop) == piece.length - 1
        leaves = piece.leaves | {HAS_NEXT_OBS: (is_known := ~is_last | piece.own["has_final_obs"])}
        if not (is_known[-1] or leaves.get("terminateds", [False])[-1]):
            for path in [path for path in leaves if top_of(path) == "next_obs"]:
                leaves[path] = leaves[path].copy()
                leaves[path][-1] = _BLANKS.get(leaves[path].dtype.kind, 0)
        return leaves

    def with_rewards_and_flags(self, leaves: Leaves) -> Leaves:
        """For a format that needs them."""
        length = len(next(iter(leaves.values())))
        if "rewards" not in leaves:
            self.note("The table has no rewards, so they were written as zeros.")
        flags = {name: leaves.get(name, np.zeros(length)).reshape(-1) != 0 for name in FLAGS}
        return {"rewards": np.zeros(length, np.float32)} | leaves | flags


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


def chunk_shape(leaf: Array, total_rows: int) -> tuple[int, ...]:
    """Whole rows, so that a block of steps touches few chunks."""
    return int(np.clip(_CHUNK_BYTES * len(leaf) // _size(leaf), 1, total_rows)), *leaf.shape[1:]


def without(leaves: Leaves, names: Collection[str]) -> Leaves:
    """All but those under these top-level names."""
    return {path: leaf for path, leaf in leaves.items() if top_of(path) not in names}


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
