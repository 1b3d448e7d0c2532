"""The peak memory of work in another process."""

import json
import os
import subprocess
import sys

from tests.helpers import ROOT

_MEASURED = """
import json, resource, sys, time
import diskreplay as dr
from diskreplay import offline
from diskreplay_cli.main import main

arguments, started = sys.argv[1:], time.process_time()
try:
    if arguments[0] == "helpers":
        with dr.open(arguments[1]) as store:
            offline.split_episodes(store)
            ids = offline.select_episodes(store, min_length=1)
            offline.column_stats(store, episodes=ids, quantiles=json.loads(arguments[2]))
    else:
        main(arguments)
finally:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":  # There, ru_maxrss starts at the size of the parent.
        peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    print(json.dumps([peak, time.process_time() - started]), file=sys.stderr)
"""
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tools'}"}


def measured(*arguments, status=0):
    """A command's peak resident bytes, its CPU seconds, and its standard error."""
    ended = subprocess.run(
        [sys.executable, "-c", _MEASURED, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
    )
    assert ended.returncode == status, ended.stderr
    *errors, last = ended.stderr.splitlines()
    return *json.loads(last), "\n".join(errors)
