"""An online loop with priorities, which is sent SIGTERM at a random moment and resumed.

Run as `python -m tests.preemption PATH ROUNDS`. Step n has obs n, and its priority is a number that
rises with each update, so a reader can tell what must be there.
"""

import mmap
import os
import random
import signal
import sys
import time
import traceback

import numpy as np

import diskreplay as dr

CAPACITY = 3000
SELECTOR = dr.Prioritized(name="run")
# Shared with the children: the steps whose add has returned, the value of the last update that
# has, and the ids of the last two updates.
memory = np.frombuffer(mmap.mmap(-1, 8 * 34), np.int64)
returned, updated_ids = memory[:2], memory[2:].reshape(2, 16)


def train(path):
    store = dr.open(path, "a", capacity=CAPACITY, flush_every=0.05, flush_on=[signal.SIGTERM])
    sampler = dr.Sampler(store, selector=SELECTOR)
    while True:
        step = returned[0]
        store.add_step({"obs": step, "next_obs": step + 1, "terminateds": step % 50 == 49})
        returned[0] = step + 1
        batch = sampler.sample(16)
        assert (batch["next_obs"] == batch["obs"] + 1).all()
        value = returned[1] + 1
        updated_ids[value % 2] = batch["ids"]
        sampler.update_priorities(batch["ids"], np.full(16, value))
        returned[1] = value


def check(path):
    """Returns whether the signal came so late in an add that its step is stored too."""
    with dr.open(path) as store:
        sampler = dr.Sampler(store, dr.Windows(1))
        steps = sampler.get(sampler.ids())["obs"].ravel()
        saved = dr.saved_priorities(store).get("run")
    stop = int(steps[-1]) + 1
    assert stop - returned[0] in (0, 1)
    assert steps.tolist() == list(range(max(stop - CAPACITY, 0), stop))
    if value := returned[1]:
        found = saved["priorities"][np.isin(saved["ids"], updated_ids[value % 2])]
        assert len(found)
        assert set(found) <= {value, value + 1}
    has_one_more, returned[0] = stop > returned[0], stop
    return has_one_more


def main(path, rounds):
    chance, late = random.Random(0), 0
    for _ in range(rounds):
        before = returned[0]
        if not (child := os.fork()):
            try:
                train(path)
            finally:
                traceback.print_exc()
                os._exit(1)
        while returned[0] == before:
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.15))
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        late += check(path)
    assert dr.verify(path)["ok"]
    print(returned[0], late)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
