"""Reads and writes result files."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpubench.errors import MachineError, blaming
from gpubench.files import write_atomically
from gpubench.results.format import FORMAT, Remeasurement, Run

Source = str | os.PathLike[str] | Run
Record = TypeVar("Record", bound=msgspec.Struct)

encoded = msgspec.json.Encoder(enc_hook=lambda number: number.item()).encode  # the hook is for NumPy's numbers


def record(kind: type[Record], fields: Mapping[str, Any]) -> Record:
    """Builds a part of a result from fields named as in the file, with the checks of reading one."""
    return msgspec.json.decode(encoded(fields), type=kind, strict=False)


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-").lower()[:60] or "unnamed"


def default_path(run: Run) -> Path:
    return Path("results", slug(run.suite.name), slug(run.device.name), f"{run.started:%Y%m%dT%H%M%SZ}-{run.id}.json")


def write_run(run: Run, path: Path) -> None:
    _write(msgspec.structs.asdict(run), path)


def _write(fields: dict[str, Any], path: Path) -> None:
    """Atomically, and a case to a line so that grep and diff work on it."""
    cases = b",\n  ".join(map(encoded, fields.pop("cases")))
    head = msgspec.json.format(encoded(fields), indent=1).removesuffix(b"\n}")
    write_atomically(path, head + b',\n "cases": [\n  ' + cases + b"\n ]\n}\n")


def store_judging(run: Run) -> None:
    """Adds the gate's threshold and further measurements to a run's file, whose other fields stay, known or not."""
    path = Path(run.path or "")
    again: Sequence[list[Remeasurement]] = [*(case.again for case in run.cases), *(step.again for step in run.steps)]
    try:
        fields = msgspec.json.decode(json_text(path.read_bytes())) | {"gate_threshold": run.gate_threshold}
        for stored, measurements in zip([*fields["cases"], *fields.get("steps", ())], again, strict=True):
            stored["again"] = measurements
        _write(fields, path)
    except OSError as error:
        raise MachineError(f"the gate's further measurements cannot be stored in {path}: {error.strerror}") from None


def json_text(content: bytes) -> str | bytes:
    """A file in any of JSON's encodings, as msgspec takes it. Plain ASCII is not copied."""
    encoding = json.detect_encoding(content)
    return content if encoding == "utf-8" and content.isascii() else content.decode(encoding)


class _Outline(msgspec.Struct):
    format: int
    cases: msgspec.Raw


def decoded(content: bytes, place: object, kind: type[Run] = Run) -> Run:
    with blaming(str(place)):
        try:
            text = json_text(content)
            return msgspec.json.decode(text, type=kind, strict=False)
        except msgspec.ValidationError as invalid:
            raise ValueError(_why_invalid(text, invalid)) from None
        except ValueError as error:
            raise ValueError(f"not a result file, or cut short: it is not valid JSON ({error})") from None


def _why_invalid(text: str | bytes, invalid: msgspec.ValidationError) -> str:
    with suppress(msgspec.DecodeError):
        if (number := msgspec.json.decode(text, type=_Outline, strict=False).format) > FORMAT:
            return f"has format {number}, but this gpubench reads up to {FORMAT}; upgrade it"
        return f"a damaged result: {invalid}"
    return "not a gpubench result: it has no 'format' number and 'cases'"


def read_run(path: str | os.PathLike[str], kind: type[Run] = Run) -> Run:
    with blaming(str(path)):
        content = Path(path).read_bytes()
    run = decoded(content, path, kind)
    run.path = str(path)
    return run
