from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.cli.groups import (
    ClusterFlags,
    Group,
    LabelFlags,
    ResultFlags,
    SelectionFlags,
    TileFlags,
    TimingFlags,
    keywords_of,
    with_groups,
)
from gpubench.errors import InputError

if TYPE_CHECKING:
    from gpubench.fleet.member import SuiteMaker


@dataclass(frozen=True)
class ServingFlags(Group):
    prompt: Annotated[int | None, Option(metavar="N", help="The tokens of a prompt: by default 1,024.")] = None
    generate: Annotated[int | None, Option(metavar="N", help="The tokens of an answer: by default 256.")] = None
    weights: Annotated[
        str | None,
        Option(metavar="FORMAT", help="int4, int8, mxfp4, nvfp4, fp8, fp8_block or none, in place of the config's."),
    ] = None
    gpus: Annotated[int | None, Option(metavar="N", help="Shard the model over so many devices.")] = None
    price: Annotated[str | None, Option(metavar="AMOUNT", help="What an hour on one GPU costs.")] = None


def suite_maker(model: str, flags: ServingFlags, keywords: dict[str, Any], on_many: bool) -> "SuiteMaker":
    """Gives the model's steps for a device. The batches and the dtype are taken out of the keywords, and built in."""
    from gpubench.analysis.worth import amount
    from gpubench.llm.question import USUAL_BATCHES, Question, suite_for

    if on_many and (flags.gpus or 1) > 1:
        raise InputError(
            "--gpus runs one model on several devices, and --device all or --cluster one on each: not both"
        )
    dtype, *more = keywords.pop("dtypes", None) or [None]
    if more:
        raise InputError("--dtype: a language model runs in one; run it again for another, and compare the results")
    given: dict[str, Any] = flags.keywords() | {"price": None if flags.price is None else amount(flags.price)}
    question = Question(model, keywords.pop("batches", None) or USUAL_BATCHES, dtype=dtype, **given)
    return partial(suite_for, question, question.shapes())


@with_groups
def llm(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A config.json, its folder, or a bundled name such as qwen3-30b-a3b.")
    ],
    *,
    serving: ServingFlags,
    device: o.Devices = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    timing: TimingFlags,
    step: o.Step = None,
    labels: LabelFlags,
    saving: ResultFlags,
    format_: o.Format = None,
    full: Annotated[bool, Option("--full", help="Also list every case.")] = False,
    remote: ClusterFlags,
) -> None:
    """Say whether a language model fits, how fast it answers, and what a token costs."""
    from gpubench import runner
    from gpubench.cli.fleet import execute_fleet
    from gpubench.cli.output import emit
    from gpubench.cli.progress import execute
    from gpubench.report.run import run_page
    from gpubench.report.serving import misfit_page
    from gpubench.runner.api import device_for

    keywords = keywords_of(selection, tiles, timing, labels, saving) | {"device": device, "step": step}
    make = suite_maker(model, serving, keywords, remote.asks_for_many(device))
    if remote.asks_for_many(device):
        execute_fleet(make, keywords, remote, format_, full)
    suite = make(info := device_for(keywords))
    if suite.serving and suite.misfit and format_ not in ("junit", "github-benchmark"):
        emit(misfit_page(suite.serving, info), format_)
    execute(runner.run, suite, keywords, lambda run: run_page(run, full), format_, full=full)
