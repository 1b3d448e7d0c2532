"""Reads Zarr in the layout of diffusion_policy."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import FormatError
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    OWN_ATTRIBUTE,
    USUAL_NAMES,
    renamed,
    require,
)
from diskreplay.formats.flattening import unflattened

_NOT_OBSERVED = {"actions", "rewards", "terminateds", "truncateds"}
# Some codecs would unpickle the chunks that they are given.
_SAFE_CODECS = {
    "blosc",
    "zstd",
    "zlib",
    "gzip",
    "lz4",
    "bz2",
    "lzma",
    "delta",
    "shuffle",
    "vlen-utf8",
}


def read(source: Path, assembler: Assembler) -> None:
    """`data/*` over all steps, and `meta/episode_ends`; a folder or a ZIP."""
    import zarr

    storage: Any = (
        zarr.storage.LocalStore(source, read_only=True)
        if source.is_dir()
        else zarr.storage.ZipStore(source, mode="r")
    )
    _refuse_unsafe_codecs(source)
    with storage:
        root = zarr.open_group(storage, mode="r", use_consolidated=False)
        arrays = {
            name: node
            for name, node in sorted(root.members(max_depth=None))
            if isinstance(node, zarr.Array)
        }
        require(arrays, source, "meta/episode_ends")
        stops = np.asarray(arrays.pop("meta/episode_ends")[:])
        for name in (name for name in arrays if not name.startswith("data/")):
            assembler.note(f"{name!r} is not under data/, and was left out.")
        leaves = {name[5:]: array for name, array in arrays.items() if name.startswith("data/")}
        own: Any = root.attrs.get(OWN_ATTRIBUTE, {})
        columns = renamed(unflattened(leaves), {"action": "actions"} if own else USUAL_NAMES)
        if (
            "obs" not in columns
            and not own
            and (observed := sorted(columns.keys() - _NOT_OBSERVED))
        ):
            assembler.note(f"The arrays {observed} became the parts of `obs`.")
            columns["obs"] = {name: columns.pop(name) for name in observed}
        assembler.note_if_no_final_obs(columns)
        assembler.flat(columns, str(source), stops, own.get("metas", ()))


def _refuse_unsafe_codecs(source: Path) -> None:
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            documents = [
                file.read_bytes()
                for name in (".zarray", "zarr.json")
                for file in source.rglob(name)
            ]
        else:
            archive = stack.enter_context(zipfile.ZipFile(source))
            documents = [
                archive.read(n) for n in archive.namelist() if n.endswith((".zarray", "zarr.json"))
            ]
    for about in map(json.loads, documents):
        used = [
            codec["id"]
            for codec in [about.get("compressor"), *(about.get("filters") or ())]
            if codec
        ]
        used += ["pickle"] * ("pickle" in json.dumps(about.get("codecs", ())))
        if unknown := set(used) - _SAFE_CODECS:
            raise FormatError(
                f"{source} uses the codec {unknown.pop()!r}, which is not read. Recompress it "
                "with Blosc."
            )
