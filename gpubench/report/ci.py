"""The formats that CI systems read."""

import json
from collections import Counter
from xml.etree import ElementTree

from gpubench.errors import InputError
from gpubench.report.page import CiCase, Page
from gpubench.text import printable


def _outcomes(page: Page, format_: str) -> list[CiCase]:
    if page.outcomes is None:
        raise InputError(f"--format {format_} is for run, llm, verify, report, compare, health, gate and ab")
    return page.outcomes


def as_junit(page: Page) -> str:
    outcomes = _outcomes(page, "junit")
    states = Counter(outcome.state for outcome in outcomes)
    counts = {"failures": states["failure"], "skipped": states["skipped"], "tests": len(outcomes), "errors": 0}
    root = ElementTree.Element("testsuites")
    totals = {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", totals, name=printable(page.title))
    for outcome in outcomes:
        names = {"classname": printable(outcome.group), "name": printable(outcome.name)}
        test = ElementTree.SubElement(suite, "testcase", names, time=f"{(outcome.median_ms or 0) / 1e3:.9f}")
        if outcome.state != "passed":
            ElementTree.SubElement(test, outcome.state, message=printable(outcome.message))
        elif outcome.note:
            ElementTree.SubElement(test, "system-out").text = printable(outcome.note)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_github_benchmark(page: Page) -> str:
    """github-action-benchmark's input for the tool customSmallerIsBetter."""

    def entry(outcome: CiCase) -> dict[str, object]:
        extra = ". ".join(filter(None, (outcome.message, outcome.note)))
        spread = {} if outcome.spread_ms is None else {"range": f"± {outcome.spread_ms:.3g}"}
        name = f"{outcome.group} {outcome.name}"
        return {"name": name, "unit": "ms", "value": outcome.median_ms, "extra": extra, **spread}

    entries = [entry(one) for one in _outcomes(page, "github-benchmark") if one.median_ms is not None]
    return json.dumps(entries, indent=1) + "\n"
