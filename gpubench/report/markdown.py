"""A page as GitHub's Markdown."""

import re

from gpubench.report.page import Page, Table
from gpubench.text import printable


def _escaped(text: str) -> str:
    entities = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", entities)


def as_markdown(page: Page) -> str:
    parts = [f"## {_escaped(page.title)}"]
    for block in page.blocks:
        if not isinstance(block, Table):
            parts.append(_escaped(block.text.strip()))
            continue
        block = (block if page.full else block.cut()).without_empty_columns()
        rule = ["---:" if header.startswith(">") else "---" for header in block.headers]
        body = [
            [f"**{_escaped(c.text)}**" if c.tone == "bad" and c.text else _escaped(c.text) for c in row]
            for row in block.cells
        ]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in [list(map(_escaped, block.names)), rule, *body])
        parts += filter(None, [block.title and f"### {_escaped(block.title)}", lines, _escaped(block.caption)])
    return "\n\n".join(parts) + "\n"
