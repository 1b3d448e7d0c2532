"""Moves a long list of segments out of the index, so that a commit stays small."""

from diskreplay.storage import index_file, names
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import Log

PAGE_SEGMENTS = 128
# This share of a page, the newest segments, stays in the index: compaction will soon replace them.
_SHARE_LEFT_INLINE = 0.25


def write_pages(log: Log, committer: Committer, table: str) -> None:
    """Write and commit pages, if the index lists too many of the table's segments inline."""
    index = log.index
    runs = [page.segments for page in index.table(table).pages if not page.name]
    if sum(map(len, runs)) <= 2 * PAGE_SEGMENTS:
        return
    if not index.table(table).pages[-1].name:
        runs[-1] = runs[-1][: max(len(runs[-1]) - int(PAGE_SEGMENTS * _SHARE_LEFT_INLINE), 0)]
    written = {}  # By first segment.
    for run in runs:
        for start in range(0, len(run), PAGE_SEGMENTS):
            page = Page(run[start : start + PAGE_SEGMENTS], names.new_page(index.version))
            log.backend.write(page.name, [data := index_file.encode_page(page.segments)])
            log.backend.touch(names.spare_copy(page.name), data)
            written[page.segments[0]] = page

    def change(newest: Index) -> Index:
        if newest.horizon > index.version:
            return newest
        state, pages = newest.table(table), []
        for old in state.pages:
            if old.name:
                pages.append(old)
                continue
            rest = old.segments
            while rest:
                page = written.get(rest[0])
                if page is None or rest[: len(page.segments)] != page.segments:
                    page = Page(rest[:1])  # No written page fits here, so it stays inline.
                pages.append(page)
                rest = rest[len(page.segments) :]
        if not {page.name for page in pages} & {page.name for page in written.values()}:
            return newest
        return newest.with_table(table, state.with_pages(pages, state.live))

    committer.commit(change)
