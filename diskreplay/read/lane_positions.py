"""Where the steps of a stage with several lanes are. `memtable/stage.py` explains lanes."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown


class LanePositions:
    """Maps between a stage's cells and its rows, as the rows arrive.

    A timeslice's cells are consecutive, and so are its ids and addresses. But positions go by row,
    so that they have no gaps and new steps always come last. For the stage that is shown in
    `memtable/stage.py`, `cells` is [0, 4, 1, 5, 2], and `row_numbers` [1, 3, 5, 0, 2, 4, 0].
    """

    def __init__(self, first_slice: int, first_position: int, first_id: int) -> None:
        self.first_slice = first_slice
        self.first_position = first_position
        self.first_id = first_id
        self.count = 0
        # By cell: its row plus one, or 0 while it is empty. The last entry is always 0.
        self.row_numbers: Array = np.zeros(1, np.int32)
        self.id_limit = 0
        # By row.
        self.cells = self.slice_rows = self.timesteps = NO_INDEXES

    def add(self, rows: Array, cells: Array, slice_rows: Array, timesteps: Array) -> None:
        """Take the next rows, in any order, with the cell, timeslice and timestep of each."""
        count, cell_count = self.count + len(rows), int(cells.max()) + 1
        self.row_numbers = grown(self.row_numbers, cell_count + 1)
        self.cells, self.slice_rows = grown(self.cells, count), grown(self.slice_rows, count)
        self.timesteps = grown(self.timesteps, count)
        self.cells[rows], self.slice_rows[rows], self.timesteps[rows] = cells, slice_rows, timesteps
        self.row_numbers[cells] = rows + 1
        self.count, self.id_limit = count, max(self.id_limit, self.first_id + cell_count)

    def find(self, ids: Array) -> Array:
        """The position of each id, or -1."""
        numbers = self.row_numbers.take(ids - self.first_id, mode="clip").astype(np.int64)
        return np.where(
            (numbers > 0) & (ids >= self.first_id), numbers + self.first_position - 1, -1
        )

    def ids_from(self, row: int) -> Array:
        """The id of each row from this one on."""
        count = self.count  # First, since a saver calls this while rows arrive.
        return self.cells[row:count] + self.first_id

    def by_row(self, positions: Array) -> None:
        """In place: turn positions that count this stage's cells into those that count its rows."""
        (staged,) = (positions >= self.first_position).nonzero()
        numbers = self.row_numbers.take(positions.take(staged) - self.first_position)
        positions[staged] = numbers.astype(np.int64) + (self.first_position - 1)
