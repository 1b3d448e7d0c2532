"""A table's columns as LeRobot's features: their names, their stored form and their statistics."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay import _extras, _parallel
from diskreplay._arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats.flattening import INFOS_AS_TEXT, flat_path
from diskreplay.formats.readers.lerobot import NAMES, PLACES
from diskreplay.formats.writers.pieces import Export, Leaves, refuse_names
from diskreplay.offline import scanning
from diskreplay.offline.images import is_image
from diskreplay.offline.statistics import column_stats
from diskreplay.segment.column import Column
from diskreplay.segment.frames.codec import is_frame_shape
from diskreplay.segment.frames.options import Video
from diskreplay.segment.paths import part_at, shown_path

_TOP_NAMES = {ours: name for name, ours in NAMES.items()} | {"obs": "observation"}
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# The statistics of images go by about this many frames.
_FRAMES_LOOKED_AT = 5000
_MOST_AXES = 5
# In seconds: LeRobot's default, for how far a row's time may be from its frame's.
_TOLERANCE = 1e-4


class Feature(NamedTuple):
    """`path` is the column's among a piece's leaves. `kind` is LeRobot's dtype."""

    name: str
    path: str
    column: Column
    kind: str

    @property
    def is_visual(self) -> bool:
        """Whether LeRobot gives it as an image."""
        return self.kind in ("video", "image")

    @property
    def takes_packets(self) -> bool:
        """Whether its frames are copied without being decoded."""
        lossy = self.column.lossy
        return lossy is not None and (self.kind == "video" or not isinstance(lossy.options, Video))

    def stored(self, rows: Array) -> Array:
        """Its rows for the Parquet file. An image is a file."""
        if self.kind != "image" or self.takes_packets:
            return rows
        return objects(_parallel.mapped(_png, list(rows)), len(rows))


def of(export: Export, fps: float) -> list[Feature]:
    """A feature for each column."""
    found = [_feature(column) for column in export.schema.columns.values()]
    # LeRobot finds frames by `timestamp`, so that must count frames.
    if any(each.name == "timestamp" for each in found):
        is_regular = _is_regular(export, fps)
        found = [
            each._replace(name="recorded_timestamp") if each.name == "timestamp" else each
            for each in found
            if each.name != "timestamp" or not is_regular
        ]
        if not is_regular:
            export.note("`timestamp` counts frames. The table's own is `recorded_timestamp`.")
    names = [each.name for each in found]
    refuse_names(names, *PLACES, *(name for name in names if names.count(name) > 1))
    return found


def time_dtype(export: Export, fps: float) -> str:
    """LeRobot's own, unless that is too coarse for the longest episode."""
    longest = np.float32(export.listed["length"].max() / fps)
    return "float32" if np.spacing(longest) < _TOLERANCE else "float64"


def declared(features: list[Feature], export: Export, fps: float) -> dict[str, Any]:
    """As `info.json` lists them."""
    names = export.store.attrs.get("names")
    found = {}
    for each in features:
        shape = list(each.column.layout.shape)
        own = names.get(shown_path(each.column.keys)) if isinstance(names, Mapping) else None
        about = found[each.name] = {"dtype": each.kind, "shape": shape or [1], "names": own}
        if each.is_visual:
            about |= {"shape": [*shape, 1][:3], "names": ["height", "width", "channels"]}
        if each.kind == "video":
            video = dict(zip(("height", "width", "channels"), shape, strict=True))
            video |= {"codec": "h264", "pix_fmt": "yuv420p", "is_depth_map": False, "fps": fps}  # type: ignore[dict-item]
            about["info"] = {f"video.{key}": value for key, value in video.items()} | {
                "has_audio": False
            }
    dtypes = {"timestamp": time_dtype(export, fps)} | dict.fromkeys(PLACES, "int64")
    return found | {
        name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in dtypes.items()
    }


def paths(features: list[Feature], export: Export) -> dict[str, str]:
    """The path of each feature that was a column, for importing it again."""
    found = {each.name: each.path for each in features}
    is_left_out = "timestamp" in export.schema.columns and "timestamp" not in found.values()
    return found | ({"timestamp": "timestamp"} if is_left_out else {})


