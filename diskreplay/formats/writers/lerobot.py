"""Writes a LeRobot dataset of version 3. No frame is encoded with loss again."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.flattening import flattened
from diskreplay.formats.readers.lerobot import INFO, MODALITY, OWN_FILE
from diskreplay.formats.writers import lerobot_features
from diskreplay.formats.writers.lerobot_features import Feature
from diskreplay.formats.writers.mp4 import Mp4, timestamps
from diskreplay.formats.writers.pieces import EpisodePiece, Export, Leaves, joined
from diskreplay.offline import scanning
from diskreplay.offline.statistics import RunningStats
from diskreplay.segment.frames.h264 import H264Codec

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
_FILES_A_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
_USUAL_FPS = 30
_EPISODES_AT_ONCE = 256


def write(export: Export, target: Path) -> None:
    """Tasks come from each episode's meta, and the frame rate and the names from attrs."""
    attrs = export.store.attrs
    if not isinstance(fps := attrs.get("fps", _USUAL_FPS), int | float) or not 0 < fps <= 10_000:
        raise FormatError(f"The table's attrs have the fps {fps!r:.40}. Set a number above 0.")
    if "fps" not in attrs:
        export.note(
            f'The table has no frame rate, so it is {fps}. Set it: update_attrs({{"fps": N}}).'
        )
    if export.listed["has_final_obs"].any() and export.schema.obs:
        export.note("This format has no final observations, so they were left out.")
    if export.has_discontinuity.any():
        export.note(
            "This format has no `next_obs`, so any that is not the next `obs` was left out."
        )
    if not export.listed["finished"].all():
        export.note("This format does not mark unfinished episodes.")
    features = lerobot_features.of(export, fps)
    with contextlib.closing(_Files(target, features, fps, export)) as files:
        packets = [each.column.path for each in features if each.takes_packets]
        pieces = export.pieces(packets, with_next_obs=False)
        episodes = itertools.groupby(pieces, lambda piece: piece.episode_id)
        files.write(own for _, own in episodes)
    info = {
        "codebase_version": "v3.0",
        "robot_type": attrs.get("robot_type"),
        "total_episodes": len(files.metas),
        "total_frames": files.steps,
        "total_tasks": len(files.tasks),
        "chunks_size": _FILES_A_CHUNK,
        "data_files_size_in_mb": _DATA_MB,
        "video_files_size_in_mb": _VIDEO_MB,
        "fps": int(fps) if fps == int(fps) else fps,
        "splits": {"train": f"0:{len(files.metas)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": lerobot_features.declared(features, export, fps),
    }
    _write_tasks(target / "meta/tasks.parquet", list(files.tasks))
    # Not in the table of episodes: LeRobot could not read that beside the files that it adds.
    own = export.own | {
        "paths": lerobot_features.paths(features, export),
        "channels_first": [each.name for each in features if each.is_channels_first],
        "metas": files.metas,
        "truncated_terminals": files.truncated_terminals,
    }
    stats = lerobot_features.stats(files.stats, features, files.steps)
    contents = {INFO: info, "meta/stats.json": stats, OWN_FILE: own}
    contents |= {MODALITY: attrs["modality"]} if "modality" in attrs else {}
    for name, content in contents.items():
        (target / name).write_text(json.dumps(content, indent=4))


class _Files:
    """The rows and the videos. A file takes whole episodes, until it is large enough."""

    def __init__(self, root: Path, features: list[Feature], fps: float, export: Export) -> None:
        self.metas: dict[int, Mapping[str, Any]] = {}
        self.truncated_terminals: list[int] = []
        self.tasks: dict[str, int] = {}
        self._root, self._features, self._fps, self._export = root, features, fps, export
        self._videos: dict[str, tuple[int, Mp4]] = {}
        self._rows, self.steps = 0, int(export.listed["length"].sum())
        self.stats = defaultdict[str, RunningStats](RunningStats)
        self._stored = iter(scanning.Listing(export.store, ids=export.listed["id"]))
        self._unlisted: list[dict[str, Any]] = []
        self._listing: Any = None

    def write(self, episodes: Iterator[Iterable[EpisodePiece]]) -> None:
        for number, first in enumerate(episodes):
            file = self._root / _DATA_PATH.format(**_place(number))
            with contextlib.ExitStack() as stack:
                writer = None
                for _, leaves in joined(self._rows_of_file(first, episodes, number, file)):
                    table = lerobot_features.as_table(self._features, leaves)
                    writer = writer or stack.enter_context(_parquet_writer(file, table))
                    writer.write_table(table)

    def close(self) -> None:
        if self._listing:
            self._listing.close()
        for _, video in self._videos.values():
            video.close()

    def _rows_of_file(
        self,
        first: Iterable[EpisodePiece],
        later: Iterator[Iterable[EpisodePiece]],
        number: int,
        file: Path,
    ) -> Iterator[Leaves]:
        for pieces in itertools.chain([first], later):
            about = {f"data/{key}": value for key, value in _place(number).items()}
            stored, running = next(self._stored), defaultdict[str, RunningStats](RunningStats)
            for piece in pieces:
                yield (leaves := self._rows_of_piece(piece, about))
                self._count(leaves, running)
            for pixels in lerobot_features.sampled_pixels(stored, self._features, self.steps):
                self._count(pixels, running)
            self.metas[len(self.metas)] = piece.own["meta"]
            stats = lerobot_features.stats(running, self._features, len(stored))
            self._list(about | flattened(stats, "stats/"))
            if file.exists() and file.stat().st_size >= _DATA_MB << 20:
                return

    def _count(self, leaves: Leaves, of_episode: Mapping[str, RunningStats]) -> None:
        """As in LeRobot, all axes of a feature but the last are pooled."""
        for name, leaf in leaves.items():
            for running in (of_episode, self.stats) if leaf.dtype.kind != "O" else ():
                running[name].add(leaf.reshape(-1, leaf.shape[-1] if leaf.ndim > 1 else 1))

    def _list(self, episode: dict[str, Any]) -> None:
        """Add a row to the table of episodes."""
        self._unlisted.append(episode)
        if len(self._unlisted) < _EPISODES_AT_ONCE and self._rows < self.steps:
            return
        table = extras.require("pyarrow", "parquet").Table.from_pylist(self._unlisted)
        self._listing = self._listing or _parquet_writer(self._root / _EPISODES_PATH, table)
        self._listing.write_table(table)
        self._unlisted.clear()

    def _rows_of_piece(self, piece: EpisodePiece, about: dict[str, Any]) -> Leaves:
        number, frames = len(self.metas), np.arange(piece.rows.start, piece.rows.stop)
        starts, tasks = self._tasks_of(piece.own["meta"])
        steps = frames + self._export.listed["evicted"][number]
        if not piece.rows.start:
            about |= {
                "episode_index": number,
                "tasks": list(dict.fromkeys(tasks)),
                "length": piece.length,
                "dataset_from_index": self._rows,
                "dataset_to_index": self._rows + piece.length,
                **{f"meta/episodes/{key}": 0 for key in _place(0)},
            }
        indexes, leaves = self._task_indexes(tasks), {}
        given = piece.leaves | self._flags(piece.leaves)
        for feature in self._features:
            if isinstance(codec := feature.column.lossy, H264Codec) and feature.kind == "video":
                self._add_video(feature.name, codec, given[feature.path], piece, about)
            elif feature.column.layout.is_variable and feature.kind == "int64":  # An annotation.
                leaves[feature.name] = self._task_indexes(given[feature.path])
            else:
                leaves[feature.name] = feature.stored(given[feature.path])
        self._rows += len(frames)
        return leaves | {
            "timestamp": timestamps(frames, self._fps),
            "frame_index": frames,
            "episode_index": np.full(len(frames), number),
            "index": np.arange(self._rows - len(frames), self._rows),
            "task_index": indexes[np.searchsorted(starts, steps, "right") - 1],
        }

    def _flags(self, leaves: Leaves) -> Leaves:
        """LeRobot's `next.done` marks any end, so `next.truncated` must mark no terminal."""
        if (truncated := leaves.get("truncateds")) is None:
            return {}
        terminated = leaves.get("terminateds", np.zeros_like(truncated))
        is_terminal, is_cut = terminated.ravel() != 0, truncated.ravel() != 0
        if (is_terminal & is_cut).any():
            self.truncated_terminals.append(len(self.metas))
        return {
            "terminateds": (is_terminal | is_cut).astype(terminated.dtype),
            "truncateds": (is_cut & ~is_terminal).astype(truncated.dtype),
        }

    def _task_indexes(self, texts: Iterable[str]) -> Array:
        return np.array([self.tasks.setdefault(text, len(self.tasks)) for text in texts])

    def _tasks_of(self, meta: Mapping[str, Any]) -> tuple[list[int], list[str]]:
        """The step from which on each task holds, and the tasks."""
        if "task" not in meta:
            self._export.note("Episodes without a `task` in their meta have an empty one.")
        changes = [(0, meta.get("task", "")), *meta.get("task_changes", ())]
        return [step for step, _ in changes], [str(task) for _, task in changes]

    def _add_video(
        self,
        name: str,
        codec: H264Codec,
        packets: Array,
        piece: EpisodePiece,
        about: dict[str, Any],
    ) -> None:
        number, video = self._videos.get(name, (-1, None))
        if video is None or (not piece.rows.start and video.size >= _VIDEO_MB << 20):
            if video is not None:
                video.close()
            file = self._root / _VIDEO_PATH.format(video_key=name, **_place(number + 1))
            number, video = self._videos[name] = number + 1, Mp4(file, codec, self._fps)
        video.add(packets.tolist(), begins_episode=not piece.rows.start)
        if not piece.rows.start:
            first = video.count - len(packets)
            times = {
                "from_timestamp": first / self._fps,
                "to_timestamp": (first + piece.length) / self._fps,
            }
            about |= {
                f"videos/{name}/{key}": value for key, value in (_place(number) | times).items()
            }


def _place(number: int) -> dict[str, Any]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_A_CHUNK), strict=True))


def _parquet_writer(file: Path, like: Any) -> Any:
    file.parent.mkdir(parents=True, exist_ok=True)
    return extras.require("pyarrow.parquet", "parquet").ParquetWriter(file, like.schema)


def _write_tasks(file: Path, tasks: list[str]) -> None:
    # LeRobot reads this with pandas, and takes the texts from the index.
    index = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    metadata = {"pandas": json.dumps({"index_columns": ["task"], "columns": [index]})}
    columns = {"task_index": range(len(tasks)), "task": tasks}
    table = extras.require("pyarrow", "parquet").table(columns, metadata=metadata)
    with _parquet_writer(file, table) as writer:
        writer.write_table(table)
