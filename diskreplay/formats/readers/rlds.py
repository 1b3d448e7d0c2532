"""Reads RLDS, the format of Open X-Embodiment: a record of TensorFlow Datasets for each episode."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, images, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import MOST_VALUES_IN_META, Columns, end_flags
from diskreplay.formats.files import data_files
from diskreplay.formats.flattening import top_of, unflattened
from diskreplay.formats.readers import tfds
from diskreplay.formats.readers.tfds import Feature

_NAMES = {"observation": "obs", "action": "actions", "reward": "rewards"}
_BOUNDS = ("is_first", "is_last", "is_terminal")
_INSTRUCTION = re.compile(r"(observation/)?(natural_)?(language_)?instruction")
_KEEP_IT = "To keep it as a step, pass keep_last_row=True or --keep-last-row"
_ATTRS = ("name", "version", "configName", "description", "citation", "redistributionInfo")


def is_shard(file: Path) -> bool:
    """Whether it is named like a file of records."""
    return ".tfrecord" in file.name


def read(source: Path, assembler: Assembler) -> None:
    """A dataset's folder, or one of its shards."""
    shards = list(filter(is_shard, data_files(source)))
    folders = sorted({str(shard.parent) for shard in shards})
    if len(folders) != 1:
        raise FormatError(
            f"{source} must hold the .tfrecord files of one dataset, but has them in: "
            f"{validation.listed(folders)}. Import each of these folders."
        )
    folder = shards[0].parent
    if not (folder / "features.json").is_file():
        raise FormatError(f"{folder} lacks features.json, which has the shapes. Download it too.")
    about = sizes.json_file(info) if (info := folder / "dataset_info.json").is_file() else {}
    assembler.keep_attrs({key: about[key] for key in _ATTRS if key in about})
    dataset = _Dataset(tfds.features(sizes.json_file(folder / "features.json")), folder, assembler)
    counts = {split["name"]: 0 for split in about.get("splits", ())}
    for shard in shards:
        stem = shard.name.partition(".tfrecord")[0]
        split = max(
            (n for n in counts if stem.endswith(f"-{n}")), key=len, default=stem.split("-")[-1]
        )
        for where, example in tfds.examples(shard):
            dataset.read_episode(example, split, where)
            counts[split] = counts.get(split, 0) + 1
    for split in about.get("splits", ()):
        if (found := counts[split["name"]]) != (
            stated := sum(map(int, split.get("shardLengths", ())))
        ):
            assembler.note(
                f"Of the {stated:,} episodes of split {split['name']!r}, {found:,} are here."
            )


