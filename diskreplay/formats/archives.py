"""A ZIP of a dataset's folder, which is unpacked to be read."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from diskreplay._util.validation import size_text
from diskreplay.errors import FormatError
from diskreplay.formats.files import ZARR_ROOTS, is_zip, open_zip

# What is not read from within an archive, as text, `.npy` and a Zarr at its root are.
NEEDS_A_FOLDER = re.compile(
    r"\.(npz|h5|hdf5|parquet|arrow|msgpack)$|\.tfrecord|\.array_record|\$store\$|/\.zgroup$|/zarr\.json$|(^|/)floor/"
)


@contextlib.contextmanager
def unpacked(source: Path) -> Iterator[Path]:
    """The source itself; or, if it is such a ZIP, what it holds, in a temporary folder."""
    with contextlib.ExitStack() as stack:
        if source.is_file() and is_zip(source):
            with open_zip(source) as archive:
                names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
                if set(ZARR_ROOTS).isdisjoint(names) and any(map(NEEDS_A_FOLDER.search, names)):
                    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="diskreplay-"))
                    _check_room(source, sum(each.file_size for each in archive.infolist()), folder)
                    archive.extractall(folder, names)
                    source = _innermost(Path(folder))
        yield source


def _check_room(source: Path, size: int, folder: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise FormatError(
            f"{source} unpacks to {size_text(size)}, and the folder for temporary files has "
            f"{size_text(free)} free. Unpack it yourself, or set TMPDIR."
        )


def _innermost(path: Path) -> Path:
    """Archives often wrap what they hold in folders."""
    inside = list(path.iterdir()) if path.is_dir() else []
    inside = [each for each in inside if each.name != ".DS_Store"]
    return _innermost(inside[0]) if len(inside) == 1 else path
