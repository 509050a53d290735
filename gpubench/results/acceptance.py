"""Records that a slowdown, or a case's removal, was meant. Each is a file, so histories merge by copying."""

import json
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import msgspec

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.results.format import in_utc
from gpubench.results.store import encoded, json_text


class Accepted(msgspec.Struct, kw_only=True):
    layer: str
    key: tuple[str, str, str, str | None, bool | None]  # the parts of its job, and its timing's method and flush
    median_ms: float | None  # None for a case that is gone

    @property
    def job(self) -> str:
        return json.dumps(self.key[:3])


class Acceptance(msgspec.Struct, kw_only=True):
    format: int = 1
    history: tuple[str, str | None] = msgspec.field(name="station")  # the device's name and the machine's label
    run_started: datetime
    reason: str
    cases: list[Accepted]

    def __post_init__(self) -> None:
        self.run_started = in_utc(self.run_started)


def write_acceptance(folder: Path, acceptance: Acceptance) -> Path:
    path = folder / "accepted" / f"{acceptance.run_started:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}.accept"
    try:
        write_atomically(path, msgspec.json.format(encoded(acceptance), indent=1) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def read_acceptances(folder: Path, skipped: Callable[[str], object]) -> list[Acceptance]:
    """Every acceptance under a folder, oldest first."""
    found = []
    for path in sorted(folder.rglob("*.accept")):
        try:
            found.append(msgspec.json.decode(json_text(path.read_bytes()), type=Acceptance, strict=False))
        except (OSError, ValueError, RecursionError) as error:
            skipped(f"skipped {path}: not a readable record of gpubench accept ({error})")
    return sorted(found, key=lambda acceptance: acceptance.run_started)
