"""Runs the command as a user would."""

import json

from click.testing import CliRunner

from diskreplay_cli.main import main


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def facts(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status))
