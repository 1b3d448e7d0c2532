"""Optional packages, imported when they are first needed."""

import importlib
from typing import Any

from diskreplay.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import and return `module`, or raise an error that names the pip extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). Install it with pip install "
            f'"diskreplay[{extra}]".'
        ) from error
    except ImportError as error:
        raise MissingExtraError(
            f"{module} is installed, but cannot be imported: {str(error).rstrip('.')}. If it lacks "
            f'a package, or has one in an unsuitable version, pip install "diskreplay[{extra}]".'
        ) from error


class _LazyModule:
    """A stand-in for an optional module, which imports it when an attribute is first used."""

    def __init__(self, module: str, extra: str) -> None:
        self._module, self._extra = module, extra

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's contents must import nothing.
            raise AttributeError(name)
        return getattr(require(self._module, self._extra), name)


pyarrow = _LazyModule("pyarrow", "parquet")
compute = _LazyModule("pyarrow.compute", "parquet")


def require_zarr_3() -> None:
    """Raise if another package has downgraded Zarr to version 2, which cannot read our files."""
    version = importlib.import_module("zarr").__version__
    if int(version.partition(".")[0]) < 3:
        raise MissingExtraError(
            f'This needs Zarr 3, and {version} is installed. Run pip install "zarr>=3.1.5", in '
            "another environment if a package here needs Zarr 2."
        )
