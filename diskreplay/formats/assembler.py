"""Makes episodes of whatever a reader finds, a block of rows at a time."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CapacityError, FormatError
from diskreplay.formats import blocks, images
from diskreplay.formats.choices import FLAGS, Choices, how_to_map
from diskreplay.formats.columns import HAS_NEXT_OBS, Columns
from diskreplay.formats.descriptions import Descriptions
from diskreplay.formats.fingerprints import Fingerprints
from diskreplay.formats.flattening import flattened, unflattened, with_infos
from diskreplay.formats.naming import Naming
from diskreplay.formats.time_limits import DoneFlags
from diskreplay.segment.lookalike_names import like_terminateds
from diskreplay.storage.index import Index
from diskreplay.store.store import Store, handle_of
from diskreplay.write.table_writer import EpisodePart, TableWriter


class Assembler:
    """Columns have our names. Their leaves need only `len`, `shape`, `dtype` and slices.

    An episode that the source delimits is finished. One that only flags could end is not, until
    one does.
    """

    def __init__(
        self,
        draft: Store,
        source: str,
        choices: Choices,
        progress: Callable[[int], object],
        fingerprints: Fingerprints,
    ) -> None:
        self._is_export = False
        self._source, self._fingerprints = source, fingerprints
        self.notes: dict[str, None] = {}
        self.counts: dict[str, dict[str, int]] = {}
        self.choices = choices
        self.naming = Naming(choices, self.note)
        self.done_flags = DoneFlags(choices)
        self._descriptions = Descriptions(self.note, ignores_conflicts=choices.ignore_attrs)
        self._draft = draft
        self._progress = progress
        self._streams = itertools.count()
        self._open: dict[tuple[str, Hashable], int] = {}
        self._looks_for_images = True
        self._found_images: images.ImageFiles | None = None

    def note(self, text: str) -> None:
        """Tell the user, once, of something that was assumed or left out."""
        self.notes[text] = None

    def writer(self, table: str | None = None) -> TableWriter:
        """That of a table of the draft, by default the one that was asked for."""
        writer = handle_of(self._draft).writer_of(self._name(table))
        writer.advise = self.note
        return writer

    def image_files(
        self, kinds: Mapping[str, images.Kind], paths: Mapping[str, str]
    ) -> images.ImageFiles:
        """For a source that declares its images. In any other, they are found by their content."""
        self._looks_for_images = False
        return images.ImageFiles(kinds, paths, self.writer(), self.note)

    def note_if_no_final_obs(self, columns: Columns) -> None:
        """Say what it means that a flat source has no next observations."""
        if "next_obs" not in columns:
            self.note(
                "Final observations are not in the source, so an episode's last step is a "
                "transition only if it is terminal."
            )

    def watch_done_flag(
        self, layout: str, name: str | None, *heeded: str, timestep_column: str | None = None
    ) -> None:
        """`DoneFlags.watch` and `Choices.refuse_cuts`, for a layout that has its own episodes.

        There `max_episode_steps` has an effect only on a done flag.
        """
        self.done_flags.watch(name, timestep_column)
        limit = ["max_episode_steps"] if self.done_flags.is_watching else []
        self.choices.refuse_cuts(layout, *heeded, *limit)

    def trust_done_flag(self, table: str | None) -> None:
        """The source marks this table's time limits in another way."""
        self.done_flags.settle(self._name(table))

    def note_no_rows(self, name: str) -> None:
        """Say that an array was left out for its length."""
        self.note(f"{name!r} has no row for each step, and was left out.")

    def rows_only(self, columns: Columns, count: int) -> Columns:
        """The leaves that have a row a step. The user is told of the others."""

        def kept(path: str, node: Any) -> Any:
            if isinstance(node, dict):
                children = {key: kept(f"{path}{key}/", child) for key, child in node.items()}
                return {key: child for key, child in children.items() if child is not None} or None
            if isinstance(node, tuple) or blocks.length(node) == count:
                return node
            self.note_no_rows(path[:-1])
            return None

        found = kept("", columns) or {}
        # What the steps need, or the user has named, is left to be refused for its length.
        needed = {"obs", "rewards", *FLAGS, *self.choices.mapping} & (columns.keys() - found.keys())
        return found | {name: columns[name] for name in needed}

    def describe(self, environment: Mapping[str, Any], table: str | None = None) -> None:
        """Keep what the source says of its environment."""
        if environment:
            index = handle_of(self._draft).index
            self._descriptions.add_environment(index, self._name(table), environment)

    def keep_attrs(self, entries: Mapping[str, Any], table: str | None = None) -> None:
        """Keep what the source says of itself."""
        self._descriptions.add_attrs(handle_of(self._draft).index, self._name(table), entries)

    def keep_own(self, own: Mapping[str, Any]) -> None:
        """Keep both, as one of our exports has them. Its episodes' meta stays as it is."""
        self.choices.refuse_cuts("an export")
        self._is_export, self._looks_for_images = True, False
        self.describe(own.get("environment", {}))
        self.keep_attrs(own.get("attrs", {}))

    def checked(self, index: Index) -> Index:
        """`index` with all that was to be kept. Raises unless its tables can take the steps."""
        for name, counts in self.counts.items():
            table = index.table(name)
            lost = table.live + counts["steps"] - table.live_after(counts["steps"])
            if lost > table.live * self.choices.evict:
                raise CapacityError(
                    f"Table {name!r} has {table.live:,} steps of at most {table.capacity:,}, and "
                    f"the source has {counts['steps']:,}. Call store.resize, or use another table. "
                    "If only the older steps must go, pass evict=True or --evict."
                )
            if lost:
                self.note(f"The oldest {lost:,} steps of table {name!r} were evicted.")
        return self._descriptions.applied_to(index)

    def episode(
        self, columns: Columns, meta: Mapping[str, Any], where: str, *, finished: bool = True
    ) -> None:
        """One episode, whose `obs` may have one more row. Only its last row's flags can count."""
        parts = blocks.of(columns, where, obs_may_be_longer=True)
        self.episode_in_blocks(parts, meta, finished=finished)

    def episode_in_blocks(
        self, parts: Iterable[Columns], meta: Mapping[str, Any], *, finished: bool = True
    ) -> None:
        """Like `episode`, for a source that can only be read from its start to its end."""
        stream, is_empty = object(), True
        for part, is_last in _marking_last(parts):
            block, is_empty = self._with_end_flags(part, [-1] if is_last else []), False
            is_last = is_last and (finished or blocks.ends(block)[-1])
            self._add(None, stream, block, meta, is_last=is_last)
        if is_empty:
            self.note("Episodes without a step were left out.")
        self._open.pop((self._name(None), stream), None)

    def whole_episodes(
        self, columns: Columns, ends: Array, metas: Sequence[Mapping[str, Any]]
    ) -> None:
        """Like `episode` for each of several, whose last rows `ends` marks."""
        self.in_a_row(object(), self._with_end_flags(columns, ends), ends, metas)

    def copy(
        self,
        table: str | None,
        key: Hashable,
        block: Columns,
        meta: Mapping[str, Any],
        *,
        is_last: bool,
        is_last_next_obs_known: bool,
    ) -> None:
        """The next rows of an episode of another store, exactly as they are."""
        parts = [block] if is_last_next_obs_known else blocks.without_last_next_obs(block)
        for part, is_last_part in _marking_last(parts):
            self._store(self._name(table), key, part, meta, is_last=is_last and is_last_part)

    def copy_many(
        self,
        table: str | None,
        block: Columns,
        stops: Array,
        metas: Sequence[Mapping[str, Any]],
        has_final_obs: Array,
    ) -> None:
        """Whole, finished episodes as they are, in few adds. That is far quicker for short ones."""
        name, edges = self._name(table), np.append(0, stops)
        counts, is_alone = self._counts_of(name), np.zeros(len(stops), bool)
        if not has_final_obs.all():  # Such an episode takes two adds if it has a discontinuity.
            differs = blocks.discontinuities(block)
            differs[stops - 1] = False
            is_alone = ~has_final_obs & np.logical_or.reduceat(differs, edges[:-1])
        ends_run = np.append(np.diff(has_final_obs), True) | is_alone | np.roll(is_alone, -1)
        for first, last in blocks.pieces(ends_run):
            run = nested.rows_of(block, slice(edges[first], edges[last]))
            if is_alone[first]:
                key, meta = object(), metas[first]
                self.copy(table, key, run, meta, is_last=True, is_last_next_obs_known=False)
                continue
            if not has_final_obs[first]:
                run.pop("next_obs", None)
            run_stops = stops[first:last] - edges[first]
            run = self.done_flags.applied(name, None, run, run_stops)
            self.writer(name).add_episodes(run, run_stops, metas[first:last])
            self._fingerprints.add_many(name, run, run_stops)
            counts["episodes"] += len(run_stops)
            counts["steps"] += run_stops.item(-1)
            self._progress(run_stops.item(-1))

    def flat(
        self, columns: Columns, where: str, stops: Array = NO_INDEXES, metas: Iterable[Any] = ()
    ) -> None:
        """Episodes one after another, which end at their flags, and before the rows in `stops`."""
        blocks.check_stops(
            stops := np.asarray(stops, np.int64), blocks.row_count(columns, where), where
        )
        stream, later_metas, start = object(), iter(metas), 0
        meta: Mapping[str, Any] = next(later_metas, {})
        for block in map(blocks.with_flags, blocks.of(columns, where)):
            ends = blocks.ends(block)
            ends[stops[(stops > start) & (stops <= start + len(ends))] - start - 1] = True
            start += len(ends)
            own = [meta, *(next(later_metas, {}) for _ in range(ends.sum()))]
            self.in_a_row(stream, block, ends, own)
            meta = own[-1]

    def in_a_row(
        self, key: Hashable, block: Columns, ends: Array, metas: Sequence[Mapping[str, Any]]
    ) -> None:
        """Episodes in a row. The first goes on with that of `key`, and the last may stay open."""
        pieces = blocks.pieces(ends)
        for number, (start, stop) in enumerate(pieces):
            # The first has shown whether there are images, which take decoding.
            files = self._found_images
            is_plain = self._is_export or (files is not None and not files.kinds)
            if not (is_plain and 0 < number < len(pieces) - 1):
                piece = nested.rows_of(block, slice(start, stop))
                self._add(None, key, piece, metas[number], is_last=ends[stop - 1])
            elif number == 1:
                inner = nested.rows_of(block, slice(start, pieces[-1][0]))
                stops = np.flatnonzero(ends[start:-1]) + 1
                self._add_many(inner, stops, metas[1 : len(pieces) - 1])

    def keyed(
        self,
        columns: Columns,
        keys: Sequence[Hashable],
        meta_of: Callable[[Any], Mapping[str, Any]],
        *,
        table: str | None = None,
    ) -> None:
        """Rows in time order of any episodes, each of which goes on until a flag ends it."""
        blocks.row_count(columns, "the source")
        block, rows_by_key = blocks.with_flags(columns), dict[Hashable, list[int]]()
        for row, key in enumerate(keys):
            rows_by_key.setdefault(key, []).append(row)
        ends = blocks.ends(block)
        for key, rows in rows_by_key.items():
            for first, last in blocks.pieces(ends[rows]):
                piece = nested.rows_of(block, rows[first:last])
                self._add(table, key, piece, meta_of(key), is_last=ends[rows[last - 1]])

    def finish(self, key: Hashable, table: str | None = None) -> None:
        """The source says that this episode of `keyed` rows is over, if no flag has."""
        name = self._name(table)
        if (stream := self._open.pop((name, key), None)) is not None:
            self._draft.table(name).end_episode(stream)
            self.counts[name]["unfinished"] -= 1

    def _add(
        self,
        table: str | None,
        key: Hashable,
        block: Columns,
        meta: Mapping[str, Any],
        *,
        is_last: bool,
    ) -> None:
        block = self._prepared(block)
        if self._is_export:
            is_known = HAS_NEXT_OBS not in block or bool(block.pop(HAS_NEXT_OBS)[-1])
            self.copy(table, key, block, meta, is_last=is_last, is_last_next_obs_known=is_known)
            return
        meta = {"source": self._source, **meta}
        for part, is_last_part in _marking_last(self._with_frames(block) if not table else [block]):
            self._store(self._name(table), key, part, meta, is_last=is_last and is_last_part)

    def _add_many(self, block: Columns, stops: Array, metas: Sequence[Mapping[str, Any]]) -> None:
        """Like `_add` for each of these finished episodes, which hold no image files."""
        block, has_final_obs = self._prepared(block), np.ones(len(stops), bool)
        if not self._is_export:
            # Episodes that share a meta go on sharing it, so that it is encoded once.
            distinct = {id(meta): meta for meta in metas}
            with_source = {key: {"source": self._source, **meta} for key, meta in distinct.items()}
            metas = [with_source[id(meta)] for meta in metas]
        elif HAS_NEXT_OBS in block:
            has_final_obs = block.pop(HAS_NEXT_OBS)[stops - 1] != 0
        self.copy_many(None, block, stops, metas, has_final_obs)

    def _with_end_flags(self, columns: Columns, last_rows: Any) -> Columns:
        """`blocks.with_flags`, with the flags cleared in all other rows."""
        block = blocks.with_flags(columns)
        for flag in (flag for flag in FLAGS if flag in block):
            kept = np.zeros_like(block[flag])
            kept[last_rows] = block[flag][last_rows]
            if (kept != block[flag]).any():
                self.note(f"{flag} inside an episode were cleared; only its last step can end it.")
            block[flag] = kept
        return block

    def _counts_of(self, name: str) -> dict[str, int]:
        return self.counts.setdefault(name, {"steps": 0, "episodes": 0, "unfinished": 0})

    def _prepared(self, block: Columns) -> Columns:
        block = with_infos(block)
        if "terminateds" not in block and (alike := like_terminateds(block)):
            raise FormatError(
                f"The source's {alike[0]!r} may end episodes. If it marks terminal states, pass "
                f"{how_to_map('terminateds', alike[0])}; or else drop it."
            )
        if "rewards" in block and block["rewards"].shape[1:] == (1,):
            block["rewards"] = block["rewards"][:, 0]
        return block

    def _with_frames(self, block: Columns) -> Iterator[Columns]:
        """The block with frames in place of image files, in parts that stay small when decoded."""
        if self._looks_for_images:
            kinds = {
                path: images.kind_of(repr(path), file)
                for path, leaf in flattened(block).items()
                if (file := images.first_file(leaf))
            }
            self._found_images = self.image_files(kinds, {path: path for path in kinds})
        if not (found := self._found_images) or not found.kinds:
            yield block
            return
        leaves, count = flattened(block), blocks.row_count(block, "a block", obs_may_be_longer=True)
        for rows in blocks.slices(count, found.row_bytes):
            part = {
                p: leaf[rows.start : rows.stop + len(leaf) - count] for p, leaf in leaves.items()
            }
            for path in found.kinds.keys() & part.keys():
                part[path] = found.rows(path, list(map(images.unpadded, part[path])), "the source")
            yield unflattened(part)

    def _store(
        self, name: str, key: Hashable, block: Columns, meta: Mapping[str, Any], *, is_last: bool
    ) -> None:
        counts = self._counts_of(name)
        if (name, key) not in self._open:
            self._open[name, key] = next(self._streams)
            counts["episodes"] += 1
            counts["unfinished"] += 1
        part = EpisodePart(self._open[name, key], bool(is_last))
        steps = blocks.row_count(block, "the source", obs_may_be_longer=True)
        stops = np.array([steps]) if is_last else NO_INDEXES
        block = self.done_flags.applied(name, part.stream, block, stops)
        self.writer(name).add_episode(block, meta, part)
        if is_last:
            del self._open[name, key]
            counts["unfinished"] -= 1
        counts["steps"] += steps
        self._fingerprints.add(name, part.stream, block, steps, is_last=is_last)
        self._progress(steps)

    def _name(self, table: str | None) -> str:
        return handle_of(self._draft).name if table is None else table


def _marking_last(parts: Iterable[Columns]) -> Iterator[tuple[Columns, bool]]:
    """Each block, and whether it is the last."""
    parts = iter(parts)
    block = next(parts, None)
    while block is not None:
        following = next(parts, None)
        yield block, following is None
        block = following
