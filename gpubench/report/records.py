"""A page's frame as CSV or JSON."""

import json
from typing import Any

import pandas as pd

from gpubench.report.figures import is_missing
from gpubench.report.page import Page
from gpubench.text import printable


def _plain(value: Any) -> Any:
    if is_missing(value):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value


def as_json(page: Page) -> str:
    rows = [{name: _plain(value) for name, value in row.items()} for row in pd.DataFrame(page.frame).to_dict("records")]
    return "[\n" + ",\n".join(json.dumps(row) for row in rows) + "\n]\n"


def as_csv(page: Page) -> str:
    def field(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, dict | list | tuple) else _plain(value)
        if not isinstance(value, str):
            return value
        # A spreadsheet would run such text as a formula, and would start a new row at a carriage return.
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text

    return pd.DataFrame(page.frame).astype(object).map(field).to_csv(index=False, lineterminator="\n")
