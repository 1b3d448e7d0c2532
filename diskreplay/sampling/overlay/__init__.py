"""Values that a learner writes back by step id, in a file that is changed in place.

    Overlay           overlay.py       the public class, which checks the user's arguments
      OverlayValues   values.py        follows the table: which steps are live, and who may write
        OverlayFile   file.py          reads and writes rows by id, and gives room back
          Header      header.py        says whose file it is, and where each column's rows lie
          records     records.py       a row on disk, with its step's id and a checksum

`columns.py` turns an update's names into columns, `places.py` finds, creates and locks the file,
and `overlaid_steps.py` lets a view read the overlay's columns like the table's.
"""
