"""The positions of the steps in a stage with several lanes. `memtable/stage.py` explains lanes.

A staged step has a *stage row*, which counts the steps in the order of adding. It also has a
*cell*, which is its id less the stage's first id. Each lane owns a block of cells, so unused cells
leave gaps. With two streams in lanes of 4, after 100 steps that are no longer staged:

    stream       a    b    a    b    a
    stage row    0    1    2    3    4
    cell         0    4    1    5    2
    position   100  101  102  103  104

Ids and addresses go by cell, so that they are consecutive within a timeslice. Positions go by stage
row, so that they have no gaps and new steps always come last. A staged timeslice's positions are
therefore not consecutive, and need the tables here. Cells mean nothing once the stage has been
moved to a buffer.
"""

import copy

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, grown


class LanePositions:
    """Maps between the cells and the rows of one stage, and grows as its rows arrive.

    Attributes:
        first_slice: The slice row of the stage's first timeslice.
        first_position: The position of stage row 0.
        first_id: The step id of cell 0.
        count: The number of stage rows so far.
        id_limit: One more than the highest id so far.
        row_numbers: By cell: the stage row plus one, or 0 for an empty cell. In the example above
            it is [1, 3, 5, 0, 2, 4, 0, 0, 0]. The last entry is always 0, so that a clipped look-up
            of a higher cell finds nothing.
        cells, slice_rows, timesteps: By stage row: the step's cell, slice row and timestep.
    """

    def __init__(self, first_slice: int, first_position: int, first_id: int) -> None:
        self.first_slice = first_slice
        self.first_position = first_position
        self.first_id = first_id
        self.count = 0
        self.id_limit = 0
        self.row_numbers: Array = np.zeros(1, np.int32)
        self.cells = self.slice_rows = self.timesteps = NO_INDEXES

    def add(self, records: Array, slice_rows: Array, stage_rows: Array, cell_count: int) -> None:
        """Enter the next stage rows, which hold the steps of these records, one after another.

        `slice_rows` has each record's timeslice, and the stage has `cell_count` cells.
        """
        count = self.count + len(stage_rows)
        self.row_numbers = grown(self.row_numbers, cell_count + 1)
        self.cells = grown(self.cells, count)
        self.slice_rows = grown(self.slice_rows, count)
        self.timesteps = grown(self.timesteps, count)
        tables = self.row_numbers, self.cells, self.slice_rows, self.timesteps
        id_limit = kernels.enter_steps(records, slice_rows, stage_rows, self.first_id, tables)
        # Last, and together: another thread or an interrupt must see only rows that are filled in.
        self.count, self.id_limit = count, max(self.id_limit, id_limit)

    def moved_down(self, positions: int, slice_rows: int) -> "LanePositions":
        """A copy whose positions and slice rows are lower by these numbers. It shares arrays."""
        moved = copy.copy(self)
        moved.first_position -= positions
        moved.first_slice -= slice_rows
        moved.slice_rows = self.slice_rows - slice_rows
        return moved

    def find(self, ids: Array) -> Array:
        """The position of each id, or -1 for an id that is not in the stage."""
        row_numbers = self.row_numbers.take(ids - self.first_id, mode="clip").astype(np.int64)
        is_staged = (row_numbers > 0) & (ids >= self.first_id)
        return np.where(is_staged, row_numbers + self.first_position - 1, -1)

    def ids_from(self, stage_row: int) -> Array:
        """The step ids of the stage rows from this one on."""
        # Read the count before the array: the thread that saves priorities calls this while rows
        # arrive, and `add` changes them in the opposite order.
        count = self.count
        return self.cells[stage_row:count] + self.first_id

    def convert_cell_positions(self, positions: Array) -> None:
        """In place, turn each `first_position + cell` into the true `first_position + stage row`.

        Counting on from `SliceArrays.position` gives the former. Positions before the stage stay.
        """
        (staged,) = (positions >= self.first_position).nonzero()
        row_numbers = self.row_numbers.take(positions.take(staged) - self.first_position)
        positions[staged] = row_numbers.astype(np.int64) + (self.first_position - 1)
