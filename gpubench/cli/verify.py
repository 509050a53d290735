from pathlib import Path
from typing import Annotated

from typer import Option

from gpubench.cli import options as o
from gpubench.cli.groups import ResultFlags, SelectionFlags, TileFlags, keywords_of, with_groups


@with_groups
def verify(
    suite: o.Suite,
    *,
    device: o.Device = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    saving: ResultFlags,
    format_: o.Format = None,
    full: o.Full = False,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Save each case's tensors here as .npz.")] = None,
    all_tiles: Annotated[
        bool, Option("--all-tiles", help="Check every tile that tuning could pick, or --trials of them.")
    ] = False,
    chain: Annotated[bool, Option("--chain", help="Feed each layer what the layers beside it gave.")] = False,
    images: Annotated[
        Path | None, Option(metavar="PATH", help="Start the chain from the pictures in this folder or list file.")
    ] = None,
) -> None:
    """Check a suite's kernels against the CPU references, without timing."""
    from gpubench import runner
    from gpubench.cli.progress import execute
    from gpubench.report.verify import verify_page

    checks = {"dump": dump, "all_tiles": all_tiles, "chain": chain, "images": images}
    keywords = keywords_of(selection, tiles, saving) | checks | {"device": device}
    execute(runner.verify, suite, keywords, verify_page, format_, saves=False, full=full)
