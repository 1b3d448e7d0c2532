"""The public `Store`, and what joins it to the reading and writing sides.

A user's `Store` wraps a `Handle`, which is one table of a `Session`, which is one opened store.

- `opening.py` builds those three, which are in `store.py`, `handle.py` and `session.py`.
- `Store` delegates to `queries.py`, `edits.py`, `attrs.py`, `update_meta.py` and `add_column.py`,
  which uses `computed_values.py`.
- `transaction.py` adds any amount in one commit. It shares `uncommitted_files.py` with
  `add_column.py`.
- `signals.py` and `watchdog.py` flush when a signal arrives.
- `backing_store.py`, `live_buffers.py` and `frozen.py` serve the replay buffers for SB3 and RLlib.
"""
