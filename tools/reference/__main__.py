"""`python -m reference` rewrites docs/api.md. It needs what `make test-all` installs."""

from pathlib import Path

from reference import page, surface

sections = map(page.module_section, surface.LIGHT + surface.HEAVY)
text = page.INTRODUCTION + "".join(sections) + page.command_section()
(Path(__file__).parents[2] / "docs/api.md").write_text(text)
