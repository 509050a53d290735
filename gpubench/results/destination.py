"""Decides what may be written where. A file's kind is found by reading it, never from its name."""

import tempfile
from contextlib import suppress
from enum import Enum
from pathlib import Path

from gpubench.errors import InputError
from gpubench.results.format import Run
from gpubench.results.seal import is_sealed
from gpubench.results.store import read_run
from gpubench.zip_seal import is_sealed_zip

REPORT_FORMATS = {".csv": "csv", ".json": "json", ".md": "markdown", ".html": "html", ".htm": "html", ".xml": "junit"}
_MOST_BYTES = 2**30  # no result or report is larger, and a model's weights must not be read to learn that


class Content(Enum):
    NOTHING = "empty"
    RESULT = "a timed result"
    UNTIMED = "a result of run"
    CHECKS = "a result of verify"
    IMPORTED = "a result of import"
    REPORT = "a report"
    DUMP = "a dump"
    OTHER = "not a file that gpubench wrote, or has been changed since"


_RESULTS = (Content.RESULT, Content.UNTIMED, Content.CHECKS, Content.IMPORTED)


def content_of(path: Path) -> Content:
    if not (path.is_file() and (size := path.stat().st_size)):
        return Content.NOTHING
    if is_sealed_zip(path):
        return Content.DUMP
    if size > _MOST_BYTES:
        return Content.OTHER
    with suppress(InputError):
        run = read_run(path)
        if run.imported or run.is_verify:
            return Content.IMPORTED if run.imported else Content.CHECKS
        return Content.RESULT if _has_times(run) else Content.UNTIMED
    return Content.REPORT if is_sealed(path.read_text("utf-8-sig", "replace")) else Content.OTHER


def _has_times(run: Run) -> bool:
    return any(case.median_ms is not None for case in run.cases)


def holds_times(path: Path) -> bool:
    return content_of(path) in (Content.RESULT, Content.IMPORTED)


def supersedes_times(run: Run) -> bool:
    """Whether it may take the place of a timed result."""
    return run.complete and _has_times(run)


def beside(path: Path, run: Run) -> Path:
    return path.with_stem(f"{path.stem}-{run.id}")


def require_room(path: Path, content: Content, force: bool = False) -> None:
    """Fails now, rather than after the work, if this cannot be written here or would replace something else."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is {'a folder' if path.is_dir() else 'a device or a pipe'}; give a file name")
        replaced = (Content.NOTHING, *(_RESULTS if content is Content.RESULT else [content]))
        if not force and (found := content_of(path)) not in replaced:
            raise InputError(
                f"{path} exists and is {found.value}; it was left as it is, so choose another place or pass --force"
            )
        if content in _RESULTS and REPORT_FORMATS.get(path.suffix.lower(), "json") != "json":
            raise InputError(
                f"--out: a result is JSON, so name it {path.with_suffix('.json')}; "
                f"gpubench report {path.with_suffix('.json')} --out {path} then makes that report"
            )
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}; choose another place") from None
