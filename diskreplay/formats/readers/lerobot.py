"""Reads LeRobot datasets of versions 2 and 3: rows in Parquet, and cameras in MP4s beside them."""

import contextlib
import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras, nested, validation
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats import arrow, blocks, images, sizes, time_limits
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import OWN_META, Columns
from diskreplay.formats.files import data_files
from diskreplay.formats.flattening import keys_of
from diskreplay.formats.readers import boundaries, lerobot_boundaries, records, roles
from diskreplay.formats.readers.video import VideoFile
from diskreplay.segment.frames.options import Video
from diskreplay.segment.paths import shown_path

INFO = "meta/info.json"
# GR00T's names for the parts of the state and of the action.
MODALITY = "meta/modality.json"
# Where our exports keep what the format has no place for.
OWN_FILE = "meta/diskreplay.json"
NAMES = {
    "action": "actions",
    "next.reward": "rewards",
    "next.done": "terminateds",
    "next.truncated": "truncateds",
}
# These say where a row belongs, as episodes and their meta do in a store.
PLACES = ("frame_index", "episode_index", "index", "task_index")
_TERMINALS = ("next.terminated", "terminated", "is_terminal", "terminal", "terminals")
_DESCRIPTION = "annotation.human.action.task_description"
_NO_NAME = "__index_level_0__"
_FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


def read(source: Path, assembler: Assembler) -> None:
    """The files are believed where the metadata disagrees with them."""
    with contextlib.closing(_Dataset(source, assembler)) as dataset:
        for file in dataset.files:
            dataset.read_file(file)
        if missing := len(dataset.unread):
            assembler.note(f"{missing:,} episodes that the metadata lists have no rows here.")


def is_annotation(name: str, modality: Mapping[str, Any]) -> bool:
    """Whether GR00T takes this feature's numbers for indexes into the table of tasks."""
    entries = modality.get("annotation", {}).values()
    is_listed = any((entry or {}).get("original_key") == name for entry in entries)
    return is_listed or name.startswith("annotation." if modality else "annotation.human.")


def feature_name(path: str) -> str:
    """What an export calls the column at a path."""
    top, *below = path.split("/")
    top_names = {ours: name for name, ours in NAMES.items()} | {"obs": "observation"}
    return ".".join([top_names.get(top, top), *below])


