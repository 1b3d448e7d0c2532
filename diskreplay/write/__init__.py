"""The writing side of a store: what a handle has added, and when that is committed.

An add passes through these modules, in this order:

    table_writer    checks the input against the table's schema and capacity
    writer          takes the lock, and decides when to flush
    pending         holds all that is uncommitted, as one immutable value
    appender        gives the rows their ids, and copies them into the table's memtable
    commit_runner   writes the segment files, and commits the next index
    upkeep          afterwards compacts segments and collects garbage, in the background
"""
