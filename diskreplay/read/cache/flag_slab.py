"""The cache of a column with one boolean for each step, such as `terminateds`."""

import numpy as np

from diskreplay._util.arrays import Array, grown
from diskreplay.kernels.rows import ABSENT
from diskreplay.read.cache.slab import Slab
from diskreplay.segment.column import Column
from diskreplay.segment.layout import Layout


def holds_flags(layout: Layout) -> bool:
    """Whether a column with this layout is cached in a `FlagSlab`."""
    return layout.dtype == bool and not layout.shape and layout.chunk_rows % 8 == 0


class FlagSlab(Slab):
    """Keeps every chunk that was read, as one bit for each step, outside the cache's budget.

    That is less than the tables of chunks take. Flags compress so well that their files can never
    be mapped, so they would otherwise be all that a batch of floats has to decode.

    `rows` has the bit of address a in its byte `a >> 3`, and a chunk's slot is its own number. To
    the cache, this slab has no slots and needs none.
    """

    is_packed = True

    def __init__(self, column: Column) -> None:
        super().__init__(column)
        self.mapped = None

    @property
    def chunks_needed(self) -> int:
        """None of the budget's slots."""
        return 0

    def clear(self) -> None:
        """Drop all chunks but the blank one."""
        super().clear()
        self.rows = np.zeros(self.layout.chunk_rows // 8, np.uint8)

    def cover(self, last_address: int) -> None:
        """Grow `chunks` and the bits, so that they reach `last_address`."""
        super().cover(last_address)
        chunk_bytes = self.layout.chunk_rows // 8
        self.rows = grown(self.rows.reshape(-1, chunk_bytes), len(self.chunks)).ravel()

    def make_room(self, chunks: Array, now: int) -> tuple[Array, Array]:
        """Choose all chunks."""
        return np.arange(len(chunks)), chunks

    def fill(self, slots: Array, decoded_chunks: Array, indexes: Array) -> None:
        """Pack the chunks into their bits."""
        bits = np.packbits(decoded_chunks.take(indexes, axis=0), axis=1, bitorder="little")
        self.rows.reshape(-1, bits.shape[1])[slots] = bits

    def admit(self, chunks: Array, slots: Array) -> None:
        """Mark these chunks as cached."""
        self.chunks[chunks, 0] = slots

    def _forget_cached(self, first_chunk: int, stop_chunk: int) -> None:
        """Mark these chunks as missing."""
        self.chunks[first_chunk:stop_chunk] = ABSENT, 0
