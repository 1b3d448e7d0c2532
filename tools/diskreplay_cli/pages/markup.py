"""What the pages share. All that comes from a store goes through `text`, `tag` or `data`."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib import resources

from diskreplay_cli.output import printable


def page(title: str, body: Iterable[str], script: str) -> bytes:
    """A whole page. The browser runs only the `script` of that name in this folder."""
    style, code = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("style.css", script)
    )
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    policy += f"; script-src 'sha256-{digest}'"
    head = (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{tag("title", title)}'
        '<meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style}</style>'
    )
    return "\n".join([head, *body, f"<script>{code}</script>"]).encode()


def text(value: object) -> str:
    """Safe in an element, and in an attribute."""
    return html.escape(printable(value))


def tag(name: str, value: object) -> str:
    """An element that holds text."""
    return f"<{name}>{text(value)}</{name}>"


def table(headings: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """A table of text."""
    lines = ["".join(tag("th", each) for each in headings)]
    lines += ["".join(tag("td", cell) for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def data(value: object) -> str:
    """JSON for the script, in the element with the id "data"."""
    document = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="data">{document}</script>'


def image_url(content: bytes, kind: str) -> str:
    """A file as the source of an image."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
