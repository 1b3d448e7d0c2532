"""The examples of each page run, in order, as one program."""

import re

import pytest

from tests.helpers import ROOT, start_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their examples need a server, and run where that is started.
ELSEWHERE = ("ray.md", "rllib.md", "s3.md")


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if program(p) and p.name not in ELSEWHERE], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    with start_python(program(page), cwd=tmp_path) as process:
        process.communicate()
    assert process.returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
