"""The build hook that compiles the kernels. Where that fails, their NumPy twins will run."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

_MODULE = "diskreplay.kernels.compiled"


class KernelsHook(BuildHookInterface):  # type: ignore[misc]
    """Puts the extension into a wheel; or beside its source, for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile, in a temporary folder."""
        self._folder = folder = tempfile.mkdtemp()
        extension = Extension(
            _MODULE,
            [_MODULE.replace(".", "/") + ".pyx"],
            include_dirs=[np.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
            # Integers wrap, and floats round, as they do in NumPy.
            extra_compile_args=["-O3", "-fwrapv", "-ffp-contract=off"],
        )
        (extension,) = cythonize([extension], build_dir=folder)
        extension.optional = True  # A compiler that fails, or is missing, gives only a warning.
        distribution = Distribution({"ext_modules": [extension]})
        command = distribution.get_command_obj("build_ext")
        command.build_lib = command.build_temp = folder
        distribution.run_command("build_ext")

        name = command.get_ext_filename(_MODULE)
        built, in_place = Path(folder, name), Path(self.root, name)
        if version == "editable":
            in_place.unlink(missing_ok=True)  # It is stale, and a running program may have it open.
            if built.exists():
                shutil.copy(built, in_place)
        elif built.exists():
            build_data["force_include"][str(built)] = name
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the temporary folder."""
        shutil.rmtree(self._folder)
