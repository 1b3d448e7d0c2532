"""Moves a long list of segments out of the index file into page files.

Every commit writes the whole index file again. A page file is written only once, so commits stay
small when a table has many segments.
"""

from collections.abc import Iterable, Mapping

from diskreplay.storage import index_file, names
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page, Segment
from diskreplay.storage.log import Log

PAGE_SEGMENTS = 128
# The newest segments, as many as this share of a page, stay in the index file, because compaction
# will soon replace them.
_SHARE_LEFT_INLINE = 0.25


def write_pages(log: Log, committer: Committer, table: str) -> None:
    """Write and commit page files, if the index lists too many of the table's segments inline."""
    index = log.index
    pages = index.table(table).pages
    inline_lists = [page.segments for page in pages if not page.name]
    if sum(map(len, inline_lists)) <= 2 * PAGE_SEGMENTS:
        return
    if not pages[-1].name:
        newest_segments = inline_lists[-1]
        left_inline = int(PAGE_SEGMENTS * _SHARE_LEFT_INLINE)
        inline_lists[-1] = newest_segments[: max(len(newest_segments) - left_inline, 0)]
    written: dict[Segment, Page] = {}  # By each page's first segment.
    for segments in inline_lists:
        for start in range(0, len(segments), PAGE_SEGMENTS):
            page = Page(segments[start : start + PAGE_SEGMENTS], names.new_page(index.version))
            data = index_file.encode_page(page.segments)
            log.backend.write(page.name, [data])
            log.backend.touch(names.spare_copy(page.name), data)
            written[page.segments[0]] = page

    def change(newest: Index) -> Index:
        if newest.horizon > index.version:
            return newest  # Garbage collection may have deleted the new files.
        state = newest.table(table)
        new_pages = _with_written_pages(state.pages, written)
        if not {page.name for page in new_pages} & {page.name for page in written.values()}:
            return newest
        return newest.with_table(table, state.with_pages(new_pages, state.live))

    committer.commit(change)


def _with_written_pages(pages: Iterable[Page], written: Mapping[Segment, Page]) -> list[Page]:
    """Return `pages` with a written page in place of the inline segments that it matches exactly.

    Other writers may have merged or evicted some segments since the pages were written.
    """
    new_pages = []
    for old_page in pages:
        if old_page.name:
            new_pages.append(old_page)
            continue
        remaining = old_page.segments
        while remaining:
            page = written.get(remaining[0])
            if page is None or remaining[: len(page.segments)] != page.segments:
                page = Page(remaining[:1])  # No written page fits here, so it stays inline.
            new_pages.append(page)
            remaining = remaining[len(page.segments) :]
    return new_pages