class _Dataset:
    def __init__(self, root: Path, assembler: Assembler) -> None:
        self._root, self._assembler = root, assembler
        self._info = info = sizes.json_file(root / INFO)
        if not re.match(r"v[23]\.", version := str(info.get("codebase_version"))):
            raise FormatError(f"{root} is LeRobot {version:.20}. Convert it to v2 or v3 first.")
        if (form := info.get("storage_format") or "lerobot") != "lerobot":
            raise FormatError(
                f"{root} is a LeRobot dataset in the {str(form).title():.20} storage format, which "
                "is not read. Import its default form, with Parquet and MP4 files."
            )
        self.files = [file for file in data_files(root / "data") if file.suffix == ".parquet"]
        if not self.files:
            raise FormatError(f"{root / 'data'} holds no Parquet file. Download those too.")
        self._tasks = _tasks(root / "meta")
        self.unread, self._done = _episodes(root / "meta"), set[int]()
        self._lengths = Counter(about.get("length", 0) for about in self.unread.values())
        self._own = sizes.json_file(root / OWN_FILE) if (root / OWN_FILE).is_file() else {}
        self._modality = sizes.json_file(root / MODALITY) if (root / MODALITY).is_file() else {}
        # Exports of release 1.1 have only terminals in `next.done`, and no tasks for annotations.
        self._is_old_export = bool(self._own) and "metas" not in self._own
        self._truncated_terminals = set(self._own.get("truncated_terminals", ()))
        features = info["features"]
        columns = (arrow.parquet_schema(file).names for file in self.files)
        stored = list(dict.fromkeys(n for names in columns for n in names if n not in PLACES))
        cameras = [name for name, about in features.items() if about["dtype"] == "video"]
        names = [*(n for n in stored if n not in cameras), *filter(self._has_video, cameras)]
        self._usual = self._own.get("paths") or _usual_paths(names, features, assembler)
        if self._own and "timestamp" not in self._usual:
            names.remove("timestamp")
        self._paths = assembler.naming.paths(names, self._usual, root)
        self._cameras = [name for name in cameras if name in self._paths]
        self._videos: dict[str, VideoFile] = {}
        is_settled = "terminateds" in assembler.choices.mapping or self._is_old_export
        dones = (n for n in ("next.done", "done") if self._paths.get(n) == "terminateds")
        self._done_name = None if is_settled else next(dones, None)
        if self._done_name is None or {"truncateds", *_TERMINALS} & set(self._paths.values()):
            assembler.choices.refuse_cuts("LeRobot", "gaps")
        self._images: images.ImageFiles | None = None
        self._describe()

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def read_file(self, file: Path) -> None:
        parquet = extras.require("pyarrow.parquet", "parquet")
        if not (count := parquet.read_metadata(file).num_rows):
            return
        if missing := self._paths.keys() - {*parquet.read_schema(file).names, *self._cameras}:
            raise FormatError(
                f"{file} lacks {validation.listed(sorted(missing))}, which other files have. Leave "
                "that out with drop= or --drop."
            )
        marks = [block for _, block in arrow.parquet_blocks(file, self._tells_place)]
        places = nested.joined(marks or [{}], str(file))
        if "episode_index" not in places:
            places["episode_index"] = self._episode_numbers(file, count)
        parts = arrow.parquet_blocks(file, lambda name: name in self._paths or name == "timestamp")
        rows = _RowStream(block for _, block in parts)
        for start, stop in blocks.pieces(boundaries.changes(places["episode_index"].reshape(-1))):
            self._read_episode(rows, nested.rows_of(places, slice(start, stop)), file)

    def _tells_place(self, name: str) -> bool:
        """Whether a feature says which episode and task a row is of, or may end an episode."""
        if name not in self._paths:
            return name in (*PLACES, "timestamp")
        return name == _DESCRIPTION or lerobot_boundaries.may_end_episodes(name, self._paths[name])

    def _read_episode(self, rows: "_RowStream", places: Columns, file: Path) -> None:
        number, count = int(places["episode_index"].flat[0]), len(places["episode_index"])
        where = f"episode {number} of {self._root}"
        if number in self._done or (np.diff(places.get("frame_index", [0]), axis=0) <= 0).any():
            raise FormatError(f"The rows of episode {number} in {file} are apart or out of order.")
        self._done.add(number)
        about = self.unread.pop(number, {})
        if about.get("length", count) != count:
            self._assembler.note("Some episodes have another length than the metadata says.")
        described = places.pop(_DESCRIPTION, np.zeros(0)).ravel()
        is_index = described.dtype.kind in "iu" and "task_index" in places
        if is_index and not self._modality and (described != places["task_index"].ravel()).any():
            raise FormatError(
                f"The annotations of {where} name another task than its rows, and {MODALITY} is "
                "missing. LeRobot's tools do that when they renumber tasks. Import the original "
                "dataset, or pass drop='annotation.*' or --drop 'annotation.*'."
            )
        ends = splits = np.zeros(count, bool)
        if not self._own:
            ends, splits = lerobot_boundaries.find(places, self._paths, where, self._assembler)
        steps = _RowStream(self._blocks(rows.take(count), number, about, count, where))
        for start, stop in blocks.pieces(ends | splits):
            meta = self._meta(number, about, nested.rows_of(places, slice(start, stop)))
            length, is_finished = stop - start, not splits[stop - 1]
            parts = (part | self._flags(part, number, length) for part in steps.take(length))
            self._assembler.episode_in_blocks(parts, meta, finished=is_finished)

    def _episode_numbers(self, file: Path, count: int) -> Array:
        """For a file whose rows do not say which episode they are of."""
        lengths = self._lengths_by_file[file]
        if sum(lengths.values()) != count:
            raise FormatError(
                f"{file} has no episode_index, and {count:,} rows where the metadata lists "
                f"{sum(lengths.values()):,}. Add that column, or download meta/ again."
            )
        return np.repeat(list(lengths), list(lengths.values()))

    @functools.cached_property
    def _lengths_by_file(self) -> dict[Path, dict[int, int]]:
        lengths = defaultdict[Path, dict[int, int]](dict)
        for number, about in sorted(self.unread.items()):
            lengths[self._file(None, number, about)][number] = about["length"]
        return lengths

    def _blocks(
        self,
        parts: Iterator[Columns],
        number: int,
        about: Mapping[str, Any],
        count: int,
        where: str,
    ) -> Iterator[Columns]:
        cameras = {name: self._camera(name, number, about, count) for name in self._cameras}
        frame_bytes = sum(video.frame_bytes for video, _, _ in cameras.values())
        is_first = True
        for part in parts:
            files = {
                n: self._image_files(n, c, where)
                for n, c in part.items()
                if _is_image(c) and n in self._paths
            }
            if self._images is None:
                kinds = {
                    n: images.kind_of(f"{n!r} in {where}", each[0]) for n, each in files.items()
                }
                self._images = self._assembler.image_files(kinds, self._paths)
            for rows in blocks.slices(blocks.length(part), frame_bytes + self._images.row_bytes):
                leaves = nested.rows_of(part, rows)
                leaves |= {n: self._images.rows(n, each[rows], where) for n, each in files.items()}
                for name, (video, start, is_frame_a_row) in cameras.items():
                    leaves[name] = (
                        video.run(rows.stop - rows.start, start if is_first else None)
                        if is_frame_a_row
                        else video.at(start + leaves["timestamp"].reshape(-1).astype(np.float64))
                    )
                is_first = False
                kept = {name: self._column(name, leaves[name], where) for name in self._paths}
                yield self._assembler.naming.columns(kept, self._usual, where)

    def _column(self, name: str, column: Any, where: str) -> Any:
        for leaf in nested.leaves(column):
            # Lists that differ in length, or have gaps, come as Python's objects.
            if leaf.dtype.kind == "O" and not all(isinstance(row, str | bytes) for row in leaf):
                raise FormatError(
                    f"{name!r} in {where} has empty rows, lists of text, or rows of different "
                    f"shapes. Leave it out with drop= or --drop {name}."
                )
        is_integer = isinstance(column, np.ndarray) and column.dtype.kind in "iu"
        if is_integer and is_annotation(name, self._modality):
            indexes = column.reshape(len(column)).tolist()
            if self._is_old_export or not self._tasks.keys() >= set(indexes):
                raise FormatError(
                    f"{name!r} in {where} indexes tasks that the dataset lacks. Import the "
                    f"original dataset, or leave it out with drop= or --drop {name}."
                )
            return objects(map(self._tasks.get, indexes), len(column))
        return np.moveaxis(column, -1, 1) if name in self._own.get("channels_first", ()) else column

    def _flags(self, columns: Columns, number: int, count: int) -> Columns:
        """Tell terminals from time limits, both of which LeRobot marks as done."""
        if self._done_name is None:
            return {}
        done = blocks.flags("terminateds", columns["terminateds"])
        cut = blocks.flags("truncateds", columns.get("truncateds", np.zeros_like(done)))
        for name in (name for name in _TERMINALS if name in columns and not self._own):
            terminal = blocks.flags(name, columns[name])
            return {"terminateds": terminal, "truncateds": cut | (done & ~terminal)}
        if "truncateds" in columns:
            is_both = number in self._truncated_terminals
            return {"terminateds": done & ~cut, "truncateds": done if is_both else cut}
        if self._own:
            return {}
        unsuccessful = done & ~np.ravel(columns.get("next.success", False)).astype(bool)
        if limit := self._assembler.choices.max_episode_steps:
            cut = unsuccessful & (count >= limit)
            return {"terminateds": done & ~cut, "truncateds": cut}
        if unsuccessful.any() and "rewards" in columns:
            time_limits.refuse_ties(self._lengths, count, self._root, self._done_name)
        self._assembler.note(f"{self._done_name!r} is taken to mark only terminal states.")
        return {}

    def _camera(
        self, name: str, number: int, about: Mapping[str, Any], count: int
    ) -> tuple[VideoFile, float, bool]:
        """The episode's video, where it starts there, and whether it has a frame for each row.

        If it has, the rows' timestamps are not needed. In some datasets they are a frame late.
        """
        file, video = self._file(name, number, about), self._videos.get(name)
        start = about.get(f"videos/{name}/from_timestamp")
        if start is None and "{episode_index" not in self._info["video_path"]:
            raise FormatError(
                f"The metadata of {self._root} does not say where episode {number} is in the "
                f"videos. Download meta/ again, or pass --drop {name}."
            )
        if not file.is_file():
            raise FormatError(f"There is no {file}. Download it, or pass --drop {name}.")
        if video is None or video.file != file:
            video = self._open(name, file)
        if start is None:
            return video, video.start if video.count == count else 0.0, video.count == count
        video.span = _, stop = start, about[f"videos/{name}/to_timestamp"]
        return video, start, round((stop - start) / video.period) == count

    def _open(self, name: str, file: Path) -> VideoFile:
        """In place of the camera's earlier file. The first one decides how frames are stored."""
        if earlier := self._videos.get(name):
            earlier.close()
        video = self._videos[name] = VideoFile(file)
        if earlier and earlier.is_deep != video.is_deep:
            raise FormatError(f"{file} has another bit depth than others. Pass --drop {name}.")
        default = None if video.is_deep else Video()
        codec = images.codec_for(self._paths[name], self._assembler.writer(), default)
        video.gives_uint16 = video.is_deep and codec is None
        self._assembler.note(
            f"The video {name!r} was decoded to {16 if video.gives_uint16 else 8} bits, and "
            + (f"encoded once as {codec}." if codec else "stored without further loss.")
        )
        return video

    def _file(self, camera: str | None, number: int, about: Mapping[str, Any]) -> Path:
        """That of an episode's video, or without a camera that of its rows."""
        group = f"videos/{camera}" if camera else "data"
        template = self._info["video_path" if camera else "data_path"]
        fields = {
            "video_key": camera,
            "episode_index": number,
            "episode_chunk": number // (self._info.get("chunks_size") or 1000),
            **{key: about.get(f"{group}/{key}", 0) for key in ("chunk_index", "file_index")},
        }
        # Not `str.format`, whose fields can reach into objects.
        return _inside(self._root, _FIELD.sub(lambda f: format(fields[f[1]], f[2] or ""), template))

    def _has_video(self, name: str) -> bool:
        feature, note = self._info["features"][name], self._assembler.note
        about = feature.get("info") or feature.get("video_info") or {}
        is_depth = about.get("is_depth_map") or about.get("video.is_depth_map")
        if self._assembler.naming.is_dropped(name):
            return False
        if is_depth and about.get("video.pix_fmt") != "yuv420p":
            note(f"{name!r} is a video of quantized depths, and was left out.")
            return False
        listed = self.unread or {0: {}}
        if not any(self._file(name, *episode).is_file() for episode in listed.items()):
            note(f"The camera {name!r} is declared but has no files, and was left out.")
            return False
        return True

    def _image_files(self, name: str, column: Columns, where: str) -> list[bytes]:
        """They lie in the table, or else in files that it names."""
        found = []
        for content, path in zip(column["bytes"], column["path"], strict=True):
            if content is None:
                file = _inside(self._root, str(path))
                sizes.check_piece(f"{name!r} in {where}", file.stat().st_size)
            found.append(file.read_bytes() if content is None else content)
        return found

    def _meta(self, number: int, about: Mapping[str, Any], places: Columns) -> dict[str, Any]:
        indexes = places.get("task_index", np.zeros(0)).reshape(-1)
        steps = np.flatnonzero(np.diff(indexes, prepend=-1)).tolist()
        tasks = [[step, self._tasks.get(int(indexes[step]))] for step in steps]
        if self._tasks and any(task is None for _, task in tasks):
            raise FormatError(
                f"Episode {number} of {self._root} has a task_index that its table of tasks lacks. "
                "Download meta/ again."
            )
        meta: dict[str, Any] = {"episode_index": number}
        meta |= {k: v for k, v in about.items() if not re.match(r"length$|dataset_|.*/", k)}
        exported = self._own.get("metas", {}).get(str(number))
        if exported is not None or about.get(OWN_META):
            meta = dict(json.loads(about[OWN_META]) if exported is None else exported)
            # LeRobot's tools may have changed the tasks since the export.
            if tasks == [[0, str(meta.get("task", ""))], *meta.get("task_changes", ())]:
                return meta
            meta = {
                key: value for key, value in meta.items() if key not in ("task", "task_changes")
            }
        if first := (tasks and tasks[0][1]) or next(iter(about.get("tasks") or ()), None):
            meta["task"] = first
        if len(tasks) > 1:
            self._assembler.note(
                "Where the task changes, meta's `task_changes` has each step and task."
            )
            meta["task_changes"] = tasks[1:]
        return meta

    def _describe(self) -> None:
        assembler, features = self._assembler, self._info["features"]
        if self._own:
            assembler.keep_own(self._own)
        else:
            names = {
                shown_path(keys_of(path)): about["names"]
                for name, path in self._paths.items()
                if (about := features.get(name, {})).get("names")
                and about["dtype"] not in ("image", "video")
            }
            attrs = {key: self._info.get(key) for key in ("fps", "robot_type")} | {"names": names}
            # An export may call a feature otherwise than this dataset does.
            attrs["modality"] = json.loads(json.dumps(self._modality), object_hook=self._renamed)
            assembler.keep_attrs({key: value for key, value in attrs.items() if value})
        assembler.note_if_no_final_obs({})

    def _renamed(self, entry: dict[str, Any]) -> dict[str, Any]:
        path = self._paths.get(str(entry.get("original_key")))
        return entry if path is None else entry | {"original_key": feature_name(path)}


