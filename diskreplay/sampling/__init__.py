"""Samplers, which draw batches of steps from one table.

A user's `Sampler` combines a *selector* (which steps are drawn) with a *view* (what is read around
each drawn step). Both are only immutable options. The work is done by these objects:

    Sampler                 checks the user's arguments
      Batcher               takes the lock, and joins the two halves below
        SelectorState       the drawable steps, the random streams, the saving of priorities
          Picker            picks the steps; each kind of selector has its own
        BatchReader         reads the batch for the picked steps
          ViewPlan          the view, bound to the table's schema
        OverlayBinding      adds the columns of an `Overlay` (see `overlay/`) to that schema

The two halves name steps by two arrays of equal length: `slice_rows`, the catalog row of each
step's timeslice, and `timesteps`, each step's number within its episode.
"""
