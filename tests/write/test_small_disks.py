"""Real file systems that are too small for the grace period. Mounting them needs root."""

import contextlib
import errno
import os
import subprocess
import time

import numpy as np
import pytest

import diskreplay as dr
from tests import cli
from tests.helpers import segment_files, start_python, unavailable

MB = 10**6

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["ext4", pytest.param("tmpfs", marks=pytest.mark.soak)])
def mount(request, tmp_path):
    """Mounts a new file system of some size, and gives its folder."""
    folder, image = tmp_path / "disk", tmp_path / "image"
    if os.geteuid() != 0:
        unavailable("Mounting a file system needs root")

    def mounted(size):
        folder.mkdir()
        if request.param == "ext4":
            image.touch()
            os.truncate(image, size)
            subprocess.run(["/sbin/mkfs.ext4", "-q", "-m", "0", image], check=True)
            source = ["-o", "loop", image]
        else:
            source = ["-t", "tmpfs", "-o", f"size={size}", "tmpfs"]
        if subprocess.run(["/bin/mount", *source, folder], check=False).returncode:
            unavailable(f"This machine cannot mount {request.param}")
        return folder

    yield mounted
    if os.path.ismount(folder):
        subprocess.run(["/bin/umount", "--lazy", folder], check=True)
    image.unlink(missing_ok=True)


def free_bytes(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


def fill(folder):
    with open(folder / "other", "ab", buffering=0) as file:
        for size in (1 << 20, 1024, 1024):
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(size))
            os.fsync(file.fileno())
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (folder / "more").write_bytes(bytes(4096))


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_a_gigabyte_passes_through_20_megabytes_on_a_disk_of_400(mount, recwarn):
    folder, rows, free = mount(400 * MB), noise(1000, 1000), []
    with dr.open(folder / "store", "a", capacity=20_000) as store:
        sampler = dr.Sampler(store)
        for number in range(1000):
            store.add_episode({"x": rows, "number": np.full(1000, number)})
            if number % 20 == 0:
                assert sampler.sample(8)["number"].min() > number - 20
            free.append(free_bytes(folder))
    print(f"least free: {min(free) / MB:.0f} MB")
    assert min(free) > 20 * MB
    assert any("ran short" in str(warning.message) for warning in recwarn)
    with dr.open(folder / "store") as store:
        episode_ids = store.episodes()["id"]
        numbers = [store.episode(episode_id)["number"][0] for episode_id in episode_ids]
    assert numbers == list(range(980, 1000))
    assert dr.verify(folder / "store")["ok"]


@pytest.mark.soak
def test_a_fast_simulator_goes_on_with_a_disk_of_512_megabytes(mount, recwarn):
    folder, obs, free = mount(512 * MB), noise(1000, 256, 400), []
    began = time.monotonic()
    with dr.open(folder / "store", "a", capacity=100_000) as store:
        for t in range(12_000):  # A minute at 20 MB/s.
            store.add_vector_step({"obs": obs[t % 1000], "terminateds": np.full(256, t % 200 == 0)})
            free.append(free_bytes(folder))
            time.sleep(max(began + t / 200 - time.monotonic(), 0))
    print(f"least free: {min(free) / MB:.0f} MB")
    assert min(free) > 20 * MB
    assert "GB more during their grace period" in str(recwarn.pop(dr.CapacityWarning).message)
    assert cli.facts("info", folder / "store")["tables"]["default"]["steps"] == 100_000
    assert dr.verify(folder / "store")["ok"]


@pytest.mark.soak
def test_four_writers_share_a_small_disk(mount):
    code = """
        import warnings
        warnings.simplefilter("ignore", dr.CapacityWarning)
        rows = np.random.default_rng(0).integers(256, size=(1000, 1000), dtype=np.uint8)
        with dr.open(sys.argv[1], "a", capacity=20_000) as store:
            for number in range(400):
                store.add_episode({"x": rows})
    """
    path = mount(400 * MB) / "store"
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(start_python(code, path)) for _ in range(4)]
    assert [writer.returncode for writer in writers] == [0] * 4
    assert dr.verify(path)["ok"]


@pytest.mark.filterwarnings("ignore::diskreplay.CapacityWarning")
def test_gc_and_writers_go_on_after_another_program_has_filled_the_disk(mount):
    folder, rows = mount(40 * MB), noise(1000, 1000)
    with dr.open(folder / "store", "a", capacity=1000) as store:
        for number in range(30):
            if number == 10:
                fill(folder)
            store.add_episode({"x": rows})
            store.flush()
        (folder / "other").unlink()
        for _ in range(9):
            store.add_episode({"x": rows})
            store.flush()
    fill(folder)
    assert cli.facts("info", folder / "store")["freeable_bytes"] > 9 * MB
    assert cli.facts("gc", folder / "store", "--grace", 0)["bytes"] > 9 * MB
    assert len(segment_files(folder / "store")) == 1
    assert dr.verify(folder / "store")["ok"]
