"""What every remote backend needs for fast reads, whatever its protocol.

A backend supplies a function that fetches one byte range of one file. `JoiningRangeReader` turns
that function into a `RangeReader` that makes few large requests, and `with_disk_cache` puts the
cache on the local disk in front of that reader.
"""
