"""Reads a store by docs/format.md alone, with the standard library and stock zarr."""

import hashlib
import io
import itertools
import json
import re
import struct
import zlib

import av
import numcodecs
import numpy as np
import zarr
from PIL import Image

FEATURES = {"bytes", "h264", "jpeg", "columns", "labels", "counting", "restore"}


def unsealed(line):
    crc, content = re.fullmatch(rb'{"crc32":"(.{8})","content":(.*)}\n', line, re.S).groups()
    assert zlib.crc32(content) == int(crc, 16)
    return json.loads(content)


def index_of(store, tag=None):
    def highest(folder):
        return max(int(file.name[:12]) for file in (store / folder).glob("[0-9]*"))

    def version(number):
        return unsealed((store / f"index/{number:012}.json").read_bytes())

    assert highest("head") <= highest("index") > highest("floor")
    index = version(highest("index"))
    assert index["format"] == 1
    assert set(index["read_features"]) <= FEATURES
    if tag is None:
        return index
    tagged = version(index["tags"][tag]["version"])
    assert tagged["id"] == index["tags"][tag]["index_id"]
    return tagged


def segments_of(store, table):
    for entry in table["segments"]:
        yield from unsealed((store / entry["page"]).read_bytes()) if "page" in entry else [entry]


def episodes_of(store, table):
    """Each live episode by its id: its `steps` as dicts, its `meta`, `end` and `reward_sum`."""
    slices = [each for entry in segments_of(store, table) for each in _slices(store, table, entry)]
    slices = [
        each
        for each in slices
        if not any(start <= each["episode_id"] < stop for start, stop in table["deleted"])
    ]
    left = table["live"]
    for each in reversed(slices):
        cost = each["cost"] if table["items"] else each["length"]
        each["live"] = each["length"] if cost <= left else 0 if table["items"] else max(left, 0)
        left -= cost
    episodes = {}
    for each in slices:
        episode = episodes.setdefault(each["episode_id"], {"steps": []})
        steps = each["steps"]
        if steps and episode["steps"] and not each["jumps"]:
            episode["steps"][-1]["next_obs"] = steps[0].get("obs")
        episode["steps"] += steps[len(steps) - each["live"] :]
        episode |= {name: each[name] for name in ("meta", "end", "reward_sum")}
    for name, _ in table.get("labels", ()):
        for ids, entries in unsealed((store / name).read_bytes())["labels"]:
            for number in episodes.keys() & ids:
                episodes[number]["meta"] |= entries
    return {number: episode for number, episode in episodes.items() if episode["steps"]}


def priorities_of(store, name, table):
    """The priority of each id; NaN for the value in the step's own column."""
    folder = store / "priorities" / _folder(name) / _folder(table)
    spans = {file: [int(n) for n in file.stem.split("-")] for file in folder.glob("[0-9]*")}
    wanted, found, priorities = max(span[-1] for span in spans.values()), [], {}
    while not found or "store_id" not in found[0][0]:
        file = min((f for f, span in spans.items() if span[0] <= wanted <= span[-1]), key=spans.get)
        line, _, rest = file.read_bytes().partition(b"\n")
        assert (zlib.crc32(rest[:-4]),) == struct.unpack("<I", rest[-4:])
        found.insert(0, (unsealed(line + b"\n"), rest[:-4]))
        wanted = spans[file][0] - 1
    assert found[0][0]["name"] == name
    for header, body in found:
        if header["format"] == 1:
            priorities = _priorities_of_format_1(header["runs"], body)
            continue
        dropped, added, *updates = _tables(body)
        for step, _ in _steps_of_runs(dropped):
            priorities.pop(step, None)
        priorities = dict(_steps_of_runs(added)) | priorities
        for differences, values in updates:
            priorities |= zip(itertools.accumulate(differences), values, strict=True)
    return priorities


def _priorities_of_format_1(runs, body):
    bounds = struct.unpack_from(f"<{2 * runs}q", body)
    ids = [
        first + n for first, count in zip(bounds, bounds[runs:], strict=False) for n in range(count)
    ]
    return dict(zip(ids, struct.unpack(f"<{len(ids)}d", body[16 * runs :]), strict=True))


