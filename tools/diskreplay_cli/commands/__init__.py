"""The commands and their flags. Each imports what it needs, so that `--help` is quick."""
