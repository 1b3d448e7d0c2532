"""Checking, repairing, copying and tidying a whole store, by working on its files.

- `verification.py` has `verify`. It uses `survey.py`, `segment_checks.py` and `lost_episodes.py`.
- `repairing.py` has `repair`. It uses those too, and `spare_copies.py`, `salvaging.py` and
  `broken_tags.py`. If the index is lost it uses `rebuild_index.py`, which builds on
  `index_history.py`, `orphan_files.py` and `segment_order.py`.
- `cleanup.py` has `compact`, `gc` and `freeable`. It uses `dead_data.py`.
- `copying.py` has `copy`. It uses `rewrite_segments.py`.
- `estimating.py` has `estimate`.
"""
