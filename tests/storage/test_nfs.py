"""Two Linux NFS clients of one Linux server, in an emulated guest that is some 25 times slower."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, unavailable

# One guest at a time.
pytestmark = [pytest.mark.xdist_group("nfs"), pytest.mark.parametrize("version", ["3", "4.2"])]


def in_guest(version, seconds, *runs):
    """The results of these functions of `nfs_guest.py`, from one boot."""
    # With small inodes, file times are whole seconds, so that most changes share a tick.
    settings = {"NFS_MKFS": "-I 128", "PYTHONPATH": f"{ROOT}:{ROOT / 'tools'}"}
    settings["NFS_TIMEOUT"] = str(seconds)  # Before pytest's, which would leave the guest running.
    command = [ROOT / "tools/servers/nfs.sh", version, sys.executable, "-m", "tests.nfs_guest"]
    done = subprocess.run(
        [*command, *runs], cwd=ROOT, env=os.environ | settings, stdout=subprocess.PIPE, text=True
    )
    print(done.stdout)
    if done.returncode == 126:
        unavailable("The NFS guest needs x86-64 Debian")
    assert done.returncode == 0
    lines = [line.partition("outcome ")[2] for line in done.stdout.splitlines()]
    outcomes = [json.loads(line) for line in lines if line]
    for each in outcomes:
        assert "error" not in each, f"{each['run']}: {each['error']}"
    return [each["result"] for each in outcomes]


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_no_view_is_stale_and_killed_writers_lose_nothing(version):
    control = ["listings_without_the_remedy"] if version == "3" else []
    listings, kills, *failed = in_guest(version, 1000, "listings", "few_kills", *control)
    assert listings["checks"] == 9
    assert kills["stored episodes"] >= kills["flushed episodes"] >= kills["kills"]
    assert all(failed), "The guest does not show the fault that these checks are for."


@pytest.mark.soak
def test_many_kills_and_a_restart_of_the_server(version):
    kills, restart, _ = in_guest(version, 3400, "many_kills", "restart", "crowded")
    assert kills["flushed episodes"] >= kills["kills"]
    assert kills["batches read"] > 0
    assert restart["restarted meanwhile"]


@pytest.mark.soak
def test_faults_at_system_calls_and_random_damage(version):
    injected, damaged = in_guest(version, 3400, "injected", "damaged")
    assert injected["errors"] > 40
    assert damaged.keys() == {"errors", "right data"}
