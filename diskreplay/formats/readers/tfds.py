"""The files of TensorFlow Datasets, without TensorFlow: records, examples and their features."""

import functools
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, images, sizes
from diskreplay.formats.flattening import flat_path

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_MASK = 0xA282EAD8
# tf.train.Example, with its map as the list that it is on the wire.
_MESSAGES = """
name: "example.proto"  syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 label: 1 type_name: ".Bytes" }
  field { name: "floats" number: 2 label: 1 type_name: ".Floats" }
  field { name: "integers" number: 3 label: 1 type_name: ".Integers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 label: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 label: 1 type_name: ".Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: ".Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 label: 1 type_name: ".Features" } }
"""
_ENCODED = ("bytes", "zlib")


class Feature(NamedTuple):
    """One leaf of `features.json`. `key` is its name in an example.

    Its `kind` is "tensor", "text", "bytes", "image", or "other" for what has no fixed shape.
    """

    key: str
    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    encoding: str = "none"

    @property
    def row_bytes(self) -> int:
        """Of a tensor."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize if self.kind == "tensor" else 0

    def values(self, example: Mapping[str, Any]) -> Any:
        """Its rows in an example, as a leaf. Those of an image are files."""
        found = example.get(self.key) or _example_class()().features.entries.add().feature
        if self.kind != "tensor" or self.encoding in _ENCODED:
            return found.bytes.value
        is_float = np.dtype(self.dtype).kind == "f"
        flat = np.array(found.floats.value if is_float else found.integers.value)
        if len(flat) % math.prod(self.shape):
            raise FormatError(
                f"{self.key!r} does not have the shape {self.shape} that is declared."
            )
        return flat.astype(self.dtype).reshape(-1, *self.shape)

    def as_found(self, example: Mapping[str, Any]) -> "Feature":
        """TFDS declares text, binary data and image files alike as strings."""
        if self.kind == "text":
            try:
                list(map(bytes.decode, rows := self.values(example)))
            except UnicodeDecodeError:
                is_image = images.first_file(objects(rows, len(rows)))
                return self._replace(kind="image" if is_image else "bytes")
        return self

    def decoded(self, rows: Any) -> Array:
        """Some of its `values`, unless it is an image."""
        if self.kind in ("text", "bytes"):
            return blocks.texts(self.key, rows) if self.kind == "text" else objects(rows, len(rows))
        if self.encoding not in _ENCODED:
            return np.asarray(rows)
        if self.encoding == "zlib":
            rows = [zlib.decompressobj().decompress(each, self.row_bytes + 1) for each in rows]
        return np.frombuffer(b"".join(rows), self.dtype).reshape(len(rows), *self.shape)


def features(node: Mapping[str, Any], keys: tuple[str, ...] = ()) -> dict[str, Feature]:
    """The leaves of a node of `features.json`, by their paths. Only `steps` may be a sequence."""
    path, key = flat_path(keys), "/".join(keys)
    if "featuresDict" in node:
        children = sorted(node["featuresDict"].get("features", {}).items())
        return {p: f for n, child in children for p, f in features(child, (*keys, n)).items()}
    if "sequence" in node and keys == ("steps",):
        return features(node["sequence"]["feature"], keys)
    about = node.get("tensor") or node.get("image") or {}
    shape = tuple(map(int, about.get("shape", {}).get("dimensions", ())))
    dtype, encoding = about.get("dtype", ""), about.get("encoding", "none")
    if "image" in node:
        return {path: Feature(key, "image", dtype, shape)}
    if "text" in node or (dtype in ("string", "str", "object") and not shape):
        return {path: Feature(key, "text")}
    if "classLabel" in node:
        return {path: Feature(key, "tensor", "int64")}
    if dtype in np.sctypeDict and np.dtype(dtype).kind in "biuf" and min(shape, default=1) > 0:
        return {path: Feature(key, "tensor", dtype, shape, encoding)}
    return {path: Feature(key, "other")}


def examples(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each record of a TFRecord file is, and its features by their keys."""
    with file.open("rb") as stream:
        number = 0
        while header := stream.read(_HEADER.size):
            where = f"record {(number := number + 1):,} of {file.name}"
            size, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
            _check(where, header[:8], checksum)
            sizes.check_piece(where, size)
            content = stream.read(size)
            _check(where, content, *_CHECKSUM.unpack(stream.read(4).ljust(4)))
            entries = _example_class().FromString(content).features.entries
            del content
            yield where, {entry.key: entry.feature for entry in entries}


def _check(where: str, data: bytes, checksum: int) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF != checksum:
        raise FormatError(f"{where} is cut short, or fails its checksum. Download the file again.")


@functools.cache
def _example_class() -> Any:
    """In a pool of its own, since TensorFlow may be in the process too."""
    descriptor_pb2, descriptor_pool, message_factory, text_format = (
        extras.require(f"google.protobuf.{name}", "rlds")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "text_format")
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
