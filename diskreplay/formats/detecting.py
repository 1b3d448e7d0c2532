"""Tells a source's format from what is in it."""

import json
import zipfile
from pathlib import Path

from diskreplay import _extras
from diskreplay.errors import FormatError
from diskreplay.formats import hdf5, minari, sizes
from diskreplay.formats.files import data_files, start_of, texts

_ZARR_ROOTS = (".zgroup", "zarr.json")
_REMARKS = ("#", "//", "```")


def detect(source: Path) -> str:
    """The name of the format. Raises for one that is not read."""
    files = data_files(source)
    _refuse_by_name(source, files)
    if (source / "index").is_dir() and (source / "floor").is_dir():
        return "diskreplay"
    if minari.data_folder(source):
        return "minari"
    if any((source / name).is_file() for name in _ZARR_ROOTS):
        return "zarr"
    if any(file.suffix == ".npz" for file in files):
        return "npz"
    if not files:
        raise FormatError(f"{source} holds no file.")
    start = start_of(file := next((f for f in files if f.suffix in (".h5", ".hdf5")), files[0]))
    if start.startswith(b"\x89HDF"):
        if source.is_dir():
            raise FormatError(
                f"{source} is a folder. Import each of its HDF5 files, such as {file}."
            )
        if (layout := hdf5.layout_of(file)) is None:
            raise FormatError(
                f"{source} is HDF5, but not of D4RL, d3rlpy, Minari, robomimic or ManiSkill."
            )
        return layout
    if start.startswith(b"PAR1"):
        names = set(_extras.require("pyarrow.parquet", "parquet").read_schema(file).names)
        return "rllib-parquet" if {"eps_id", "new_obs"} <= names else "parquet"
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
        if set(_ZARR_ROOTS) & set(members) or any(name.endswith(".npy") for name in members):
            return "zarr" if set(_ZARR_ROOTS) & set(members) else "npz"
        if "[Content_Types].xml" in members:
            raise FormatError(f"{source} is a spreadsheet. Save it as CSV.")
    return _text_format(source)


def _refuse_by_name(source: Path, files: list[Path]) -> None:
    signs = {
        "LeRobot": (source / "meta/info.json").is_file(),
        "RLDS": any(".tfrecord" in file.name for file in files),
        "Dopamine": any(file.name.startswith("$store$") for file in files),
    }
    for name in filter(signs.get, signs):
        raise FormatError(f"{source} is a {name} dataset, which cannot be imported yet.")


def _text_format(source: Path) -> str:
    for name, text in texts(source, sizes.LONGEST_JSON_LINE):
        line = next((line for line in text if line.strip()), "").strip()
        if "\0" in line or line.startswith("\u20ac"):  # How a pickle's first byte decodes.
            raise FormatError(
                f"{name} is of no format that can be imported. Pickles are never read."
            )
        if not line:
            raise FormatError(f"{name} is empty.")
        while line.startswith(_REMARKS):  # What follows them tells the format.
            line = next((line for line in text if line.strip()), "").strip()
        if not line.startswith(("{", "[")):
            return "csv"
        try:
            keys = set(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            return "jsonl"  # Whose reader says what is wrong.
        return (
            "rllib"
            if {"eps_id", "new_obs"} <= keys
            or "policy_batches" in keys
            or '"SampleBatch"' in line[:200]
            else "jsonl"
        )
    raise FormatError(f"{source} holds no file.")
