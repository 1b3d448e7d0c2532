"""Reads Zarr in the layout of diffusion_policy."""

import bz2
import contextlib
import json
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diskreplay._packed import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    OWN_ATTRIBUTE,
    USUAL_NAMES,
    renamed,
    require,
)
from diskreplay.formats.files import open_zip
from diskreplay.formats.flattening import unflattened
from diskreplay.segment.codecs import content_size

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
_ARRAY_DOCUMENTS = (".zarray", "zarr.json")
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(["zlib", "gzip"], lambda: zlib.decompressobj(zlib.MAX_WBITS | 32)),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_COUNTED_AT_ONCE = 16 << 20


def read(source: Path, assembler: Assembler) -> None:
    """`data/*` over all steps, and `meta/episode_ends`; a folder or a ZIP."""
    import zarr

    storage: Any = (
        zarr.storage.LocalStore(source, read_only=True)
        if source.is_dir()
        else zarr.storage.ZipStore(source, mode="r")
    )
    _check_files(source)
    with storage:
        root = zarr.open_group(storage, mode="r", use_consolidated=False)
        arrays = {
            name: node
            for name, node in sorted(root.members(max_depth=None))
            if isinstance(node, zarr.Array)
        }
        require(arrays, source, "meta/episode_ends")
        for name, array in arrays.items():
            sizes.check_array(f"{name!r} in {source}", array, array.chunks)
        stops = sizes.whole(arrays, "meta/episode_ends")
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


def _check_files(source: Path) -> None:
    """Refuse what Zarr would unpickle, or would decode to more than can be held."""
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            found = filter(Path.is_file, source.rglob("*"))
            file_sizes = {str(file.relative_to(source)): file.stat().st_size for file in found}
            archive = None
        else:
            archive = stack.enter_context(open_zip(source))
            file_sizes = {each.filename: each.file_size for each in archive.infolist()}

        def content(name: str) -> bytes:
            sizes.check_piece(f"{name!r} in {source}", file_sizes[name])
            return archive.read(name) if archive else (source / name).read_bytes()

        for name in filter(lambda name: name.endswith((".zattrs", ".zgroup")), file_sizes):
            sizes.check_piece(f"{name!r} in {source}", file_sizes[name])
        for name in filter(lambda name: name.endswith(_ARRAY_DOCUMENTS), file_sizes):
            codecs = _safe_codecs(source, json.loads(content(name)))
            if "vlen-utf8" in codecs:  # The shape of a chunk of text does not tell its size.
                folder = name.rpartition("/")[0] + "/"
                for chunk in (each for each in file_sizes if each.startswith(folder)):
                    if not chunk.endswith((*_ARRAY_DOCUMENTS, ".zattrs", "/")):
                        size = _decoded_size(codecs, content(chunk))
                        sizes.check_piece(f"{chunk!r} in {source}", size)


def _safe_codecs(source: Path, about: dict[str, Any]) -> set[str]:
    """The names of an array's codecs, in either version of Zarr."""
    used = {c["id"] for c in [about.get("compressor"), *(about.get("filters") or ())] if c}
    used |= {"pickle"} if "pickle" in json.dumps(about.get("codecs", ())) else set()
    if unknown := used - _SAFE_CODECS:
        raise FormatError(
            f"{source} uses the codec {unknown.pop()!r}, which is not read. Recompress it with "
            "Blosc."
        )
    return used | {codec["name"].removeprefix("numcodecs.") for codec in about.get("codecs", ())}


def _decoded_size(codecs: set[str], chunk: bytes) -> int:
    """By the chunk's header; or, where it has none, counted until it is past the limit."""
    if "zstd" in codecs:
        return content_size(chunk)
    if codecs & {"blosc", "lz4"}:
        return int.from_bytes(chunk[4:8] if "blosc" in codecs else chunk[:4], "little")
    size = 0
    for name in codecs & _DECOMPRESSORS.keys():
        counter, rest = _DECOMPRESSORS[name](), chunk
        while not counter.eof and size <= LARGEST_PIECE:
            if not (more := len(counter.decompress(rest, _COUNTED_AT_ONCE))):
                break
            size, rest = size + more, getattr(counter, "unconsumed_tail", b"")
    return size
