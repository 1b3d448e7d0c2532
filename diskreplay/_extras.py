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
