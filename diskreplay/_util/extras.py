"""Optional packages, imported when they are first needed."""

import importlib
from typing import Any

from diskreplay.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """The module, or an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). Install it with pip install "
            f'"diskreplay[{extra}]".'
        ) from error


class _OnFirstUse:
    """Stands for a module of an extra, in code that uses it throughout."""

    def __init__(self, module: str, extra: str) -> None:
        self._module, self._extra = module, extra

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's contents must import nothing.
            raise AttributeError(name)
        return getattr(require(self._module, self._extra), name)


pyarrow = _OnFirstUse("pyarrow", "parquet")
compute = _OnFirstUse("pyarrow.compute", "parquet")


def require_zarr_3() -> None:
    """Raise if another package has put Zarr 2 in its place, to which sound files look damaged."""
    version = importlib.import_module("zarr").__version__
    if int(version.partition(".")[0]) < 3:
        raise MissingExtraError(
            f'This needs Zarr 3, and {version} is installed. Run pip install "zarr>=3.1.5", in '
            "another environment if a package here needs Zarr 2."
        )
