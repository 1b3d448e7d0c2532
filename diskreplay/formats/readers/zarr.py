"""Reads Zarr: the layout of diffusion_policy and UMI, or arrays of no particular tool."""

import contextlib
from pathlib import Path
from typing import Any

from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import OWN_ATTRIBUTE, USUAL_NAMES, renamed
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import arrays, flat, zarr_files

_ENDS, _DATA = "meta/episode_ends", "data/"
_NOT_OBSERVED = {"actions", "rewards", *FLAGS}


def read(source: Path, assembler: Assembler) -> None:
    """A folder or a ZIP."""
    with contextlib.ExitStack() as stack:
        files, where = zarr_files.Files(source, stack), str(source)
        documents = dict(files.documents())
        prefix = _DATA if _ENDS in documents else ""
        leaves = {}
        for path, about in documents.items():
            if not path.startswith(prefix) and path != _ENDS:
                assembler.note(f"{path!r} is not under data/, and was left out.")
            else:
                with assembler.naming.opening(name := path.removeprefix(prefix)):
                    leaves[name] = files.array(path, about)
        if not prefix:
            arrays.read(leaves, where, assembler, {}, is_one_of_many=False)
            return
        assembler.choices.refuse_cuts(
            "diffusion_policy", "max_episode_steps", "ignore_terminals", "gaps"
        )
        stops = sizes.pop_whole(leaves, _ENDS)
        own: Any = files.root.attrs.get(OWN_ATTRIBUTE, {})
        if own:
            assembler.keep_own(own)
            usual = own.get("paths", {"action": "actions"})
            columns = assembler.naming.columns(leaves, usual, where)
            assembler.flat(columns, where, stops, own["metas"])
        else:
            columns = arrays.named(leaves, where, assembler, usual=_usual_names(leaves, assembler))
            count = blocks.row_count(columns, where)
            flat.FlatRows(columns | {"episode_ends": stops}, count, where, assembler).read({})


def _usual_names(leaves: dict[str, Any], assembler: Assembler) -> dict[str, str]:
    ours = renamed({top: top for top in map(top_of, leaves)}, USUAL_NAMES)
    if "obs" in ours or "obs" in assembler.choices.mapping:
        return USUAL_NAMES
    mapped = [name for own in assembler.choices.mapping.values() for name in own]
    observed = sorted(
        n for path, n in ours.items() if path not in _NOT_OBSERVED and n not in mapped
    )
    if kept := [name for name in observed if not assembler.naming.is_dropped(name, f"obs/{name}")]:
        assembler.note(f"The arrays {kept} became the parts of `obs`.")
    return USUAL_NAMES | {name: f"obs/{name}" for name in observed}
