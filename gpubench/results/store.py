"""Reads and writes result files."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.results.format import FORMAT, Run

Source = str | os.PathLike[str] | Run


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-").lower()[:60] or "unnamed"


def default_path(run: Run) -> Path:
    return Path("results", slug(run.suite.name), slug(run.device.name), f"{run.started:%Y%m%dT%H%M%SZ}-{run.id}.json")


def write_run(run: Run, path: Path) -> None:
    """Writes a result atomically, a case to a line so that grep and diff work on it."""
    head = run.model_dump_json(by_alias=True, exclude={"cases"}, indent=1).removesuffix("\n}")
    cases = ",\n  ".join(case.model_dump_json(by_alias=True) for case in run.cases)
    write_atomically(path, f'{head},\n "cases": [\n  {cases}\n ]\n}}\n'.encode())


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A result file's contents, checked only for being one of a format that this version reads."""
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a result file, or cut short: it is not valid JSON ({error})") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int or "cases" not in content:
        raise InputError(f"{path}: not a gpubench result: it has no 'format' number and 'cases'")
    if content["format"] > FORMAT:
        raise InputError(f"{path}: has format {content['format']}, but this gpubench reads up to {FORMAT}; upgrade it")
    return content


def damaged(path: str | os.PathLike[str], invalid: ValidationError) -> InputError:
    error = invalid.errors()[0]
    return InputError(f"{path}: a damaged result: {'.'.join(map(str, error['loc']))}: {error['msg']}")


def read_run(path: str | os.PathLike[str]) -> Run:
    try:
        return Run.model_validate(read_json(path) | {"path": str(path)})
    except ValidationError as invalid:
        raise damaged(path, invalid) from None


def result_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.json") if not path.name.startswith("."))


def read_runs(sources: Iterable[Source], skipped: Callable[[str], object]) -> list[Run]:
    """Reads files, folders and runs. A bad file is an error if named, and goes to `skipped` if in a folder."""
    runs = []
    for source in sources:
        if isinstance(source, Run) or not Path(source).is_dir():
            runs.append(source if isinstance(source, Run) else read_run(source))
            continue
        before = len(runs)
        for path in result_files(Path(source)):
            try:
                runs.append(read_run(path))
            except InputError as error:
                skipped(f"skipped {error}")
        if len(runs) == before:
            raise InputError(f"{source}: the folder has no result files")
    return runs
