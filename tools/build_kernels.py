"""The build hook that compiles the kernels. Where that fails, their NumPy twins will run.

With `DISKREPLAY_KERNELS=compiled`, the build fails instead.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

_MODULES = ("diskreplay.kernels.compiled", "diskreplay.store.signal_relay")


class KernelsHook(BuildHookInterface):  # type: ignore[misc]
    """Puts the extensions into a wheel; or beside their sources, for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile, in a temporary folder."""
        self._folder = tempfile.mkdtemp()
        for module in _MODULES:
            name = _compile(module, self._folder)
            built, in_place = Path(self._folder, name), Path(self.root, name)
            if version == "editable":
                in_place.unlink(missing_ok=True)  # A running program may have the stale one open.
                if built.exists():
                    shutil.copy(built, in_place)
            elif built.exists():
                build_data["force_include"][str(built)] = name
                build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the temporary folder."""
        shutil.rmtree(self._folder)


def _compile(module: str, folder: str) -> str:
    """Returns the name that the extension has in `folder`, if it could be built."""
    extension = Extension(
        module,
        [module.replace(".", "/") + ".pyx"],
        include_dirs=[np.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),  # Also the C API of NumPy 1.26.
        ],
        # Integers wrap, and floats round, as they do in NumPy.
        extra_compile_args=["-O3", "-fwrapv", "-ffp-contract=off"],
    )
    (extension,) = cythonize([extension], build_dir=folder)
    # For an optional extension, a compiler that fails, or is missing, gives only a warning.
    extension.optional = os.environ.get("DISKREPLAY_KERNELS") != "compiled"
    distribution = Distribution({"ext_modules": [extension]})
    command = distribution.get_command_obj("build_ext")
    command.build_lib = command.build_temp = folder
    distribution.run_command("build_ext")
    return str(command.get_ext_filename(module))
