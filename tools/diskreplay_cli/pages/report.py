"""The report as a page."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from diskreplay_cli.output import Facts, as_text, counted, say, size
from diskreplay_cli.output_files import write_file
from diskreplay_cli.pages import markup
from diskreplay_cli.pages.markup import tag, text

_WIDTH, _HEIGHT = 300, 100
_FIGURES = ("mean", "std", "min", "max")
_MOST_DIMENSIONS_UNFOLDED = 16
_MOST_META_COLUMNS = 6
_LONGEST_VALUE = 120


def write(found: Facts, file: str) -> None:
    """Write the page for `report.facts`, and print its warnings."""
    write_file(file, [markup.page("diskreplay report", _body(found), "report.js")])
    for warning in found["warnings"]:
        say(f"Warning: {warning}", "yellow")
    say(f"Wrote {file}")


def _body(found: Facts) -> Iterator[str]:
    summary = (
        f"Version {found['version']}: {counted(found['steps'], 'step')} in "
        f"{counted(found['episodes'], 'episode')}, {size(found['raw_bytes'])} raw, "
        f"{size(found['disk_bytes'])} on disk."
    )
    warnings = "".join(tag("li", each) for each in found["warnings"])
    has_rewards = "rewards" in found["columns"]
    yield from (tag("h1", Path(found["path"]).name), tag("p", summary), tag("h2", "Warnings"))
    yield from (f"<ul>{warnings}</ul>" if warnings else tag("p", "None."), tag("h2", "Episodes"))
    yield _bars("Lengths", found["lengths"])
    if found["extremes"]:
        yield _bars("Returns", found["returns"])
        yield _line("Returns over time", found["returns_over_time"])
    elif has_rewards and found["returns"]["counts"]:
        yield tag("p", f"Every return is {found['returns']['mean']:.6g}.")
    if found["meta"]:
        yield tag("h2", "Meta")
        yield from _meta(found["meta"])
    yield tag("h2", "Columns")
    yield from _columns(found["columns"])
    if found["priorities"]:
        yield tag("h2", "Priorities")
        yield from (_bars(run, each) for run, each in found["priorities"].items())
    for rank, each in found["extremes"].items():
        yield tag("h2", f"The {rank} episode: {each['id']}, return {each['return']:.6g}")
        yield tag("p", as_text(each["meta"]) if each["meta"] else "")
        for name, png in each["frames"].items():
            yield f'<img class="strip" alt="{text(name)}" src="data:image/png;base64,{png}">'
    listed, count = len(found["listing"]), found["episodes"]
    yield tag("h2", "Each episode" if listed == count else f"{listed} of {count:,} episodes")
    yield _listing(found["listing"], found["meta"], has_rewards=has_rewards)


def _meta(keys: Facts) -> Iterator[str]:
    """Values are not counted where no two episodes share one, as with seeds."""
    names = [
        k for k, each in keys.items() if 1 < each["distinct"] == each["episodes"] and k != "task"
    ]
    for key, each in ((key, each) for key, each in keys.items() if key not in names):
        rows = [
            (_value(own["value"]), f"{own['episodes']:,}", f"{own['steps']:,}")
            for own in each["values"]
        ]
        if more := each["distinct"] - len(rows):
            rest = each["episodes"] - sum(own["episodes"] for own in each["values"])
            rows.append((f"({counted(more, 'other value')})", f"{rest:,}", ""))
        yield f'<div class="counts">{markup.table([key, "episodes", "steps"], rows)}</div>'
    if names:
        yield tag("p", f"Different in every episode: {', '.join(names)}.")


def _columns(columns: Facts) -> Iterator[str]:
    yield markup.table(
        ["column", "dtype", "shape", "steps read", *_FIGURES],
        (
            [name, each["dtype"], each["shape"], f"{each['steps']:,}", *_figures(each)]
            for name, each in columns.items()
        ),
    )
    for name, each in columns.items():
        if len(own := each.get("dimensions", ())) > 1:
            count = math.prod(each["shape"])
            told = (
                f"each of its {count}"
                if len(own) == count
                else f"the first {len(own)} of {count:,}"
            )
            table = markup.table(["dimension", *_FIGURES], ([d["name"], *_figures(d)] for d in own))
            state = " open" * (len(own) <= _MOST_DIMENSIONS_UNFOLDED)
            yield f"<details{state}>{tag('summary', f'{name}: {told} dimensions')}{table}</details>"


def _figures(each: Facts) -> list[str]:
    return [f"{each[name]:.4g}" for name in _FIGURES]


def _listing(episodes: list[Facts], meta: Facts, *, has_rewards: bool) -> str:
    varying = (
        k for k, each in meta.items() if each["distinct"] > 1 or each["episodes"] < len(episodes)
    )
    keys = sorted(varying, key=lambda key: (key != "task", meta[key]["distinct"]))
    keys = keys[:_MOST_META_COLUMNS]
    facts = ["id", "length", *["return"] * has_rewards, "finished"]
    has_frames = "frames" in episodes[0]
    head = "".join(f"<th>{tag('button', name)}</th>" for name in (*facts, *keys))
    rows = (
        "".join(_cell(each[name]) for name in facts)
        + "".join(_cell(each["meta"].get(key, "")) for key in keys)
        + (
            f'<td><img alt="" src="data:image/jpeg;base64,{each["frames"]}"></td>'
            if has_frames
            else ""
        )
        for each in episodes
    )
    return (
        f'<table id="episodes"><thead><tr>{head}{"<th>first, middle, last</th>" * has_frames}</tr>'
        f"</thead><tbody>{''.join(f'<tr>{row}</tr>' for row in rows)}</tbody></table>"
    )


def _cell(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        return f'<td class="words">{text(_value(value))}</td>'
    shown = f"{value:.6g}" if isinstance(value, float) else value
    return f'<td data-number="{as_text(value)}">{shown}</td>'


def _value(value: Any) -> str:
    shown = value if isinstance(value, str) else as_text(value)
    return shown if len(shown) <= _LONGEST_VALUE else f"{shown[:_LONGEST_VALUE]}..."


def _figure(title: str, shapes: str, axis: Iterable[str]) -> str:
    return (
        f'<figure class="chart">{tag("figcaption", title)}'
        f'<svg width="{_WIDTH}" height="{_HEIGHT}">{shapes}</svg>'
        f'<div class="axis">{"".join(tag("span", label) for label in axis)}</div></figure>'
    )


def _bars(title: str, histogram: Facts) -> str:
    if not (counts := histogram["counts"]):
        return ""
    width, unit = _WIDTH / len(counts), _HEIGHT / max(counts)
    bars = "".join(
        f'<rect x="{place * width:.1f}" y="{_HEIGHT - count * unit:.1f}" width="{width - 1:.1f}" '
        f'height="{_HEIGHT}"><title>{count:,}</title></rect>'
        for place, count in enumerate(counts)
    )
    low, mean, high = (f"{histogram[key]:.4g}" for key in ("min", "mean", "max"))
    return _figure(title, bars, [low, f"mean {mean}", high])


def _line(title: str, values: Sequence[float]) -> str:
    if len(values) < 2:
        return ""
    low, high = min(values), max(values)
    step, unit = _WIDTH / (len(values) - 1), (_HEIGHT - 4) / (high - low or 1)
    points = " ".join(
        f"{place * step:.1f},{_HEIGHT - 2 - (value - low) * unit:.1f}"
        for place, value in enumerate(values)
    )
    axis = ["oldest", f"from {low:.4g} to {high:.4g}", "newest"]
    return _figure(title, f'<polyline points="{points}"/>', axis)
