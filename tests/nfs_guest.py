"""The side of `test_nfs.py` that runs in the guest: makes the runs named, and prints each result.

It does without pytest, which would take longer to start there than these take.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import diskreplay as dr
from faults import damage, hosts, injection, kills
from faults.episodes import WrongDataError


def listings(here, there):
    return hosts.run(here, there)


def listings_without_the_remedy(here, there):
    failed = []
    for check in (hosts.flushes, hosts.deletions, hosts.floors, hosts.priorities):
        try:
            with mock.patch("os.posix_fadvise"):
                check(here / check.__name__, there / check.__name__)
        except (WrongDataError, dr.DiskReplayError):
            failed.append(check.__name__)
    return failed


def crowded(here, there):
    hosts.crowded_listings(here, there, 300)


def few_kills(here, there):
    return kills.run([str(here), str(there)], 4)


def many_kills(here, there):
    return kills.run([str(here), str(there)], 100, seed=1)


def restart(here, there):
    script = "sleep 15; nfs-server stop; sleep 5; nfs-server start"
    with subprocess.Popen(["/bin/sh", "-ec", script]) as server:
        counts = kills.run([str(here), str(there)], 30, seed=2)
        return counts | {"restarted meanwhile": server.poll() == 0}


def injected(here, there):
    return injection.run(here, injection.SCENARIO, every=47)


def damaged(here, there):
    return damage.run(here, 100)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        folders, started = [Path(os.environ[f"SHARED_{m}"], name) for m in "AB"], time.monotonic()
        folders[0].mkdir()
        try:
            outcome = {"result": globals()[name](*folders)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        seconds = round(time.monotonic() - started)
        print("outcome", json.dumps({"run": name, "seconds": seconds, **outcome}), flush=True)