def _tables(body):
    for kinds in itertools.chain(["qqd", "qqd"], itertools.repeat("qd")):
        if not body:
            return
        rows, size = struct.unpack_from("<II", body)
        planes = numcodecs.Zstd().decode(body[8 : 8 + size]) if rows else b""
        columns = [planes[8 * rows * n : 8 * rows * (n + 1)] for n in range(len(kinds))]
        yield [
            [struct.unpack(f"<{kind}", column[row::rows])[0] for row in range(rows)]
            for kind, column in zip(kinds, columns, strict=True)
        ]
        body = body[8 + size :]


def _steps_of_runs(table):
    stop = 0
    for gap, length, value in zip(*table, strict=True):
        stop += gap + length
        yield from ((step, value) for step in range(stop - length, stop))


def escaped(key):
    text = re.sub(rb"^_(?=_)|[^A-Za-z0-9_-]", lambda m: b"%%%02X" % m[0][0], key.encode())
    return text.decode() or "%"


def _folder(name):
    text = escaped(name)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text if name == name.lower() and len(text) <= 100 else f"{text[:100]}.{digest}"


def _frame(node, packets, row):
    if node["encoding"] == "jpeg":
        return np.asarray(Image.open(io.BytesIO(packets[row])))
    keyframe = max(n for n in range(row + 1) if packets[n] and packets[n][3] % 32 == 7)
    with av.open(io.BytesIO(b"".join(packets[keyframe : row + 1])), format="h264") as stream:
        *_, picture = stream.decode(video=0)
    height, width, *channels = node["shape"]
    frame = _rgb(picture) if channels == [3] else picture.to_ndarray(format="gray")
    return frame[:height, :width]


def _rgb(picture):
    planes = picture.to_ndarray().astype(int).reshape(-1)
    y = planes[: picture.height * picture.width].reshape(picture.height, -1)
    colour = planes[y.size :].reshape(2, picture.height // 2, -1) - 128
    u, v = colour.repeat(2, axis=1).repeat(2, axis=2)
    added = np.stack([13075 * v, -3209 * u - 6660 * v, 16525 * u], axis=-1)
    sums = (9539 * y[..., None] >> 8) + (added - 148272 >> 8)
    return (sums >> 5).clip(0, 255).astype(np.uint8)


def _columns(node):
    children = node["dict"].values() if "dict" in node else node.get("tuple")
    return [node] if children is None else [each for child in children for each in _columns(child)]


def _arrays(store, file):
    """Those of one file, and its schema's columns."""
    data = (store / file["name"]).read_bytes()
    start, _, end, crc = file["header"]
    assert (len(data), zlib.crc32(data)) == (file["size"], file["crc32"])
    assert zlib.crc32(data[start:end]) == crc
    with zarr.storage.ZipStore(store / file["name"], mode="r") as archive:
        root = zarr.open_group(archive, mode="r")
        members = root.members(max_depth=None)
        arrays = {name: node[...].tolist() for name, node in members if hasattr(node, "shape")}
        return arrays, _columns({"dict": root.attrs["diskreplay"]["schema"]})


def _slices(store, table, entry):
    arrays = {}
    for file in entry["files"]:
        own, columns = _arrays(store, file)
        stale = [c["path"] for c in columns if c not in _columns({"dict": table["schema"]})]
        stale = [name for path in stale for name in (f"steps/{path}", f"slices/next_{path}")]
        arrays |= {name: rows for name, rows in own.items() if name not in stale}

    def value(node, path, row):
        if "dict" in node:
            return {k: value(n, f"{path}/{escaped(k)}", row) for k, n in node["dict"].items()}
        if "tuple" in node:
            return tuple(value(n, f"{path}/{i}", row) for i, n in enumerate(node["tuple"]))
        if node["encoding"] in ("h264", "jpeg"):
            return _frame(node, arrays[path], row).reshape(node["shape"]).tolist()
        is_json = node["encoding"] in ("text", "json")
        return json.loads(arrays[path][row]) if is_json else arrays[path][row]

    row, schema = 0, table["schema"]
    for number in range(entry["slices"]):
        each = {name[7:]: rows[number] for name, rows in arrays.items() if name[:7] == "slices/"}
        steps = [
            {"id": each["first_id"] + t} | value({"dict": schema}, "steps", row + t)
            for t in range(each["length"])
        ]
        if "obs" in schema and not table["items"]:
            for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
                step["next_obs"] = following["obs"]
            if steps and each["has_next_obs"]:
                steps[-1]["next_obs"] = value(schema["obs"], "slices/next_obs", number)
        row += each["length"]
        yield each | {"steps": steps, "meta": json.loads(each["meta"])}
    assert row == entry["steps"]