class _Dataset:
    def __init__(self, features: Mapping[str, Feature], folder: Path, assembler: Assembler) -> None:
        self._assembler = assembler
        steps = {p.removeprefix("steps/"): f for p, f in features.items() if p.startswith("steps/")}
        if not steps:
            raise FormatError(
                f"The features.json of {folder} declares no `steps`, as RLDS has them. If it is "
                "from TensorFlow Datasets before 4.5, write it again with a later version."
            )
        bounds = {name: steps.pop(name) for name in _BOUNDS if name in steps}
        self._bounds = {n: f for n, f in bounds.items() if not assembler.naming.is_dropped(n)}
        self._instruction = next(
            (f for n, f in steps.items() if f.kind == "text" and _INSTRUCTION.fullmatch(n)), None
        )
        self._of_episode = {
            path.removeprefix("episode_metadata/"): feature
            for path, feature in features.items()
            if not path.startswith("steps/")
        }
        for name in [name for name, feature in steps.items() if feature.kind == "other"]:
            if not assembler.naming.is_dropped(name):
                assembler.note(f"{name!r} has no fixed shape, or is a sequence, and was left out.")
            del steps[name]
        self._paths = assembler.naming.paths(steps.keys(), _NAMES, folder, "obs", "actions")
        self._steps = {name: steps[name] for name in self._paths}
        sizes.check_columns(str(folder), {name: f.row_bytes for name, f in self._steps.items()})
        self._images: images.ImageFiles | None = None

    def read_episode(self, example: Mapping[str, Any], split: str, where: str) -> None:
        assembler = self._assembler
        if self._images is None:  # Until a step has been read.
            self._steps = {name: f.as_found(example) for name, f in self._steps.items()}
        values = {name: feature.values(example) for name, feature in self._steps.items()}
        if len(lengths := set(map(len, values.values()))) > 1:
            told = validation.listed([f"{name} {len(rows)}" for name, rows in values.items()])
            raise FormatError(f"In {where}, the features' lengths do not agree: {told}. Drop some.")
        rows = lengths.pop()
        is_first, is_last, is_terminal = (
            self._bounds[name].values(example) if name in self._bounds else np.zeros(rows, bool)
            for name in _BOUNDS
        )
        # Rows may stay terminal up to the end, and many datasets mark only the last but one.
        misplaced = is_first[1:], is_last[:-1], is_terminal[:-2] > is_terminal[1:-1]
        for name, is_misplaced in zip(_BOUNDS, misplaced, strict=True):
            if is_misplaced.any():
                raise FormatError(
                    f"In {where}, `{name}` is set within the episode. If its rows follow each "
                    f"other all the same, pass drop={name!r} or --drop {name}."
                )
        is_over = bool(is_last[-1:].any())
        has_final_obs = is_over and not assembler.choices.keep_last_row
        count, meta = rows - has_final_obs, {**self._meta(example), "split": split}
        if has_final_obs:
            meta |= self._last_reward(values, where)
        else:
            assembler.note_if_no_final_obs({})
        terminal = bool(is_terminal[count - 1 :].any())
        flags = end_flags(count, is_terminal=terminal, is_over=is_over)
        parts = self._blocks(values, flags, count, has_final_obs, where) if count else ()
        assembler.episode_in_blocks(parts, meta)

    def _blocks(
        self, values: Mapping[str, Any], flags: Columns, count: int, has_final_obs: bool, where: str
    ) -> Iterator[Columns]:
        if self._images is None:
            kinds = {
                name: images.kind_of(f"{name!r} in {where}", values[name][0], _channels(feature))
                for name, feature in self._steps.items()
                if feature.kind == "image"
            }
            self._images = self._assembler.image_files(kinds, self._paths)
        row_bytes = self._images.row_bytes + sum(f.row_bytes for f in self._steps.values())
        for rows in blocks.slices(count, row_bytes):
            leaves = {}
            for name, feature in self._steps.items():
                is_obs = top_of(self._paths[name]) == "obs"
                own = values[name][rows.start : rows.stop + (is_obs and has_final_obs)]
                is_image = feature.kind == "image"
                leaves[name] = (
                    _as_declared(self._images.rows(name, own, where), feature)
                    if is_image
                    else feature.decoded(own)
                )
            columns = self._assembler.naming.columns(leaves, _NAMES, where)
            yield columns | {n: flag[rows] for n, flag in flags.items() if n not in columns}

    def _last_reward(self, values: Mapping[str, Any], where: str) -> dict[str, Any]:
        """By the specification, the last row has no reward. Many datasets put theirs there."""
        self._assembler.note(f"A row with `is_last` is only the final observation. {_KEEP_IT}.")
        for name in (name for name, path in self._paths.items() if top_of(path) == "rewards"):
            if (reward := self._steps[name].decoded(values[name][-1:])).any():
                if self._assembler.choices.keep_last_row is None:
                    raise FormatError(
                        f"In {where}, the row with `is_last` has the reward {reward[0]}, though "
                        f"RLDS has only a final observation there. {_KEEP_IT}. If that reward is "
                        "no step's, pass keep_last_row=False or --no-keep-last-row."
                    )
                return {"last_reward": reward[0].tolist()}
        return {}

    def _meta(self, example: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for path, feature in self._of_episode.items():
            kind = feature.as_found(example).kind
            if kind not in ("tensor", "text") or np.prod(feature.shape) > MOST_VALUES_IN_META:
                self._assembler.note(f"The episodes' {path!r} does not fit meta, and was left out.")
            elif len(rows := feature.values(example)):
                found[path] = feature.decoded(rows[:1]).tolist()[0]
        meta = unflattened(found)
        if (text := self._instruction) is not None and (first := text.values(example)[:1]):
            meta.setdefault("task", text.decoded(first)[0])
        return meta


def _channels(feature: Feature) -> int | None:
    """A PNG holds a float in the bytes of its four channels."""
    declared = (
        4 if feature.dtype == "float32" else feature.shape[-1] if len(feature.shape) == 3 else 0
    )
    return declared if 0 < declared <= 4 else None


def _as_declared(frames: Array, feature: Feature) -> Array:
    return frames.view(np.float32) if feature.dtype == "float32" else frames
