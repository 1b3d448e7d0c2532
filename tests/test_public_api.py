"""public_api.txt pins the names, flags and keys that the manual's guides and examples show.

Its lines may gain optional arguments, and more may be added. Any other name can change, and the
generated reference only has to follow.
"""

import re

import pytest

import diskreplay as dr
from reference import page, surface
from tests import cli
from tests.helpers import ROOT, episode, extra

PINNED = (ROOT / "tests/public_api.txt").read_text().splitlines()
MODULES = [*surface.LIGHT, *(pytest.param(n, marks=pytest.mark.heavy) for n in surface.HEAVY)]


def words_in_the_manuals_code():
    pages = {ROOT / "README.md", *(ROOT / "docs").glob("*.md")}
    pages -= {ROOT / "docs/api.md", ROOT / "docs/architecture.md"}
    texts = (page.read_text() for page in pages)
    code = [span for text in texts for _, span in re.findall(r"(`+)(.+?)\1", text, re.DOTALL)]
    code += [example.read_text() for example in (ROOT / "docs/examples").glob("*.py")]
    return set(re.findall(r"\w+", " ".join(code)))


def shown(entries):
    """The entries whose names the manual has in its code."""
    words = words_in_the_manuals_code()
    return sorted(
        entry.name + entry.rest
        for entry in entries
        if entry.name.rpartition(".")[2] in words or entry.name.endswith("__")
    )


def pinned(prefix):
    return [line.removeprefix(prefix) for line in PINNED if line.startswith(prefix)]


@pytest.mark.filterwarnings("ignore")  # Those of other packages' imports.
@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_pinned_and_as_in_the_reference(module):
    extra(module)
    assert shown(surface.entries(module)) == pinned(f"{module}:")
    assert page.module_section(module) in (ROOT / "docs/api.md").read_text(), "python -m reference"


def test_commands_and_flags_are_as_pinned_and_as_in_the_reference():
    found = [
        f"{name} {'; '.join(map(surface.usage, command.params))}"
        for name, command in surface.commands()
    ]
    assert found == pinned("command:")
    assert page.command_section() in (ROOT / "docs/api.md").read_text(), "python -m reference"


def test_returned_keys_are_as_pinned(store, path, tmp_path):
    store.add_episode(episode([0, 1, 2], actions=[0, 1]))
    store.flush()
    sampler = dr.Sampler(store, selector=dr.Prioritized())
    info = cli.facts("info", path)
    results = {
        "Store.episodes": store.episodes(),
        "Store.stats": store.stats(),
        "Sampler.stats": sampler.stats(),
        "Transitions": sampler.sample(1),
        "Windows": dr.Sampler(store, dr.Windows(2, returns_to_go=True)).sample(1),
        "info table": info["tables"]["default"],
        "info column": info["tables"]["default"]["columns"]["obs"],
        "export": cli.facts("export", path, tmp_path / "a.npz"),
        "import": cli.facts("import", tmp_path / "a.npz", tmp_path / "copy"),
        "estimate": cli.facts("estimate", path, "--capacity", 9),
        "show": cli.facts("show", path, 0),
        "copy": cli.facts("copy", path, tmp_path / "twin"),
        "label": cli.facts("label", path, 0, "--set=a=1"),
        "restore": cli.facts("tag", path, "a") and cli.facts("restore", path, "a"),
        "delete": cli.facts("delete", path, 0, "--dry-run"),
    }
    for command in ("info", "episodes", "report", "verify", "repair", "compact", "gc", "tag"):
        results[command] = cli.facts(command, path)
    assert sorted(f"{n}: {' '.join(sorted(keys))}" for n, keys in results.items()) == pinned(
        "keys:"
    )
