"""Writes a LeRobot dataset of version 3. No frame is encoded with loss again."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _extras
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.columns import OWN_META
from diskreplay.formats.readers.lerobot import INFO, OWN_FILE
from diskreplay.formats.writers import lerobot_features
from diskreplay.formats.writers.lerobot_features import Feature
from diskreplay.formats.writers.mp4 import Mp4
from diskreplay.formats.writers.pieces import Export, Leaves, Piece, joined
from diskreplay.segment.frames.h264 import H264Codec

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_A_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
_USUAL_FPS = 30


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
    if not export.listed["finished"].all():
        export.note("This format does not mark unfinished episodes.")
    features = lerobot_features.of(export, fps)
    with contextlib.closing(_Files(target, features, fps, export)) as files:
        pieces = export.pieces([each.column.path for each in features if each.takes_packets])
        episodes = itertools.groupby(pieces, lambda piece: piece.episode_id)
        files.write(own for _, own in episodes)
    info = {
        "codebase_version": "v3.0",
        "robot_type": attrs.get("robot_type"),
        "total_episodes": len(files.episodes),
        "total_frames": int(export.listed["length"].sum()),
        "total_tasks": len(files.tasks),
        "chunks_size": _FILES_A_CHUNK,
        "data_files_size_in_mb": _DATA_MB,
        "video_files_size_in_mb": _VIDEO_MB,
        "fps": int(fps) if fps == int(fps) else fps,
        "splits": {"train": f"0:{len(files.episodes)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": lerobot_features.declared(features, export, fps),
    }
    _write_tables(target / "meta", files.episodes, list(files.tasks))
    own = export.own | {"paths": lerobot_features.paths(features, export)}
    stats = lerobot_features.stats(features, export)
    for name, content in ((INFO, info), ("meta/stats.json", stats), (OWN_FILE, own)):
        (target / name).write_text(json.dumps(content, indent=4))


class _Files:
    """The rows and the videos. A file takes whole episodes, until it is large enough."""

    def __init__(self, root: Path, features: list[Feature], fps: float, export: Export) -> None:
        self.episodes: list[dict[str, Any]] = []
        self.tasks: dict[str, int] = {}
        self._root, self._features, self._fps, self._export = root, features, fps, export
        self._videos: dict[str, tuple[int, Mp4]] = {}
        self._rows = 0

    def write(self, episodes: Iterator[Iterable[Piece]]) -> None:
        parquet = _extras.require("pyarrow.parquet", "parquet")
        for number, first in enumerate(episodes):
            (file := self._root / _DATA_PATH.format(**_place(number))).parent.mkdir(
                parents=True, exist_ok=True
            )
            with contextlib.ExitStack() as stack:
                writer = None
                for _, leaves in joined(self._rows_of_file(first, episodes, number, file)):
                    table = lerobot_features.as_table(self._features, leaves)
                    writer = writer or stack.enter_context(
                        parquet.ParquetWriter(file, table.schema)
                    )
                    writer.write_table(table)

    def close(self) -> None:
        for _, video in self._videos.values():
            video.close()

    def _rows_of_file(
        self, first: Iterable[Piece], later: Iterator[Iterable[Piece]], number: int, file: Path
    ) -> Iterator[Leaves]:
        for pieces in itertools.chain([first], later):
            about = {f"data/{key}": value for key, value in _place(number).items()}
            for piece in pieces:
                yield self._rows_of_piece(piece, about)
            self.episodes.append(about)
            if file.exists() and file.stat().st_size >= _DATA_MB << 20:
                return

    def _rows_of_piece(self, piece: Piece, about: dict[str, Any]) -> Leaves:
        number, frames = len(self.episodes), np.arange(piece.rows.start, piece.rows.stop)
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
                OWN_META: json.dumps(piece.own["meta"]),
            }
        leaves = {}
        for feature in self._features:
            if isinstance(codec := feature.column.lossy, H264Codec) and feature.kind == "video":
                self._add_video(feature.name, codec, piece.leaves[feature.path], piece, about)
            else:
                leaves[feature.name] = feature.stored(piece.leaves[feature.path])
        indexes = np.array([self.tasks.setdefault(task, len(self.tasks)) for task in tasks])
        self._rows += len(frames)
        return leaves | {
            "timestamp": (frames / self._fps).astype(
                lerobot_features.time_dtype(self._export, self._fps)
            ),
            "frame_index": frames,
            "episode_index": np.full(len(frames), number),
            "index": np.arange(self._rows - len(frames), self._rows),
            "task_index": indexes[np.searchsorted(starts, steps, "right") - 1],
        }

    def _tasks_of(self, meta: Mapping[str, Any]) -> tuple[list[int], list[str]]:
        """The step from which on each task holds, and the tasks."""
        if "task" not in meta:
            self._export.note("Episodes without a `task` in their meta have an empty one.")
        changes = [(0, meta.get("task", "")), *meta.get("task_changes", ())]
        return [step for step, _ in changes], [str(task) for _, task in changes]

    def _add_video(
        self, name: str, codec: H264Codec, packets: Array, piece: Piece, about: dict[str, Any]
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


def _write_tables(folder: Path, episodes: list[dict[str, Any]], tasks: list[str]) -> None:
    pyarrow, parquet = (_extras.require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
    (file := folder / "episodes/chunk-000/file-000.parquet").parent.mkdir(parents=True)
    parquet.write_table(pyarrow.Table.from_pylist(episodes), file)
    # LeRobot reads this with pandas, and takes the texts from the index.
    described = {
        "index_columns": ["task"],
        "columns": [
            {
                "name": name,
                "field_name": name,
                "pandas_type": kind,
                "numpy_type": dtype,
                "metadata": None,
            }
            for name, kind, dtype in (
                ("task_index", "int64", "int64"),
                ("task", "unicode", "object"),
            )
        ],
    }
    columns = {"task_index": range(len(tasks)), "task": tasks}
    parquet.write_table(
        pyarrow.table(columns, metadata={"pandas": json.dumps(described)}), folder / "tasks.parquet"
    )
