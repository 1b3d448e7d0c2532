"""Flips, truncates and removes files at random: an error or the right data must follow."""

import collections
import pickle
import random
import tempfile
from pathlib import Path
from unittest import mock

import diskreplay as dr
from diskreplay.storage.locations import backend_for
from faults.episodes import WrongDataError, episode

_SELECTOR = dr.Prioritized(name="run")


def run(folder: Path, cases: int, seed: int = 0) -> dict[str, int]:
    """Returns how often each outcome came."""
    chance, outcomes = random.Random(seed), collections.Counter[str]()
    with tempfile.TemporaryDirectory(dir=folder) as root:
        path = Path(root)
        _make(path)
        expected, files = _read(path), sorted(f for f in path.rglob("*") if f.is_file())
        backend = backend_for(path)
        contents = {file: backend.read(str(file.relative_to(path)), 1 << 30) for file in files}
        for _ in range(cases):
            sound = contents[file := chance.choice(files)]
            harm = chance.choice(["flip", "flip", "truncate", "remove"]) if sound else "remove"
            place = chance.randrange(len(sound) or 1)
            file.unlink()
            if harm == "flip":
                flipped = bytes([sound[place] ^ 1 << chance.randrange(8)])
                file.write_bytes(sound[:place] + flipped + sound[place + 1 :])
            elif harm == "truncate":
                file.write_bytes(sound[:place])
            outcomes[_outcome(path, expected, f"{harm} of {file.relative_to(path)}")] += 1
            file.write_bytes(sound)
    return dict(outcomes)


def _outcome(path: Path, expected: tuple[bytes, bytes], harm: str) -> str:
    is_sound = dr.verify(path)["ok"]
    try:
        steps, weights = _read(path)
    except dr.CorruptionError:
        if is_sound:
            raise WrongDataError(f"verify missed the {harm}") from None
        return "errors"
    # Removing saved priorities is the way to begin with default ones.
    if steps != expected[0] or (weights != expected[1] and not harm.startswith("remove of prior")):
        raise WrongDataError(f"wrong data after the {harm}")
    if is_sound and " of segments/" in harm:
        raise WrongDataError(f"verify missed the {harm}")
    return "right data"


def _make(path: Path) -> None:
    with dr.open(path, "a", capacity=60) as store:
        for number in range(20):
            store.add_episode(episode(number), {"number": number})
            if number % 4 == 3:
                store.flush()
            if number == 7:
                store.tag("early")
        store.delete_episodes(store.episodes()["id"][5:6])
        with dr.Sampler(store, selector=_SELECTOR) as sampler:
            sampler.update_priorities(sampler.ids(), sampler.ids())
    with (
        mock.patch("diskreplay.storage.paging.PAGE_SEGMENTS", 1),
        mock.patch("diskreplay.write.compaction._MOST_MERGED", 1),
        mock.patch("diskreplay.storage.garbage_collection.INDEXES_KEPT", 2),
    ):
        dr.compact(path)
        dr.gc(path, grace=0)


def _read(path: Path) -> tuple[bytes, bytes]:
    with dr.open(path) as store, dr.open(path, version="early") as early:
        sampler, old = dr.Sampler(store, selector=_SELECTOR), dr.Sampler(early)
        batch = sampler.get(sampler.ids())
        weights = batch.pop("weights")
        return pickle.dumps((batch, old.get(old.ids()), store.episodes())), weights.tobytes()
