"""The folder of one run's priorities: a complete save, and the saves that build on it.

`7.bin` is save 7, and `3-7.merged` is the sum of saves 3 to 7. A merge takes no number and changes
no priority, so any process may merge while another saves or reads.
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

_NAME = re.compile(r"([0-9]{12})(?:\.bin|-([0-9]{12})\.merged)")
_LISTING_ATTEMPTS = 50
# Files are merged once they hold this many times the bytes of the largest of them. So a byte is
# written again only when its file can grow this much: two or three times in all.
_FAN_IN = 32
# All files are merged once they take this much room, and twice as much as the oldest file.
_BYTES_PER_STEP = 12
_SPARE_BYTES = 1 << 16


class SaveSpan(NamedTuple):
    """The first and the last save that a file holds."""

    first: int
    last: int


class SaveFile(NamedTuple):
    """What is remembered of a file that has been read or written."""

    span: SaveSpan
    header: SaveHeader
    size: int


class SaveFolder:
    """One run's folder of saves. A save and a merge may run at the same time."""

    def __init__(self, backend: Backend, folder: str) -> None:
        self.where = f"{backend.location}/{folder}"
        self._backend = backend
        self._folder = folder
        self._known: dict[SaveSpan, SaveFile] = {}
        self._process = os.getpid()

    def spans(self) -> list[SaveSpan]:
        """The files that are there now."""
        matches = filter(None, map(_NAME.fullmatch, self._backend.list(self._folder)))
        return sorted(SaveSpan(int(match[1]), int(match[2] or match[1])) for match in matches)

    def newest_number(self) -> int:
        """The number of the newest save, or 0."""
        return max((span.last for span in self.spans()), default=0)

    def name(self, span: SaveSpan) -> str:
        """The file's name in the backend."""
        suffix = ".bin" if span.first == span.last else f"-{span.last:012d}.merged"
        return names.numbered(self._folder, span.first, suffix)

    def files(self) -> list[SaveFile]:
        """The files that add up to the newest save, oldest first. Reads each only once."""
        return self._walk_with_retries(self._file_for)

    def load(self) -> tuple[int, PrioritySnapshot | None]:
        """The newest save's number, and the priorities, in which NaN means as in `Delta`."""
        deltas: dict[SaveSpan, Delta] = {}

        def read(span: SaveSpan) -> SaveFile:
            if span not in deltas:
                _, deltas[span] = self._read(span)
            return self._file_for(span)

        if not (files := self._walk_with_retries(read)):
            return 0, None
        try:
            runs, values = delta.priorities_after([deltas[file.span] for file in files])
        except MemoryError as error:
            raise StorageError(f"The priorities in {self.where} are too many: {error}.") from error
        base, highest = files[0].header, np.fmax.reduce(values, initial=files[-1].header.highest)
        saved = PrioritySnapshot(
            base.store_id or "", runs.starts, runs.lengths, values, float(highest), base.name
        )
        return files[-1].span.last, saved

    def prepare(self) -> None:
        """Raise the storage's error if files cannot be made, and delete unfinished files.

        A live run whose unfinished file is deleted writes it again.
        """
        for name in filter(names.is_temporary, self._backend.list(self._folder)):
            self._backend.delete(f"{self._folder}/{name}")
        probe = f"{self._folder}/{names.TEMPORARY}{names.unique()}"
        with contextlib.suppress(FileNotFoundError):  # A collection took the temporary file.
            self._backend.create(probe, [])
        self._backend.delete(probe)

    def write(self, first: int, header: SaveHeader, changes: Delta) -> bool:
        """Durably make the file of the saves `first` to `header.number`. False if another did."""
        span, sizes = SaveSpan(first, header.number), []

        def pieces() -> Iterator[bytes]:
            for piece in delta_file.encode(header, changes):
                sizes.append(len(piece))
                yield piece
            if os.getpid() != self._process:
                raise ReadOnlyError("A forked child cannot finish the save that its parent began.")

        try:
            if self._backend.create(self.name(span), pieces()):
                if not changes.is_complete:
                    header = header._replace(store_id=None, name="")
                self._known[span] = SaveFile(span, header, sum(sizes))
            # NFS and S3 say that the name is taken when they repeat a request that had succeeded.
            elif self._read(span)[0].header.id == header.id:
                self._backend.sync(self._folder)
            else:
                return False
        except FileNotFoundError:  # A collection took our temporary file, or a merge theirs.
            return False
        return True

    def is_tidy(self, older: Sequence[SaveFile], steps: int) -> bool:
        """Whether `tidy` would have nothing to do, after a save that builds on `older`."""
        return len(self._known) <= len(older) + 1 and not _due_for_merge(older, steps)

    def tidy(self, steps: int) -> None:
        """Merge what is due for a table of `steps`, and delete the files that no longer count."""
        # The newest save is left as it is: its name tells other runs that its number is taken.
        while group := _due_for_merge(self._delete_replaced()[:-1], steps):
            try:
                total = delta.merged([self._read(file.span)[1] for file in group])
            except FileNotFoundError:  # Another process has merged it.
                continue
            oldest = group[0].header
            header = group[-1].header._replace(store_id=oldest.store_id, name=oldest.name)
            if not self.write(1 if total.is_complete else group[0].span.first, header, total):
                return

    def needless_bytes(self, in_use: RangeMap) -> int:
        """About how many bytes hold priorities that were dropped, or are of other ids."""
        if (saved := self.load()[1]) is None:
            return 0
        current = RangeMap.of(saved.first_ids, saved.lengths)
        kept, total = current.without(current.without(in_use)), 0
        for span in self.spans():
            with contextlib.suppress(FileNotFoundError):  # A merge has replaced it.
                file, changes = self._read(span)
                count, gone = changes.added.lengths.sum(), changes.added.without(kept).lengths.sum()
                for ids, _ in changes.updates():
                    count, gone = count + len(ids), gone + (kept.find(ids) < 0).sum()
                total += math.ceil(file.size * gone / max(count, 1))
        return total

    def keep_only(self, in_use: RangeMap) -> None:
        """Replace all files by one that has only these ids' priorities. A live run saves on."""
        while files := self.files():
            last = files[-1].header
            try:
                deltas = [self._read(file.span)[1] for file in files]
            except FileNotFoundError:  # A merge has replaced it.
                continue
            listed, _ = delta.priorities_after(deltas)
            header = files[0].header._replace(
                number=last.number + 1,
                id=f"{last.id.partition('@')[0]}@{last_run_number(last)}",
                series=last.series or names.unique(),
                highest=last.highest,
            )
            kept = delta.merged([*deltas, Delta(dropped=listed.without(in_use))])
            if self.write(header.number, header, kept):
                self._delete_replaced()
                return

    def _delete_replaced(self) -> list[SaveFile]:
        """Delete the files that merged or complete ones replace. Returns `files()`."""
        spans, files = self.spans(), self.files()
        kept = [file.span for file in files]
        replaced = [
            span
            for span in set(spans).difference(kept)
            if any(outer.first <= span.first and span.last <= outer.last for outer in kept)
            or (kept and span.last < kept[0].last)
        ]
        if replaced:
            self._backend.sync(self._folder)  # What replaces them may be another process's file.
        for span in replaced:
            self._backend.delete(self.name(span))
        for span in self._known.copy().keys() - kept:
            if not kept or span.last <= kept[-1].last:
                self._known.pop(span, None)
        return files

    def _walk_with_retries(self, read: Callable[[SaveSpan], SaveFile]) -> list[SaveFile]:
        """A merge can hide files from a listing or delete listed ones, so look again."""
        spans, pauses = self.spans(), list(PAUSES_IF_DAMAGED)
        for _ in range(_LISTING_ATTEMPTS):
            try:
                return self._walk(spans, read)
            except FileNotFoundError:
                spans = self.spans()
            except CorruptionError:
                before, spans = spans, self.spans()
                if spans == before:
                    if not pauses:
                        raise
                    time.sleep(pauses.pop(0))
        raise StorageError(f"The files in {self.where} keep disappearing.")

    def _walk(self, spans: list[SaveSpan], read: Callable[[SaveSpan], SaveFile]) -> list[SaveFile]:
        """From the newest save back to a complete one, by the files that reach back furthest."""
        files: list[SaveFile] = []
        wanted = max((span.last for span in spans), default=0)
        while spans and not (files and files[-1].header.store_id is not None):
            holders = (span for span in spans if span.first <= wanted <= span.last)
            # A merge leaves the newest save as it is, so that one must be there by itself.
            span = next(holders, None) if files else SaveSpan(wanted, wanted)
            if span is None or span not in spans:
                raise self._damaged(SaveSpan(wanted, wanted), "it is missing")
            files.append(read(span))
            if files[-1].header.series not in ("", files[0].header.series):
                raise self._damaged(span, "it does not belong with the later files")
            wanted = span.first - 1
        return files[::-1]

    def _file_for(self, span: SaveSpan) -> SaveFile:
        return self._known.get(span) or self._read(span)[0]

    def _read(self, span: SaveSpan) -> tuple[SaveFile, Delta]:
        data = self._backend.read(self.name(span), memory.memory_limit())
        with self._decoding(span):
            header, changes = delta_file.decode(data, span.last)

        def updates() -> Iterator[UpdateBlock]:
            with self._decoding(span):
                yield from changes.updates()

        file = self._known[span] = SaveFile(span, header, len(data))
        return file, changes._replace(updates=updates)

    @contextlib.contextmanager
    def _decoding(self, span: SaveSpan) -> Iterator[None]:
        try:
            yield
        except fields.MALFORMED as error:
            raise self._damaged(span, str(error)) from error

    def _damaged(self, span: SaveSpan, problem: str) -> CorruptionError:
        return CorruptionError(
            f"{self._backend.location}/{self.name(span)} is damaged: {problem}. Restore it from a "
            "copy, or delete its folder to begin with default priorities.",
            self.name(span),
            problem,
        )


def last_run_number(header: SaveHeader) -> int:
    """The number of the last save up to this one that a run made, and not `keep_only`."""
    number = header.id.partition("@")[2]
    return int(number) if number.isdecimal() else header.number


def damaged_files(backend: Backend) -> Iterator[tuple[str, str]]:
    """Each file of a store's priorities that cannot be loaded, and why."""
    for folder in sorted({name.rpartition("/")[0] for name in backend.find(names.PRIORITIES)}):
        chain = SaveFolder(backend, folder)
        try:
            chain.load()
        except CorruptionError as error:
            yield error.file, error.problem
            for name in map(chain.name, chain.spans()):
                if name != error.file:
                    yield name, f"it is of no use without {error.file.rpartition('/')[2]}"


def _due_for_merge(older: Sequence[SaveFile], steps: int) -> Sequence[SaveFile]:
    """The tail of `older` that is to be merged now, which may be empty."""
    start, total, largest = len(older), 0, 0
    for place in reversed(range(len(older))):
        total, largest = total + older[place].size, max(largest, older[place].size)
        if total >= _FAN_IN * largest:
            start = place
    if older and total >= max(2 * older[0].size, _BYTES_PER_STEP * steps + _SPARE_BYTES):
        start = 0
    return older[start:]
