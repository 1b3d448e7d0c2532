"""The paths for other systems and other builds of Python, as far as Linux can imitate them."""

import os
import re
import resource

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import ROOT, run_python, segment_files

# What Python has on Linux and macOS, whoever built it. The source must do without any other name.
ALWAYS_THERE = {
    "os": """O_CREAT O_DIRECTORY O_EXCL O_NONBLOCK O_RDONLY O_RDWR O_WRONLY PathLike _exit close
        cpu_count devnull dup dup2 environ fsdecode fsencode fspath fstat fsync getcwd getenv getpid
        getuid kill link listdir lstat makedirs mkdir open path pread pwrite register_at_fork rename
        replace rmdir scandir sep stat stat_result statvfs strerror unlink utime walk write
        O_NOFOLLOW SEEK_CUR geteuid major minor pipe set_blocking""",
    "mmap": "MAP_ANONYMOUS MAP_PRIVATE PAGESIZE mmap",
    "fcntl": "LOCK_EX LOCK_NB LOCK_SH LOCK_UN fcntl flock",
    "resource": "RLIMIT_AS RLIMIT_DATA RLIMIT_NOFILE RLIM_INFINITY RUSAGE_SELF getrlimit getrusage",
    "errno": """EACCES EDQUOT EEXIST EFBIG EINVAL EIO EMFILE EMLINK ENFILE ENOENT ENOMEM ENOSPC
        ENOSYS ENOTDIR ENOTEMPTY ENOTSUP EPERM ERANGE EROFS ESTALE EXDEV""",
}


def optional_names():
    files = [*ROOT.glob("diskreplay/**/*.py"), *ROOT.glob("tools/diskreplay_cli/**/*.py")]
    pattern = rf"(?<![\w.])({'|'.join(ALWAYS_THERE)})(?:\.|, \")(\w+)"
    used = {each for file in files for each in re.findall(pattern, file.read_text())}
    return sorted(f"{each}.{name}" for each, name in used if name not in ALWAYS_THERE[each].split())


@pytest.mark.heavy
def test_a_store_works_without_each_name_that_a_build_of_python_may_lack(path):
    code = """
        import errno, fcntl, mmap, resource

        def hide(full_name):
            module, name = full_name.split(".")
            names = vars(sys.modules[module])
            return (names, {name: names.pop(name)} if name in names else {})

        def use(path):
            for name in [name for name in sys.modules if name.startswith("diskreplay")]:
                del sys.modules[name]
            import diskreplay as dr

            with dr.open(path, "a", capacity=600) as store:
                store.add_episode({"obs": obs, "rewards": np.ones(600)})
            for cache in (0, None):
                for file in os.scandir(f"{path}/segments"):
                    with open(file) as opened:
                        advise(opened.fileno(), 0, 0, 4)  # POSIX_FADV_DONTNEED, for cold reads.
                batch = dr.Sampler(dr.open(path, cache=cache)).sample(600)
                assert np.array_equal(batch["obs"], obs[batch["ids"]])
            assert dr.verify(path)["ok"]

        advise = getattr(os, "posix_fadvise", lambda *_: None)
        obs = np.random.default_rng(0).integers(9, size=(601, 64, 64), dtype=np.uint8)
        # A build has a function's flags if it has the function.
        flags = {"os.posix_fadvise": "os.POSIX_FADV_", "os.preadv": "os.RWF_"}
        optional = sys.argv[2:]
        groups = [
            [name for name in optional if name.startswith(flags.get(one, one))] + [one]
            for one in optional
            if not one.startswith("os.POSIX_FADV_")
        ]
        for number, group in enumerate([*groups, optional]):
            hidden = list(map(hide, group))
            use(f"{sys.argv[1]}/{number}")
            for names, entry in hidden:
                names.update(entry)
    """
    assert {"os.RWF_NOWAIT", "mmap.MADV_HUGEPAGE", "errno.EBADFD"} <= set(optional_names())
    run_python(code, path, *optional_names())


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="There is no advice to give.")
@pytest.mark.parametrize("hides_flag", [False, True])
def test_only_cold_reads_are_announced_to_the_disk(store, path, monkeypatch, hides_flag):
    store.add_episode({"obs": np.random.default_rng(0).integers(9, size=(601, 4096), dtype="u1")})
    store.flush()
    sampler, advise, advised = dr.Sampler(dr.open(path, cache=0)), os.posix_fadvise, []
    sampler.sample(1)
    if hides_flag:
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: advised.append(call))
    with segment_files(path)[0].open("rb") as file:
        advise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        sampler.sample(50)
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks:
            pytest.skip("The temporary folder is in memory.")
        assert advised
        file.read()
    advised.clear()
    sampler.sample(50)
    assert not advised


@pytest.mark.parametrize("full_sync_works", [True, False])
def test_a_store_works_with_the_calls_that_macos_has(path, full_sync_works):
    code = """
        import errno, fcntl, mmap, pathlib
        from diskreplay._util import memory

        for name in ("posix_fadvise", "preadv", "sched_getaffinity", "RWF_NOWAIT"):
            vars(os).pop(name, None)
        vars(mmap).pop("MADV_HUGEPAGE", None)
        memory._CGROUPS = pathlib.Path(sys.argv[1], "absent")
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


@pytest.mark.parametrize("has_gil", [False, True])
def test_a_free_threaded_python_is_refused_unless_its_gil_is_on(has_gil):
    code = """
        for name in [name for name in sys.modules if name.startswith("diskreplay")]:
            del sys.modules[name]
        sys._is_gil_enabled = lambda: sys.argv[1] == "True"
        try:
            import diskreplay
        except ImportError as error:
            print(error)
    """
    printed = run_python(code, has_gil)
    assert printed == "" if has_gil else re.search("needs the GIL.*PYTHON_GIL=1", printed)


def test_a_store_is_sound_beside_zarr_2_and_its_numcodecs(path):
    code = """
    import numcodecs, pytest, zarr, zstandard

    def first_frame_only(frames, out=None, real=numcodecs.zstd.decompress):
        (decoder := zstandard.ZstdDecompressor().decompressobj()).decompress(bytes(frames))
        if decoder.unused_data:
            raise RuntimeError("Zstd decompression error: b'Destination buffer is too small'")
        return real(frames, out)

    numcodecs.zstd.decompress, zarr.__version__ = first_frame_only, "2.18.7"
    obs = np.arange(9000.0)
    with dr.open(sys.argv[1], "a") as store:
        store.add_episode({"obs": obs})
    assert np.array_equal(dr.open(sys.argv[1]).episode(0)["obs"], obs)
    assert dr.verify(sys.argv[1])["ok"]
    with pytest.raises(ImportError, match="needs Zarr 3"):
        dr.verify(sys.argv[1], deep=True)
    """
    run_python(code, path)
