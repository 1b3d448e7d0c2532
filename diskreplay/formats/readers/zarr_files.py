"""The files of a Zarr group: what may be decoded, and the image codecs that UMI has."""

import bz2
import contextlib
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay._util.packed_arrays import LARGEST_PIECE
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.columns import Mapped
from diskreplay.formats.files import open_zip
from diskreplay.segment.codecs import content_size

# Some codecs would unpickle the chunks that they are given.
_SAFE_CODECS = {"blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma", "delta", "shuffle"}
_ANY_LENGTH_CODECS = {"vlen-utf8", "vlen-bytes"}
_IMAGE_CODECS = {
    f"imagecodecs_{name}": f"{name}_decode" for name in ("jpegxl", "jpeg2k", "jpeg", "png")
}
_ARRAY_DOCUMENTS = (".zarray", "zarr.json")
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(["zlib", "gzip"], lambda: zlib.decompressobj(zlib.MAX_WBITS | 32)),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_COUNTED_AT_ONCE = 16 << 20


class Files:
    """A group in a folder or a ZIP."""

    def __init__(self, source: Path, stack: contextlib.ExitStack) -> None:
        import zarr

        extras.require_zarr_3()
        self._source = source
        if source.is_dir():
            found = filter(Path.is_file, source.rglob("*"))
            self._sizes = {str(file.relative_to(source)): file.stat().st_size for file in found}
            self._archive, storage = None, zarr.storage.LocalStore(source, read_only=True)
        else:
            self._archive = stack.enter_context(open_zip(source))
            self._sizes = {each.filename: each.file_size for each in self._archive.infolist()}
            storage = zarr.storage.ZipStore(source, mode="r")  # type: ignore[assignment]
        for name in filter(
            lambda name: name.endswith((".zattrs", ".zgroup", "zarr.json")), self._sizes
        ):
            sizes.check_piece(f"{name!r} in {source}", self._sizes[name])
        self.root = zarr.open_group(stack.enter_context(storage), mode="r", use_consolidated=False)

    def content(self, name: str) -> bytes:
        """A file's bytes."""
        if name not in self._sizes:
            raise FormatError(f"{self._source} lacks {name!r}, so it is incomplete.")
        sizes.check_piece(f"{name!r} in {self._source}", self._sizes[name])
        return self._archive.read(name) if self._archive else (self._source / name).read_bytes()

    def documents(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each array's path, and what describes it."""
        for name in sorted(self._sizes):
            path, _, file = name.rpartition("/")
            if file in _ARRAY_DOCUMENTS and "shape" in (about := json.loads(self.content(name))):
                yield path, about

    def array(self, path: str, about: dict[str, Any]) -> Any:
        """Refuses what Zarr would unpickle, or would decode to more than can be held."""
        leaf: Any
        if (about.get("compressor") or {}).get("id") in _IMAGE_CODECS:
            leaf = _Images(self, path, about)
        else:
            # The shape of a chunk of text does not tell its size.
            if _ANY_LENGTH_CODECS & (codecs := _safe_codecs(f"{path!r} in {self._source}", about)):
                for name in (name for name in self._sizes if name.startswith(f"{path}/")):
                    if not name.endswith((*_ARRAY_DOCUMENTS, ".zattrs", "/")):
                        size = _decoded_size(codecs, self.content(name))
                        sizes.check_piece(f"{name!r} in {self._source}", size)
            leaf = self.root[path]
        sizes.check_array(f"{path!r} in {self._source}", leaf, leaf.chunks)
        # Zarr's arrays have no `len`.
        return Mapped(leaf, rows=range(leaf.shape[0])) if leaf.shape else leaf


class _Images:
    """An array whose chunks are image files. Zarr would need its codec registered for all."""

    def __init__(self, files: Files, path: str, about: dict[str, Any]) -> None:
        self.shape, self.chunks = tuple(about["shape"]), tuple(about["chunks"])
        self.dtype = np.dtype(about["dtype"])
        is_plain = self.dtype.kind in "uf" and about["order"] == "C" and not about.get("filters")
        if self.chunks[1:] != self.shape[1:] or not is_plain:
            raise FormatError(
                f"The chunks of {path!r} are not whole images. Recompress it with Blosc."
            )
        decoder = _IMAGE_CODECS[about["compressor"]["id"]]
        self._decode = getattr(extras.require("imagecodecs", "imagecodecs"), decoder)
        self._files, self._prefix = files, f"{path}/"
        self._suffix = (about.get("dimension_separator", ".") + "0") * (len(self.shape) - 1)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice) -> Array:
        own, size = range(len(self))[rows], self.chunks[0]
        numbers = range(own.start // size, -(-own.stop // size) if own else 0)
        chunks = np.empty((len(numbers), *self.chunks), self.dtype)
        contents = [self._files.content(f"{self._prefix}{n}{self._suffix}") for n in numbers]
        # Given `out`, a decoder refuses an image of another size before it decodes it.
        parallel.mapped(
            lambda n: self._decode(contents[n], out=chunks[n].squeeze()), range(len(numbers))
        )
        return chunks.reshape(-1, *self.shape[1:])[own.start % size :][: len(own)]


def _safe_codecs(label: str, about: dict[str, Any]) -> set[str]:
    """The names of an array's codecs, in either version of Zarr."""
    used = {c["id"] for c in [about.get("compressor"), *(about.get("filters") or ())] if c}
    used |= {"pickle"} if "pickle" in json.dumps(about.get("codecs", ())) else set()
    if unknown := used - _SAFE_CODECS - _ANY_LENGTH_CODECS:
        raise FormatError(
            f"{label} uses the codec {unknown.pop()!r}, which is not read. Recompress it with "
            "Blosc, or leave it out with drop= or --drop."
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
