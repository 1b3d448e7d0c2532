"""Writes a dataset folder in Minari's HDF5 form. Frames stay lossless."""

import itertools
import json
import os
import re
import string
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError, UsageError
from diskreplay.formats import hdf5
from diskreplay.formats.columns import OWN_ATTRIBUTE, require
from diskreplay.formats.flattening import INFOS_AS_TEXT, flat_path, flattened, top_of, unflattened
from diskreplay.formats.readers.minari import ADDED_TRUNCATION, NAMES, space_shape
from diskreplay.formats.writers.pieces import EpisodePiece, Export, Leaves, renamed
from diskreplay.offline import redaction
from diskreplay.offline.redaction import SPEC_KEYS, WITHHELD

# The oldest versions that read an export. Before 0.5.4, all frames were taken for JPEG files.
_VERSION, _VERSION_WITH_FRAMES = "0.5.3", "0.5.4"
_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
# The attrs that Minari knows.
_LISTS = ("author", "author_email", "requirements")
_METADATA = (
    *("description", "algorithm_name", "code_permalink"),
    *("ref_min_score", "ref_max_score", "num_episodes_average_score"),
)


def write(export: Export, target: Path) -> None:
    """The spaces are those that were recorded, or else the widest for the values."""
    dataset_id = _dataset_id(export.target)
    (file := target / "data/main_data.hdf5").parent.mkdir(parents=True)
    pieces = export.pieces(with_next_obs=True)
    first = next(pieces)
    require(columns := unflattened(first.leaves), "The table", "obs", "actions")
    with extras.require("h5py", "hdf5").File(file, "w", track_order=True) as root:
        episodes = itertools.groupby(
            itertools.chain([first], pieces), lambda piece: piece.episode_id
        )
        for number, (_, own) in enumerate(episodes):
            _write_episode(root.create_group(f"episode_{number}"), number, own, export)
    if not export.all_have_final_obs:
        export.note("Where a final observation is unknown, the one before it is repeated.")
    if any("%2F" in path for path in first.leaves):
        export.note("Minari cannot have a slash in a key, so it is written as %2F.")
    attrs, environment = export.attrs, export.store.environment
    spaces = {
        key: json.dumps(_space(columns[name], environment.get(key)))
        for name, key in (("obs", "observation_space"), ("actions", "action_space"))
    }
    has_frames = any(leaf.dtype == np.uint8 and leaf.ndim > 2 for leaf in first.leaves.values())
    metadata = {
        **{key: attrs[key] for key in (*_METADATA, *_LISTS) if key in attrs},
        **{key: [attrs[key]] for key in _LISTS if isinstance(attrs.get(key), str)},
        **{key: json.dumps(spec) for key, spec in _specs(export).items()},
        "dataset_id": dataset_id,
        "minari_version": _VERSION_WITH_FRAMES if has_frames else _VERSION,
        **spaces,
        "total_episodes": len(export.listed["id"]),
        "total_steps": int(export.listed["length"].sum()),
        "dataset_size": round(file.stat().st_size / 1e6, 1),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        OWN_ATTRIBUTE: export.own,
    }
    (target / "data/metadata.json").write_text(json.dumps(metadata))


