"""The runs of `python -m faults`, short and at full length, on a local disk and on GlusterFS."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from faults import changes, damage, hosts, injection, kills, rules
from tests.helpers import ROOT, unavailable

each_scenario = pytest.mark.parametrize(
    "scenario", [injection.SCENARIO, changes.SCENARIO], ids=["adding", "changing"]
)


@pytest.mark.heavy
@each_scenario
def test_faults_at_some_system_calls(tmp_path, scenario):
    assert injection.run(tmp_path, scenario, every=97)["errors"] > 25


def test_killed_changes(location):
    assert changes.run_kills(location, 8)["changes"] >= 8


@pytest.mark.soak
def test_many_killed_changes(path):
    print(counts := changes.run_kills(str(path), 500))
    assert counts["changes"] >= 500


def test_killed_writers(location):
    counts = kills.run([location], 12)
    assert counts["stored episodes"] >= counts["flushed episodes"] > 12
    assert counts["batches read"] > 0


def test_random_damage(tmp_path):
    assert damage.run(tmp_path, 100).keys() == {"errors", "right data"}


def test_the_source_has_each_guard_that_is_to_be_removed():
    assert rules.misplaced() == []


@pytest.mark.soak
@each_scenario
def test_faults_at_every_system_call(tmp_path, scenario):
    print(counts := injection.run(tmp_path, scenario))
    assert counts["errors"] > 2000


@pytest.mark.soak
def test_a_thousand_killed_writers(path):
    print(counts := kills.run([str(path)], 1000))
    assert counts["stored episodes"] >= counts["flushed episodes"] > 1000


@pytest.mark.soak
def test_much_random_damage(tmp_path):
    print(counts := damage.run(tmp_path, 10_000))
    assert counts.keys() == {"errors", "right data"}


@pytest.mark.soak
def test_each_protocol_test_fails_without_its_rule():
    assert rules.run()["guards"] > 20


@pytest.fixture(scope="module")
def mounts():
    if not shutil.which("glusterfsd") or os.geteuid() != 0:
        unavailable("GlusterFS needs root, and `make test-all` to install it")
    script, folder = ROOT / "tools/servers/sharedfs.sh", tempfile.mkdtemp()
    like_nfs = os.environ | {"NEG_TIMEOUT": "3", "STALE_FDS": "1"}
    subprocess.run([script, "start", folder], env=like_nfs, check=True)
    yield Path(folder) / "a", Path(folder) / "b"
    subprocess.run([script, "stop", folder], check=True)
    shutil.rmtree(folder)


@pytest.mark.heavy
@pytest.mark.xdist_group("gluster")
@pytest.mark.timeout(1200)
class TestOnANetworkFileSystem:
    def test_killed_writers(self, mounts):
        counts = kills.run([str(mount / "kills") for mount in mounts], 30)
        assert counts["flushed episodes"] > 30

    @pytest.mark.soak
    def test_faults_at_some_system_calls(self, mounts):
        assert injection.run(mounts[0], injection.SCENARIO, every=101)["errors"] > 15

    def test_random_damage(self, mounts):
        assert damage.run(mounts[0], 50).keys() == {"errors", "right data"}

    def test_no_view_is_stale(self, mounts):
        assert hosts.run(*(mount / "hosts" for mount in mounts))["checks"] == 9