class _RowStream:
    """Blocks of rows, handed out by numbers of rows."""

    def __init__(self, parts: Iterator[Columns]) -> None:
        self._parts, self._rest = parts, Columns()

    def take(self, count: int) -> Iterator[Columns]:
        while count:
            block = self._rest if blocks.length(self._rest) else next(self._parts)
            taken, self._rest = (
                nested.rows_of(block, s) for s in (slice(count), slice(count, None))
            )
            count -= blocks.length(taken)
            yield taken


def _usual_paths(
    names: list[str], features: Mapping[str, Any], assembler: Assembler
) -> dict[str, str]:
    """Dots nest, except after another feature's name: `action.speed` may lie beside `action`."""
    paths = {"actions": "actions"} | NAMES | dict.fromkeys(["done", *_TERMINALS], "terminateds")
    for name in names:
        for role in ("rewards", "truncateds"):
            if roles.is_like(rf"(next_|complementary_info\.)?({roles.USUAL[role]})", name):
                paths[name] = role
        top, *keys = name.split(".")
        depth = next(n for n in itertools.count() if ".".join([top, *keys[:n]]) in names)
        if top in ("observation", "action") and depth:
            ours = "obs" if top == "observation" else "actions"
            paths[name] = "/".join([ours, *keys[: depth - 1], ".".join(keys[depth - 1 :])])
    if not any(name.startswith("observation.") for name in names):
        kinds = {name: features.get(name, {}).get("dtype") for name in names}
        observed = [n for n in names if kinds[n] in ("image", "video") or n == "state"]
        paths |= {name: f"obs/{name}" for name in observed} | {"observation": "obs"}
        if observed and "obs" not in assembler.choices.mapping:
            assembler.note(f"{validation.listed(observed)} became the parts of `obs`.")
    return paths


