"""How the stores here were made: `python -m tests.format1.write FOLDER`."""

import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import diskreplay as dr
from diskreplay import rllib
from tests.format1 import contents


def write(folder):
    with (
        mock.patch("diskreplay.write.upkeep.COMMITS_PER_TURN", 1000),
        mock.patch("diskreplay.write.compaction._MOST_MERGED", 1),
        mock.patch("diskreplay.storage.paging.PAGE_SEGMENTS", 2),
        mock.patch("diskreplay.storage.garbage_collection.INDEXES_KEPT", 1),
    ):
        _items(folder)
        _episodes(folder)
        _other_buffers(folder)
        for name in ("store", "lockstep", "segmentation"):
            dr.gc(folder / name, grace=0)


def _items(folder):
    with rllib.PrioritizedReplayBuffer(6, path=folder / "store") as buffer:
        for number in range(3):
            buffer.add(contents.item(number), 2.0)
        buffer.update_priorities([2], [8])
        (folder / "buffer.pickle").write_bytes(pickle.dumps(buffer.get_state()))


def _episodes(folder):
    with dr.open(folder / "store", "a", table="robot", flush_every=None) as store:
        for number in range(6):
            store.add_episode(contents.robot(number), {"number": number})
            if number != 1:
                store.flush()
        dr.compact(folder / "store")
        store.tag("before")
        store.delete_episodes([1])
        store.table("numbers").add_episode(contents.numbers())
        ring = store.table("ring", capacity=9)
        for t in range(6):
            for stream in range(2):
                ring.add_step(contents.ring_step(stream, t), stream)
            if t % 2:
                store.flush()
        ring.end_episode(0)
        with dr.Sampler(ring, selector=dr.Prioritized(name="Run 1")) as sampler:
            sampler.update_priorities(sampler.ids(), sampler.get(sampler.ids())["obs"])
    with dr.open(folder / "store", table="ring") as store:
        sampler = dr.Sampler(store, selector=dr.Shuffled(), seed=1)
        drawn = sampler.sample(4)["obs"].tolist()
        saved = {"drawn": drawn, "state": sampler.state_dict()}
        (folder / "sampler.json").write_text(json.dumps(saved))


def _other_buffers(folder):
    with rllib.LocalReplayBuffer(replay_mode="lockstep", path=folder / "lockstep") as buffer:
        buffer.add_batch(rllib.MultiAgentBatch(contents.agents(), 2))
    with rllib.SegmentationBuffer(path=folder / "segmentation") as buffer:
        for eps_id, t, is_last in ((1, 0, False), (2, 5, False), (1, 1, True)):
            buffer.add(contents.fragment(eps_id, t, is_last))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
