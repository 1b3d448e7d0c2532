"""The `diskreplay` command. Each command imports what it needs, so that `--help` is quick."""

# Exit statuses.
FINDING = 1
BAD_INPUT = 2
