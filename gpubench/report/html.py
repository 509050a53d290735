"""A page as one HTML file that needs no network."""

from dataclasses import replace
from pathlib import Path

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from gpubench.report.page import Page, Table


def as_html(page: Page) -> str:
    def shown(table: Table) -> Table:
        return (replace(table, weights=None) if page.full else table.by_weight()).without_empty_columns()

    charts, blocks = page.charts(), [shown(block) if isinstance(block, Table) else block for block in page.blocks]
    # The charts follow the conclusion and the first table, which has the totals: they come before the second.
    tables = [index for index, block in enumerate(blocks) if isinstance(block, Table)]
    cut = tables[1] if len(tables) > 1 else len(blocks)
    source, library = Path(__file__).with_name("page.html").read_text("utf-8"), get_plotlyjs() if charts else ""
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(title=page.title, opening=blocks[:cut], blocks=blocks[cut:], charts=charts, library=library)
