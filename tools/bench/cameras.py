"""Camera frames: their size and the time to draw them beside LeRobot, and recording them."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

import diskreplay as dr
from bench import footage, timing, workloads
from bench.footage import Frames
from bench.timing import Result

_BATCH, _CHUNK, _JOINTS = 64, 16, 14
_ROUNDS = 5
_CODECS: dict[str, dr.Video | dr.Jpeg | None] = {
    "Video": dr.Video(),
    "Jpeg": dr.Jpeg(),
    "lossless": None,
}
_VIEW = dr.Windows(_CHUNK, pad="right", fill="edge", offsets={"obs": [-1, 0]})
_HERTZ, _RECORDED_SECONDS = 30, 30


def lerobot(folder: Path) -> Iterator[Result | str]:
    """On generated frames; and on the MP4s under the folder `$BENCH_VIDEOS`, if that is set."""
    scenes = (footage.generated(400, 256, 256, seed) for seed in range(5))
    yield from _beside_lerobot(folder / "generated", scenes)
    if videos := os.environ.get("BENCH_VIDEOS"):
        yield from _beside_lerobot(folder / "real", footage.of_videos(Path(videos)))


def recording(folder: Path) -> Iterator[Result | str]:
    """Two cameras of 480x640: as fast as they can be stored, and then at 30 Hz."""
    frames, steps = footage.generated(100, 480, 640), _HERTZ * _RECORDED_SECONDS
    frames = np.concatenate([frames, frames[::-1]])
    for period in (0, 1 / _HERTZ):
        calls, before, peak = [], psutil.Process().memory_info().rss, 0
        started = time.perf_counter()
        with dr.open(folder / f"recording-{period}", "a", codecs={"obs": dr.Video()}) as store:
            for t in range(steps):
                obs = {"top": frames[t % len(frames)], "wrist": frames[(t + 50) % len(frames)]}
                called = time.perf_counter()
                store.add_step({"obs": obs, "actions": np.zeros(_JOINTS), "truncateds": False})
                calls.append(time.perf_counter() - called)
                peak = max(peak, psutil.Process().memory_info().rss - before)
                time.sleep(max(started + (t + 1) * period - time.perf_counter(), 0))
        if not period:
            seconds = (time.perf_counter() - started) / steps
            yield Result("a step of two 480x640 cameras, synced", "30 Hz", seconds, 1 / _HERTZ)
    median, rare, slowest = map(timing.told, np.percentile(calls, [50, 99, 100]))
    yield (
        f"At 30 Hz, add_step takes {median}, {rare} at the 99th percentile and {slowest} at most. "
        f"Resident memory grows by up to {peak / 1e6:.0f} MB."
    )


def _beside_lerobot(folder: Path, episodes: Iterable[Frames]) -> Iterator[Result | str]:
    originals, label = _write(folder, episodes), f"{folder.name} frames"
    python, script = (
        workloads.CACHE / "lerobot/bin/python",
        Path(__file__).with_name("lerobot_peer.py"),
    )
    with (
        (folder / "lerobot.log").open("w") as log,
        subprocess.Popen(
            [python, "-P", script, folder, str(_BATCH), str(_CHUNK)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")},
        ) as peer,
    ):

        def ask(question: object = None) -> str:
            if question is not None:
                print(question, file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline() if peer.stdout else ""):
                raise RuntimeError(f"LeRobot failed: {Path(log.name).read_text()[-2000:]}")
            return answer

        ask()
        theirs = workloads.size_on_disk(folder / "lerobot")
        quality = footage.psnr(np.load(folder / "decoded.npy"), originals)
        samplers = {name: _sampler(folder / name, cache=0) for name in _CODECS}
        for name in _CODECS:
            ours, decoded = workloads.size_on_disk(folder / name), _frames(folder / name)
            own = f"{footage.psnr(decoded, originals):.1f} dB" if _CODECS[name] else "exact"
            yield (
                f"| {label}, size as {name} | {ours / 1e6:.1f} MB, {own} | LeRobot | "
                f"{theirs / 1e6:.1f} MB, {quality:.1f} dB | {ours / theirs:.2g} |"
            )
        samplers["Video, cached"] = workloads.warmed(_sampler(folder / "Video", cache="2GB"))
        timers = {
            name: lambda each=each: (
                timing.seconds(lambda: [each.sample(_BATCH) for _ in range(12)]) / 12
            )
            for name, each in samplers.items()
        }
        peers = {"LeRobot": lambda: float(ask(0)), "LeRobot, 2 workers": lambda: float(ask(2))}
        times = timing.medians({**timers, **peers}, _ROUNDS + 1, skipped=1)
    for name in samplers:
        for other in peers if name == "Video" else ["LeRobot, 2 workers"]:
            yield Result(f"{label}, a batch of {name}", other, times[name], times[other])


def _write(folder: Path, episodes: Iterable[Frames]) -> Frames:
    """A store for each codec, and the episodes as files for the peer. Returns all frames."""
    folder.mkdir()
    random, originals = np.random.default_rng(0), list(episodes)
    for number, camera in enumerate(originals):
        state, actions = random.normal(0, 0.01, (2, len(camera), _JOINTS)).cumsum(1, np.float32)
        np.savez(folder / f"{number:04}.npz", camera=camera, state=state, actions=actions)
        for name, codec in _CODECS.items():
            with dr.open(folder / name, "a", codecs={"obs/camera": codec}) as store:
                store.add_episode({"obs": {"camera": camera, "state": state}, "actions": actions})
    return np.concatenate(originals)


def _sampler(path: Path, cache: int | str) -> dr.Sampler:
    return dr.Sampler(dr.open(path, cache=cache), _VIEW, dr.Shuffled())


def _frames(path: Path) -> Frames:
    with dr.open(path, cache=0) as store:
        return np.concatenate([store.episode(n)["obs"]["camera"] for n in store.episodes()["id"]])
