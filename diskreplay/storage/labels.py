"""Label files: changes to episodes' meta, which apply on top of the meta in the segments.

The index lists a table's label files, oldest first, and later files override earlier ones. Each
`update_meta` writes one new file, into which it merges the newest files until the file before them
is much larger. So the list stays short, and an entry is written again only a few times.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, corruption
from diskreplay.storage import fields, index_file
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.json_objects import compact_json, object_json
from diskreplay.storage.readable_backend import ReadableBackend

# For each episode id, the entries to add to or replace in its meta. Episodes may share one dict.
Labels = dict[int, Mapping[str, Any]]

# An update merges the last file into its own if that file is at most this large, or at most
# `_SIZE_RATIO` times as large as the update.
_ALWAYS_MERGED_BYTES = 4 << 10
_SIZE_RATIO = 2


class LabelFileContent(NamedTuple):
    """What one label file holds.

    Attributes:
        store_id: The id of the store that the file was written for.
        table: The table whose episodes are labelled.
        version: The version that its commit built on, which orders the files if the index is lost.
        labels: The entries for each episode.
        unfinished: The labelled episodes that were unfinished when last seen. Such an episode keeps
            its labels after eviction, because its writer may add more steps.
    """

    store_id: str
    table: str
    version: int
    labels: Labels
    unfinished: Sequence[int]


# The contents of a table's label files, oldest first.
Layers = Sequence[LabelFileContent]


def encode(index: Index, table: str, labels: Labels, unfinished: Sequence[int] = ()) -> bytes:
    """Return the label file for a commit that builds on `index`. Equal entries are written once."""
    ids_by_json = collections.defaultdict(list)
    for episode_id, document in zip(labels, _texts(labels, compact_json), strict=True):
        ids_by_json[document].append(str(episode_id))
    groups = ",".join([f"[[{','.join(ids)}],{document}]" for document, ids in ids_by_json.items()])
    header = {"store_id": index.store_id, "table": table, "version": index.version}
    members = {key: compact_json(value) for key, value in header.items()}
    members |= {"labels": f"[{groups}]", "open": compact_json(unfinished)}
    data = index_file.seal_json(object_json(members.items()))
    if len(data) > fields.LARGEST_JSON:
        raise UsageError(
            f"These entries take {len(data):,} bytes as JSON, and one call takes at most "
            f"{fields.LARGEST_JSON >> 20} MiB. Pass fewer episodes at a time."
        )
    return data


def read(backend: ReadableBackend, name: str) -> bytes:
    """Return the bytes of a label file. A missing file raises `CorruptionError`."""
    try:
        return index_file.read(backend, name)
    except FileNotFoundError as error:
        raise corruption(backend.location, name, "the file is missing") from error


def decode(location: str, name: str, data: bytes) -> LabelFileContent:
    """Parse the bytes of a label file. `location` and `name` are for the error message."""
    try:
        content = index_file.unseal(data)
        labels = Labels()
        for episode_ids, entries in content["labels"]:
            shared_entries = {**entries}
            for episode_id in episode_ids:
                labels[fields.count(episode_id, fields.LARGEST_ID)] = shared_entries
        store_id, table = fields.text(content["store_id"]), fields.text(content["table"])
        unfinished = [fields.count(episode_id, fields.LARGEST_ID) for episode_id in content["open"]]
        version = fields.count(content["version"])
        return LabelFileContent(store_id, table, version, labels, unfinished)
    except fields.MALFORMED as error:
        raise corruption(location, name, index_file.problem_of(error)) from error


def combined(layers: Iterable[Labels]) -> Labels:
    """Return the result of applying each set of labels on top of the ones before it."""
    merged = Labels()
    for layer in layers:
        in_both = merged.keys() & layer.keys()
        joined = {episode_id: {**merged[episode_id], **layer[episode_id]} for episode_id in in_both}
        merged |= layer
        merged |= joined
    return merged


def changed_episodes(old: Layers, new: Layers) -> Array:
    """Return the distinct ids of the episodes whose labels may differ between two versions.

    It looks only at the files from the first one on that the versions do not share.
    """
    shared = 0
    while shared < min(len(old), len(new)) and old[shared] is new[shared]:
        shared += 1
    before, after = (combined(layer.labels for layer in layers[shared:]) for layers in (old, new))
    if not before:
        return np.fromiter(after, np.int64, len(after))
    # Texts are compared, since 1, 1.0 and True are equal to Python.
    old_texts, new_texts = (
        dict(zip(labels, _texts(labels, repr), strict=True)) for labels in (before, after)
    )
    changed = {episode_id for episode_id, _ in old_texts.items() ^ new_texts.items()}
    return np.fromiter(changed, np.int64, len(changed))


def without_replaced(earlier: Labels, later: Labels) -> Labels:
    """Return `earlier` without the entries that `later` replaces, which may leave empty dicts.

    Pruning and copying use this, so that the label files that they write hold no replaced value.
    """
    return earlier | {
        episode_id: {
            key: value for key, value in earlier[episode_id].items() if key not in later[episode_id]
        }
        for episode_id in earlier.keys() & later.keys()
    }


def load(backend: ReadableBackend, files: Iterable[LabelFile]) -> Labels:
    """Read these label files, oldest first, and return their combined labels."""
    return combined(decode(backend.location, name, read(backend, name)).labels for name, _ in files)


def count_files_left_unmerged(files: Sequence[LabelFile], size: int) -> int:
    """Return how many of the oldest files an update of `size` bytes leaves. It merges the rest."""
    count = len(files)
    while count:
        last_size = files[count - 1].size
        if last_size > max(_SIZE_RATIO * size, _ALWAYS_MERGED_BYTES):
            break
        size += last_size
        # Only half the limit, because episodes that shared their entries may no longer do so after
        # the merge, which makes the file larger than the sum of its inputs.
        if size > fields.LARGEST_JSON // 2:
            break
        count -= 1
    return count


def _texts(labels: Labels, as_text: Callable[[object], str]) -> Iterator[str]:
    """Return the text of each episode's entries. A dict that episodes share is converted once."""
    dict_ids = list(map(id, labels.values()))
    distinct_dicts = dict(zip(dict_ids, labels.values(), strict=True))
    texts = dict(zip(distinct_dicts, map(as_text, distinct_dicts.values()), strict=True))
    return map(texts.__getitem__, dict_ids)
