"""public_api.txt is a promise: its lines may gain optional arguments, and more may be added."""

import pytest

import diskreplay as dr
from reference import page, surface
from tests import cli
from tests.helpers import ROOT, episode, extra

PINNED = (ROOT / "tests/public_api.txt").read_text().splitlines()
MODULES = [*surface.LIGHT, *(pytest.param(n, marks=pytest.mark.heavy) for n in surface.HEAVY)]


def pinned(prefix):
    return [line.removeprefix(prefix) for line in PINNED if line.startswith(prefix)]


@pytest.mark.filterwarnings("ignore")  # Those of other packages' imports.
@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_pinned_and_as_in_the_reference(module):
    extra(module)
    entries = list(surface.entries(module))
    assert sorted(each.name + each.rest for each in entries) == pinned(f"{module}:")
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
