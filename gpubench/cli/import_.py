import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.errors import InputError
from gpubench.text import printable


class Mode(StrEnum):
    prefill = "prefill"
    inference = "inference"
    decode = "decode"
    training = "training"


def _sizes(settings: list[str]) -> dict[str, int]:
    """What --dim gives."""
    sizes: dict[str, int] = {}
    for setting in settings:
        parts = re.fullmatch(r"(.+)=([0-9]{1,10})", setting)
        if not parts or int(parts[2]) >= 2**31:
            raise InputError(f"--dim: expected a name and a size, such as height=224; got {setting:.80}")
        if parts[1] in sizes:
            raise InputError(f"--dim: {parts[1]} is given twice")
        sizes[parts[1]] = int(parts[2])
    return sizes


def import_(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="model.py:build or a .pt2, which is run; config.json or its folder; ONNX; a benchdnn list; a CSV.",
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="SUITE", help="The suite to write, by default NAME.toml. For times, a folder.")
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", min=1, max=2**31 - 1, help="In place of the file's batch.")
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="The size of another symbolic dimension. Repeatable.")
    ] = None,
    mode: Annotated[
        Mode | None, Option(help="What a model does in a step; inference is prefill.", case_sensitive=False)
    ] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, max=2**31 - 1, help="For a config.json: a sequence's tokens, or its cache's."),
    ] = None,
    weights: Annotated[
        str | None,
        Option(metavar="FORMAT", help="int4, int8, mxfp4, nvfp4, fp8, fp8_block or none, in place of the model's own."),
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="In place of the file's. fp8 is for a model's products alone.")
    ] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="Of a table of times, only this device's.")] = None,
    force: o.Force = False,
) -> None:
    """Make a suite from a model or a list of shapes, or results from published times."""
    from gpubench.importers import read_source
    from gpubench.importers.saving import as_suite, name_of, write_results, write_suite
    from gpubench.importers.source import file_of

    file = file_of(file)
    found = read_source(file, batch, _sizes(dim or []), mode and mode.value, steps, weights, dtype)
    if found.times and not (out and out.suffix.lower() == ".toml"):
        if batch:
            raise InputError("--batch: published times hold only for their own batch")
        written = [f"Wrote {path}" for path in write_results(found, file, out or Path("results"), device, force)]
    elif device:
        raise InputError("--device chooses among published times, but this import writes a suite")
    else:
        written = [write_suite(found, file, out or Path(f"{name_of(file)}.toml"), force)]
    print("\n".join([*written, *map(printable, found.notes), *found.left_out_lines()]))
    left_out = None if found.times else as_suite(found, file)[0].left_out
    if left_out and left_out.products:
        print(f"WARNING: {left_out}", file=sys.stderr)
    elif left_out:
        print(left_out)
