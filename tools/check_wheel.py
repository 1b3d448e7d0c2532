"""Fails unless the installed wheel has its compiled parts, and runs the README's examples."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_README = Path(__file__).parents[1] / "README.md"


def main() -> None:
    """Run the example in Python, and then the commands that look at its store."""
    os.environ["DISKREPLAY_KERNELS"] = "compiled"
    importlib.import_module("diskreplay.store.signal_relay")
    readme = _README.read_text(encoding="utf-8")
    (program,) = re.findall(r"^```python\n(.*?)^```", readme, re.S | re.M)
    commands = re.findall(r"^diskreplay .*", readme, re.M)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
        for command in commands:
            subprocess.run(shlex.split(command, comments=True), cwd=folder, check=True)


if __name__ == "__main__":
    main()
