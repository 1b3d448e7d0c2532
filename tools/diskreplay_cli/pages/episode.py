"""One episode as a page: its cameras play beside plots of its numbers, on one time cursor.

A long episode is shown at evenly spaced *moments*. A plot still reaches the extremes between them.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.offline import redaction
from diskreplay.offline.scanning import Listing, StoredEpisode
from diskreplay_cli import frames
from diskreplay_cli.leaves import Leaf, cell, leaves_of, number
from diskreplay_cli.output import as_text, counted, say
from diskreplay_cli.output_files import write_file
from diskreplay_cli.pages import markup
from diskreplay_cli.pages.markup import tag, text

_MOST_MOMENTS = 1000
_MOST_LINES = 64
_LONGEST_SIDE = 320
_LONGEST_TEXT = 300
_HEIGHT = 1000
_USUAL_FPS = 20
# Seconds that a moment lasts at most, so that a long episode plays faster than it was.
_LONGEST_MOMENT = 0.25
_FIRST = ("actions", "obs", "rewards")


def write(episode: StoredEpisode, file: str) -> None:
    """Write the page."""
    stride, store = math.ceil(len(episode) / _MOST_MOMENTS), episode.store
    leaves = {p: leaf for p, leaf in leaves_of(episode).items() if leaf.name != "next_obs"}
    cameras = {path: leaf for path, leaf in leaves.items() if leaf.is_image}
    plots, values = [], list[list[str]]()
    for path in sorted(leaves.keys() - cameras.keys(), key=lambda p: _place(leaves[p], leaves)):
        draw = _plot if leaves[path].dtype.kind in "biuf" else _words
        figure, own = draw(path, leaves[path], stride)
        plots.append(figure)
        values += own
    fps = store.attrs.get("fps")
    fps = fps if isinstance(fps, int | float) and 0 < fps < math.inf else None
    shown = {
        "steps": list(episode.timesteps[::stride]),
        "fps": fps,
        "milliseconds": 1000 * min(stride / (fps or _USUAL_FPS), _LONGEST_MOMENT),
        "cameras": [_pictures(leaf, stride) for leaf in cameras.values()],
        "values": values,
    }
    title = f"Episode {episode.id} of {Path(store.path).name}"
    screens = (f'<figure>{tag("figcaption", p)}<img alt="{text(p)}"></figure>' for p in cameras)
    body = [
        tag("h1", title),
        *_about(episode, stride),
        '<div id="controls"><button id="play">Play</button>'
        f'<input id="time" type="range" aria-label="Time" max="{(len(episode) - 1) // stride}">'
        '<output id="step"></output></div>',
        f'<div id="views"><div id="cameras">{"".join(screens)}</div>',
        f'<div id="plots">{"".join(plots)}</div></div>',
        markup.data(shown),
    ]
    write_file(file, [markup.page(title, body, "episode.js")])
    say(f"Wrote {file}")


def _about(episode: StoredEpisode, stride: int) -> Iterator[str]:
    listed = redaction.episodes(episode.store, Listing(episode.store, np.array([episode.id])).facts)
    facts = [counted(len(episode), "step")]
    facts += [f"return {listed['return'][0]:.6g}"] * ("rewards" in episode.names)
    facts += ["unfinished"] * (not listed["finished"][0])
    facts += [f"one step in {stride:,} is shown"] * (stride > 1)
    yield tag("p", ", ".join(facts) + ".")
    meta = dict(listed["meta"][0])
    if "task" in meta:
        yield tag("h2", as_text(task) if not isinstance(task := meta.pop("task"), str) else task)
    if meta:
        rows = ((key, as_text(value)[:_LONGEST_TEXT]) for key, value in meta.items())
        yield f"<details>{tag('summary', 'Meta')}{markup.table(['key', 'value'], rows)}</details>"


def _place(leaf: Leaf, leaves: dict[str, Leaf]) -> tuple[int, int]:
    first = _FIRST.index(str(leaf.name)) if leaf.name in _FIRST else len(_FIRST)
    return first, list(leaves.values()).index(leaf)


def _pictures(leaf: Leaf, stride: int) -> list[str]:
    rows = (row for block in leaf.every(stride) for row in block)
    return [markup.image_url(frames.jpeg(row[None], _LONGEST_SIDE), "jpeg") for row in rows]


def _words(path: str, leaf: Leaf, stride: int) -> tuple[str, list[list[str]]]:
    values = [cell(row)[:_LONGEST_TEXT] for block in leaf.every(stride) for row in block]
    return f"<figure>{tag('figcaption', path)}<output></output></figure>", [values]


def _plot(path: str, leaf: Leaf, stride: int) -> tuple[str, list[list[str]]]:
    at_moments, lows, highs = _lines(leaf, stride)
    finite = np.concatenate([lows, highs])[np.isfinite(np.concatenate([lows, highs]))]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    names, lines, labels = leaf.dimension_names()[:_MOST_LINES], [], []
    for place, name in enumerate(names):
        colour = f"hsl({(210 + 137 * place) % 360} 65% 42%)"
        points = _path([lows[:, place], highs[:, place]][: 1 + (stride > 1)], low, high)
        lines.append(f'<path stroke="{colour}" d="{points}"/>')
        labels.append(f'<span style="border-color:{colour}">{text(name)}<output></output></span>')
    cut = f"the first {len(names)} of {leaf.size:,} numbers, " * (leaf.size > len(names))
    figure = (
        f"<figure><figcaption>{tag('span', path)}"
        f"{tag('span', f'{cut}from {low:.4g} to {high:.4g}')}</figcaption>"
        f'<svg viewBox="-0.5 -40 {len(lows)} {_HEIGHT + 80}" preserveAspectRatio="none">'
        f'{"".join(lines)}<line y1="-40" y2="{_HEIGHT + 40}"/></svg>'
        f'<div class="values">{"".join(labels)}</div></figure>'
    )
    return figure, [list(map(number, column)) for column in at_moments.T.tolist()]


def _lines(leaf: Leaf, stride: int) -> tuple[Any, Any, Any]:
    """A row for each moment: its values, and the least and the most from there to the next."""
    shape = math.ceil(len(leaf) / stride), min(leaf.size, _MOST_LINES)
    values, lows, highs = np.zeros(shape, leaf.dtype), *np.full((2, *shape), np.nan)
    start = 0
    for block in leaf.blocks():
        rows = block.reshape(len(block), -1)[:, :_MOST_LINES]
        firsts = np.union1d([0], np.arange(-start % stride, len(rows), stride))
        moments, own = (start + firsts) // stride, rows[-start % stride :: stride]
        values[math.ceil(start / stride) :][: len(own)] = own
        for extremes, pick in ((lows, np.fmin), (highs, np.fmax)):
            extremes[moments] = pick(extremes[moments], pick.reduceat(rows.astype(float), firsts))
        start += len(rows)
    return values, lows, highs


def _path(series: Sequence[Any], low: float, high: float) -> str:
    """Through each moment's values in turn. What is not finite leaves a gap."""
    with np.errstate(all="ignore"):
        shares = (np.stack(series, axis=1) / 2 - low / 2) / (high / 2 - low / 2 or math.inf)
    commands, is_drawing = [], False
    for moment, heights in enumerate((_HEIGHT * (1 - shares)).tolist()):
        for height in heights:
            if math.isfinite(height):
                point = f"{moment} {height:.0f}"
                commands.append(f" {point}" if is_drawing else f"M{point} {point}")
            is_drawing = math.isfinite(height)
    return "".join(commands)
