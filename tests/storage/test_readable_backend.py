"""A backend that has only the reading side is enough to read a store."""

from types import SimpleNamespace

import diskreplay as dr
from diskreplay.storage.posix import PosixBackend
from diskreplay.storage.readable_backend import ReadableBackend
from faults.episodes import check_batch, check_store, episode


def test_a_store_is_followed_and_sampled_through_the_reading_side_alone(store, path, monkeypatch):
    store.add_episode(episode(0))
    store.flush()
    backend = PosixBackend(str(path))
    public_names = [name for name in vars(ReadableBackend) if not name.startswith("_")]
    reading_side = SimpleNamespace(**{name: getattr(backend, name) for name in public_names})
    monkeypatch.setattr("diskreplay.storage.locations.PosixBackend", lambda _: reading_side)
    with dr.open(path) as reader:
        store.add_episode(episode(1))
        store.flush()
        reader.refresh()
        check_store(reader, [0, 1])
        check_batch(dr.Sampler(reader).sample(9))
