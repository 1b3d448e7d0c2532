"""The memtable: a table's rows that were added and are not committed yet.

It has two parts, which the writer's own samplers can both read. The *stage* (`stage.py`) takes
single steps in the order of adding. The *buffers* (`buffer.py`) hold timeslices, laid out as in a
segment. `cutting.py` turns the stage's rows into timeslices, `tails.py` remembers where each stream
stands between calls, and `encoding.py` turns a buffer into a segment.

Apart from a stage's lane counters, a change never alters a value here, but makes a new one that
shares its arrays. So a read, a commit or a signal handler never sees half of an add.
"""
