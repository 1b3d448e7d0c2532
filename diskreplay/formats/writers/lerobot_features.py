"""A table's columns as LeRobot's features: their names, their stored form and their statistics."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util import extras
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats.flattening import INFOS_AS_TEXT, flat_path
from diskreplay.formats.readers.lerobot import PLACES, feature_name, is_annotation
from diskreplay.formats.writers.mp4 import timestamps
from diskreplay.formats.writers.pieces import Export, Leaves, refuse_names
from diskreplay.offline import scanning
from diskreplay.offline.images import is_image
from diskreplay.offline.statistics import RunningStats
from diskreplay.segment.column import Column
from diskreplay.segment.frames.codec import is_frame_shape
from diskreplay.segment.frames.options import Video
from diskreplay.segment.paths import shown_path

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# As in LeRobot, the statistics of images go by a sample of frames, and of each side's pixels.
_FRAMES_OF_A_DATASET, _FEWEST_OF_AN_EPISODE, _PIXELS = 5000, 3, 64
_MOST_AXES = 5
# Up to this frame, float32 rounds a time by at most a quarter of the time between frames.
_MOST_FRAMES = 1 << 21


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

    @property
    def is_channels_first(self) -> bool:
        """Whether the table's frames are (channels, height, width), unlike an image file."""
        return self.is_visual and not is_frame_shape(self.column.layout.shape)

    def frames(self, rows: Array) -> Array:
        """Its decoded frames, as uint8 of shape (frames, height, width, channels)."""
        if rows.dtype.kind == "f" and not ((rows >= 0) & (rows <= 1)).all():
            raise FormatError(
                f"{self.column.label} has floats outside 0 to 1, so it is no camera for LeRobot. "
                "Store it as uint8, with add_column(..., replace=True)."
            )
        if rows.dtype != np.uint8:
            levels = rows * 255 if rows.dtype.kind == "f" else rows / 256
            rows = np.minimum(np.round(levels), 255).astype(np.uint8)
        frames = rows.reshape(*rows.shape[:3], -1)
        return np.moveaxis(frames, 1, -1) if self.is_channels_first else frames

    def stored(self, rows: Array) -> Array:
        """Its rows for the Parquet file. An image is a file."""
        if self.kind != "image" or self.takes_packets:
            return rows
        return objects(parallel.mapped(_png, list(self.frames(rows))), len(rows))


def of(export: Export, fps: float) -> list[Feature]:
    """A feature for each column."""
    columns, modality = export.schema.columns, export.attrs.get("modality", {})
    found = [_feature(column, modality) for column in columns.values()]
    for each in (f for f in found if f.is_visual and f.column.layout.dtype != np.uint8):
        export.note(f"LeRobot's cameras have 8 bits, so {each.column.label} was rounded to those.")
    if "truncateds" in columns and "terminateds" not in columns:
        done = _feature(columns["truncateds"], modality)
        found.append(done._replace(name="next.done", path="terminateds"))
    if export.listed["length"].max() > _MOST_FRAMES and any(f.kind == "video" for f in found):
        raise FormatError(
            f"LeRobot cannot find the frames of an episode of over {_MOST_FRAMES:,} steps. Choose "
            "the others with episodes= or --episodes."
        )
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


def declared(features: list[Feature], export: Export, fps: float) -> dict[str, Any]:
    """As `info.json` lists them."""
    names = export.store.attrs.get("names")
    found = {}
    for each in features:
        shape = list(each.column.layout.shape)
        own = names.get(shown_path(each.column.keys)) if isinstance(names, Mapping) else None
        about = found[each.name] = {"dtype": each.kind, "shape": shape or [1], "names": own}
        if each.is_visual:
            shape = [*shape[1:], shape[0]] if each.is_channels_first else shape
            about |= {"shape": [*shape, 1][:3], "names": ["height", "width", "channels"]}
        if each.kind == "video":
            video = dict(zip(("height", "width", "channels"), shape, strict=True))
            video |= {"codec": "h264", "pix_fmt": "yuv420p", "is_depth_map": False, "fps": fps}  # type: ignore[dict-item]
            about["info"] = {f"video.{key}": value for key, value in video.items()} | {
                "has_audio": False
            }
    dtypes = {"timestamp": "float32"} | dict.fromkeys(PLACES, "int64")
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
    pyarrow = extras.require("pyarrow", "parquet")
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


