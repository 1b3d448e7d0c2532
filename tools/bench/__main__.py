"""`make bench`: cached batches of 256 cheetah transitions, beside cpprb in RAM."""

import tempfile
from pathlib import Path

import cpprb
import numpy as np

import diskreplay as dr
from bench import workloads
from bench.timing import race


def main() -> None:
    """Print our time over cpprb's."""
    data = workloads.load("cheetah", workloads.FULL_SIZE["cheetah"])
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    columns["next_obs"] = workloads.next_obs(data)
    spec = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    plain = cpprb.ReplayBuffer(len(data["obs"]), spec)
    ranked = cpprb.PrioritizedReplayBuffer(len(data["obs"]), spec)
    plain.add(**columns)
    ranked.add(**columns)
    errors = np.random.default_rng(0).random(256)
    with tempfile.TemporaryDirectory(dir=workloads.CACHE) as folder:
        workloads.write(data, Path(folder))
        with dr.open(folder) as store:
            uniform, prioritized = dr.Sampler(store), dr.Sampler(store, selector=dr.Prioritized())
            ours, theirs = uniform.get(uniform.ids()), plain.get_all_transitions()
            for name in columns:
                np.testing.assert_array_equal(ours[name].ravel(), theirs[name].ravel())
            races = {
                "uniform": {
                    "ours": lambda: uniform.sample(256),
                    "cpprb": lambda: plain.sample(256),
                },
                "prioritized, with update": {
                    "ours": lambda: prioritized.update_priorities(
                        prioritized.sample(256)["ids"], errors
                    ),
                    "cpprb": lambda: ranked.update_priorities(
                        ranked.sample(256)["indexes"], errors
                    ),
                },
            }
            for work, contenders in races.items():
                mine, peer = race(contenders).values()
                print(f"{work}: {mine * 1e6:.0f} us, {mine / peer:.2f} of cpprb's time")


main()
