"""The folder in which one run saves the priorities of one table.

A *save* is a numbered `Delta`. A *complete* save has all priorities, and each later save has what
changed since the one before. `7.bin` holds save 7, and `3-7.merged` the sum of saves 3 to 7. (Real
names pad the numbers with zeros.) So these files add up to the newest priorities:

    1-40.merged   41-72.merged   73.bin   74.bin

A merge takes no number and changes no priority, so any process may merge while another saves or
reads. The newest save is never merged: its file tells other runs that its number is taken.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util import memory
from diskreplay.errors import CorruptionError, ReadOnlyError, StorageError
from diskreplay.sampling.priorities import delta, delta_file
from diskreplay.sampling.priorities.delta import Delta, UpdateBlock
from diskreplay.sampling.priorities.delta_file import SaveHeader
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.storage import fields, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.readable_backend import PAUSES_IF_DAMAGED

_FILE_NAME = re.compile(r"([0-9]{12})(?:\.bin|-([0-9]{12})\.merged)")
_LISTING_ATTEMPTS = 50
# The latest files are merged once they hold this many times the bytes of the largest of them. So
# such a merge moves a byte to a file many times larger, and rewrites it two or three times in all.
_FAN_IN = 32
# All files are merged once they take this much for each step plus the spare bytes, and also twice
# as much as the oldest file.
_BYTES_PER_STEP = 12
_SPARE_BYTES = 1 << 16


class SaveSpan(NamedTuple):
    """The numbers of the first and the last save that a file holds. They determine its name."""

    first: int
    last: int


class SaveFile(NamedTuple):
    """What is remembered of a file that has been read or written. `size` is in bytes."""

    span: SaveSpan
    header: SaveHeader
    size: int


class SaveFolder:
    """Reads, writes and merges the files of one folder. A save and a merge may run concurrently.

    Attributes:
        location: The folder's full path or URL.
    """

    def __init__(self, backend: Backend, folder: str) -> None:
        self.location = f"{backend.location}/{folder}"
        self._backend = backend
        self._folder = folder
        # The files that this object has read or written, so that their headers are read only once.
        self._seen_files: dict[SaveSpan, SaveFile] = {}
        self._process = os.getpid()

    def spans(self) -> list[SaveSpan]:
        """List the folder, and return the sorted spans of its files."""
        matches = filter(None, map(_FILE_NAME.fullmatch, self._backend.list(self._folder)))
        return sorted(SaveSpan(int(match[1]), int(match[2] or match[1])) for match in matches)

    def newest_number(self) -> int:
        """Return the number of the newest save, or 0 if there is none."""
        return max((span.last for span in self.spans()), default=0)

    def name(self, span: SaveSpan) -> str:
        """Return the backend's name for the file with this span."""
        suffix = ".bin" if span.first == span.last else f"-{span.last:012d}.merged"
        return names.numbered(self._folder, span.first, suffix)

    def files(self) -> list[SaveFile]:
        """Return the files that add up to the newest save, oldest first.

        Raises CorruptionError if one is missing or damaged. Files that were seen before are not
        read again.
        """
        return self._find_needed_files(self._describe)

    def load(self) -> tuple[int, PrioritySnapshot | None]:
        """Return the newest save's number and all priorities, or (0, None) if nothing is saved.

        A NaN among the priorities stands for the step's value in the `priorities` column.
        """
        deltas: dict[SaveSpan, Delta] = {}

        def read(span: SaveSpan) -> SaveFile:
            if span not in deltas:
                _, deltas[span] = self._read(span)
            return self._describe(span)

        files = self._find_needed_files(read)
        if not files:
            return 0, None
        try:
            ranges, values = delta.priorities_after([deltas[file.span] for file in files])
        except MemoryError as error:
            raise StorageError(
                f"The priorities in {self.location} are too many: {error}."
            ) from error
        oldest, newest = files[0], files[-1]
        highest = float(np.fmax.reduce(values, initial=newest.header.highest))
        store_id, name = oldest.header.store_id or "", oldest.header.name
        saved = PrioritySnapshot(store_id, ranges.starts, ranges.lengths, values, highest, name)
        return newest.span.last, saved

    def prepare(self) -> None:
        """Delete unfinished files, and raise the storage's error if no file can be created here.

        If an unfinished file belonged to a live run, that run writes it again.
        """
        for name in filter(names.is_temporary, self._backend.list(self._folder)):
            self._backend.delete(f"{self._folder}/{name}")
        probe = f"{self._folder}/{names.TEMPORARY}{names.unique()}"
        with contextlib.suppress(FileNotFoundError):  # GC has deleted the temporary file.
            self._backend.create(probe, [])
        self._backend.delete(probe)

    def write(self, first: int, header: SaveHeader, changes: Delta) -> bool:
        """Durably create the file of the saves from `first` to `header.number`.

        Returns False if another process has created that file first, or if a file vanished
        meanwhile. The caller should then look at the folder again.
        """
        span = SaveSpan(first, header.number)
        piece_sizes = []

        def pieces() -> Iterator[bytes]:
            for piece in delta_file.encode(header, changes):
                piece_sizes.append(len(piece))
                yield piece
            if os.getpid() != self._process:
                raise ReadOnlyError("A forked child cannot finish the save that its parent began.")

        try:
            if self._backend.create(self.name(span), pieces()):
                if not changes.is_complete:  # Remember the header as it was stored.
                    header = header._replace(store_id=None, name="")
                self._seen_files[span] = SaveFile(span, header, sum(piece_sizes))
                return True
            # NFS and S3 also say that the name is taken when they repeat a request that succeeded.
            existing, _ = self._read(span)
            if existing.header.id != header.id:
                return False
            self._backend.sync(self._folder)
        except FileNotFoundError:
            # GC has deleted our temporary file, or a merge has deleted the file that had the name.
            return False
        return True

    def is_tidy(self, older: Sequence[SaveFile], steps: int) -> bool:
        """Return whether `tidy` has nothing to do, just after a save that builds on `older`.

        That is so if no merge is due, and no file is known besides `older` and the new save.
        """
        return len(self._seen_files) <= len(older) + 1 and not _due_for_merge(older, steps)

    def tidy(self, steps: int) -> None:
        """Merge the files that are due, and delete replaced ones. The table has `steps` steps."""
        while True:
            all_but_newest = self._delete_replaced()[:-1]
            inputs = _due_for_merge(all_but_newest, steps)
            if not inputs:
                return
            try:
                total = delta.merged([self._read(file.span)[1] for file in inputs])
            except FileNotFoundError:  # Another process has merged these files.
                continue
            oldest = inputs[0].header
            header = inputs[-1].header._replace(store_id=oldest.store_id, name=oldest.name)
            # A complete file stands for all earlier saves too, so its span begins at 1.
            first = 1 if total.is_complete else inputs[0].span.first
            if not self.write(first, header, total):
                return

    def needless_bytes(self, in_use: RangeMap) -> int:
        """Estimate the bytes of the priorities that were dropped, or whose ids are not `in_use`."""
        _, saved = self.load()
        if saved is None:
            return 0
        needed = RangeMap.of(saved.first_ids, saved.lengths).intersection(in_use)
        total = 0
        for span in self.spans():
            with contextlib.suppress(FileNotFoundError):  # A merge has replaced the file.
                file, changes = self._read(span)
                id_count = changes.added.lengths.sum()
                needless_count = changes.added.without(needed).lengths.sum()
                for ids, _ in changes.updates():
                    id_count += len(ids)
                    needless_count += (needed.find(ids) < 0).sum()
                total += math.ceil(file.size * needless_count / max(id_count, 1))
        return total

    def keep_only(self, in_use: RangeMap) -> None:
        """Replace all files by one complete save that has only the priorities of the ids `in_use`.

        A live run goes on saving on top of it, and must not take it for another run's save. So its
        id is "ID@NUMBER", with the id and the number of the newest save that a run made.
        """
        while files := self.files():
            newest = files[-1].header
            try:
                deltas = [self._read(file.span)[1] for file in files]
            except FileNotFoundError:  # A merge has replaced a file.
                continue
            saved_ids, _ = delta.priorities_after(deltas)
            header = files[0].header._replace(
                number=newest.number + 1,
                id=f"{newest.id.partition('@')[0]}@{last_number_saved_by_a_run(newest)}",
                series=newest.series or names.unique(),
                highest=newest.highest,
            )
            kept = delta.merged([*deltas, Delta(dropped=saved_ids.without(in_use))])
            if self.write(header.number, header, kept):
                self._delete_replaced()
                return

    def _delete_replaced(self) -> list[SaveFile]:
        """Delete the files that a merged file or a complete save replaces. Returns `files()`."""
        listed = self.spans()
        files = self.files()
        needed = [file.span for file in files]
        replaced = [span for span in set(listed).difference(needed) if _is_replaced(span, needed)]
        if replaced:
            # The file that replaces them may be another process's, and not yet durable.
            self._backend.sync(self._folder)
        for span in replaced:
            self._backend.delete(self.name(span))
        # Forget the files that are not needed, except for saves that were made since the listing.
        for span in self._seen_files.copy().keys() - needed:
            if not needed or span.last <= needed[-1].last:
                self._seen_files.pop(span, None)
        return files

    def _find_needed_files(self, read: Callable[[SaveSpan], SaveFile]) -> list[SaveFile]:
        """Call `_walk_back`, and retry with a new listing if it fails.

        Another process's merge can hide files from a listing, or delete listed ones. So damage is
        raised only if the listing has stayed the same through all of `PAUSES_IF_DAMAGED`.
        """
        spans, pauses = self.spans(), list(PAUSES_IF_DAMAGED)
        for _ in range(_LISTING_ATTEMPTS):
            try:
                return self._walk_back(spans, read)
            except FileNotFoundError:
                spans = self.spans()
            except CorruptionError:
                spans_before, spans = spans, self.spans()
                if spans == spans_before:
                    if not pauses:
                        raise
                    time.sleep(pauses.pop(0))
        raise StorageError(f"The files in {self.location} keep disappearing.")

    def _walk_back(
        self, spans: list[SaveSpan], read: Callable[[SaveSpan], SaveFile]
    ) -> list[SaveFile]:
        """Read files from the newest save back to a complete one, and return them oldest first.

        Of several files that hold a save, take the one that reaches back furthest.
        """
        if not spans:
            return []
        files: list[SaveFile] = []
        number = max(span.last for span in spans)
        while True:
            span = SaveSpan(number, number)
            # The newest save is never merged, so it has to be there as a file of its own.
            if files:
                span = next((other for other in spans if other.first <= number <= other.last), span)
            if span not in spans:
                raise self._damage_error(span, "it is missing")
            file = read(span)
            files.append(file)
            if file.header.series not in ("", files[0].header.series):
                raise self._damage_error(span, "it does not belong with the later files")
            if file.header.store_id is not None:  # Only a complete save has a store id.
                return files[::-1]
            number = span.first - 1

    def _describe(self, span: SaveSpan) -> SaveFile:
        """Return a file's header and size, and read the file only if it was not seen before."""
        return self._seen_files.get(span) or self._read(span)[0]

    def _read(self, span: SaveSpan) -> tuple[SaveFile, Delta]:
        """Read a file. Damage raises CorruptionError, here or when the updates are read."""
        data = self._backend.read(self.name(span), memory.memory_limit())
        with self._malformed_as_damage(span):
            header, changes = delta_file.decode(data, span.last)

        def updates() -> Iterator[UpdateBlock]:
            with self._malformed_as_damage(span):
                yield from changes.updates()

        file = SaveFile(span, header, len(data))
        self._seen_files[span] = file
        return file, changes._replace(updates=updates)

    @contextlib.contextmanager
    def _malformed_as_damage(self, span: SaveSpan) -> Iterator[None]:
        try:
            yield
        except fields.MALFORMED as error:
            raise self._damage_error(span, str(error)) from error

    def _damage_error(self, span: SaveSpan, problem: str) -> CorruptionError:
        return CorruptionError(
            f"{self._backend.location}/{self.name(span)} is damaged: {problem}. Restore it from a "
            "copy, or delete its folder to begin with default priorities.",
            self.name(span),
            problem,
        )


