"""The `diskreplay` command."""

# Exit statuses.
FINDING = 1
BAD_INPUT = 2
