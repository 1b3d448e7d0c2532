"""What pyproject.toml asks pip to install."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def requirements(extra, python):
    """Those of an extra on this version of Python, with those of the extras that it names."""
    for requirement in map(Requirement, EXTRAS[extra]):
        if requirement.name == "diskreplay":
            for named in requirement.extras:
                yield from requirements(named, python)
        elif not requirement.marker or requirement.marker.evaluate({"python_version": python}):
            yield requirement


@pytest.mark.parametrize("extra", ["parquet", "all", "ray", "rllib"])
def test_an_extra_that_brings_pyarrow_brings_one_that_imports_beside_numpy_1(extra):
    for python, has_numpy_1 in [("3.11", True), ("3.12", True), ("3.13", False)]:
        bounds = [each.specifier for each in requirements(extra, python) if each.name == "pyarrow"]
        assert any("26.0.0" not in bound for bound in bounds) == has_numpy_1
