"""The report as one HTML page, which loads nothing and has no script."""

import html
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from diskreplay_cli.output import Facts, counted, printable, say, size, write_file

_WIDTH, _HEIGHT = 300, 100
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>diskreplay report</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {font: 15px/1.4 system-ui, sans-serif; max-width: 66em; margin: 1.5em auto; padding: 0 1em;
  color: #222; overflow-wrap: anywhere}
h1 {font-size: 1.5em; margin: 0} h2 {font-size: 1.1em; margin: 1.2em 0 .4em}
figure {display: inline-block; width: 300px; margin: 0 1.5em .5em 0; vertical-align: top}
svg {border-bottom: 1px solid #888; display: block} rect {fill: #2a6fb0}
polyline {fill: none; stroke: #2a6fb0; stroke-width: 1.5}
.axis {display: flex; justify-content: space-between; color: #555; font-size: .85em}
table {border-collapse: collapse; width: 100%} td, th {text-align: right; padding: .15em .6em}
tr {border-bottom: 1px solid #ddd} td:first-child, th:first-child {text-align: left}
li {color: #8a4b00} img {max-width: 100%; image-rendering: pixelated; display: block}
</style>"""


def write(found: Facts, file: str) -> None:
    """Write the page for `report.facts`, and print its warnings."""
    write_file(file, [_page(found).encode()])
    for warning in found["warnings"]:
        say(f"Warning: {warning}", "yellow")
    say(f"Wrote {file}")


def _page(found: Facts) -> str:
    summary = (
        f"Version {found['version']}: {counted(found['steps'], 'step')} in "
        f"{counted(found['episodes'], 'episode')}, {size(found['raw_bytes'])} raw, "
        f"{size(found['disk_bytes'])} on disk."
    )
    parts = [
        _HEAD,
        _tag("h1", Path(found["path"]).name),
        _tag("p", summary),
        _tag("h2", "Warnings"),
    ]
    warnings = "".join(_tag("li", each) for each in found["warnings"])
    parts += [f"<ul>{warnings}</ul>" if warnings else _tag("p", "None."), _tag("h2", "Episodes")]
    parts += [_bars("Returns", found["returns"]), _bars("Lengths", found["lengths"])]
    parts += [_line("Returns over time", found["returns_over_time"]), _tag("h2", "Columns")]
    parts.append(_table(found["columns"]))
    if found["priorities"]:
        parts.append(_tag("h2", "Priorities"))
        parts += [_bars(run, each) for run, each in found["priorities"].items()]
    for rank, each in found["extremes"].items():
        parts.append(_tag("h2", f"The {rank} episode: {each['id']}, return {each['return']:.6g}"))
        parts.append(
            _tag("p", json.dumps(each["meta"], ensure_ascii=False) if each["meta"] else "")
        )
        for name, png in each["frames"].items():
            parts.append(f'<img alt="{_text(name)}" src="data:image/png;base64,{png}">')
    return "\n".join(parts)


def _text(value: object) -> str:
    return html.escape(printable(value))


def _tag(name: str, value: object) -> str:
    return f"<{name}>{_text(value)}</{name}>"


def _figure(title: str, shapes: str, axis: Iterable[str]) -> str:
    return (
        f"<figure>{_tag('figcaption', title)}"
        f'<svg width="{_WIDTH}" height="{_HEIGHT}">{shapes}</svg>'
        f'<div class="axis">{"".join(_tag("span", label) for label in axis)}</div></figure>'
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


def _table(columns: Facts) -> str:
    figures = ("mean", "std", "min", "max")
    rows = [[_tag("th", each) for each in ("column", "dtype", "shape", "steps read", *figures)]]
    for name, each in columns.items():
        cells = name, each["dtype"], each["shape"], f"{each['steps']:,}"
        rows.append([_tag("td", cell) for cell in (*cells, *(f"{each[f]:.4g}" for f in figures))])
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"
