"""What the report says of the episodes one by one: counts of their meta, and a table of them."""

import base64
import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.offline import scanning
from diskreplay_cli import frames
from diskreplay_cli.leaves import leaves_of
from diskreplay_cli.output import Facts, as_text

_MOST_KEYS = 50
_MOST_VALUES = 20
_MOST_ROWS = 500
_FRAMES_A_THUMBNAIL = 3
_THUMBNAIL_SIDE = 96


def meta_counts(episodes: Facts) -> Facts:
    """For each key: the `episodes` that have it, its `distinct` values, and the commonest ones."""
    counts: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
    for meta, length in zip(episodes["meta"], episodes["length"].tolist(), strict=True):
        for key, value in meta.items():
            own = counts[key].setdefault(as_text(value), [value, 0, 0])
            own[1:] = own[1] + 1, own[2] + length
    keys = sorted(counts, key=lambda key: key != "task")[:_MOST_KEYS]
    return {
        key: {
            "episodes": sum(own[1] for own in counts[key].values()),
            "distinct": len(counts[key]),
            "values": [
                dict(zip(("value", "episodes", "steps"), own, strict=True))
                for own in sorted(counts[key].values(), key=lambda own: -own[1])[:_MOST_VALUES]
            ],
        }
        for key in keys
    }


def listing(store: dr.Store, episodes: Facts, always: Sequence[int]) -> list[Facts]:
    """Evenly spaced episodes, and those with the ids in `always`. `frames` is a JPEG in base64."""
    spaced = np.linspace(0, len(episodes["id"]) - 1, _MOST_ROWS).round().astype(int)
    rows = np.union1d(spaced, np.flatnonzero(np.isin(episodes["id"], always)))
    found = scanning.Listing(store, ids=episodes["id"][rows])
    return [
        {key: episodes[key][row : row + 1].tolist()[0] for key in episodes} | _thumbnail(episode)
        for row, episode in zip(rows.tolist(), found, strict=True)
    ]


def _thumbnail(episode: scanning.StoredEpisode) -> Facts:
    """Of the first camera."""
    for leaf in (leaf for leaf in leaves_of(episode).values() if leaf.is_image):
        picture = frames.jpeg(leaf.few(_FRAMES_A_THUMBNAIL), _THUMBNAIL_SIDE)
        return {"frames": base64.b64encode(picture).decode()}
    return {}
