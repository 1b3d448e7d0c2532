"""Drawing steps by priority, and keeping the priorities on disk.

`step_priorities.py` holds a sampler's priorities in a `ring.py`, and `prioritized_picker.py` draws
by them from a sum tree (`tree.py`). Each change is noted in a `journal.py`. In the background,
`saver.py` turns the journal into a `delta.py`, and writes that as the next file (`delta_file.py`)
of the run's `save_folder.py`.
"""
