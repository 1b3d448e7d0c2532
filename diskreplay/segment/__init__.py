"""What a table's columns are, and how its rows are laid out in a segment file.

Start at `schema.py` and `timeslices.py`. A segment is then built up in four levels:

    codecs.py     a chunk of rows <-> its bytes
    shard.py      all encoded chunks of one array, with a table of their places
    archive.py    the shards of many arrays in one ZIP file, with a header
    encoding.py   which arrays a table's steps and timeslices become
"""