def as_table(features: list[Feature], leaves: Leaves) -> Any:
    """Stored rows, by their features' names, in the types that LeRobot's datasets have."""
    pyarrow = _extras.require("pyarrow", "parquet")
    images, arrays = {each.name for each in features if each.kind == "image"}, {}
    for name, leaf in leaves.items():
        array = pyarrow.array(leaf.reshape(-1))
        if name in images:
            no_paths = pyarrow.nulls(len(leaf), pyarrow.string())
            array = pyarrow.StructArray.from_arrays([array, no_paths], ["bytes", "path"])
        for size in reversed(leaf.shape[1:]) if leaf.shape[1:] != (1,) else ():
            array = (
                pyarrow.FixedSizeListArray.from_arrays(array, size)
                if leaf.ndim == 2
                else pyarrow.ListArray.from_arrays(np.arange(0, len(array) + 1, size), array)
            )
        arrays[name] = array
    return pyarrow.table(arrays)


def stats(features: list[Feature], export: Export) -> dict[str, Any]:
    """What LeRobot's policies normalise by. Images count from 0 to 1, with channels first."""
    ids, lengths = export.listed["id"], export.listed["length"]
    some = slice(None, None, max(int(lengths.sum()) // _FRAMES_LOOKED_AT, 1))
    found = {}
    for each in (each for each in features if each.kind != "string"):
        keys, is_visual = each.column.keys, each.is_visual
        shares = {} if is_visual else _QUANTILES
        own = part_at(
            column_stats(
                export.store,
                [shown_path(keys)],
                episodes=ids[some] if is_visual else ids,
                quantiles=list(shares.values()),
                per_channel=is_visual,
            ),
            keys,
        )
        values = {name: getattr(own, name) for name in ("min", "max", "mean", "std")}
        values |= dict(zip(shares, own.quantiles, strict=True))
        found[each.name] = {
            name: (value.reshape(-1, 1, 1) / 255 if is_visual else np.atleast_1d(value)).tolist()
            for name, value in values.items()
        } | {"count": [int(lengths[some if is_visual else slice(None)].sum())]}
    return found


def _feature(column: Column) -> Feature:
    (top, *below), layout = flat_path(column.keys).split("/"), column.layout
    kind = "string" if layout.is_variable else layout.dtype.name
    if column.lossy or (is_frame_shape(layout.shape) and is_image(layout.dtype, layout.shape)):
        # An MP4 would show the padding of an odd side, and players differ on grey ones.
        is_plain = layout.shape[2:] == (3,) and not (layout.shape[0] % 2 or layout.shape[1] % 2)
        kind = (
            "video"
            if column.lossy and isinstance(column.lossy.options, Video) and is_plain
            else "image"
        )
    if layout.dtype.kind == "c" or len(layout.shape) > _MOST_AXES:
        raise FormatError(
            f"LeRobot cannot hold {column.label}: {layout.dtype} of shape {layout.shape}."
        )
    if column.encoding == "json":
        return Feature(INFOS_AS_TEXT, INFOS_AS_TEXT, column, kind)
    if top == "obs" and not below:
        below = ["image" if kind in ("video", "image") else "state"]
    return Feature(
        ".".join([_TOP_NAMES.get(top, top), *below]), flat_path(column.keys), column, kind
    )


def _is_regular(export: Export, fps: float) -> bool:
    """Whether the table's `timestamp` is the one that would be written."""
    dtype = time_dtype(export, fps)
    for episode in scanning.Listing(export.store, ids=export.listed["id"]):
        for start, stop in episode.block_bounds():
            own = episode.read(start, stop, ["timestamp"])["timestamp"]
            if own.dtype != dtype or not np.array_equal(
                own, (np.arange(start, stop) / fps).astype(dtype)
            ):
                return False
    return True


def _png(frame: Array) -> bytes:
    pixels = frame if frame.shape[2:] == (3,) else frame.reshape(frame.shape[:2])
    _extras.require("PIL.Image", "images").fromarray(pixels).save(
        file := io.BytesIO(), "PNG", compress_level=1
    )
    return file.getvalue()
