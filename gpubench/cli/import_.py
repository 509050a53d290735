import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.errors import InputError


class Mode(StrEnum):
    prefill = "prefill"
    inference = "inference"
    decode = "decode"
    training = "training"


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
    from gpubench.suite.writer import clean

    file = file_of(file)
    sizes = {name: size for name, _, size in (text.rpartition("=") for text in dim or ())}
    if not all(name and size.isdecimal() and int(size[:12]) < 2**31 for name, size in sizes.items()):
        raise InputError(f"--dim: expected a name and a size, such as height=224; got {' '.join(dim or ())}")
    dims = {name: int(size) for name, size in sizes.items()}
    found = read_source(file, batch, dims, mode and mode.value, steps, weights, dtype)
    if found.times and not (out and out.suffix.lower() == ".toml"):
        if batch:
            raise InputError("--batch: published times hold only for their own batch")
        written = [f"Wrote {path}" for path in write_results(found, file, out or Path("results"), device, force)]
    elif device:
        raise InputError("--device chooses among published times, but this import writes a suite")
    else:
        written = [write_suite(found, file, out or Path(f"{name_of(file)}.toml"), force)]
    print("\n".join([*written, *map(clean, found.notes), *found.left_out_lines()]))
    if not found.times and (left_out := as_suite(found, file)[0].left_out):
        print(
            f"WARNING: {left_out}" if left_out.products else left_out,
            file=sys.stderr if left_out.products else sys.stdout,
        )
