"""The facts of `diskreplay report`."""

import base64
import math
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.offline import column_stats
from diskreplay_cli import frames
from diskreplay_cli.browsing import leaves
from diskreplay_cli.duplicates import repeated_episodes
from diskreplay_cli.output import Facts, counted

_BINS = 30
_POINTS = 200
_EPISODES_FOR_IMAGES = 10


def facts(store: dr.Store) -> Facts:
    """What a table holds, and what is suspicious in it."""
    stats, episodes = store.stats(), store.episodes()
    if not stats["steps"]:
        raise dr.EmptyError(f"{store!r} has no step to report on. Its tables are {store.tables}.")
    columns, warnings = _columns(store, stats["columns"], episodes)
    if unfinished := int((~episodes["finished"]).sum()):
        warnings.append(f"{counted(unfinished, 'episode')} unfinished.")
    if repeats := repeated_episodes(store, episodes, max(stats["raw_bytes"] // stats["steps"], 1)):
        shown = ", ".join(map(str, repeats[:10]))
        warnings.append(f"{counted(len(repeats), 'duplicate episode')}, such as {shown}.")
    is_finite = np.isfinite(episodes["return"])
    returns, ids = episodes["return"][is_finite], episodes["id"][is_finite]
    parts = np.array_split(returns, min(len(returns), _POINTS)) if len(returns) else []
    extremes = {"best": returns.argmax(), "worst": returns.argmin()} if len(returns) else {}
    return {
        "path": store.path,
        "version": store.version,
        **{key: stats[key] for key in ("steps", "episodes", "raw_bytes", "disk_bytes")},
        "warnings": warnings,
        "returns": _histogram(returns),
        "lengths": _histogram(episodes["length"]),
        "returns_over_time": [float(part.mean()) for part in parts],
        "columns": columns,
        "priorities": {
            run: _histogram(saved["priorities"])
            for run, saved in dr.saved_priorities(store).items()
        },
        "extremes": {
            rank: {"id": int(ids[row]), "return": float(returns[row])}
            | {"meta": episodes["meta"][is_finite][row], "frames": _strips(store, ids[row])}
            for rank, row in extremes.items()
        },
    }


def _histogram(values: Any) -> Facts:
    if not len(values):
        return {"counts": [], "min": math.nan, "max": math.nan, "mean": math.nan}
    low, high = float(values.min()), float(values.max())
    bins = min(_BINS, int(high - low) + 1) if (values % 1 == 0).all() else _BINS
    places = ((values - low) / (high - low or 1) * bins).astype(int).clip(0, bins - 1)
    counts = np.bincount(places).tolist()
    return {"counts": counts, "min": low, "max": high, "mean": float(values.mean())}


def _columns(store: dr.Store, kinds: Facts, episodes: Facts) -> tuple[Facts, list[str]]:
    """Statistics of each leaf. Of a column with images, only a few episodes are read."""
    few = np.unique(np.linspace(0, len(episodes["id"]) - 1, _EPISODES_FOR_IMAGES).astype(int))
    found, warnings = {}, []
    for name, column in store.episode(episodes["id"][episodes["length"].argmin()]).items():
        own = leaves({name: column})
        if not any(label in kinds and own[label].dtype.kind in "biuf" for label in own):
            continue
        images = frames.images_in(own)
        rows = few if images else slice(None)
        steps = int(episodes["length"][rows].sum())
        all_stats = column_stats(store, [name], episodes=episodes["id"][rows], quantiles=())
        for label, each in leaves(all_stats).items():
            if each is not None:
                found[label] = {"dtype": str(own[label].dtype), "shape": own[label].shape[1:]}
                found[label] |= {"steps": steps, **_pooled(each)}
                warnings += _warnings(label, each, steps, is_image=label in images)
    return found, warnings


def _pooled(each: Any) -> Facts:
    """Over all elements of a step."""
    known = each.steps > 0
    if not known.any():
        return dict.fromkeys(("mean", "std", "min", "max"), math.nan)
    weights = each.steps[known]
    with np.errstate(all="ignore"):
        mean = np.average(each.mean[known], weights=weights)
        variance = np.average((each.std**2 + (each.mean - mean) ** 2)[known], weights=weights)
    figures = mean, np.sqrt(variance), each.min[known].min(), each.max[known].max()
    return dict(zip(("mean", "std", "min", "max"), map(float, figures), strict=True))


def _warnings(label: str, each: Any, steps: int, *, is_image: bool) -> list[str]:
    found, constant = [], np.asarray(each.min == each.max)
    if missing := int((steps - each.steps).sum()):
        found.append(f"{label} has {counted(missing, 'NaN')}.")
    if np.isinf([each.min, each.max]).any():
        found.append(f"{label} has infinite values.")
    if constant.all():
        found.append(f"{label} is constant.")
    elif constant.any() and not is_image:
        found.append(f"{label} is constant in {constant.sum():,} of {constant.size:,} elements.")
    return found


def _strips(store: dr.Store, episode: int) -> dict[str, str]:
    """A PNG in base64 for each image column."""
    columns = {name: rows for name, rows in store.episode(episode).items() if name != "next_obs"}
    images = frames.images_in(leaves(columns))
    return {name: base64.b64encode(frames.png(rows)).decode() for name, rows in images.items()}
