"""Short, seeded versions of `python -m faults`, on a local disk and on GlusterFS."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import diskreplay as dr
from faults import damage, injection, kills, rules
from faults.episodes import check_batch, check_store, episode
from tests.helpers import ROOT, unavailable


def test_faults_at_some_system_calls(tmp_path):
    assert injection.run(tmp_path, every=41)["errors"] > 40


def test_killed_writers(location):
    counts = kills.run([location], 25)
    assert counts["stored episodes"] >= counts["flushed episodes"] > 25
    assert counts["batches read"] > 0


def test_random_damage(tmp_path):
    assert damage.run(tmp_path, 100).keys() == {"errors", "right data"}


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_faults_at_many_system_calls(tmp_path):
    assert injection.run(tmp_path, every=7)["errors"] > 300


@pytest.mark.heavy
@pytest.mark.timeout(1200)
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
        counts = kills.run([str(mount / "kills") for mount in mounts], 60)
        assert counts["flushed episodes"] > 60

    def test_faults_at_some_system_calls(self, mounts):
        assert injection.run(mounts[0], every=101)["errors"] > 15

    def test_random_damage(self, mounts):
        assert damage.run(mounts[0], 50).keys() == {"errors", "right data"}

    def test_a_flush_is_seen_at_once_by_a_host_that_has_just_missed_the_store(self, mounts):
        here, there = (mount / "new/store" for mount in mounts)
        with pytest.raises(dr.StoreNotFoundError):
            dr.open(there)
        with dr.open(here, "a") as store, dr.open(there) as reader:
            for number in range(20):
                store.add_episode(episode(number))
                store.flush()
                reader.refresh()
                check_store(reader, range(number + 1))

    def test_a_reader_follows_rows_whose_open_files_another_host_deleted(self, mounts):
        here, there = (mount / "moved" for mount in mounts)
        with dr.open(here, "a") as store:
            for number in range(5):
                store.add_episode(episode(number))
                store.flush()
        with dr.open(there, cache=0) as reader:
            sampler = dr.Sampler(reader)
            check_batch(sampler.sample(99))
            dr.compact(here)
            dr.gc(here, grace=0)
            check_batch(sampler.sample(99))
