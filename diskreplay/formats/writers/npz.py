"""Writes `.npz`: an array for each column, and `episode_ends`."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.columns import OWN_ATTRIBUTE
from diskreplay.formats.writers import pieces
from diskreplay.formats.writers.pieces import Export, Leaves, refuse_names

_COPIED_BYTES = 1 << 18


def write(export: Export, target: Path) -> None:
    """An archive takes its members one after another, so each waits in a file of its own."""
    with contextlib.ExitStack() as stack:
        spools: dict[str, _Spool] = {}

        def add(leaves: Leaves) -> None:
            for path, leaf in leaves.items():
                if path not in spools:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
                    spools[path] = _Spool(file, leaf)
                spools[path].add(leaf)

        for _, leaves in export.blocks():
            refuse_names(leaves, "episode_ends", "episode_metas", OWN_ATTRIBUTE)
            add(leaves)
        metas = np.array(list(map(json.dumps, export.listed["meta"])), object)
        add({"episode_ends": export.listed["length"].cumsum(), "episode_metas": metas})
        if export.own:
            add({OWN_ATTRIBUTE: np.array([json.dumps(export.own)], object)})
        with zipfile.ZipFile(target, "w", compresslevel=1) as archive:
            for path, spool in sorted(spools.items(), key=lambda each: each[1].is_text):
                archive.compression = (
                    zipfile.ZIP_DEFLATED if spool.shrinks() else zipfile.ZIP_STORED
                )
                with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                    spool.write_npy(member)


class _Spool:
    """An array that waits in a file. Text waits as JSON lines, until its width is known."""

    def __init__(self, file: IO[bytes], like: Array) -> None:
        self._file = file
        self._dtype, self._shape = like.dtype, like.shape[1:]
        self.is_text = like.dtype.kind == "O"
        self._rows, self._width = 0, 1

    def add(self, rows: Array) -> None:
        self._rows += len(rows)
        if not self.is_text:
            self._file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
            return
        if any(text.endswith("\0") for text in rows):
            raise FormatError("NumPy would drop the NUL at the end of a text. Export to Parquet.")
        self._width = max(self._width, max(map(len, rows)))
        self._file.write(json.dumps(rows.tolist()).encode() + b"\n")

    def shrinks(self) -> bool:
        def read(start: int, size: int) -> bytes:
            self._file.seek(start)
            return self._file.read(size)

        return self.is_text or pieces.shrinks_at(self._file.seek(0, os.SEEK_END), read)

    def write_npy(self, member: IO[bytes]) -> None:
        dtype = np.dtype(f"<U{self._width}") if self.is_text else self._dtype
        header = {"descr": dtype.str, "fortran_order": False, "shape": (self._rows, *self._shape)}
        np.lib.format.write_array_header_1_0(member, header)
        self._file.seek(0)
        if not self.is_text:
            shutil.copyfileobj(self._file, member, _COPIED_BYTES)
            return
        size = max(pieces.BLOCK_BYTES // dtype.itemsize, 1)
        for texts in map(json.loads, self._file):
            for start in range(0, len(texts), size):
                member.write(np.array(texts[start : start + size], dtype).tobytes())
