"""Names and phrases that several pages share."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from gpubench.report.page import Tone
from gpubench.results import FAILED, Run
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, figure_text

SHORT_PASS = {"forward": "fwd", "coefficient": "coef", "gradient": "grad"}


def short_pass(name: str) -> str:
    return SHORT_PASS.get(name, name)


def time_text(ms: float) -> str:
    if ms >= 1e4:
        return f"{figure_text(ms / 1e3)} s"
    return f"{figure_text(ms)} ms" if ms >= 0.1 else f"{figure_text(1e3 * ms)} \u00b5s"


def tally(words: Iterable[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(words).items())


def joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def status_tone(status: str) -> Tone:
    return "good" if status == "ok" else "bad" if status in FAILED else "warn"


def device_text(run: Run) -> str:
    device = run.device
    if run.imported:
        return f"{device.name} (imported)"
    if device.kind == "cpu":
        return f"CPU: {device.name} ({counted(device.units, 'thread')}, {device.architecture})"
    return f"GPU: {device.name} ({device.architecture}, driver {device.driver})"


def implementation(backend: str, kernel: str) -> str:
    return backend if kernel == "builtin" else f"{backend}/{kernel}"


def case_names(frame: pd.DataFrame, among: Iterable[str] = ("dtype", "batch", "backend", "kernel")) -> list[str]:
    """Each row's layer and pass, and whatever else it takes to tell the rows apart."""
    varying = [name for name in among if len(frame) and frame.groupby(["layer", "pass"])[name].nunique().max() > 1]

    def name(row: Row) -> str:
        extras = [
            f"b{row[key]}" if key == "batch" else f"flush={row[key]}" if key == "flush" else row[key]
            for key in varying
            if row[key] not in ("builtin", "")
        ]
        return " ".join([row["layer"], short_pass(row["pass"]), *extras])

    return [name(row) for row in rows_in(frame[["layer", "pass", *varying]])]


def full_name(row: Row) -> str:
    """A case's name that does not depend on what else was run, for systems that track it by name."""
    kernel = implementation(row["backend"], row["kernel"])
    return f"{row['layer']} {row['pass']} {row['dtype']} b{row['batch']} {kernel}"
