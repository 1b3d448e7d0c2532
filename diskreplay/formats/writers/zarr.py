"""Writes the layout of diffusion_policy, in the Zarr version that it reads."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numcodecs

from diskreplay._runtime import threads
from diskreplay._util import extras
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.columns import OWN_ATTRIBUTE
from diskreplay.formats.flattening import top_of
from diskreplay.formats.writers.pieces import Export, chunk_shape, refuse_names, shrinks

_LONGEST_ZARR_WAIT = 30.0
_OBSERVED = {"obs": "", "next_obs": "next_"}

T = TypeVar("T")


def write(export: Export, target: Path) -> None:
    """Every array lies right under `data`, since diffusion_policy takes no groups there."""
    import zarr

    extras.require_zarr_3()
    stops = export.listed["length"].cumsum()
    compressor = numcodecs.Blosc("zstd", 3)
    arrays: dict[str, Any] = {}

    def begin(names: dict[str, str]) -> zarr.Group:
        root = zarr.open_group(target, mode="w", zarr_format=2)
        paths = {name: path for path, name in names.items()}
        metas = export.listed["meta"].tolist()
        root.attrs[OWN_ATTRIBUTE] = {"metas": metas, "paths": paths, **export.own}
        root.create_array("meta/episode_ends", data=stops, compressors=compressor)
        return root

    def write_rows(name: str, leaf: Array, start: int) -> None:
        if not start:
            dtype: Any = str if leaf.dtype.kind == "O" else leaf.dtype
            arrays[name] = root.create_array(
                f"data/{name}",
                shape=(int(stops[-1]), *leaf.shape[1:]),
                dtype=dtype,
                chunks=chunk_shape(leaf, stops[-1]),
                compressors=compressor if shrinks(leaf) else None,
            )
        arrays[name][start : start + len(leaf)] = leaf

    for start, leaves in export.blocks():
        if not start:
            names = _array_names(leaves)
            root = _whole_zarr_call(partial(begin, names))
        for path, leaf in leaves.items():
            _whole_zarr_call(partial(write_rows, names[path], leaf, start))


def _array_names(paths: Collection[str]) -> dict[str, str]:
    """obs/img is `img`, and next_obs/img `next_img`; unless that would give two arrays one name."""
    refuse_names(paths, "action")

    def name(path: str, *, is_short: bool) -> str:
        top, _, below = path.partition("/")
        if is_short and below and top in _OBSERVED and not below.startswith("_index_"):
            return _OBSERVED[top] + below.replace("/", "_")
        return ("action" if top == "actions" else top) + path[len(top_of(path)) :].replace("/", "_")

    for is_short in (True, False):
        names = {path: name(path, is_short=is_short) for path in paths}
        if len(set(names.values())) == len(names):
            return names
    taken = next(each for each in names.values() if list(names.values()).count(each) > 1)
    raise FormatError(f"This format has no nesting, so two columns need the column name {taken!r}.")


def _whole_zarr_call(call: Callable[[], T]) -> T:
    """Zarr's threads go on after an interrupt or an error, and would make removed folders again."""
    from zarr.core.sync import sync

    async def wait_for_other_writes() -> None:
        # The loop is shared, and two exports that fail at once would wait for each other.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_LONGEST_ZARR_WAIT)

    def whole() -> T:
        try:
            return call()
        except Exception:
            sync(wait_for_other_writes())
            raise

    return threads.uninterrupted(whole)
