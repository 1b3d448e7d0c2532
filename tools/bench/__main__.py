"""`python -m bench [NAME...]` prints a Markdown row for each result."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from bench import (
    atari,
    cameras,
    changing,
    chart,
    cheetah,
    choosing,
    collecting,
    commands,
    drawing,
    importing,
    loading,
    mapping,
    online,
    overlays,
    reading_through,
    remote,
    scale,
    sharing,
    torchrl_training,
    training,
    turnover,
    views,
    whole_episodes,
    workloads,
)
from bench.timing import Result

_USUAL: list[Callable[[Path], Iterable[Result | str]]] = [
    *(cheetah.transitions, cheetah.windows, cheetah.adding, cheetah.simulator),
    *(mapping.forty_million, mapping.four_runs),
    *(views.views, views.batch_sizes, views.schemas),
    *(collecting.recorders, collecting.shapes, online.sb3, online.rllib_online),
    drawing.goals_and_groups,
    *(choosing.chosen_steps, whole_episodes.whole_episodes),
    *(overlays.write_back, overlays.overlay_memory),
    *(loading.epochs, loading.epoch_starts, loading.mixtures),
    *(loading.loaders, loading.torchrl, loading.d3rlpy),
    *(changing.many_episodes, changing.edits, changing.labels, changing.many_tables),
    *(atari.sampling, atari.writing, training.sac, training.dqn),
    *(torchrl_training.torchrl_dqn, torchrl_training.torchrl_calls),
    *(
        cheetah.rllib,
        atari.reading_ahead,
        scale.large_cheetah,
        scale.large_atari,
        scale.slowest_batches,
        turnover.slowest_prioritized,
        importing.logs,
        reading_through.exports,
        reading_through.episodes,
        reading_through.statistics,
        commands.commands,
        cameras.lerobot,
        cameras.recording,
        remote.s3,
        remote.shards,
    ),
]
_CHARTED = (
    *(cheetah.transitions, cheetah.windows, cheetah.adding, cheetah.simulator),
    *(mapping.forty_million, online.sb3, atari.sampling, atari.writing),
)
_BY_NAME = {each.__name__: each for each in (*_USUAL, sharing.crowd, sharing.tiny_flushes)}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_BY_NAME)))
@click.option("--chart", "chart_file", type=click.Path(path_type=Path), help="Draw it here.")
def main(names: tuple[str, ...], chart_file: Path | None) -> None:
    """Run these benchmarks; by default all but the last two, which take long."""
    workloads.CACHE.mkdir(exist_ok=True)
    charted = []
    click.echo("| Work | Ours | Beside | Theirs | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=workloads.CACHE) as folder:
        for benchmark in map(_BY_NAME.__getitem__, names) if names else _USUAL:
            for result in benchmark(Path(folder)):
                click.echo(str(result))
                if benchmark in _CHARTED and isinstance(result, Result):
                    charted.append(result)
    if chart_file is not None:
        chart.draw(charted, chart_file)


main()
