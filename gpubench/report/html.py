"""A page as one HTML file that needs no network."""

from dataclasses import replace
from pathlib import Path

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from gpubench.report.page import Page, Table


def as_html(page: Page) -> str:
    charts = page.charts()
    blocks = [
        (replace(block, weights=None) if page.full else block.by_weight()).without_empty_columns()
        if isinstance(block, Table)
        else block
        for block in page.blocks
    ]
    # The charts follow the conclusion and the first table, which has the totals.
    opening = next((index + 1 for index, block in enumerate(blocks) if isinstance(block, Table)), len(blocks))
    while opening < len(blocks) and not isinstance(blocks[opening], Table):
        opening += 1
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        Path(__file__).with_name("page.html").read_text("utf-8")
    )
    library = get_plotlyjs() if charts else ""
    return template.render(
        title=page.title, opening=blocks[:opening], blocks=blocks[opening:], charts=charts, library=library
    )
