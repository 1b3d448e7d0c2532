"""The real LeRobot, with its default codec and decoder. It runs in an environment of its own.

Given a folder of `.npz` episodes, it writes their dataset and decodes it again. Then, for each
line of its input, it prints the seconds that a shuffled batch takes with that many workers.
"""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

_FPS = 20
_CAMERA, _STATE = "observation.images.camera", "observation.state"
_BATCHES_A_ROUND = 12


def _write(folder: Path) -> None:
    dataset = None
    for file in sorted(folder.glob("*.npz")):
        with np.load(file) as arrays:
            columns = {
                _CAMERA: arrays["camera"],
                _STATE: arrays["state"],
                "action": arrays["actions"],
            }
        features = {
            name: {"dtype": "video" if name == _CAMERA else "float32", "shape": rows.shape[1:]}
            | {"names": ["height", "width", "channels"] if name == _CAMERA else None}
            for name, rows in columns.items()
        }
        dataset = dataset or LeRobotDataset.create(
            "bench/camera", _FPS, features, folder / "lerobot"
        )
        for row in zip(*columns.values(), strict=True):
            dataset.add_frame(dict(zip(columns, row, strict=True)) | {"task": "move"})
        dataset.save_episode()
    if dataset is not None:
        dataset.finalize()


def _batches(dataset: Any, size: int, workers: int) -> Iterator[object]:
    # A fork would share the positions of the videos that this process has open.
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"} if workers else {}
    loader = DataLoader(dataset, size, shuffle=True, num_workers=workers, drop_last=True, **options)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _main(folder: Path, batch_size: int, chunk: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The encoder prints its settings.
    _write(folder)
    plain = LeRobotDataset("bench/camera", folder / "lerobot", return_uint8=True)
    frames = [plain[step][_CAMERA].permute(1, 2, 0).numpy() for step in range(len(plain))]
    np.save(folder / "decoded.npy", np.stack(frames))
    history = [-1 / _FPS, 0]
    times = {_CAMERA: history, _STATE: history, "action": [t / _FPS for t in range(chunk)]}
    dataset = LeRobotDataset(
        "bench/camera", folder / "lerobot", delta_timestamps=times, return_uint8=True
    )
    print("ready", file=answers)
    loaders: dict[int, Iterator[object]] = {}
    for workers in map(int, sys.stdin):
        batches = loaders.setdefault(workers, _batches(dataset, batch_size, workers))
        # Those that the workers made ahead, while the others were timed, do not count.
        for _ in range(2 * workers + 1):
            next(batches)
        started = time.perf_counter()
        for _ in range(_BATCHES_A_ROUND):
            next(batches)
        seconds = (time.perf_counter() - started) / _BATCHES_A_ROUND
        time.sleep(2 * workers * seconds)  # Nor may they slow the next one down.
        print(seconds, file=answers)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