def sampled_pixels(
    episode: scanning.StoredEpisode, features: list[Feature], total_steps: int
) -> Iterator[Leaves]:
    """Some pixels of some of an episode's frames, from 0 to 1."""
    count = max(len(episode) * _FRAMES_OF_A_DATASET // total_steps, _FEWEST_OF_AN_EPISODE)
    parts = {part.keys: part for part in episode.parts()}
    for camera in (each for each in features if each.is_visual):
        for row in np.unique(np.linspace(0, len(episode) - 1, count, dtype=int)).tolist():
            frames = camera.frames(episode.read_part(row, row + 1, parts[camera.column.keys]))
            stride = max(max(frames.shape) // _PIXELS, 1)
            yield {camera.name: frames[:, ::stride, ::stride].astype(np.float32) / 255}


def stats(running: Mapping[str, RunningStats], features: list[Feature], steps: int) -> Any:
    """What LeRobot's policies normalise by. Images have their channels first."""
    found, cameras = {}, {each.name for each in features if each.is_visual}
    for name, feature_stats in running.items():
        result = feature_stats.result(list(_QUANTILES.values()))
        values = {key: getattr(result, key) for key in ("min", "max", "mean", "std")}
        values |= dict(zip(_QUANTILES, result.quantiles, strict=True))
        shape = (-1, 1, 1) if name in cameras else (-1,)
        found[name] = {k: v.reshape(shape).tolist() for k, v in values.items()} | {"count": [steps]}
    return found


def _feature(column: Column, modality: Mapping[str, Any]) -> Feature:
    path, layout = flat_path(column.keys), column.layout
    kind = "string" if layout.is_variable else layout.dtype.name
    is_frame = is_frame_shape(layout.shape) or layout.shape[:-2] in ((1,), (3,))
    # Other dtypes may as well be grids or depths, so their name and their channels must tell.
    is_deep = layout.dtype.kind == "f" or layout.dtype == np.uint16
    is_rgb = len(layout.shape) == 3 and 3 in layout.shape[::2] and path.startswith("obs/image")
    if column.lossy or (is_frame and is_image(layout.dtype, layout.shape)) or (is_deep and is_rgb):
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
    name = feature_name(path)
    if name == "observation":
        name += ".image" if kind in ("video", "image") else ".state"
    is_index = is_annotation(name, modality)
    if is_index and layout.dtype.kind in "iu":
        raise FormatError(
            f"{column.label} indexes tasks whose texts the table lacks, so GR00T would get other "
            "instructions. Import its dataset again, which keeps the texts."
        )
    kind = "int64" if is_index and kind == "string" else kind
    return Feature(name, path, column, kind)


def _is_regular(export: Export, fps: float) -> bool:
    """Whether the table's `timestamp` is the one that would be written, but for its rounding."""
    for episode in scanning.Listing(export.store, ids=export.listed["id"]):
        for start, stop in episode.block_bounds():
            own = episode.read(start, stop, ["timestamp"])["timestamp"]
            written = timestamps(np.arange(start, stop), fps)
            if (own.dtype, own.shape) != (written.dtype, written.shape) or not np.allclose(
                own, written, rtol=2**-23, atol=0
            ):
                return False
    return True


def _png(frame: Array) -> bytes:
    pixels = frame if frame.shape[2] == 3 else frame[..., 0]
    extras.require("PIL.Image", "images").fromarray(pixels).save(
        file := io.BytesIO(), "PNG", compress_level=1
    )
    return file.getvalue()
