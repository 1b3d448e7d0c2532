"""A store with all that 1.1 added, made by `python -m tests.format1.features FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np

import diskreplay as dr

CODECS = {"obs/video": dr.Video(keyframe_every=3), "obs/photo": dr.Jpeg()}
LENGTH = 5
GOALS = dr.Transitions(goals={"goal": dr.Goals("obs", future=0.5, random=0.5)})
BALANCED = dr.Weighted("meta/task", {"lift": 1, "push": 3})


def level(episode, t):
    """What every part of that observation shows."""
    return 40 * episode + 7 * t + 20


def _obs(episode, t):
    frame = np.full((15, 16, 3), level(episode, t), np.uint8)
    return {"video": frame, "photo": frame[..., 0], "level": level(episode, t)}


def _record(store, episodes):
    """Side by side, each on a stream of its own, with a commit in the middle."""
    for stream, number in enumerate(episodes):
        store.begin_episode({"number": number}, stream)
    for t in range(LENGTH):
        for stream, number in enumerate(episodes):
            step = {"obs": _obs(number, t), "next_obs": _obs(number, t + 1), "rewards": 0}
            store.add_step(step | {"blob": b"\0" * t, "terminateds": t == LENGTH - 1}, stream)
        if t == 1:
            store.flush()


def limiter_of(store):
    return dr.RateLimiter(store, samples_per_step=2, min_steps=1, slack=8)


def write_store(location):
    """Episode 2 follows 0 on its stream, and 3 follows 1. The first step of 0 is evicted."""

    def doubled(own):
        return 2 * np.append(own["obs"]["level"], own["next_obs"]["level"][-1])

    with dr.open(location, "a", capacity=4 * LENGTH - 1, codecs=CODECS, flush_every=None) as store:
        limiter = limiter_of(store)
        _record(store, [0, 1])
        _record(store, [2, 3])
        store.tag("recorded")
        store.add_column("rewards", lambda own: own["obs"]["level"], replace=True)
        store.add_column("obs/doubled", doubled)
        listed = store.episodes()
        tasks = [{"task": ("lift", "push")[meta["number"] % 2]} for meta in listed["meta"]]
        store.update_meta(listed["id"], tasks)
        store.update_attrs({"fps": 30})
        limiter.wait_to_sample(4, timeout=0)
        store.tag("curated")
        store.add_column("mistake", lambda own: own["rewards"])
        store.update_meta(listed["id"], {"task": "mistake"})
        store.restore("curated")
        with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
            sampler.flush()
            sampler.update_priorities(sampler.ids(), sampler.get(sampler.ids())["rewards"])


def write(folder):
    write_store(folder / "store")
    dr.gc(folder / "store", grace=0)
    with dr.open(folder / "store") as store:
        sampler = dr.Sampler(store, GOALS, BALANCED, seed=1)
        sampler.sample(3)
        state, batch = sampler.state_dict(), sampler.sample(20)
        saved = {"state": state, "ids": batch["ids"], "goals": batch["goal"]["level"]}
        (folder / "sampler.json").write_text(json.dumps(saved, default=np.ndarray.tolist))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
