"""Sources past the stated limits are refused before they are read."""

import base64
import gzip
import io
import json
import pickle
import re
import shutil
import zipfile
from functools import partial

import h5py
import lz4.frame
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.common import episode, fill
from tests.peaks import measured

CSV = b"episode,obs,action\n1,0,0\n"
JSONL = b'{"episode": 1, "obs": 0, "action": 0}\n'
RLLIB = b'{"type": "SampleBatch", "eps_id": [1], "obs": [0], "new_obs": [1], "actions": [0]}\n'


def text(folder, size, *, start, filler=b"1", opener=open):
    with opener(folder / "log", "wb") as file:
        file.write(start)
        for _ in range(100):
            file.write(filler * (size // 100 // len(filler)))
    return folder / "log"


def zipped(folder, size, *, method):
    with zipfile.ZipFile(folder / "log.zip", "w", method) as archive:
        text(folder, size, start=CSV, opener=lambda *_: archive.open("log.csv", "w"))
    return folder / "log.zip"


def npz(folder, size, *, shape=lambda size: (1, size), name="obs", fortran=False):
    """Only the header tells the size."""
    np.savez(folder / "a.npz", **{n: [0] for n in {"obs", "actions", "rewards"} - {name}})
    with (
        zipfile.ZipFile(folder / "a.npz", "a") as archive,
        archive.open(f"{name}.npy", "w") as file,
    ):
        header = {"descr": "|u1", "fortran_order": fortran, "shape": shape(size)}
        np.lib.format.write_array_header_1_0(file, header)
    return folder / "a.npz"


def d4rl(folder, size, *, arrays):
    with h5py.File(folder / "a.hdf5", "w") as root:
        for name, (shape, chunks) in arrays(size).items():
            root.create_dataset(name, shape, "u1", chunks=chunks, compression="gzip")
        for name in ("actions", "terminals"):
            root.create_dataset(name, shape[:1], "u1", chunks=True)
    return folder / "a.hdf5"


def zarr_group(folder, size, *, array):
    root = zarr.open_group(folder / "a.zarr", mode="w")
    root.create_array("meta/episode_ends", data=np.array([1]))
    shape, chunks = array(size)
    root.create_array("data/obs", shape=shape, chunks=chunks, dtype="u1")
    return folder / "a.zarr"


def zarr_text(folder, size, *, codec):
    root = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([1]))
    root.create_array("data/obs", shape=(1,), dtype=str, compressors=codec)[:] = ["a" * size]
    return folder / "a.zarr"


def lists(lengths):
    offsets = np.cumsum([0, *lengths])
    return pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1]))


def parquet(folder, size, *, obs):
    rows = np.zeros(len(column := obs(size)), int)
    table = pa.table({"episode": rows, "action": rows, "obs": column})
    pq.write_table(table, folder / "a.parquet", compression="zstd")
    return folder / "a.parquet"


