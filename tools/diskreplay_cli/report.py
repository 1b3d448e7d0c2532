"""The facts of `diskreplay report`."""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.offline import redaction, scanning
from diskreplay.offline.duplicates import repeated_episodes
from diskreplay.offline.images import is_image
from diskreplay.offline.priorities import live_priorities
from diskreplay.offline.statistics import final_obs_stats, leaf_stats
from diskreplay_cli import episode_table
from diskreplay_cli.leaves import dimension_names, leaves_of
from diskreplay_cli.output import Facts, counted

_BINS = 30
_POINTS = 200
_EPISODES_FOR_IMAGES = 10
_VALUES_AT_ONCE = 1 << 20


def facts(store: dr.Store) -> Facts:
    """What a table holds, and what is suspicious in it."""
    stats, episodes = store.stats(), redaction.episodes(store, store.episodes())
    if not stats["steps"]:
        raise dr.EmptyError(f"{store!r} has no step to report on. Its tables are {store.tables}.")
    columns, warnings = _columns(store, episodes)
    if unfinished := int((~episodes["finished"]).sum()):
        warnings.append(f"{counted(unfinished, 'episode')} unfinished.")
    if repeats := repeated_episodes(store, episodes):
        shown = ", ".join(map(str, repeats[:10]))
        warnings.append(f"{counted(len(repeats), 'duplicate episode')}, such as {shown}.")
    if "rewards" not in store.schema and np.isnan(episodes["return"]).any():
        warnings.append("Returns are unknown, since the table's reward is not called 'rewards'.")
    is_finite = np.isfinite(episodes["return"])
    returns, ids = episodes["return"][is_finite], episodes["id"][is_finite]
    parts = np.array_split(returns, min(len(returns), _POINTS)) if len(returns) else []
    differ = len(returns) and returns.max() > returns.min()
    extremes = {"best": returns.argmax(), "worst": returns.argmin()} if differ else {}
    return {
        "path": store.path,
        "version": store.version,
        **{key: stats[key] for key in ("steps", "episodes", "raw_bytes", "disk_bytes")},
        "warnings": warnings,
        "returns": _histogram(returns),
        "lengths": _histogram(episodes["length"]),
        "returns_over_time": [float(part.mean()) for part in parts],
        "columns": columns,
        "priorities": {run: _histogram(values) for run, values in live_priorities(store)},
        "extremes": {
            rank: {"id": int(ids[row]), "return": float(returns[row])}
            | {"meta": episodes["meta"][is_finite][row], "frames": _strips(store, ids[row])}
            for rank, row in extremes.items()
        },
        "meta": episode_table.meta_counts(episodes),
        "listing": episode_table.listing(store, episodes, [ids[row] for row in extremes.values()]),
    }


def _histogram(values: Any) -> Facts:
    if not len(values):
        return {"counts": [], "min": math.nan, "max": math.nan, "mean": math.nan}
    low, high = float(values.min()), float(values.max())
    parts = [values[at : at + _VALUES_AT_ONCE] for at in range(0, len(values), _VALUES_AT_ONCE)]
    bins = min(_BINS, int(high - low) + 1) if all((p % 1 == 0).all() for p in parts) else _BINS
    places = (((p - low) / (high - low or 1) * bins).astype(int).clip(0, bins - 1) for p in parts)
    in_bins = np.sum([np.bincount(each, minlength=bins) for each in places], axis=0)
    counts = np.trim_zeros(in_bins, "b").tolist()
    return {"counts": counts, "min": low, "max": high, "mean": float(values.mean())}


def _columns(store: dr.Store, episodes: Facts) -> tuple[Facts, list[str]]:
    """Statistics of each leaf of real numbers. Of one with images, only a few episodes are read."""
    few = np.unique(np.linspace(0, len(episodes["id"]) - 1, _EPISODES_FOR_IMAGES).astype(int))
    found, warnings, schema, attrs = {}, [], scanning.schema_of(store), store.attrs
    for path, column in schema.columns.items():
        label, dtype, shape = (
            "/".join(map(str, column.keys)),
            column.layout.dtype,
            column.layout.shape,
        )
        if dtype.kind not in "biuf":
            continue
        has_images = is_image(dtype, shape)
        rows = few if has_images else slice(None)
        steps = int(episodes["length"][rows].sum())
        each = leaf_stats(store, path, episodes["id"][rows])
        found[label] = {"dtype": str(dtype), "shape": shape, "steps": steps, **_pooled(each)}
        if shape and not has_images:
            names = dimension_names(attrs, label, shape)
            found[label]["dimensions"] = _dimensions(each, names)
        warnings += _not_finite(label, each, steps) + _constant(label, each, has_images=has_images)
        del each  # For a large frame, it is hundreds of megabytes.
        if path in schema.obs and dtype.kind == "f":
            count, final = final_obs_stats(store, path)
            warnings += _not_finite(f"The final {label} of episodes", final, count)
    return found, warnings


def _pooled(each: Any) -> Facts:
    """Over all elements of a step, a part of them at a time."""
    steps, means, deviations = (np.ravel(array) for array in (each.steps, each.mean, each.std))
    if not (total := steps.sum()):
        return dict.fromkeys(("mean", "std", "min", "max"), math.nan)
    parts = [slice(at, at + _VALUES_AT_ONCE) for at in range(0, len(steps), _VALUES_AT_ONCE)]

    def average(of_part: Callable[[slice], Any]) -> Any:
        return sum((of_part(part) * steps[part])[steps[part] > 0].sum() for part in parts) / total

    with np.errstate(all="ignore"):
        mean = average(lambda part: means[part])
        variance = average(lambda part: deviations[part] ** 2 + (means[part] - mean) ** 2)
    figures = mean, np.sqrt(variance), np.nanmin(each.min), np.nanmax(each.max)
    return dict(zip(("mean", "std", "min", "max"), map(float, figures), strict=True))


def _dimensions(each: Any, names: list[str]) -> list[Facts]:
    figures = {key: np.ravel(getattr(each, key)) for key in ("mean", "std", "min", "max")}
    return [
        {"name": name} | {key: float(values[place]) for key, values in figures.items()}
        for place, name in enumerate(names)
    ]


def _not_finite(label: str, each: Any, steps: int) -> list[str]:
    found = []
    if missing := steps * each.steps.size - int(each.steps.sum()):
        found.append(f"{label} has {counted(missing, 'NaN')}.")
    if np.isinf(each.min).any() or np.isinf(each.max).any():
        found.append(f"{label} has infinite values.")
    return found


def _constant(label: str, each: Any, *, has_images: bool) -> list[str]:
    constant = np.asarray(each.min == each.max)
    if constant.all():
        return [f"{label} is constant."]
    if constant.any() and not has_images:
        return [f"{label} is constant in {constant.sum():,} of {constant.size:,} elements."]
    return []


def _strips(store: dr.Store, episode: int) -> dict[str, str]:
    """A PNG in base64 for each image column."""
    return {
        path: base64.b64encode(leaf.strip()).decode()
        for path, leaf in leaves_of(scanning.find_episode(store, episode)).items()
        if leaf.is_image and leaf.name != "next_obs"
    }