def last_number_saved_by_a_run(header: SaveHeader) -> int:
    """Return the header's number; or, if `keep_only` made the save, the NUMBER in its id."""
    number = header.id.partition("@")[2]
    return int(number) if number.isdecimal() else header.number


def damaged_files(backend: Backend) -> Iterator[tuple[str, str]]:
    """Yield the name and the problem of each file of a store's priorities that cannot be loaded.

    One damaged file makes all other files of its folder useless, so those are yielded too.
    """
    for path in sorted({name.rpartition("/")[0] for name in backend.find(names.PRIORITIES)}):
        folder = SaveFolder(backend, path)
        try:
            folder.load()
        except CorruptionError as error:
            yield error.file, error.problem
            for name in map(folder.name, folder.spans()):
                if name != error.file:
                    yield name, f"it is of no use without {error.file.rpartition('/')[2]}"


def _is_replaced(span: SaveSpan, needed: Sequence[SaveSpan]) -> bool:
    """Return whether a needed file covers `span`, or the complete save is newer than `span`."""
    if needed and span.last < needed[0].last:
        return True
    return any(outer.first <= span.first and span.last <= outer.last for outer in needed)


def _due_for_merge(files: Sequence[SaveFile], steps: int) -> Sequence[SaveFile]:
    """Return the files at the end of `files` that should be merged now. There may be none."""
    start = len(files)
    total_size = largest_size = 0
    for index in reversed(range(len(files))):
        total_size += files[index].size
        largest_size = max(largest_size, files[index].size)
        if total_size >= _FAN_IN * largest_size:
            start = index
    if files and total_size >= max(2 * files[0].size, _BYTES_PER_STEP * steps + _SPARE_BYTES):
        start = 0
    return files[start:]
