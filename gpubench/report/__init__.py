"""Turns frames into pages, and pages into terminal tables, Markdown, HTML, CSV and JSON."""

from gpubench.report.page import Page
from gpubench.report.render import render

__all__ = ["Page", "render"]
