"""`python -m diskreplay_cli`."""

from diskreplay_cli.main import main

main(prog_name="diskreplay")
