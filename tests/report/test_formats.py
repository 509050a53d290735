"""Users' names and tags stay text in every format."""

import csv
import json
import shutil
from io import StringIO
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpubench.analysis.sides import read_timed
from gpubench.analysis.trends import trends
from gpubench.report import render
from gpubench.report.comparing import Question, page_of_table
from gpubench.report.history import history_page
from gpubench.report.run import run_page
from gpubench.results.table import read_table
from tests.runs import case, made_up, save

NAME = '=1+1 [red]x[/] a|b <a href="x">c</a></script><img src=x onerror="window.hit=1">'
TRIALS = [{"tile": {"x": x, "y": 8, "z": z}, "status": "ok", "median_ms": x + z / 64} for x in (4, 8) for z in (32, 64)]
CASES = [
    case(0, 2.0, layer=NAME, trials=TRIALS),
    case(1, 10.0),
    case(2, 0.5),
    case(3, None, status="wrong", reason="a\x1b[2Jb"),
]


def text(format_, page=None):
    file = StringIO()
    render(page or run_page(made_up(0, CASES, tags={"note": NAME})), format_, file)
    return file.getvalue()


def test_the_table_shows_markup_and_drops_terminal_escapes(monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    assert text("table").count(NAME) == 2 and "\x1b" not in text("table")


def test_a_total_that_lacks_a_case_says_so_and_gives_no_rate():
    assert "3 of 4" in text("table") and "samples/s" not in text("table")
    assert "samples/s" in text("table", run_page(made_up(0, [1.0, 2.0])))


def test_csv_defuses_formulas_and_json_is_exact():
    assert next(csv.DictReader(StringIO(text("csv"))))["layer"] == f"'{NAME}"
    rows = json.loads(text("json"), parse_constant=pytest.fail)
    assert (rows[0]["layer"], rows[0]["gflop_s"], rows[3]["median_ms"]) == (NAME, 500, None)


def test_markdown_renders_the_name_as_one_cell_of_text():
    from markdown_it import MarkdownIt

    page = ElementTree.fromstring(f"<body>{MarkdownIt().enable('table').render(text('markdown'))}</body>")
    assert NAME in [cell.text for cell in page.iter("td")] and page.find(".//img") is None


def test_junit_and_github_benchmark():
    tests = ElementTree.fromstring(text("junit")).findall(".//testcase")
    assert tests[0].attrib["name"].startswith(NAME) and [len(test) for test in tests] == [0, 0, 0, 1]
    assert [(entry["value"], entry["unit"]) for entry in json.loads(text("github-benchmark"))] == [
        (2, "ms"),
        (10, "ms"),
        (0.5, "ms"),
    ]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize(("kind", "charts"), [("run", 3), ("compare", 1), ("history", 3)])
def test_a_page_draws_its_charts_offline_and_sorts_its_tables(browser, workdir, kind, charts):
    files = [save(Path(f"h/{day}.json"), day, CASES, NAME) for day in range(3)]
    page = {
        "run": lambda: None,
        "compare": lambda: page_of_table(read_timed(files[:2], pytest.fail), Question()),
        "history": lambda: history_page(*trends(read_table(Path("h"), skipped=pytest.fail), [], 0.03)),
    }[kind]()
    (workdir / "page.html").write_text(text("html", page), "utf-8")
    tab, problems = browser.new_page(offline=True, viewport={"width": 1300, "height": 2000}), []
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("request", lambda request: problems.append(request.url) if not request.url.endswith("page.html") else None)
    tab.goto((workdir / "page.html").as_uri())
    tab.wait_for_function(f"document.querySelectorAll('.chart .cartesianlayer .subplot').length == {charts}")
    assert problems == [] and tab.evaluate("window.hit") is None and tab.locator("img, a").count() == 0
    table = tab.locator("table", has_text="layer1").first
    assert NAME in table.inner_text()
    table.get_by_role("button", name="level ms" if kind == "history" else "ms", exact=True).click()
    order = [cell[:6] for cell in table.locator("td:first-child").all_inner_texts()]
    assert order[:3] == ["layer2", NAME[:6], "layer1"]