def _dataset_id(target: Path) -> str:
    """Among Minari's own datasets, that is its path, and one without a version hides them all."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    if not (path := target.resolve()).is_relative_to(root):
        return target.name
    if not _ID.fullmatch(name := path.relative_to(root).as_posix()):
        remedy = re.sub(r"[^-\w]", "_", target.name) + "-v0"
        raise UsageError(
            f"Minari could no longer list its datasets with one called {name!r}. Choose a name "
            f"with a version, such as {remedy!r}."
        )
    return name


def _specs(export: Export) -> dict[str, Any]:
    """None unless they are known to be right: Minari raises where it has none."""
    specs = {key: export.attrs[key] for key in SPEC_KEYS if key in export.attrs}
    is_mixed = any("env_id" in meta for meta in export.listed["meta"])
    is_missing = export.store.environment.get("id") and not specs
    if is_missing or is_mixed or redaction.lacks_settings(specs):
        export.note("No whole spec fits all episodes, so Minari cannot recover the environment.")
        return {}
    if WITHHELD in json.dumps(specs):
        export.note(f"Secrets are given as {WITHHELD!r}. Pass them to recover_environment().")
    return specs


def _write_episode(group: Any, number: int, pieces: Iterable[EpisodePiece], export: Export) -> None:
    led_to, infos = Leaves(), dict[str, tuple[Any, ...]]()
    for episode_id, length, rows, given, own in pieces:
        leaves = export.with_rewards_and_flags(given)
        led_to = _join_observations(leaves, led_to)
        if rows.stop == length:
            # No learner bootstraps from the observation after a terminal step.
            if not (own["has_final_obs"] or leaves["terminateds"][-1] or export.repeat_final_obs):
                raise FormatError(
                    f"Episode {episode_id} is not terminal and has no final observation, which "
                    "Minari needs. Nothing was written. Export other episodes, or as d4rl or "
                    "parquet. To repeat the observation before it, which makes the last transition "
                    "wrong, pass repeat_final_obs=True or --repeat-final-obs."
                )
            if not (leaves["terminateds"][-1] or leaves["truncateds"][-1]):
                # Readers such as d3rlpy join all episodes, and then cut at the flags.
                export.note("Episodes that no flag ends were given a truncation.")
                leaves["truncateds"][-1], own = True, own | {ADDED_TRUNCATION: True}
            group.attrs.update(
                {"id": number, "total_steps": length, OWN_ATTRIBUTE: json.dumps(own)}
            )
            if type(seed := own["meta"].get("seed")) is int and 0 <= seed < 2**64:
                group.attrs["seed"] = seed
        if INFOS_AS_TEXT in leaves:
            arrays = _info_arrays(leaves[INFOS_AS_TEXT])
            kinds = {path: (leaf.dtype, leaf.shape[1:]) for path, leaf in arrays.items()}
            for path in [path for path, kind in infos.items() if kinds.get(path) != kind]:
                del group[path], infos[path]
            infos = infos if rows.start else kinds
            leaves |= {path: arrays[path] for path in infos}
        for path, leaf in renamed(leaves, NAMES).items():
            if not path.startswith("infos/"):
                hdf5.write_rows(
                    group, path, leaf, rows.start, length + (top_of(path) == "observations")
                )
            elif rows.start:
                hdf5.write_rows(group, path, leaf, rows.start + 1, length + 1)
            else:  # Minari's first row is the reset's, which is not stored.
                hdf5.write_rows(group, path, np.concatenate([leaf[:1], leaf]), 0, length + 1)


def _info_arrays(texts: Array) -> Leaves:
    """What every one of these infos has, in one shape."""
    rows, found = [flattened(json.loads(text) or {}, "infos/") for text in texts], {}
    for path in rows[0]:
        values = [row.get(path) for row in rows]
        if all(isinstance(value, str) and "\0" not in value for value in values):
            found[path] = np.array(values, object)
        elif len({np.array(value, object).shape for value in values}) == 1:
            array = np.array(np.array(values, object).tolist()) if _are_numbers(values) else None
            found |= {path: array} if array is not None and array.dtype.kind in "biuf" else {}
    return {path: leaf for path, leaf in found.items() if not re.search(r"/\.?(/|$)|\0", path)}


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in np.array(values, object).flat)


def _join_observations(leaves: Leaves, led_to: Leaves) -> Leaves:
    """Replace `next_obs` by one more row of `obs`, and return that row.

    `led_to` is what was returned for the episode's piece before this one, if there is one.
    """
    last = {}
    for path in [path for path in leaves if top_of(path) == "obs"]:
        obs, following = leaves[path], leaves.pop(f"next_{path}")
        pairs = (following[:-1], obs[1:]), (led_to.get(path, obs[:1]), obs[:1])
        if not all(np.array_equal(*pair, equal_nan=obs.dtype.kind == "f") for pair in pairs):
            raise FormatError("Minari cannot hold a next_obs that is not the next step's obs.")
        last[path] = following[-1:].copy()
        leaves[path] = np.concatenate([obs, last[path]])
    return last


def _space(column: Any, recorded: Any) -> dict[str, Any]:
    """Minari's description of a space, from that in `Store.environment` if the values fit."""
    recorded = recorded if isinstance(recorded, Mapping) else {}
    if isinstance(column, dict):
        known = recorded["spaces"] if recorded.get("type") == "Dict" else {}
        parts = {flat_path([key]): _space(each, known.get(key)) for key, each in column.items()}
        return {"type": "Dict", "subspaces": parts}
    if isinstance(column, tuple):
        known = dict(enumerate(recorded["spaces"])) if recorded.get("type") == "Tuple" else {}
        return {
            "type": "Tuple",
            "subspaces": [_space(c, known.get(n)) for n, c in enumerate(column)],
        }
    shape, dtype = column.shape[1:], column.dtype
    if dtype.kind == "O":
        widest = {
            "type": "Text",
            "min_length": 0,
            "max_length": 1 << 22,
            "charset": string.printable,
        }
        return dict(recorded) if recorded.get("type") == "Text" else widest
    if space_shape(recorded) != shape:
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        recorded = {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}
    if recorded["type"] != "Box":
        return dict(recorded)
    bounds = {end: np.array(recorded[end], recorded["dtype"]) for end in ("low", "high")}
    return {**recorded, **{end: np.broadcast_to(b, shape).tolist() for end, b in bounds.items()}}
