"""Moves a long list of segments out of the index, so that a commit stays small."""

from diskreplay.storage import index_file, names
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page
from diskreplay.storage.log import Log

PAGE_SEGMENTS = 128
# The newest segments are the ones that compaction will soon replace.
_SHARE_LEFT_INLINE = 0.25


def write_pages(log: Log, committer: Committer, table: str) -> None:
    """Write pages, and commit them, if the index lists too many of the table's segments itself."""
    index = log.index
    runs = [page.segments for page in index.table(table).pages if not page.name]
    if sum(map(len, runs)) <= 2 * PAGE_SEGMENTS:
        return
    if not index.table(table).pages[-1].name:
        runs[-1] = runs[-1][: max(len(runs[-1]) - int(PAGE_SEGMENTS * _SHARE_LEFT_INLINE), 0)]
    pages = {}
    for run in runs:
        for start in range(0, len(run), PAGE_SEGMENTS):
            page = Page(run[start : start + PAGE_SEGMENTS], names.new_page(index.version))
            log.backend.write(page.name, [index_file.encode_page(page.segments)])
            pages[page.segments[0]] = page

    def change(newest: Index) -> Index:
        if newest.horizon > index.version:
            return newest
        state, paged = newest.table(table), []
        for old in state.pages:
            rest = () if old.name else old.segments
            paged += [old] if old.name else []
            while rest:
                page = pages.get(rest[0])
                fits = page is not None and rest[: len(page.segments)] == page.segments
                paged.append(page if page and fits else Page(rest[:1]))
                rest = rest[len(paged[-1].segments) :]
        if not {page.name for page in paged} & {page.name for page in pages.values()}:
            return newest
        return newest.with_table(table, state.with_pages(paged, state.live))

    committer.commit(change)
