"""Tells a source's format from what is in it."""

import io
import json
import zipfile
from collections import Counter
from pathlib import Path

from diskreplay.errors import FormatError
from diskreplay.formats import archives, arrow, sizes
from diskreplay.formats.files import ZARR_ROOTS, data_files, is_zip, start_of, texts
from diskreplay.formats.readers import dopamine, hdf5, lerobot, minari, rlds, rllib_recordings

_REMARKS = (b"#", b"//", b"```")
_RLLIB_NAMES = {"eps_id", "new_obs"}
_NOT_READ = {
    "*.array_record*": "TensorFlow Datasets in ArrayRecord files, which are not read. Prepare it "
    "with file_format='tfrecord', or run `tfds convert_format`.",
    "replay/checkpoint.msgpack": "an Orbax checkpoint of Dopamine's JAX replay buffer, which is "
    "not read. Load it with Dopamine, and save its transitions as .npz.",
}


def detect(source: Path, encoding: str | None) -> str:
    """The name of the format. Raises for one that is not read."""
    if (source / "index").is_dir() and (source / "floor").is_dir():
        return "diskreplay"
    if (source / lerobot.INFO).is_file():
        return "lerobot"
    if minari.data_folder(source):
        return "minari"
    if any((source / name).is_file() for name in ZARR_ROOTS):
        return "zarr"
    if not (files := data_files(source)):
        raise FormatError(f"{source} holds no file, but for any that begin with . or _.")
    for pattern, told in _NOT_READ.items():
        if any(file.match(pattern) for file in files) and not any(map(rlds.is_shard, files)):
            raise FormatError(f"{source} is {told}")
    if any(map(rlds.is_shard, files)):
        return "rlds"
    if any(map(dopamine.is_checkpoint, files)):
        return "dopamine"
    # A file of one kind, such as statistics or a model, may lie beside episodes of the other.
    arrays = [file for file in files if file.suffix in (".npz", ".h5", ".hdf5")]
    counts = Counter(file.suffix for file in arrays)
    file = max(arrays, key=lambda f: (counts[f.suffix], f.stat().st_size), default=files[0])
    if file.suffix == ".npz":
        return "npz"
    if hdf5.is_hdf5(file):
        return hdf5.layout_of(file)
    if start_of(file).startswith(b"PAR1"):
        names = set(arrow.parquet_schema(file).names)
        is_rllib = names >= _RLLIB_NAMES or names == {rllib_recordings.ITEM}
        return "rllib-parquet" if is_rllib else "parquet"
    if is_zip(file):
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
        if set(ZARR_ROOTS) & set(members):
            if source.is_dir():
                raise FormatError(f"{source} holds a zipped Zarr. Import {file} itself.")
            return "zarr"
        if any(name.endswith(".npy") for name in members):
            return "npz"
        if source.is_dir() and any(map(archives.NEEDS_A_FOLDER.search, members)):
            raise FormatError(f"{source} holds ZIPs. Import {file} itself, or unpack them all.")
        if "[Content_Types].xml" in members:
            raise FormatError(f"{source} is a spreadsheet. Save it as CSV.")
    return _text_format(source, encoding)


def _text_format(source: Path, encoding: str | None) -> str:
    for name, pieces in texts(source, encoding, sizes.LONGEST_JSON_LINE):
        lines = (line.strip() for _, piece in pieces for line in io.BytesIO(piece))
        if not (
            line := next((each for each in lines if each and not each.startswith(_REMARKS)), b"")
        ):
            raise FormatError(f"{name} is empty.")
        if b"\0" in line:
            raise FormatError(f"{name} is of no format that can be imported.")
        if not line.startswith((b"{", b"[")):
            return "csv"
        try:
            keys = set(json.loads(line)) if line.startswith(b"{") else set()
        except (ValueError, RecursionError):
            return "jsonl"  # Whose reader says what is wrong.
        is_rllib = (
            keys >= _RLLIB_NAMES or "policy_batches" in keys or b'"SampleBatch"' in line[:200]
        )
        return "rllib" if is_rllib else "jsonl"
    raise FormatError(f"{source} holds no file, but for any that begin with . or _.")
