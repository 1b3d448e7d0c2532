"""Opening HDF5 files, listing what they hold, and writing them a block at a time."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import OWN_ATTRIBUTE

# For each open dataset. HDF5 2 would keep 8 MiB of chunks that are not read again.
CHUNK_CACHE_BYTES = 2 << 20
_LONGEST_ATTRIBUTE = 10_000


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Any]:
    """The file, read only. Refused if any part of it lies in another file."""
    h5py = extras.require("h5py", "hdf5")
    with h5py.File(file, "r", rdcc_nbytes=CHUNK_CACHE_BYTES) as root:

        def outside(name: str, link: Any) -> str | None:
            return name if isinstance(link, h5py.ExternalLink) else None

        if name := root.visititems_links(outside):
            raise _leads_outside(root, name)
        yield root


def datasets(
    group: Any,
    opening: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    prefix: str = "",
) -> dict[str, Any]:
    """Every dataset under a group, by its path. `opening` may be that of `Naming`."""
    found: dict[str, Any] = {}
    for name in group:
        if hasattr(node := group[name], "keys"):
            found |= datasets(node, opening, f"{prefix}{name}/")
        elif node.shape is not None:
            with opening(prefix + name):
                found[prefix + name] = _checked(node)
    return found


def attributes(node: Any, assembler: Assembler) -> dict[str, Any]:
    """A node's attributes, as JSON."""
    found = {}
    for name, value in node.attrs.items():
        text = json.dumps(value := as_json(value), ensure_ascii=False)
        if re.search("[\\ud800-\\udfff]", text):
            assembler.note(f"The attribute {name!r} is no text in UTF-8, and was left out.")
        elif len(text) > _LONGEST_ATTRIBUTE and name != OWN_ATTRIBUTE:
            assembler.note(f"The long attribute {name!r} was left out.")
        else:
            found[name] = value
    return found


def as_json(value: Any) -> Any:
    """What h5py has read, in JSON's types."""

    def as_text(other: object) -> str:
        return other.decode("utf-8", "surrogateescape") if isinstance(other, bytes) else str(other)

    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return json.loads(json.dumps(plain, default=as_text))


def write_rows(
    group: Any, path: str, leaf: Array, start: int, total_rows: int, **options: Any
) -> None:
    """Write a dataset's rows from `start` on. Row 0 makes it."""
    dtype = extras.require("h5py", "hdf5").string_dtype() if leaf.dtype.kind == "O" else leaf.dtype
    if leaf.dtype.kind == "O" and any("\0" in text for text in leaf.flat):
        raise FormatError(f"HDF5 cannot hold the NUL in a text of {path!r}. Export to Parquet.")
    if len(leaf) == total_rows:  # One call is quicker, which counts where episodes are short.
        group.create_dataset(path, data=leaf, dtype=dtype, **options)
        return
    if not start:
        group.create_dataset(path, (total_rows, *leaf.shape[1:]), dtype, **options)
    group[path][start : start + len(leaf)] = leaf


def _checked(dataset: Any) -> Any:
    if dataset.is_virtual or dataset.external:
        raise _leads_outside(dataset, dataset.name)
    # Only a chunk that has been through a filter must be read whole.
    chunks = dataset.chunks if dataset.id.get_create_plist().get_nfilters() else None
    sizes.check_array(f"{dataset.name!r} in {dataset.file.filename}", dataset, chunks)
    return dataset


def _leads_outside(node: Any, name: str) -> FormatError:
    return FormatError(
        f"{name!r} in {node.file.filename} leads to another file, which is not followed. Import "
        "that file itself, or repack them into one."
    )
