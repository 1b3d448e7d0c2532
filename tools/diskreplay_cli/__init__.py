"""The `diskreplay` command."""

# Exit statuses.
FINDING = 1
BAD_INPUT = 2
# A fault of diskreplay itself, as in sysexits.h.
INTERNAL_ERROR = 70
# What a shell reports for a process that died of SIGINT, and of SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141
