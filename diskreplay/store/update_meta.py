"""`Store.update_meta`: changes episodes' meta without rewriting their segments.

The changes, called *labels*, go into a label file that the index lists. Readers apply a table's
label files in order. To keep that list short, an update merges the newest small files into its own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.column import from_json, to_json
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import features, labels, names
from diskreplay.storage.commit import (
    BelowHorizon,
    CommitConflict,
    refuse_below_horizon,
    retry_with_new_names,
)
from diskreplay.storage.index import Index, LabelFile
from diskreplay.storage.labels import Labels
from diskreplay.store.handle import Handle

# An episode that was evicted while unfinished may come back with more steps, and then needs its
# labels. When label files are merged, this many of the newest such episodes keep theirs.
_MAX_EVICTED_UNFINISHED = 10_000


def checked_labels(ids: Array, entries: object) -> Labels:
    """Check a user's entries, one dict for all ids or one for each, and return them by id."""
    if isinstance(entries, Mapping):
        return dict.fromkeys(ids.tolist(), json.loads(to_json("entries", entries)))
    if not isinstance(entries, Sequence | np.ndarray) or isinstance(entries, str):
        raise WrongTypeError(
            f'entries must be a dict such as {{"good": True}}, or a list with one for each id, '
            f"got {entries!r:.80}."
        )
    if len(entries) != len(ids):
        raise UsageError(f"Got {len(ids)} ids, but {len(entries)} dicts. Pass one for each id.")
    documents = []
    for episode_entries in entries:
        if type(episode_entries) is not dict:
            validation.instance("Each of the entries", episode_entries, Mapping, "a dict")
        documents.append(to_json("entries", episode_entries))
    by_id = Labels()
    for episode_id, parsed in zip(
        ids.tolist(), from_json(objects(documents, len(ids))), strict=True
    ):
        # An id may be given more than once.
        by_id[episode_id] = {**by_id[episode_id], **parsed} if episode_id in by_id else parsed
    return by_id


def update_meta(handle: Handle, new_labels: Labels) -> None:
    """Merge checked labels into the meta of live episodes, in one commit."""
    writer, table = handle.writer().writer, handle.name
    handle.refuse_items()
    if not new_labels:
        return

    def catch_up() -> None:
        writer.flush()
        writer.refresh()

    def write_and_commit(seen: Index, lead: int) -> None:
        old_files, kept_count, data = handle.read(_encode_label_file, seen, new_labels)
        file = LabelFile(names.new_labels(seen.version + lead), len(data))
        with writer.reporting("Nothing was changed."):
            try:
                writer.write_files(partial(writer.log.backend.write, file.name, [data]), len(data))
                new_files = (*old_files[:kept_count], file)
                change = partial(_with_label_files, seen, table, old_files, new_files)
                # `commit` would wrap the `FileNotFoundError` that is caught below.
                index = writer.commit_unwrapped(change)
            except FileNotFoundError as error:  # GC deleted the file while it was being written.
                raise BelowHorizon from error
            if writer.upkeep is not None:
                writer.upkeep.after_commit(index, busy=False)

    retry_with_new_names(writer.log, write_and_commit, catch_up=catch_up, also_on=(CommitConflict,))


def _encode_label_file(
    steps: LiveSteps, seen: Index, new_labels: Labels
) -> tuple[Sequence[LabelFile], int, bytes]:
    """Return the table's label files, how many of the first ones stay, and the new file's bytes.

    The new file holds `new_labels`, merged with the files that do not stay. `steps` may be newer
    than `seen`: the commit checks that the label files and the generation still hold.
    """
    ids = np.fromiter(new_labels, np.int64)
    rows = steps.require_episodes(ids)
    unfinished = ids[~steps.are_finished(rows)].tolist()
    old_files = steps.labels.files
    data = labels.encode(seen, steps.table, new_labels, unfinished)
    kept_count = labels.count_files_left_unmerged(old_files, len(data))
    if kept_count < len(old_files):
        try:
            merged, unfinished = _merge_labels(steps, seen, kept_count, new_labels)
            data = labels.encode(seen, steps.table, merged, unfinished)
        except UsageError:  # The merged file would be too large, so all old files stay.
            kept_count = len(old_files)
    return old_files, kept_count, data


def _merge_labels(
    steps: LiveSteps, seen: Index, first_file: int, new_labels: Labels
) -> tuple[Labels, list[int]]:
    """Merge the label files from `first_file` on with `new_labels`, leaving out dead episodes.

    Also returns the ids of the unfinished episodes in the result, which may still get more steps.
    """
    layers = steps.labels.layers_from(first_file)
    merged = labels.combined([*(layer.labels for layer in layers), new_labels])
    ids = np.fromiter(merged, np.int64)
    rows = steps.find_episodes(ids)
    is_live = rows >= 0
    live_ids = ids[is_live]
    is_deleted = seen.table(steps.table).deleted.contains(ids)
    evicted_ids = np.setdiff1d(ids[~is_deleted], live_ids)
    were_unfinished = {episode_id for layer in layers for episode_id in layer.unfinished}
    evicted_unfinished = sorted(were_unfinished.intersection(evicted_ids.tolist()))
    live_unfinished = live_ids[~steps.are_finished(rows[is_live])].tolist()
    unfinished = evicted_unfinished[-_MAX_EVICTED_UNFINISHED:] + live_unfinished
    kept_ids = [*live_ids.tolist(), *unfinished]
    return {episode_id: merged[episode_id] for episode_id in kept_ids}, unfinished


def _with_label_files(
    seen: Index,
    table: str,
    old_files: Sequence[LabelFile],
    new_files: tuple[LabelFile, ...],
    index: Index,
) -> Index:
    """Return `index` with `new_files` as the table's label files.

    Raises `CommitConflict` if the table's label files or its generation changed after `seen`.
    """
    state = index.table(table)
    is_same_generation = generation_of(index, table) == generation_of(seen, table)
    if state.labels != tuple(old_files) or not is_same_generation:
        raise CommitConflict
    refuse_below_horizon(index, [new_files[-1].name])
    return replace(
        index.with_table(table, replace(state, labels=new_files)),
        batches=index.batches + 1,
        read_features=features.including(index.read_features, [features.LABELS]),
    )
