"""Saves what is left of *broken* tags: those that need a damaged file.

A repair removes such tags, after which garbage collection would delete their sound files too. So
the repair first makes a store of its own for them, under `damaged/`.
"""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from diskreplay.errors import CorruptionError
from diskreplay.maintenance.salvaging import RepairWorkbench, SalvagedVersion
from diskreplay.storage import index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.readable_backend import ReadableBackend


def save_as_store(
    workbench: RepairWorkbench, newest: Index, broken_tags: Collection[str], folder: str
) -> None:
    """Make a store in `folder` that has these tags, each with only its undamaged episodes.

    If a tag's own index is lost, we cannot know its files. Then all segments and label files that
    `newest` does not list go to `folder`, where no index lists them.
    """
    backend = workbench.backend
    target = backend.under(folder)
    salvaged_indexes: dict[int, Index] = {}
    files_to_link: set[str] = set()
    for tag in {newest.tags[name] for name in broken_tags}:
        try:
            tagged = log.load_tagged(backend, tag, newest)
            salvaged = SalvagedVersion(workbench, tagged, workbench.survey_tables(tagged))
        except CorruptionError:
            files_to_link |= _segments_and_label_files(backend) - newest.files()
            continue
        tables = salvaged.write_tables(target, salvaged.segments_by_table)
        index = replace(tagged, tables={**tagged.tables, **tables}, tags={})
        salvaged_indexes[index.version] = index
        # The index's other files are rewritten segments, which are in `target` already.
        files_to_link |= index.files() & tagged.files()
    link_files(backend, files_to_link, folder)
    if not salvaged_indexes:
        return
    # A tag names an earlier version, so the new store needs one more version that holds the tags.
    tags = {
        name: newest.tags[name]
        for name in broken_tags
        if newest.tags[name].version in salvaged_indexes
    }
    last_version = max(salvaged_indexes)
    with_tags = replace(
        salvaged_indexes[last_version], id=names.unique(), version=last_version + 1, tags=tags
    )
    target.write(names.numbered(names.FLOOR, 0), [])
    for index in (*salvaged_indexes.values(), with_tags):
        target.write(names.index_file(index.version), [index_file.encode(index)])


def link_files(backend: Backend, files: Iterable[str], folder: str) -> None:
    """Give each file a second name under `folder`, unless it is missing or has that name."""
    for name in files:
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            backend.copy(name, f"{folder}/{name}")


def _segments_and_label_files(backend: ReadableBackend) -> set[str]:
    return {*backend.find(names.SEGMENTS), *backend.find(names.LABELS)}
