"""Options that several commands take."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from gpubench.errors import InputError

Default = TypeVar("Default")


class FormatName(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    html = "html"
    junit = "junit"
    github_benchmark = "github-benchmark"


def _option(name: str, metavar: str, help_: str) -> Any:
    return Option(name, metavar=metavar, help=help_, show_default=False)


Suite = Annotated[
    str,
    Argument(
        metavar="SUITE", help='A TOML file, a bundled name such as alexnet, or one layer: "matmul m=1,8 n=512 k=512".'
    ),
]
Device = Annotated[str, _option("--device", "DEVICE", "auto (a GPU if there is one), cpu, cuda or cuda:N.")]
Devices = Annotated[str, _option("--device", "DEVICE", "auto (a GPU if there is one), cpu, cuda, cuda:N or all.")]
Cluster = Annotated[
    str | None, _option("--cluster", "ADDRESS", "Run on every device of this Dask scheduler's workers.")
]
Stall = Annotated[
    float | None, Option(metavar="SECONDS", min=2, help="How long a cluster's machine may be silent: by default 60.")
]
TlsCaFile = Annotated[
    Path | None, _option("--tls-ca-file", "FILE", "For a tls:// scheduler: the authority's certificate.")
]
TlsCert = Annotated[Path | None, _option("--tls-cert", "FILE", "For a tls:// scheduler: this client's certificate.")]
TlsKey = Annotated[Path | None, _option("--tls-key", "FILE", "For a tls:// scheduler: this client's key.")]
Backends = Annotated[
    list[str] | None, _option("--backend", "NAME", "cupy, numba, triton, cpu or torch (the vendor's). Repeatable.")
]
VendorOnly = Annotated[bool, Option("--vendor-only", help="Run the torch backend without the device's own beside it.")]
Kernels = Annotated[
    list[str] | None, _option("--kernel", "NAME", "Only this kernel: builtin, or a plugin's. Repeatable.")
]
Plugins = Annotated[
    list[Path] | None, _option("--plugin", "FILE", "A Python file of your own kernels or ops. Repeatable.")
]
Layers = Annotated[list[str] | None, _option("--layer", "GLOB", "Only the layers that match. Repeatable.")]
Passes = Annotated[list[str] | None, _option("--pass", "PASS", "Only forward, coefficient or gradient. Repeatable.")]
DTypes = Annotated[
    list[str] | None,
    _option("--dtype", "DTYPE", "float32, tf32, float16, bfloat16 or fp8, in place of the suite's. Repeatable."),
]
Batches = Annotated[list[int] | None, _option("--batch", "N", "A batch size in place of the suite's. Repeatable.")]
NoTune = Annotated[bool, Option("--no-tune", help="Run the suite's tiles, or the defaults, without searching.")]
Trials = Annotated[int | None, _option("--trials", "N", "The most tiles to try for a case.")]
Budget = Annotated[
    float | None,
    _option("--budget", "SECONDS", "Tuning time for the whole run: by default 240 on a GPU, at most 85 on a CPU."),
]
Samples = Annotated[
    int | None, _option("--samples", "N", "Time exactly this many launches, rather than until the median settles.")
]
Retune = Annotated[bool, Option("--retune", help="Forget the cached trials and ceilings of the selected cases.")]
TilesFrom = Annotated[Path | None, _option("--tiles-from", "RESULT", "Use that run's winning tiles, untuned.")]
NoFlush = Annotated[bool, Option("--no-flush", help="Time with a warm L2 cache.")]
Energy = Annotated[bool, Option("--energy", help="Also measure joules, which adds about 3 s a case.")]
Step = Annotated[
    bool | None, _option("--step/--no-step", "", "Also time the whole step as one launch; by default, for a model.")
]
Full = Annotated[bool, Option("--full", help="List every row, where a long table would be cut.")]
Force = Annotated[bool, Option("--force", help="Replace a file that would otherwise be kept.")]
Timeout = Annotated[
    float | None, _option("--timeout", "SECONDS", "How long one trial or measurement may take: by default 900.")
]
Seed = Annotated[int, _option("--seed", "N", "Seeds the search.")]
Machine = Annotated[str | None, _option("--machine", "NAME", "A label for this machine, in place of its host name.")]
Tags = Annotated[list[str] | None, _option("--tag", "KEY=VALUE", "Stored with the result. Repeatable.")]
ResultOut = Annotated[
    Path | None, _option("--out", "FILE", "Where to save the result file; for many devices, a folder.")
]
ReportOut = Annotated[
    Path | None, _option("--out", "FILE", "Write here rather than to stdout. The file's ending sets the format.")
]
Save = Annotated[
    list[Path] | None, _option("--save", "FILE", "Also write here, in the format of its ending. Repeatable.")
]
Format = Annotated[
    FormatName | None, Option("--format", help="What to print; by default a table.", case_sensitive=False)
]

Threshold = Annotated[str | None, _option("--threshold", "SIZE", "The least change that counts, as 5% or 0.05.")]


def share(text: str | None, default: Default) -> float | Default:
    """Parses --threshold as a share. 5%, 5 and 0.05 are alike; a bare 0.2 to 1 is ambiguous and warns."""
    if text is None:
        return default
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = -1.0
    if not 0 <= value < 1e4:
        raise InputError(f"--threshold: expected a size such as 5% or 0.05, got '{text}'")
    size = value / 100 if "%" in text or value >= 1 else value
    if "%" not in text and 0.2 <= value <= 1:
        other = f"{value:g}%" if value < 1 else "100%"
        print(f"warning: --threshold {value:g} is taken as {size:.0%}; for {other}, write {other}", file=sys.stderr)
    return size
