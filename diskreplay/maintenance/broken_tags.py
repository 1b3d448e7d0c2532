"""Keeps what is sound of the tags that a repair removes, which a collection would delete."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.salvaging import Salvage, Workbench
from diskreplay.storage import index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend


def keep(bench: Workbench, newest: Index, broken: Collection[str], folder: str) -> None:
    """Make a store in `folder` that has these tags, each with its episodes that are whole.

    If a tag's index is lost, all files that it may have listed go there instead.
    """
    backend, target = bench.backend, bench.backend.under(folder)
    kept, files = dict[int, Index](), set[str]()
    for tag in {newest.tags[name] for name in broken}:
        try:
            old = log.load_tagged(backend, tag, newest)
            salvage = Salvage(bench, old, bench.holdings(old))
        except CorruptionError:
            files |= _all_files(backend) - newest.files()
            continue
        tables = salvage.tables(target, salvage.holdings)
        kept[old.version] = replace(old, tables={**old.tables, **tables}, tags={})
        files |= kept[old.version].files() & old.files()
    link(backend, files, folder)
    if kept:
        tags = {name: newest.tags[name] for name in broken if newest.tags[name].version in kept}
        top = replace(kept[max(kept)], id=names.unique(), version=max(kept) + 1, tags=tags)
        target.write(names.numbered(names.FLOOR, 0), [])
        for index in (*kept.values(), top):
            target.write(names.index_file(index.version), [index_file.encode(index)])


def link(backend: Backend, files: Iterable[str], folder: str) -> None:
    """Give those of the files that are there a second name under `folder`."""
    for name in files:
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            backend.copy(name, f"{folder}/{name}")


def _all_files(backend: ReadableBackend) -> set[str]:
    return {*backend.find(names.SEGMENTS), *backend.find(names.LABELS)}
