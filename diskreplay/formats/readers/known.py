"""The formats that are imported: the reader of each, and the choices that it heeds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from diskreplay.errors import FormatError, UsageError
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import KEY_ROLES, Choices
from diskreplay.formats.files import data_files
from diskreplay.formats.readers import (
    d3rlpy,
    demos,
    dopamine,
    hdf5,
    lerobot,
    logs,
    minari,
    npz,
    parquet,
    rlds,
    rllib,
    zarr,
)

_Reader = Callable[[Path, Assembler], None]

_NAMED = ("mapping", "drop")
_LIMITED = (*_NAMED, "max_episode_steps")
_LOG = (*_LIMITED, *KEY_ROLES, "gaps")
_TEXT_LOG = (*_LOG, "encoding", "decimal")
_FLAT = (*_LOG, "axes", "ignore_terminals")


class Format(NamedTuple):
    """`heeds` has entries of `Choices.in_use`."""

    read: _Reader
    heeds: tuple[str, ...] = _NAMED


def _each_file(read: _Reader) -> _Reader:
    """For a reader of one HDF5 file, which a folder may have many of."""

    def read_all(source: Path, assembler: Assembler) -> None:
        if not (files := hdf5.files_in(source) if source.is_dir() else [source]):
            raise FormatError(f"{source} holds no HDF5 file.")
        if others := [file.name for file in data_files(source) if file.suffix == ".npz"]:
            assembler.note(f"Files that are no HDF5, such as {others[0]!r}, were left out.")
        for file in files:
            read(file, assembler)

    return read_all


FORMATS = {
    "lerobot": Format(lerobot.read, (*_LIMITED, "gaps")),
    "rlds": Format(rlds.read, (*_NAMED, "keep_last_row")),
    "minari": Format(minari.read),
    "rllib": Format(rllib.read_json, _LIMITED),
    "rllib-parquet": Format(rllib.read_parquet, _LIMITED),
    "dopamine": Format(dopamine.read, _LIMITED),
    "d4rl": Format(_each_file(hdf5.read_d4rl), _FLAT),
    "d3rlpy": Format(_each_file(d3rlpy.read)),
    "robomimic": Format(_each_file(demos.read_robomimic), (*_LIMITED, "gaps")),
    "maniskill": Format(_each_file(demos.read_maniskill), (*_NAMED, "gaps")),
    "hdf5": Format(_each_file(hdf5.read), _FLAT),
    "zarr": Format(zarr.read, _FLAT),
    "npz": Format(npz.read, _FLAT),
    "csv": Format(logs.read_csv, _TEXT_LOG),
    "jsonl": Format(logs.read_json_lines, _TEXT_LOG),
    "parquet": Format(parquet.read, _LOG),
}


def refuse_others(choices: Choices, kind: str) -> None:
    """Raise for a choice that would have no effect on this format."""
    for name in choices.in_use():
        if kind not in FORMATS or name not in FORMATS[kind].heeds:
            told = f"A mapping of {name!r}" if name in KEY_ROLES else name
            kinds = ", ".join(other for other, each in FORMATS.items() if name in each.heeds)
            raise UsageError(f"{told} is for {kinds}; and this is {kind}. Leave it out.")
