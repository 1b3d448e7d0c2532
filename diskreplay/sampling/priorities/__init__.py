"""Drawing steps by priority, and keeping the priorities on disk.

`prioritized_picker.py` holds a sampler's priorities, and draws from a sum tree (`tree.py`). It
notes each change in a `journal.py`. In the background, `saver.py` turns the journal into a
`delta.py`, and writes that as the next file (`delta_file.py`) of the run's `save_folder.py`.
"""
