"""Files of changes to episodes' meta, which apply on top of what the segments hold.

The index lists only their names. An update takes in the latest files until the one before is much
larger than it, so the list stays short, and an entry is written again only a few times.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diskreplay.errors import UsageError, corruption
from diskreplay.storage import fields, index_file
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.readable_backend import ReadableBackend

# By episode id: the entries that replace those of its meta. Episodes may share one dict.
Labels = dict[int, Mapping[str, Any]]

_SMALLEST_KEPT_APART = 16 << 10
_GROWTH = 2


class LabelFileContent(NamedTuple):
    """A file. Its `version` orders it among the others, should the index be lost.

    `unfinished` episodes were so when last seen: evicted, they may come back with more steps.
    """

    store_id: str
    table: str
    version: int
    labels: Labels
    unfinished: Sequence[int]


def encode(index: Index, table: str, labels: Labels, unfinished: Sequence[int] = ()) -> bytes:
    """The file for a commit that builds on `index`. Equal entries are written once."""
    texts = {id(entries): json.dumps(entries) for entries in _distinct(labels.values())}
    groups: dict[str, tuple[list[int], Mapping[str, Any]]] = {}
    for episode_id, entries in labels.items():
        groups.setdefault(texts[id(entries)], ([], entries))[0].append(episode_id)
    about = {"store_id": index.store_id, "table": table, "version": index.version}
    data = index_file.seal(about | {"labels": list(groups.values()), "open": unfinished})
    if len(data) > fields.LARGEST_JSON:
        raise UsageError(
            f"These entries take {len(data):,} bytes as JSON, and one call takes at most "
            f"{fields.LARGEST_JSON >> 20} MiB. Pass fewer episodes at a time."
        )
    return data


def read(backend: ReadableBackend, name: str) -> bytes:
    """A file's bytes."""
    try:
        return index_file.read(backend, name)
    except FileNotFoundError as error:
        raise corruption(backend.location, name, "the file is missing") from error


def decode(location: str, name: str, data: bytes) -> LabelFileContent:
    """What the file of that name holds."""
    try:
        content, labels = index_file.unseal(data), Labels()
        for ids, entries in content["labels"]:
            own = {**entries}
            labels |= {fields.count(n, fields.LARGEST_ID): own for n in ids}
        store_id, table = fields.text(content["store_id"]), fields.text(content["table"])
        unfinished = [fields.count(n, fields.LARGEST_ID) for n in content["open"]]
        return LabelFileContent(
            store_id, table, fields.count(content["version"]), labels, unfinished
        )
    except fields.MALFORMED as error:
        raise corruption(location, name, index_file.problem_of(error)) from error


def combined(layers: Iterable[Labels]) -> Labels:
    """Each of them applied after the one before."""
    found = Labels()
    for layer in layers:
        found |= {n: {**found[n], **own} if n in found else own for n, own in layer.items()}
    return found


def without_replaced(earlier: Labels, later: Labels) -> Labels:
    """`earlier` less the entries that `later` replaces. An episode may be left with none."""
    return earlier | {
        n: {key: value for key, value in earlier[n].items() if key not in later[n]}
        for n in earlier.keys() & later.keys()
    }


def load(backend: ReadableBackend, files: Iterable[LabelFile]) -> Labels:
    """What all of a table's files say together."""
    return combined(decode(backend.location, name, read(backend, name)).labels for name, _ in files)


def count_files_left_unmerged(files: Sequence[LabelFile], size: int) -> int:
    """How many of the files an update of this size leaves as they are. It takes in the others."""
    count = len(files)
    while count and (last := files[count - 1].size) <= max(_GROWTH * size, _SMALLEST_KEPT_APART):
        # Half, since taking a group of equal entries apart makes it larger.
        if (size := size + last) > fields.LARGEST_JSON // 2:
            break
        count -= 1
    return count


def _distinct(entries: Iterable[Mapping[str, Any]]) -> Iterable[Mapping[str, Any]]:
    return {id(each): each for each in entries}.values()