def _tasks(folder: Path) -> dict[int, str]:
    if (file := folder / "tasks.jsonl").is_file():
        return {row["task_index"]: row["task"] for _, row, _ in records.json_lines(file)}
    rows = _table(folder / "tasks.parquet")
    # The text is the index of a pandas table, which has no name in early datasets.
    return {row["task_index"]: row["task" if "task" in row else _NO_NAME] for row in rows}


def _episodes(folder: Path) -> dict[int, dict[str, Any]]:
    if (file := folder / "episodes.jsonl").is_file() and not (folder / "episodes").is_dir():
        return {row["episode_index"]: row for _, row, _ in records.json_lines(file)}
    return {row["episode_index"]: row for row in _table(folder / "episodes")}


def _table(source: Path) -> Iterator[dict[str, Any]]:
    if source.exists():
        for _, block in arrow.parquet_blocks(source, lambda name: not name.startswith("stats/")):
            for row in range(blocks.length(block)):
                yield nested.mapped(lambda leaf, row=row: leaf[row : row + 1].tolist()[0], block)


def _inside(root: Path, path: str) -> Path:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise FormatError(f"{root} names the file {path!r:.200}, which lies outside it.")
    return root / path


def _is_image(column: Any) -> bool:
    return isinstance(column, dict) and column.keys() == {"bytes", "path"}
