"""Records that a slowdown, or a case's removal, was meant. Each is a file, so histories merge by copying."""

import uuid
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.results.format import Moment
from gpubench.results.history import Key, Station


class Accepted(BaseModel):
    layer: str
    key: Key
    median_ms: float | None  # None for a case that is gone


class Acceptance(BaseModel):
    format: int = 1
    station: Station
    run_started: Moment
    reason: str
    cases: list[Accepted]


def write_acceptance(folder: Path, acceptance: Acceptance) -> Path:
    path = folder / "accepted" / f"{acceptance.run_started:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}.accept"
    try:
        write_atomically(path, acceptance.model_dump_json(indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def read_acceptances(folder: Path, skipped: Callable[[str], object]) -> list[Acceptance]:
    """Every acceptance under a folder, oldest first."""
    found = []
    for path in sorted(folder.rglob("*.accept")):
        try:
            found.append(Acceptance.model_validate_json(path.read_bytes()))
        except (OSError, ValidationError):
            skipped(f"skipped {path}: not a readable record of gpubench accept")
    return sorted(found, key=lambda acceptance: acceptance.run_started)
