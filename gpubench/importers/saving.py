"""Writes what an importer found: a suite, or a result for each device of a table of times."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, blaming, suggest
from gpubench.files import digest
from gpubench.importers.found import Found, Published
from gpubench.ops import Case
from gpubench.results import CaseResult, Run, write_run
from gpubench.results.destination import Content, require_room
from gpubench.results.format import Machine, SuiteRecord, case_facts
from gpubench.results.store import record, slug
from gpubench.suite import Suite
from gpubench.suite.reader import parse_suite
from gpubench.suite.writer import clean, merged, save_suite, sealed, suite_text
from gpubench.text import printable
from gpubench.units import counted

BACKEND = "published"


def name_of(source: Path) -> str:
    """A config.json is named after its folder."""
    stem = source.resolve().parent.name if source.name.lower() == "config.json" else source.stem
    return clean(stem) or "imported"


def as_suite(found: Found, source: Path) -> tuple[Suite, str]:
    """What was found as a validated suite, and that suite's TOML."""
    comments = [f"Imported from {clean(source.name)}.", *map(printable, found.notes), *found.left_out_lines()]
    facts = {"model": found.is_model, "parameters": found.parameters, "fallback_dtype": found.fallback_dtype}
    top = {"name": name_of(source)} | {key: value for key, value in facts.items() if value}
    text = suite_text(top, merged(found.layers), comments, list(found.omissions.values()))
    with blaming(f"{source}: as a suite"):
        return parse_suite(text, source), text


def write_suite(found: Found, source: Path, path: Path, force: bool) -> str:
    """Writes the suite, and returns a line that says what was written."""
    if path.resolve() == source.resolve():
        raise InputError(f"--out: {path} is the file being imported")
    suite, text = as_suite(found, source)
    save_suite(sealed(text), path, force)
    layers = counted(sum(layer.repeat for layer in suite.layers), "layer")
    return f"Wrote {path}: {layers}, {len(suite.layers)} of them distinct."


def _run(found: Found, source: Path, device: str, times: list[Published]) -> Run:
    layers = merged(found.layers)
    names = {(layer.op, layer.dtype): layer.name for layer in layers}
    repeats: dict[Case, list[Published]] = defaultdict(list)
    for one in times:
        repeats[one.case].append(one)
    cases = []
    for case, rows in repeats.items():
        best = min(rows, key=lambda row: row.median_ms)
        notes = []
        if "_" in best.precision:  # as in fp16_mixed, which says more than the dtype does
            notes.append(f"published as {best.precision}")
        if len(rows) > 1:
            notes.append("the least of its rows' times")
        place = {"layer": names[case.op, case.dtype], "backend": BACKEND}
        outcome = {"status": "ok", "median_ms": best.median_ms, "notes": notes}
        cases.append(record(CaseResult, case_facts(case) | place | outcome))
    return Run(
        id=digest(source.name, device)[:8],
        started=datetime.now(UTC),
        complete=True,
        suite=SuiteRecord(
            name=source.stem, layers=[{"name": one.name, "op": one.op.name, **one.op.describe()} for one in layers]
        ),
        machine=Machine(name=BACKEND),
        device=DeviceInfo(kind="unknown", name=device),
        settings={"command": "import"},
        imported=source.name,
        cases=cases,
    )


def write_results(found: Found, source: Path, out: Path, only: str | None, force: bool) -> list[Path]:
    """Into a folder, a file a device. Importing the same table again replaces them."""
    by_device: dict[str, list[Published]] = defaultdict(list)
    for one in found.times:
        by_device[one.device].append(one)
    if only and only not in by_device:
        raise InputError(f"--device: {source} has no times for '{only}'; {suggest(only, by_device)}")
    devices = [only] if only else list(by_device)
    is_file = out.suffix.lower() == ".json"
    if is_file and len(devices) > 1:
        raise InputError(f"--out: {source} has {len(devices)} devices; give a folder, or choose one with --device")
    alike = Counter(map(slug, devices))
    names = [slug(device) if alike[slug(device)] == 1 else f"{slug(device)}-{digest(device)[:6]}" for device in devices]
    paths = [out] if is_file else [out / slug(source.stem) / f"{name}.json" for name in names]
    for path in paths:
        require_room(path, Content.IMPORTED, force)
    for device, path in zip(devices, paths, strict=True):
        try:
            write_run(_run(found, source, device, by_device[device]), path)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
    return paths