def minari(folder, size, *, kind):
    export_dataset(fill(folder / "source", [episode(1)]), folder / "a-v0", format="minari")
    about = json.loads((file := folder / "a-v0/data/metadata.json").read_text())
    if kind in ("arrow", "parquet"):
        obs = pa.FixedSizeListArray.from_arrays(np.zeros(size // 8), size // 8)
        table, part = pa.table({"observations": obs}), file.parent / f"0/part-0.{kind}"
        part.parent.mkdir()
        if kind == "parquet":
            pq.write_table(table, part)
        else:
            options = pa.ipc.IpcWriteOptions(compression="zstd")
            with pa.ipc.new_file(part, table.schema, options=options) as writer:
                writer.write_table(table)
        about["data_format"] = kind
    else:
        Image.new("L", (900, 900)).save(jpeg := io.BytesIO(), "JPEG")
        with h5py.File(file.parent / "main_data.hdf5", "a") as root:
            del root["episode_0/observations"]
            root["episode_0/observations"] = np.tile(np.frombuffer(jpeg.getvalue(), "u1"), (2, 1))
        shape = [size, 1] if kind == "space" else [8, 8]
        space = {"type": "Box", "dtype": "uint8", "shape": shape, "low": 0, "high": 255}
        about["observation_space"] = json.dumps(space)
    file.write_text(json.dumps(about))
    return folder / "a-v0"


def packed(folder, size, *, tells_size=True, rows=0):
    pickled = pickle.dumps(np.zeros(size // max(rows, 1), np.uint8))
    obs = base64.b64encode(lz4.frame.compress(pickled, store_size=tells_size)).decode()
    batch = {"type": "SampleBatch", "obs": [obs] * rows or obs, "actions": [0] * max(rows, 1)}
    (folder / "a.json").write_text(json.dumps(batch))
    return folder / "a.json"


quick_gzip = partial(gzip.open, compresslevel=1)
# What writes a source with something of `size` bytes in it, and what the error says.
SOURCES = {
    "first line": (partial(text, start=b""), "line 1 of log has more than"),
    "csv line": (partial(text, start=CSV), "line 3 of log has more than"),
    "csv in gzip": (partial(text, start=CSV, opener=quick_gzip), "line 3 of log has more than"),
    "csv in zip": (
        partial(zipped, method=zipfile.ZIP_DEFLATED),
        "line 3 of log.csv in log.zip has more",
    ),
    "csv in bzip2": (partial(zipped, method=zipfile.ZIP_BZIP2), "unpacks from"),
    "open quote": (
        partial(text, start=CSV + b'1,"', filler=b"1" * 999 + b"\n"),
        "row from line 3 .* quote",
    ),
    "json line": (partial(text, start=JSONL), "line 2 of log has more than"),
    "rllib in gzip": (partial(text, start=RLLIB, opener=quick_gzip), "line 2 of log has more"),
    "npz step": (npz, "'obs' in .* bytes a step"),
    "npz rows": (partial(npz, shape=lambda _: (10**12,)), "1,000,000,000,000 rows"),
    "npz ends": (partial(npz, shape=lambda size: (size,), name="episode_ends"), "one piece"),
    "npz fortran": (partial(npz, shape=lambda _: (10**9, 10**4), fortran=True), "Fortran"),
    "hdf5 step": (
        partial(d4rl, arrays=lambda size: {"observations": ((1, size), True)}),
        "observations' in .* bytes a step",
    ),
    "hdf5 parts": (
        partial(
            d4rl, arrays=lambda n: {f"observations/{i}": ((1, n // 8), True) for i in range(8)}
        ),
        "bytes a step",
    ),
    "hdf5 chunk": (
        partial(d4rl, arrays=lambda size: {"observations": ((size,), (size,))}),
        "A chunk of",
    ),
    "zarr step": (partial(zarr_group, array=lambda size: ((1, size), (1, 999))), "bytes a step"),
    "zarr chunk": (partial(zarr_group, array=lambda size: ((1,), (size,))), "A chunk of"),
    **{
        f"zarr text in {codec.codec_id}": (partial(zarr_text, codec=codec), "obs/0.* one piece")
        for codec in (numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.LZ4(), numcodecs.GZip())
    },
    "parquet step": (partial(parquet, obs=lambda size: lists([size // 8])), "bytes a step"),
    "parquet list among many": (
        partial(parquet, obs=lambda size: lists([1] * 998 + [size // 8])),
        "differ in length",
    ),
    "parquet text among many": (
        partial(parquet, obs=lambda size: pa.array(["b"] * 998 + ["a" * size])),
        "A row group of 'obs'",
    ),
    "minari arrow": (partial(minari, kind="arrow"), "bytes a step"),
    "minari parquet": (partial(minari, kind="parquet"), "bytes a step"),
    "minari space": (partial(minari, kind="space"), "bytes a step"),
    "minari jpeg": (partial(minari, kind="jpeg"), "900 x 900 pixels"),
    "packed": (packed, "'obs' in line 1 .* unpacks to more"),
    "packed without a size": (partial(packed, tells_size=False), "unpacks to more"),
    "packed rows": (partial(packed, rows=100), "'obs' in line 1 .* one piece"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_past_a_limit_is_refused(tmp_path, path, monkeypatch, name):
    """With the limits, and the sizes that pass them, about a thousand times smaller."""
    for module in (
        "_util.packed_arrays",
        *(f"formats.{m}" for m in ("sizes", "arrow_sizes", "readers.zarr_files")),
    ):
        monkeypatch.setattr(f"diskreplay.{module}.LARGEST_PIECE", 1 << 19)
    for limit in ("LARGEST_STEP", "LONGEST_JSON_LINE", "LONGEST_CSV_ROW"):
        monkeypatch.setattr(f"diskreplay.formats.sizes.{limit}", 1 << 18)
    write, message = SOURCES[name]
    source = write(tmp_path, 10**6)
    with pytest.raises(dr.DiskReplayError, match=message):
        import_dataset(source, path)
    assert not path.exists()


@pytest.mark.soak
@pytest.mark.parametrize("name", SOURCES)
def test_a_gigabyte_is_refused_without_being_held(tmp_path, path, name):
    write, message = SOURCES[name]
    peak, seconds, error = measured("import", write(tmp_path, 10**9), path, status=2)
    shutil.rmtree(tmp_path)
    print(f"\n{name}: {peak / 1e6:.0f} MB, {seconds:.2f} s of CPU")
    assert re.search(message, error)
    assert peak < 500e6


def test_a_csv_row_of_too_many_cells_is_refused(tmp_path, path):
    (tmp_path / "log.csv").write_bytes(CSV + b"," * 100_000)
    with pytest.raises(dr.DiskReplayError, match=r"line 3 of log\.csv has 100,001 cells"):
        import_dataset(tmp_path / "log.csv", path)


def test_packed_rows_are_unpacked_a_few_at_a_time(tmp_path, path, monkeypatch):
    monkeypatch.setattr("diskreplay.formats.sizes.LARGEST_PIECE", 5000)
    monkeypatch.setattr("diskreplay.formats.readers.rllib._BYTES_AT_ONCE", 2000)
    frames = [np.full(1000, step, np.uint8) for step in range(10)]
    obs = [base64.b64encode(lz4.frame.compress(pickle.dumps(each))).decode() for each in frames]
    rows = [{"eps_id": 1, "obs": obs[t], "new_obs": obs[t + 1], "actions": t} for t in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, rows)))
    for name in ("a.parquet", "a.json"):
        import_dataset(tmp_path / name, path, table=name)
        with dr.open(path, table=name) as store:
            assert np.array_equal(store.episode(0)["next_obs"], frames[1:])
