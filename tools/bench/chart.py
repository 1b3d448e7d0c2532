"""The chart in the docs."""

from collections.abc import Sequence
from pathlib import Path

from bench.timing import Result


def draw(results: Sequence[Result], file: Path) -> None:
    """A bar for each ratio."""
    from matplotlib.figure import Figure

    shown = results[::-1]
    ratios = [each.ours / each.theirs for each in shown]
    axes = Figure((9, 0.3 * len(shown) + 1), layout="constrained").subplots()
    labels = [f"{each.work.replace('`', '')}: {each.peer}" for each in shown]
    colours = ["#2a7ab0" if ratio < 1 else "#d1752b" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2g}" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(min(ratios) / 15, max(ratios) * 3))
    axes.set_xlabel("diskreplay's time over the peer's (left of 1 is faster)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(file, dpi=90)
