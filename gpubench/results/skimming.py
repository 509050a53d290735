"""Finds result files, and reads them with what the table needs seldom or never left unparsed.

Trials are most of a file, and a case's shape and tile are the same night after night. Passing over them keeps ten years
of nightly runs to seconds.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpubench.errors import InputError
from gpubench.results.format import Baseline, CaseResult, Check, Run, SuiteRecord
from gpubench.results.store import Source, encoded, read_run

Read = TypeVar("Read")


def _skimming(kind: type[msgspec.Struct], unparsed: str, **parts: Any) -> Any:
    """A part of the format, with some fields left as the file's own bytes, and others of the given skimming types."""
    fields: list[Any] = []
    for one in msgspec.structs.fields(kind):
        default = one.default if one.default_factory is msgspec.NODEFAULT else one.default_factory()
        if one.name in unparsed.split():
            fields.append((one.name, msgspec.Raw, default if one.required else msgspec.Raw(encoded(default))))
        elif one.name in parts:
            fields.append((one.name, parts[one.name], default))
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)


_CASE = _skimming(
    CaseResult,
    "trials shape timing tile sweep usage notes constant",
    check=_skimming(Check, "hard_data metrics") | None,
    baseline=_skimming(Baseline, "tile") | None,
)
_RUN = _skimming(Run, "", suite=_skimming(SuiteRecord, "layers"), cases=list[_CASE])  # type: ignore[valid-type]
_layers = lru_cache(64)(msgspec.json.Decoder(list[dict[str, Any]]).decode)


def parsed(case: CaseResult) -> CaseResult:
    """A skimmed case with everything but its trials."""
    return msgspec.json.decode(encoded(msgspec.structs.replace(case, trials=[])), type=CaseResult, strict=False)


def _skim(path: Path, read: Callable[[Run], Read]) -> Read:
    run: Any = read_run(path, _RUN)
    try:
        suite = run.suite
        run.suite = SuiteRecord(name=suite.name, layers=_layers(bytes(suite.layers)), left_out=suite.left_out)
        return read(run)
    except msgspec.ValidationError:
        return read(read_run(path))  # which says what is wrong


def each_run(source: Source, read: Callable[[Run], Read], skipped: Callable[[str], object]) -> Iterator[Read]:
    """A file that is named must be sound. One found in a folder is reported to `skipped` if it is not."""
    if isinstance(source, Run) or not Path(source).is_dir():
        yield read(source) if isinstance(source, Run) else _skim(Path(source), read)
        return
    for path in sorted(Path(source).rglob("[!.]*.json")):
        try:
            yield _skim(path, read)
        except InputError as error:
            skipped(f"skipped {error}")


def newest_run(place: Path, skipped: Callable[[str], object]) -> Run:
    """A file's run, or the newest of a folder's."""
    if newest := max(each_run(place, lambda run: (run.started, str(run.path)), skipped), default=None):
        return read_run(newest[1])
    raise InputError(f"{place}: the folder has no result files")
