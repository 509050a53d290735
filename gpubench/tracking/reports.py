"""The folder of a night's reports, and which of the files in it are the night's to replace."""

import re
from contextlib import suppress
from pathlib import Path

from gpubench.results.destination import Content, content_of

ALWAYS_WRITTEN = ("summary.md", "junit.xml", "index.html")
_DEVICE = r"(-.*-(cpu|cuda-\d+))?"
_CLAIMED = re.compile(rf"summary\.md|junit\.xml|index\.html|run{_DEVICE}\.html|benchmark{_DEVICE}\.json")

# Version 0.1 put no seal in its reports, so they are known by how they begin and end.
_TITLE = r"(.*: the gate (FAILS|passes)|The night (FAILS|passes)|.* was not judged)"
_UNSEALED = {
    ".md": rf"## {_TITLE}\n\n((?s:.*)\n(\d+ \w+(, \d+ \w+)*\.|gpubench accept .*|.* was not judged\n\n.*)|.*)\n",
    ".xml": rf'<\?xml .*\n<testsuites>\n  <testsuite failures=.* name="{_TITLE}"(?s:.*)</testsuites>\n',
    ".html": r'(?s)\s*<!doctype html>.{,200}<link rel="icon" href="data:,">.*\.charts\.small \{.*</html>\s*',
    ".json": r'\[(,?\n \{\n  "name": .*\n  "unit": "ms",\n  "value": .*\n  "extra": .*(\n  "range": .*)?\n \})*\n?\]\n',
}


def standing_reports(folder: Path, force: bool) -> tuple[list[Path], list[Path]]:
    """The reports of earlier nights, and the other files that are where tonight's would go."""
    contents = {}
    for path in sorted(folder.glob("*")):
        if path.name in ALWAYS_WRITTEN or re.fullmatch(r"run(-.*)?\.html|benchmark(-.*)?\.json", path.name):
            with suppress(OSError):  # writing it will say why
                contents[path] = content_of(path)
    ours = [path for path, content in contents.items() if content is Content.REPORT]
    others = [path for path, content in contents.items() if content not in (Content.REPORT, Content.NOTHING)]
    # Beside a sealed report, one without a seal has lost it to an editor.
    ours = ours or [path for path in others if re.fullmatch(_UNSEALED[path.suffix], path.read_text("utf-8", "replace"))]
    in_the_way = [path for path in others if path not in ours and _CLAIMED.fullmatch(path.name)]
    return (ours + in_the_way, []) if force else (ours, in_the_way)
