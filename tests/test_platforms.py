"""The paths for systems other than Linux, as far as Linux can imitate them."""

import pytest

from tests.helpers import run_python


@pytest.mark.parametrize("full_sync_works", [True, False])
def test_a_store_works_with_the_calls_that_macos_has(path, full_sync_works):
    code = """
        import errno, fcntl, mmap, pathlib
        from diskreplay.store import limits

        for name in ("posix_fadvise", "preadv", "sched_getaffinity", "RWF_NOWAIT"):
            vars(os).pop(name, None)
        vars(mmap).pop("MADV_HUGEPAGE", None)
        limits._CGROUPS = pathlib.Path(sys.argv[1], "absent")
        sys.platform, fcntl.F_FULLFSYNC, calls, fsync = "darwin", 51, set(), os.fsync

        def full_sync(descriptor, command):
            calls.add(command)
            if sys.argv[2] == "False":
                raise OSError(errno.ENOTSUP, "Operation not supported")

        fcntl.fcntl, os.fsync = full_sync, lambda each: (calls.add(0), fsync(each))
        obs = np.random.default_rng(0).integers(9, size=(2001, 64, 64), dtype=np.uint8)
        with dr.open(sys.argv[1], "a", capacity=2000) as store:
            store.add_episode({"obs": obs, "rewards": np.ones(2000)})
        for cache in (0, None):
            batch = dr.Sampler(dr.open(sys.argv[1], cache=cache)).sample(200)
            assert np.array_equal(batch["obs"], obs[batch["ids"]])
        print(sorted(calls))
    """
    assert run_python(code, path, full_sync_works) == ("[51]\n" if full_sync_works else "[0, 51]\n")
