"""Decides what may be written where. A file's kind is found by reading it."""

import json
import tempfile
import tomllib
from contextlib import suppress
from enum import Enum
from pathlib import Path

from gpubench.errors import InputError
from gpubench.results.store import read_run

REPORT_FORMATS = {".csv": "csv", ".json": "json", ".md": "markdown", ".html": "html", ".htm": "html", ".xml": "junit"}
_PLAIN_ENDINGS = ("", ".txt", ".log", ".out")


class Content(Enum):
    RESULT = "a timed result"
    CHECKS = "a result of verify"
    IMPORTED = "a result of import"
    REPORT = "a report"
    SUITE = "a suite"
    OTHER = "not a file that gpubench wrote, or is damaged"


# What each may take the place of, besides an empty file.
_REPLACES = {
    Content.RESULT: (Content.RESULT, Content.CHECKS, Content.IMPORTED),
    Content.CHECKS: (Content.CHECKS,),
    Content.IMPORTED: (Content.IMPORTED,),
    Content.REPORT: (Content.REPORT,),
}


def content_of(path: Path) -> Content:
    with suppress(InputError):
        run = read_run(path)
        return Content.IMPORTED if run.imported else Content.CHECKS if run.is_verify else Content.RESULT
    raw = path.read_bytes()
    with suppress(ValueError, RecursionError):
        if tomllib.loads(raw.decode("utf-8-sig")).keys() & {"layer", "layers"}:
            return Content.SUITE
    if path.suffix.lower() == ".json" or raw.lstrip().startswith(b"{"):  # a report in JSON is a list of rows
        with suppress(ValueError, RecursionError):
            return Content.REPORT if isinstance(json.loads(raw), list) else Content.OTHER
        return Content.OTHER
    # A report in any other format is text that could be anyone's, so only its ending can speak for it.
    is_report = path.suffix.lower() in (*REPORT_FORMATS, *_PLAIN_ENDINGS) and b"\0" not in raw
    return Content.REPORT if is_report else Content.OTHER


def require_room(path: Path, content: Content) -> None:
    """Fails now, rather than after the work, if this cannot be written here or would replace something else."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; give --out a file name")
        if path.exists() and (not path.is_file() or path.stat().st_size):
            found = content_of(path) if path.is_file() else Content.OTHER
            if found not in _REPLACES.get(content, ()):
                what = "not a result file" if found is Content.REPORT else found.value
                advice = "choose another place" + ", or pass --force" * (content is Content.IMPORTED)
                raise InputError(f"{path} exists and is {what}; it was left as it is, so {advice}")
        if content is not Content.REPORT and REPORT_FORMATS.get(path.suffix.lower(), "json") != "json":
            raise InputError(
                f"--out: a result is JSON, so name it {path.with_suffix('.json')}; "
                f"gpubench report {path.with_suffix('.json')} --out {path} then makes that report"
            )
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot write {path}: {cause}; choose another place with --out") from None
